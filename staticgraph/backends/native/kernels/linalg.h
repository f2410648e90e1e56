/* linalg.h: the driver of factorizations and solvers. It is one function, so their microkernel is compiled once. */
#include "cholesky.h"
#include "lu.h"
#include "small_matrices.h"
#include "solve.h"

static void factor_matrices(const sg_kernel *k, const sg_runner *runner, char *memory, sg_int first, sg_int end) {
    factoring f = {.kernel = *k, .p = k->params, .runner = runner, .memory = memory};
    f.kernel.params = &f;
    for (sg_int index = first; index < end; index++) {
        f.a = stacked_view(k, &f.p->a, index);
        f.result = stacked_view(k, &f.p->result, index);
        if (f.p->job == SG_JOB_CHOLESKY) factor_cholesky(&f);
        else factor_lu(&f);
    }
}

static void factor_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_linalg *const p = k->params;
    const sg_int first = (sg_int)((sg_i64)p->stack.count * task / p->tasks);
    const sg_int end = (sg_int)((sg_i64)p->stack.count * (task + 1) / p->tasks);
    factor_matrices(k, 0, k->scratch + thread * k->scratch_pitch, first, end);
}

SG_EXPORT void sg_run_linalg(const sg_kernel *k, const sg_runner *runner) {
    const sg_linalg *const p = k->params;
    if (LANES > 1 && p->is_lanewise) runner->parallel(k, small_matrices_task, p->tasks);
    else if (p->job != SG_JOB_CHOLESKY && p->job != SG_JOB_LU) runner->parallel(k, solve_task, p->tasks);
    else if (p->shares_matrices) factor_matrices(k, runner, k->workspace, 0, p->stack.count);
    else runner->parallel(k, factor_task, p->tasks);
}
