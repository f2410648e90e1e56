/* product.h: what a microkernel is asked to do, and the parts that all microkernels share.
 *
 *     c[m][n] (+)= sum over t < taps and k < depth of  a[row(m) + a_taps[t] + k * a_step] * b[tap(t) + k * b_step + n]
 *
 * A step is one value of k, which is a pair for bfloat16 (narrow.h), and a word for integers (gemm_integer.h).
 * A tile is a few rows by a few vectors of c, which stay in registers for all steps. A panel
 * is the columns of the widest tile. The tables of rows and taps let a microkernel read windows where they lie, so there
 * is no im2col buffer. Rows of b and c are whole vectors; what the lanes past the last column hold does not matter.
 *
 * A tile loop computes some rows of c, tile by tile. There are five kinds, all with the signature `tile_loop`:
 *
 *     igemm      Any product. The last tile may be partly filled.
 *     gemm       Whole tiles of a plain matrix. Short sums would feel the cost of the tables and of the edge.
 *     packing    A gemm of a tiled a, which fills the tiled copy of another a on the way.
 *     lanewise   An igemm in which a is a vector too, so that each lane is a channel of its own.
 *     single     An igemm whose tile is one row.
 *
 * A microkernel's header defines an inline function for each kind that it has, with the tile's `height` and `vectors`
 * as two more arguments. From its row in microkernels.py, source.py prints one tile loop for each kind and tile, such as
 * gemm_f32_6x4. Each starts with that kind's check from this file. Blocking and threads are the drivers' job. */
#include "prefetch.h"

typedef SG_OPERAND gemm_operand; /* Of a. `real` is the type of the sums. */
#if SG_OPERAND_BYTES == 1
typedef sg_i8 gemm_weight; /* Of b. */
#else
typedef SG_OPERAND gemm_weight;
#endif

/* A copy as [tile][step][row] of an a whose rows are adjacent, so that a tile reads no lines that are mostly others'. */
typedef struct {
    gemm_operand *tiles;
    const gemm_operand *source;
    sg_int pitch; /* Between tiles. */
    sg_int rows, depth;
    sg_int whole; /* Tiles that pack_four_steps may take. */
} tiled_copy;

typedef struct {
    const gemm_operand *a;
    const gemm_weight *b;
    real *c;
    const sg_int *a_rows, *c_rows; /* Null for evenly spaced rows. */
    const sg_int *a_taps, *b_taps; /* Null for one tap, and for taps that follow each other in b. */
    sg_int a_pitch, c_pitch;       /* Between evenly spaced rows. */
    sg_int a_step, b_step;
    sg_int b_across; /* From one vector of b to the next, in a lanewise product. */
    sg_int rows, taps, depth;
    int accumulate;
    int in_tiles; /* In spite of a_rows, the rows within each SG_TILE_ROWS are evenly spaced. */
    int is_scaled;             /* Of integers: whether the words of each tap are followed by their scale, */
    sg_i32 zero;               /* the byte of a that stands for zero, */
    const sg_i32 *weight_sums; /* and a panel with the sums of b */
    sg_int summed_steps;       /* for each so many steps. */
    prefetch_queue *prefetches;
    const tiled_copy *copy; /* What a packing loop fills, */
    sg_int copy_step;       /* and the distance between the steps of its source. */
} product;

/* Computes the rows of c from `first` up to `end`. */
typedef void tile_loop(const product *p, sg_int first, sg_int end);

/* The tile loops for one width. Only the indirect ones have to exist. */
typedef struct {
    int height;
    tile_loop *indirect;
    tile_loop *indirect_edge; /* For tiles of SG_EDGE_ROWS. */
    tile_loop *direct;
    tile_loop *direct_shorter; /* For tiles with one row less. */
    tile_loop *packing;
    tile_loop *single;
} tile_loops;

SG_INLINE void check_igemm(const product *p, sg_int first, sg_int end, const int height) {
    SG_ASSERT(0 <= first && first <= end && end <= p->rows);
    SG_ASSERT(end == p->rows || (end - first) % height == 0);
    SG_ASSERT(p->taps == 1 || (p->taps >= 0 && p->a_taps));
    SG_ASSERT(p->depth > 0);
    SG_ASSERT(p->b_step != 0); /* The loops end on an address in b. */
    SG_ASSERT(p->prefetches);
}

SG_INLINE void check_single(const product *p, sg_int first, sg_int end, const int height) { check_igemm(p, first, end, height); }

SG_INLINE void check_lanewise(const product *p, sg_int first, sg_int end, const int height) {
    check_igemm(p, first, end, height);
    SG_ASSERT(p->b_across != 0);
}

SG_INLINE void check_gemm(const product *p, sg_int first, sg_int end, const int height) {
    check_igemm(p, first, end, height);
    SG_ASSERT((end - first) % height == 0);
    SG_ASSERT(!p->a_taps && !p->b_taps && !p->c_rows);
    SG_ASSERT(!p->a_rows || (p->in_tiles && height == SG_TILE_ROWS && first % height == 0));
}

SG_INLINE void check_packing(const product *p, sg_int first, sg_int end, const int height) {
    check_gemm(p, first, end, height);
    SG_ASSERT(p->a_rows && p->a_pitch == 1 && p->a_step == height);
    /* It packs four steps of one tile for every four steps that it multiplies. */
    SG_ASSERT((end - first) / height * (p->depth / 4) <= p->copy->whole * (p->copy->depth / 4));
}

typedef vec tile_sums[SG_MOST_TILE_ROWS][SG_PANEL_VECTORS];

SG_INLINE void clear_sums(tile_sums sums, const int height, const int vectors) {
    UNROLLED for (int i = 0; i < height; i++)
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (vec){0};
}

SG_INLINE const gemm_operand *row_of_a(const product *p, sg_int row) {
    return p->a + (p->a_rows ? p->a_rows[row] : row * p->a_pitch);
}

/* The rows of a for the tile at `first`. The product's last row is repeated to fill the tile. */
SG_INLINE void find_rows(const gemm_operand *rows[], const product *p, sg_int first, const int height) {
    const sg_int last = p->rows - 1;
    UNROLLED for (int i = 0; i < height; i++) rows[i] = row_of_a(p, SG_MIN(first + i, last));
}

/* Stores a whole tile, whose rows are `pitch` apart. Adding c last makes a long sum two levels deep, which keeps its
 * error low. */
SG_INLINE void store_tile(tile_sums sums, real *c, sg_int pitch, int accumulate, const int height, const int vectors) {
    if (accumulate)
        UNROLLED for (int i = 0; i < height; i++)
            UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += ((vec *)(c + i * pitch))[j];
    UNROLLED for (int i = 0; i < height; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) ((vec *)c)[j] = sums[i][j];
        c += pitch;
    }
}

/* The same for the tile at `first` of any product. It stores only the rows that exist. */
SG_INLINE void store_rows(tile_sums sums, const product *p, sg_int first, const int height, const int vectors) {
    real *const c = p->c; /* For all that the compiler knows, a store could change *p. */
    const sg_int *const c_rows = p->c_rows;
    const sg_int c_pitch = p->c_pitch;
    const sg_int last = p->rows - 1;
    const int accumulate = p->accumulate;
    UNROLLED for (int i = 0; i < height; i++) {
        if (first + i > last) break;
        vec *const out = (vec *)(c + (c_rows ? c_rows[first + i] : (first + i) * c_pitch));
        if (accumulate) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += out[j];
        UNROLLED for (int j = 0; j < vectors; j++) out[j] = sums[i][j];
    }
}

/* Copies four steps of a tile into a tiled copy, from `row` on. It reads up to eight rows of each step. */
SG_INLINE void pack_four_steps(gemm_operand *to, const gemm_operand *const from[4], sg_int row) {
#if SG_TILE_ROWS == 6 && SG_VECTOR_BYTES >= 32
    if (LANES >= 8 && sizeof(gemm_operand) == sizeof(real)) { /* Whole vectors, since a store across two lines is slow. */
        octet in[4];
        UNROLLED for (int j = 0; j < 4; j++) in[j] = *(const octet *)(from[j] + row);
        ((octet *)to)[0] = SHUFFLE(in[0], in[1], 0, 1, 2, 3, 4, 5, 8, 9);
        ((octet *)to)[1] = SHUFFLE(in[1], in[2], 2, 3, 4, 5, 8, 9, 10, 11);
        ((octet *)to)[2] = SHUFFLE(in[2], in[3], 4, 5, 8, 9, 10, 11, 12, 13);
        return;
    }
#endif
    UNROLLED for (int j = 0; j < 4; j++)
        sg_memcpy(to + j * SG_TILE_ROWS, from[j] + row, SG_TILE_ROWS * sizeof(gemm_operand));
}
