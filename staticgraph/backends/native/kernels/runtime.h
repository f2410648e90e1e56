/* runtime.h: runs a list of kernels. pool.h or serial.h completes it. */
#include "denormals.h"

static void sg_parallel(const sg_kernel *kernel, sg_task *task, sg_int count);
static void sg_parallel_polling(const sg_kernel *kernel, sg_task *task, sg_int count);
static void sg_poll(const sg_kernel *kernel);
static sg_int sg_run_with_threads(const sg_kernel *kernel, const sg_kernel *end);

static sg_int sg_run_kernels(const sg_kernel *kernel, const sg_kernel *end) {
    static const sg_runner runner = {sg_parallel, sg_run_kernels, sg_parallel_polling, sg_poll};
    const sg_u64 callers_mode = sg_get_mode();
    sg_int failed = 0;
    for (sg_int flush = -1; kernel < end && !failed; kernel++) {
        if (kernel->flush != flush) {
            flush = kernel->flush;
            sg_flush_denormals(flush);
        }
        ((void (*)(const sg_kernel *, const sg_runner *))kernel->parts.entry.function)(kernel, &runner);
        failed = (sg_int)SG_SHARED_LOAD(kernel->fault);
    }
    if (sg_get_mode() != callers_mode) sg_set_mode(callers_mode);
    return failed;
}

SG_EXPORT sg_int sg_run(const sg_kernel *kernel, const sg_kernel *end) {
    if (kernel >= end) return 0;
    kernel->fault[0] = 0;
    return sg_run_with_threads(kernel, end);
}
