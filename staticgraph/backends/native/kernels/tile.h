/* tile.h: the register-tile microkernel, behind matmul, every convolution pass and Winograd's products. */
#include "pairs.h"

SG_INLINE void add_products(vec sum[8][4], const real *const a[8], sg_int *index, const real *b, sg_int across, const int height,
                            const int vectors, const int lanewise) {
    SG_OPAQUE(*index); /* Keeps one index for all rows, where GCC would work out each address. */
    const sg_int at = *index;
    vec column[4];
    UNROLLED for (int j = 0; j < vectors; j++) column[j] = loaded_once(b + j * across);
    UNROLLED for (int i = 0; i < height; i++)
        UNROLLED for (int j = 0; j < vectors; j++)
            if (lanewise) sum[i][j] = add_lanes(sum[i][j], ((const vec *)(a[i] + at))[j], column[j]);
            else sum[i][j] = add_product(sum[i][j], a[i][at], column[j]);
}

/* Rows from `first` on, of which `height` at most; the last is repeated to fill the tile. With `lanewise`, a is a
 * vector too, and each lane is a channel of its own. */
SG_INLINE void register_tile(const product *p, sg_int first, const int height, const int vectors, const int lanewise) {
    const int may_prefetch = SG_PREFETCHES && height > 4;
    prefetch_plan soon = {0};
    if (may_prefetch && p->prefetches->size) soon = plan_prefetches(p->prefetches, p->taps * p->depth, p->taps * p->depth, 1);
    vec sum[8][4];
    const real *a[8];
    const sg_int last = p->rows - 1, a_step = p->a_step, b_step = p->b_step, depth = p->depth;
    const sg_int across = lanewise ? p->b_across : LANES;
    UNROLLED for (int i = 0; i < height; i++) {
        const sg_int row = SG_MIN(first + i, last);
        a[i] = p->a + (p->a_rows ? p->a_rows[row] : row * p->a_pitch);
        UNROLLED for (int j = 0; j < vectors; j++) sum[i][j] = (vec){0};
    }
    const real *b = p->b;
    for (sg_int t = 0, left = soon.length; t < p->taps; t++) {
        sg_int at = p->a_taps ? p->a_taps[t] : 0;
        if (p->b_taps) b = p->b + p->b_taps[t];
        const real *const end = b + depth * b_step;
        for (sg_int rest = depth; may_prefetch && soon.runs && rest;) {
            const sg_int steps = SG_MIN(rest, left);
            for (const real *const stop = b + steps * b_step; b != stop; at += a_step, b += b_step, soon.at += soon.step) {
                SG_PREFETCH((const void *)soon.at);
                add_products(sum, a, &at, b, across, height, vectors, lanewise);
            }
            rest -= steps;
            if (!(left -= steps)) left = soon.length, soon.at += soon.jump, soon.runs--;
        }
        for (; b != end; at += a_step, b += b_step) add_products(sum, a, &at, b, across, height, vectors, lanewise);
    }
    real *const c = p->c;
    const sg_int *const c_rows = p->c_rows, c_pitch = p->c_pitch;
    const int accumulate = p->accumulate;
    /* Adding c last makes a long sum two levels deep, which keeps its error low. */
    UNROLLED for (int i = 0; i < height; i++) {
        if (first + i > last) break;
        vec *const out = (vec *)(c + (c_rows ? c_rows[first + i] : (first + i) * c_pitch));
        if (accumulate) UNROLLED for (int j = 0; j < vectors; j++) sum[i][j] += out[j];
        UNROLLED for (int j = 0; j < vectors; j++) out[j] = sum[i][j];
    }
}

/* Three evenly spaced rows share a pointer, which x86 can address them from. So nothing has to leave its register. */
SG_INLINE void add_plain_products(vec sum[8][4], const real *a[3], sg_int pitch, sg_int step, const real *b, const int height,
                                  const int vectors) {
    vec column[4];
    UNROLLED for (int j = 0; j < vectors; j++) column[j] = loaded_once(b + j * LANES);
    UNROLLED for (int i = 0; i < height; i++) {
        if (i % 3 == 0) SG_OPAQUE(a[i / 3]);
        const real x = *(const real *)((const char *)a[i / 3] + i % 3 * pitch);
        UNROLLED for (int j = 0; j < vectors; j++) sum[i][j] = add_product(sum[i][j], x, column[j]);
    }
    UNROLLED for (int i = 0; i < height; i += 3) a[i / 3] += step;
}

/* One to four steps. As a loop within a loop, GCC would unroll the wrong one. */
SG_INLINE void add_plain_steps(vec sum[8][4], const real *a[3], sg_int pitch, sg_int a_step, const real **b, sg_int b_step,
                               const int count, const int height, const int vectors) {
#define STEP(i) if (i < count) add_plain_products(sum, a, pitch, a_step, *b, height, vectors), *b += b_step;
    STEP(0) STEP(1) STEP(2) STEP(3)
#undef STEP
}

/* Whole tiles of a plain matrix. Short sums would feel the cost of the tables and of the edge. */
SG_INLINE void plain_tiles(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    /* With few registers a step is short, and the counting and prefetching of a turn are better shared by several. */
    const int turn = SG_PREFETCHES && SG_PANEL_VECTORS == 2 && vectors == 2 ? 3 : 1;
    const sg_int pitch = p->a_pitch * (sg_int)sizeof(real), a_step = p->a_step, b_step = p->b_step;
    const sg_int tail = SG_PREFETCHES && p->depth >= 48 ? 2 * height : 0; /* Steps during which c is fetched. */
    const sg_int turns = (p->depth - tail) / turn;
    for (; first < end; first += height) {
        prefetch_plan soon = {0};
        if (SG_PREFETCHES && p->prefetches->size && turns) soon = plan_prefetches(p->prefetches, p->depth - tail, turns, turn);
        vec sum[8][4];
        const real *a[3], *b = p->b;
        UNROLLED for (int i = 0; i < height; i += 3) a[i / 3] = p->a + (p->a_rows ? p->a_rows[first + i] : (first + i) * p->a_pitch);
        UNROLLED for (int i = 0; i < height; i++) UNROLLED for (int j = 0; j < vectors; j++) sum[i][j] = (vec){0};
#define STEPS(count) add_plain_steps(sum, a, pitch, a_step, &b, b_step, count, height, vectors)
        for (; soon.runs; soon.runs--, soon.at += soon.jump)
            for (const real *const stop = b + soon.length * turn * b_step; b != stop; soon.at += soon.step) {
                SG_PREFETCH((const void *)soon.at);
                STEPS(turn);
            }
        for (const real *const stop = p->b + turns * turn * b_step; b != stop;) STEPS(turn);
        for (const real *const stop = p->b + (p->depth - tail) * b_step; turn > 1 && b != stop;) STEPS(1);
        const sg_int c_pitch = p->c_pitch;
        real *const c = p->c + first * c_pitch;
        for (const real *row = c, *const stop = c + tail / 2 * c_pitch; row != stop; row += c_pitch) {
            prefetch_for_write(row, vectors * LANES);
            STEPS(2);
        }
#undef STEPS
        finish_tile(sum, c, c_pitch, p->accumulate, height, vectors);
    }
}

/* Full tiles, and for a plain matrix as many with one row less as make the rows come out even. Otherwise tiles of four
 * end it: two of those beat a full one and a nearly empty one. Each kind is a function of its own, since together they
 * leave GCC short of registers. */
#define TILES(name, height, vectors, lanewise)                                                                         \
    SG_LOCAL void name(plain)(const product *p, sg_int end) { plain_tiles(p, 0, end, height, vectors); }               \
    SG_LOCAL void name(lower)(const product *p, sg_int first) { plain_tiles(p, first, p->rows, height - 1, vectors); } \
    SG_LOCAL void name(full)(const product *p, sg_int first, sg_int end) {                                             \
        for (; first < end; first += height) register_tile(p, first, height, vectors, lanewise);                       \
    }                                                                                                                  \
    SG_LOCAL void name(short)(const product *p, sg_int first) {                                                        \
        for (; first < p->rows; first += 4) register_tile(p, first, 4, vectors, lanewise);                             \
    }                                                                                                                  \
    SG_INLINE void name(all)(const product *p) {                                                                       \
        const sg_int rest = (sg_u32)p->rows % height, whole = p->rows - rest, lower = (height - rest) * (height - 1);  \
        const int is_widest = height == SG_TILE_ROWS, has_tables = lanewise || p->c_rows || p->a_taps;                 \
        if (SG_PREFETCHES && is_widest && !has_tables && !p->a_rows && rest && lower <= p->rows) {                     \
            name(plain)(p, p->rows - lower), name(lower)(p, p->rows - lower);                                          \
            return;                                                                                                    \
        }                                                                                                              \
        const sg_int end = rest > 4 ? p->rows : rest && whole && rest + height <= 8 ? whole - height : whole;          \
        const sg_int done = has_tables || (p->a_rows && !(p->in_tiles && is_widest)) ? 0 : SG_MIN(whole, end);         \
        if (done && !(vectors == 1 && multiply_pairs(p, done))) name(plain)(p, done);                                  \
        if (done < end) name(full)(p, done, end);                                                                      \
        if (end < p->rows) name(short)(p, end);                                                                        \
    }
#define JOINED(a, b, c) a##_##b##_##c
#define NAMED(a, b, c) JOINED(a, b, c)
#define ACROSS(kind) NAMED(kind, across, real)
#define WIDE(kind) NAMED(kind, wide, real)
#define ONE(kind) NAMED(kind, one, real)
#define TWO(kind) NAMED(kind, two, real)
#define THREE(kind) NAMED(kind, three, real)
#define FOUR(kind) NAMED(kind, four, real)

#define LANEWISE_COLUMNS (LANES > 1 ? 2 * LANES : 1) /* The most of one product. */

TILES(ACROSS, 8, 1, 1)
TILES(WIDE, SG_TILE_ROWS, 2, 1)
TILES(ONE, 8, 1, 0)
#if SG_PANEL_VECTORS == 2
TILES(TWO, SG_TILE_ROWS, 2, 0)
#else
TILES(TWO, 8, 2, 0)
TILES(THREE, 8, 3, 0)
TILES(FOUR, SG_TILE_ROWS, 4, 0)
#endif

SG_INLINE product between(const sg_rows *a, const sg_rows *c) {
    return (product){.a_rows = a->table, .a_pitch = a->pitch, .c_rows = c->table, .c_pitch = c->pitch};
}

/* One panel of at most PANEL columns. */
SG_INLINE void multiply(const product *p, sg_int columns) {
    if (columns <= LANES) ONE(all)(p);
#if SG_PANEL_VECTORS == 2
    else TWO(all)(p);
#else
    else if (columns <= 2 * LANES) TWO(all)(p);
    else if (columns <= 3 * LANES) THREE(all)(p);
    else FOUR(all)(p);
#endif
}

/* The same in pieces of at most `most` steps, so that each piece of b serves all rows from the nearest cache. */
SG_INLINE void multiply_in_k_blocks(const product *whole, sg_int columns, sg_int most, const int lanewise) {
    product p = *whole;
    const sg_int taps = SG_MAX(1, most / whole->depth), pieces = (whole->depth + most - 1) / most;
    const sg_int depth = (whole->depth + pieces - 1) / pieces;
    sg_int t = 0;
    do { /* At least once: a sum of no taps still clears c. */
        for (sg_int k = 0; k < whole->depth; k += depth, p.accumulate = 1) {
            p.taps = SG_MIN(taps, whole->taps - t), p.depth = SG_MIN(depth, whole->depth - k);
            p.a = whole->a + k * p.a_step, p.a_taps = whole->a_taps + t;
            p.b = whole->b + (k + (whole->b_taps ? 0 : t * whole->depth)) * p.b_step;
            if (whole->b_taps) p.b_taps = whole->b_taps + t;
            if (p.taps == 1) { /* It needs no table. */
                p.a += p.a_taps[0], p.a_taps = 0;
                if (whole->b_taps) p.b += p.b_taps[0], p.b_taps = 0;
            }
            if (lanewise && LANEWISE_COLUMNS > LANES && columns > LANES) WIDE(all)(&p);
            else if (lanewise) ACROSS(all)(&p);
            else multiply(&p, columns);
        }
    } while ((t += taps) < whole->taps);
}

/* An a whose rows are adjacent becomes [tile][step][row], so that a tile reads no lines that are mostly others'. */
typedef struct {
    real *tiles;
    const real *source;
    sg_int pitch, rows, depth;
    sg_int whole; /* Tiles that pack_four_steps may take. */
} tiled_copy;

/* Four steps of a tile, from `row` on. Reads up to eight rows of each. */
SG_INLINE void pack_four_steps(real *to, const real *const from[4], sg_int row) {
#if SG_TILE_ROWS == 6 && SG_VECTOR_BYTES >= 32 && !defined(SG_PORTABLE)
    if (LANES >= 8) { /* Whole vectors, since a store across two lines is slow. */
        octet in[4];
        UNROLLED for (int j = 0; j < 4; j++) in[j] = *(const octet *)(from[j] + row);
        ((octet *)to)[0] = SHUFFLE(in[0], in[1], 0, 1, 2, 3, 4, 5, 8, 9);
        ((octet *)to)[1] = SHUFFLE(in[1], in[2], 2, 3, 4, 5, 8, 9, 10, 11);
        ((octet *)to)[2] = SHUFFLE(in[2], in[3], 4, 5, 8, 9, 10, 11, 12, 13);
        return;
    }
#endif
    UNROLLED for (int j = 0; j < 4; j++) sg_memcpy(to + j * SG_TILE_ROWS, from[j] + row, SG_TILE_ROWS * sizeof(real));
}

/* A full panel's product with a tiled a. The multiply-adds leave the stores idle, so it fills another copy on the way,
 * whose source has steps that are `step` apart. Returns how many of those it finished. */
SG_LOCAL sg_int multiply_while_packing(const product *p, const tiled_copy *copy, sg_int step) {
    enum { HEIGHT = SG_TILE_ROWS, VECTORS = SG_PANEL_VECTORS };
    const sg_int tiles = copy->whole, pitch = copy->pitch, b_step = p->b_step, fours = p->depth / 4;
    const sg_int cuts = tiles * (copy->depth / 4);
    const real *from = copy->source;
    real *to = copy->tiles;
    sg_int first = 0, left = tiles, done = 0;
    for (; first + HEIGHT <= p->rows && done + fours <= cuts; first += HEIGHT, done += fours) {
        vec sum[8][4];
        const real *a[3], *b = p->b;
        UNROLLED for (int i = 0; i < HEIGHT; i += 3) a[i / 3] = p->a + p->a_rows[first] + i;
        UNROLLED for (int i = 0; i < HEIGHT; i++) UNROLLED for (int j = 0; j < VECTORS; j++) sum[i][j] = (vec){0};
        for (const real *const stop = b + 4 * fours * b_step; b != stop; to += pitch, from += HEIGHT) {
            if (!left--) left = tiles - 1, to += 4 * HEIGHT - tiles * pitch, from += 4 * step - tiles * HEIGHT;
            prefetch_for_write(to + 8 * HEIGHT, 4 * HEIGHT);
            pack_four_steps(to, (const real *const[]){from, from + step, from + 2 * step, from + 3 * step}, 0);
            add_plain_steps(sum, a, sizeof(real), HEIGHT, &b, b_step, 4, HEIGHT, VECTORS);
        }
        for (const real *const stop = p->b + p->depth * b_step; b != stop; b += b_step)
            add_plain_products(sum, a, sizeof(real), HEIGHT, b, HEIGHT, VECTORS);
        finish_tile(sum, p->c + first * p->c_pitch, p->c_pitch, p->accumulate, HEIGHT, VECTORS);
    }
    product rest = *p;
    rest.a_rows += first, rest.c += first * p->c_pitch, rest.rows -= first;
    if (rest.rows) multiply(&rest, PANEL);
    return done ? done / tiles * 4 : 0;
}
