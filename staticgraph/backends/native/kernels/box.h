/* box.h: convolutions work on boxes of pixels that fit the cache. A box is loaded with its padding and with its
 * channels innermost, whatever the layout of the tensor. Axis 0 is the batch. */
#include "ahead.h"

/* The pixels from `low` up to `high` lie in the tensor. */
typedef struct {
    long origin[SG_AXES], low[SG_AXES], high[SG_AXES];
} box_bounds;

SG_LOCAL void locate_box(const sg_region *r, long box, box_bounds *b) {
    for (long axis = r->axes; axis-- > 0; box /= r->boxes[axis]) {
        const long origin = box % r->boxes[axis] * r->step[axis] + r->start[axis], sample = r->sample[axis];
        long low = SG_MAX(0, -origin), high = SG_MAX(0, r->size[axis] - origin);
        if (sample > 1) low = (low + sample - 1) / sample, high = (high + sample - 1) / sample;
        b->origin[axis] = origin;
        b->low[axis] = SG_MIN(low, r->extent[axis]), b->high[axis] = SG_MAX(b->low[axis], SG_MIN(high, r->extent[axis]));
    }
}

SG_INLINE void clear(real *start, long count) {
    if (count > 0) __builtin_memset(start, 0, count * sizeof(real));
}

/* Hands the part of a box that lies in the tensor to `part`, a plane at a time. With `pad`, clears the rest.
 * With `ahead`, only notes there what the part would touch. */
SG_LOCAL void visit_box(const sg_part *part, const sg_region *r, const box_bounds *b, real *pixels, long column,
                        long columns, void *totals, int pad, lookahead *ahead) {
    const long x = r->axes - 1, y = x - 1, pitch = r->pitch, line = r->extent[x] * pitch, plane = r->extent[y] * line;
    sg_block block = {0, line, pitch, 0, b->high[y] - b->low[y], r->sample[y] * r->size[x], b->high[x] - b->low[x],
                      r->sample[x], column, columns, totals};
    long index[SG_AXES] = {0};
    for (long axis = 0; axis >= 0; pixels += plane) {
        long row = 0, inside = block.lines && block.rows;
        for (axis = 0; axis <= x; axis++) {
            const long at = axis < y ? index[axis] : b->low[axis];
            inside &= at >= b->low[axis] && at < b->high[axis];
            row = row * r->size[axis] + b->origin[axis] + at * r->sample[axis];
        }
        real *gap = pixels;
        if (inside) {
            real *const first = pixels + b->low[y] * line + b->low[x] * pitch;
            for (long i = 0; pad && i < block.lines; i++) {
                clear(gap, first + i * line - gap);
                gap = first + i * line + block.rows * pitch;
            }
            block.tile = first, block.row = row;
            if (ahead) expect_block(ahead, part, &block);
            else sg_run_block(part, &block);
        }
        if (pad) clear(gap, pixels + plane - gap);
        for (axis = y - 1; axis >= 0 && ++index[axis] == r->extent[axis]; axis--) index[axis] = 0;
    }
}

SG_INLINE void load_box(const sg_part *part, const sg_region *r, long box, real *pixels, long column, long columns, int pad) {
    box_bounds bounds;
    locate_box(r, box, &bounds);
    visit_box(part, r, &bounds, pixels, column, columns, 0, pad, 0);
}

SG_INLINE void expect_box(lookahead *ahead, const sg_part *part, const sg_region *r, long box, real *pixels, long column,
                          long columns) {
    if (part->streams[0] < 0) return;
    box_bounds bounds;
    locate_box(r, box, &bounds);
    visit_box(part, r, &bounds, pixels, column, columns, 0, 0, ahead);
}

/* Winograd's transforms are generated: each applies one small matrix along every axis, to `count` channels. */
typedef void transform_function(const real *from, const long *from_strides, real *to, const long *to_strides, long count);

SG_INLINE void transform_tiles(const sg_part *part, const sg_tiling *t, long tiles, real *pixels,
                               real *points, long channels, const int back) {
    transform_function *const transform = (transform_function *)part->function;
    for (long i = 0; i < tiles; i++) {
        real *const tile_pixels = pixels + t->offsets[i], *const tile_points = points + i * t->pitch;
        if (back) transform(tile_points, t->point_strides, tile_pixels, t->pixel_strides, channels);
        else transform(tile_pixels, t->pixel_strides, tile_points, t->point_strides, channels);
    }
}
