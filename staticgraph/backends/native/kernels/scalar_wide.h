/* scalar_wide.h: float64 functions without branches, and float32's power, which needs their digits. */
#include "scalar.h"

#ifdef SG_PORTABLE /* One lane gains nothing. */
#define SG_VECTORIZED_F64(name) SG_LIBM(name)
#define sg_pow_f32 SG_LIBM(powf)
#else
#define SG_VECTORIZED_F64(name) sg_##name##_f64
#if defined(__FMA__) || defined(__aarch64__)
#define sg_fma_f64 SG_LIBM(fma)
#else
#define sg_fma_f64 sg_fma
#endif
#define SG_LN2_HIGH 0x1.62e42feep-1 /* Its products with exponents are exact. */
#define SG_LN2_LOW 0x1.a39ef35793c76p-33

SG_INLINE sg_u64 sg_bits_f64(double x) { return (union { double value; sg_u64 bits; }){.value = x}.bits; }
SG_INLINE double sg_double(sg_u64 x) { return (union { sg_u64 bits; double value; }){.bits = x}.value; }

SG_INLINE double sg_if_below(double x, double limit, double a, double b) { return x < limit ? a : b; }
SG_INLINE double sg_clamp_f64(double x, double low, double high) { return sg_if_below(x, low, low, sg_if_below(high, x, high, x)); }

/* As sg_exp_fraction, by Taylor's series. Without `all_digits`, it has enough for a float32. */
SG_INLINE double sg_exp_fraction_f64(double x, double bias, sg_u64 *n, const int all_digits) {
    const double shifted = sg_fma_f64(x, 1.4426950408889634, 0x1.8p52 + bias), whole = shifted - (0x1.8p52 + bias);
    const double r = sg_fma_f64(whole, -SG_LN2_LOW, sg_fma_f64(whole, -SG_LN2_HIGH, x)), z = r * r;
    double p = sg_fma_f64(z, sg_fma_f64(r, 1 / 6227020800.0, 1 / 479001600.0), sg_fma_f64(r, 1 / 39916800.0, 1 / 3628800.0));
    p = all_digits ? sg_fma_f64(z, p, sg_fma_f64(r, 1 / 362880.0, 1 / 40320.0)) : 1 / 40320.0;
    p = sg_fma_f64(z, sg_fma_f64(z, p, sg_fma_f64(r, 1 / 5040.0, 1 / 720.0)), sg_fma_f64(r, 1 / 120.0, 1 / 24.0));
    *n = sg_bits_f64(shifted);
    return sg_fma_f64(z, sg_fma_f64(z, p, sg_fma_f64(r, 1 / 6.0, 0.5)), r);
}

SG_INLINE double sg_exp_f64(double x) {
    sg_u64 n;
    const double p = sg_exp_fraction_f64(sg_clamp_f64(x, -746, 710), 2046, &n, 1);
    const sg_u64 half = n >> 1 << 52;
    return sg_fma_f64(p, sg_double(half), sg_double(half)) * sg_double((n << 52) - half);
}

SG_INLINE double sg_expm1_f64(double x) {
    sg_u64 n;
    const double p = sg_exp_fraction_f64(sg_clamp_f64(x, -40, 710), 1022, &n, 1), half = sg_double(n << 52);
    return sg_if_below(SG_LIBM(fabs)(x), 0x1p-54, x, 2 * sg_fma_f64(p, half, half - 0.5));
}

SG_INLINE double sg_tanh_f64(double x) {
    const double size = SG_LIBM(fabs)(x), grown = sg_expm1_f64(2 * sg_if_below(20, size, 20, size));
    return SG_LIBM(copysign)(grown / (grown + 2), x);
}

/* Of a normal number, times 2^-shift. */
SG_INLINE double sg_log_normal(double x, double shift, const int all_digits) {
    const sg_u64 bits = sg_bits_f64(x) + 0x95F619980C433; /* The fraction starts at sqrt(1/2). */
    const double exponent = sg_double(bits >> 52 | 0x4330000000000000) - (0x1p52 + 1023) - shift;
    const double f = sg_double((bits & 0xFFFFFFFFFFFFF) + 0x3FE6A09E667F3BCD) - 1, s = f / (2 + f), z = s * s, w = z * z;
    double p = sg_fma_f64(w, sg_fma_f64(z, 2 / 21.0, 2 / 19.0), sg_fma_f64(z, 2 / 17.0, 2 / 15.0));
    p = all_digits ? sg_fma_f64(w, p, sg_fma_f64(z, 2 / 13.0, 2 / 11.0)) : sg_fma_f64(z, 2 / 13.0, 2 / 11.0);
    p = sg_fma_f64(w, sg_fma_f64(w, p, sg_fma_f64(z, 2 / 9.0, 2 / 7.0)), sg_fma_f64(z, 2 / 5.0, 2 / 3.0));
    return sg_fma_f64(exponent, SG_LN2_HIGH, sg_fma_f64(exponent, SG_LN2_LOW, sg_fma_f64(s, sg_fma_f64(z, p, -f), f)));
}

SG_INLINE double sg_log_f64(double x) {
    const double y = sg_log_normal(x * sg_if_below(x, 0x1p-1022, 0x1p54, 1), sg_if_below(x, 0x1p-1022, 54, 0), 1);
    const double not_positive = x == 0 ? -(double)SG_INFINITY : (double)SG_NAN;
    return sg_if_below(0, x, sg_if_below(x, SG_INFINITY, y, x), not_positive);
}

SG_INLINE double sg_log1p_f64(double x) {
    const double u = 1 + x, y = sg_log_f64(u) * (x / (u - 1));
    return u == 1 ? x : sg_if_below(x, SG_INFINITY, y, x);
}

/* With C's results for zeros, infinities and negative bases. */
SG_INLINE float sg_pow_f32(float a, float b) {
    const float size = SG_LIBM(fabsf)(a);
    /* For 0, infinity and NaN, the logarithm that their bits give is finite, and this mends it. */
    const float edge = sg_select(size == 0, -SG_INFINITY, sg_select(size < SG_INFINITY, 0, size));
    sg_u64 n;
    const double p = sg_exp_fraction_f64(sg_clamp_f64(b * (sg_log_normal(size, 0, 0) + edge), -110, 90), 1023, &n, 0);
    const float y = sg_select((size == 1) & ((a == 1) | (b == b)), 1, (float)sg_fma_f64(p, sg_double(n << 52), sg_double(n << 52)));
    const int is_whole = SG_LIBM(rintf)(b) == b, is_odd = is_whole & (SG_LIBM(rintf)(b * 0.5f) * 2 != b);
    const float with_sign = sg_select(is_odd, SG_LIBM(copysignf)(y, a), y);
    return sg_select(b == 0, 1, sg_select((a < 0) & (size < SG_INFINITY) & !is_whole, SG_NAN, with_sign));
}
#endif
