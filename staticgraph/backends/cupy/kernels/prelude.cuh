/* prelude.cuh: what generated kernels call. It needs no header. SG_BLOCK is the threads of every block.
 * Compile with --fmad=false: a contracted a*b - max(a*b) is not zero at the maximum. */
typedef signed char sg_i8;
typedef unsigned char sg_u8;
typedef short sg_i16;
typedef unsigned short sg_u16;
typedef int sg_i32;
typedef unsigned int sg_u32;
typedef long long sg_i64;
typedef sg_i64 sg_int;
typedef unsigned long long sg_u64;

#define SG_INLINE __device__ __forceinline__
#define SG_KERNEL extern "C" __global__ void __launch_bounds__(SG_BLOCK)
#define SG_THREAD ((sg_i64)blockIdx.x * SG_BLOCK + threadIdx.x)
#define SG_INFINITY __uint_as_float(0x7F800000u)

#ifdef __CUDACC__
SG_INLINE float sg_from_half(sg_u16 half) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(half));
    return wide;
}

SG_INLINE sg_u16 sg_to_half(float wide) {
    sg_u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(wide));
    return half;
}
#endif

SG_INLINE float sg_round_half(float x) { return sg_from_half(sg_to_half(x)); }

/* To the nearest, and ties to even. A NaN stays one. */
SG_INLINE sg_u32 sg_bfloat_bits(float x) {
    const sg_u32 bits = __float_as_uint(x);
    return x != x ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
}

SG_INLINE float sg_from_bfloat(sg_u16 half) { return __uint_as_float((sg_u32)half << 16); }
SG_INLINE sg_u16 sg_to_bfloat(float x) { return (sg_u16)(sg_bfloat_bits(x) >> 16); }
SG_INLINE float sg_round_bfloat(float x) { return __uint_as_float(sg_bfloat_bits(x) & 0xFFFF0000u); }

/* An inexact result is made odd, so that rounding it again to float16 does no harm. */
SG_INLINE float sg_narrow_to_odd(double x) {
    const float cut = __double2float_rz(x);
    return __uint_as_float(__float_as_uint(cut) | (cut != x));
}

template <class T> SG_INLINE bool sg_is_nan(T x) { return x != x; }
#define sg_choose(condition, a, b) ((condition) ? (a) : (b))

/* The GPU saturates, where the CPU backends give the least integer. */
SG_INLINE sg_i32 sg_truncate_i32(double x) { return fabs(x) < 2147483648.0 ? (sg_i32)x : (sg_i32)(1u << 31); }
SG_INLINE sg_i64 sg_truncate_i64(double x) { return fabs(x) < 9223372036854775808.0 ? (sg_i64)x : (sg_i64)(1ull << 63); }

SG_INLINE sg_i64 sg_floor_divide(sg_i64 a, sg_i64 b) {
    if (b == 0) return 0;
    if (b == -1) return (sg_i64)(0ull - (sg_u64)a);
    const sg_i64 rest = a % b;
    return a / b - (rest != 0 && (rest ^ b) < 0);
}

SG_INLINE sg_u32 sg_stir(sg_u32 bits, int shift) { return bits ^ (bits >> shift); }
SG_INLINE sg_i32 sg_scramble(sg_i32 a, sg_i32 b) {
    return (sg_i32)sg_stir(sg_stir(sg_stir((sg_u32)(a ^ b), 16) * 0x7FEB352Du, 15) * 0x846CA68Bu, 16);
}

/* flag[0] is the number of the first check of the program that failed, from 1, and flag[1] its index.
 * A bad index becomes 0, since the kernels that follow still run. */
SG_INLINE sg_i64 sg_check_index(sg_i64 index, sg_i64 low, sg_i64 high, sg_u64 *flag, sg_i64 number) {
    if (low <= index && index < high) return index;
    if (atomicCAS(flag, 0ull, (sg_u64)number) == 0) flag[1] = (sg_u64)index;
    return 0;
}
#define SG_CHECK_INDEX(index, low, high, number) sg_check_index(index, low, high, flag, checks_before + number)

/* Folds the values of LANES threads, PITCH apart, in a fixed tree. Lane 0 gets the result. The whole block calls it. */
template <int LANES, int PITCH, class T, class Fold> SG_INLINE T sg_fold_lanes(T value, T *held, int lane, Fold fold) {
    held[threadIdx.x] = value;
    for (int half = LANES / 2; half; half /= 2) {
        __syncthreads();
        if (lane < half) held[threadIdx.x] = value = fold(value, held[threadIdx.x + half * PITCH]);
    }
    __syncthreads(); /* The next fold may use held again. */
    return value;
}

/* CUDA's own functions serve for all. */
#define sg_fma fmaf
#define SG_LIBM(name) name
#define SG_VECTORIZED(name) name##f
#define SG_VECTORIZED_F64(name) name
#define sigmoidf(x) (1 / (1 + expf(-(x))))
