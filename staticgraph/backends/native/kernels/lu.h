/* lu.h: Gaussian elimination with partial pivoting. The operator Lu defines the result.
 *
 * A factored block of L is packed by rows, and each step applies it to all later strips. There are two such buffers,
 * since the next block is factored meanwhile. The rows of U above a strip's diagonal are negated until the end. */
#include "factoring.h"

/* Elimination of column k exchanged row k with this one. */
SG_INLINE sg_int *exchanges_of(const factoring *f) { return (sg_int *)(f->memory + f->p->exchanges_at); }

SG_INLINE matrix_view packed_lower(const factoring *f, sg_int first) {
    const sg_linalg *const p = f->p;
    return (matrix_view){(real *)(f->memory + p->packed_at) + first / p->block % 2 * p->size * p->block, p->block, 1};
}

SG_INLINE void exchange_rows(matrix_view m, const sg_int *exchanges, sg_int first, sg_int end, sg_int width) {
    for (sg_int k = first; k < end; k++) {
        real *const upper = m.at + k * m.down;
        real *const lower = m.at + exchanges[k] * m.down;
        for (sg_int c = 0; c < width; c += LANES) {
            const vec held = *(vec *)(upper + c);
            *(vec *)(upper + c) = *(vec *)(lower + c);
            *(vec *)(lower + c) = held;
        }
    }
}

SG_INLINE sg_int largest_row(const real *column, sg_int pitch, sg_int first, sg_int end) {
    sg_int best = first;
    real largest = -1;
    for (sg_int r = first; r < end; r++) {
        const real magnitude = (real)SG_LIBM(fabs)(column[r * pitch]);
        if (SG_LIKELY(!(magnitude > largest))) continue;
        largest = magnitude;
        best = r;
    }
    return best;
}

/* Eliminates column `lane` below the row at `pivot_row`, in this vector of each row and those after it. */
SG_INLINE void eliminate_vectors(real *pivot_row, sg_int rows, sg_int width, sg_int lane, const int vectors) {
    const real pivot = pivot_row[lane] == 0 ? 1 : pivot_row[lane];
    const words is_own = lanes_below(lane + 1) & ~lanes_below(lane);
    vec upper[SG_PANEL_VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) upper[j] = ((vec *)pivot_row)[j];
    upper[0] = blend(lanes_below(lane), (vec){0}, upper[0]);
    for (sg_int r = 1; r <= rows; r++) {
        real *const row = pivot_row + r * width;
        const real factor = row[lane] / pivot;
        *(vec *)row = blend(is_own, factor - (vec){0}, *(vec *)row - factor * upper[0]);
        UNROLLED for (int j = 1; j < vectors; j++) ((vec *)row)[j] -= factor * upper[j];
    }
}

static void eliminate_strip(const factoring *f, matrix_view strip, sg_int column, sg_int width) {
    const sg_int n = f->p->size;
    sg_int *const exchanges = exchanges_of(f);
    for (sg_int c = 0; c < columns_of_strip(f, column); c++) {
        const sg_int k = column + c;
        exchanges[k] = largest_row(strip.at + c, width, k, n);
        exchange_rows(strip, exchanges, k, k + 1, width);
        real *const pivot_row = element_at(strip, k, c / LANES * LANES);
        UNROLLED for (int vectors = 1; vectors <= SG_PANEL_VECTORS; vectors++)
            if (vectors == width / LANES - c / LANES) eliminate_vectors(pivot_row, n - 1 - k, width, c % LANES, vectors);
    }
}

/* Applies the factored columns from `first`, which starts a block, up to `end`. */
static void update_strip(const factoring *f, matrix_view strip, sg_int first, sg_int end, sg_int width) {
    const matrix_view lower = packed_lower(f, first);
    const matrix_view upper = view_from(strip, first, 0);
    exchange_rows(strip, exchanges_of(f), first, end, width);
    substitute_block(view_from(lower, first, 0), upper, end - first, width, 1);
    add_product(view_from(strip, end, 0), view_from(lower, end, 0), upper, f->p->size - end, end - first, width);
}

static void lu_block(const factoring *f, sg_int first) {
    const sg_int n = f->p->size;
    const strip_list x = strips_from(f, first, f->p->block);
    for (sg_int s = 0; s < x.count; s++) {
        const sg_int column = first + s * PANEL;
        const matrix_view strip = strip_from(&x, s, 0);
        if (s) update_strip(f, strip, first, column, x.width);
        eliminate_strip(f, strip, column, x.width);
        if (column + PANEL >= n) return;
        const matrix_view lower = packed_lower(f, first);
        exchange_rows(lower, exchanges_of(f), column, column + PANEL, s * PANEL);
        copy_view(view_from(lower, column, s * PANEL), view_from(strip, column, 0), n - column, PANEL);
    }
}

static void lu_start(const sg_kernel *k, sg_int task, sg_int thread SG_UNUSED) {
    const factoring *const f = k->params;
    const strip_list x = strips_from(f, task * f->p->block, f->p->block);
    for (sg_int s = 0; s < x.count; s++) {
        const sg_int column = task * f->p->block + s * PANEL;
        load_strip(strip_from(&x, s, 0), view_from(f->a, 0, column), f->p->size, columns_of_strip(f, column), x.width);
    }
    if (task == 0) lu_block(f, 0);
}

static void lu_step(const sg_kernel *k, sg_int task, sg_int thread SG_UNUSED) {
    const factoring *const f = k->params;
    const sg_int column = f->step + (task + 1) * f->p->block;
    const strip_list x = strips_from(f, column, f->p->block);
    for (sg_int s = 0; s < x.count; s++) update_strip(f, strip_from(&x, s, 0), f->step, f->step + f->p->block, x.width);
    if (task == 0) lu_block(f, column);
}

static void lu_finish(const sg_kernel *k, sg_int task, sg_int thread SG_UNUSED) {
    const factoring *const f = k->params;
    const sg_int n = f->p->size;
    const strip_list x = strips_from(f, task * f->p->block, f->p->block);
    for (sg_int s = 0; s < x.count; s++) {
        const sg_int column = task * f->p->block + s * PANEL;
        const matrix_view strip = strip_from(&x, s, 0);
        exchange_rows(strip, exchanges_of(f), column + PANEL, n, x.width);
        negate_strip(strip, column, x.width);
        copy_view(view_from(f->result, 0, column), strip, n, columns_of_strip(f, column));
    }
}

static void factor_lu(factoring *f) {
    const sg_int n = f->p->size;
    const sg_int blocks = blocks_from(f, 0);
    run_tasks(f, lu_start, blocks);
    run_steps(f, lu_step);
    run_tasks(f, lu_finish, blocks);
    for (sg_int k = 0; k < n; k++) *element_at(f->result, n, k) = (real)k;
    for (sg_int k = 0; k < n; k++) {
        const sg_int other = exchanges_of(f)[k];
        const real held = *element_at(f->result, n, k);
        *element_at(f->result, n, k) = *element_at(f->result, n, other);
        *element_at(f->result, n, other) = held;
        const real pivot = *element_at(f->result, k, k);
        *element_at(f->result, n + 1, k) = other == k ? pivot : -pivot;
    }
}
