/* kernel.h: what every kernel is given. The structs that Python fills are in contract.py. */
#include "contract.h"

#ifndef SG_EXPORT /* A standalone program makes this `static`. */
#define SG_EXPORT
#endif
#define SG_INLINE static inline __attribute__((always_inline, unused))
#define SG_LOCAL static __attribute__((noinline, unused))
#define SG_UNUSED __attribute__((unused))
#define SG_MIN(a, b) ((a) < (b) ? (a) : (b))
#define SG_MAX(a, b) ((a) > (b) ? (a) : (b))

/* Before a loop whose iterations are independent. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define SG_VECTORIZE _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define SG_VECTORIZE _Pragma("GCC ivdep")
#endif

typedef struct sg_runner sg_runner;
typedef void sg_task(const sg_kernel *kernel, long task, long thread);

struct sg_runner {
    /* Runs tasks 0 to count - 1, each on some thread below kernel->threads. */
    void (*parallel)(const sg_kernel *kernel, sg_task *task, long count);
    /* Runs kernels up to `end`. Returns 0, or the number of an index check that failed; no kernel has run after it. */
    long (*run)(const sg_kernel *kernel, const sg_kernel *end);
};

/* Element [line][r][c] of the tile is row `row + line * line_step + r * row_step`, column `column + c`, of a tensor. */
typedef struct {
    void *tile;
    long line_pitch, pitch;
    long row, lines, line_step, rows, row_step;
    long column, columns;
    void *totals; /* This task's running reductions. */
} sg_block;

typedef void sg_block_function(const sg_part *part, const sg_block *block);
/* Clears `slots` sets of running reductions, or with `finish` combines them in order and stores the results. */
typedef void sg_totals_function(const sg_part *part, void *totals, long slots, int finish);

SG_INLINE void sg_run_block(const sg_part *part, const sg_block *block) {
    ((sg_block_function *)part->function)(part, block);
}

/* Runs the tasks of a kernel whose epilogue keeps its reductions at the start of the workspace. */
SG_INLINE void sg_run_with_totals(const sg_kernel *k, const sg_runner *runner, sg_task *task, long count, long slots) {
    sg_totals_function *totals = (sg_totals_function *)k->parts.totals.function;
    if (totals) totals(&k->parts.totals, k->workspace, slots, 0);
    runner->parallel(k, task, count);
    if (totals) totals(&k->parts.totals, k->workspace, slots, 1);
}
