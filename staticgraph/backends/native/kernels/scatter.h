/* scatter.h: y[index[i]] += x[i]. The indices are sorted first, so each row is summed by one thread, in order and
 * in float64. load[0] reads x, and load[1] the indices. */
#include "vector.h"

#define MOST_COLUMNS 256

typedef struct {
    long rows, columns, column_block, entries;
    long slots, slot_bytes, lists;
} scatter_params;

static void scatter_task(const sg_kernel *k, long slot, long thread SG_UNUSED) {
    const scatter_params *p = (const scatter_params *)k->params;
    const long *const next = (const long *)(k->workspace + p->lists), *const first = next + p->entries;
    real values[MOST_COLUMNS];
    double sums[MOST_COLUMNS];
    sg_block block = {values, 0, 0, 0, 1, 0, 1, 1, 0, 0, k->workspace + slot * p->slot_bytes};
    for (long row = p->rows * slot / p->slots; row < p->rows * (slot + 1) / p->slots; row++)
        for (block.column = 0; block.column < p->columns; block.column += p->column_block) {
            const long count = block.columns = SG_MIN(p->column_block, p->columns - block.column);
            for (long c = 0; c < count; c++) sums[c] = 0;
            for (block.row = first[row]; block.row >= 0; block.row = next[block.row]) {
                sg_run_block(&k->load[0], &block);
                for (long c = 0; c < count; c++) sums[c] += values[c];
            }
            for (long c = 0; c < count; c++) values[c] = (real)sums[c];
            block.row = row;
            sg_run_block(&k->store, &block);
        }
}

SG_EXPORT void sg_scatter(const sg_kernel *k, const sg_runner *runner) {
    const scatter_params *p = (const scatter_params *)k->params;
    long *const next = (long *)(k->workspace + p->lists), *const first = next + p->entries;
    const sg_block indices = {next, 0, 1, 0, 1, 0, p->entries, 1, 0, 1, 0};
    sg_run_block(&k->load[1], &indices);
    for (long row = 0; row < p->rows; row++) first[row] = -1;
    for (long entry = p->entries; entry-- > 0;) { /* Each index gives way to a link in its row's list. */
        const long row = next[entry];
        next[entry] = first[row], first[row] = entry;
    }
    sg_run_with_totals(k, runner, scatter_task, p->slots, p->slots);
}
