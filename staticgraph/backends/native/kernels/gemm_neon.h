/* gemm_neon.h: the microkernel for aarch64, with its 32 registers.
 *
 * NEON's fmla can multiply a vector by one lane of another. So wherever elements of a are adjacent, these loops load them
 * as vectors, and broadcast nothing. That is along the depth for a row-major matrix and for a convolution's channels,
 * and down the rows for a transposed or tiled a. Other layouts, and the steps that fill no vector, are left to
 * gemm_broadcast.h. Each sum takes its products in the same order as there, so the results have the same bits.
 *
 * The compiler makes an fmla by lane of `sum + a[lane] * b`. So this file also compiles for any other processor. */
#include "gemm_broadcast.h"

#define NEON_REGISTERS 32

/* LANES steps, with one vector from each row. A tile of 6 by 4 leaves two registers for b, so b comes a vector at a time. */
SG_INLINE void steps_by_lane(tile_sums sums, const real *const rows[], sg_int at, const real **b, sg_int b_step,
                             const int height, const int vectors) {
    vec a[SG_MOST_TILE_ROWS];
    UNROLLED for (int i = 0; i < height; i++) a[i] = *(const vec *)(rows[i] + at);
    UNROLLED for (int step = 0; step < LANES; step++) {
        SG_OPAQUE(*b); /* GCC would keep an offset for each vector, most of them on the stack. */
        UNROLLED for (int j = 0; j < vectors; j++) {
            const vec column = ((const vec *)*b)[j];
            UNROLLED for (int i = 0; i < height; i++) sums[i][j] = add_broadcast(sums[i][j], a[i][step], column);
        }
        *b += b_step;
    }
}

/* Clang would load each lane by itself from a vector that is only partly used. */
SG_INLINE vec load_whole(const real *from) {
    vec value = *(const vec *)from;
#ifdef __aarch64__
    __asm__("" : "+w"(value));
#endif
    return value;
}

/* One step of adjacent rows. The last vector overlaps the one before it, so that nothing beyond the tile is read. */
SG_INLINE void rows_by_lane(tile_sums sums, tile_cursor *at, const int height, const int vectors) {
    vec columns[SG_PANEL_VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) columns[j] = ((const vec *)at->b)[j];
    vec rows = {0};
    UNROLLED for (int i = 0; i < height; i++) {
        const int top = SG_MIN(i / LANES * LANES, height - LANES);
        if (i % LANES == 0) rows = load_whole(at->a[0] + top);
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = add_broadcast(sums[i][j], rows[i - top], columns[j]);
    }
    at->a[0] += at->a_step;
    at->b += at->b_step;
}

/* Follows a plan for one iteration. With registers to spare and long iterations, that needs no loop of its own. */
SG_INLINE void prefetch_next(prefetch_plan *plan, sg_int *left_in_run) {
    if (!plan->runs) return;
    SG_PREFETCH((const void *)plan->at);
    plan->at += plan->step;
    *left_in_run -= 1;
    if (*left_in_run) return;
    *left_in_run = plan->length;
    next_run(plan);
}

SG_INLINE void tile_along_depth(const product *p, sg_int first, const int height, const int vectors) {
    const sg_int b_step = p->b_step;
    const sg_int iterations = p->depth / LANES; /* For each tap. */
    prefetch_plan plan = {0};
    if (p->prefetches->size) plan = plan_prefetches(p->prefetches, p->taps * p->depth, p->taps * iterations, LANES);
    sg_int left_in_run = plan.length;
    const real *rows[SG_MOST_TILE_ROWS];
    find_rows(rows, p, first, height);
    tile_sums sums;
    clear_sums(sums, height, vectors);
    const real *b = p->b;
    for (sg_int tap = 0; tap < p->taps; tap++) {
        sg_int at = p->a_taps ? p->a_taps[tap] : 0;
        if (p->b_taps) b = p->b + p->b_taps[tap];
        const sg_int tap_end = at + p->depth;
        for (const sg_int vectors_end = at + iterations * LANES; at != vectors_end; at += LANES) {
            prefetch_next(&plan, &left_in_run);
            SG_OPAQUE(at); /* Keeps one index for all rows. */
            steps_by_lane(sums, rows, at, &b, b_step, height, vectors);
        }
        for (; at != tap_end; at++) {
            indirect_step(sums, rows, &at, b, LANES, height, vectors, 0);
            b += b_step;
        }
    }
    store_rows(sums, p, first, height, vectors);
}

SG_INLINE void tile_down_rows(const product *p, sg_int first, const int height, const int vectors) {
    SG_ASSERT(height >= LANES);
    prefetch_plan plan = {0};
    if (p->prefetches->size) plan = plan_prefetches(p->prefetches, p->depth, p->depth, 1);
    tile_cursor at = {.a = {row_of_a(p, first)}, .b = p->b, .a_step = p->a_step, .b_step = p->b_step};
    const real *const b_end = at.b + p->depth * at.b_step;
    tile_sums sums;
    clear_sums(sums, height, vectors);
    for (; plan.runs; next_run(&plan))
        for (const real *const stop = at.b + plan.length * at.b_step; at.b != stop; plan.at += plan.step) {
            SG_PREFETCH((const void *)plan.at);
            rows_by_lane(sums, &at, height, vectors);
        }
    while (at.b != b_end) rows_by_lane(sums, &at, height, vectors);
    store_tile(sums, p->c + first * p->c_pitch, p->c_pitch, p->accumulate, height, vectors);
}

SG_INLINE int can_go_along_depth(const product *p, const int height, const int vectors) {
    const int registers = height * vectors + height + 1; /* For the sums, a and b. */
    return registers <= NEON_REGISTERS && p->a_step == 1 && p->depth >= LANES;
}

SG_INLINE void neon_igemm(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    if (can_go_along_depth(p, height, vectors))
        for (; first < end; first += height) tile_along_depth(p, first, height, vectors);
    else broadcast_igemm(p, first, end, height, vectors);
}

SG_INLINE void neon_gemm(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    if (p->a_pitch == 1)
        for (; first < end; first += height) tile_down_rows(p, first, height, vectors);
    else neon_igemm(p, first, end, height, vectors);
}
