/* scatter.h: y[index[i]] += x[i], or the largest or least of them.
 *
 * The entries are sorted by their rows first, so each row is folded by one thread, in order. second_load reads the
 * indices. load fills a tile with the folded rows, and gets the sorted lists in place of totals: the entries of row r
 * stand in that array from lists[r] to lists[r + 1]. */
#include "kernel.h"

static void scatter_task(const sg_kernel *k, sg_int slot, sg_int thread SG_UNUSED) {
    const sg_scatter *p = k->params;
    const sg_int end = p->rows * (slot + 1) / p->slots, height = SG_SCATTER_COLUMNS / p->width;
    real tile[SG_SCATTER_COLUMNS];
    sg_block block = {.tile = tile, .pitch = p->width, .lines = 1, .row_step = 1};
    for (block.row = p->rows * slot / p->slots; block.row < end; block.row += height)
        for (block.column = 0; block.column < p->columns; block.column += p->width) {
            block.rows = SG_MIN(height, end - block.row);
            block.columns = SG_MIN(p->width, p->columns - block.column);
            block.totals = k->workspace + p->lists_at;
            sg_run_block(&k->parts.load, &block);
            block.totals = k->workspace + slot * p->slot_bytes;
            sg_run_block(&k->parts.store, &block);
        }
}

SG_EXPORT void sg_run_scatter(const sg_kernel *k, const sg_runner *runner) {
    const sg_scatter *p = k->params;
    const sg_int rows = p->rows, entries = p->entries;
    sg_int *const lists = (sg_int *)(k->workspace + p->lists_at);
    sg_int *const index = lists + rows + 1 + entries;
    const sg_block indices = {.tile = index, .pitch = 1, .lines = 1, .rows = entries, .row_step = 1, .columns = 1};
    sg_run_block(&k->parts.second_load, &indices);
    /* A counting sort. Each row's mark starts at its end, and moves to its start as it is filled from behind. */
    for (sg_int row = 0; row <= rows; row++) lists[row] = 0;
    for (sg_int entry = 0; entry < entries; entry++) lists[index[entry]]++;
    sg_int end = rows + 1;
    for (sg_int row = 0; row <= rows; row++) {
        end += lists[row];
        lists[row] = end;
    }
    for (sg_int entry = entries - 1; entry >= 0; entry--) {
        const sg_int place = --lists[index[entry]];
        lists[place] = entry;
    }
    sg_run_with_totals(k, runner, scatter_task, p->slots, p->slots);
}
