/* matmul.h: c[batch][rows][columns] = a[batch][rows][depth] * b[batch][depth][columns], where each of the four is any
 * number of strided axes. args: a, b. Transposed operands cost no pass of their own: b is packed a block at a time, and a
 * is read where it lies if the caches allow. A thread that `holds_b` packs a block of columns once for all its rows. */
#include "gather.h"
#include "tile.h"

SG_LOCAL void list_offsets(sg_int *offsets, const sg_axis_group *group, const sg_int *strides, sg_int first, sg_int count) {
    const sg_int inner = group->axes - 1, step = strides[inner];
    for (sg_int done = 0; done < count;) {
        sg_int rest = first + done, start = 0, run = count - done;
        for (sg_int axis = inner; axis > 0; rest /= group->extent[axis--]) {
            if (axis == inner) run = SG_MIN(run, group->extent[axis] - rest % group->extent[axis]);
            start += rest % group->extent[axis] * strides[axis];
        }
        start += rest * strides[0];
        for (sg_int i = 0; i < run; i++) offsets[done + i] = start + i * step;
        done += run;
    }
}

/* A block of the result, and the part of the depth that is being added to it. */
typedef struct {
    const real *a, *b; /* Where its matrices start. */
    sg_int batch, row, rows, column, columns, step, depth;
} piece;

SG_LOCAL piece piece_of(const sg_kernel *k, sg_int column, sg_int item, sg_int step) {
    const sg_matmul *p = k->params;
    const sg_int batch = item / p->row_blocks, row = item % p->row_blocks * p->row_block;
    sg_int a_start, b_start;
    list_offsets(&a_start, &p->batch, p->batch.a_stride, batch, 1);
    list_offsets(&b_start, &p->batch, p->batch.b_stride, batch, 1);
    return (piece){(const real *)k->parts.entry.args[0] + a_start, (const real *)k->parts.entry.args[1] + b_start,
                   batch, row, SG_MIN(p->row_block, p->rows.count - row), column, SG_MIN(p->column_block, p->columns.count - column),
                   step, SG_MIN(p->depth_block, p->depth.count - step)};
}

/* A block of a plain matrix, if it lies along one of its axes. */
SG_LOCAL void expect_matrix(lookahead *ahead, const real *start, sg_int down, sg_int across, sg_int rows, sg_int columns) {
    const sg_int size = sizeof(real);
    if (across == 1) expect_span(ahead, start, columns * size, down * size, rows);
    else if (down == 1) expect_span(ahead, start, rows * size, across * size, columns);
}

SG_INLINE void expect_a(lookahead *ahead, const sg_matmul *p, const piece *w) {
    const sg_int down = p->rows.a_stride[0], across = p->depth.a_stride[0];
    if (p->expects_a) expect_matrix(ahead, w->a + w->row * down + w->step * across, down, across, w->rows, w->depth);
}

SG_INLINE void expect_b(lookahead *ahead, const sg_matmul *p, const piece *w, sg_int n, sg_int columns) {
    const sg_int down = p->depth.b_stride[0], across = p->columns.b_stride[0];
    if (p->expects_b) expect_matrix(ahead, w->b + w->step * down + (w->column + n) * across, down, across, w->depth, columns);
}

/* Copies an a whose rows are adjacent as [tile][step][row], so that a tile reads no lines that are mostly others'. */
SG_LOCAL void cut_tiles(real *tiles, sg_int pitch, const real *a, const sg_int *steps, sg_int depth, sg_int rows) {
    enum { STEPS = 4, HEIGHT = SG_TILE_ROWS, WIDE = 8 }; /* A wide copy spills into the next step, which comes later. */
    sg_int k = 0, done = 0;
    for (; k + STEPS <= depth; k += STEPS) {
        const real *from[STEPS];
        UNROLLED for (int j = 0; j < STEPS; j++) from[j] = a + steps[k + j];
        real *to = tiles + k * HEIGHT;
        for (done = 0; done + WIDE <= rows; done += HEIGHT, to += pitch)
            UNROLLED for (int j = 0; j < STEPS; j++) copy_eight(to + j * HEIGHT, from[j] + done);
        for (sg_int r = done; r < rows; r++)
            UNROLLED for (int j = 0; j < STEPS; j++) tiles[r / HEIGHT * pitch + (k + j) * HEIGHT + r % HEIGHT] = from[j][r];
    }
    for (; k < depth; k++)
        for (sg_int r = 0; r < rows; r++) tiles[r / HEIGHT * pitch + k * HEIGHT + r % HEIGHT] = a[steps[k] + r];
}

/* Points the product at the piece's a: where it lies, or at a copy. */
SG_LOCAL void find_a(product *m, const sg_matmul *p, const piece *w, real *copy, sg_int *rows) {
    sg_int depth[SG_MOST_SIDE];
    const int has_table = p->pack_a || p->rows.axes > 1;
    list_offsets(rows, &p->rows, p->rows.a_stride, w->row, has_table ? w->rows : 1);
    list_offsets(depth, &p->depth, p->depth.a_stride, w->step, p->pack_a ? w->depth : 1);
    if (!p->pack_a) {
        m->a = w->a + depth[0] + (has_table ? 0 : rows[0]), m->a_rows = has_table ? rows : 0;
        m->a_pitch = p->rows.a_stride[0], m->a_step = p->depth.a_stride[0];
    } else if (p->a_by_depth) {
        cut_tiles(copy, p->a_pitch, w->a + rows[0], depth, w->depth, w->rows);
        for (sg_int r = 0; r < w->rows; r++) rows[r] = r / SG_TILE_ROWS * p->a_pitch + r % SG_TILE_ROWS;
        m->a = copy, m->a_rows = rows, m->in_tiles = 1, m->a_pitch = 1, m->a_step = SG_TILE_ROWS;
    } else {
        gather(copy, 0, p->a_pitch, w->a, rows, w->rows, depth, w->depth);
        m->a = copy, m->a_pitch = p->a_pitch, m->a_step = 1;
    }
}

/* All panels of a b whose columns are adjacent, in the order of its memory. */
SG_LOCAL void cut_rows(real *panels, sg_int pitch, const real *b, const sg_int *rows, sg_int depth, sg_int columns) {
    const sg_int whole = columns / PANEL, rest = columns % PANEL;
    for (sg_int k = 0; k < depth; k++) {
        const real *from = b + rows[k];
        for (sg_int n = 0; n < whole; n++, from += PANEL)
            UNROLLED for (sg_int c = 0; c < PANEL; c += LANES) *(vec *)(panels + n * pitch + k * PANEL + c) = *(const vec *)(from + c);
        real *const last = panels + whole * pitch + k * WHOLE_VECTORS(rest);
        sg_int c = 0;
        for (; c + LANES <= rest; c += LANES) *(vec *)(last + c) = *(const vec *)(from + c);
        UNROLLED for (sg_int i = 0; i < LANES - 1; i++)
            if (c + i < rest) last[c + i] = from[c + i];
    }
}

/* Adds a piece's products to the tile. With `packs`, its panels of b have yet to be filled. */
SG_LOCAL void add_piece(product *m, const sg_matmul *p, const piece *w, const piece *next, real *panels, int packs) {
    sg_int depth[SG_MOST_SIDE], columns[PANEL];
    real *const result = m->c;
    if (packs) list_offsets(depth, &p->depth, p->depth.b_stride, w->step, w->depth);
    if (packs && p->b_by_depth) cut_rows(panels, p->panel_pitch, w->b + w->column, depth, w->depth, w->columns);
    for (sg_int n = 0; n < w->columns; n += PANEL, panels += p->panel_pitch) {
        const sg_int width = SG_MIN(PANEL, w->columns - n);
        m->b = panels, m->b_step = p->packed_b ? PANEL : WHOLE_VECTORS(width), m->c = result + n;
        if (p->packed_b) m->b = w->b + (w->column + n) * p->depth.count + w->step * PANEL;
        if (packs && !p->b_by_depth) { /* Each panel is packed as its turn comes, so the next one is needed first. */
            list_offsets(columns, &p->columns, p->columns.b_stride, w->column + n, width);
            gather(panels, 0, m->b_step, w->b, depth, w->depth, columns, width);
            if (n + PANEL < w->columns) expect_b(m->ahead, p, w, n + PANEL, PANEL);
            else if (next) expect_b(m->ahead, p, next, 0, PANEL);
        }
        multiply(m, width);
    }
}

static void matmul_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_matmul *p = k->params;
    const sg_int slot = task % p->slots, column = task / p->slots * p->column_block, items = p->batch.count * p->row_blocks;
    const sg_int first = items * slot / p->slots, end = items * (slot + 1) / p->slots, tile_size = p->row_block * p->tile_pitch;
    char *const scratch = k->scratch + thread * k->scratch_pitch;
    piece *const held = (piece *)scratch; /* Whose b this thread has packed. */
    real *const result = (real *)(scratch + p->result_at), *const earlier = (real *)(scratch + p->earlier_at);
    sg_int a_rows[SG_MOST_SIDE];
    lookahead ahead;
    piece w = piece_of(k, column, first, 0);
    for (sg_int item = first; item < end; item++) {
        const sg_block block = {result, 0, p->tile_pitch, w.batch * p->rows.count + w.row, 1, 0, w.rows, 1, column, w.columns,
                                k->workspace + slot * p->slot_bytes};
        const int packs = !p->packed_b && (!p->holds_b || held->b != w.b || held->column != column);
        *held = w;
        for (sg_int turn = 0; turn < p->pieces; turn++) {
            if (turn && turn % SG_PIECES_PER_SUM == 0)
                for (sg_int i = 0; i < tile_size; i++) earlier[i] = result[i] + (turn > SG_PIECES_PER_SUM ? earlier[i] : 0);
            const int is_last = turn + 1 == p->pieces, goes_on = !is_last || item + 1 < items;
            const piece next = goes_on ? piece_of(k, column, item + is_last, is_last ? 0 : w.step + w.depth) : w;
            const int next_packs = goes_on && (is_last ? !p->holds_b || next.b != w.b : packs);
            product m = {.c = result, .c_pitch = p->tile_pitch, .rows = w.rows, .taps = 1, .depth = w.depth, .ahead = &ahead};
            m.accumulate = turn % SG_PIECES_PER_SUM != 0;
            find_a(&m, p, &w, (real *)(scratch + p->a_at), a_rows);
            expect_nothing(&ahead);
            if (next_packs && p->b_by_depth) expect_b(&ahead, p, &next, 0, next.columns);
            if (goes_on) expect_a(&ahead, p, &next);
            if (is_last) expect_block(&ahead, &k->parts.store, &block);
            const sg_int late = packs && !p->b_by_depth ? w.depth * w.columns * (sg_int)sizeof(real) : 0;
            set_pace(&ahead, late, w.rows / SG_TILE_ROWS * w.depth * WHOLE_VECTORS(w.columns) / PANEL);
            add_piece(&m, p, &w, next_packs ? &next : 0, (real *)(scratch + p->panels_at) + turn * p->piece_pitch, packs);
            w = next;
        }
        if (p->pieces > SG_PIECES_PER_SUM)
            for (sg_int i = 0; i < tile_size; i++) result[i] += earlier[i];
        sg_run_block(&k->parts.store, &block);
    }
}

SG_EXPORT void sg_run_matmul(const sg_kernel *k, const sg_runner *runner) {
    const sg_matmul *p = k->params;
    for (sg_int thread = 0; thread < k->threads && p->holds_b; thread++) ((piece *)(k->scratch + thread * k->scratch_pitch))->b = 0;
    sg_run_with_totals(k, runner, matmul_task, p->slots * p->column_blocks, p->slots);
}
