/* filters.h: packs weights from the user's layout into panels, for a convolution that sums `depth` channels into
 * `columns` others. args: the weights, the packed weights.
 *
 * A plane is the weights of one group, or with lanewise groups those of one output in each. For direct products, packed
 * weights lie as [plane][panel][tap][channel][column], with the taps in the order of their use. For Winograd they lie as
 * [plane][block of columns][point][panel][channel][column], and end with the gains that guard.h needs. A task packs one
 * panel or block. A convolution with few boxes calls transform_filters itself, a few channels at a time. */
#include "box.h"
#include "gather.h"
#include "narrow.h"

/* to[tap * tap_pitch + k][width] for `count` summed channels from `first`, and `width` columns from `column`. */
SG_LOCAL void gather_filters(const sg_filter_layout *f, const real *plane, sg_int first, sg_int count,
                             sg_int column, sg_int width, real *to, sg_int tap_pitch) {
    sg_int rows[SG_LISTED_ROWS], places[SG_LISTED_ROWS], columns[PANEL];
    sg_int listed = 0;
    const sg_int pitch = WHOLE_VECTORS(width);
    if (width < pitch) /* Later sums never read these lanes' results, but old bytes could be slow denormals. */
        for (sg_int tap = 0; tap < f->taps; tap++) clear(to + tap * tap_pitch * pitch, count * pitch);
    count_by(columns, width, f->column_stride);
    for (sg_int k = 0; k < count; k++)
        for (sg_int tap = 0; tap < f->taps; tap++) {
            rows[listed] = (first + k) * f->depth_stride + f->tap_offsets[tap];
            places[listed] = f->tap_places[tap] * tap_pitch + k;
            listed++;
            if (listed == SG_LISTED_ROWS || (k == count - 1 && tap == f->taps - 1)) {
                gather(to, places, pitch, plane + column * f->column_stride, rows, listed, columns, width);
                listed = 0;
            }
        }
}

/* For weights in the usual layout, where the taps are adjacent. */
SG_INLINE void prefetch_filters(prefetch_queue *prefetches, const sg_filter_layout *f, const real *plane, sg_int first,
                                sg_int count, sg_int column, sg_int columns) {
    if (column >= f->columns) return;
    const real *const start = plane + first * f->depth_stride + column * f->column_stride;
    const sg_int size = sizeof(real);
    if (f->depth_stride == f->taps)
        prefetch_span(prefetches, start, count * f->taps * size, f->column_stride * size, columns);
    else prefetch_span(prefetches, start, columns * f->taps * size, f->depth_stride * size, count);
}

#define LEAST_GAIN 0x1p-50f
#define MOST_CHANNEL_RATIO 1024 /* Of a column's squared weights, as a multiple of what its other channels have. */

/* The sum of squared weights of each column of a panel, and the largest part that one channel has in it. */
typedef struct {
    vec sum[SG_PANEL_VECTORS], most[SG_PANEL_VECTORS];
} column_squares;

/* Adds up the squares of taps[tap][k][pitch], for each channel k and for each column. */
SG_INLINE void add_squares(const real *taps, sg_int tap_count, sg_int count, sg_int pitch, real *channels,
                           column_squares *columns) {
    for (sg_int k = 0; k < count; k++) {
        vec of_channel = {0};
        for (sg_int j = 0; j < pitch / LANES; j++) {
            vec squares = {0};
            for (sg_int tap = 0; tap < tap_count; tap++) {
                const vec weights = *(const vec *)(taps + (tap * count + k) * pitch + j * LANES);
                squares += weights * weights;
            }
            of_channel += squares;
            columns->sum[j] += squares;
            columns->most[j] = CHOOSE(squares > columns->most[j], squares, columns->most[j]);
        }
        channels[k] += sum_of_lanes(of_channel);
    }
}

SG_INLINE int has_dominant_channel(const column_squares *columns) {
    words dominant = {0};
    for (sg_int j = 0; j < SG_PANEL_VECTORS; j++)
        dominant |= MASK(columns->most[j] > MOST_CHANNEL_RATIO * (columns->sum[j] - columns->most[j]));
    return any_lane(dominant);
}

SG_INLINE void dense_strides(sg_int *strides, const sg_int *extent, sg_int axes, sg_int pitch) {
    for (sg_int axis = axes - 1; axis >= 0; axis--) {
        strides[axis] = pitch;
        pitch *= extent[axis];
    }
}

/* to[point][panel][k][width], with `point_pitch` between points. With `in_whole`, k runs over all summed channels.
 *
 * It also sets these channels' gains for guard.h: the norm of each one's weights. Where a column rests on one channel,
 * no sum over channels tells its error. The gains are then NaN, so that all is computed directly. */
SG_LOCAL void transform_filters(const sg_kernel *k, const sg_filter_layout *f, const real *plane, sg_int first, sg_int count,
                                sg_int column, sg_int columns, real *to, sg_int point_pitch, int in_whole, real *gains) {
    _Alignas(64) real taps[SG_TRANSFORMED_TAPS];
    const sg_int batch = SG_MIN(16, SG_TRANSFORMED_TAPS / (f->taps * PANEL));
    sg_int from_strides[SG_AXES], to_strides[SG_AXES];
    dense_strides(to_strides, f->spans, f->axes, point_pitch);
    int is_uneven = 0;
    clear(gains + first, count);
    for (sg_int n = 0; n < columns; n += PANEL) {
        column_squares squares = {0};
        const sg_int width = SG_MIN(PANEL, columns - n);
        const sg_int pitch = WHOLE_VECTORS(width);
        for (sg_int done = 0; done < count; done += batch) {
            const sg_int now = SG_MIN(batch, count - done);
            dense_strides(from_strides, f->kernel, f->axes, now * pitch);
            gather_filters(f, plane, first + done, now, column + n, width, taps, now);
            add_squares(taps, f->taps, now, pitch, gains + first + done, &squares);
            real *const place = to + (in_whole ? n * f->depth + (first + done) * pitch : n * count + done * pitch);
            ((transform_function *)k->parts.filter_transform.function)(taps, from_strides, place, to_strides, now * pitch);
        }
        is_uneven |= count >= 4 && has_dominant_channel(&squares);
    }
    for (sg_int c = first; c < first + count; c++) gains[c] = is_uneven ? SG_NAN : SG_LIBM(sqrtf)(gains[c]) + LEAST_GAIN;
}

/* Points lie an odd number of cache lines apart, or a transform's stores would all fall into one set. */
SG_INLINE sg_int point_pitch_for(sg_int count) {
    const sg_int line = SG_LINE_BYTES / sizeof(real);
    return ((count + line - 1) / line | 1) * line;
}

SG_INLINE sg_int block_width(const sg_filter_layout *f) { return f->points ? f->column_block : f->panel; }
SG_INLINE sg_int blocks_in_plane(const sg_filter_layout *f) { return (f->columns + block_width(f) - 1) / block_width(f); }

/* Packed weights end with the gains of each block of columns. */
SG_INLINE sg_int gains_start(const sg_filter_layout *f, sg_int block) {
    const sg_int points = f->planes * blocks_in_plane(f) * f->points * point_pitch_for(f->depth * f->column_block);
    return points + block * WHOLE_VECTORS(f->depth);
}

/* With too few blocks of columns for the threads, their summed channels are divided too. */
SG_INLINE sg_int depth_parts(const sg_kernel *k, const sg_filter_layout *f) {
    return SG_MAX(1, SG_MIN(f->depth / 4, 3 * (k->threads - 1) / (f->planes * blocks_in_plane(f))));
}

static void pack_task(const sg_kernel *k, sg_int task, sg_int thread SG_UNUSED) {
    const sg_filter_layout *f = k->params;
    const sg_int parts = depth_parts(k, f);
    const sg_int block = task / parts, part = task % parts;
    const sg_int plane = block / blocks_in_plane(f);
    const sg_int column = block % blocks_in_plane(f) * block_width(f);
    const sg_int width = SG_MIN(block_width(f), f->columns - column);
    const sg_int depth = WORDS_OF(f->depth), first = depth * part / parts * SG_DEPTH_INTERLEAVE;
    const sg_int count = SG_MIN(f->depth, depth * (part + 1) / parts * SG_DEPTH_INTERLEAVE) - first;
    const real *const from = (const real *)k->parts.entry.args[0] + plane * f->plane_stride;
    real *const to = k->parts.entry.args[1];
    if (USES_WINOGRAD(f->points)) {
        const sg_int pitch = point_pitch_for(f->depth * block_width(f));
        real *const gains = to + gains_start(f, block);
        transform_filters(k, f, from, first, count, column, width, to + block * f->points * pitch, pitch, 1, gains);
    } else {
        const sg_int pitch = WHOLE_VECTORS(width);
        real *const panel = to + (plane * WHOLE_VECTORS(f->columns) + column) * f->taps * depth + WORDS_OF(first) * pitch;
#if SG_OPERAND_BYTES == 2
        real *const staged = (real *)(k->scratch + thread * k->scratch_pitch);
        for (sg_int done = 0; done < count; done += SG_PAIRED_CHANNELS) {
            const sg_int now = SG_MIN(SG_PAIRED_CHANNELS, count - done);
            gather_filters(f, from, first + done, now, column, width, staged, now);
            for (sg_int tap = 0; tap < f->taps; tap++)
                pair_across(panel + (tap * depth + done / 2) * pitch, pitch, staged + tap * now * pitch, pitch, now, width);
        }
#else
        gather_filters(f, from, first, count, column, width, panel, depth);
#endif
    }
}

SG_EXPORT void sg_pack_filters(const sg_kernel *k, const sg_runner *runner) {
    const sg_filter_layout *f = k->params;
    runner->parallel(k, pack_task, f->planes * blocks_in_plane(f) * depth_parts(k, f));
}
