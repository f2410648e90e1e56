/* serial.h: the runtime on the caller's thread alone. It needs no operating system. */
#include "runtime.h"

static void sg_parallel(const sg_kernel *kernel, sg_task *task, sg_int count) {
    for (sg_int index = 0; index < count; index++) task(kernel, index, 0);
}

static void sg_parallel_polling(const sg_kernel *kernel, sg_task *task, sg_int count) { sg_parallel(kernel, task, count); }
static void sg_poll(const sg_kernel *kernel SG_UNUSED) {}
static sg_int sg_run_with_threads(const sg_kernel *kernel, const sg_kernel *end) { return sg_run_kernels(kernel, end); }
