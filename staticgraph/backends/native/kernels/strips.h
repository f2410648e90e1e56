/* strips.h: the form in which factorizations and solvers hold a matrix, and forward substitution on it.
 *
 * A strip is one panel of columns, with its rows one after another. So the microkernel can read it as b and add to it
 * as c, and a row operation is a few vectors. The microkernel only adds, so substitution gives the negated solution. */
#include "lanes.h"
#include "tile.h"

#define MOST_UNBLOCKED_ROWS 16

typedef struct {
    real *at;
    sg_int down, across;
} matrix_view;

typedef struct {
    matrix_view first;
    sg_int count;
    sg_int pitch; /* From one strip to the next. */
    sg_int width; /* Whole vectors, and a panel at most; or 1 for solve_vector.h. */
} strip_list;

SG_INLINE real *element_at(matrix_view m, sg_int row, sg_int column) { return m.at + row * m.down + column * m.across; }

SG_INLINE matrix_view view_from(matrix_view m, sg_int row, sg_int column) {
    return (matrix_view){element_at(m, row, column), m.down, m.across};
}

SG_INLINE matrix_view transposed_view(matrix_view m) { return (matrix_view){m.at, m.across, m.down}; }

/* With both axes backwards, which turns an upper triangle into a lower one. */
SG_INLINE matrix_view reversed_view(matrix_view m, sg_int rows, sg_int columns) {
    return (matrix_view){element_at(m, rows - 1, columns - 1), -m.down, -m.across};
}

SG_INLINE matrix_view strip_from(const strip_list *strips, sg_int index, sg_int row) {
    matrix_view strip = view_from(strips->first, row, 0);
    strip.at += index * strips->pitch;
    return strip;
}

SG_INLINE matrix_view stacked_view(const sg_kernel *k, const sg_stacked *operand, sg_int index) {
    const sg_linalg *const p = k->params;
    real *const at = k->parts.entry.args[operand->arg];
    return (matrix_view){at + stacked_offset(&p->stack, operand, index), operand->down, operand->across};
}

SG_INLINE void copy_adjacent(real *to, const real *from, sg_int count) {
    if (count < LANES) {
        UNROLLED for (sg_int c = 0; c < LANES - 1; c++)
            if (c < count) to[c] = from[c];
        return;
    }
    for (sg_int c = 0; c < count - LANES; c += LANES) *(vec *)(to + c) = *(const vec *)(from + c);
    *(vec *)(to + count - LANES) = *(const vec *)(from + count - LANES); /* It may overlap the vector before. */
}

SG_LOCAL void copy_view(matrix_view to, matrix_view from, sg_int rows, sg_int columns) {
    if (to.across != 1 && to.down == 1) {
        const sg_int height = rows;
        to = transposed_view(to);
        from = transposed_view(from);
        rows = columns;
        columns = height;
    }
    sg_int r = 0;
    if (to.across == 1 && from.across == 1)
        for (; r < rows; r++) copy_adjacent(element_at(to, r, 0), element_at(from, r, 0), columns);
    else if (to.across == 1 && from.down == 1) {
        sg_int offsets[8];
        count_by(offsets, 8, from.across);
        for (; r + 4 <= rows; r += 4)
            for (sg_int c = 0; c < columns; c += 8) {
                real *const line = element_at(to, r, c);
                real *const lines[4] = {line, line + to.down, line + 2 * to.down, line + 3 * to.down};
                if (c + 8 <= columns) transpose_rows(lines, element_at(from, r, c), offsets, 8);
                else transpose_rows(lines, element_at(from, r, c), offsets, columns - c);
            }
    }
    for (; r < rows; r++)
        for (sg_int c = 0; c < columns; c++) *element_at(to, r, c) = *element_at(from, r, c);
}

SG_LOCAL void fill_view(matrix_view m, sg_int rows, sg_int columns, real value) {
    for (sg_int r = 0; r < rows; r++) {
        real *const row = element_at(m, r, 0);
        sg_int c = 0;
        for (; m.across == 1 && c + LANES <= columns; c += LANES) *(vec *)(row + c) = (vec){0} + value;
        for (; c < columns; c++) row[c * m.across] = value;
    }
}

/* What was left in the lanes past the last column could be slow to compute with. */
SG_INLINE void clear_padding(matrix_view strip, sg_int rows, sg_int columns, sg_int width) {
    for (sg_int c = columns / LANES * LANES; c < width; c += LANES)
        for (sg_int r = 0; r < rows; r++) *(vec *)element_at(strip, r, c) = (vec){0};
}

SG_INLINE void load_strip(matrix_view strip, matrix_view from, sg_int rows, sg_int columns, sg_int width) {
    clear_padding(strip, rows, columns, width);
    copy_view(strip, from, rows, columns);
}

SG_INLINE void negate_strip(matrix_view strip, sg_int rows, sg_int width) {
    sg_int at = 0;
    for (; at + LANES <= rows * width; at += LANES) *(vec *)(strip.at + at) = 0 - *(vec *)(strip.at + at);
    for (; at < rows * width; at++) strip.at[at] = 0 - strip.at[at];
}

/* c += a @ b, where b and c are parts of strips. */
SG_LOCAL void add_product(matrix_view c, matrix_view a, matrix_view b, sg_int rows, sg_int depth, sg_int width) {
    prefetch_queue none;
    clear_prefetches(&none);
    const product p = {.a = a.at, .a_pitch = a.down, .a_step = a.across, .b = b.at, .b_step = b.down, .c = c.at,
                       .c_pitch = c.down, .rows = rows, .taps = 1, .depth = depth, .accumulate = 1, .prefetches = &none};
    multiply(&p, width);
}

SG_INLINE void substitute_vectors(matrix_view a, matrix_view x, sg_int rows, int is_unit, const int vectors) {
    for (sg_int r = 0; r < rows; r++) {
        vec *const row = (vec *)(x.at + r * x.down);
        vec sums[SG_PANEL_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) sums[j] = 0 - row[j];
        for (sg_int k = 0; k < r; k++)
            UNROLLED for (int j = 0; j < vectors; j++) sums[j] -= *element_at(a, r, k) * ((vec *)(x.at + k * x.down))[j];
        if (!is_unit) UNROLLED for (int j = 0; j < vectors; j++) sums[j] /= *element_at(a, r, r);
        UNROLLED for (int j = 0; j < vectors; j++) row[j] = sums[j];
    }
}

/* x becomes -inverse(a) @ x, for the lower triangle of a. With `is_unit` its diagonal counts as ones. */
SG_LOCAL void substitute_block(matrix_view a, matrix_view x, sg_int rows, sg_int width, int is_unit) {
    const sg_int most = rows <= MOST_UNBLOCKED_ROWS ? rows : SG_TILE_ROWS;
    for (sg_int first = 0; first < rows; first += most) {
        const sg_int count = SG_MIN(most, rows - first);
        const matrix_view diagonal = view_from(a, first, first);
        if (first) add_product(view_from(x, first, 0), view_from(a, first, 0), x, count, first, width);
        if (width == PANEL) substitute_vectors(diagonal, view_from(x, first, 0), count, is_unit, SG_PANEL_VECTORS);
        else
            for (sg_int c = 0; c < width; c += LANES) substitute_vectors(diagonal, view_from(x, first, c), count, is_unit, 1);
    }
}

/* The steps of a transposed block lie a whole row apart, and may all fall into one set of the cache. */
SG_INLINE matrix_view packed_view(matrix_view a, sg_int rows, sg_int depth, real *buffer) {
    if (!buffer) return a;
    const matrix_view packed = {buffer, 1, rows};
    copy_view(packed, a.down < 0 ? reversed_view(a, rows, depth) : a, rows, depth);
    return a.down < 0 ? reversed_view(packed, rows, depth) : packed;
}

/* Adds to some rows of each strip what all the rows before `first` contribute. `buffer` is null unless a is packed. */
SG_LOCAL void add_earlier_rows(const sg_linalg *p, matrix_view a, const strip_list *x, sg_int first, sg_int rows, real *buffer) {
    for (sg_int k = 0; k < first; k += p->depth_block) {
        const sg_int depth = SG_MIN(p->depth_block, first - k);
        const matrix_view block = packed_view(view_from(a, first, k), rows, depth, buffer);
        for (sg_int s = 0; s < x->count; s++)
            add_product(strip_from(x, s, first), block, strip_from(x, s, k), rows, depth, x->width);
    }
}

/* Takes the substitution in each strip on by one block of rows. */
SG_LOCAL void substitute_rows(const sg_linalg *p, matrix_view a, const strip_list *x, sg_int first, sg_int rows, int is_unit,
                              real *buffer) {
    if (first) add_earlier_rows(p, a, x, first, rows, buffer);
    const matrix_view diagonal = packed_view(view_from(a, first, first), rows, rows, buffer);
    for (sg_int s = 0; s < x->count; s++) substitute_block(diagonal, strip_from(x, s, first), rows, x->width, is_unit);
}
