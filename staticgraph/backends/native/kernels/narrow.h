/* narrow.h: rows of bfloat16, for drivers that convert them themselves.
 *
 * A microkernel with SG_DEPTH_INTERLEAVE of 2 takes two steps of the depth in each word. So once a driver has paired its
 * operands, their product is one of floats with half the depth, but for the instruction that multiplies and adds. */
#include "vector.h"

SG_INLINE void widen_row(real *to, const sg_u16 *from, sg_int step, sg_int count) {
    if (step == 1) {
        SG_VECTORIZE
        for (sg_int i = 0; i < count; i++) to[i] = sg_from_bfloat(from[i]);
    } else {
        for (sg_int i = 0; i < count; i++) to[i] = sg_from_bfloat(from[i * step]);
    }
}

SG_INLINE void narrow_row(sg_u16 *to, sg_int step, const real *from, sg_int count) {
    if (step == 1) {
        SG_VECTORIZE
        for (sg_int i = 0; i < count; i++) to[i] = sg_keep_bfloat((float)from[i]);
    } else {
        for (sg_int i = 0; i < count; i++) to[i * step] = sg_keep_bfloat((float)from[i]);
    }
}

#define WORDS_OF(steps) (((steps) + SG_DEPTH_INTERLEAVE - 1) / SG_DEPTH_INTERLEAVE)

#if SG_OPERAND_BYTES == 2
SG_INLINE sg_pair paired(float earlier, float later) {
    return sg_float(sg_bfloat_bits(earlier) >> 16 | (sg_bfloat_bits(later) & 0xFFFF0000u));
}

/* Of neighbours in one row. `to` may be `from`. */
SG_LOCAL void pair_along(sg_pair *to, const real *from, sg_int count) {
    SG_VECTORIZE
    for (sg_int i = 0; i < count / 2; i++) to[i] = paired(from[2 * i], from[2 * i + 1]);
    if (count % 2) to[count / 2] = paired(from[count - 1], 0);
}

/* Of each two rows. `to` may be `from`, with the same pitch. */
SG_LOCAL void pair_across(sg_pair *to, sg_int to_pitch, const real *from, sg_int pitch, sg_int rows, sg_int columns) {
    for (; rows > 1; rows -= 2, to += to_pitch, from += 2 * pitch) {
        SG_VECTORIZE
        for (sg_int i = 0; i < columns; i++) to[i] = paired(from[i], from[pitch + i]);
    }
    for (sg_int i = 0; rows && i < columns; i++) to[i] = paired(from[i], 0);
}

/* In place, of each element and the one that lies `step` later. */
SG_LOCAL void pair_with_next(real *values, sg_int step, sg_int count) {
    SG_VECTORIZE
    for (sg_int i = 0; i < count - step; i++) values[i] = paired(values[i], values[i + step]);
}

/* Without the instruction, as in the tests, this is what it is documented to do. */
SG_INLINE vec add_pairs(vec sum, words a, words b) {
#if defined(__AVX512F__) && SG_VECTOR_BYTES == 64 && !defined(SG_PAIR_MODEL)
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + (vec)(a & 0xFFFF0000u) * (vec)(b & 0xFFFF0000u) + (vec)(a << 16) * (vec)(b << 16);
#endif
}
#endif
