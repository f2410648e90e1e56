/* quantize.h: fills a box with the words that gemm_integer.h multiplies.
 *
 * An input of bytes is loaded straight into the words, and then shifted to the zero point that the microkernel wants.
 * One of floats is loaded a few pixels at a time. Each run of their channels is scaled to fill a byte, and followed by its
 * scale. */
#include "box.h"

#if SG_OPERAND_BYTES == 1
#if SG_DEPTH_INTERLEAVE == 4
typedef sg_u8 word_part;
#else
typedef sg_u16 word_part;
#endif

typedef struct {
    sg_part part; /* What visit_box runs. */
    const sg_part *load;
    const sg_quantizing *how;
    real *staged;
    sg_u32 zero, shift;
} quantizer;

/* `least` is the least byte, less the zero point. Wider parts are signed, and need no zero point. */
SG_INLINE sg_i32 zero_part(real least) {
#if defined(__aarch64__)
    least += 128;
#endif
    return SG_DEPTH_INTERLEAVE == 4 ? (sg_i32)-least : 0;
}

SG_INLINE void round_run(void *to, const real *from, sg_int count, real factor, sg_u32 zero) {
    SG_VECTORIZE
    for (sg_int i = 0; i < count; i++) {
        const word_part part = (word_part)(sg_bits(from[i] * factor + SG_ROUNDER) - sg_bits(SG_ROUNDER) + zero);
        sg_memcpy((char *)to + i * sizeof part, &part, sizeof part);
    }
}

/* A NaN if any is not finite. */
SG_INLINE real largest_magnitude(const real *from, sg_int count) {
    sg_i32 most = (sg_i32)sg_bits(1e-30f);
    for (sg_int i = 0; i < count; i++) most = SG_MAX(most, (sg_i32)(sg_bits(from[i]) & 0x7FFFFFFF));
    return most < 0x7F800000 ? sg_float(most) : SG_NAN;
}

/* All magnitudes come first, so that no rounding waits for one. */
SG_INLINE void quantize_runs(sg_packed *to, sg_int pitch, const real *from, sg_int rows, sg_int channels, sg_int run, sg_u32 zero) {
    const sg_int words = run / SG_DEPTH_INTERLEAVE;
    UNROLLED for (int rounds = 0; rounds < 2; rounds++)
        for (sg_int r = 0; r < rows; r++)
            for (sg_int first = 0, at = r * pitch; first < channels; first += run, at += words + 1) {
                const real *const values = from + r * channels + first;
                const sg_int count = SG_MIN(run, channels - first);
                if (rounds) round_run(to + at, values, count, 127 / to[at + words], zero);
                to[at + words] = rounds ? to[at + words] * (1.0f / 127) : largest_magnitude(values, count);
            }
}

static void quantize_block(const sg_part *part, const sg_block *block) {
    const quantizer *const q = (const quantizer *)part;
    const sg_int channels = block->columns, run = q->how->run, most_rows = q->how->staged_pixels;
    sg_block some = *block;
    some.tile = q->staged;
    some.pitch = channels;
    some.lines = 1;
    for (sg_int line = 0; line < block->lines; line++)
        for (sg_int done = 0; done < block->rows; done += most_rows) {
            some.row = block->row + line * block->line_step + done * block->row_step;
            some.rows = SG_MIN(most_rows, block->rows - done);
            sg_run_block(q->load, &some);
            sg_packed *const to = (sg_packed *)block->tile + line * block->line_pitch + done * block->pitch;
            quantize_runs(to, block->pitch, q->staged, some.rows, channels, run, q->zero);
        }
}

static void copy_block(const sg_part *part, const sg_block *block) {
    const quantizer *const q = (const quantizer *)part;
    const word_part shift = (word_part)q->shift;
    sg_block parts = *block;
    parts.pitch *= SG_DEPTH_INTERLEAVE;
    parts.line_pitch *= SG_DEPTH_INTERLEAVE;
    sg_run_block(q->load, &parts);
    const sg_int count = parts.rows * parts.pitch;
    for (sg_int line = 0; shift && line < parts.lines; line++) {
        word_part *const start = (word_part *)parts.tile + line * parts.line_pitch;
        SG_VECTORIZE
        for (sg_int i = 0; i < count; i++) start[i] += shift;
    }
}

/* The padding gets the zero point. As a scale, its bytes are some finite number. Lanewise products take floats. */
SG_LOCAL void load_quantized(const sg_part *load, const sg_convolution *p, sg_int box, char *scratch, sg_int column,
                             sg_int columns, real least) {
    const sg_quantizing *const how = &p->quantizing;
    const sg_u32 zero = zero_part(least), shift = zero - (how->least_byte - (sg_i32)least);
    sg_block_function *const fill = how->run ? quantize_block : copy_block;
    const quantizer q = {{.function = (void (*)(void))fill}, load, how, (real *)(scratch + how->staged_at), zero, shift};
    box_bounds bounds;
    locate_box(&p->input, box, &bounds);
    int is_inside = 1;
    for (sg_int axis = 0; axis < p->input.axes; axis++) is_inside &= !bounds.low[axis] && bounds.high[axis] == p->input.extent[axis];
    if (!is_inside) sg_memset(scratch, (int)zero, box_elements(&p->input) * sizeof(sg_packed));
    visit_box(p->lanewise ? load : &q.part, &p->input, &bounds, (real *)scratch, column, columns, 0, 0, 0);
}
#endif
