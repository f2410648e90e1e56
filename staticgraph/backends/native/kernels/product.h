/* product.h: what the microkernel is asked to do.
 *
 *     c[m][n] (+)= sum over t < taps and k < depth of  a[row(m) + a_taps[t] + k * a_step] * b[tap(t) + k * b_step + n]
 *
 * The tables let it read windows where they lie, so there is no im2col buffer. Rows of b and c are whole vectors;
 * what the lanes past the last column hold does not matter. The drivers own blocking, edges and threads. */
#include "prefetch.h"

typedef struct {
    const real *a, *b;
    real *c;
    const sg_int *a_rows, *c_rows; /* Null for evenly spaced rows. */
    const sg_int *a_taps, *b_taps; /* Null for one tap, and for taps that follow each other in b. */
    sg_int a_pitch, c_pitch, a_step, b_step;
    sg_int b_across; /* From one vector of b to the next, in a lanewise product. */
    sg_int rows, taps, depth;
    int accumulate;
    int in_tiles; /* In spite of a_rows, the rows within each SG_TILE_ROWS are evenly spaced. */
    prefetch_queue *prefetches;
} product;

/* Tuned for AMD's cores, GCC would load the vector again in each multiply-add, and the loads would set the pace. */
SG_INLINE vec loaded_once(const real *from) {
    vec value = *(const vec *)from;
#if (defined(__AVX512F__) || (defined(__FMA__) && SG_VECTOR_BYTES <= 32)) && !defined(__clang__) && !defined(SG_PORTABLE)
    __asm__("" : "+v"(value));
#endif
    return value;
}

/* Written out in the loops, these have GCC move the sums from register to register at each step. */
SG_INLINE vec add_product(vec sum, real x, vec column) { return sum + x * column; }
SG_INLINE vec add_lanes(vec sum, vec x, vec column) { return sum + x * column; }

SG_INLINE void finish_tile(vec sum[8][4], real *c, sg_int pitch, int accumulate, const int height, const int vectors) {
    if (accumulate)
        UNROLLED for (int i = 0; i < height; i++)
            UNROLLED for (int j = 0; j < vectors; j++) sum[i][j] += ((vec *)(c + i * pitch))[j];
    UNROLLED for (int i = 0; i < height; i++, c += pitch)
        UNROLLED for (int j = 0; j < vectors; j++) ((vec *)c)[j] = sum[i][j];
}
