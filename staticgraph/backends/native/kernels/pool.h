/* pool.h: the runtime with a persistent pool of threads.
 *
 * The pool serves one job at a time. A caller that finds it busy runs its tasks itself, and gets the same bits.
 *
 * Each thread owns a range of a job's tasks, and steals from the others when it is done. The caller waits only for
 * tasks that were begun, so a worker that has lost its core to another process delays nothing else. */
#include "signals.h"

#define SG_SPIN_NANOSECONDS 300000

static struct {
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
    sg_int workers;
    int watches_forks;
    sg_thread threads[SG_MOST_THREADS];
} sg_pool;

/* Yielding now and then keeps a waiting thread from starving one that shares its core. */
static void sg_wait_a_little(sg_int *spins) {
    *spins += 1;
    if (*spins % 64) sg_pause();
    else sg_yield();
}

/* A thread takes its own range from the front, and then those of the others from the back. */
static void sg_work(sg_int thread) {
    sg_int finished = 0;
    sg_int threads = thread + 1; /* Until its own range has told it. */
    for (sg_int distance = 0; distance < threads; distance++) {
        const int steals = distance > 0;
        sg_u64 *range = &sg_pool.ranges[(thread + distance) % threads].word;
        sg_u64 word = __atomic_load_n(range, __ATOMIC_ACQUIRE);
        for (;;) {
            const sg_int next = word & 0xFFFFFF;
            const sg_int end = word >> 24 & 0xFFFFFF;
            const sg_int job_threads = word >> 48;
            if (!steals) threads = job_threads;
            if (thread >= job_threads || next >= end) break;
            const sg_u64 claimed = steals ? word - (1 << 24) : word + 1;
            if (!__atomic_compare_exchange_n(range, &word, claimed, 0, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE)) continue;
            if (thread && !finished) sg_flush_denormals(sg_pool.kernel->flush);
            sg_pool.task(sg_pool.kernel, steals ? end - 1 : next, thread);
            finished++;
            word = __atomic_load_n(range, __ATOMIC_ACQUIRE);
        }
    }
    if (finished) __atomic_add_fetch(&sg_pool.done, finished, __ATOMIC_RELEASE);
}

static void sg_worker(sg_int thread) {
    for (;;) {
        const sg_int seen = __atomic_load_n(&sg_pool.generation, __ATOMIC_ACQUIRE);
        sg_work(thread);
        const sg_i64 deadline = sg_nanoseconds() + SG_SPIN_NANOSECONDS;
        for (sg_int spins = 0; __atomic_load_n(&sg_pool.generation, __ATOMIC_ACQUIRE) == seen;) {
            sg_wait_a_little(&spins);
            if (spins % 64 || sg_nanoseconds() < deadline) continue;
            sg_lock();
            __atomic_add_fetch(&sg_pool.sleepers, 1, __ATOMIC_SEQ_CST);
            while (__atomic_load_n(&sg_pool.generation, __ATOMIC_SEQ_CST) == seen) sg_sleep();
            __atomic_sub_fetch(&sg_pool.sleepers, 1, __ATOMIC_SEQ_CST);
            sg_unlock();
        }
    }
}

static void sg_forget_workers(void) {
    sg_pool.workers = 0;
    sg_pool.sleepers = 0;
    sg_pool.busy = 0;
}

/* If a thread cannot be started, the others take its tasks. */
static void sg_start_workers(sg_int wanted) {
    while (sg_pool.workers < wanted) {
        if (!sg_pool.watches_forks) sg_pool.watches_forks = sg_call_after_fork(sg_forget_workers);
        sg_thread *const thread = &sg_pool.threads[sg_pool.workers];
        *thread = (sg_thread){sg_worker, sg_pool.workers + 1};
        if (!sg_start_thread(thread)) return;
        sg_pool.workers++;
    }
}

SG_INLINE void sg_run_job(const sg_kernel *kernel, sg_task *task, sg_int count, const int polls) {
    const sg_int threads = SG_MIN(kernel->threads, count);
    if (threads <= 1 || __atomic_exchange_n(&sg_pool.busy, 1, __ATOMIC_ACQUIRE)) {
        for (sg_int index = 0; index < count; index++) task(kernel, index, 0);
        return;
    }
    sg_start_workers(threads - 1);
    sg_pool.kernel = kernel;
    sg_pool.task = task;
    __atomic_store_n(&sg_pool.done, 0, __ATOMIC_RELAXED);
    for (sg_int thread = 0; thread < threads; thread++) {
        const sg_u64 next = count * thread / threads, end = count * (thread + 1) / threads;
        __atomic_store_n(&sg_pool.ranges[thread].word, next | end << 24 | (sg_u64)threads << 48, __ATOMIC_RELEASE);
    }
    __atomic_add_fetch(&sg_pool.generation, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&sg_pool.sleepers, __ATOMIC_SEQ_CST)) {
        sg_lock();
        sg_wake_all();
        sg_unlock();
    }
    sg_work(0);
    for (sg_int spins = 0; __atomic_load_n(&sg_pool.done, __ATOMIC_ACQUIRE) < count;) {
        sg_wait_a_little(&spins);
        if (polls) sg_poll(kernel);
    }
    __atomic_store_n(&sg_pool.busy, 0, __ATOMIC_RELEASE);
}

static void sg_parallel(const sg_kernel *kernel, sg_task *task, sg_int count) { sg_run_job(kernel, task, count, 0); }
static void sg_parallel_polling(const sg_kernel *kernel, sg_task *task, sg_int count) { sg_run_job(kernel, task, count, 1); }
