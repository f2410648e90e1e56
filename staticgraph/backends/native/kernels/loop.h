/* loop.h: runs the kernels of a body once for each step. args: the operands and the results of the loop.
 * Each partition has its own kernels and its own rows of the batch, so none waits for another. Without carries a
 * partition belongs to a thread instead, and runs whichever steps that thread takes. */
#include "kernel.h"

typedef struct {
    sg_kernel kernel;
    const sg_runner *runner;
    char *is_set_up; /* For each partition. */
} sg_loop_job;

SG_INLINE char *sg_window_start(const sg_kernel *k, const sg_window *window) {
    return (char *)k->parts.entry.args[window->arg] + window->offset;
}

static void sg_partition_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_loop_job *const job = (const sg_loop_job *)k;
    const sg_loop *const p = k->params;
    const sg_int place = p->step_tasks ? thread : task;
    const sg_int first = p->step_tasks ? p->length * task / p->step_tasks : 0;
    const sg_int end = p->step_tasks ? p->length * (task + 1) / p->step_tasks : p->length;
    const sg_partition *const partition = p->partitions[place];
    sg_int skipped = job->is_set_up[place] ? partition->setup : 0;
    job->is_set_up[place] = 1;
    for (const sg_window *w = partition->starts; w->bytes; w++)
        if (w->place != sg_window_start(k, w)) sg_memcpy(w->place, sg_window_start(k, w), w->bytes);
    for (sg_int step = first; step < (partition->limit ? (sg_int)*partition->limit : end); step++) {
        const sg_int row = p->reverse ? (partition->limit ? (sg_int)*partition->limit : p->length) - 1 - step : step;
        for (const sg_window *w = partition->ports; w->bytes; w++)
            *(void **)w->place = sg_window_start(k, w) + row * w->stride;
        job->runner->run(partition->kernels + skipped, partition->kernels + partition->count);
        skipped = partition->setup;
        if (p->is_long) job->runner->poll(k);
        if (SG_SHARED_LOAD(k->fault)) return;
    }
    for (const sg_window *w = partition->ends; w->bytes; w++) sg_memcpy(sg_window_start(k, w), w->place, w->bytes);
}

SG_EXPORT void sg_run_loop(const sg_kernel *k, const sg_runner *runner) {
    const sg_loop *const p = k->params;
    char is_set_up[SG_MOST_THREADS];
    sg_memset(is_set_up, 0, p->partition_count);
    const sg_loop_job job = {*k, runner, is_set_up};
    const sg_int tasks = p->step_tasks ? p->step_tasks : p->partition_count;
    if (p->is_long) runner->parallel_polling(&job.kernel, sg_partition_task, tasks);
    else runner->parallel(&job.kernel, sg_partition_task, tasks);
}
