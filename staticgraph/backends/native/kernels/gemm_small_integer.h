/* gemm_small_integer.h: gemm_integer.h for portable C, on a processor with a dozen registers and no vectors.
 *
 * A word of a is two numbers of 16 bits, and b is [step][neighbour][column]. That suits the DSP instructions of Arm's
 * Cortex-M4 and its successors. A lanewise product takes a as floats, which hold its short sums exactly. */
#include "product.h"

#define FLAT_STEPS 16
#define STEP_BYTES (2 * PANEL)

SG_INLINE real *row_of_c(const product *p, sg_int row) { return p->c + (p->c_rows ? p->c_rows[row] : row * p->c_pitch); }

SG_INLINE void small_step(sg_i32 sums[][SG_PANEL_VECTORS], const sg_packed *const rows[], const sg_i8 *b, const int step,
                          const int height, const int vectors) {
    b += step * STEP_BYTES;
#if defined(SG_GNU_C) && defined(__ARM_FEATURE_SIMD32) && defined(__ARMEL__) && SG_PANEL_VECTORS == 2
    sg_u32 bytes, columns[2], a;
    sg_memcpy(&bytes, __builtin_assume_aligned(b, 4), sizeof bytes);
    __asm__("sxtb16 %0, %1" : "=r"(columns[0]) : "r"(bytes));
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(columns[1]) : "r"(bytes));
    UNROLLED for (int i = 0; i < height; i++) {
        sg_memcpy(&a, rows[i] + step, sizeof a);
        UNROLLED for (int j = 0; j < vectors; j++) __asm__ volatile("smlad %0, %1, %2, %0" : "+r"(sums[i][j]) : "r"(a), "r"(columns[j]));
    }
#else
    UNROLLED for (int i = 0; i < height; i++) {
        short a[2];
        sg_memcpy(a, rows[i] + step, sizeof a);
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += (sg_i32)a[0] * b[j] + (sg_i32)a[1] * b[PANEL + j];
    }
#endif
}

/* Adds taps to the tile at `first`. They share the scale that follows the last one's words, if there are scales. */
SG_INLINE void add_taps(const product *p, sg_int first, sg_int tap, sg_int end, const int height, const int vectors,
                        const int unroll) {
    const int accumulate = p->accumulate || tap;
    const sg_packed *rows[SG_MOST_TILE_ROWS];
    find_rows(rows, p, first, height);
    sg_i32 sums[SG_MOST_TILE_ROWS][SG_PANEL_VECTORS] = {{0}};
    const sg_i8 *b = p->b + tap * p->depth * STEP_BYTES;
    const sg_int depth = p->depth, *const a_taps = p->a_taps;
    for (sg_int at = 0; tap < end; tap++) {
        const sg_int start = a_taps ? a_taps[tap] : 0;
        UNROLLED for (int i = 0; i < height; i++) rows[i] += start - at;
        at = start + depth;
        const sg_i8 *const stop = b + depth * STEP_BYTES;
        do {
            UNROLLED for (int step = 0; step < unroll; step++) small_step(sums, rows, b, step, height, vectors);
            UNROLLED for (int i = 0; i < height; i++) rows[i] += unroll;
        } while ((b += unroll * STEP_BYTES) != stop);
    }
    UNROLLED for (int i = 0; i < height; i++) {
        if (first + i >= p->rows) break;
        real *const c = row_of_c(p, first + i);
        const real scale = p->is_scaled && end ? *rows[i] : 1;
        UNROLLED for (int j = 0; j < vectors; j++) c[j] = (accumulate ? c[j] : 0) + (real)sums[i][j] * scale;
    }
}

SG_INLINE void small_igemm(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    for (; first < end; first += height) {
        sg_int tap = 0;
        do { /* At least once: a sum of no taps still clears c. */
            const sg_int next = p->is_scaled ? SG_MIN(tap + 1, p->taps) : p->taps;
            if (height == SG_TILE_ROWS && p->depth % 4 == 0) add_taps(p, first, tap, next, height, vectors, 4);
            else add_taps(p, first, tap, next, height, vectors, 1);
            tap = next;
        } while (tap < p->taps);
    }
}

/* A group has few steps. So they are listed once, and each tile runs down that list. */
SG_INLINE void small_lanewise(const product *p, sg_int first, sg_int end, const int height, const int vectors SG_UNUSED) {
    const sg_int steps = p->taps * p->depth;
    sg_int done = 0, tap = 0, step = 0, offsets[FLAT_STEPS];
    real weights[FLAT_STEPS];
    do {
        const sg_int count = SG_MIN(FLAT_STEPS, steps - done);
        for (sg_int k = 0; k < count; k++) {
            offsets[k] = (p->a_taps ? p->a_taps[tap] : 0) + step * p->a_step;
            weights[k] = p->b[done + k];
            if (++step == p->depth) step = 0, tap++;
        }
        for (sg_int row = first; row < end; row += height) {
            const sg_packed *rows[SG_MOST_TILE_ROWS];
            find_rows(rows, p, row, height);
            real sums[SG_MOST_TILE_ROWS] = {0};
            for (sg_int k = 0; k < count; k++)
                UNROLLED for (int i = 0; i < height; i++) sums[i] += rows[i][offsets[k]] * weights[k];
            UNROLLED for (int i = 0; i < height; i++) {
                if (row + i >= p->rows) break;
                real *const c = row_of_c(p, row + i);
                *c = (p->accumulate || done ? *c : 0) + sums[i];
            }
        }
        done += count;
    } while (done < steps);
}
