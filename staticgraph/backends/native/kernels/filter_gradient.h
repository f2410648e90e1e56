/* filter_gradient.h: the gradient of a convolution's weights. load reads the image, and second_load the gradient of
 * the result.
 *
 * An item is a block of the weights. Its task loads one box of each operand after another, and adds their product to the
 * item's sums: a row is a tap of an input channel, and the depth runs over the positions of the box. With Winograd the
 * rows are channels, the depth runs over tiles, and there is one product for each point. One last transform then turns
 * the points into taps. Where there are too few items for the threads, each is also split over the boxes, and the
 * partial sums are added in a fixed order.
 *
 * Sums lie as [plane][input channel][tap][column]. A column is an output channel. With lanewise groups it is a group,
 * and the plane is the output within it.
 *
 * For a microkernel of bfloat16, each image of a box is paired with the next one, or with zeros. */
#include "box.h"
#include "gather.h"
#include "tile.h"

typedef struct {
    sg_int group, groups;
    sg_int in_first, in_count; /* Channels within a group, like the next. */
    sg_int out_first, out_count;
    sg_int columns, planes; /* Of its sums. */
} gradient_item;

SG_INLINE gradient_item locate_item(const sg_gradient *p, sg_int item) {
    gradient_item it;
    it.in_first = item % p->in_blocks * p->in_block;
    it.out_first = item / p->in_blocks % p->out_blocks * p->out_block;
    it.group = item / p->in_blocks / p->out_blocks * p->group_block;
    it.groups = SG_MIN(p->group_block, p->groups - it.group);
    it.in_count = SG_MIN(p->in_block, p->in_channels - it.in_first);
    it.out_count = SG_MIN(p->out_block, p->out_channels - it.out_first);
    it.columns = p->lanewise ? it.groups : it.out_count;
    it.planes = p->lanewise ? it.out_count : 1;
    return it;
}

SG_INLINE sg_int offset_of(const sg_int *index, const sg_int *steps, sg_int axes) {
    sg_int offset = 0;
    for (sg_int axis = 0; axis < axes; axis++) offset += index[axis] * steps[axis];
    return offset;
}

/* Each line of the box is one of the product's taps, and its positions are the depth. Only positions that exist take
 * part, so an infinity that no window reads stays out. */
static void add_direct(const sg_gradient *p, const gradient_item *it, const box_bounds *b, const real *image,
                       const real *gradient, real *sums, prefetch_queue *prefetches) {
    const sg_direct_gradient *const d = &p->direct;
    const sg_int panel = p->lanewise ? LANEWISE_COLUMNS : PANEL;
    const int is_short = it->in_count < p->in_block;
    sg_int a_lines[SG_LISTED_ROWS], b_lines[SG_LISTED_ROWS];
    sg_int x = p->output.axes - 1; /* The axes before it count the lines. */
    product m = product_of_rows(is_short ? &d->short_a_rows : &d->a_rows, is_short ? &d->short_c_rows : &d->c_rows);
    m.a_taps = a_lines;
    m.b_taps = b_lines;
    m.a_step = d->in_steps[x];
    m.b_step = d->out_steps[x];
    m.b_across = LANES;
    m.rows = it->in_count * p->taps;
    m.depth = b->high[x];
    m.accumulate = 1;
    m.prefetches = prefetches;
    /* Lines that follow each other in both boxes are one line. */
    while (x && d->in_steps[x - 1] == m.depth * m.a_step && d->out_steps[x - 1] == m.depth * m.b_step) {
        x--;
        m.depth *= b->high[x];
    }
    sg_int line[SG_AXES] = {0};
    for (int has_lines = 1; has_lines;) {
        for (m.taps = 0; has_lines && m.taps < SG_LISTED_ROWS; m.taps++) {
            a_lines[m.taps] = offset_of(line, d->in_steps, x);
            b_lines[m.taps] = offset_of(line, d->out_steps, x);
            has_lines = next_index(line, b->high, x);
        }
        for (sg_int plane = 0; plane < it->planes; plane++)
            for (sg_int n = 0; n < it->columns; n += panel) {
                m.a = p->lanewise ? image + n : image;
                m.b = gradient + plane * p->group_block + n;
                m.c = sums + plane * m.rows * p->sums_pitch + n;
                multiply_in_k_blocks(&m, SG_MIN(panel, it->columns - n), d->most_depth, p->lanewise);
            }
    }
}

static void add_winograd(const sg_kernel *k, const gradient_item *it, char *scratch, int accumulate,
                         prefetch_queue *prefetches) {
    const sg_gradient *p = k->params;
    const sg_winograd_gradient *w = &p->winograd;
    real *const gradient = (real *)(scratch + p->gradient_at);
    real *const in_points = (real *)(scratch + w->in_points_at);
    real *const out_points = (real *)(scratch + w->out_points_at);
    transform_tiles(&k->parts.in_transform, &w->in_tiles, p->positions, (real *)scratch, in_points, it->in_count, 0);
    transform_tiles(&k->parts.out_transform, &w->out_tiles, p->positions, gradient, out_points, it->columns, 0);
    product m = {.a_pitch = 1, .a_step = w->in_tiles.pitch, .b_step = w->out_tiles.pitch, .c_pitch = p->sums_pitch,
                 .rows = it->in_count, .taps = 1, .depth = p->positions, .accumulate = accumulate, .prefetches = prefetches};
    for (sg_int point = 0; point < w->points; point++)
        for (sg_int n = 0; n < it->columns; n += PANEL) {
            m.a = in_points + point * w->in_tiles.point_pitch;
            m.b = out_points + point * w->out_tiles.point_pitch + n;
            m.c = (real *)(scratch + w->point_sums_at) + point * w->points_pitch + n;
            multiply(&m, SG_MIN(PANEL, it->columns - n));
        }
}

/* Transposes the sums into rows of the user's layout, in `strip`, and runs the epilogue on them. */
SG_LOCAL void store_item(const sg_kernel *k, sg_int item, const real *sums, real *strip) {
    const sg_gradient *p = k->params;
    const gradient_item it = locate_item(p, item);
    const sg_int width = it.in_count * p->taps;
    const sg_int first_row = it.group * p->out_channels + it.out_first;
    sg_int across[SG_GRADIENT_STRIP], along[SG_LISTED_ROWS];
    count_by(across, SG_GRADIENT_STRIP, 1);
    count_by(along, SG_MIN(width, SG_LISTED_ROWS), p->sums_pitch);
    for (sg_int n = 0; n < it.columns; n += SG_GRADIENT_STRIP) {
        const sg_int count = SG_MIN(SG_GRADIENT_STRIP, it.columns - n);
        for (sg_int plane = 0; plane < it.planes; plane++)
            for (sg_int c = 0; c < width; c += SG_LISTED_ROWS) {
                const sg_int at = plane * width + c;
                gather(strip + at, 0, it.planes * width, sums + at * p->sums_pitch + n, across, count, along,
                       SG_MIN(SG_LISTED_ROWS, width - c));
            }
        const sg_block block = {.tile = strip, .pitch = width, .lines = 1,
                                .row = first_row + n * it.planes, .rows = count * it.planes, .row_step = 1,
                                .column = it.in_first * p->taps, .columns = width,
                                .totals = k->workspace + item / p->in_blocks * p->slot_bytes};
        sg_run_block(&k->parts.store, &block);
    }
}

/* Sums an item over one split of the boxes. */
SG_LOCAL void sum_boxes(const sg_kernel *k, gradient_item it, sg_int split, char *scratch, real *sums, int by_winograd) {
    const sg_gradient *p = k->params;
    const sg_winograd_gradient *w = &p->winograd;
    const sg_int points = USES_WINOGRAD(by_winograd) ? w->points : 0;
    real *const image = (real *)scratch;
    real *const gradient = (real *)(scratch + p->gradient_at);
    if (!points) clear(sums, p->sums_bytes / sizeof(real));
    const sg_int first = p->boxes * split / p->splits, end = p->boxes * (split + 1) / p->splits;
    const sg_int in_column = it.group * p->in_channels + it.in_first, in_columns = it.groups * it.in_count;
    const sg_int out_column = it.group * p->out_channels + it.out_first, out_columns = it.groups * it.out_count;
    prefetch_queue prefetches;
    for (sg_int box = first; box < end; box++) {
        box_bounds bounds;
        locate_box(&p->output, box, &bounds);
        load_box(&k->parts.load, &p->input, box, image, in_column, in_columns, 1);
        load_box(&k->parts.second_load, &p->output, box, gradient, out_column, out_columns, points || bounds.high[0] % SG_DEPTH_INTERLEAVE);
#if SG_OPERAND_BYTES == 2
        const sg_int in_size = p->direct.in_steps[0], out_size = p->direct.out_steps[0];
        bounds.high[0] = WORDS_OF(bounds.high[0]);
        pair_across(image, in_size, image, in_size, 2 * bounds.high[0], in_size);
        pair_across(gradient, out_size, gradient, out_size, 2 * bounds.high[0], out_size);
#endif
        clear_prefetches(&prefetches);
        if (box + 1 < end) {
            prefetch_box(&prefetches, &k->parts.second_load, &p->output, box + 1, gradient, out_column, out_columns);
            prefetch_box(&prefetches, &k->parts.load, &p->input, box + 1, image, in_column, in_columns);
        } else if (p->splits == 1) {
            const sg_block weights = {.lines = 1, .row = out_column, .rows = out_columns, .row_step = 1,
                                      .column = it.in_first * p->taps, .columns = it.in_count * p->taps};
            prefetch_block(&prefetches, &k->parts.store, &weights);
        }
        const sg_int products = (points ? points : p->taps) * p->positions * it.in_count * it.columns / SG_DEPTH_INTERLEAVE;
        if (!p->lanewise) pace_prefetches(&prefetches, 0, products / (SG_TILE_ROWS * PANEL));
        if (points) add_winograd(k, &it, scratch, box > first, &prefetches);
        else add_direct(p, &it, &bounds, image, gradient, sums, &prefetches);
    }
    if (!points) return;
    transform_function *const to_taps = (transform_function *)k->parts.filter_transform.function;
    const real *const point_sums = (real *)(scratch + w->point_sums_at);
    for (sg_int c = 0; c < it.in_count; c++)
        to_taps(point_sums + c * p->sums_pitch, w->point_strides, sums + c * p->taps * p->sums_pitch, w->tap_strides,
                it.columns);
}

/* The sum of the squares of an item's values, whose rows are its input channels. */
SG_LOCAL real sum_of_squares(const gradient_item *it, const real *rows, sg_int pitch) {
    real total = 0;
    for (sg_int n = 0; n < it->columns; n += LANES) {
        vec sums[4] = {0};
        for (sg_int c = 0; c < it->in_count; c += 4)
            UNROLLED for (int i = 0; i < 4; i++) {
                const vec x = c + i < it->in_count ? *(const vec *)(rows + (c + i) * pitch + n) : (vec){0};
                sums[i] += x * x;
            }
        total += sum_of_lanes(blend(first_lanes(it->columns - n), (sums[0] + sums[1]) + (sums[2] + sums[3]), (vec){0}));
    }
    return total;
}

#define MOST_CANCELLATION 0x1p20f /* In squares, so ten of a sum's 24 bits. */

/* Winograd's points hold the products of all pixels of a tile, and those that share no window cancel only in the last
 * transform. So a huge pixel beside a gradient of zero leaves nothing of a tap but rounding error. */
SG_LOCAL int has_lost_digits(const sg_gradient *p, const gradient_item *it, const char *scratch, const real *sums) {
    const sg_winograd_gradient *w = &p->winograd;
    const real *const point_sums = (const real *)(scratch + w->point_sums_at);
    real mean = 0;
    for (sg_int point = 0; point < w->points; point++)
        mean += sum_of_squares(it, point_sums + point * w->points_pitch, p->sums_pitch) / w->points;
    if (!(mean < SG_INFINITY)) return 1;
    for (sg_int tap = 0; tap < p->taps; tap++)
        if (mean > MOST_CANCELLATION * sum_of_squares(it, sums + tap * p->sums_pitch, p->taps * p->sums_pitch)) return 1;
    return 0;
}

static void gradient_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_gradient *p = k->params;
    const sg_int items = p->group_blocks * p->out_blocks * p->in_blocks;
    const sg_int item = task % items, split = task / items;
    const gradient_item it = locate_item(p, item);
    char *const scratch = k->scratch + thread * k->scratch_pitch;
    real *const sums = (real *)(p->splits > 1 ? k->workspace + p->partials_at + task * p->sums_bytes : scratch + p->sums_at);
    const int by_winograd = USES_WINOGRAD(p->winograd.points);
    sum_boxes(k, it, split, scratch, sums, by_winograd);
    if (by_winograd && has_lost_digits(p, &it, scratch, sums)) sum_boxes(k, it, split, scratch, sums, 0);
    if (p->splits == 1) store_item(k, item, sums, (real *)scratch);
}

static void combine_task(const sg_kernel *k, sg_int item, sg_int thread) {
    const sg_gradient *p = k->params;
    const sg_int items = p->group_blocks * p->out_blocks * p->in_blocks;
    const sg_int count = p->sums_bytes / sizeof(vec);
    vec *const sums = (vec *)(k->workspace + p->partials_at + item * p->sums_bytes);
    for (sg_int split = 1; split < p->splits; split++)
        for (sg_int i = 0; i < count; i++) sums[i] += sums[split * items * count + i];
    store_item(k, item, (real *)sums, (real *)(k->scratch + thread * k->scratch_pitch));
}

SG_EXPORT void sg_run_filter_gradient(const sg_kernel *k, const sg_runner *runner) {
    const sg_gradient *p = k->params;
    const sg_int slots = p->group_blocks * p->out_blocks;
    const sg_int items = slots * p->in_blocks;
    if (p->splits > 1) runner->parallel(k, gradient_task, items * p->splits);
    sg_run_with_totals(k, runner, p->splits > 1 ? combine_task : gradient_task, items, slots);
}
