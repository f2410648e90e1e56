/* signals.h: lets Ctrl-C end a long loop. Python only notes a signal, and runs the handler when its main thread asks.
 * So that thread asks now and then. If the handler raises, the call fails as it does for a bad index. */
#include "runtime.h"
#include "threads.h"

#define SG_POLL_NANOSECONDS 50000000
#define SG_QUICK_NANOSECONDS 100000
#define SG_MOST_UNTIMED_POLLS 16

/* Only the main thread touches it. Reading the clock takes as long as a small step, so quick steps skip that. */
static struct {
    sg_i64 last_reading, deadline;
    sg_int untimed;
} sg_polls;

static void sg_run_handlers(sg_python *python, sg_i64 *fault) {
    const sg_u64 kernels_mode = sg_get_mode();
    sg_flush_denormals(0);
    const int state = python->take_gil();
    if (python->run_handlers()) {
        python->fetch_error(&python->error_type, &python->error_value, &python->error_traceback);
        __atomic_store_n(fault, SG_INTERRUPTED, __ATOMIC_RELAXED);
    }
    python->release_gil(state);
    sg_set_mode(kernels_mode);
}

static void sg_poll(const sg_kernel *kernel) {
    sg_python *const python = (sg_python *)(sg_int)kernel->fault[2];
    if (!python || python->main_thread != sg_thread_id()) return;
    if (sg_polls.untimed) {
        sg_polls.untimed--;
        return;
    }
    const sg_i64 now = sg_nanoseconds();
    if (now - sg_polls.last_reading < SG_QUICK_NANOSECONDS) sg_polls.untimed = SG_MOST_UNTIMED_POLLS;
    sg_polls.last_reading = now;
    if (now < sg_polls.deadline || SG_SHARED_LOAD(kernel->fault)) return;
    sg_polls.deadline = now + SG_POLL_NANOSECONDS;
    sg_run_handlers(python, kernel->fault);
}
