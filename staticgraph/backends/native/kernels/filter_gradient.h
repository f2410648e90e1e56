/* filter_gradient.h: the gradient of a convolution's weights. load[0] reads the image, and load[1] the gradient of
 * the result. An item is a block of the weights. Where there are too few for the threads, each is also split over the
 * boxes, and the partial sums are added in a fixed order. Sums lie as [plane][input channel][tap][column]: a column is
 * an output channel, or with lanewise groups it is a group, and the plane is the output within it. */
#include "box.h"
#include "gather.h"
#include "tile.h"

#define MOST_LINES 256
#define STRIP 16 /* Columns that are turned into the user's layout at once. */

typedef struct {
    region in, out;
    long boxes, splits, groups, group_block, group_blocks, in_channels, out_channels, taps;
    long in_block, in_blocks, out_block, out_blocks;
    long lanewise, a_rows, c_rows, most_depth, sums_pitch, sums_bytes;
    long in_steps[SG_AXES], out_steps[SG_AXES]; /* Between the pixels that successive positions use. */
    long points, tiles, points_pitch;           /* Winograd's; no points without it. */
    tiling in_tiles, out_tiles;
    long point_strides[SG_AXES], tap_strides[SG_AXES];
    long slot_bytes, partials, gradient_at, sums_at, in_points_at, out_points_at, point_sums_at;
} gradient_params;

typedef struct {
    long group, groups, in_first, in_count, out_first, out_count, columns, planes;
} gradient_item;

SG_INLINE gradient_item locate_item(const gradient_params *p, long item) {
    gradient_item it;
    it.in_first = item % p->in_blocks * p->in_block, item /= p->in_blocks;
    it.out_first = item % p->out_blocks * p->out_block, it.group = item / p->out_blocks * p->group_block;
    it.groups = SG_MIN(p->group_block, p->groups - it.group);
    it.in_count = SG_MIN(p->in_block, p->in_channels - it.in_first);
    it.out_count = SG_MIN(p->out_block, p->out_channels - it.out_first);
    it.columns = p->lanewise ? it.groups : it.out_count, it.planes = p->lanewise ? it.out_count : 1;
    return it;
}

/* Only positions that exist take part, so an infinity that no window reads stays out. */
static void add_direct(const gradient_params *p, const gradient_item *it, const box_bounds *b, const real *image,
                       const real *gradient, real *sums, lookahead *ahead) {
    const long x = p->out.axes - 1, rows = it->in_count * p->taps, step = p->lanewise ? LANES : PANEL;
    const long short_block = it->in_count < p->in_block ? p->in_block * p->taps : 0; /* Its rows follow the others. */
    long a_lines[MOST_LINES], b_lines[MOST_LINES], index[SG_AXES] = {0};
    product m = {.a_rows = SG_TABLE(p, a_rows) + short_block, .c_rows = SG_TABLE(p, c_rows) + short_block};
    m.a_taps = a_lines, m.b_taps = b_lines, m.a_step = p->in_steps[x], m.b_step = p->out_steps[x];
    m.rows = rows, m.depth = b->high[x], m.accumulate = 1, m.ahead = ahead;
    for (long axis = 0; axis >= 0;) {
        a_lines[m.taps] = b_lines[m.taps] = 0;
        for (axis = 0; axis < x; axis++)
            a_lines[m.taps] += index[axis] * p->in_steps[axis], b_lines[m.taps] += index[axis] * p->out_steps[axis];
        for (axis = x - 1; axis >= 0 && ++index[axis] == b->high[axis]; axis--) index[axis] = 0;
        if (++m.taps < MOST_LINES && axis >= 0) continue;
        for (long u = 0; u < it->planes; u++)
            for (long n = 0; n < it->columns; n += step) {
                m.a = image + (p->lanewise ? n : 0), m.b = gradient + u * p->group_block + n;
                m.c = sums + u * rows * p->sums_pitch + n;
                multiply_in_pieces(&m, SG_MIN(step, it->columns - n), p->most_depth, p->lanewise);
            }
        m.taps = 0;
    }
}

static void add_winograd(const sg_kernel *k, const gradient_item *it, char *scratch, int accumulate, lookahead *ahead) {
    const gradient_params *p = (const gradient_params *)k->params;
    real *const in = (real *)(scratch + p->in_points_at), *const out = (real *)(scratch + p->out_points_at);
    transform_tiles(&k->transform[0], &p->in_tiles, k->params, p->tiles, (real *)scratch, in, it->in_count, 0);
    transform_tiles(&k->transform[1], &p->out_tiles, k->params, p->tiles, (real *)(scratch + p->gradient_at), out,
                    it->columns, 0);
    product m = {.a_pitch = 1, .a_step = p->in_tiles.pitch, .b_step = p->out_tiles.pitch, .c_pitch = p->sums_pitch};
    m.rows = it->in_count, m.taps = 1, m.depth = p->tiles, m.accumulate = accumulate, m.ahead = ahead;
    for (long point = 0; point < p->points; point++)
        for (long n = 0; n < it->columns; n += PANEL) {
            m.a = in + point * p->in_tiles.point_pitch, m.b = out + point * p->out_tiles.point_pitch + n;
            m.c = (real *)(scratch + p->point_sums_at) + point * p->points_pitch + n;
            multiply(&m, SG_MIN(PANEL, it->columns - n));
        }
}

/* Turns the sums into rows of the user's layout, in `strip`, and runs the epilogue on them. */
SG_LOCAL void store_item(const sg_kernel *k, long item, const real *sums, real *strip) {
    const gradient_params *p = (const gradient_params *)k->params;
    const gradient_item it = locate_item(p, item);
    const long width = it.in_count * p->taps, first_row = it.group * p->out_channels + it.out_first;
    long across[STRIP], along[MOST_LINES];
    count_by(across, STRIP, 1), count_by(along, SG_MIN(width, MOST_LINES), p->sums_pitch);
    for (long n = 0; n < it.columns; n += STRIP) {
        const long count = SG_MIN(STRIP, it.columns - n);
        for (long u = 0; u < it.planes; u++)
            for (long c = 0; c < width; c += MOST_LINES)
                gather(strip + u * width + c, 0, it.planes * width, sums + (u * width + c) * p->sums_pitch + n, across,
                       count, along, SG_MIN(MOST_LINES, width - c));
        const sg_block block = {strip, 0, width, first_row + n * it.planes, 1, 0, count * it.planes, 1,
                                it.in_first * p->taps, width, k->workspace + item / p->in_blocks * p->slot_bytes};
        sg_run_block(&k->store, &block);
    }
}

static void gradient_task(const sg_kernel *k, long task, long thread) {
    const gradient_params *p = (const gradient_params *)k->params;
    const long items = p->group_blocks * p->out_blocks * p->in_blocks, item = task % items, split = task / items;
    const gradient_item it = locate_item(p, item);
    char *const scratch = k->scratch + thread * k->scratch_pitch;
    real *const image = (real *)scratch, *const gradient = (real *)(scratch + p->gradient_at);
    real *const sums = (real *)(p->splits > 1 ? k->workspace + p->partials + task * p->sums_bytes : scratch + p->sums_at);
    if (!p->points) clear(sums, p->sums_bytes / sizeof(real));
    const long first = p->boxes * split / p->splits, end = p->boxes * (split + 1) / p->splits;
    const long in_column = it.group * p->in_channels + it.in_first, in_columns = it.groups * it.in_count;
    const long out_column = it.group * p->out_channels + it.out_first, out_columns = it.groups * it.out_count;
    lookahead ahead;
    for (long box = first; box < end; box++) {
        box_bounds bounds;
        locate_box(&p->out, box, &bounds);
        load_box(&k->load[0], &p->in, box, image, in_column, in_columns, 1);
        load_box(&k->load[1], &p->out, box, gradient, out_column, out_columns, p->points != 0);
        ahead.size = 0;
        if (box + 1 < end) {
            expect_box(&ahead, &k->load[1], &p->out, box + 1, gradient, out_column, out_columns);
            expect_box(&ahead, &k->load[0], &p->in, box + 1, image, in_column, in_columns);
        } else if (p->splits == 1) {
            const sg_block weights = {0, 0, 0, out_column, 1, 0, out_columns, 1, it.in_first * p->taps, it.in_count * p->taps, 0};
            expect_block(&ahead, &k->store, &weights);
        }
        if (p->points) add_winograd(k, &it, scratch, box > first, &ahead);
        else add_direct(p, &it, &bounds, image, gradient, sums, &ahead);
    }
    for (long c = 0; p->points && c < it.in_count; c++)
        ((transform_function *)k->transform[2].function)((real *)(scratch + p->point_sums_at) + c * p->sums_pitch,
                                                          p->point_strides, sums + c * p->taps * p->sums_pitch,
                                                          p->tap_strides, it.columns);
    if (p->splits == 1) store_item(k, item, sums, image);
}

static void combine_task(const sg_kernel *k, long item, long thread) {
    const gradient_params *p = (const gradient_params *)k->params;
    const long items = p->group_blocks * p->out_blocks * p->in_blocks, count = p->sums_bytes / sizeof(vec);
    vec *const sums = (vec *)(k->workspace + p->partials + item * p->sums_bytes);
    for (long split = 1; split < p->splits; split++)
        for (long i = 0; i < count; i++) sums[i] += sums[split * items * count + i];
    store_item(k, item, (real *)sums, (real *)(k->scratch + thread * k->scratch_pitch));
}

SG_EXPORT void sg_filter_gradient(const sg_kernel *k, const sg_runner *runner) {
    const gradient_params *p = (const gradient_params *)k->params;
    const long slots = p->group_blocks * p->out_blocks, items = slots * p->in_blocks;
    if (p->splits > 1) runner->parallel(k, gradient_task, items * p->splits);
    sg_run_with_totals(k, runner, p->splits > 1 ? combine_task : gradient_task, items, slots);
}
