/* packing.h: copies of a matmul's operands in the order that the microkernel reads them, for operands that lie with
 * their depth outermost. gather.h copies the others. */
#include "tile.h"

/* All panels of a b whose columns are adjacent, in the order of its memory. */
SG_LOCAL void cut_rows(real *panels, sg_int pitch, const real *b, const sg_int *rows, sg_int depth, sg_int columns) {
    const sg_int whole = columns / PANEL, rest = columns % PANEL;
    for (sg_int k = 0; k < depth; k++) {
        const real *from = b + rows[k];
        for (sg_int n = 0; n < whole; n++, from += PANEL) {
            real *const to = panels + n * pitch + k * PANEL;
            will_write(to + 2 * PANEL, PANEL);
            UNROLLED for (sg_int c = 0; c < PANEL; c += LANES) *(vec *)(to + c) = *(const vec *)(from + c);
        }
        real *const last = panels + whole * pitch + k * WHOLE_VECTORS(rest);
        const sg_int readable = rows[k] + LANES <= rows[depth - 1] ? WHOLE_VECTORS(rest) : rest; /* Up to a later row. */
        sg_int c = 0;
        UNROLLED for (int j = 0; j < SG_PANEL_VECTORS; j++)
            if (c + LANES <= readable) *(vec *)(last + c) = *(const vec *)(from + c), c += LANES;
        for (; c < rest; c++) last[c] = from[c];
    }
}

/* An a whose rows are adjacent becomes [tile][step][row], so that a tile reads no lines that are mostly others'. */
typedef struct {
    real *tiles;
    const real *source;
    sg_int pitch, rows, depth;
    sg_int whole; /* Tiles that cut_four may take. */
} tiled_copy;

/* Four steps of a tile, from `row` on. Reads up to eight rows of each. */
SG_INLINE void cut_four(real *to, const real *const from[4], sg_int row) {
#if SG_TILE_ROWS == 6 && SG_VECTOR_BYTES >= 32 && !defined(SG_PORTABLE)
    if (LANES >= 8) { /* Whole vectors, since a store across two lines is slow. */
        octet in[4];
        UNROLLED for (int j = 0; j < 4; j++) in[j] = *(const octet *)(from[j] + row);
        ((octet *)to)[0] = SHUFFLE(in[0], in[1], 0, 1, 2, 3, 4, 5, 8, 9);
        ((octet *)to)[1] = SHUFFLE(in[1], in[2], 2, 3, 4, 5, 8, 9, 10, 11);
        ((octet *)to)[2] = SHUFFLE(in[2], in[3], 4, 5, 8, 9, 10, 11, 12, 13);
        return;
    }
#endif
    UNROLLED for (int j = 0; j < 4; j++) sg_memcpy(to + j * SG_TILE_ROWS, from[j] + row, SG_TILE_ROWS * sizeof(real));
}

/* Fills the copy, but for the first `done` steps of its whole tiles. */
SG_LOCAL void cut_tiles(const tiled_copy *copy, const sg_int *steps, sg_int done) {
    const sg_int fours = copy->depth / 4 * 4, rows = copy->whole * SG_TILE_ROWS, pitch = copy->pitch;
    const real *const a = copy->source;
    for (sg_int k = done; k < fours; k += 4) {
        const real *const from[4] = {a + steps[k], a + steps[k + 1], a + steps[k + 2], a + steps[k + 3]};
        real *to = copy->tiles + k * SG_TILE_ROWS;
        for (sg_int row = 0; row < rows; row += SG_TILE_ROWS, to += pitch)
            will_write(to + 8 * SG_TILE_ROWS, 4 * SG_TILE_ROWS), cut_four(to, from, row);
    }
    for (sg_int row = fours < copy->depth ? 0 : rows; row < copy->rows; row++) {
        real *const to = copy->tiles + row / SG_TILE_ROWS * pitch + row % SG_TILE_ROWS;
        for (sg_int k = row < rows ? fours : 0; k < copy->depth; k++) to[k * SG_TILE_ROWS] = a[steps[k] + row];
    }
}

/* A full panel's product with a tiled a. The multiply-adds leave the stores idle, so it fills another copy on the way,
 * whose source has steps that are `step` apart. Returns how many of those it finished. */
SG_LOCAL sg_int multiply_while_cutting(const product *p, const tiled_copy *copy, sg_int step) {
    enum { HEIGHT = SG_TILE_ROWS, VECTORS = SG_PANEL_VECTORS };
    const sg_int tiles = copy->whole, pitch = copy->pitch, b_step = p->b_step, fours = p->depth / 4;
    const sg_int cuts = tiles * (copy->depth / 4);
    const real *from = copy->source;
    real *to = copy->tiles;
    sg_int first = 0, left = tiles, done = 0;
    for (; first + HEIGHT <= p->rows && done + fours <= cuts; first += HEIGHT, done += fours) {
        vec sum[8][4];
        const real *a[3], *b = p->b;
        UNROLLED for (int i = 0; i < HEIGHT; i += 3) a[i / 3] = p->a + p->a_rows[first] + i;
        UNROLLED for (int i = 0; i < HEIGHT; i++) UNROLLED for (int j = 0; j < VECTORS; j++) sum[i][j] = (vec){0};
        for (const real *const stop = b + 4 * fours * b_step; b != stop; to += pitch, from += HEIGHT) {
            if (!left--) left = tiles - 1, to += 4 * HEIGHT - tiles * pitch, from += 4 * step - tiles * HEIGHT;
            will_write(to + 8 * HEIGHT, 4 * HEIGHT);
            cut_four(to, (const real *const[]){from, from + step, from + 2 * step, from + 3 * step}, 0);
            add_plain_steps(sum, a, sizeof(real), HEIGHT, &b, b_step, 4, HEIGHT, VECTORS);
        }
        for (const real *const stop = p->b + p->depth * b_step; b != stop; b += b_step)
            add_plain_products(sum, a, sizeof(real), HEIGHT, b, HEIGHT, VECTORS);
        finish_tile(sum, p->c + first * p->c_pitch, p->c_pitch, p->accumulate, HEIGHT, VECTORS);
    }
    product rest = *p;
    rest.a_rows += first, rest.c += first * p->c_pitch, rest.rows -= first;
    if (rest.rows) multiply(&rest, PANEL);
    return done ? done / tiles * 4 : 0;
}
