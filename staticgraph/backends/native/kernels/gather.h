/* gather.h: copies a matrix out of any strided tensor, by vectors where its rows or its columns are adjacent. */
#include "vector.h"

typedef real quad __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a < b)){__VA_ARGS__})
#endif

SG_INLINE int adjacent(const long *offsets, long count) {
    for (long i = 1; i < count; i++)
        if (offsets[i] != offsets[0] + i) return 0;
    return 1;
}

SG_INLINE void count_by(long *offsets, long count, long step) {
    for (long i = 0; i < count; i++) offsets[i] = i * step;
}

/* to[place(r) * pitch + c] = from[rows[r] + columns[c]], where place(r) is places[r], or r if that is null. */
SG_LOCAL void gather(real *restrict to, const long *places, long pitch, const real *restrict from, const long *rows,
                     long height, const long *columns, long width) {
    const int in_line = width >= 4 && adjacent(columns, width);
    for (long r = 0; r < height;) {
        real *const line = to + (places ? places[r] : r) * pitch;
        const real *const source = from + rows[r];
        long c = 0;
        if (in_line) {
            const real *const start = source + columns[0];
            for (; c + LANES <= width; c += LANES) *(vec *)(line + c) = *(const vec *)(start + c);
        } else if (r + 4 <= height && adjacent(rows + r, 4)) {
            real *lines[4];
            UNROLLED for (int i = 0; i < 4; i++) lines[i] = to + (places ? places[r + i] : r + i) * pitch;
            for (; c + 4 <= width; c += 4) {
                quad in[4];
                UNROLLED for (int j = 0; j < 4; j++) in[j] = *(const quad *)(source + columns[c + j]);
                const quad low01 = SHUFFLE(in[0], in[1], 0, 4, 1, 5), high01 = SHUFFLE(in[0], in[1], 2, 6, 3, 7);
                const quad low23 = SHUFFLE(in[2], in[3], 0, 4, 1, 5), high23 = SHUFFLE(in[2], in[3], 2, 6, 3, 7);
                *(quad *)(lines[0] + c) = SHUFFLE(low01, low23, 0, 1, 4, 5);
                *(quad *)(lines[1] + c) = SHUFFLE(low01, low23, 2, 3, 6, 7);
                *(quad *)(lines[2] + c) = SHUFFLE(high01, high23, 0, 1, 4, 5);
                *(quad *)(lines[3] + c) = SHUFFLE(high01, high23, 2, 3, 6, 7);
            }
            for (; c < width; c++) UNROLLED for (int i = 0; i < 4; i++) lines[i][c] = source[columns[c] + i];
            r += 4;
            continue;
        }
        for (; c < width; c++) line[c] = source[columns[c]];
        r++;
    }
}
