/* scatter.h: y[index[i]] += x[i]. The indices are sorted first, so each row is summed by one thread, in order and
 * in float64. load reads x, and second_load the indices. */
#include "kernel.h"

static void scatter_task(const sg_kernel *k, sg_int slot, sg_int thread SG_UNUSED) {
    const sg_scatter *p = k->params;
    const sg_int *const order = (const sg_int *)(k->workspace + p->lists_at);
    const sg_int *const ends = order + p->entries;
    real values[SG_SCATTER_COLUMNS];
    double sums[SG_SCATTER_COLUMNS];
    sg_block block = {.tile = values, .lines = 1, .rows = 1, .row_step = 1, .totals = k->workspace + slot * p->slot_bytes};
    for (sg_int row = p->rows * slot / p->slots; row < p->rows * (slot + 1) / p->slots; row++)
        for (block.column = 0; block.column < p->columns; block.column += SG_SCATTER_COLUMNS) {
            const sg_int count = SG_MIN(SG_SCATTER_COLUMNS, p->columns - block.column);
            block.columns = count;
            for (sg_int c = 0; c < count; c++) sums[c] = 0;
            for (sg_int place = row ? ends[row - 1] : 0; place < ends[row]; place++) {
                block.row = order[place];
                sg_run_block(&k->parts.load, &block);
                for (sg_int c = 0; c < count; c++) sums[c] += values[c];
            }
            for (sg_int c = 0; c < count; c++) values[c] = (real)sums[c];
            block.row = row;
            sg_run_block(&k->parts.store, &block);
        }
}

SG_EXPORT void sg_run_scatter(const sg_kernel *k, const sg_runner *runner) {
    const sg_scatter *p = k->params;
    sg_int *const order = (sg_int *)(k->workspace + p->lists_at);
    sg_int *const ends = order + p->entries;
    sg_int *const index = ends + p->rows;
    const sg_block indices = {.tile = index, .pitch = 1, .lines = 1, .rows = p->entries, .row_step = 1, .columns = 1};
    sg_run_block(&k->parts.second_load, &indices);
    /* A counting sort, so that a thread reads its own run of the order. Each row's end starts as its start. */
    for (sg_int row = 0; row < p->rows; row++) ends[row] = 0;
    for (sg_int entry = 0; entry < p->entries; entry++) ends[index[entry]]++;
    sg_int start = 0;
    for (sg_int row = 0; row < p->rows; row++) {
        const sg_int count = ends[row];
        ends[row] = start;
        start += count;
    }
    for (sg_int entry = 0; entry < p->entries; entry++) {
        sg_int *const end = &ends[index[entry]];
        order[*end] = entry;
        *end += 1;
    }
    sg_run_with_totals(k, runner, scatter_task, p->slots, p->slots);
}
