/* box.h: convolutions work on boxes of pixels that fit the cache. A box is loaded with its padding and with its
 * channels innermost, whatever the layout of the tensor. Axis 0 is the batch. */
#include "prefetch.h"

/* The pixels from `low` up to `high` lie in the tensor. */
typedef struct {
    sg_int origin[SG_AXES], low[SG_AXES], high[SG_AXES];
} box_bounds;

SG_LOCAL void locate_box(const sg_region *r, sg_int box, box_bounds *b) {
    for (sg_int axis = r->axes; axis-- > 0; box /= r->boxes[axis]) {
        const sg_int origin = box % r->boxes[axis] * r->step[axis] + r->start[axis], sample = r->sample[axis];
        sg_int low = SG_MAX(0, -origin), high = SG_MAX(0, r->size[axis] - origin);
        if (sample > 1) low = (low + sample - 1) / sample, high = (high + sample - 1) / sample;
        b->origin[axis] = origin;
        b->low[axis] = SG_MIN(low, r->extent[axis]), b->high[axis] = SG_MAX(b->low[axis], SG_MIN(high, r->extent[axis]));
    }
}

SG_INLINE void clear(real *start, sg_int count) {
    if (count > 0) sg_memset(start, 0, count * sizeof(real));
}

/* Hands the part of a box that lies in the tensor to `part`, a plane at a time. With `pad`, clears the rest.
 * With `prefetches`, only notes there what the part would touch. */
SG_LOCAL void visit_box(const sg_part *part, const sg_region *r, const box_bounds *b, real *pixels, sg_int column,
                        sg_int columns, void *totals, int pad, prefetch_queue *prefetches) {
    const sg_int x = r->axes - 1, y = x - 1, pitch = r->pitch, line = r->extent[x] * pitch, plane = r->extent[y] * line;
    sg_block block = {0, line, pitch, 0, b->high[y] - b->low[y], r->sample[y] * r->size[x], b->high[x] - b->low[x],
                      r->sample[x], column, columns, totals};
    sg_int index[SG_AXES] = {0};
    for (sg_int axis = 0; axis >= 0; pixels += plane) {
        sg_int row = 0, inside = block.lines && block.rows;
        for (axis = 0; axis <= x; axis++) {
            const sg_int at = axis < y ? index[axis] : b->low[axis];
            inside &= at >= b->low[axis] && at < b->high[axis];
            row = row * r->size[axis] + b->origin[axis] + at * r->sample[axis];
        }
        real *gap = pixels;
        if (inside) {
            real *const first = pixels + b->low[y] * line + b->low[x] * pitch;
            for (sg_int i = 0; pad && i < block.lines; i++) {
                clear(gap, first + i * line - gap);
                gap = first + i * line + block.rows * pitch;
            }
            block.tile = first, block.row = row;
            if (prefetches) prefetch_block(prefetches, part, &block);
            else sg_run_block(part, &block);
        }
        if (pad) clear(gap, pixels + plane - gap);
        for (axis = y - 1; axis >= 0 && ++index[axis] == r->extent[axis]; axis--) index[axis] = 0;
    }
}

SG_INLINE void load_box(const sg_part *part, const sg_region *r, sg_int box, real *pixels, sg_int column, sg_int columns, int pad) {
    box_bounds bounds;
    locate_box(r, box, &bounds);
    visit_box(part, r, &bounds, pixels, column, columns, 0, pad, 0);
}

SG_INLINE void prefetch_box(prefetch_queue *prefetches, const sg_part *part, const sg_region *r, sg_int box, real *pixels, sg_int column,
                          sg_int columns) {
    if (!SG_PREFETCHES || part->streams[0] < 0) return;
    box_bounds bounds;
    locate_box(r, box, &bounds);
    visit_box(part, r, &bounds, pixels, column, columns, 0, 0, prefetches);
}

/* Only float32 vectors use it, so other builds drop its code. */
#define USES_WINOGRAD(points) (LANES > 1 && sizeof(real) == 4 && (points))

/* Winograd's transforms are generated: each applies one small matrix along every axis, to `count` channels. */
typedef void transform_function(const real *from, const sg_int *from_strides, real *to, const sg_int *to_strides, sg_int count);

SG_INLINE void transform_tiles(const sg_part *part, const sg_tiling *t, sg_int tiles, real *pixels,
                               real *points, sg_int channels, const int back) {
    transform_function *const transform = (transform_function *)part->function;
    for (sg_int i = 0; i < tiles; i++) {
        real *const tile_pixels = pixels + t->offsets[i], *const tile_points = points + i * t->pitch;
        if (back) transform(tile_points, t->point_strides, tile_pixels, t->pixel_strides, channels);
        else transform(tile_pixels, t->pixel_strides, tile_points, t->point_strides, channels);
    }
}
