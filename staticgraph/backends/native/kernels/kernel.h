/* kernel.h: what every kernel is given. It includes no system header, since those cost compile time. */
typedef __INT8_TYPE__ sg_i8;
typedef __UINT8_TYPE__ sg_u8;
typedef __UINT16_TYPE__ sg_u16;
typedef __INT32_TYPE__ sg_i32;
typedef __UINT32_TYPE__ sg_u32;
typedef __INT64_TYPE__ sg_i64;
typedef __UINT64_TYPE__ sg_u64;

#ifndef SG_EXPORT /* A standalone program makes this `static`. */
#define SG_EXPORT
#endif
#define SG_INLINE static inline __attribute__((always_inline, unused))
#define SG_LOCAL static __attribute__((noinline, unused))
#define SG_UNUSED __attribute__((unused))
#define SG_MIN(a, b) ((a) < (b) ? (a) : (b))
#define SG_MAX(a, b) ((a) > (b) ? (a) : (b))
#define SG_AXES 16
#define SG_TABLE(params, field) ((const long *)(params) + (params)->field)

/* Before a loop whose iterations are independent. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define SG_VECTORIZE _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define SG_VECTORIZE _Pragma("GCC ivdep")
#endif

typedef struct sg_kernel sg_kernel;
typedef struct sg_runner sg_runner;
typedef void sg_task(const sg_kernel *kernel, long task, long thread);

struct sg_runner {
    /* Runs tasks 0 to count - 1, each on some thread below kernel->threads. */
    void (*parallel)(const sg_kernel *kernel, sg_task *task, long count);
};

/* A generated function, and the arrays that it works on. */
typedef struct {
    void (*function)(void);
    void *const *args;
    const long *streams; /* For prefetching: an argument, its bytes per row and per column; and so on, until -1. */
} sg_part;

struct sg_kernel {
    sg_part entry;        /* void (const sg_kernel *, const sg_runner *) */
    sg_part load[2];      /* sg_block_function: fills a tile from an operand. */
    sg_part store;        /* sg_block_function: the epilogue, from a tile of results. */
    sg_part totals;       /* sg_totals_function, if the epilogue has reductions. */
    sg_part transform[3]; /* Winograd's. */
    const long *params;
    char *workspace; /* Shared by the threads. */
    /* Each thread's own. It is at one address for all kernels, so it stays in that core's caches. */
    char *scratch;
    long scratch_pitch;
    sg_i64 *fault; /* The number of a failed index check, and the index. */
    long threads;
    long flush; /* Whether denormals count as zero. */
};

/* Element [line][r][c] of the tile is row `row + line * line_step + r * row_step`, column `column + c`, of a tensor. */
typedef struct {
    void *tile;
    long line_pitch, pitch;
    long row, lines, line_step, rows, row_step;
    long column, columns;
    void *totals; /* This task's running reductions. */
} sg_block;

typedef void sg_block_function(void *const *args, const sg_block *block);
/* Clears `slots` sets of running reductions, or with `finish` combines them in order and stores the results. */
typedef void sg_totals_function(void *const *args, void *totals, long slots, int finish);

SG_INLINE void sg_run_block(const sg_part *part, const sg_block *block) {
    ((sg_block_function *)part->function)(part->args, block);
}

/* Runs the tasks of a kernel whose epilogue keeps its reductions at the start of the workspace. */
SG_INLINE void sg_run_with_totals(const sg_kernel *k, const sg_runner *runner, sg_task *task, long count, long slots) {
    sg_totals_function *totals = (sg_totals_function *)k->totals.function;
    if (totals) totals(k->totals.args, k->workspace, slots, 0);
    runner->parallel(k, task, count);
    if (totals) totals(k->totals.args, k->workspace, slots, 1);
}
