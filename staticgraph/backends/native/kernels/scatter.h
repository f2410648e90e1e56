/* scatter.h: y[index[i]] += x[i], or the largest or least of them.
 *
 * second_load reads the indices, and load folds the entries. Each row takes its entries in order, in one of two ways:
 *  - They are sorted by their rows, and threads share the rows. load fills a tile, and gets the sorted lists in place of
 *    totals: the entries of row r stand in that array from lists[r] to lists[r + 1].
 *  - Rows of a few columns are folded in less time than sorting would take. One call of load then folds all entries into
 *    a table of doubles, which it gets as its tile, with the indices in place of totals. */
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
            if (p->is_sorted) {
                sg_run_block(&k->parts.load, &block);
            } else {
                const double *const folded = (const double *)block.totals + block.row * p->columns;
                for (sg_int i = 0; i < block.rows * p->columns; i++) tile[i] = (real)folded[i];
            }
            block.totals = k->workspace + slot * p->slot_bytes;
            sg_run_block(&k->parts.store, &block);
        }
}

/* A counting sort. Each row's mark starts at its end, and moves to its start as it is filled from behind. */
static void list_entries(sg_int *lists, const sg_int *index, sg_int rows, sg_int entries) {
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
}

SG_EXPORT void sg_run_scatter(const sg_kernel *k, const sg_runner *runner) {
    const sg_scatter *p = k->params;
    void *const lists = k->workspace + p->lists_at;
    sg_int *const index = (sg_int *)(k->workspace + p->index_at);
    const sg_block indices = {.tile = index, .pitch = 1, .lines = 1, .rows = p->entries, .row_step = 1, .columns = 1};
    const sg_block all = {.tile = lists, .totals = index, .lines = p->rows, .rows = p->entries, .columns = p->columns};
    sg_run_block(&k->parts.second_load, &indices);
    if (p->is_sorted) list_entries(lists, index, p->rows, p->entries);
    else sg_run_block(&k->parts.load, &all);
    sg_run_with_totals(k, runner, scatter_task, p->slots, p->slots);
}
