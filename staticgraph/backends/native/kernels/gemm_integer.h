/* gemm_integer.h: the microkernel for weights of one byte.
 *
 * A word of a holds SG_DEPTH_INTERLEAVE neighbours along the depth: four bytes for an instruction that multiplies those,
 * or else two numbers of 16 bits. b is [step][column][neighbour], and is widened as it is loaded. A product is never
 * divided into k blocks, so its sums are exact in 32 bits. They become floats in c: after the last tap, or after each
 * one if it has a scale.
 *
 * A byte cannot hold a difference from the zero point. So with bytes, each sum starts from minus the zero point times the
 * sum of its weights. Those are given for each run of `summed_steps`, and a table of b's taps counts such runs. */
#include "product.h"

#define BYTES_AHEAD 2048 /* A few rows go as fast as b comes from memory. */

typedef sg_i32 ints __attribute__((vector_size(SG_VECTOR_BYTES), aligned(1), may_alias));
SG_INLINE vec to_floats(ints x) { return __builtin_convertvector(x, vec); }

#if SG_DEPTH_INTERLEAVE == 4
SG_INLINE ints load_weights(const sg_i8 *from) { return *(const ints *)from; }

/* Arm multiplies signed bytes, and x86 unsigned ones of a by signed ones of b. */
SG_INLINE ints add_products(ints sum, ints a, ints b) {
#if defined(__aarch64__)
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#elif SG_VECTOR_BYTES == 64 && !defined(SG_INTEGER_MODEL)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif SG_VECTOR_BYTES == 32 && !defined(SG_INTEGER_MODEL)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else /* For the tests, as it is documented. */
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * ((ints)((words)b << (24 - shift)) >> 24);
#endif
    return sum;
}
#else
typedef sg_i8 half_of_bytes __attribute__((vector_size(SG_VECTOR_BYTES / 2), aligned(1), may_alias));
typedef short shorts __attribute__((vector_size(SG_VECTOR_BYTES)));

SG_INLINE ints load_weights(const sg_i8 *from) {
#if defined(__x86_64__) && SG_VECTOR_BYTES >= 32 && !defined(SG_INTEGER_MODEL) && !defined(SG_CHECKED)
    ints wide; /* GCC would widen each half apart. */
    __asm__("vpmovsxbw %1, %0" : "=v"(wide) : "m"(*(const half_of_bytes *)from));
    return wide;
#else
    return (ints)__builtin_convertvector(*(const half_of_bytes *)from, shorts);
#endif
}

SG_INLINE ints add_products(ints sum, ints a, ints b) {
#if defined(__x86_64__) && SG_VECTOR_BYTES >= 32 && !defined(SG_INTEGER_MODEL)
    ints products; /* In one statement, so that all products of a step share a register. */
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#elif defined(__x86_64__) && SG_VECTOR_BYTES == 16
    return sum + (ints)__builtin_ia32_pmaddwd128((shorts)a, (shorts)b);
#elif defined(__wasm__)
    return sum + (ints)__builtin_wasm_dot_s_i32x4_i16x8((shorts)a, (shorts)b);
#else
    return sum + (a >> 16) * (b >> 16) + ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16);
#endif
}
#endif

SG_INLINE ints repeated_word(const sg_packed *from) {
    sg_i32 word;
    sg_memcpy(&word, from, sizeof word);
    return (ints){0} + word;
}

/* For the taps from `tap` up to `end`, each of so many `runs`. */
SG_INLINE void find_starts(ints starts[], const product *p, sg_int tap, sg_int end, sg_int runs, const int vectors) {
    UNROLLED for (int j = 0; j < vectors; j++) starts[j] = (ints){0};
    if (SG_DEPTH_INTERLEAVE != 4) return;
    for (; tap < end; tap++)
        for (sg_int first = p->b_taps ? p->b_taps[tap] : tap * runs, run = first; run < first + runs; run++)
            UNROLLED for (int j = 0; j < vectors; j++) starts[j] += ((const ints *)(p->weight_sums + run * PANEL))[j];
    UNROLLED for (int j = 0; j < vectors; j++) starts[j] *= -p->zero;
}

/* It prefetches what lies `ahead` bytes after each step of b. */
SG_INLINE void integer_tile(const product *p, sg_int first, ints starts[], sg_int ahead, const int height, const int vectors) {
    const sg_int b_across = LANES * SG_DEPTH_INTERLEAVE, b_step = SG_PANEL_VECTORS * b_across;
    const sg_int taps = p->taps, tap_bytes = p->depth * b_step, *const a_taps = p->a_taps;
    const int is_scaled = p->is_scaled && taps;
    const sg_packed *rows[SG_MOST_TILE_ROWS];
    find_rows(rows, p, first, height);
    vec spare[SG_PANEL_VECTORS], *outs[SG_MOST_TILE_ROWS]; /* The rows that do not exist go to the spare one. */
    UNROLLED for (int i = 0; i < height; i++)
        outs[i] = first + i >= p->rows ? spare : (vec *)(p->c + (p->c_rows ? p->c_rows[first + i] : (first + i) * p->c_pitch));
    const sg_i8 *b = p->b;
    sg_int tap = 0;
    do { /* At least once: a sum of no taps still clears c. */
        if (is_scaled) find_starts(starts, p, tap, tap + 1, 1, vectors);
        ints sums[SG_MOST_TILE_ROWS][SG_PANEL_VECTORS];
        UNROLLED for (int i = 0; i < height; i++)
            UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = SG_DEPTH_INTERLEAVE == 4 ? starts[j] : (ints){0};
        const int adds = tap > 0;
        sg_int at = 0;
        for (const sg_int end = is_scaled ? tap + 1 : taps; tap < end; tap++) {
            at = a_taps ? a_taps[tap] : 0;
            if (p->b_taps) b = p->b + p->b_taps[tap] * p->summed_steps * b_step;
            const sg_i8 *const stop = b + tap_bytes;
            do {
                SG_OPAQUE(at); /* Keeps one index for all rows. */
                SG_PREFETCH(b + ahead);
                ints columns[SG_PANEL_VECTORS];
                UNROLLED for (int j = 0; j < vectors; j++) columns[j] = load_weights(b + j * b_across);
                UNROLLED for (int i = 0; i < height; i++)
                    UNROLLED for (int j = 0; j < vectors; j++)
                        sums[i][j] = add_products(sums[i][j], repeated_word(rows[i] + at), columns[j]);
                at++;
            } while ((b += b_step) != stop);
        }
        if (adds)
            UNROLLED for (int i = 0; i < height; i++)
                UNROLLED for (int j = 0; j < vectors; j++) outs[i][j] += to_floats(sums[i][j]) * rows[i][at];
        else
            UNROLLED for (int i = 0; i < height; i++) {
                const real scale = is_scaled ? rows[i][at] : 1;
                UNROLLED for (int j = 0; j < vectors; j++) outs[i][j] = to_floats(sums[i][j]) * scale;
            }
    } while (tap < taps);
}

/* The next panel follows this one in memory. Each tile fetches another line of its steps. */
SG_INLINE void integer_igemm(const product *p, sg_int first, sg_int end, const int height, const int vectors) {
    SG_ASSERT(!p->accumulate);
    const sg_int b_step = PANEL * SG_DEPTH_INTERLEAVE, steps = p->taps * p->depth;
    ints starts[SG_PANEL_VECTORS];
    find_starts(starts, p, 0, p->is_scaled ? 0 : p->taps, p->depth / p->summed_steps, vectors);
    for (; first < end; first += height) {
        const sg_int line = first / SG_TILE_ROWS * SG_LINE_BYTES % b_step;
        integer_tile(p, first, starts, p->rows <= SG_TILE_ROWS || p->b_taps ? BYTES_AHEAD : steps * b_step + line, height, vectors);
    }
}
