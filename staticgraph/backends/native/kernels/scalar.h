/* scalar.h: the functions that generated loops call. Those for float32 have no branch, so that loops vectorize.
 * They are within a few units in the last place, and right at NaN and infinity. */
#include "kernel.h"

#define sg_is_nan(x) SG_LIBM(isnan)(_Generic((x), float: (x), double: (x), default: 0.0f))
#if defined(__FMA__) || defined(__aarch64__)
#define sg_fma SG_LIBM(fmaf)
#else
#define sg_fma(a, b, c) ((a) * (b) + (c))
#endif

/* A selection by bit masks, which a compiler cannot turn back into a branch. */
SG_INLINE float sg_select(int condition, float a, float b) {
    const sg_u32 mask = 0u - (sg_u32)condition;
    return sg_float((sg_bits(a) & mask) | (sg_bits(b) & ~mask));
}

SG_INLINE double sg_select_f64(int condition, double a, double b) {
    const sg_u64 mask = 0 - (sg_u64)condition;
    union { double value; sg_u64 bits; } x = {a}, y = {b};
    x.bits = (x.bits & mask) | (y.bits & ~mask);
    return x.value;
}

SG_INLINE sg_i64 sg_select_integer(int condition, sg_i64 a, sg_i64 b) { return condition ? a : b; }
#define sg_choose(condition, a, b) \
    _Generic((a) + (b), float: sg_select, double: sg_select_f64, default: sg_select_integer)(condition, a, b)

SG_INLINE float sg_from_half(sg_u16 half) {
    const sg_u32 size = half & 0x7FFFu, shifted = size << 13;
    const float normal = sg_float(shifted + (size >= 0x7C00 ? 0x70000000 : 0x38000000));
    return sg_float(sg_bits(sg_select(size < 0x400, (float)(sg_i32)size * 0x1p-24f, normal)) | (half & 0x8000u) << 16);
}

SG_INLINE void sg_from_halves(float *to, const sg_u16 *from, sg_int count) {
    sg_int done = 0;
#if defined(__F16C__) && !defined(SG_PORTABLE)
#ifdef __AVX512F__
    enum { COUNT = 16 };
#else
    enum { COUNT = 8 };
#endif
    typedef sg_u16 halves __attribute__((vector_size(2 * COUNT), aligned(2), may_alias));
    typedef float floats __attribute__((vector_size(4 * COUNT), aligned(4), may_alias));
    for (; done + COUNT <= count; done += COUNT) {
        floats wide;
        __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"(*(const halves *)(from + done)));
        *(floats *)(to + done) = wide;
    }
#endif
    SG_VECTORIZE
    for (sg_int i = done; i < count; i++) to[i] = sg_from_half(from[i]);
}

SG_INLINE sg_u16 sg_to_half(float x) {
    const sg_u32 size = sg_bits(x) & 0x7FFFFFFF;
    const sg_u32 tiny = sg_bits(sg_float(size) + 0.5f) - 0x3F000000; /* The addition rounds to a multiple of 2^-24. */
    const sg_u32 normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
    const sg_u32 huge = size > 0x7F800000 ? 0x7E00 : 0x7C00;
    return (sg_u16)((size >= 0x47800000 ? huge : size < 0x38800000 ? tiny : normal) | (sg_bits(x) >> 16 & 0x8000));
}

SG_INLINE void sg_to_halves(sg_u16 *to, const float *from, sg_int count) {
    sg_int done = 0;
#if defined(__F16C__) && !defined(SG_PORTABLE)
    typedef sg_u16 halves __attribute__((vector_size(16), aligned(2), may_alias));
    typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));
    for (; done + 8 <= count; done += 8) {
        halves narrow;
        __asm__("vcvtps2ph $0, %1, %0" : "=x"(narrow) : "x"(*(const floats *)(from + done)));
        *(halves *)(to + done) = narrow;
    }
#endif
    SG_VECTORIZE
    for (sg_int i = done; i < count; i++) to[i] = sg_to_half(from[i]);
}

/* Replaces each byte by its entry in a table of 256. It may go on to the end of a line of 64. */
SG_INLINE void sg_look_up(sg_u8 *bytes, const void *table, sg_int count) {
#if defined(__AVX2__) && !defined(SG_PORTABLE)
#ifdef __AVX512BW__
#define SG_REPEAT_SIXTEEN "vbroadcasti32x4"
    typedef sg_u8 lanes __attribute__((vector_size(64), aligned(1), may_alias));
#else
#define SG_REPEAT_SIXTEEN "vbroadcasti128"
    typedef sg_u8 lanes __attribute__((vector_size(32), aligned(1), may_alias));
#endif
    typedef sg_u8 sixteen __attribute__((vector_size(16), aligned(1), may_alias));
    for (sg_int done = 0; done < count; done += sizeof(lanes)) {
        const lanes index = *(lanes *)(bytes + done);
        lanes found = {0};
        UNROLLED for (int row = 0; row < 8; row++) {
            lanes halves[2]; /* A shuffle chooses by the low four bits, and gives zero if the top one is set. */
            UNROLLED for (int top = 0; top < 2; top++)
                __asm__(SG_REPEAT_SIXTEEN " %1, %0\n\tvpshufb %2, %0, %0"
                        : "=&v"(halves[top])
                        : "m"(((const sixteen *)table)[8 * top + row]), "v"(index ^ (sg_u8)(128 * top)));
            found |= (halves[0] | halves[1]) & (lanes)((index & 0x70) == (sg_u8)(16 * row));
        }
        *(lanes *)(bytes + done) = found;
    }
#undef SG_REPEAT_SIXTEEN
#else
    for (sg_int i = 0; i < count; i++) bytes[i] = ((const sg_u8 *)table)[bytes[i]];
#endif
}

SG_INLINE float sg_round_half(float x) { return sg_from_half(sg_to_half(x)); }

/* Rounds to odd, so that a second rounding to float16 gives what a single one would. */
SG_INLINE float sg_narrow_to_odd(double x) {
    const float near = (float)x;
    const sg_u32 toward_zero = sg_bits(near) - (SG_LIBM(fabs)(near) > SG_LIBM(fabs)(x));
    return sg_float(toward_zero | (near != x));
}

/* What does not fit, and NaN, give the least integer. */
SG_INLINE sg_i32 sg_truncate_i32(double x) { return (sg_i32)(SG_LIBM(fabs)(x) < 0x1p31 ? x : -0x1p31); }
SG_INLINE sg_i64 sg_truncate_i64(double x) { return (sg_i64)(SG_LIBM(fabs)(x) < 0x1p63 ? x : -0x1p63); }

SG_INLINE sg_i64 sg_floor_divide(sg_i64 a, sg_i64 b) {
    if (b == 0 || b == -1) return b ? (sg_i64)(0 - (sg_u64)a) : 0;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

SG_INLINE sg_i32 sg_scramble(sg_i32 a, sg_i32 b) {
    sg_u32 bits = (sg_u32)(a ^ b);
    bits = (bits ^ bits >> 16) * 0x7FEB352Du;
    bits = (bits ^ bits >> 15) * 0x846CA68Bu;
    return (sg_i32)(bits ^ bits >> 16);
}

SG_INLINE void sg_transpose_eight(float *to, sg_int to_pitch, const float *from, sg_int from_pitch) {
#if defined(__AVX__) && !defined(SG_PORTABLE) && (defined(__clang__) || __GNUC__ >= 12)
    typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
    eight rows[8], pairs[8], fours[8];
    UNROLLED for (int i = 0; i < 8; i++) rows[i] = *(const eight *)(from + i * from_pitch);
    UNROLLED for (int i = 0; i < 8; i += 2) {
        pairs[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        const eight low = pairs[i / 2 * 4 + i % 2], high = pairs[i / 2 * 4 + i % 2 + 2];
        fours[2 * i] = __builtin_shufflevector(low, high, 0, 1, 8, 9, 4, 5, 12, 13);
        fours[2 * i + 1] = __builtin_shufflevector(low, high, 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        *(eight *)(to + i * to_pitch) = __builtin_shufflevector(fours[i], fours[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        *(eight *)(to + (i + 4) * to_pitch) = __builtin_shufflevector(fours[i], fours[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
#else
    for (int i = 0; i < 64; i++) to[i / 8 * to_pitch + i % 8] = from[i % 8 * from_pitch + i / 8];
#endif
}

SG_INLINE sg_i64 sg_check_index(sg_i64 index, sg_i64 low, sg_i64 high, sg_i64 *fault, sg_i64 number) {
    if (SG_LIKELY(index >= low && index < high)) return index;
    if (SG_SET_IF_ZERO(fault, number)) fault[1] = index;
    return 0;
}
#define SG_CHECK_INDEX(index, low, high, number) sg_check_index(index, low, high, k->fault, k->checks_before + number)

/* The polynomials below are minimax fits. Their terms are added as a tree, since a long chain leaves the units idle. */

/* With x = n ln 2 + r, gives e^r - 1, and leaves n + bias in the low bits of `n`. */
SG_INLINE float sg_exp_fraction(float x, float bias, sg_u32 *n) {
    const float shifted = sg_fma(x, 1.44269504f, 0x1.8p23f + bias), whole = shifted - (0x1.8p23f + bias);
    const float r = sg_fma(whole, 2.12194440e-4f, sg_fma(whole, -0.693359375f, x)), z = r * r;
    const float high = sg_fma(z, 0.001387139f, sg_fma(r, 0.008366273f, 0.041667428f));
    *n = sg_bits(shifted);
    return sg_fma(z, sg_fma(z, high, sg_fma(r, 0.16666546f, 0.49999997f)), r);
}

SG_INLINE float sg_two_to(sg_i32 n) { return sg_float(((sg_u32)n + 127) << 23); }
/* A NaN stays. Both comparisons are of x, so that neither waits for the other. */
SG_INLINE float sg_clamp(float x, float low, float high) { return sg_select(x < low, low, sg_select(x > high, high, x)); }

SG_INLINE float sg_exp_f32(float x) {
    sg_u32 n;
    const float p = sg_exp_fraction(sg_clamp(x, -104, 89), 254, &n);
    const sg_u32 half = n >> 1 << 23; /* In two steps, to reach denormals and infinity. */
    return sg_fma(p, sg_float(half), sg_float(half)) * sg_float((n << 23) - half);
}

SG_INLINE float sg_expm1_f32(float x) {
    sg_u32 n;
    const float p = sg_exp_fraction(sg_clamp(x, -20, 89), 126, &n), half = sg_float(n << 23);
    return sg_select(SG_LIBM(fabsf)(x) < 0x1p-25f, x, 2 * sg_fma(p, half, half - 0.5f));
}

SG_INLINE float sg_sigmoid_f32(float x) {
    sg_u32 n;
    const float p = sg_exp_fraction(-sg_clamp(x, -89, 20), 127, &n);
    return 1 / sg_fma(p + 1, sg_float(n << 23), 1);
}

/* With |x| = n ln 2 / 2 + r, the rule for the tanh of a sum joins tanh r and (2^n - 1) / (2^n + 1). */
SG_INLINE float sg_tanh_f32(float x) {
    const float size = sg_select(SG_LIBM(fabsf)(x) > 10, 10, SG_LIBM(fabsf)(x));
    const float shifted = sg_fma(size, 2.88539008f, 0x1.8000FEp23f), r = sg_fma(shifted - 0x1.8000FEp23f, -0.34657359f, size);
    const float z = r * r, t = sg_fma(r * z, sg_fma(z, sg_fma(z, -0.05271585f, 0.13331144f), -0.33333322f), r);
    const float power = sg_float(sg_bits(shifted) << 23), less = power - 1, more = power + 1;
    return SG_LIBM(copysignf)(sg_fma(t, more, less) / sg_fma(t, less, more), x);
}

SG_INLINE float sg_log_f32(float x) {
    const int tiny = x < 0x1p-126f;
    const sg_u32 bits = sg_bits(sg_select(tiny, x * 0x1p24f, x)) - 0x3F3504F3; /* The fraction starts at sqrt(1/2). */
    const float exponent = (float)(((sg_i32)bits >> 23) - 24 * tiny), f = sg_float((bits & 0x7FFFFF) + 0x3F3504F3) - 1;
    const float s = f / (2 + f), z = s * s;
    const float tail = z * sg_fma(z, sg_fma(z, sg_fma(z, 2.0f / 9, 2.0f / 7), 2.0f / 5), 2.0f / 3);
    const float y = sg_fma(exponent, 0.693359375f, sg_fma(exponent, -2.12194440e-4f, sg_fma(s, tail - f, f)));
    const float special = sg_select(x == 0, -SG_INFINITY, sg_select(x < 0, SG_NAN, x));
    return sg_select((x > 0) & (x < SG_INFINITY), y, special);
}

SG_INLINE float sg_log1p_f32(float x) {
    const float u = 1 + x;
    return sg_select((u == 1) | (x == SG_INFINITY), x, sg_log_f32(u) * (x / (u - 1)));
}

/* 1 - e^u, where the polynomial u follows log(erfc(|x|)). */
SG_INLINE float sg_erf_f32(float x) {
    const float s = sg_select(SG_LIBM(fabsf)(x) > 4.5f, 4.5f, SG_LIBM(fabsf)(x)), z = s * s;
    const float high = sg_fma(z, sg_fma(s, -4.06431e-05f, 0.00038050316f), sg_fma(s, -0.0012502832f, -0.0002078209f));
    const float p = sg_fma(z, sg_fma(z, high, sg_fma(s, 0.019323274f, -0.10281498f)), sg_fma(s, -0.6366164f, -0.12837921f));
    sg_u32 n;
    const float fraction = sg_exp_fraction(sg_fma(s, p, -s), 127, &n), power = sg_float(n << 23);
    return SG_LIBM(copysignf)(sg_fma(fraction, power, power - 1), x);
}

#if defined(__FMA__) || defined(__aarch64__)
/* x * part modulo 1, where that product is exact. */
SG_INLINE double sg_fraction(float x, double part) { return SG_LIBM(fma)(x, part, -SG_LIBM(rint)(x * part)); }

/* sin(x + shift * pi). 1/(2 pi) comes in parts of 28 bits, so whole periods drop out at any size of x. The last part
 * gives no whole period. The shift comes last, so that a sine and a cosine share the rest. */
SG_INLINE float sg_shifted_sine(float x, double shift) {
    const double high = sg_fraction(x, 0x517CC1Bp-29) + sg_fraction(x, 0x727220Ap-57);
    const double middle = sg_fraction(x, 0x94FE13Ap-85) + sg_fraction(x, 0xBE8FA9Ap-113);
    const double low = SG_LIBM(fma)(x, 0x14ACC9E21C820Fp-197, sg_fraction(x, 0x6EE06DBp-141));
    const double t = SG_LIBM(fma)(high + (middle + low), 2, shift);
    const double whole = SG_LIBM(rint)(t), r = (t - whole) * 3.141592653589793, z = r * r;
    double p = SG_LIBM(fma)(z, SG_LIBM(fma)(z, 1 / 6227020800.0, -1 / 39916800.0), 1 / 362880.0);
    p = SG_LIBM(fma)(z, SG_LIBM(fma)(z, SG_LIBM(fma)(z, p, -1 / 5040.0), 1 / 120.0), -1 / 6.0);
    const sg_u32 sign = sg_bits((float)whole + 0x1.8p23f) << 31;
    return sg_float(sg_bits((float)SG_LIBM(fma)(r * z, p, r)) ^ sign);
}

SG_INLINE float sg_sin_f32(float x) { return sg_select(x == 0, x, sg_shifted_sine(x, 0)); }
SG_INLINE float sg_cos_f32(float x) { return sg_shifted_sine(x, 0.5); }

/* Exact for whole numbers below 2^78. The result is at most half the divisor in size, plus x / 2^52. */
SG_INLINE double sg_reduce(double x, double divisor, double inverse) {
    return SG_LIBM(fma)(SG_LIBM(rint)(x * inverse), -divisor, x);
}

/* With whole m and n, a = m 2^gap and b = n in units of b's last place. a is the product of a head and three equal
 * powers of two, which are reduced modulo n as a tree. */
SG_INLINE float sg_fmod_f32(float a, float b) {
    const sg_i32 size_a = sg_bits(a) & 0x7FFFFFFF, size_b = sg_bits(b) & 0x7FFFFFFF;
    const sg_i32 scale_a = SG_MAX(size_a >> 23, 1), scale_b = SG_MAX(size_b >> 23, 1), gap = SG_MAX(scale_a - scale_b, 0);
    const float m = (float)(size_a - ((scale_a - 1) << 23));
    const double n = size_b - ((scale_b - 1) << 23), inverse = 1 / n;
    const sg_i32 bits = gap * 69 >> 8; /* It leaves the head at most 51. */
    const double head = sg_reduce(m * sg_two_to(gap - 3 * bits), n, inverse);
    const double power = sg_reduce(sg_two_to(bits), n, inverse);
    const float rest = (float)sg_reduce(sg_reduce(head * power, n, inverse) * sg_reduce(power * power, n, inverse), n, inverse);
    const float size = sg_select(rest < 0, rest + (float)n, rest) * 0x1p-23f * sg_two_to(scale_b - 127);
    const int is_undefined = (size_a >= 0x7F800000) | (size_b > 0x7F800000) | (size_b == 0);
    return sg_select(is_undefined, SG_NAN, sg_select(size_a < size_b, a, SG_LIBM(copysignf)(size, a)));
}
#else
#define sg_fmod_f32 SG_LIBM(fmodf)
#define sg_sin_f32 SG_LIBM(sinf)
#define sg_cos_f32 SG_LIBM(cosf)
#endif

#define SG_VECTORIZED(name) sg_##name##_f32
