/* convolution.h: the convolution and its data gradient, in any dimension. args: the packed weights, unless
 * `transforms_filters`; then with Winograd the weights as they are. load reads the image.
 *
 * The gradient of a strided convolution has one phase for each remainder of the stride, with only the taps that reach
 * it, so it multiplies no zeros. Narrow groups are `lanewise`: a vector spans groups instead of one group's outputs. */
#include "guard.h"

SG_LOCAL void direct_products(const sg_convolution *p, const real *image, const real *filters, real *results,
                              sg_int columns, prefetch_queue *prefetches) {
    const sg_int *phase = p->direct.phase_table;
    product m = product_of_rows(&p->direct.a_rows, &p->direct.c_rows);
    m.a = image, m.rows = p->rows;
    m.a_step = p->lanewise ? p->group_block : 1, m.depth = p->direct.depth, m.prefetches = prefetches;
    m.b_step = p->lanewise ? LANES : WHOLE_VECTORS(columns), m.b_across = p->filters.taps * p->filters.depth * LANES;
    for (sg_int i = 0; i < p->direct.phases; i++, phase += 3) {
        m.a_taps = p->direct.a_taps + phase[0], m.taps = phase[1];
        m.b = filters + phase[0] * p->direct.depth * m.b_step, m.c = results + phase[2];
        multiply_in_k_blocks(&m, columns, p->direct.most_depth, p->lanewise);
    }
}

#ifndef SG_PORTABLE
static void winograd_products(const sg_kernel *k, const sg_convolution *p, char *scratch, sg_int box,
                              sg_int group, sg_int column, sg_int columns, prefetch_queue *prefetches) {
    const sg_filter_layout *f = &p->filters;
    const sg_winograd_convolution *w = &p->winograd;
    const real *const packed = k->parts.entry.args[0];
    real *const in = (real *)(scratch + w->in_points_at);
    const real *const plane = (const real *)k->parts.entry.args[w->transforms_filters ? 0 : 1] + group * f->plane_stride;
    real *const out = (real *)(scratch + w->out_points_at), *const local = (real *)(scratch + w->filters_at);
    real *const local_gains = (real *)(scratch + w->gains_at);
    const sg_int block = group * blocks_in_plane(f) + column / p->column_block;
    const sg_int pitch = point_pitch_for(w->depth * p->column_block);
    product m = {.a_pitch = w->in_tiles.pitch, .c_pitch = w->out_tiles.pitch, .a_step = 1, .rows = p->rows, .taps = 1};
    m.prefetches = prefetches;
    const real *const gains = w->transforms_filters ? local_gains : packed + gains_start(f, block);
    const int is_first = column % p->part_columns == 0; /* The task's other blocks of columns use the same points. */
    const int measures_early = is_first && !w->transforms_filters;
    if (measures_early) transform_and_measure(k, p, scratch, gains);
    else if (is_first) transform_tiles(&k->parts.in_transform, &w->in_tiles, p->rows, (real *)scratch, in, p->in_channels, 0);
    for (sg_int first = 0; first < f->depth; first += w->depth, m.accumulate = 1) {
        m.depth = SG_MIN(w->depth, f->depth - first);
        const real *filters = local;
        if (w->transforms_filters) {
            transform_filters(k, f, plane, first, m.depth, column, columns, local, pitch, 0, local_gains);
            const int last = first + m.depth == f->depth;
            prefetch_filters(prefetches, f, plane, last ? 0 : first + m.depth, w->depth, column + last * columns, p->column_block);
        } else {
            filters = packed + block * f->points * pitch;
        }
        for (sg_int point = 0; point < f->points; point++)
            for (sg_int n = 0; n < columns; n += PANEL) {
                const sg_int width = SG_MIN(PANEL, columns - n);
                m.a = in + point * w->in_tiles.point_pitch + first, m.c = out + point * w->out_tiles.point_pitch + n;
                m.b = filters + point * pitch + n * m.depth, m.b_step = WHOLE_VECTORS(width);
                multiply(&m, width);
            }
    }
    transform_tiles(&k->parts.out_transform, &w->out_tiles, p->rows, (real *)(scratch + p->results_at), out, columns, 1);
    guard_box(p, scratch, box, plane, gains, column, columns, measures_early);
}
#endif

static void convolution_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_convolution *p = k->params;
    const sg_filter_layout *f = &p->filters;
    const sg_int part = task % p->column_parts, slot = task / p->column_parts / p->group_blocks;
    const sg_int group = task / p->column_parts % p->group_blocks * p->group_block;
    const sg_int groups = SG_MIN(p->group_block, p->groups - group), panel_depth = f->taps * f->depth;
    const sg_int end = SG_MIN(p->out_channels, (part + 1) * p->part_columns), plane_columns = WHOLE_VECTORS(f->columns);
    char *const scratch = k->scratch + thread * k->scratch_pitch;
    real *const image = (real *)scratch, *const results = (real *)(scratch + p->results_at);
    const real *const weights = k->parts.entry.args[0];
    void *const totals = k->workspace + slot * p->slot_bytes;
    prefetch_queue prefetches;
    if (USES_WINOGRAD(f->points)) UNLESS_PORTABLE(start_guard(p, scratch));

    for (sg_int box = p->boxes * slot / p->slots; box < p->boxes * (slot + 1) / p->slots; box++) {
        box_bounds bounds;
        locate_box(&p->output, box, &bounds);
        load_box(&k->parts.load, &p->input, box, image, group * p->in_channels, groups * p->in_channels, 1);
        clear_prefetches(&prefetches);
        if (box + 1 < p->boxes)
            prefetch_box(&prefetches, &k->parts.load, &p->input, box + 1, image, group * p->in_channels, groups * p->in_channels);
        if (p->lanewise) {
            prefetch_box(&prefetches, &k->parts.store, &p->output, box, results, group * p->out_channels, groups * p->out_channels);
            for (sg_int u = 0; u < p->out_channels; u++)
                for (sg_int g = 0; g < groups; g += LANEWISE_COLUMNS)
                    direct_products(p, image + g, weights + (u * plane_columns + group + g) * panel_depth,
                                    results + u * p->group_block + g, SG_MIN(LANEWISE_COLUMNS, groups - g), &prefetches);
            visit_box(&k->parts.store, &p->output, &bounds, results, group * p->out_channels, groups * p->out_channels, totals, 0, 0);
            continue;
        }
        for (sg_int column = part * p->part_columns; column < end; column += p->column_block) {
            const sg_int columns = SG_MIN(p->column_block, end - column);
            prefetch_box(&prefetches, &k->parts.store, &p->output, box, results, group * p->out_channels + column, columns);
            pace_prefetches(&prefetches, 0, p->rows * (f->points ? f->points : f->taps) * f->depth * columns / (SG_TILE_ROWS * PANEL));
            if (USES_WINOGRAD(f->points)) UNLESS_PORTABLE(winograd_products(k, p, scratch, box, group, column, columns, &prefetches));
            else
                for (sg_int n = 0; n < columns; n += PANEL)
                    direct_products(p, image, weights + (group * plane_columns + column + n) * panel_depth, results + n,
                                    SG_MIN(PANEL, columns - n), &prefetches);
            visit_box(&k->parts.store, &p->output, &bounds, results, group * p->out_channels + column, columns, totals, 0, 0);
        }
    }
}

SG_EXPORT void sg_run_convolution(const sg_kernel *k, const sg_runner *runner) {
    const sg_convolution *p = k->params;
    sg_run_with_totals(k, runner, convolution_task, p->slots * p->group_blocks * p->column_parts, p->slots);
}
