/* solve.h: systems with a triangle or with LU factors. A task takes some columns of one right-hand side. */
#include "solve_vector.h"

static void substitute_all(const sg_linalg *p, matrix_view a, strip_list x, int is_upper, int is_unit, real *buffer) {
    const sg_int n = p->size;
    if (x.width < LANES) {
        substitute_vector(a, x.first.at, n, is_upper, is_unit);
        return;
    }
    if (a.across == 1 || n <= p->block) buffer = 0;
    if (is_upper) {
        a = reversed_view(a, n, n);
        x.first = (matrix_view){element_at(x.first, n - 1, 0), -x.width, 1};
    }
    for (sg_int first = 0; first < n; first += p->block)
        substitute_rows(p, a, &x, first, SG_MIN(p->block, n - first), is_unit, buffer);
}

SG_INLINE int has_zero_pivot(matrix_view a, sg_int n) {
    int found = 0;
    for (sg_int r = 0; r < n; r++) found |= *element_at(a, r, r) == 0;
    return found;
}

/* The row of the matrix that became row `r` of these factors. */
SG_INLINE sg_int original_row(matrix_view factors, sg_int n, sg_int r) { return (sg_int)*element_at(factors, n, r); }

SG_INLINE void copy_row(matrix_view to, matrix_view from, sg_int columns) {
    if (to.across == 1 && from.across == 1) copy_adjacent(to.at, from.at, columns);
    else
        for (sg_int c = 0; c < columns; c++) *element_at(to, 0, c) = *element_at(from, 0, c);
}

static void solve_columns(const sg_linalg *p, matrix_view a, matrix_view b, matrix_view result, sg_int columns, char *scratch) {
    const sg_int n = p->size;
    const int is_vector = columns == 1 && (a.across == 1 || a.down == 1);
    const sg_int width = is_vector ? 1 : SG_MIN(PANEL, WHOLE_VECTORS(columns));
    const strip_list x = {{(real *)scratch, width, 1}, (columns + PANEL - 1) / PANEL, n * width, width};
    real *const buffer = (real *)(scratch + p->packed_at);
    for (sg_int s = 0; s < x.count; s++) {
        const sg_int count = SG_MIN(PANEL, columns - s * PANEL);
        const matrix_view from = view_from(b, 0, s * PANEL);
        if (!is_vector) clear_padding(strip_from(&x, s, 0), n, count, width);
        if (p->job != SG_JOB_SOLVE_LU) copy_view(strip_from(&x, s, 0), from, n, count);
        else
            for (sg_int r = 0; r < n; r++) copy_row(strip_from(&x, s, r), view_from(from, original_row(a, n, r), 0), count);
    }

    /* Each substitution negates, so there are two, or one and a negation. */
    if (p->job == SG_JOB_SOLVE_LU || p->job == SG_JOB_SOLVE_LU_TRANSPOSED) {
        const int is_transposed = p->job == SG_JOB_SOLVE_LU_TRANSPOSED;
        const matrix_view factors = is_transposed ? transposed_view(a) : a;
        substitute_all(p, factors, x, 0, !is_transposed, buffer);
        substitute_all(p, factors, x, 1, is_transposed, buffer);
    } else {
        negate_strip(x.first, x.count * n, width);
        substitute_all(p, a, x, p->job == SG_JOB_SOLVE_UPPER, 0, buffer);
    }

    for (sg_int s = 0; s < x.count; s++) {
        const sg_int count = SG_MIN(PANEL, columns - s * PANEL);
        const matrix_view to = view_from(result, 0, s * PANEL);
        if (p->job != SG_JOB_SOLVE_LU_TRANSPOSED) copy_view(to, strip_from(&x, s, 0), n, count);
        else
            for (sg_int r = 0; r < n; r++) copy_row(view_from(to, original_row(a, n, r), 0), strip_from(&x, s, r), count);
    }
    if (has_zero_pivot(a, n)) fill_view(result, n, columns, SG_NAN); /* By now the diagonal is in the cache. */
}

static void solve_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_linalg *const p = k->params;
    const sg_int blocks = (p->columns + p->column_block - 1) / p->column_block;
    const sg_i64 total = (sg_i64)p->stack.count * blocks;
    const sg_int end = (sg_int)(total * (task + 1) / p->tasks);
    for (sg_int at = (sg_int)(total * task / p->tasks); at < end; at++) {
        const sg_int index = at / blocks;
        const sg_int column = at % blocks * p->column_block;
        const matrix_view b = view_from(stacked_view(k, &p->b, index), 0, column);
        const matrix_view result = view_from(stacked_view(k, &p->result, index), 0, column);
        const sg_int columns = SG_MIN(p->column_block, p->columns - column);
        solve_columns(p, stacked_view(k, &p->a, index), b, result, columns, k->scratch + thread * k->scratch_pitch);
    }
}
