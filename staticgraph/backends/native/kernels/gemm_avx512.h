/* gemm_avx512.h: the float32 microkernel for AVX-512. It is gemm_broadcast.h, except for a gemm of one vector.
 *
 * There each multiply-add would have a load of its own, and the loads would set the pace. So these loops broadcast two
 * adjacent elements of a at once, into alternate lanes: two steps of one row, or one step of two rows. They interleave
 * b to match, in two vectors, and separate the even and the odd lanes of the sums at the end. */
#include "gemm_broadcast.h"

#define PAIRED_ROWS 8

/* The same choice of four lanes in each quarter of the vectors. From 16 on, they are those of b. */
#define SHUFFLE_QUARTERS(a, b, w, x, y, z)                                                                             \
    (vec)SHUFFLE((words)(a), (words)(b), w, x, y, z, w + 4, x + 4, y + 4, z + 4, w + 8, x + 8, y + 8, z + 8, w + 12, \
                 x + 12, y + 12, z + 12)

SG_INLINE vec broadcast_pair(const void *from) {
    typedef sg_u64 pair __attribute__((aligned(4), may_alias));
    typedef sg_u64 pairs __attribute__((vector_size(64)));
    return (vec)((pairs){0} + *(const pair *)from);
}

/* Two steps, or with `pairs_rows` one. */
SG_INLINE void paired_step(tile_sums sums, tile_cursor *at, const int pairs_rows) {
    const vec even = *(const vec *)at->b;
    const vec odd = pairs_rows ? even : *(const vec *)(at->b + at->b_step);
    const vec low = SHUFFLE_QUARTERS(even, odd, 0, 16, 1, 17);
    const vec high = SHUFFLE_QUARTERS(even, odd, 2, 18, 3, 19);
    UNROLLED for (int i = 0; i < PAIRED_ROWS; i += pairs_rows ? 2 : 1) {
        if (i % 3 == 0 && !pairs_rows) SG_OPAQUE(at->a[i / 3]);
        const vec a = broadcast_pair(pairs_rows ? at->a[0] + i : row_at(at, i));
        sums[i][0] = add_lanewise(sums[i][0], a, low);
        sums[i][1] = add_lanewise(sums[i][1], a, high);
    }
    UNROLLED for (int i = 0; i < PAIRED_ROWS; i += 3) at->a[i / 3] += at->a_step;
    at->b += pairs_rows ? at->b_step : 2 * at->b_step;
}

SG_INLINE void paired_tiles(const product *p, sg_int first, sg_int end, const int pairs_rows) {
    const int steps = pairs_rows ? 1 : 2; /* In each iteration. */
    const sg_int depth = p->depth;
    const sg_int c_pitch = p->c_pitch;
    const real *const b_end = p->b + depth * p->b_step;
    tile_cursor at = {.row_bytes = p->a_pitch * (sg_int)sizeof(real), .b_step = p->b_step};
    at.a_step = pairs_rows ? p->a_step : 2;
    for (; first < end; first += PAIRED_ROWS) {
        prefetch_plan plan = {0};
        if (p->prefetches->size) plan = plan_prefetches(p->prefetches, depth, depth / steps, steps);
        at.b = p->b;
        UNROLLED for (int i = 0; i < PAIRED_ROWS; i += 3) at.a[i / 3] = p->a + (first + i) * p->a_pitch;
        tile_sums sums;
        clear_sums(sums, PAIRED_ROWS, 2);
        for (; plan.runs; next_run(&plan))
            for (const real *const stop = at.b + plan.length * steps * at.b_step; at.b != stop; plan.at += plan.step) {
                SG_PREFETCH((const void *)plan.at);
                paired_step(sums, &at, pairs_rows);
            }
        while (at.b != b_end) paired_step(sums, &at, pairs_rows);
        UNROLLED for (int i = 0; i < PAIRED_ROWS; i += pairs_rows ? 2 : 1) {
            const vec even = SHUFFLE_QUARTERS(sums[i][0], sums[i][1], 0, 2, 16, 18);
            const vec odd = SHUFFLE_QUARTERS(sums[i][0], sums[i][1], 1, 3, 17, 19);
            if (pairs_rows) {
                sums[i][0] = even;
                sums[i + 1][0] = odd;
            } else {
                sums[i][0] = even + odd;
            }
        }
        store_tile(sums, p->c + first * c_pitch, c_pitch, p->accumulate, PAIRED_ROWS, 1);
    }
}

SG_LOCAL void gemm_f32_8x1_paired_steps(const product *p, sg_int first, sg_int end) {
    check_gemm(p, first, end, PAIRED_ROWS);
    SG_ASSERT(p->a_step == 1 && p->depth % 2 == 0);
    paired_tiles(p, first, end, 0);
}

SG_LOCAL void gemm_f32_8x1_paired_rows(const product *p, sg_int first, sg_int end) {
    check_gemm(p, first, end, PAIRED_ROWS);
    SG_ASSERT(p->a_pitch == 1);
    paired_tiles(p, first, end, 1);
}

SG_INLINE void paired_gemm(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    const int may_pair = height == PAIRED_ROWS && vectors == 1;
    if (may_pair && p->a_step == 1 && p->depth % 2 == 0) gemm_f32_8x1_paired_steps(p, first, end);
    else if (may_pair && p->a_pitch == 1) gemm_f32_8x1_paired_rows(p, first, end);
    else broadcast_gemm(p, first, end, height, vectors);
}
