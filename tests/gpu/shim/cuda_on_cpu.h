/* cuda_on_cpu.h: enough of CUDA's language for a C++ compiler to take the generated source as it is. */
#define __device__ static
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static /* Blocks run one after another. */

struct grid_index {
    unsigned x;
};

extern "C" {
extern grid_index threadIdx, blockIdx;
void __syncthreads();

#define MATH(name) \
    double name(double); \
    float name##f(float);
MATH(fabs) MATH(sqrt) MATH(floor) MATH(rint) MATH(sin) MATH(cos) MATH(exp) MATH(log) MATH(log1p) MATH(tanh) MATH(erf)
MATH(expm1)
#define MATH2(name) \
    double name(double, double); \
    float name##f(float, float);
MATH2(pow) MATH2(fmod) MATH2(copysign)
float fmaf(float, float, float);
}

static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

static inline float __double2float_rz(double x) {
    const float nearest = (float)x;
    return fabs(nearest) > fabs(x) ? __uint_as_float(__float_as_uint(nearest) - 1) : nearest;
}

/* There is no atomicAdd, so a kernel whose sums depend on timing does not compile. */
static inline unsigned long long atomicCAS(unsigned long long *place, unsigned long long expected, unsigned long long value) {
    return __sync_val_compare_and_swap(place, expected, value);
}

/* On the GPU each of these is one PTX instruction. */
static inline float sg_from_half(unsigned short half) { return __builtin_bit_cast(_Float16, half); }
static inline unsigned short sg_to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
