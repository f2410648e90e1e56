/* loop.h: runs the kernels of a body once for each step. args: the operands and the results of the loop.
 * Each lane has its own kernels and its own rows of the batch, so lanes never wait for each other. */
#include "kernel.h"

typedef struct {
    sg_kernel kernel;
    const sg_runner *runner;
} sg_loop_job;

SG_INLINE char *sg_window_start(const sg_kernel *k, const sg_window *window) {
    return (char *)k->parts.entry.args[window->arg] + window->offset;
}

static void sg_lane_task(const sg_kernel *k, sg_int task, sg_int thread SG_UNUSED) {
    const sg_runner *const runner = ((const sg_loop_job *)k)->runner;
    const sg_loop *const p = k->params;
    const sg_lane *const lane = p->lanes[task];
    for (const sg_window *w = lane->starts; w->bytes; w++)
        if (w->place != sg_window_start(k, w)) sg_memcpy(w->place, sg_window_start(k, w), w->bytes);
    for (sg_int step = 0, steps; step < (steps = lane->limit ? (sg_int)*lane->limit : p->length); step++) {
        const sg_int row = p->reverse ? steps - 1 - step : step;
        for (const sg_window *w = lane->ports; w->bytes; w++) *(void **)w->place = sg_window_start(k, w) + row * w->stride;
        if (runner->run(lane->kernels + (step ? lane->setup : 0), lane->kernels + lane->count)) return;
    }
    for (const sg_window *w = lane->ends; w->bytes; w++) sg_memcpy(sg_window_start(k, w), w->place, w->bytes);
}

SG_EXPORT void sg_run_loop(const sg_kernel *k, const sg_runner *runner) {
    const sg_loop_job job = {*k, runner};
    runner->parallel(&job.kernel, sg_lane_task, ((const sg_loop *)k->params)->lane_count);
}
