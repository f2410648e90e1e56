/* vector.h: the vector type. source.py defines `real`, SG_VECTOR_BYTES and SG_PANEL_VECTORS from the microkernel's row.
 * This header and those that build on it may be compiled with fused multiply-adds.
 *
 * With SG_PORTABLE a vector is one `real`. Drivers serve both if they compare through MASK or CHOOSE, and index by LANE. */
#include "kernel.h"

#define PANEL (SG_PANEL_VECTORS * LANES)
#define WHOLE_VECTORS(count) (((count) + LANES - 1) / LANES * LANES)
#define CHOOSE(condition, a, b) blend((words)(condition), a, b)

#ifdef SG_PORTABLE
#define LANES ((sg_int)1)
#define WORD_LANES 1
#define LANE(vector, i) (vector)
#define MASK(comparison) (0 - (words)(comparison))
typedef real vec;
typedef sg_u32 words;

SG_INLINE vec blend(words mask, vec a, vec b) { return mask ? a : b; }
SG_INLINE vec into_exponent(vec x) {
    union { float value; sg_u32 bits; } both = {(float)x};
    both.bits <<= 23;
    return both.value;
}
SG_INLINE vec absolute(vec x) { return x < 0 ? -x : x; }
#else
#pragma GCC diagnostic ignored "-Wpsabi" /* No vector is passed out of the file. */
#define LANES ((sg_int)(SG_VECTOR_BYTES / sizeof(real)))
#define WORD_LANES (SG_VECTOR_BYTES / 4)
#define LANE(vector, i) (vector)[i]
#define MASK(comparison) ((words)(comparison))
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define LANE_NUMBER(a) __typeof__(_Generic((a)[0], double: (sg_i64)0, default: (sg_i32)0))
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (LANE_NUMBER(a) __attribute__((vector_size(sizeof(a))))){__VA_ARGS__})
#endif
typedef real vec __attribute__((vector_size(SG_VECTOR_BYTES), aligned(sizeof(real)), may_alias));
typedef real quad __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));
typedef real octet __attribute__((vector_size(8 * sizeof(real)), aligned(sizeof(real)), may_alias));
typedef sg_u32 words __attribute__((vector_size(SG_VECTOR_BYTES)));

SG_INLINE vec blend(words mask, vec a, vec b) { return (vec)(((words)a & mask) | ((words)b & ~mask)); }
/* Moves the low bits of each float32 to where its exponent lies. */
SG_INLINE vec into_exponent(vec x) { return (vec)((words)x << 23); }
SG_INLINE vec absolute(vec x) { return (vec)((words)x & ~(words)-(vec){0}); }
#endif

/* b if either is NaN. Compilers make one instruction of this loop, and three of a blend. */
SG_INLINE vec larger(vec a, vec b) {
    SG_VECTORIZE
    for (int i = 0; i < LANES; i++) LANE(a, i) = LANE(a, i) > LANE(b, i) ? LANE(a, i) : LANE(b, i);
    return a;
}

SG_INLINE words first_lanes(sg_int count) {
    vec lane;
    for (sg_int i = 0; i < LANES; i++) LANE(lane, i) = i;
    return MASK(lane < (real)count);
}

SG_INLINE int any_lane(words mask) {
    sg_u32 any = 0;
    for (sg_int i = 0; i < WORD_LANES; i++) any |= LANE(mask, i);
    return any != 0;
}

/* By halves, since each addition waits for the last. */
SG_INLINE real sum_of_lanes(vec x) {
#ifndef SG_PORTABLE
    if (LANES >= 4) {
        const union { vec whole; quad quads[(LANES + 3) / 4]; } parts = {x};
        quad sums = parts.quads[0];
        UNROLLED for (int i = 1; i < LANES / 4; i++) sums += parts.quads[i];
        sums += SHUFFLE(sums, sums, 2, 3, 0, 1);
        return sums[0] + sums[1];
    }
#endif
    return LANES == 1 ? LANE(x, 0) : LANE(x, 0) + LANE(x, LANES - 1);
}

/* Stores that miss the nearest cache wait for each other, which prefetches do not. */
SG_INLINE void prefetch_for_write(const real *start, const sg_int count) {
    UNROLLED for (sg_int i = 0; i < count; i += SG_LINE_BYTES / sizeof(real)) SG_PREFETCH_TO_WRITE(start + i);
}
