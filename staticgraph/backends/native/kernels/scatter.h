/* scatter.h: y[index[i]] += x[i], or the largest or least of them.
 *
 * second_load reads the indices, and load folds the entries. Each row takes its entries in order, in one of two ways:
 *  - They are sorted by their rows, and threads share the rows. load fills a tile, and gets the sorted lists in place of
 *    totals: the entries of row r stand in that array from lists[r] to lists[r + 1].
 *  - Rows of a few columns are folded in less time than sorting would take. load then gets the rows from line_step up to
 *    lines as a tile of doubles, and the indices in place of totals. If each batch of entries has later rows than the one
 *    before, as when each sample indexes its own row of a matrix, threads share the batches. */
#include "kernel.h"

typedef struct {
    sg_int lowest, highest;
} row_span;

SG_INLINE sg_int *indices_of(const sg_kernel *k, const sg_scatter *p) { return (sg_int *)(k->workspace + p->index_at); }
SG_INLINE row_span *spans_of(const sg_kernel *k, const sg_scatter *p) { return (row_span *)(k->workspace + p->spans_at); }
SG_INLINE double *table_at(const sg_kernel *k, const sg_scatter *p, sg_int row) { return (double *)(k->workspace + p->lists_at) + row * p->columns; }
SG_INLINE sg_int first_entry(const sg_scatter *p, sg_int batch) { return p->samples * batch / p->batches * (p->entries / p->samples); }

static void read_indices(const sg_kernel *k, sg_int batch, sg_int thread SG_UNUSED) {
    const sg_scatter *p = k->params;
    const sg_int first = first_entry(p, batch), count = first_entry(p, batch + 1) - first;
    sg_int *const index = indices_of(k, p) + first;
    sg_run_block(&k->parts.second_load, &(sg_block){.tile = index, .pitch = 1, .lines = 1, .row = first, .rows = count, .row_step = 1, .columns = 1});
    sg_i32 lowest = (sg_i32)p->rows, highest = 0; /* With several batches, they fit. */
    for (sg_int i = 0; i < (p->batches > 1 ? count : 0); i++) {
        lowest = SG_MIN(lowest, (sg_i32)index[i]);
        highest = SG_MAX(highest, (sg_i32)index[i]);
    }
    spans_of(k, p)[batch] = (row_span){lowest, highest};
}

SG_LOCAL void fold_entries(const sg_kernel *k, double *table, sg_int first, sg_int end, sg_int top, sg_int bottom) {
    const sg_scatter *p = k->params;
    sg_run_block(&k->parts.load, &(sg_block){.tile = table, .totals = indices_of(k, p), .row = first,
                                             .rows = end - first, .line_step = top, .lines = bottom, .columns = p->columns});
}

/* Hands rows to the epilogue. One block of columns after another, in case neighbouring entries share lines. */
SG_LOCAL void finish_rows(const sg_kernel *k, const double *table, sg_int top, sg_int bottom, sg_int slot) {
    const sg_scatter *p = k->params;
    const sg_int height = SG_SCATTER_COLUMNS / p->width, band = p->is_strided ? bottom - top : height;
    real tile[SG_SCATTER_COLUMNS];
    sg_block block = {.tile = tile, .pitch = p->width, .lines = 1, .row_step = 1};
    for (; top < bottom; top += band)
        for (block.column = 0; block.column < p->columns; block.column += p->width)
            for (block.row = top; block.row < top + band; block.row += height) {
                block.rows = SG_MIN(height, bottom - block.row);
                block.columns = SG_MIN(p->width, p->columns - block.column);
                block.totals = k->workspace + p->lists_at;
                if (p->is_sorted) {
                    sg_run_block(&k->parts.load, &block);
                } else {
                    for (sg_int i = 0; i < block.rows * p->columns; i++) tile[i] = (real)table[i];
                    table += block.rows * p->columns;
                }
                block.totals = k->workspace + slot * p->slot_bytes;
                sg_run_block(&k->parts.store, &block);
            }
}

static void rows_task(const sg_kernel *k, sg_int slot, sg_int thread SG_UNUSED) {
    const sg_scatter *p = k->params;
    const sg_int top = p->rows * slot / p->slots;
    finish_rows(k, p->is_sorted ? 0 : table_at(k, p, top), top, p->rows * (slot + 1) / p->slots, slot);
}

static void batches_task(const sg_kernel *k, sg_int slot, sg_int thread SG_UNUSED) {
    const sg_scatter *p = k->params;
    const row_span *const spans = spans_of(k, p);
    double *table = 0; /* All its batches use the room of the first, which stays in the cache. */
    for (sg_int batch = p->batches * slot / p->slots; batch < p->batches * (slot + 1) / p->slots; batch++) {
        const sg_int top = batch ? spans[batch].lowest : 0, bottom = batch + 1 < p->batches ? spans[batch + 1].lowest : p->rows;
        if (!table) table = table_at(k, p, top);
        fold_entries(k, table, first_entry(p, batch), first_entry(p, batch + 1), top, bottom);
        finish_rows(k, table, top, bottom, slot);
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
    const row_span *const spans = spans_of(k, p);
    runner->parallel(k, read_indices, p->batches);
    int are_apart = p->batches > 1;
    for (sg_int batch = 1; batch < p->batches; batch++) are_apart &= spans[batch - 1].highest < spans[batch].lowest;
    if (p->is_sorted) list_entries((sg_int *)(k->workspace + p->lists_at), indices_of(k, p), p->rows, p->entries);
    else if (!are_apart) fold_entries(k, table_at(k, p, 0), 0, p->entries, 0, p->rows);
    sg_run_with_totals(k, runner, are_apart ? batches_task : rows_task, p->slots, p->slots);
}
