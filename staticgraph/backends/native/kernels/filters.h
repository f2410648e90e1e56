/* filters.h: packs weights from the user's layout into panels, for a convolution that sums `depth` channels into
 * `columns` others. args: the weights, the packed weights. */
#include "box.h"
#include "gather.h"

#define MOST_ROWS 256

/* to[tap * tap_pitch + k][width] for `count` summed channels from `first`, and `width` columns from `column`. */
SG_LOCAL void gather_filters(const sg_filter_layout *f, const real *plane, long first, long count,
                             long column, long width, real *to, long tap_pitch) {
    long rows[MOST_ROWS], places[MOST_ROWS], columns[PANEL], height = 0;
    const long pitch = WHOLE_VECTORS(width);
    if (width < pitch) /* Later sums never read these lanes' results, but old bytes could be slow denormals. */
        for (long tap = 0; tap < f->taps; tap++) clear(to + tap * tap_pitch * pitch, count * pitch);
    count_by(columns, width, f->column_stride);
    for (long k = 0; k < count; k++)
        for (long tap = 0; tap < f->taps; tap++) {
            rows[height] = (first + k) * f->depth_stride + f->tap_offsets[tap];
            places[height++] = f->tap_places[tap] * tap_pitch + k;
            if (height == MOST_ROWS || (k == count - 1 && tap == f->taps - 1)) {
                gather(to, places, pitch, plane + column * f->column_stride, rows, height, columns, width);
                height = 0;
            }
        }
}

/* For weights in the usual layout, where the taps are adjacent. */
SG_INLINE void expect_filters(lookahead *ahead, const sg_filter_layout *f, const real *plane, long first, long count,
                              long column, long columns) {
    if (column >= f->columns) return;
    const real *const start = plane + first * f->depth_stride + column * f->column_stride;
    const long size = sizeof(real);
    if (f->depth_stride == f->taps) expect_span(ahead, start, count * f->taps * size, f->column_stride * size, columns);
    else expect_span(ahead, start, columns * f->taps * size, f->depth_stride * size, count);
}

#define MOST_TRANSFORMED 8192 /* Elements of the stack. */

/* to[point][panel][k][width], with `point_pitch` between points. */
SG_LOCAL void transform_filters(const sg_kernel *k, const sg_filter_layout *f, const real *plane, long first, long count,
                                long column, long columns, real *to, long point_pitch) {
    real taps[MOST_TRANSFORMED] __attribute__((aligned(64)));
    const long batch = SG_MIN(16, MOST_TRANSFORMED / (f->taps * PANEL));
    long from_strides[SG_AXES], to_strides[SG_AXES];
    for (long n = 0; n < columns; n += PANEL) {
        const long width = SG_MIN(PANEL, columns - n), pitch = WHOLE_VECTORS(width);
        for (long done = 0; done < count; done += batch) {
            const long now = SG_MIN(batch, count - done);
            for (long axis = f->axes, from = now * pitch, step = point_pitch; axis-- > 0;) {
                from_strides[axis] = from, to_strides[axis] = step;
                from *= f->kernel[axis], step *= f->spans[axis];
            }
            gather_filters(f, plane, first + done, now, column + n, width, taps, now);
            ((transform_function *)k->parts.filter_transform.function)(taps, from_strides, to + n * count + done * pitch,
                                                              to_strides, now * pitch);
        }
    }
}

/* Points lie an odd number of cache lines apart, or a transform's stores would all fall into one set. */
SG_INLINE long point_pitch_for(long count) {
    const long line = 64 / sizeof(real);
    return ((count + line - 1) / line | 1) * line;
}

static void pack_task(const sg_kernel *k, long task, long thread SG_UNUSED) {
    const sg_filter_layout *f = k->params;
    const long step = f->points ? f->column_block : f->panel, blocks = (f->columns + step - 1) / step;
    const long plane = task / blocks, column = task % blocks * step, width = SG_MIN(step, f->columns - column);
    const real *const from = (const real *)k->parts.entry.args[0] + plane * f->plane_stride;
    real *const to = k->parts.entry.args[1];
    if (f->points) {
        const long pitch = point_pitch_for(f->depth * step);
        transform_filters(k, f, from, 0, f->depth, column, width, to + task * f->points * pitch, pitch);
    } else {
        const long start = (plane * WHOLE_VECTORS(f->columns) + column) * f->taps * f->depth;
        gather_filters(f, from, 0, f->depth, column, width, to + start, f->depth);
    }
}

SG_EXPORT void sg_pack_filters(const sg_kernel *k, const sg_runner *runner) {
    const sg_filter_layout *f = k->params;
    const long step = f->points ? f->column_block : f->panel;
    runner->parallel(k, pack_task, f->planes * ((f->columns + step - 1) / step));
}
