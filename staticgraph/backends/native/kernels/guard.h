/* guard.h: keeps Winograd's algorithm from changing what a convolution means.
 *
 * Its transforms mix all pixels of a tile, so each output gets a rounding error in proportion to the tile's largest
 * pixel, and a NaN from any of them. The guard finds the outputs whose own window is too small to bear that, and
 * computes them again directly. A pixel's magnitude is the sum of |x| * gain over its channels (filters.h has the
 * gains). Magnitudes are compared by their bits, which keeps their order and puts a NaN above all. */
#include "filters.h"
#include "tile.h"

#undef IF_WINOGRAD /* A file may hold this header once for each operand. */
#if defined(SG_PORTABLE) || SG_OPERAND_BYTES != 4 /* These have no Winograd. */
#define IF_WINOGRAD(call) ((void)0)
#else
#define IF_WINOGRAD(call) call
#define MOST_MAGNITUDE 0x1p64f /* Below it no transform overflows, even under LEAST_GAIN. */
#define LEAST_SCALED 0x1p-100f  /* Above it a magnitude has an inverse. */
#define OUTLIER_FACTOR 4       /* Beyond so many times the ratio that a window bears, a whole tile is computed directly. */
#define FEWEST_TERMS 4         /* So many of its largest products may all meet small weights by chance. */
#define WITHOUT_SIGN 0x7FFFFFFFu

#if WORD_LANES == 16
#define EVERY_OTHER(i) \
    i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14, i + 16, i + 18, i + 20, i + 22, i + 24, i + 26, i + 28, i + 30
#elif WORD_LANES == 8
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14
#else
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6
#endif

/* The sums of neighbouring lanes: those of a, then those of b. */
SG_INLINE vec add_neighbours(vec a, vec b) {
    return (vec)SHUFFLE((words)a, (words)b, EVERY_OTHER(0)) + (vec)SHUFFLE((words)a, (words)b, EVERY_OTHER(1));
}

/* Of some magnitudes. `least` is that of the nonzero ones, less one, so that zero wraps around to the top. */
typedef struct {
    sg_u32 least, most;
    sg_int zeros;
} spread;

SG_INLINE float from_bits(sg_u32 bits) {
    float value;
    sg_memcpy(&value, &bits, sizeof value);
    return value;
}

SG_INLINE sg_u32 to_bits(float value) {
    sg_u32 bits;
    sg_memcpy(&bits, &value, sizeof bits);
    return bits;
}

SG_INLINE int is_within(spread s, float ratio) {
    return !s.most || (from_bits(s.most) < MOST_MAGNITUDE && from_bits(s.most) <= ratio * from_bits(s.least + 1));
}

/* The magnitudes of LANES pixels. */
SG_INLINE vec measure_pixels(const real *pixels, sg_int pitch, const real *gains, const sg_int vectors, words last_lanes) {
    const sg_int last = (vectors - 1) * LANES;
    const words last_bits = last_lanes & WITHOUT_SIGN;
    const vec last_gains = (vec)((words)*(const vec *)(gains + last) & last_lanes);
    vec sums[WORD_LANES];
    UNROLLED for (int i = 0; i < WORD_LANES; i++) { /* In the order of memory, which is the fastest. */
        vec sum = {0};
        for (sg_int c = 0; c < last; c += LANES) sum += absolute(*(const vec *)(pixels + c)) * *(const vec *)(gains + c);
        sums[i] = sum + (vec)((words)*(const vec *)(pixels + last) & last_bits) * last_gains;
        pixels += pitch;
    }
    UNROLLED for (int level = 1; level <= 4; level++)
        UNROLLED for (int i = 0; i < WORD_LANES / 2; i++)
            if (i < WORD_LANES >> level) sums[i] = add_neighbours(sums[2 * i], sums[2 * i + 1]);
    return absolute(sums[0]);
}

/* Measures the pixels from `first` on, in whole vectors, for which the image has room. */
SG_LOCAL void measure_run(const sg_convolution *p, char *scratch, const real *gains, sg_int first, sg_int end) {
    const real *const image = (real *)scratch;
    sg_u32 *const magnitudes = (sg_u32 *)(scratch + p->winograd->guard.magnitudes_at);
    const sg_int pitch = p->input.pitch;
    const sg_int vectors = WHOLE_VECTORS(p->in_channels) / LANES;
    const words last_lanes = first_lanes(p->in_channels - (vectors - 1) * LANES);
#define MEASURE(vectors) \
    for (sg_int at = first; at < end; at += LANES) \
        *(vec *)(magnitudes + at) = measure_pixels(image + at * pitch, pitch, gains, vectors, last_lanes)
    switch (vectors) { /* With few channels, a loop over them would cost more than its work. */
    case 1: MEASURE(1); break;
    case 2: MEASURE(2); break;
    case 3: MEASURE(3); break;
    case 4: MEASURE(4); break;
    default: MEASURE(vectors);
    }
#undef MEASURE
}

/* The input transform, which measures each run of pixels while that is in the nearest cache. */
SG_LOCAL void transform_and_measure(const sg_kernel *k, const sg_convolution *p, char *scratch, const real *gains) {
    const sg_winograd_convolution *w = p->winograd;
    const sg_tiling *t = &w->in_tiles;
    transform_function *const transform = (transform_function *)k->parts.in_transform.function;
    sg_int measured = 0;
    for (sg_int tile = 0; tile < p->rows; tile++) {
        real *const points = (real *)(scratch + w->in_points_at) + tile * t->pitch;
        transform((real *)scratch + t->offsets[tile], t->pixel_strides, points, t->point_strides, p->in_channels);
        const sg_int seen = (w->guard.tiles[tile] + w->guard.tile_pixels[p->filters.points - 1] + 1) / LANES * LANES;
        if (seen < measured + LANES) continue;
        measure_run(p, scratch, gains, measured, seen);
        measured = seen;
    }
    measure_run(p, scratch, gains, measured, w->guard.pixels);
}

/* What lies beyond the box counts as zeros. */
SG_INLINE spread measure_box(sg_u32 *magnitudes, sg_int pixels) {
    for (sg_int at = pixels; at < WHOLE_VECTORS(pixels); at++) magnitudes[at] = 0;
    sg_u32 least = ~0u, most = 0, nonzeros = 0;
    for (sg_int at = 0; at < WHOLE_VECTORS(pixels); at++) {
        least = SG_MIN(least, magnitudes[at] - 1);
        most = SG_MAX(most, magnitudes[at]);
        nonzeros += magnitudes[at] != 0;
    }
    return (spread){.least = least, .most = most, .zeros = pixels - nonzeros};
}

SG_INLINE spread measure_tile(const sg_winograd_guard *g, const sg_u32 *magnitudes, sg_int points, const int counts_zeros) {
    spread s = {.least = ~0u};
    for (sg_int i = 0; i < points; i++) {
        const sg_u32 magnitude = magnitudes[g->tile_pixels[i]];
        s.least = SG_MIN(s.least, magnitude - 1);
        s.most = SG_MAX(s.most, magnitude);
        if (counts_zeros) s.zeros += !magnitude;
    }
    return s;
}

/* Most calls need no weights in the form for direct sums. So one k block of a panel is packed on demand, and kept for
 * the task's next box. This is the place in the scratch that says which one. */
SG_INLINE sg_int *packed_block(const sg_convolution *p, char *scratch) {
    return (sg_int *)(scratch + p->winograd->guard.packed_block_at);
}

/* A block of columns of one box, and the outputs that wait to be computed directly. */
typedef struct {
    const sg_convolution *p;
    box_bounds bounds; /* Of the results. */
    const real *image, *gains, *weights;
    const sg_u32 *magnitudes;
    real *results;
    real *filters;
    sg_int *packed_block;
    sg_int column, columns;
    int overhangs; /* The box reaches beyond the result. */
    sg_int waiting;
    sg_int windows[SG_LISTED_ROWS], outputs[SG_LISTED_ROWS];
} repair;

SG_LOCAL void compute_waiting(repair *r) {
    const sg_filter_layout *f = &r->p->filters;
    const sg_int most_depth = r->p->winograd->guard.most_depth;
    prefetch_queue nothing;
    clear_prefetches(&nothing);
    product m = {.a_rows = r->windows, .c_rows = r->outputs, .a_taps = r->p->winograd->guard.tap_offsets, .a_step = 1,
                 .b = r->filters, .rows = r->waiting, .taps = f->taps, .prefetches = &nothing};
    for (sg_int n = 0; n < r->columns; n += PANEL) {
        const sg_int width = SG_MIN(PANEL, r->columns - n);
        m.b_step = WHOLE_VECTORS(width);
        m.c = r->results + n;
        for (sg_int first = 0; first < f->depth; first += most_depth) {
            m.a = r->image + first;
            m.depth = SG_MIN(most_depth, f->depth - first);
            m.accumulate = first > 0;
            const sg_int block = (r->column + n) * f->depth + first;
            if (*r->packed_block != block)
                gather_filters(f, r->weights, first, m.depth, r->column + n, width, r->filters, m.depth);
            *r->packed_block = block;
            multiply(&m, width);
        }
    }
    r->waiting = 0;
}

SG_INLINE int is_in_result(const repair *r, sg_int pixel) {
    const sg_region *input = &r->p->input;
    for (sg_int axis = input->axes - 1; r->overhangs && axis >= 0; axis--) {
        if (pixel % input->extent[axis] >= r->bounds.high[axis]) return 0;
        pixel /= input->extent[axis];
    }
    return 1;
}

SG_INLINE float largest_product(const repair *r, sg_int pixel) {
    const real *const x = r->image + pixel * r->p->input.pitch;
    sg_u32 largest = 0;
    for (sg_int c = 0; c < r->p->in_channels; c++) {
        const sg_u32 product = to_bits(x[c] * r->gains[c]) & WITHOUT_SIGN;
        largest = SG_MAX(largest, product);
    }
    return from_bits(largest);
}

/* The errors of a pixel's channels add up as squares, so one that has many of a size does less harm than its magnitude
 * says. This bounds the largest Euclidean norm of the tile's pixels, as a fraction of `most`, their largest magnitude. */
SG_INLINE float harmful_fraction(const repair *r, sg_int tile, float most) {
    const sg_convolution *p = r->p;
    const sg_winograd_guard *g = &p->winograd->guard;
    const sg_int last = WHOLE_VECTORS(p->in_channels) - LANES;
    const words last_lanes = first_lanes(p->in_channels - last);
    const real scale = 1 / most;
    vec largest = {0};
    for (sg_int i = 0; i < p->filters.points; i++) {
        const real *const x = r->image + (g->tiles[tile] + g->tile_pixels[i]) * p->input.pitch;
        vec squares = {0};
        for (sg_int c = 0; c <= last; c += LANES) {
            vec scaled = *(const vec *)(x + c) * *(const vec *)(r->gains + c) * scale;
            if (c == last) scaled = blend(last_lanes, scaled, (vec){0});
            squares += scaled * scaled;
        }
        largest = CHOOSE(largest > squares, largest, squares);
    }
    const float fraction = SG_LIBM(sqrtf)(sum_of_lanes(largest));
    return fraction < 1 ? fraction : 1;
}

/* Whether the window's magnitudes add up to more than `needed`, even without its largest products. */
SG_INLINE int can_bear(const repair *r, sg_int window, float sum, sg_u32 most, float needed) {
    if (sum - FEWEST_TERMS * from_bits(most) > needed) return 1;
    if (!(sum > needed)) return 0;
    const sg_int *tap = r->p->winograd->guard.taps;
    while (r->magnitudes[window + *tap] != most) tap++;
    return sum - FEWEST_TERMS * largest_product(r, window + *tap) > needed;
}

SG_LOCAL void repair_tile(repair *r, sg_int tile, spread s) {
    const sg_winograd_convolution *w = r->p->winograd;
    const sg_winograd_guard *g = &w->guard;
    const sg_int taps = r->p->filters.taps;
    if (from_bits(s.most) < MOST_MAGNITUDE && from_bits(s.most) > LEAST_SCALED && !is_within(s, g->ratio)) {
        s.most = to_bits(from_bits(s.most) * harmful_fraction(r, tile, from_bits(s.most)));
        if (!s.zeros && is_within(s, g->ratio)) return;
    }
    /* A pixel that stands out so far may lie under a weight of zero, so even the windows that hold it cannot bear it. */
    const int has_outlier = !is_within(s, OUTLIER_FACTOR * g->ratio);
    const float needed = from_bits(s.most) * taps / g->ratio;
    for (sg_int i = 0; i < g->outputs; i++) {
        const sg_int window = g->tiles[tile] + g->windows[i];
        const sg_int output = w->out_tiles.offsets[tile] + g->results[i];
        if (!has_outlier) {
            float sum = 0;
            sg_u32 most = 0;
            for (sg_int t = 0; t < taps; t++) {
                sum += from_bits(r->magnitudes[window + g->taps[t]]);
                most = SG_MAX(most, r->magnitudes[window + g->taps[t]]);
            }
            if (!most) clear(r->results + output, r->columns);
            if (!most || can_bear(r, window, sum, most, needed)) continue;
        }
        if (!is_in_result(r, window)) continue;
        r->windows[r->waiting] = window * r->p->input.pitch;
        r->outputs[r->waiting] = output;
        r->waiting++;
        if (r->waiting == SG_LISTED_ROWS) compute_waiting(r);
    }
}

SG_INLINE sg_int padding_of(const sg_convolution *p, sg_int box) {
    box_bounds b;
    locate_box(&p->input, box, &b);
    sg_int inside = 1;
    for (sg_int axis = 0; axis < p->input.axes; axis++) inside *= b.high[axis] - b.low[axis];
    return p->winograd->guard.pixels - inside;
}

/* Mends the results that Winograd's algorithm has left in the scratch. `weights` are the group's, as the user has them. */
SG_LOCAL void guard_box(const sg_convolution *p, char *scratch, sg_int box, const real *weights, const real *gains,
                        sg_int column, sg_int columns, int is_measured) {
    const sg_winograd_guard *g = &p->winograd->guard;
    sg_u32 *const magnitudes = (sg_u32 *)(scratch + g->magnitudes_at);
    if (!is_measured) measure_run(p, scratch, gains, 0, g->pixels);
    const spread whole = measure_box(magnitudes, g->pixels);
    const int zeros_matter = g->has_thin_windows || whole.zeros != padding_of(p, box);
    if (!zeros_matter && is_within(whole, g->ratio)) return;
    repair r;
    r.p = p;
    locate_box(&p->output, box, &r.bounds);
    r.image = (real *)scratch;
    r.gains = gains;
    r.filters = (real *)(scratch + g->filters_at);
    r.packed_block = packed_block(p, scratch);
    r.weights = weights;
    r.magnitudes = magnitudes;
    r.results = (real *)(scratch + p->results_at);
    r.column = column;
    r.columns = columns;
    r.waiting = 0;
    r.overhangs = 0;
    for (sg_int axis = 0; axis < p->output.axes; axis++) r.overhangs |= r.bounds.high[axis] < p->output.extent[axis];
    for (sg_int tile = 0; tile < p->rows; tile++) {
        const sg_u32 *const own = magnitudes + g->tiles[tile];
        const spread s = zeros_matter ? measure_tile(g, own, p->filters.points, 1) : measure_tile(g, own, p->filters.points, 0);
        if (!is_within(s, g->ratio) || (s.zeros && s.most)) repair_tile(&r, tile, s);
    }
    if (r.waiting) compute_waiting(&r);
}

SG_INLINE void start_guard(const sg_convolution *p, char *scratch) { *packed_block(p, scratch) = -1; }
#endif
