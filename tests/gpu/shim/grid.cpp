/* grid.cpp: runs the threads of a launch one at a time. Those of a kernel with barriers each get a stack. */
#define _XOPEN_SOURCE 700
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 16 };
typedef void (*Kernel)(const long long *args);

static ucontext_t scheduler, fibers[MOST_THREADS];
alignas(64) static char stacks[MOST_THREADS][STACK_BYTES];
static bool on_fiber, diverged;
static unsigned waiting;
static void *barrier;
static Kernel kernel;
static const long long *arguments;

static void start() { kernel(arguments); }

extern "C" {
struct grid_index {
    unsigned x;
};
grid_index threadIdx, blockIdx;

void __syncthreads() {
    if (!on_fiber || (waiting++ && barrier != __builtin_return_address(0))) diverged = true;
    barrier = __builtin_return_address(0);
    if (on_fiber) swapcontext(&fibers[threadIdx.x], &scheduler);
}

/* Going backwards changes the result of a kernel with a race. False unless all threads of each block met at each barrier. */
bool run_grid(Kernel launched, const long long *args, unsigned blocks, unsigned threads, bool backwards) {
    kernel = launched, arguments = args, diverged = false;
    for (unsigned block = 0; block < blocks && !diverged; block++) {
        blockIdx.x = backwards ? blocks - 1 - block : block;
        on_fiber = true;
        bool first_round = true;
        do {
            waiting = 0;
            for (unsigned thread = 0; thread < threads; thread++) {
                ucontext_t *fiber = &fibers[threadIdx.x = backwards ? threads - 1 - thread : thread];
                if (!on_fiber) {
                    start();
                    continue;
                }
                if (first_round) {
                    getcontext(fiber);
                    fiber->uc_stack.ss_sp = stacks[thread], fiber->uc_stack.ss_size = STACK_BYTES;
                    fiber->uc_link = &scheduler;
                    makecontext(fiber, start, 0);
                }
                swapcontext(&scheduler, fiber);
                if (first_round && !waiting) on_fiber = false; /* One has finished, so none may meet a barrier. */
            }
            first_round = false;
            diverged |= waiting && waiting != threads;
        } while (waiting && !diverged);
    }
    return !diverged;
}
}
