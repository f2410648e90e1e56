/* packing.h: copies of a matmul's operands in the order that the microkernel reads them, for operands that lie with
 * their depth outermost. gather.h copies the others. */
#include "tile.h"

/* All panels of a b whose columns are adjacent, in the order of its memory. */
SG_LOCAL void pack_panels(real *panels, sg_int pitch, const real *b, const sg_int *rows, sg_int depth, sg_int columns) {
    const sg_int whole = columns / PANEL, rest = columns % PANEL;
    for (sg_int k = 0; k < depth; k++) {
        const real *from = b + rows[k];
        for (sg_int n = 0; n < whole; n++, from += PANEL) {
            real *const to = panels + n * pitch + k * PANEL;
            prefetch_for_write(to + 2 * PANEL, PANEL);
            UNROLLED for (sg_int c = 0; c < PANEL; c += LANES) *(vec *)(to + c) = *(const vec *)(from + c);
        }
        real *const last = panels + whole * pitch + k * WHOLE_VECTORS(rest);
        const sg_int readable = rows[k] + LANES <= rows[depth - 1] ? WHOLE_VECTORS(rest) : rest; /* Up to a later row. */
        sg_int c = 0;
        UNROLLED for (int j = 0; j < SG_PANEL_VECTORS; j++)
            if (c + LANES <= readable) {
                *(vec *)(last + c) = *(const vec *)(from + c);
                c += LANES;
            }
        for (; c < rest; c++) last[c] = from[c];
    }
}

/* Fills the copy, but for the first `done` steps of its whole tiles. */
SG_LOCAL void pack_tiles(const tiled_copy *copy, const sg_int *steps, sg_int done) {
    const sg_int fours = copy->depth / 4 * 4, rows = copy->whole * SG_TILE_ROWS, pitch = copy->pitch;
    const real *const a = copy->source;
    for (sg_int k = done; k < fours; k += 4) {
        const real *const from[4] = {a + steps[k], a + steps[k + 1], a + steps[k + 2], a + steps[k + 3]};
        real *to = copy->tiles + k * SG_TILE_ROWS;
        for (sg_int row = 0; row < rows; row += SG_TILE_ROWS, to += pitch) {
            prefetch_for_write(to + 8 * SG_TILE_ROWS, 4 * SG_TILE_ROWS);
            pack_four_steps(to, from, row);
        }
    }
    for (sg_int row = fours < copy->depth ? 0 : rows; row < copy->rows; row++) {
        real *const to = copy->tiles + row / SG_TILE_ROWS * pitch + row % SG_TILE_ROWS;
        for (sg_int k = row < rows ? fours : 0; k < copy->depth; k++) to[k * SG_TILE_ROWS] = a[steps[k] + row];
    }
}
