/* convolution.h: the convolution and its data gradient, in any dimension. args: the packed weights, unless
 * `transforms_filters`; then with Winograd the weights as they are. load reads the image.
 *
 * A task takes some boxes of one block of groups, and a part of their output channels, which are the columns of its
 * products. It loads a box, computes a block of columns into the scratch, and hands that to the epilogue. There are three
 * ways to compute it:
 *
 *     direct     Each position is a row, and a table of taps finds its window in the box. The gradient of a strided
 *                convolution has one phase for each remainder of the stride, with only the taps that reach it, so it
 *                multiplies no zeros.
 *     lanewise   The same for narrow groups, but a vector spans groups instead of one group's outputs.
 *     Winograd   Each tile of pixels is transformed into points, and is a row in one product for each point. The results
 *                are transformed back, and guard.h mends those that the transforms have spoilt.
 *
 * For a microkernel of bfloat16, a direct convolution pairs neighbouring channels, and an odd one with zero. Its tables
 * then count pairs. For one of integers they count words, each run of channels with a scale is a tap, and panels are always
 * whole. The next arguments are then the least value of the input, and for words of bytes the sums of the weights of each
 * tap. A matmul of integers is a convolution with one tap. */
#include "borders.h"
#include "guard.h"
#include "quantize.h"

/* Up to the last position whose result lies in the tensor. */
SG_INLINE sg_int rows_in_use(const sg_convolution *p, const box_bounds *bounds) {
    if (p->direct.phases != 1) return p->rows;
    sg_int last = 0;
    for (sg_int axis = 0; axis < p->output.axes; axis++) last = last * p->output.extent[axis] + bounds->high[axis] - 1;
    return last + 1;
}

/* One panel, for all phases. */
SG_LOCAL void direct_products(const sg_kernel *k, const real *image, sg_int filters_at, real *results, sg_int rows,
                              sg_int columns, sg_i32 zero, prefetch_queue *prefetches, const sorted_rows *sorted) {
    enum { FIRST_TAP, TAPS, RESULTS_OFFSET, PHASE_WORDS };
    const sg_convolution *const p = k->params;
    const sg_direct_convolution *const d = &p->direct;
    product m = product_of_rows(&d->a_rows, &d->c_rows);
    m.a = image;
    m.rows = rows;
    m.depth = d->depth;
    m.a_step = p->lanewise ? p->group_block : 1;
    m.b_step = p->lanewise ? LANES : SG_OPERAND_BYTES == 1 ? PANEL * SG_DEPTH_INTERLEAVE : WHOLE_VECTORS(columns);
    m.zero = zero;
    m.summed_steps = WORDS_OF(p->quantizing.run ? p->quantizing.run : p->filters.depth);
    m.is_scaled = p->quantizing.run > 0;
    m.b_across = p->filters.taps * p->filters.depth * LANES;
    m.prefetches = prefetches;
    for (sg_int i = 0; i < d->phases; i++) {
        const sg_int *const phase = d->phase_table + i * PHASE_WORDS;
        m.a_taps = d->a_taps + phase[FIRST_TAP];
        m.taps = phase[TAPS];
        const sg_int b_at = filters_at + phase[FIRST_TAP] * d->depth * m.b_step;
        m.b = (const gemm_weight *)k->parts.entry.args[0] + b_at;
        if (SG_DEPTH_INTERLEAVE == 4) m.weight_sums = (const sg_i32 *)k->parts.entry.args[2] + b_at / (4 * m.summed_steps);
        m.c = results + phase[RESULTS_OFFSET];
        if (HAS_BORDERS && sorted) multiply_sorted(&m, d, sorted, columns);
        else multiply_in_k_blocks(&m, columns, d->most_depth, p->lanewise);
    }
}

#if !defined(SG_PORTABLE) && SG_OPERAND_BYTES == 4
static void winograd_products(const sg_kernel *k, const sg_convolution *p, char *scratch, sg_int box, sg_int group,
                              sg_int column, sg_int columns, prefetch_queue *prefetches) {
    const sg_filter_layout *f = &p->filters;
    const sg_winograd_convolution *w = p->winograd;
    const real *const packed = k->parts.entry.args[0];
    const real *const weights = (const real *)k->parts.entry.args[w->transforms_filters ? 0 : 1] + group * f->plane_stride;
    real *const in_points = (real *)(scratch + w->in_points_at);
    real *const out_points = (real *)(scratch + w->out_points_at);
    real *const own_filters = (real *)(scratch + w->filters_at);
    real *const own_gains = (real *)(scratch + w->gains_at);
    const sg_int block = group * blocks_in_plane(f) + column / p->column_block;
    const sg_int point_pitch = point_pitch_for(w->depth * p->column_block);
    const real *const filters = w->transforms_filters ? own_filters : packed + block * f->points * point_pitch;
    const real *const gains = w->transforms_filters ? own_gains : packed + gains_start(f, block);

    const int is_first = column % p->part_columns == 0; /* The task's other blocks of columns use the same points. */
    const int measures_early = is_first && !w->transforms_filters;
    if (measures_early) transform_and_measure(k, p, scratch, gains);
    else if (is_first)
        transform_tiles(&k->parts.in_transform, &w->in_tiles, p->rows, (real *)scratch, in_points, p->in_channels, 0);

    product m = {.a_pitch = w->in_tiles.pitch, .c_pitch = w->out_tiles.pitch, .a_step = 1, .rows = p->rows, .taps = 1,
                 .prefetches = prefetches};
    for (sg_int first = 0; first < f->depth; first += w->depth) {
        m.depth = SG_MIN(w->depth, f->depth - first);
        m.accumulate = first > 0;
        if (w->transforms_filters) {
            transform_filters(k, f, weights, first, m.depth, column, columns, own_filters, point_pitch, 0, own_gains);
            const int is_last = first + m.depth == f->depth;
            const sg_int next_first = is_last ? 0 : first + m.depth;
            const sg_int next_column = is_last ? column + columns : column;
            prefetch_filters(prefetches, f, weights, next_first, w->depth, next_column, p->column_block);
        }
        for (sg_int point = 0; point < f->points; point++)
            for (sg_int n = 0; n < columns; n += PANEL) {
                const sg_int width = SG_MIN(PANEL, columns - n);
                m.a = in_points + point * w->in_tiles.point_pitch + first;
                m.b = filters + point * point_pitch + n * m.depth;
                m.b_step = WHOLE_VECTORS(width);
                m.c = out_points + point * w->out_tiles.point_pitch + n;
                multiply(&m, width);
            }
    }

    real *const results = (real *)(scratch + p->results_at);
    transform_tiles(&k->parts.out_transform, &w->out_tiles, p->rows, results, out_points, columns, 1);
    guard_box(p, scratch, box, weights, gains, column, columns, measures_early);
}
#endif

static void convolution_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_convolution *p = k->params;
    const sg_filter_layout *f = &p->filters;
    const sg_int part = task % p->column_parts;
    const sg_int group = task / p->column_parts % p->group_blocks * p->group_block;
    const sg_int slot = task / p->column_parts / p->group_blocks;
    const sg_int groups = SG_MIN(p->group_block, p->groups - group);
    const sg_int in_column = group * p->in_channels, in_columns = groups * p->in_channels;
    const sg_int out_column = group * p->out_channels;
    const sg_int part_end = SG_MIN(p->out_channels, (part + 1) * p->part_columns);
    const sg_int panel_depth = f->taps * (SG_OPERAND_BYTES == 2 ? WORDS_OF(f->depth) : f->depth);
    const sg_int plane_columns = WHOLE_VECTORS(f->columns);
#if SG_OPERAND_BYTES == 1
    const real least = *(const real *)k->parts.entry.args[1];
    const sg_i32 zero = zero_part(least);
#else
    const sg_i32 zero = 0;
#endif
    char *const scratch = k->scratch + thread * k->scratch_pitch;
    real *const image = (real *)scratch;
    real *const results = (real *)(scratch + p->results_at);
    void *const totals = k->workspace + slot * p->slot_bytes;
    prefetch_queue prefetches;
    if (USES_WINOGRAD(f->points)) IF_WINOGRAD(start_guard(p, scratch));

    for (sg_int box = p->boxes * slot / p->slots; box < p->boxes * (slot + 1) / p->slots; box++) {
        box_bounds bounds;
        locate_box(&p->output, box, &bounds);
        const sg_int rows = rows_in_use(p, &bounds);
#if SG_OPERAND_BYTES == 1
        load_quantized(&k->parts.load, p, box, scratch, in_column, in_columns, least);
#else
        load_box(&k->parts.load, &p->input, box, image, in_column, in_columns, 1);
#endif
#if SG_OPERAND_BYTES == 2
        for (sg_int at = in_columns; in_columns % 2 && at < box_elements(&p->input); at += p->input.pitch) image[at] = 0;
        pair_along(image, image, box_elements(&p->input));
#endif
        clear_prefetches(&prefetches);
        if (box + 1 < p->boxes) prefetch_box(&prefetches, &k->parts.load, &p->input, box + 1, image, in_column, in_columns);
        if (p->lanewise) {
            const sg_int out_columns = groups * p->out_channels;
            prefetch_box(&prefetches, &k->parts.store, &p->output, box, results, out_column, out_columns);
            for (sg_int output = 0; output < p->out_channels; output++)
                for (sg_int g = 0; g < groups; g += LANEWISE_COLUMNS) {
                    const sg_int filters_at = (output * plane_columns + group + g) * panel_depth;
                    const sg_int width = SG_MIN(LANEWISE_COLUMNS, groups - g);
                    direct_products(k, image + g, filters_at, results + output * p->group_block + g, rows, width, zero, &prefetches, 0);
                }
            store_box(&k->parts.store, &p->output, &bounds, results, out_column, out_columns, totals);
            continue;
        }
        sorted_rows order;
        const sorted_rows *const sorted = HAS_BORDERS && p->direct.borders && sort_rows(&order, p, box, rows, scratch) ? &order : 0;
        for (sg_int column = part * p->part_columns; column < part_end; column += p->column_block) {
            const sg_int columns = SG_MIN(p->column_block, part_end - column);
            const sg_int products = p->rows * (f->points ? f->points : f->taps) * WORDS_OF(f->depth) * columns;
            prefetch_box(&prefetches, &k->parts.store, &p->output, box, results, out_column + column, columns);
            pace_prefetches(&prefetches, 0, products / (SG_TILE_ROWS * PANEL));
            if (USES_WINOGRAD(f->points)) {
                IF_WINOGRAD(winograd_products(k, p, scratch, box, group, column, columns, &prefetches));
            } else {
                for (sg_int n = 0; n < columns; n += PANEL) {
                    const sg_int filters_at = (group * plane_columns + column + n) * panel_depth;
                    direct_products(k, image, filters_at, results + n, rows, SG_MIN(PANEL, columns - n), zero, &prefetches, sorted);
                }
            }
            store_box(&k->parts.store, &p->output, &bounds, results, out_column + column, columns, totals);
        }
    }
}

SG_EXPORT void sg_run_convolution(const sg_kernel *k, const sg_runner *runner) {
    const sg_convolution *p = k->params;
    sg_run_with_totals(k, runner, convolution_task, p->slots * p->group_blocks * p->column_parts, p->slots);
}
