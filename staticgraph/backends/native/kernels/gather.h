/* gather.h: copies a matrix out of any strided tensor, by vectors where its rows or its columns are adjacent. */
#include "vector.h"

SG_INLINE int adjacent(const sg_int *offsets, sg_int count) {
    if (offsets[count - 1] != offsets[0] + count - 1) return 0;
    sg_int gaps = 0;
    for (sg_int i = 1; i < count - 1; i++) gaps |= offsets[i] - offsets[0] - i;
    return !gaps;
}

SG_INLINE void count_by(sg_int *offsets, sg_int count, sg_int step) {
    for (sg_int i = 0; i < count; i++) offsets[i] = i * step;
}

/* Four rows of a few columns, each of which is adjacent in `source`. Two such squares share the work where they can. */
#define TRANSPOSE(type, in, out, at, low, high, front, back)                                            \
    do {                                                                                                \
        const type low01 = SHUFFLE(in[0], in[1], LIST low), high01 = SHUFFLE(in[0], in[1], LIST high);  \
        const type low23 = SHUFFLE(in[2], in[3], LIST low), high23 = SHUFFLE(in[2], in[3], LIST high);  \
        *(type *)(out[0] + at) = SHUFFLE(low01, low23, LIST front);                                     \
        *(type *)(out[1] + at) = SHUFFLE(low01, low23, LIST back);                                      \
        *(type *)(out[2] + at) = SHUFFLE(high01, high23, LIST front);                                   \
        *(type *)(out[3] + at) = SHUFFLE(high01, high23, LIST back);                                    \
    } while (0)
#define LIST(...) __VA_ARGS__

SG_INLINE void transpose_rows(real *const lines[4], const real *source, const sg_int *columns, sg_int width) {
    sg_int c = 0;
#ifndef SG_PORTABLE
#if SG_VECTOR_BYTES >= 32 && (defined(__clang__) || __GNUC__ >= 12)
    for (; c + 8 <= width; c += 8) {
        octet in[4];
        UNROLLED for (int j = 0; j < 4; j++) {
            const quad left = *(const quad *)(source + columns[c + j]), right = *(const quad *)(source + columns[c + j + 4]);
            in[j] = __builtin_shufflevector(left, right, 0, 1, 2, 3, 4, 5, 6, 7);
        }
        TRANSPOSE(octet, in, lines, c, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15), (0, 1, 8, 9, 4, 5, 12, 13),
                  (2, 3, 10, 11, 6, 7, 14, 15));
    }
#endif
    for (; c + 4 <= width; c += 4) {
        quad in[4];
        UNROLLED for (int j = 0; j < 4; j++) in[j] = *(const quad *)(source + columns[c + j]);
        TRANSPOSE(quad, in, lines, c, (0, 4, 1, 5), (2, 6, 3, 7), (0, 1, 4, 5), (2, 3, 6, 7));
    }
#endif
    for (; c < width; c++) UNROLLED for (int i = 0; i < 4; i++) lines[i][c] = source[columns[c] + i];
}

/* to[place(r) * pitch + c] = from[rows[r] + columns[c]], where place(r) is places[r], or r if that is null. */
SG_LOCAL void gather(real *restrict to, const sg_int *places, sg_int pitch, const real *restrict from, const sg_int *rows,
                     sg_int height, const sg_int *columns, sg_int width) {
    const int has_adjacent_columns = width >= 4 && adjacent(columns, width);
    sg_int r = 0;
    if (has_adjacent_columns && width == PANEL && !places) /* The usual cases get loops with no test in them. */
        for (; r < height; r++)
            UNROLLED for (sg_int c = 0; c < PANEL; c += LANES)
                *(vec *)(to + r * pitch + c) = *(const vec *)(from + rows[r] + columns[0] + c);
    else if (!has_adjacent_columns && width == PANEL && !places && adjacent(rows, height))
        for (; r + 4 <= height; r += 4) {
            real *const lines[4] = {to + r * pitch, to + (r + 1) * pitch, to + (r + 2) * pitch, to + (r + 3) * pitch};
            transpose_rows(lines, from + rows[0] + r, columns, PANEL);
        }
    while (r < height) {
        real *const line = to + (places ? places[r] : r) * pitch;
        const real *const source = from + rows[r];
        sg_int c = 0;
        if (has_adjacent_columns) {
            const real *const start = source + columns[0];
            for (; c + LANES <= width; c += LANES) *(vec *)(line + c) = *(const vec *)(start + c);
            if (c && c < width) { /* The last vector overlaps the one before. */
                *(vec *)(line + width - LANES) = *(const vec *)(start + width - LANES);
                c = width;
            }
        } else if (r + 4 <= height && adjacent(rows + r, 4)) {
            real *lines[4];
            UNROLLED for (int i = 0; i < 4; i++) lines[i] = to + (places ? places[r + i] : r + i) * pitch;
            transpose_rows(lines, source, columns, width);
            r += 4;
            continue;
        }
        for (; c < width; c++) line[c] = source[columns[c]];
        r++;
    }
}
