/* pool.h: the runtime with a persistent pool of threads.
 *
 * The pool serves one job at a time. A caller that finds it busy runs its tasks itself, and gets the same bits.
 *
 * Each thread owns a range of a job's tasks, and steals from the others when it is done. The caller waits only for
 * tasks that were begun, so a worker that has lost its core to another process delays nothing else.
 *
 * Beside PyTorch, a second pool borrows OpenMP's threads for the length of a call. Those spin for a while after each of
 * its operators, and would otherwise take the cores from ours. */
#include "signals.h"

#define SG_SPIN_NANOSECONDS 300000

typedef struct {
    /* Next task, end, and the job's number of threads: 24, 24 and 16 bits. Winning a task proves that the job
     * below is current, so it needs no lock. */
    struct {
        sg_u64 word;
    } __attribute__((aligned(128))) ranges[SG_MOST_THREADS];
    sg_int generation __attribute__((aligned(128)));
    const sg_kernel *kernel;
    sg_task *task;
    sg_int done __attribute__((aligned(128)));
    sg_int sleepers __attribute__((aligned(128)));
    sg_int busy __attribute__((aligned(128)));
    sg_int borrower __attribute__((aligned(128))); /* The thread whose call the workers serve, or 0. */
    sg_int is_closed;                              /* That call has ended. */
    sg_int workers;
} sg_pool;

static sg_pool sg_own, sg_borrowed;
static sg_thread sg_own_threads[SG_MOST_THREADS];
static int sg_watches_forks;

/* Yielding now and then keeps a waiting thread from starving one that shares its core. */
static void sg_wait_a_little(sg_int *spins) {
    *spins += 1;
    if (*spins % 64) sg_pause();
    else sg_yield();
}

/* A thread takes its own range from the front, and then those of the others from the back. */
static void sg_work(sg_pool *pool, sg_int thread) {
    sg_int finished = 0;
    sg_int threads = thread + 1; /* Until its own range has told it. */
    for (sg_int distance = 0; distance < threads; distance++) {
        const int steals = distance > 0;
        sg_u64 *range = &pool->ranges[(thread + distance) % threads].word;
        sg_u64 word = __atomic_load_n(range, __ATOMIC_ACQUIRE);
        for (;;) {
            const sg_int next = word & 0xFFFFFF;
            const sg_int end = word >> 24 & 0xFFFFFF;
            const sg_int job_threads = word >> 48;
            if (!steals) threads = job_threads;
            if (thread >= job_threads || next >= end) break;
            const sg_u64 claimed = steals ? word - (1 << 24) : word + 1;
            if (!__atomic_compare_exchange_n(range, &word, claimed, 0, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE)) continue;
            if (thread && !finished) sg_flush_denormals(pool->kernel->flush);
            pool->task(pool->kernel, steals ? end - 1 : next, thread);
            finished++;
            word = __atomic_load_n(range, __ATOMIC_ACQUIRE);
        }
    }
    if (finished) __atomic_add_fetch(&pool->done, finished, __ATOMIC_RELEASE);
}

static void sg_serve(sg_pool *pool, sg_int thread) {
    for (;;) {
        const sg_int seen = __atomic_load_n(&pool->generation, __ATOMIC_ACQUIRE);
        if (__atomic_load_n(&pool->is_closed, __ATOMIC_ACQUIRE)) return;
        sg_work(pool, thread);
        const sg_i64 deadline = sg_nanoseconds() + SG_SPIN_NANOSECONDS;
        for (sg_int spins = 0; __atomic_load_n(&pool->generation, __ATOMIC_ACQUIRE) == seen;) {
            sg_wait_a_little(&spins);
            if (spins % 64 || sg_nanoseconds() < deadline) continue;
            sg_lock();
            __atomic_add_fetch(&pool->sleepers, 1, __ATOMIC_SEQ_CST);
            while (__atomic_load_n(&pool->generation, __ATOMIC_SEQ_CST) == seen) sg_sleep();
            __atomic_sub_fetch(&pool->sleepers, 1, __ATOMIC_SEQ_CST);
            sg_unlock();
        }
    }
}

static void sg_announce(sg_pool *pool) {
    __atomic_add_fetch(&pool->generation, 1, __ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&pool->sleepers, __ATOMIC_SEQ_CST)) return;
    sg_lock();
    sg_wake_all();
    sg_unlock();
}

static void sg_worker(sg_int thread) { sg_serve(&sg_own, thread); }

static void sg_forget_workers(void) {
    sg_own.workers = 0;
    sg_own.sleepers = 0;
    sg_own.busy = 0;
    sg_borrowed.borrower = -1; /* OpenMP would wait for the threads of the parent. */
}

static void sg_watch_forks(void) {
    if (!__atomic_exchange_n(&sg_watches_forks, 1, __ATOMIC_RELAXED)) sg_call_after_fork(sg_forget_workers);
}

/* If a thread cannot be started, the others take its tasks. */
static void sg_start_workers(sg_int wanted) {
    while (sg_own.workers < wanted) {
        sg_watch_forks();
        sg_thread *const thread = &sg_own_threads[sg_own.workers];
        *thread = (sg_thread){sg_worker, sg_own.workers + 1};
        if (!sg_start_thread(thread)) return;
        sg_own.workers++;
    }
}

SG_INLINE void sg_run_job(const sg_kernel *kernel, sg_task *task, sg_int count, const int polls) {
    const sg_int threads = SG_MIN(kernel->threads, count);
    const int borrows = threads > 1 && __atomic_load_n(&sg_borrowed.borrower, __ATOMIC_RELAXED) == sg_thread_id();
    sg_pool *const pool = borrows ? &sg_borrowed : &sg_own;
    if (threads <= 1 || __atomic_exchange_n(&pool->busy, 1, __ATOMIC_ACQUIRE)) {
        for (sg_int index = 0; index < count; index++) task(kernel, index, 0);
        return;
    }
    if (!borrows) sg_start_workers(threads - 1);
    pool->kernel = kernel;
    pool->task = task;
    __atomic_store_n(&pool->done, 0, __ATOMIC_RELAXED);
    for (sg_int thread = 0; thread < threads; thread++) {
        const sg_u64 next = count * thread / threads, end = count * (thread + 1) / threads;
        __atomic_store_n(&pool->ranges[thread].word, next | end << 24 | (sg_u64)threads << 48, __ATOMIC_RELEASE);
    }
    sg_announce(pool);
    sg_work(pool, 0);
    for (sg_int spins = 0; __atomic_load_n(&pool->done, __ATOMIC_ACQUIRE) < count;) {
        sg_wait_a_little(&spins);
        if (polls) sg_poll(kernel);
    }
    __atomic_store_n(&pool->busy, 0, __ATOMIC_RELEASE);
}

static void sg_parallel(const sg_kernel *kernel, sg_task *task, sg_int count) { sg_run_job(kernel, task, count, 0); }
static void sg_parallel_polling(const sg_kernel *kernel, sg_task *task, sg_int count) { sg_run_job(kernel, task, count, 1); }

typedef struct {
    const sg_kernel *kernel, *end;
    sg_int failed;
} sg_lent_run;

/* Each of OpenMP's threads runs this, and the caller is one of them. */
static void sg_take_part(void *argument) {
    sg_lent_run *const call = argument;
    if (__atomic_load_n(&sg_borrowed.borrower, __ATOMIC_RELAXED) == sg_thread_id()) {
        call->failed = sg_run_kernels(call->kernel, call->end);
        __atomic_store_n(&sg_borrowed.is_closed, 1, __ATOMIC_RELEASE);
        sg_announce(&sg_borrowed);
        return;
    }
    const sg_u64 mode = sg_get_mode();
    sg_serve(&sg_borrowed, __atomic_add_fetch(&sg_borrowed.workers, 1, __ATOMIC_RELAXED));
    sg_set_mode(mode);
}

static sg_int sg_run_with_threads(const sg_kernel *kernel, const sg_kernel *end) {
    const sg_python *const python = (const sg_python *)(sg_int)kernel->fault[2];
    sg_int nobody = 0;
    if (!python || !python->openmp || python->threads <= 1 ||
        !__atomic_compare_exchange_n(&sg_borrowed.borrower, &nobody, sg_thread_id(), 0, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
        return sg_run_kernels(kernel, end);
    sg_watch_forks();
    sg_lent_run call = {kernel, end, 0};
    sg_borrowed.is_closed = 0;
    sg_borrowed.workers = 0;
    python->openmp(sg_take_part, &call, (unsigned)python->threads, 0);
    __atomic_store_n(&sg_borrowed.borrower, 0, __ATOMIC_RELEASE);
    return call.failed;
}
