/* scatter.h: y[index[i]] += x[i]. The indices are sorted first, so each row is summed by one thread, in order and
 * in float64. load reads x, and second_load the indices. */
#include "vector.h"

static void scatter_task(const sg_kernel *k, long slot, long thread SG_UNUSED) {
    const sg_scatter *p = k->params;
    const long *const next = (const long *)(k->workspace + p->lists), *const first = next + p->entries;
    real values[SG_SCATTER_COLUMNS];
    double sums[SG_SCATTER_COLUMNS];
    sg_block block = {values, 0, 0, 0, 1, 0, 1, 1, 0, 0, k->workspace + slot * p->slot_bytes};
    for (long row = p->rows * slot / p->slots; row < p->rows * (slot + 1) / p->slots; row++)
        for (block.column = 0; block.column < p->columns; block.column += SG_SCATTER_COLUMNS) {
            const long count = block.columns = SG_MIN(SG_SCATTER_COLUMNS, p->columns - block.column);
            for (long c = 0; c < count; c++) sums[c] = 0;
            for (block.row = first[row]; block.row >= 0; block.row = next[block.row]) {
                sg_run_block(&k->parts.load, &block);
                for (long c = 0; c < count; c++) sums[c] += values[c];
            }
            for (long c = 0; c < count; c++) values[c] = (real)sums[c];
            block.row = row;
            sg_run_block(&k->parts.store, &block);
        }
}

SG_EXPORT void sg_run_scatter(const sg_kernel *k, const sg_runner *runner) {
    const sg_scatter *p = k->params;
    long *const next = (long *)(k->workspace + p->lists), *const first = next + p->entries;
    const sg_block indices = {next, 0, 1, 0, 1, 0, p->entries, 1, 0, 1, 0};
    sg_run_block(&k->parts.second_load, &indices);
    for (long row = 0; row < p->rows; row++) first[row] = -1;
    for (long entry = p->entries; entry-- > 0;) { /* Each index gives way to a link in its row's list. */
        const long row = next[entry];
        next[entry] = first[row], first[row] = entry;
    }
    sg_run_with_totals(k, runner, scatter_task, p->slots, p->slots);
}
