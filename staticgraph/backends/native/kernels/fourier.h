/* fourier.h: discrete Fourier transforms of any length. Each lane of a vector holds a signal of its own.
 *
 * So the arithmetic is that of a scalar transform, and only loads and stores shuffle. It is Stockham's algorithm, whose
 * passes go back and forth between two buffers and need no reordering. A length with a large prime factor becomes a
 * convolution (Bluestein), and a real signal of even length a complex one of half that. */
#include "lanes.h"

#define SAMPLE_RUN 256

typedef struct {
    vec re, im;
} complex_vec;

typedef struct {
    real re, im;
} complex_number;

SG_INLINE complex_vec complex_sum(complex_vec a, complex_vec b) { return (complex_vec){a.re + b.re, a.im + b.im}; }
SG_INLINE complex_vec complex_difference(complex_vec a, complex_vec b) { return (complex_vec){a.re - b.re, a.im - b.im}; }
SG_INLINE complex_vec times_minus_i(complex_vec a) { return (complex_vec){a.im, -a.re}; }
SG_INLINE complex_vec conjugate_of(complex_vec a) { return (complex_vec){a.re, -a.im}; }
SG_INLINE complex_vec times_real(complex_vec a, real b) { return (complex_vec){a.re * b, a.im * b}; }

SG_INLINE complex_vec complex_product(complex_vec a, complex_number b) {
    return (complex_vec){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

SG_INLINE void butterfly_2(complex_vec *x) {
    const complex_vec first = x[0];
    x[0] = complex_sum(first, x[1]);
    x[1] = complex_difference(first, x[1]);
}

SG_INLINE void butterfly_4(complex_vec *x) {
    const complex_vec even_sum = complex_sum(x[0], x[2]), even_difference = complex_difference(x[0], x[2]);
    const complex_vec odd_sum = complex_sum(x[1], x[3]), odd_difference = times_minus_i(complex_difference(x[1], x[3]));
    x[0] = complex_sum(even_sum, odd_sum);
    x[1] = complex_sum(even_difference, odd_difference);
    x[2] = complex_difference(even_sum, odd_sum);
    x[3] = complex_difference(even_difference, odd_difference);
}

SG_INLINE void butterfly_3(complex_vec *x) {
    const complex_vec sum = complex_sum(x[1], x[2]);
    const complex_vec cosines = complex_difference(x[0], times_real(sum, (real)0.5));
    const complex_vec sines = times_minus_i(times_real(complex_difference(x[1], x[2]), (real)0.86602540378443864676));
    x[0] = complex_sum(x[0], sum);
    x[1] = complex_sum(cosines, sines);
    x[2] = complex_difference(cosines, sines);
}

SG_INLINE void butterfly_5(complex_vec *x) {
    const real cos_1 = (real)0.30901699437494742410, cos_2 = (real)-0.80901699437494742410;
    const real sin_1 = (real)0.95105651629515357212, sin_2 = (real)0.58778525229247312917;
    const complex_vec sum_1 = complex_sum(x[1], x[4]), difference_1 = complex_difference(x[1], x[4]);
    const complex_vec sum_2 = complex_sum(x[2], x[3]), difference_2 = complex_difference(x[2], x[3]);
    const complex_vec cosines_1 = complex_sum(complex_sum(x[0], times_real(sum_1, cos_1)), times_real(sum_2, cos_2));
    const complex_vec cosines_2 = complex_sum(complex_sum(x[0], times_real(sum_1, cos_2)), times_real(sum_2, cos_1));
    const complex_vec sines_1 = complex_sum(times_real(difference_1, sin_1), times_real(difference_2, sin_2));
    const complex_vec sines_2 = complex_difference(times_real(difference_1, sin_2), times_real(difference_2, sin_1));
    x[0] = complex_sum(x[0], complex_sum(sum_1, sum_2));
    x[1] = complex_sum(cosines_1, times_minus_i(sines_1));
    x[2] = complex_sum(cosines_2, times_minus_i(sines_2));
    x[3] = complex_difference(cosines_2, times_minus_i(sines_2));
    x[4] = complex_difference(cosines_1, times_minus_i(sines_1));
}

/* One pass. `done` is the product of the radices before it, and `gap` the points over its own. */
SG_INLINE void small_radix_pass(complex_vec *to, const complex_vec *from, const complex_number *roots, sg_int done, sg_int gap,
                                const int radix) {
    for (sg_int first = 0; first < gap; first += done)
        for (sg_int at = 0; at < done; at++) {
            complex_vec x[5];
            const complex_vec *const in = from + first + at; /* Copies of whole structs would go through memory. */
            UNROLLED for (int j = 0; j < radix; j++) x[j] = (complex_vec){in[j * gap].re, in[j * gap].im};
            if (radix == 2) butterfly_2(x);
            else if (radix == 3) butterfly_3(x);
            else if (radix == 4) butterfly_4(x);
            else butterfly_5(x);
            if (first) UNROLLED for (int j = 1; j < radix; j++) x[j] = complex_product(x[j], roots[first * j]);
            complex_vec *const out = to + first * radix + at;
            UNROLLED for (int j = 0; j < radix; j++) {
                out[j * done].re = x[j].re;
                out[j * done].im = x[j].im;
            }
        }
}

/* The same for any odd radix. It overwrites `from` with the sums and differences of opposite points. */
SG_LOCAL void odd_radix_pass(complex_vec *to, complex_vec *from, const complex_number *roots, sg_int done, sg_int gap,
                             sg_int radix) {
    const sg_int points = radix * gap;
    for (sg_int first = 0; first < gap; first += done)
        for (sg_int at = 0; at < done; at++) {
            complex_vec *const x = from + first + at;
            complex_vec *const out = to + first * radix + at;
            complex_vec total = x[0];
            for (sg_int low = gap; 2 * low < points; low += gap) {
                const complex_vec sum = complex_sum(x[low], x[points - low]);
                x[points - low] = complex_difference(x[low], x[points - low]);
                x[low] = sum;
                total = complex_sum(total, sum);
            }
            out[0] = total;
            for (sg_int j = 1; 2 * j < radix; j++) {
                complex_vec cosines = x[0];
                complex_vec sines = {0};
                sg_int power = 0;
                for (sg_int low = gap; 2 * low < points; low += gap) {
                    power += j * gap;
                    power -= power >= points ? points : 0;
                    cosines = complex_sum(cosines, times_real(x[low], roots[power].re));
                    sines = complex_difference(sines, times_real(x[points - low], roots[power].im));
                }
                sines = times_minus_i(sines);
                out[j * done] = complex_product(complex_sum(cosines, sines), roots[first * j]);
                out[(radix - j) * done] = complex_product(complex_difference(cosines, sines), roots[first * (radix - j)]);
            }
        }
}

/* The values, and as much room beside them. */
typedef struct {
    complex_vec *values, *spare;
} buffer_pair;

SG_LOCAL void run_passes(const sg_fourier *p, const complex_number *roots, buffer_pair *z) {
    sg_int done = 1;
    for (const sg_int *radix = p->radices; done < p->padded_points; radix++) {
        complex_vec *const to = z->spare;
        const sg_int gap = p->padded_points / *radix;
        if (*radix == 2) small_radix_pass(to, z->values, roots, done, gap, 2);
        else if (*radix == 3) small_radix_pass(to, z->values, roots, done, gap, 3);
        else if (*radix == 4) small_radix_pass(to, z->values, roots, done, gap, 4);
        else if (*radix == 5) small_radix_pass(to, z->values, roots, done, gap, 5);
        else odd_radix_pass(to, z->values, roots, done, gap, *radix);
        z->spare = z->values;
        z->values = to;
        done *= *radix;
    }
}

SG_INLINE void clear_points(complex_vec *z, sg_int first, sg_int end) {
    for (sg_int k = first; k < end; k++) z[k] = (complex_vec){0};
}

SG_LOCAL void scale_points(complex_vec *z, sg_int count, real re, real im) {
    for (sg_int k = 0; k < count; k++) z[k] = (complex_vec){z[k].re * re, z[k].im * im};
}

/* Of p->points complex numbers. The inverse transform in the convolution is a forward one between two conjugations. */
SG_LOCAL void transform_points(const sg_fourier *p, const complex_number *table, buffer_pair *z) {
    if (p->padded_points == p->points) {
        run_passes(p, table, z);
        return;
    }
    const complex_number *const chirp = table + p->chirp_at;
    const complex_number *const response = table + p->response_at;
    for (sg_int k = 0; k < p->points; k++) z->values[k] = complex_product(z->values[k], chirp[k]);
    clear_points(z->values, p->points, p->padded_points);
    run_passes(p, table, z);
    for (sg_int k = 0; k < p->padded_points; k++) z->values[k] = conjugate_of(complex_product(z->values[k], response[k]));
    run_passes(p, table, z);
    for (sg_int k = 0; k < p->points; k++) z->values[k] = complex_product(conjugate_of(z->values[k]), chirp[k]);
}

/* From the spectrum of x[0::2] + i x[1::2] to that of x, with a factor of 0.5. On conjugates it goes the other way. */
SG_LOCAL void mix_halves(complex_vec *z, sg_int points, const complex_number *roots, real factor) {
    for (sg_int k = 0; 2 * k <= points; k++) {
        const complex_vec low = times_real(z[k], factor), high = times_real(conjugate_of(z[points - k]), factor);
        const complex_vec even = complex_sum(low, high);
        const complex_vec odd = times_minus_i(complex_product(complex_difference(low, high), roots[k]));
        z[k] = complex_sum(even, odd);
        z[points - k] = conjugate_of(complex_difference(even, odd));
    }
}

/* Sample i of the real part is vector `i * pitch` of z, and that of the imaginary part the next one. The parts take
 * turns, a run at a time, so that each line of z comes into the nearest cache once. */
SG_LOCAL void load_samples(complex_vec *z, sg_int pitch, sg_int count, const sg_kernel *k, sg_int first) {
    const sg_fourier *const p = k->params;
    const sg_stacked *const parts[2] = {&p->real_in, &p->imaginary_in};
    lane_places from[2];
    for (int j = 0; j < 2; j++)
        if (parts[j]->arg >= 0) find_lanes(&from[j], k, &p->stack, parts[j], first);
    for (sg_int i = 0; i < count; i += SAMPLE_RUN)
        for (int j = 0; j < 2; j++) {
            const sg_int step = parts[j]->across;
            const sg_int run = SG_MIN(SAMPLE_RUN, count - i);
            if (parts[j]->arg >= 0) load_lanes((vec *)z + i * pitch + j, pitch, &from[j], i * step, step, run);
        }
}

SG_LOCAL void store_samples(const complex_vec *z, sg_int pitch, sg_int count, const sg_kernel *k, sg_int first) {
    const sg_fourier *const p = k->params;
    const sg_stacked *const parts[2] = {&p->real_out, &p->imaginary_out};
    lane_places to[2];
    for (int j = 0; j < 2; j++)
        if (parts[j]->arg >= 0) find_lanes(&to[j], k, &p->stack, parts[j], first);
    for (sg_int i = 0; i < count; i += SAMPLE_RUN)
        for (int j = 0; j < 2; j++) {
            const sg_int step = parts[j]->across;
            const sg_int run = SG_MIN(SAMPLE_RUN, count - i);
            if (parts[j]->arg >= 0) store_lanes((const vec *)z + i * pitch + j, pitch, &to[j], i * step, step, run);
        }
}

static void complex_transform(const sg_kernel *k, const complex_number *table, buffer_pair z, real scale, sg_int first) {
    const sg_fourier *const p = k->params;
    load_samples(z.values, 2, p->length, k, first);
    transform_points(p, table, &z);
    if (p->divides) scale_points(z.values, p->length, scale, scale);
    store_samples(z.values, 2, p->length, k, first);
}

static void transform_from_real(const sg_kernel *k, const complex_number *table, buffer_pair z, real scale, sg_int first) {
    const sg_fourier *const p = k->params;
    const int is_halved = p->points < p->length;
    if (!is_halved) clear_points(z.values, 0, p->points);
    load_samples(z.values, is_halved ? 1 : 2, p->length, k, first);
    transform_points(p, table, &z);
    if (is_halved) {
        z.values[p->points] = z.values[0];
        mix_halves(z.values, p->points, table + p->half_roots_at, scale / 2);
        z.values[p->points].im = (vec){0};
    } else if (p->divides) scale_points(z.values, p->length / 2 + 1, scale, scale);
    z.values[0].im = (vec){0};
    store_samples(z.values, 2, p->length / 2 + 1, k, first);
}

static void transform_to_real(const sg_kernel *k, const complex_number *table, buffer_pair z, real scale, sg_int first) {
    const sg_fourier *const p = k->params;
    const int is_halved = p->points < p->length;
    const sg_int bins = p->length / 2 + 1;
    load_samples(z.values, 2, bins, k, first);
    z.values[0].im = (vec){0};
    if (is_halved) {
        z.values[p->points].im = (vec){0};
        scale_points(z.values, bins, 1, -1);
        mix_halves(z.values, p->points, table + p->half_roots_at, 1);
    } else { /* Each bin but the first also stands for its mirror image. */
        scale_points(z.values + 1, bins - 1, 2, -2);
        clear_points(z.values, bins, p->points);
    }
    transform_points(p, table, &z);
    scale_points(z.values, p->points, scale, -scale);
    store_samples(z.values, is_halved ? 1 : 2, p->length, k, first);
}

static void fourier_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_fourier *const p = k->params;
    const complex_number *const table = k->parts.entry.args[0];
    char *const scratch = k->scratch + thread * k->scratch_pitch;
    const buffer_pair z = {(complex_vec *)scratch, (complex_vec *)(scratch + p->spare_at)};
    const real scale = p->divides ? (real)1 / (real)p->length : 1;
    const sg_i64 groups = (p->stack.count + LANES - 1) / LANES;
    const sg_int end = (sg_int)(groups * (task + 1) / p->tasks) * LANES;
    for (sg_int first = (sg_int)(groups * task / p->tasks) * LANES; first < end; first += LANES) {
        if (p->from_real) transform_from_real(k, table, z, scale, first);
        else if (p->to_real) transform_to_real(k, table, z, scale, first);
        else complex_transform(k, table, z, scale, first);
    }
}

SG_EXPORT void sg_run_fourier(const sg_kernel *k, const sg_runner *runner) {
    runner->parallel(k, fourier_task, ((const sg_fourier *)k->params)->tasks);
}
