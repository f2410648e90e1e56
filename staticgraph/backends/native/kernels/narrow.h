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
/* The three instructions. Without them, as in the tests, the second form of each is what it is documented to do. */
#if defined(__AVX512F__) && SG_VECTOR_BYTES == 64 && !defined(SG_PAIR_MODEL)
SG_INLINE vec add_pairs(vec sum, words a, words b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

SG_INLINE vec paired_in_order(vec first, vec second) {
    __asm__("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
    return first;
}

SG_INLINE vec paired_by_lanes(vec earlier, vec later) {
    const words places = (words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
    vec pairs = paired_in_order(earlier, later);
    __asm__("vpermw %0, %1, %0" : "+v"(pairs) : "v"(places));
    return pairs;
}
#else
SG_INLINE vec add_pairs(vec sum, words a, words b) {
    return sum + (vec)(a & 0xFFFF0000u) * (vec)(b & 0xFFFF0000u) + (vec)(a << 16) * (vec)(b << 16);
}

SG_INLINE vec paired_by_lanes(vec earlier, vec later) {
    words pairs;
    for (int i = 0; i < LANES; i++) pairs[i] = sg_to_bfloat(earlier[i]) | (sg_u32)sg_to_bfloat(later[i]) << 16;
    return (vec)pairs;
}

SG_INLINE vec paired_in_order(vec first, vec second) {
    vec halves[2];
    for (int i = 0; i < 2 * LANES; i++) halves[i % 2][i / 2] = i < LANES ? first[i] : second[i - LANES];
    return paired_by_lanes(halves[0], halves[1]);
}
#endif

/* The functions below write whole vectors. `to` may be `from`, with the same pitch. */

/* Of neighbours in one row. It reads whole vectors too. */
SG_INLINE void pair_along(sg_pair *to, const real *from, sg_int count) {
    for (; count >= 2 * LANES; count -= 2 * LANES, from += 2 * LANES, to += LANES)
        *(vec *)to = paired_in_order(*(const vec *)from, *(const vec *)(from + LANES));
    if (!count) return;
    const vec second = count > LANES ? *(const vec *)(from + LANES) : (vec){0};
    *(vec *)to = paired_in_order(blend(first_lanes(count), *(const vec *)from, (vec){0}), blend(first_lanes(count - LANES), second, (vec){0}));
}

/* Of each two rows. */
SG_LOCAL void pair_across(sg_pair *to, sg_int to_pitch, const real *from, sg_int pitch, sg_int rows, sg_int columns) {
    for (; rows > 1; rows -= 2, to += to_pitch, from += 2 * pitch)
        for (sg_int i = 0; i < columns; i += LANES) *(vec *)(to + i) = paired_by_lanes(*(const vec *)(from + i), *(const vec *)(from + pitch + i));
    for (sg_int i = 0; rows && i < columns; i += LANES) *(vec *)(to + i) = paired_by_lanes(*(const vec *)(from + i), (vec){0});
}
#endif
