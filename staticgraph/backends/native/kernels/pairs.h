/* pairs.h: the microkernel for one vector of columns of a plain matrix, with AVX-512.
 *
 * There each multiply-add would have a load of its own, and the loads would set the pace. So this form loads two adjacent
 * float32 of a at once, into alternate lanes: two steps of a row, or with `of_rows` one step of two rows. */
#include "product.h"

#if SG_VECTOR_BYTES == 64 && !defined(SG_PORTABLE)
#define IN_FOURS(a, b, w, x, y, z) \
    (vec)SHUFFLE((words)(a), (words)(b), w, x, y, z, w + 4, x + 4, y + 4, z + 4, w + 8, x + 8, y + 8, z + 8, w + 12, x + 12, y + 12, z + 12)

SG_INLINE void add_pairs(vec sum[8][4], const real *a[3], sg_int pitch, sg_int step, const real *b, sg_int b_step, const int of_rows) {
    typedef sg_u64 pair __attribute__((aligned(4), may_alias));
    typedef sg_u64 pairs __attribute__((vector_size(64)));
    const vec one = *(const vec *)b, other = *(const vec *)(b + !of_rows * b_step);
    const vec low = IN_FOURS(one, other, 0, 16, 1, 17), high = IN_FOURS(one, other, 2, 18, 3, 19);
    UNROLLED for (int i = 0; i < 8; i += 1 + of_rows) {
        if (i % 3 == 0 && !of_rows) SG_OPAQUE(a[i / 3]);
        const char *const at = of_rows ? (const char *)(a[0] + i) : (const char *)a[i / 3] + i % 3 * pitch;
        const vec x = (vec)((pairs){0} + *(const pair *)at);
        sum[i][0] = add_lanes(sum[i][0], x, low), sum[i][1] = add_lanes(sum[i][1], x, high);
    }
    UNROLLED for (int i = 0; i < 3; i++) a[i] += step;
}

SG_INLINE void paired_tiles(const product *p, sg_int end, const int of_rows) {
    const sg_int steps = 2 - of_rows, pitch = p->a_pitch * (sg_int)sizeof(real), a_step = of_rows ? p->a_step : 2;
    const sg_int b_step = p->b_step, b_turn = steps * b_step, depth = p->depth, c_pitch = p->c_pitch;
    const real *const last = p->b + depth * b_step;
    for (sg_int first = 0; first < end; first += 8) {
        prefetch_plan soon = {0};
        if (p->prefetches->size) soon = plan_prefetches(p->prefetches, depth, depth / steps, steps);
        vec sum[8][4];
        const real *a[3], *b = p->b;
        UNROLLED for (int i = 0; i < 8; i += 3) a[i / 3] = p->a + (first + i) * p->a_pitch;
        UNROLLED for (int i = 0; i < 8; i++) sum[i][0] = sum[i][1] = (vec){0};
        for (; soon.runs; soon.runs--, soon.at += soon.jump)
            for (const real *const stop = b + soon.length * b_turn; b != stop; b += b_turn, soon.at += soon.step) {
                SG_PREFETCH((const void *)soon.at);
                add_pairs(sum, a, pitch, a_step, b, b_step, of_rows);
            }
        for (; b != last; b += b_turn) add_pairs(sum, a, pitch, a_step, b, b_step, of_rows);
        UNROLLED for (int i = 0; i < 8; i += 1 + of_rows) {
            const vec even = IN_FOURS(sum[i][0], sum[i][1], 0, 2, 16, 18), odd = IN_FOURS(sum[i][0], sum[i][1], 1, 3, 17, 19);
            if (of_rows) sum[i][0] = even, sum[i + 1][0] = odd;
            else sum[i][0] = even + odd;
        }
        finish_tile(sum, p->c + first * c_pitch, c_pitch, p->accumulate, 8, 1);
    }
}

SG_LOCAL void pairs_of_steps(const product *p, sg_int end) { paired_tiles(p, end, 0); }
SG_LOCAL void pairs_of_rows(const product *p, sg_int end) { paired_tiles(p, end, 1); }

/* Whether it could take the tiles up to row `end`. */
SG_INLINE int multiply_pairs(const product *p, sg_int end) {
    if (sizeof(real) != 4) return 0;
    if (p->a_step == 1 && p->depth % 2 == 0) return pairs_of_steps(p, end), 1;
    if (p->a_pitch == 1) return pairs_of_rows(p, end), 1;
    return 0;
}
#else
SG_INLINE int multiply_pairs(const product *p SG_UNUSED, sg_int end SG_UNUSED) { return 0; }
#endif
