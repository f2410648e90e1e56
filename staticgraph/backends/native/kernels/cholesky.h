/* cholesky.h: a = L @ L.T, from the lower triangle of a.
 *
 * The strips hold L.T, and a column of that is the solution of a system with the rows of L before it. So each step is a
 * substitution of one block of rows in all later strips, whose triangle it reads from the result. */
#include "factoring.h"

static void load_transposed(const factoring *f, const strip_list *x, sg_int column, sg_int first, sg_int rows) {
    for (sg_int s = 0; s < x->count; s++) {
        const sg_int own = column + s * PANEL;
        const matrix_view from = transposed_view(view_from(f->a, own, first));
        load_strip(strip_from(x, s, first), from, rows, columns_of_strip(f, own), x->width);
        negate_strip(strip_from(x, s, first), rows, x->width);
    }
}

static void store_transposed(const factoring *f, const strip_list *x, sg_int column, sg_int first, sg_int rows) {
    for (sg_int s = 0; s < x->count; s++) {
        const sg_int own = column + s * PANEL;
        const matrix_view from = transposed_view(strip_from(x, s, first));
        copy_view(view_from(f->result, own, first), from, columns_of_strip(f, own), rows);
    }
}

static void cholesky_rows(const factoring *f, const strip_list *x, sg_int column, sg_int first, sg_int rows) {
    load_transposed(f, x, column, first, rows);
    substitute_rows(f->p, f->result, x, first, rows, 0, 0);
    store_transposed(f, x, column, first, rows);
}

/* The square of a strip that lies on the diagonal, and holds the negated matrix. */
static void cholesky_square(matrix_view x, sg_int rows, sg_int width) {
    for (sg_int r = 0; r < rows; r++) {
        real *const row = element_at(x, r, 0);
        const real root = row[r] < 0 ? (real)SG_LIBM(sqrt)(-row[r]) : SG_NAN;
        for (sg_int c = 0; c < width; c += LANES) {
            const vec solved = blend(lanes_below(r - c), (vec){0}, (0 - *(vec *)(row + c)) / root);
            *(vec *)(row + c) = solved;
        }
        for (sg_int c = r / LANES * LANES; c < width; c += LANES) {
            const vec solved = *(vec *)(row + c);
            for (sg_int later = r + 1; later < SG_MIN(rows, c + LANES); later++)
                *(vec *)(x.at + later * width + c) += row[later] * solved;
        }
    }
}

static void cholesky_block(const factoring *f, sg_int first) {
    const sg_int n = f->p->size;
    for (sg_int column = first; column < SG_MIN(n, first + f->p->block); column += PANEL) {
        const strip_list x = strips_from(f, column, PANEL);
        const sg_int rows = columns_of_strip(f, column);
        const sg_int end = column + rows;
        if (column > first) cholesky_rows(f, &x, column, first, column - first);
        load_transposed(f, &x, column, column, rows);
        if (column) add_earlier_rows(f->p, f->result, &x, column, rows, 0);
        cholesky_square(strip_from(&x, 0, column), rows, x.width);
        store_transposed(f, &x, column, column, rows);
        if (end < n) fill_view(view_from(f->result, column, end), rows, n - end, 0);
    }
}

static void cholesky_step(const sg_kernel *k, sg_int task, sg_int thread SG_UNUSED) {
    const factoring *const f = k->params;
    const sg_int column = f->step + (task + 1) * f->p->block;
    const strip_list x = strips_from(f, column, f->p->block);
    cholesky_rows(f, &x, column, f->step, f->p->block);
    if (task == 0) cholesky_block(f, column);
}

static void factor_cholesky(factoring *f) {
    const sg_int n = f->p->size;
    cholesky_block(f, 0);
    run_steps(f, cholesky_step);
    int is_positive = 1;
    for (sg_int r = 0; r < n; r++) is_positive &= *element_at(f->result, r, r) > 0;
    if (!is_positive) fill_view(f->result, n, n, SG_NAN);
}
