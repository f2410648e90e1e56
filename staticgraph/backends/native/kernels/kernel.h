/* kernel.h: what every kernel is given. The structs that Python fills are in contract.py.
 *
 * What only GCC and Clang understand is spelled here and in vector.h. With SG_PORTABLE there is one lane and one thread,
 * and kernels are then plain C11 for any other compiler. */
#include "contract.h"

#ifndef SG_EXPORT /* A standalone program makes this `static`. */
#define SG_EXPORT
#endif
#ifdef _WIN32 /* For what the files of one library share. */
#define SG_LINKED
#else
#define SG_LINKED __attribute__((visibility("hidden")))
#endif
#define SG_MIN(a, b) ((a) < (b) ? (a) : (b))
#define SG_MAX(a, b) ((a) > (b) ? (a) : (b))

#ifdef SG_GNU_C
#define SG_INLINE static inline __attribute__((always_inline, unused))
#define SG_LOCAL static __attribute__((noinline, unused))
#define SG_UNUSED __attribute__((unused))
#define SG_LIKELY(condition) __builtin_expect(condition, 1)
#define SG_LIBM(name) __builtin_##name
#define SG_INFINITY __builtin_inff()
#define SG_NAN __builtin_nanf("")
#define sg_memcpy __builtin_memcpy
#define sg_memset __builtin_memset
#else
#include <math.h>
#include <string.h>
#define SG_INLINE static inline
#define SG_LOCAL static inline
#define SG_UNUSED
#define SG_LIKELY(condition) (condition)
#define SG_LIBM(name) name
#define SG_INFINITY INFINITY
#define SG_NAN NAN
#define sg_memcpy memcpy
#define sg_memset memset
#endif

#if defined(SG_GNU_C) && defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"
#endif

/* The runs under the sanitizers define SG_CHECKED. */
#ifdef SG_CHECKED
#include <assert.h>
#define SG_ASSERT(condition) assert(condition)
#else
#define SG_ASSERT(condition) ((void)sizeof(!(condition)))
#endif

/* Before a loop of a few iterations. Given a count, Clang would unroll it before inlining has fixed its bounds, and
 * leave a tile's sums in memory. Sanitizers would take minutes over unrolled code. */
#if !defined(SG_GNU_C) || defined(SG_CHECKED)
#define UNROLLED
#elif defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* Before a loop whose iterations are independent. */
#if !defined(SG_GNU_C) || (defined(SG_PORTABLE) && defined(__clang__))
#define SG_VECTORIZE
#elif defined(__clang__)
#define SG_VECTORIZE _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define SG_VECTORIZE _Pragma("GCC ivdep")
#endif

/* Before such a loop over the few vectors of a short sum. Unrolled, it keeps them in registers from step to step. */
#if !defined(SG_GNU_C) || defined(SG_PORTABLE) || defined(SG_CHECKED)
#define SG_VECTORIZE_SUMS SG_VECTORIZE
#elif defined(__clang__)
#define SG_VECTORIZE_SUMS _Pragma("clang loop vectorize(assume_safety)")
#else
#define SG_VECTORIZE_SUMS _Pragma("GCC ivdep") _Pragma("GCC unroll 4")
#endif

#ifdef SG_PORTABLE
#define SG_PREFETCHES 0
#define SG_PREFETCH(address) ((void)0)
#define SG_PREFETCH_TO_WRITE(address) ((void)0)
#define SG_OPAQUE(variable) ((void)0)
#define SG_SHARED_LOAD(address) (*(address))
#define SG_SET_IF_ZERO(address, value) (!*(address) && (*(address) = (value)))
#else
#define SG_PREFETCHES 1
#define SG_PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define SG_PREFETCH_TO_WRITE(address) __builtin_prefetch(address, 1)
#define SG_OPAQUE(variable) __asm__("" : "+r"(variable)) /* The compiler forgets what it knew of the value. */
#define SG_SHARED_LOAD(address) __atomic_load_n(address, __ATOMIC_RELAXED)
#define SG_SET_IF_ZERO(address, value) \
    __atomic_compare_exchange_n(address, &(sg_i64){0}, value, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)
#endif

SG_INLINE sg_u32 sg_bits(float x) { return (union { float value; sg_u32 bits; }){.value = x}.bits; }
SG_INLINE float sg_float(sg_u32 x) { return (union { sg_u32 bits; float value; }){.bits = x}.value; }

/* bfloat16 rounds to the nearest, and ties to even. A NaN stays one. */
SG_INLINE sg_u32 sg_bfloat_bits(float x) {
    const sg_u32 bits = sg_bits(x);
    const sg_u32 is_nan = 0u - (sg_u32)(x != x); /* A selection would be made twice, on words of 16 bits. */
    return (bits | (is_nan & 0x400000)) + (~is_nan & (0x7FFF + (bits >> 16 & 1)));
}

SG_INLINE float sg_from_bfloat(sg_u16 half) { return sg_float((sg_u32)half << 16); }
SG_INLINE sg_u16 sg_to_bfloat(float x) { return (sg_u16)(sg_bfloat_bits(x) >> 16); }
SG_INLINE float sg_round_bfloat(float x) { return sg_float(sg_bfloat_bits(x) & 0xFFFF0000u); }

/* For values that are only kept so. Ties go away from zero, which takes a third of the instructions. */
SG_INLINE sg_u16 sg_keep_bfloat(float x) { return (sg_u16)(sg_bits(x + sg_float(sg_bits(x) & 0xFF800000u) * 0x1p-8f) >> 16); }

#define SG_ROUNDER 0x1.8p23f /* Added to a small number, it leaves the nearest whole one in the low bits. */

/* The bits of that sum grow with any number. */
SG_INLINE sg_i32 sg_saturate(float x, sg_i32 zero, sg_i32 low, sg_i32 high) {
    const sg_i32 bits = (sg_i32)sg_bits(x + SG_ROUNDER), origin = (sg_i32)sg_bits(SG_ROUNDER) - zero;
    return SG_MIN(SG_MAX(bits, origin + low), origin + high) - origin;
}

typedef float sg_pair; /* Two of them in one word, the earlier in its low half. Only copies treat it as a float. */
typedef float sg_packed; /* The same for one, two or four small integers. */

typedef struct sg_runner sg_runner;
typedef void sg_task(const sg_kernel *kernel, sg_int task, sg_int thread);

struct sg_runner {
    /* Runs tasks 0 to count - 1, each on some thread below kernel->threads. */
    void (*parallel)(const sg_kernel *kernel, sg_task *task, sg_int count);
    /* Runs kernels up to `end`. Returns 0, or the number of an index check that failed; no kernel has run after it. */
    sg_int (*run)(const sg_kernel *kernel, const sg_kernel *end);
    /* For long loops: `parallel` that polls while it waits, and the poll, which fails the call if a signal says so. */
    void (*parallel_polling)(const sg_kernel *kernel, sg_task *task, sg_int count);
    void (*poll)(const sg_kernel *kernel);
};

/* Element [line][r][c] of the tile is row `row + line * line_step + r * row_step`, column `column + c`, of a tensor. */
typedef struct {
    void *tile;
    sg_int line_pitch, pitch;
    sg_int row, lines, line_step, rows, row_step;
    sg_int column, columns;
    void *totals; /* This task's running reductions. */
} sg_block;

typedef void sg_block_function(const sg_part *part, const sg_block *block);
/* Clears `slots` sets of running reductions, or with `finish` combines them in order and stores the results. */
typedef void sg_totals_function(const sg_part *part, void *totals, sg_int slots, int finish);

SG_INLINE void sg_run_block(const sg_part *part, const sg_block *block) {
    ((sg_block_function *)part->function)(part, block);
}

/* Runs the tasks of a kernel whose epilogue keeps its reductions at the start of the workspace. */
SG_INLINE void sg_run_with_totals(const sg_kernel *k, const sg_runner *runner, sg_task *task, sg_int count, sg_int slots) {
    sg_totals_function *totals = (sg_totals_function *)k->parts.totals.function;
    if (totals) totals(&k->parts.totals, k->workspace, slots, 0);
    runner->parallel(k, task, count);
    if (totals) totals(&k->parts.totals, k->workspace, slots, 1);
}
