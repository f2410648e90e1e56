/* threads.h: all that the pool needs from the operating system: threads, one lock with its condition, and a clock. */
#include "kernel.h"

#define SG_STACK_BYTES (8 << 20) /* As glibc gives. A wide kernel overflows the 128 KB of musl. */

/* What a new thread does: it calls run(number). The record must outlive the thread. */
typedef struct {
    void (*run)(sg_int number);
    sg_int number;
} sg_thread;

static void sg_run_thread(const sg_thread *thread) { thread->run(thread->number); }

#if defined(__x86_64__)
#define sg_pause() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define sg_pause() __asm__ volatile("yield")
#else
#define sg_pause() ((void)0)
#endif

#ifdef _WIN32
/* Declared here, since windows.h takes seconds to compile, and defines words such as `near` and `far`. */
#define SG_SYSTEM __declspec(dllimport)
SG_SYSTEM void *CreateThread(void *, sg_uint, sg_u32 (*)(void *), void *, sg_u32, sg_u32 *);
SG_SYSTEM int CloseHandle(void *);
SG_SYSTEM int SwitchToThread(void);
SG_SYSTEM sg_u32 GetCurrentThreadId(void);
SG_SYSTEM void AcquireSRWLockExclusive(void **);
SG_SYSTEM void ReleaseSRWLockExclusive(void **);
SG_SYSTEM int SleepConditionVariableSRW(void **, void **, sg_u32, sg_u32);
SG_SYSTEM void WakeAllConditionVariable(void **);
SG_SYSTEM int QueryPerformanceCounter(sg_i64 *);
SG_SYSTEM int QueryPerformanceFrequency(sg_i64 *);
#define SG_FOREVER 0xFFFFFFFFu
#define SG_STACK_IS_ONLY_RESERVED 0x10000u

static void *sg_mutex, *sg_condition;
#define sg_lock() AcquireSRWLockExclusive(&sg_mutex)
#define sg_unlock() ReleaseSRWLockExclusive(&sg_mutex)
#define sg_sleep() SleepConditionVariableSRW(&sg_condition, &sg_mutex, SG_FOREVER, 0)
#define sg_wake_all() WakeAllConditionVariable(&sg_condition)
#define sg_yield() SwitchToThread()
#define sg_thread_id() ((sg_int)GetCurrentThreadId())

static sg_i64 sg_nanoseconds(void) {
    sg_i64 ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (sg_i64)(ticks * (1e9 / per_second));
}

static sg_u32 sg_thread_main(void *thread) {
    sg_run_thread(thread);
    return 0;
}

static void sg_call_after_fork(void (*forget_threads)(void) SG_UNUSED) {} /* There is no fork. */

static int sg_start_thread(sg_thread *thread) {
    void *const handle = CreateThread(0, SG_STACK_BYTES, sg_thread_main, thread, SG_STACK_IS_ONLY_RESERVED, 0);
    if (handle) CloseHandle(handle);
    return handle != 0;
}
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

static pthread_mutex_t sg_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t sg_condition = PTHREAD_COND_INITIALIZER;
#define sg_lock() pthread_mutex_lock(&sg_mutex)
#define sg_unlock() pthread_mutex_unlock(&sg_mutex)
#define sg_sleep() pthread_cond_wait(&sg_condition, &sg_mutex)
#define sg_wake_all() pthread_cond_broadcast(&sg_condition)
#define sg_yield() sched_yield()
#define sg_thread_id() ((sg_int)pthread_self())

static sg_i64 sg_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (sg_i64)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void *sg_thread_main(void *thread) {
    sg_run_thread(thread);
    return 0;
}

static void sg_reset_lock(void) {
    pthread_mutex_init(&sg_mutex, 0);
    pthread_cond_init(&sg_condition, 0);
}

/* Only the forking thread lives on in a child. */
static void sg_call_after_fork(void (*forget_threads)(void)) {
    pthread_atfork(0, 0, sg_reset_lock);
    pthread_atfork(0, 0, forget_threads);
}

static int sg_start_thread(sg_thread *thread) {
    sigset_t all, old; /* Signals such as Ctrl-C belong to the program's own threads. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, SG_STACK_BYTES);
    pthread_t id;
    const int started = !pthread_create(&id, &attributes, sg_thread_main, thread);
    if (started) pthread_detach(id);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &old, 0);
    return started;
}
#endif
