/* solve_vector.h: substitution in a single column, which would fill one lane of a strip. Its vectors run along the
 * matrix instead, in whichever direction that is adjacent. As in a strip, x becomes the negated solution. */
#include "strips.h"

#define VECTOR_BLOCK 8 /* Rows or columns that are read side by side. */

/* sums[r] += a[r] . x, for rows of `count` adjacent elements. */
SG_INLINE void add_row_products(real *sums, matrix_view a, sg_int rows, const real *x, sg_int count) {
    const real *lines[VECTOR_BLOCK];
    vec partial[VECTOR_BLOCK];
    UNROLLED for (int r = 0; r < VECTOR_BLOCK; r++) {
        lines[r] = element_at(a, SG_MIN(r, rows - 1), 0);
        partial[r] = (vec){0};
    }
    sg_int k = 0;
    for (; k + LANES <= count; k += LANES)
        UNROLLED for (int r = 0; r < VECTOR_BLOCK; r++) partial[r] += *(const vec *)(lines[r] + k) * *(const vec *)(x + k);
    UNROLLED for (int r = 0; r < VECTOR_BLOCK; r++)
        if (r < rows) sums[r] += sum_of_lanes(partial[r]);
    for (; k < count; k++)
        for (sg_int r = 0; r < rows; r++) sums[r] += *element_at(a, r, k) * x[k];
}

/* sums += a @ x, for a whole block of columns of `count` adjacent elements. */
SG_INLINE void add_column_products(real *sums, matrix_view a, const real *x, sg_int count) {
    real factors[VECTOR_BLOCK];
    UNROLLED for (int c = 0; c < VECTOR_BLOCK; c++) factors[c] = x[c];
    sg_int r = 0;
    for (; r + LANES <= count; r += LANES) {
        vec total = {0};
        UNROLLED for (int c = 0; c < VECTOR_BLOCK; c++) total += *(const vec *)(a.at + c * a.across + r) * factors[c];
        *(vec *)(sums + r) += total;
    }
    for (; r < count; r++)
        for (int c = 0; c < VECTOR_BLOCK; c++) sums[r] += *element_at(a, r, c) * factors[c];
}

SG_LOCAL void substitute_vector(matrix_view a, real *x, sg_int n, int is_upper, int is_unit) {
    for (sg_int done = 0; done < n; done += VECTOR_BLOCK) {
        const sg_int rows = SG_MIN(VECTOR_BLOCK, n - done);
        const sg_int first = is_upper ? n - done - rows : done;
        const sg_int known = is_upper ? first + rows : 0;
        if (a.across == 1 && done) add_row_products(x + first, view_from(a, first, known), rows, x + known, done);

        const matrix_view square = view_from(a, first, first);
        const matrix_view lower = is_upper ? reversed_view(square, rows, rows) : square;
        real *const own = is_upper ? x + first + rows - 1 : x + first;
        const sg_int step = is_upper ? -1 : 1;
        real solved[VECTOR_BLOCK] = {0};
        UNROLLED for (int r = 0; r < VECTOR_BLOCK; r++) {
            if (r >= rows) break;
            real rest = 0 - own[r * step];
            UNROLLED for (int k = 0; k < r; k++) rest -= *element_at(lower, r, k) * solved[k];
            solved[r] = is_unit ? rest : rest / *element_at(lower, r, r);
            own[r * step] = solved[r];
        }

        const sg_int later = is_upper ? 0 : first + rows;
        if (a.across != 1 && done + rows < n)
            add_column_products(x + later, view_from(a, later, first), x + first, n - done - rows);
    }
}
