/* gemm_broadcast.h: the microkernel for any processor, where a word of the operands is as wide as a sum.
 *
 * Each step loads one row of b as vectors. For each row of the tile it then broadcasts one element of a, and adds its
 * products with those vectors to the row's sums. It is written in vector extensions, so the compiler chooses the
 * instructions. Much of its shape is there to keep the sums and the addresses in registers: compare the assembly of the
 * inner loops after any change. */
#include "narrow.h"
#include "product.h"

#define ROW_GROUPS ((SG_MOST_TILE_ROWS + 2) / 3)
#define LEAST_DEPTH_TO_PREFETCH_C 48

/* Tuned for AMD's cores, GCC would load the vector again in each multiply-add, and the loads would set the pace. */
SG_INLINE vec load_once(const real *from) {
    vec value = *(const vec *)from;
#if (defined(__AVX512F__) || (defined(__FMA__) && SG_VECTOR_BYTES <= 32)) && !defined(__clang__) && !defined(SG_PORTABLE)
    __asm__("" : "+v"(value));
#endif
    return value;
}

/* Written out in the loops, these have GCC move the sums from register to register at each step. */
#if SG_OPERAND_BYTES == 2
SG_INLINE vec add_broadcast(vec sum, sg_pair a, vec b) { return add_pairs(sum, (words){0} + sg_bits(a), (words)b); }
#else
SG_INLINE vec add_broadcast(vec sum, real a, vec b) { return sum + a * b; }
#endif
SG_INLINE vec add_lanewise(vec sum, vec a, vec b) { return sum + a * b; }

/* One step of rows that lie anywhere, at `*index` of each. */
SG_INLINE void indirect_step(tile_sums sums, const real *const rows[], sg_int *index, const real *b, sg_int b_across,
                             const int height, const int vectors, const int lanewise) {
    SG_OPAQUE(*index); /* Keeps one index for all rows, where GCC would work out each address. */
    const sg_int at = *index;
    vec columns[SG_PANEL_VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) columns[j] = load_once(b + j * b_across);
    UNROLLED for (int i = 0; i < height; i++)
        UNROLLED for (int j = 0; j < vectors; j++) {
            if (lanewise) sums[i][j] = add_lanewise(sums[i][j], ((const vec *)(rows[i] + at))[j], columns[j]);
            else sums[i][j] = add_broadcast(sums[i][j], rows[i][at], columns[j]);
        }
}

SG_INLINE void indirect_tile(const product *p, sg_int first, const int height, const int vectors, const int lanewise) {
    const int may_prefetch = SG_PREFETCHES && height > SG_EDGE_ROWS;
    prefetch_plan plan = {0};
    if (may_prefetch && p->prefetches->size)
        plan = plan_prefetches(p->prefetches, p->taps * p->depth, p->taps * p->depth, 1);
    const sg_int a_step = p->a_step, b_step = p->b_step;
    const sg_int depth = p->depth;
    const sg_int b_across = lanewise ? p->b_across : LANES;
    const real *rows[SG_MOST_TILE_ROWS];
    find_rows(rows, p, first, height);
    tile_sums sums;
    clear_sums(sums, height, vectors);
    const real *b = p->b;
    sg_int left_in_run = plan.length;
    for (sg_int tap = 0; tap < p->taps; tap++) {
        sg_int at = p->a_taps ? p->a_taps[tap] : 0;
        if (p->b_taps) b = p->b + p->b_taps[tap];
        const real *const tap_end = b + depth * b_step;
        sg_int left_in_tap = depth;
        while (may_prefetch && plan.runs && left_in_tap) {
            const sg_int steps = SG_MIN(left_in_tap, left_in_run);
            for (const real *const stop = b + steps * b_step; b != stop; b += b_step) {
                SG_PREFETCH((const void *)plan.at);
                indirect_step(sums, rows, &at, b, b_across, height, vectors, lanewise);
                at += a_step;
                plan.at += plan.step;
            }
            left_in_tap -= steps;
            left_in_run -= steps;
            if (!left_in_run) {
                left_in_run = plan.length;
                next_run(&plan);
            }
        }
        for (; b != tap_end; b += b_step) {
            indirect_step(sums, rows, &at, b, b_across, height, vectors, lanewise);
            at += a_step;
        }
    }
    store_rows(sums, p, first, height, vectors);
}

SG_INLINE void broadcast_igemm(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    for (; first < end; first += height) indirect_tile(p, first, height, vectors, 0);
}

SG_INLINE void lanewise_igemm(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    for (; first < end; first += height) indirect_tile(p, first, height, vectors, 1);
}

/* Where a tile of evenly spaced rows has got to. Three rows share a pointer, from which x86 can address them all. So no
 * address has to leave its register. */
typedef struct {
    const real *a[ROW_GROUPS];
    const real *b;
    sg_int row_bytes, a_step, b_step;
} tile_cursor;

SG_INLINE const void *row_at(const tile_cursor *at, const int row) {
    return (const char *)at->a[row / 3] + row % 3 * at->row_bytes;
}

SG_INLINE void direct_step(tile_sums sums, tile_cursor *at, const int height, const int vectors) {
    vec columns[SG_PANEL_VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) columns[j] = load_once(at->b + j * LANES);
    UNROLLED for (int i = 0; i < height; i++) {
        if (i % 3 == 0) SG_OPAQUE(at->a[i / 3]);
        const real a = *(const real *)row_at(at, i);
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = add_broadcast(sums[i][j], a, columns[j]);
    }
    UNROLLED for (int i = 0; i < height; i += 3) at->a[i / 3] += at->a_step;
    at->b += at->b_step;
}

/* One to four steps. As a loop within a loop, GCC would unroll the wrong one. */
SG_INLINE void direct_steps(tile_sums sums, tile_cursor *at, const int count, const int height, const int vectors) {
    direct_step(sums, at, height, vectors);
    if (count > 1) direct_step(sums, at, height, vectors);
    if (count > 2) direct_step(sums, at, height, vectors);
    if (count > 3) direct_step(sums, at, height, vectors);
}

/* A tile's steps come in three stages: those that follow the prefetch plan, those after it, and the tail, during which
 * the tile's rows of c are fetched. */
SG_INLINE void broadcast_gemm(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    const int unroll = vectors == SG_PANEL_VECTORS ? SG_UNROLLED_STEPS : 1;
    const sg_int b_step = p->b_step;
    const sg_int tail = SG_PREFETCHES && p->depth >= LEAST_DEPTH_TO_PREFETCH_C ? 2 * height : 0;
    const sg_int iterations = (p->depth - tail) / unroll;
    tile_cursor at = {.row_bytes = p->a_pitch * (sg_int)sizeof(real), .a_step = p->a_step, .b_step = b_step};
    for (; first < end; first += height) {
        prefetch_plan plan = {0};
        if (SG_PREFETCHES && p->prefetches->size && iterations)
            plan = plan_prefetches(p->prefetches, p->depth - tail, iterations, unroll);
        at.b = p->b;
        UNROLLED for (int i = 0; i < height; i += 3) at.a[i / 3] = row_of_a(p, first + i);
        tile_sums sums;
        clear_sums(sums, height, vectors);

        for (; plan.runs; next_run(&plan))
            for (const real *const stop = at.b + plan.length * unroll * b_step; at.b != stop; plan.at += plan.step) {
                SG_PREFETCH((const void *)plan.at);
                direct_steps(sums, &at, unroll, height, vectors);
            }

        const real *const unrolled_end = p->b + iterations * unroll * b_step;
        while (at.b != unrolled_end) direct_steps(sums, &at, unroll, height, vectors);
        const real *const tail_start = p->b + (p->depth - tail) * b_step;
        while (unroll > 1 && at.b != tail_start) direct_step(sums, &at, height, vectors);

        const sg_int c_pitch = p->c_pitch;
        real *const c = p->c + first * c_pitch;
        const real *const c_end = c + tail / 2 * c_pitch;
        for (const real *row = c; row != c_end; row += c_pitch) {
            prefetch_for_write(row, vectors * LANES);
            direct_steps(sums, &at, 2, height, vectors);
        }
        store_tile(sums, c, c_pitch, p->accumulate, height, vectors);
    }
}

/* The multiply-adds leave the stores idle. So before every four steps, this packs four steps of one tile of the copy.
 * It goes across the copy's whole tiles, and then on to their next four steps. */
SG_INLINE void broadcast_packing(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    const sg_int tiles = p->copy->whole, tile_pitch = p->copy->pitch;
    const sg_int source_step = p->copy_step;
    const sg_int iterations = p->depth / 4;
    const real *from = p->copy->source;
    real *to = p->copy->tiles;
    sg_int tiles_left = tiles;
    tile_cursor at = {.row_bytes = sizeof(real), .a_step = height, .b_step = p->b_step};
    for (; first < end; first += height) {
        at.b = p->b;
        UNROLLED for (int i = 0; i < height; i += 3) at.a[i / 3] = p->a + p->a_rows[first] + i;
        tile_sums sums;
        clear_sums(sums, height, vectors);
        const real *const unrolled_end = at.b + 4 * iterations * at.b_step;
        while (at.b != unrolled_end) {
            if (!SG_LIKELY(tiles_left > 0)) {
                tiles_left = tiles;
                to += 4 * height - tiles * tile_pitch;
                from += 4 * source_step - tiles * height;
            }
            tiles_left--;
            const real *const steps[4] = {from, from + source_step, from + 2 * source_step, from + 3 * source_step};
            prefetch_for_write(to + 8 * height, 4 * height);
            pack_four_steps(to, steps, 0);
            direct_steps(sums, &at, 4, height, vectors);
            to += tile_pitch;
            from += height;
        }
        const real *const b_end = p->b + p->depth * at.b_step;
        while (at.b != b_end) direct_step(sums, &at, height, vectors);
        store_tile(sums, p->c + first * p->c_pitch, p->c_pitch, p->accumulate, height, vectors);
    }
}
