/* matmul.h: c[batch][rows][columns] = a[batch][rows][depth] * b[batch][depth][columns], where each of the four is any
 * number of strided axes. args: a, b. Transposed operands cost no pass of their own: b is packed a block at a time, and a
 * is read where it lies if the caches allow. A thread that `holds_b` packs a block of columns once for all its rows. */
#include "gather.h"
#include "packing.h"

SG_LOCAL void list_offsets(sg_int *offsets, const sg_axis_group *group, const sg_int *strides, sg_int first, sg_int count) {
    const sg_int inner = group->axes - 1, step = strides[inner];
    sg_int period = 1, done = 0; /* Divisions are slow, and the offsets repeat with each step of the first axis. */
    for (sg_int axis = 1; axis <= inner; axis++) period *= group->extent[axis];
    while (done < (inner ? SG_MIN(count, period) : count)) {
        sg_int rest = first + done, start = 0, run = count - done;
        for (sg_int axis = inner; axis; rest /= group->extent[axis--]) {
            const sg_int place = rest % group->extent[axis];
            if (axis == inner) run = SG_MIN(run, group->extent[axis] - place);
            start += place * strides[axis];
        }
        start += rest * strides[0];
        for (sg_int i = 0; i < run; i++) offsets[done + i] = start + i * step;
        done += run;
    }
    for (const sg_int jump = strides[0]; done < count; done++) offsets[done] = offsets[done - period] + jump;
}

/* A block of the result, and the part of the depth that is being added to it. */
typedef struct {
    const real *a, *b; /* Where its matrices start. */
    sg_int item, batch, row, rows, column, columns, step, depth;
} piece;

/* Blocks differ by one tile at most, so that threads finish together. */
SG_INLINE sg_int first_row(const sg_matmul *p, sg_int block) {
    return block ? (sg_int)((sg_i64)((p->rows.count + SG_TILE_ROWS - 1) / SG_TILE_ROWS) * block / p->row_blocks) * SG_TILE_ROWS : 0;
}

SG_LOCAL piece piece_of(const sg_kernel *k, sg_int column, sg_int item, sg_int step) {
    const sg_matmul *p = k->params;
    const sg_int batch = item / p->row_blocks, place = item % p->row_blocks;
    const sg_int row = first_row(p, place), end = SG_MIN(first_row(p, place + 1), p->rows.count);
    sg_int a_start = 0, b_start = 0;
    if (batch) list_offsets(&a_start, &p->batch, p->batch.a_stride, batch, 1);
    if (batch) list_offsets(&b_start, &p->batch, p->batch.b_stride, batch, 1);
    return (piece){(const real *)k->parts.entry.args[0] + a_start, (const real *)k->parts.entry.args[1] + b_start, item,
                   batch, row, end - row, column, SG_MIN(p->column_block, p->columns.count - column),
                   step, SG_MIN(p->depth_block, p->depth.count - step)};
}

/* A block of a plain matrix, if it lies along one of its axes. */
SG_LOCAL void expect_matrix(prefetch_queue *prefetches, const real *start, sg_int down, sg_int across, sg_int rows, sg_int columns) {
    const sg_int size = sizeof(real);
    if (across == 1) prefetch_span(prefetches, start, columns * size, down * size, rows);
    else if (down == 1) prefetch_span(prefetches, start, rows * size, across * size, columns);
}

SG_INLINE void expect_a(prefetch_queue *prefetches, const sg_matmul *p, const piece *w) {
    const sg_int down = p->rows.a_stride[0], across = p->a_step;
    if (p->expects_a) expect_matrix(prefetches, w->a + w->row * down + w->step * across, down, across, w->rows, w->depth);
}

SG_INLINE const real *packed_panel(const sg_matmul *p, const piece *w, sg_int n) {
    return w->b + (w->column + n) * p->depth.count + w->step * PANEL;
}

SG_INLINE int comes_by_panels(const sg_matmul *p, int packs) {
    return p->expects_b && (p->b_form == SG_B_PACKED || (packs && p->b_form == SG_B_GATHERED));
}

SG_LOCAL void expect_b(prefetch_queue *prefetches, const sg_matmul *p, const piece *w, sg_int n, sg_int columns) {
    const sg_int down = p->depth.b_stride[0], across = p->columns.b_stride[0];
    if (!p->expects_b) return;
    if (p->b_form == SG_B_PACKED) expect_matrix(prefetches, packed_panel(p, w, n), PANEL, 1, w->depth, PANEL);
    else expect_matrix(prefetches, w->b + w->step * down + (w->column + n) * across, down, across, w->depth, columns);
}

/* What a thread has in its scratch. */
typedef struct {
    piece held; /* Whose b it has packed. */
    sg_int item, step, steps, side; /* Of that piece's a, so many steps are cut already, into that one of two copies. */
} stock;

SG_INLINE tiled_copy copy_of(const sg_matmul *p, const piece *w, char *scratch, sg_int side) {
    const sg_int readable = SG_MAX(0, p->rows.count - w->row - 8 + SG_TILE_ROWS); /* pack_four_steps reads eight rows. */
    return (tiled_copy){(real *)(scratch + p->a_at + side * p->second_a), w->a + w->row, p->a_pitch, w->rows, w->depth,
                        SG_MIN(w->rows + SG_TILE_ROWS - 1, readable) / SG_TILE_ROWS};
}

/* Points the product at the piece's a: where it lies, or at a copy. */
SG_LOCAL void find_a(product *m, const sg_matmul *p, const piece *w, char *scratch, sg_int *rows) {
    sg_int depth[SG_MOST_SIDE];
    if (p->pack_a ? !p->a_by_depth : p->rows.axes > 1) list_offsets(rows, &p->rows, p->rows.a_stride, w->row, w->rows);
    if (p->pack_a) list_offsets(depth, &p->depth, p->depth.a_stride, w->step, w->depth);
    if (!p->pack_a) {
        m->a_pitch = p->rows.a_stride[0], m->a_step = p->a_step, m->a = w->a + w->step * m->a_step;
        if (p->rows.axes > 1) m->a_rows = rows;
        else m->a += w->row * m->a_pitch;
    } else if (p->a_by_depth) {
        stock *const own = (stock *)scratch;
        const tiled_copy copy = copy_of(p, w, scratch, p->second_a ? own->side : 0);
        cut_tiles(&copy, depth, p->second_a && own->item == w->item && own->step == w->step ? own->steps : 0);
        own->steps = 0;
        for (sg_int r = 0, start = 0; r < w->rows; start += p->a_pitch)
            for (sg_int i = 0; i < SG_TILE_ROWS && r < w->rows; i++) rows[r++] = start + i;
        m->a = copy.tiles, m->a_rows = rows, m->in_tiles = 1, m->a_pitch = 1, m->a_step = SG_TILE_ROWS;
    } else {
        real *const copy = (real *)(scratch + p->a_at);
        gather(copy, 0, p->a_pitch, w->a, rows, w->rows, depth, w->depth);
        m->a = copy, m->a_pitch = p->a_pitch, m->a_step = 1;
    }
}

/* Multiplies a full panel, and meanwhile cuts the next piece's a. */
SG_LOCAL void multiply_and_cut(const product *m, const sg_matmul *p, const piece *next, char *scratch) {
    stock *const own = (stock *)scratch;
    tiled_copy copy = copy_of(p, next, scratch, own->side ^= 1);
    copy.source += next->step * p->a_step;
    own->item = next->item, own->step = next->step;
    own->steps = multiply_while_packing(m, &copy, p->a_step);
}

/* Adds a piece's products to the tile. With `packs`, its panels of b have yet to be filled. `next_b` is `next` if
 * that has to read b. */
SG_LOCAL void add_piece(product *m, const sg_matmul *p, const piece *w, const piece *next, const piece *next_b, char *scratch,
                        real *panels, int packs) {
    sg_int depth[SG_MOST_SIDE], columns[PANEL];
    real *const result = m->c;
    if (packs) list_offsets(depth, &p->depth, p->depth.b_stride, w->step, w->depth);
    if (packs && p->b_form == SG_B_BY_DEPTH) cut_rows(panels, p->panel_pitch, w->b + w->column, depth, w->depth, w->columns);
    for (sg_int n = 0; n < w->columns; n += PANEL, panels += p->panel_pitch) {
        const sg_int width = SG_MIN(PANEL, w->columns - n), is_last = n + PANEL >= w->columns;
        m->b = panels, m->b_step = WHOLE_VECTORS(width), m->c = result + n;
        if (p->b_form == SG_B_PACKED) m->b = packed_panel(p, w, n), m->b_step = PANEL;
        if (p->b_form == SG_B_IN_PLACE) m->b_step = p->depth.b_stride[0], m->b = w->b + w->step * m->b_step + w->column + n;
        if (packs && p->b_form == SG_B_GATHERED) {
            list_offsets(columns, &p->columns, p->columns.b_stride, w->column + n, width);
            gather(panels, 0, m->b_step, w->b, depth, w->depth, columns, width);
        }
        if (comes_by_panels(p, packs) && (next_b || !is_last)) /* The next panel is needed before all else. */
            expect_b(m->prefetches, p, is_last ? next_b : w, is_last ? 0 : n + PANEL, PANEL);
        if (SG_PREFETCHES && p->second_a && next && width == PANEL && n + 2 * PANEL > w->columns) multiply_and_cut(m, p, next, scratch);
        else multiply(m, width);
    }
}

/* Sums so many pieces, from `w` on, into `result`. Leaves `w` at the piece that this thread is likely to take next. */
SG_LOCAL void sum_pieces(const sg_kernel *k, char *scratch, piece *w, sg_int pieces, real *result, const sg_block *block) {
    const sg_matmul *p = k->params;
    const sg_int tile_size = p->row_block * p->tile_pitch;
    piece *const held = &((stock *)scratch)->held;
    real *const earlier = (real *)(scratch + p->earlier_at), *const panels = (real *)(scratch + p->panels_at);
    const int is_held = p->holds_b && held->b == w->b && held->column == w->column;
    const int packs = !is_held && (p->b_form == SG_B_BY_DEPTH || p->b_form == SG_B_GATHERED);
    const int by_rows = p->b_form == SG_B_BY_DEPTH || p->b_form == SG_B_IN_PLACE;
    sg_int a_rows[SG_MOST_SIDE];
    prefetch_queue prefetches;
    *held = *w;
    for (sg_int turn = 0; turn < pieces; turn++) {
        if (turn && turn % SG_PIECES_PER_SUM == 0)
            for (sg_int i = 0; i < tile_size; i++) earlier[i] = result[i] + (turn > SG_PIECES_PER_SUM ? earlier[i] : 0);
        const int is_last = turn + 1 == pieces, goes_on = !is_last || (block && w->item + 1 < p->batch.count * p->row_blocks);
        const piece next = goes_on ? piece_of(k, w->column, w->item + is_last, is_last ? 0 : w->step + w->depth) : *w;
        const int next_reads_b = goes_on && (is_last ? !p->holds_b || next.b != w->b : !is_held);
        product m = {.c = result, .c_pitch = p->tile_pitch, .rows = w->rows, .taps = 1, .depth = w->depth, .prefetches = &prefetches};
        m.accumulate = turn % SG_PIECES_PER_SUM != 0;
        find_a(&m, p, w, scratch, a_rows);
        clear_prefetches(&prefetches);
        if (next_reads_b && by_rows) expect_b(&prefetches, p, &next, 0, next.columns);
        if (p->expects_held && goes_on && !next_reads_b)
            prefetch_span(&prefetches, panels + (is_last ? 0 : turn + 1) * p->piece_pitch, p->piece_pitch * sizeof(real), 0, 1);
        if (goes_on) expect_a(&prefetches, p, &next);
        if (is_last && block) prefetch_block(&prefetches, &k->parts.store, block);
        const sg_int late = comes_by_panels(p, packs) * w->depth * w->columns * (sg_int)sizeof(real);
        if (late || prefetches.size) pace_prefetches(&prefetches, late, w->rows / SG_TILE_ROWS * w->depth * WHOLE_VECTORS(w->columns) / PANEL);
        add_piece(&m, p, w, goes_on ? &next : 0, next_reads_b ? &next : 0, scratch, panels + turn * p->piece_pitch, packs);
        *w = next;
    }
    if (pieces > SG_PIECES_PER_SUM)
        for (sg_int i = 0; i < tile_size; i++) result[i] += earlier[i];
}

SG_INLINE real *partial_sums(const sg_kernel *k, const sg_matmul *p, sg_int share, sg_int task) {
    return (real *)(k->workspace + p->partials_at) + (share * p->slots * p->column_blocks + task) * p->row_block * p->tile_pitch;
}

/* With too few blocks for the threads, each also takes only a share of the depth. A slot is then one block. */
static void matmul_share_task(const sg_kernel *k, sg_int index, sg_int thread) {
    const sg_matmul *p = k->params;
    const sg_int tasks = p->slots * p->column_blocks, share = index / tasks, task = index % tasks;
    const sg_int first = p->pieces * share / p->shares, end = p->pieces * (share + 1) / p->shares;
    piece w = piece_of(k, task / p->slots * p->column_block, task % p->slots, first * p->depth_block);
    sum_pieces(k, k->scratch + thread * k->scratch_pitch, &w, end - first, partial_sums(k, p, share, task), 0);
}

/* The slots form bands. Tasks run down the slots of a band for each block of columns, and then take the next band. */
static void matmul_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_matmul *p = k->params;
    const sg_int band = ((task / p->column_blocks + 1) * p->bands - 1) / p->slots, top = p->slots * band / p->bands;
    const sg_int height = p->slots * (band + 1) / p->bands - top, place = task - top * p->column_blocks, across = place / height;
    /* Neighbouring columns start at other rows, or their threads would fight for the lines that lie between them. */
    const sg_int slot = top + (place + (p->shares == 1) * (across % 2) * (height / 2)) % height;
    const sg_int column = across * p->column_block, items = p->batch.count * p->row_blocks;
    char *const scratch = k->scratch + thread * k->scratch_pitch;
    real *const result = p->shares > 1 ? partial_sums(k, p, 0, task) : (real *)(scratch + p->result_at);
    piece w = piece_of(k, column, items * slot / p->slots, 0);
    for (sg_int left = items * (slot + 1) / p->slots - w.item; left; left--) {
        const sg_block block = {result, 0, p->tile_pitch, w.batch * p->rows.count + w.row, 1, 0, w.rows, 1, column, w.columns,
                                k->workspace + slot * p->slot_bytes};
        if (p->shares == 1) sum_pieces(k, scratch, &w, p->pieces, result, &block);
        for (sg_int share = 1; share < p->shares; share++) {
            const real *const partial = partial_sums(k, p, share, task);
            for (sg_int i = 0; i < w.rows * p->tile_pitch; i += LANES) *(vec *)(result + i) += *(const vec *)(partial + i);
        }
        sg_run_block(&k->parts.store, &block);
    }
}

SG_EXPORT void sg_run_matmul(const sg_kernel *k, const sg_runner *runner) {
    const sg_matmul *p = k->params;
    for (sg_int thread = 0; thread < k->threads && (p->holds_b || p->second_a); thread++)
        *(stock *)(k->scratch + thread * k->scratch_pitch) = (stock){0};
    if (p->shares > 1) runner->parallel(k, matmul_share_task, p->shares * p->slots * p->column_blocks);
    sg_run_with_totals(k, runner, matmul_task, p->slots * p->column_blocks, p->slots);
}
