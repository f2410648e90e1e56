/* small_matrices.h: factorizations and solvers for a stack of small matrices, with one matrix in each lane.
 *
 * These are the textbook loops, on vectors. Each lane has pivots of its own, so rows are exchanged by masks. */
#include "lanes.h"

static void load_matrices(vec *to, const sg_kernel *k, const sg_stacked *operand, sg_int first, sg_int rows, sg_int columns) {
    lane_places from;
    find_lanes(&from, k, &((const sg_linalg *)k->params)->stack, operand, first);
    if (columns == 1) load_lanes(to, 1, &from, 0, operand->down, rows);
    else if (operand->down == columns * operand->across) load_lanes(to, 1, &from, 0, operand->across, rows * columns);
    else if (operand->down == 1)
        for (sg_int c = 0; c < columns; c++) load_lanes(to + c, columns, &from, c * operand->across, 1, rows);
    else
        for (sg_int r = 0; r < rows; r++) load_lanes(to + r * columns, 1, &from, r * operand->down, operand->across, columns);
}

/* The lanes that have `failed` get NaN. */
static void store_matrices(vec *from, words failed, const sg_kernel *k, sg_int first, sg_int rows, sg_int columns) {
    const sg_linalg *const p = k->params;
    const sg_stacked *const result = &p->result;
    if (any_lane(failed))
        for (sg_int i = 0; i < rows * columns; i++) from[i] = blend(failed, (vec){0} + SG_NAN, from[i]);
    lane_places to;
    find_lanes(&to, k, &p->stack, result, first);
    if (columns == 1) store_lanes(from, 1, &to, 0, result->down, rows);
    else if (result->down == columns * result->across) store_lanes(from, 1, &to, 0, result->across, rows * columns);
    else
        for (sg_int r = 0; r < rows; r++) store_lanes(from + r * columns, 1, &to, r * result->down, result->across, columns);
}

static void small_cholesky(const sg_kernel *k, vec *a, sg_int first, sg_int n) {
    words failed = {0};
    for (sg_int c = 0; c < n; c++) {
        vec root = {0};
        for (sg_int r = c; r < n; r++) {
            vec rest = a[r * n + c];
            for (sg_int j = 0; j < c; j++) rest -= a[r * n + j] * a[c * n + j];
            if (r == c)
                UNROLLED for (int lane = 0; lane < LANES; lane++) LANE(root, lane) = (real)SG_LIBM(sqrt)(LANE(rest, lane));
            a[c * n + r] = (vec){0};
            a[r * n + c] = rest / root;
        }
        failed |= ~MASK(a[c * n + c] > 0);
    }
    store_matrices(a, failed, k, first, n, n);
}

SG_INLINE void exchange_lanes(words mask, vec *a, vec *b) {
    const vec held = *a;
    *a = blend(mask, *b, held);
    *b = blend(mask, held, *b);
}

static void small_lu(const sg_kernel *k, vec *a, sg_int first, sg_int n) {
    vec *const order = a + n * n;
    vec *const signed_pivots = order + n;
    for (sg_int r = 0; r < n; r++) order[r] = (vec){0} + (real)r;
    for (sg_int c = 0; c < n; c++) {
        vec *const upper = a + c * n;
        vec largest = absolute(upper[c]);
        vec best = (vec){0} + (real)c;
        for (sg_int r = c + 1; r < n; r++) {
            const words is_larger = MASK(absolute(a[r * n + c]) > largest);
            largest = blend(is_larger, absolute(a[r * n + c]), largest);
            best = blend(is_larger, (vec){0} + (real)r, best);
        }
        for (sg_int r = c + 1; r < n; r++) {
            const words is_best = MASK(best == (real)r);
            for (sg_int j = 0; j < n; j++) exchange_lanes(is_best, upper + j, a + r * n + j);
            exchange_lanes(is_best, order + c, order + r);
        }
        signed_pivots[c] = CHOOSE(best == (real)c, upper[c], -upper[c]);
        const vec pivot = CHOOSE(upper[c] == 0, (vec){0} + 1, upper[c]);
        for (sg_int r = c + 1; r < n; r++) {
            const vec factor = a[r * n + c] / pivot;
            a[r * n + c] = factor;
            for (sg_int j = c + 1; j < n; j++) a[r * n + j] -= factor * upper[j];
        }
    }
    store_matrices(a, (words){0}, k, first, n + 2, n);
}

static void small_substitute(const vec *a, vec *x, sg_int n, sg_int columns, int is_upper, int is_unit, int is_transposed) {
    const sg_int down = is_transposed ? 1 : n;
    const sg_int across = is_transposed ? n : 1;
    for (sg_int done = 0; done < n; done++) {
        const sg_int r = is_upper ? n - 1 - done : done;
        const sg_int known = is_upper ? r + 1 : 0;
        for (sg_int c = 0; c < columns; c++) {
            vec rest = x[r * columns + c];
            for (sg_int j = known; j < known + done; j++) rest -= a[r * down + j * across] * x[j * columns + c];
            if (!is_unit) rest /= a[r * n + r];
            x[r * columns + c] = rest;
        }
    }
}

/* to[r] = from[order[r]], or with `is_inverse` to[order[r]] = from[r]. */
static void small_permute(vec *to, const vec *from, const vec *order, sg_int n, sg_int columns, int is_inverse) {
    for (sg_int r = 0; r < n; r++) {
        for (sg_int c = 0; c < columns; c++) to[r * columns + c] = from[c];
        for (sg_int source = 1; source < n; source++) {
            const words is_source = is_inverse ? MASK(order[source] == (real)r) : MASK(order[r] == (real)source);
            for (sg_int c = 0; c < columns; c++)
                to[r * columns + c] = blend(is_source, from[source * columns + c], to[r * columns + c]);
        }
    }
}

static void small_solve(const sg_kernel *k, vec *a, sg_int first, sg_int n) {
    const sg_linalg *const p = k->params;
    const sg_int columns = p->columns;
    const vec *const order = a + n * n;
    vec *const x = a + (n + 2) * n;
    vec *const spare = x + n * columns;
    if (p->job == SG_JOB_SOLVE_LU) {
        load_matrices(spare, k, &p->b, first, n, columns);
        small_permute(x, spare, order, n, columns, 0);
        small_substitute(a, x, n, columns, 0, 1, 0);
        small_substitute(a, x, n, columns, 1, 0, 0);
    } else if (p->job == SG_JOB_SOLVE_LU_TRANSPOSED) {
        load_matrices(spare, k, &p->b, first, n, columns);
        small_substitute(a, spare, n, columns, 0, 0, 1);
        small_substitute(a, spare, n, columns, 1, 1, 1);
        small_permute(x, spare, order, n, columns, 1);
    } else {
        load_matrices(x, k, &p->b, first, n, columns);
        small_substitute(a, x, n, columns, p->job == SG_JOB_SOLVE_UPPER, 0, 0);
    }
    words failed = {0};
    for (sg_int r = 0; r < n; r++) failed |= MASK(a[r * n + r] == 0);
    store_matrices(x, failed, k, first, n, columns);
}

static void small_matrices_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_linalg *const p = k->params;
    const sg_int n = p->size;
    const int has_order = p->job == SG_JOB_SOLVE_LU || p->job == SG_JOB_SOLVE_LU_TRANSPOSED;
    vec *const a = (vec *)(k->scratch + thread * k->scratch_pitch);
    const sg_i64 groups = (p->stack.count + LANES - 1) / LANES;
    const sg_int end = (sg_int)(groups * (task + 1) / p->tasks) * LANES;
    for (sg_int first = (sg_int)(groups * task / p->tasks) * LANES; first < end; first += LANES) {
        load_matrices(a, k, &p->a, first, has_order ? n + 1 : n, n);
        if (p->job == SG_JOB_CHOLESKY) small_cholesky(k, a, first, n);
        else if (p->job == SG_JOB_LU) small_lu(k, a, first, n);
        else small_solve(k, a, first, n);
    }
}
