/* tile.h: the products that drivers ask for, on whichever microkernel the processor has.
 *
 * A product here is one panel wide at most. Its width chooses the tile loops, and cover_rows divides its rows among them.
 * microkernel.h is printed from a row of microkernels.py. It has the tile loops, and gives those for a number of vectors
 * as gemm_loops and lanewise_loops. All that is constant, so the compiler leaves only direct calls. */
#include "microkernel.h"

_Static_assert(sizeof(gemm_operand) == sizeof(real), "the drivers pack their operands in words as wide as the sums");
_Static_assert(SG_PANEL_VECTORS <= 4, "multiply chooses among four widths");

#define LANEWISE_COLUMNS (SG_LANEWISE_VECTORS * LANES) /* The most of one product. */

SG_INLINE void cover_rows(const product *p, const tile_loops loops) {
    const sg_int height = loops.height;
    const sg_int rest = (sg_u32)p->rows % (sg_u32)height;
    const sg_int whole = p->rows - rest;
    if (loops.single && p->rows == 1) {
        loops.single(p, 0, p->rows);
        return;
    }
    const int is_plain = loops.direct && !p->c_rows && !p->a_taps;

    /* A plain matrix ends with as many tiles of one row less as make its rows come out even. */
    const sg_int shorter_rows = (height - rest) * (height - 1);
    if (loops.direct_shorter && is_plain && !p->a_rows && rest && shorter_rows <= p->rows) {
        loops.direct(p, 0, p->rows - shorter_rows);
        loops.direct_shorter(p, p->rows - shorter_rows, p->rows);
        return;
    }

    /* Any other product ends with edge tiles, unless the rest is more than one of those. Two of them also beat a full
     * tile and a nearly empty one. */
    sg_int edge = whole;
    if (rest > SG_EDGE_ROWS) edge = p->rows;
    else if (rest && whole && height + rest <= 2 * SG_EDGE_ROWS) edge = whole - height;
    const int is_evenly_spaced = !p->a_rows || (p->in_tiles && height == SG_TILE_ROWS);
    const sg_int direct_end = is_plain && is_evenly_spaced ? SG_MIN(whole, edge) : 0;
    if (direct_end) loops.direct(p, 0, direct_end);
    if (direct_end < edge) loops.indirect(p, direct_end, edge);
    if (edge < p->rows) loops.indirect_edge(p, edge, p->rows);
}

SG_INLINE void multiply(const product *p, sg_int columns) {
    SG_ASSERT(0 < columns && columns <= PANEL);
    if (SG_PANEL_VECTORS > 1 && columns <= LANES) cover_rows(p, gemm_loops(1));
    else if (SG_PANEL_VECTORS > 2 && columns <= 2 * LANES) cover_rows(p, gemm_loops(2));
    else if (SG_PANEL_VECTORS > 3 && columns <= 3 * LANES) cover_rows(p, gemm_loops(3));
    else cover_rows(p, gemm_loops(SG_PANEL_VECTORS));
}

SG_INLINE void multiply_lanewise(const product *p, sg_int columns) {
    SG_ASSERT(0 < columns && columns <= LANEWISE_COLUMNS);
    if (SG_LANEWISE_VECTORS > 1 && columns > LANES) cover_rows(p, lanewise_loops(2));
    else if (SG_LANEWISE_VECTORS > 0) cover_rows(p, lanewise_loops(1));
}

SG_INLINE product product_of_rows(const sg_rows *a, const sg_rows *c) {
    return (product){.a_rows = a->table, .a_pitch = a->pitch, .c_rows = c->table, .c_pitch = c->pitch};
}

/* A product with a table of taps, in blocks of at most `most_steps`. Each block of b then serves all rows from the
 * nearest cache. A block is several whole taps, or a part of one. */
SG_INLINE void multiply_in_k_blocks(const product *whole, sg_int columns, sg_int most_steps, const int lanewise) {
    const sg_int block_taps = SG_MAX(1, most_steps / whole->depth);
    const sg_int blocks_per_tap = (whole->depth + most_steps - 1) / most_steps;
    const sg_int block_depth = (whole->depth + blocks_per_tap - 1) / blocks_per_tap;
    product block = *whole;
    sg_int tap = 0;
    do { /* At least once: a sum of no taps still clears c. */
        for (sg_int k = 0; k < whole->depth; k += block_depth) {
            block.taps = SG_MIN(block_taps, whole->taps - tap);
            block.depth = SG_MIN(block_depth, whole->depth - k);
            block.a = whole->a + k * block.a_step;
            block.a_taps = whole->a_taps + tap;
            block.b = whole->b + (k + (whole->b_taps ? 0 : tap * whole->depth)) * block.b_step;
            if (whole->b_taps) block.b_taps = whole->b_taps + tap;
            if (block.taps == 1) { /* It needs no tables. */
                block.a += block.a_taps[0];
                block.a_taps = 0;
                if (whole->b_taps) block.b += block.b_taps[0];
                block.b_taps = 0;
            }
            if (lanewise) multiply_lanewise(&block, columns);
            else multiply(&block, columns);
            block.accumulate = 1;
        }
        tap += block_taps;
    } while (tap < whole->taps);
}

/* A full panel's product with a tiled a, which fills `copy` on the way. The steps of the copy's source are `step` apart.
 * It returns how many steps of the copy's whole tiles it has finished. */
SG_LOCAL sg_int multiply_while_packing(const product *p, const tiled_copy *copy, sg_int step) {
    tile_loop *const packing = gemm_loops(SG_PANEL_VECTORS).packing;
    const sg_int packs_per_tile = p->depth / 4; /* Each is four steps of one tile of the copy. */
    const sg_int packs = copy->whole * (copy->depth / 4);
    sg_int tiles = packing ? p->rows / SG_TILE_ROWS : 0;
    if (tiles * packs_per_tile > packs) tiles = packs / packs_per_tile;
    const sg_int end = tiles * SG_TILE_ROWS;

    product part = *p;
    part.copy = copy;
    part.copy_step = step;
    if (end) packing(&part, 0, end);
    part.a_rows += end;
    part.c += end * p->c_pitch;
    part.rows -= end;
    if (part.rows) multiply(&part, PANEL);

    const sg_int packed = tiles * packs_per_tile;
    return packed ? packed / copy->whole * 4 : 0;
}
