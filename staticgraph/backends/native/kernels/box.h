/* box.h: the blocks of pixels that convolutions work on.
 *
 * An sg_region divides a tensor into boxes that fit the cache. Axis 0 is the batch, and the last two axes of a box are
 * a plane of lines. In the scratch a box is dense, with its channels innermost, whatever the layout of the tensor. It may
 * reach beyond the tensor, and a load fills that part with zeros, so products need no test for padding. Only generated
 * parts touch the tensor: they get each plane as an sg_block, whose columns are channels. */
#include "prefetch.h"

/* The box starts at `origin` of the tensor. Its pixels from `low` up to `high` lie inside. */
typedef struct {
    sg_int origin[SG_AXES], low[SG_AXES], high[SG_AXES];
} box_bounds;

SG_LOCAL void locate_box(const sg_region *r, sg_int box, box_bounds *bounds) {
    for (sg_int axis = r->axes - 1; axis >= 0; axis--) {
        const sg_int origin = box % r->boxes[axis] * r->step[axis] + r->start[axis];
        const sg_int sample = r->sample[axis];
        sg_int low = SG_MAX(0, -origin);
        sg_int high = SG_MAX(0, r->size[axis] - origin);
        if (sample > 1) {
            low = (low + sample - 1) / sample;
            high = (high + sample - 1) / sample;
        }
        bounds->origin[axis] = origin;
        bounds->low[axis] = SG_MIN(low, r->extent[axis]);
        bounds->high[axis] = SG_MAX(bounds->low[axis], SG_MIN(high, r->extent[axis]));
        box /= r->boxes[axis];
    }
}

SG_INLINE sg_int box_elements(const sg_region *r) {
    sg_int count = r->pitch;
    for (sg_int axis = 0; axis < r->axes; axis++) count *= r->extent[axis];
    return count;
}

SG_INLINE void clear(real *start, sg_int count) {
    if (count > 0) sg_memset(start, 0, count * sizeof(real));
}

/* Counts in row-major order. It returns 0 after the last index. */
SG_INLINE int next_index(sg_int *index, const sg_int *extent, sg_int axes) {
    for (sg_int axis = axes - 1; axis >= 0; axis--) {
        index[axis]++;
        if (index[axis] < extent[axis]) return 1;
        index[axis] = 0;
    }
    return 0;
}

/* Hands the part of a box that lies in the tensor to `part`, a plane at a time. With `pads`, it clears the rest.
 * With `prefetches`, it only queues what the part would touch. */
SG_LOCAL void visit_box(const sg_part *part, const sg_region *r, const box_bounds *b, real *pixels, sg_int column,
                        sg_int columns, void *totals, int pads, prefetch_queue *prefetches) {
    const sg_int x = r->axes - 1, y = x - 1;
    const sg_int line_pitch = r->extent[x] * r->pitch;
    const sg_int plane_pitch = r->extent[y] * line_pitch;
    sg_block block = {.line_pitch = line_pitch, .pitch = r->pitch,
                      .lines = b->high[y] - b->low[y], .line_step = r->sample[y] * r->size[x],
                      .rows = b->high[x] - b->low[x], .row_step = r->sample[x],
                      .column = column, .columns = columns, .totals = totals};
    sg_int plane[SG_AXES] = {0};
    do {
        sg_int row = 0;
        int is_inside = block.lines && block.rows;
        for (sg_int axis = 0; axis <= x; axis++) {
            const sg_int at = axis < y ? plane[axis] : b->low[axis];
            is_inside &= at >= b->low[axis] && at < b->high[axis];
            row = row * r->size[axis] + b->origin[axis] + at * r->sample[axis];
        }
        real *padding = pixels; /* Where the next run of zeros starts. */
        if (is_inside) {
            real *const first = pixels + b->low[y] * line_pitch + b->low[x] * block.pitch;
            for (sg_int i = 0; pads && i < block.lines; i++) {
                real *const line = first + i * line_pitch;
                clear(padding, line - padding);
                padding = line + block.rows * block.pitch;
            }
            block.tile = first;
            block.row = row;
            if (prefetches) prefetch_block(prefetches, part, &block);
            else sg_run_block(part, &block);
        }
        pixels += plane_pitch;
        if (pads) clear(padding, pixels - padding);
    } while (next_index(plane, r->extent, y));
}

SG_INLINE void load_box(const sg_part *part, const sg_region *r, sg_int box, real *pixels, sg_int column, sg_int columns,
                        int pads) {
    box_bounds bounds;
    locate_box(r, box, &bounds);
    visit_box(part, r, &bounds, pixels, column, columns, 0, pads, 0);
}

SG_INLINE void store_box(const sg_part *part, const sg_region *r, const box_bounds *bounds, real *pixels, sg_int column,
                         sg_int columns, void *totals) {
    visit_box(part, r, bounds, pixels, column, columns, totals, 0, 0);
}

SG_INLINE void prefetch_box(prefetch_queue *prefetches, const sg_part *part, const sg_region *r, sg_int box, real *pixels,
                            sg_int column, sg_int columns) {
    if (!SG_PREFETCHES || part->streams[0] < 0) return;
    box_bounds bounds;
    locate_box(r, box, &bounds);
    visit_box(part, r, &bounds, pixels, column, columns, 0, 0, prefetches);
}

/* Only float32 vectors use it, so other builds drop its code. */
#define USES_WINOGRAD(points) (LANES > 1 && SG_OPERAND_BYTES == 4 && (points))

/* Winograd's transforms are generated: each applies one small matrix along every axis, to `count` channels. */
typedef void transform_function(const real *from, const sg_int *from_strides, real *to, const sg_int *to_strides,
                                sg_int count);

/* From the pixels of each tile to its points, or with `to_pixels` the other way. */
SG_INLINE void transform_tiles(const sg_part *part, const sg_tiling *t, sg_int tiles, real *pixels, real *points,
                               sg_int channels, const int to_pixels) {
    transform_function *const transform = (transform_function *)part->function;
    for (sg_int i = 0; i < tiles; i++) {
        real *const tile_pixels = pixels + t->offsets[i];
        real *const tile_points = points + i * t->pitch;
        if (to_pixels) transform(tile_points, t->point_strides, tile_pixels, t->pixel_strides, channels);
        else transform(tile_pixels, t->pixel_strides, tile_points, t->point_strides, channels);
    }
}
