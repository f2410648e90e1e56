/* attention.h: softmax(q k') v and its gradient, a tile of scores at a time. args: the scale, then what each sg_heads names.
 *
 * A task takes a block of queries of one head, and sweeps over the blocks of keys. For each it loads the masks, skips the
 * tile if that is fully masked, and otherwise multiplies k by q. The softmax is online: the weights are taken under each
 * query's largest score so far, and the sums and results are scaled down whenever that grows.
 *
 * A tile is [key][query], so the softmax needs no sum across the lanes of a vector, and k and v are read where they lie.
 * If they are stored in another type, `load` and `second_load` convert the blocks of those tiles that are not skipped.
 * The forward pass leaves each query's largest score and the inverse of its sum, from which the backward pass gets the
 * weights again. Their logarithm would not do: beside a mask of -1e9 it has no digits left for the sum. */
#include "gather.h"
#include "narrow.h"
#include "tile.h"

#define QUERIES SG_ATTENTION_BLOCK
#define TILE (SG_ATTENTION_BLOCK * SG_ATTENTION_BLOCK)
#define LOWEST ((real)(sizeof(real) == 4 ? -0x1.FFFFFEp127 : -0x1.FFFFFFFFFFFFFp1023))
#define EXCLUDED (-(real)SG_INFINITY)
#define SURE_GAP ((real)1e30) /* Of a bias, that no product makes up for. */
#define AT(pointer) (*(vec *)(pointer))
#define EACH_QUERY(w, c) for (sg_int c = 0; c < WHOLE_VECTORS((w)->queries); c += LANES)

SG_INLINE vec repeated(real x) { return x - (vec){0}; }

/* For x <= 0, or NaN. The terms are added as a tree, since a long chain leaves the units idle. */
SG_INLINE vec exp_nonpositive(vec x) {
    if (sizeof(real) == 8) {
        for (sg_int i = 0; i < LANES; i++) LANE(x, i) = SG_LIBM(exp)(LANE(x, i));
        return x;
    }
    x = larger(repeated(-88), x);
    const vec shifted = x * (real)1.44269504 + (real)0x1.8000FEp23, whole = shifted - (real)0x1.8000FEp23; /* With 127. */
    const vec r = x - whole * (real)0.693359375 + whole * (real)2.12194440e-4;
    const vec z = r * r, power = CHOOSE(x < -87, (vec){0}, into_exponent(shifted));
    const vec high = z * (real)0.0013751389 + (r * (real)0.0083689272 + (real)0.041669535);
    return (z * (z * high + (r * (real)0.16666518 + (real)0.49999989)) + r) * power + power;
}

typedef struct {
    real *data;
    sg_int down, across;
    int is_narrow; /* It holds bfloat16, which only copy_matrix takes. */
} matrix;

SG_INLINE matrix transposed(matrix m) { return (matrix){m.data, m.across, m.down, m.is_narrow}; }
SG_INLINE matrix shifted(matrix m, sg_int elements) {
    m.data = (real *)((char *)m.data + elements * (m.is_narrow ? 2 : (sg_int)sizeof(real)));
    return m;
}
SG_INLINE matrix from_row(matrix m, sg_int row) { return shifted(m, row * m.down); }
SG_INLINE matrix by_queries(real *data) { return (matrix){data, QUERIES, 1}; }

SG_LOCAL void copy_matrix(matrix to, matrix from, sg_int rows, sg_int columns);

/* One of the two is narrow. Blocks pass through a wide copy that lies as it does. */
SG_LOCAL void convert_matrix(matrix to, matrix from, sg_int rows, sg_int columns) {
    real staged[TILE];
    for (sg_int r = 0; r < rows; r += QUERIES)
        for (sg_int c = 0; c < columns; c += QUERIES) {
            const sg_int height = SG_MIN(QUERIES, rows - r), width = SG_MIN(QUERIES, columns - c);
            const matrix source = shifted(from, r * from.down + c * from.across), target = shifted(to, r * to.down + c * to.across);
            if (to.is_narrow) copy_matrix(by_queries(staged), source, height, width);
            for (sg_int i = 0; i < height; i++) {
                if (to.is_narrow) narrow_row((sg_u16 *)from_row(target, i).data, to.across, staged + i * QUERIES, width);
                else widen_row(staged + i * QUERIES, (const sg_u16 *)from_row(source, i).data, from.across, width);
            }
            if (from.is_narrow) copy_matrix(target, by_queries(staged), height, width);
        }
}

SG_LOCAL void copy_matrix(matrix to, matrix from, sg_int rows, sg_int columns) {
    if (to.is_narrow || from.is_narrow) {
        const int lies_down = (to.is_narrow ? to : from).across != 1;
        if (lies_down) convert_matrix(transposed(to), transposed(from), columns, rows);
        else convert_matrix(to, from, rows, columns);
    } else if (to.across != 1 && to.down == 1) {
        copy_matrix(transposed(to), transposed(from), columns, rows);
    } else if (to.across != 1) {
        for (sg_int r = 0; r < rows; r++)
            for (sg_int c = 0; c < columns; c++) to.data[r * to.down + c * to.across] = from.data[r * from.down + c * from.across];
    } else {
        sg_int down[QUERIES], across[QUERIES];
        count_by(down, QUERIES, from.down);
        count_by(across, QUERIES, from.across);
        for (sg_int r = 0; r < rows; r += QUERIES)
            for (sg_int c = 0; c < columns; c += QUERIES)
                gather(to.data + r * to.down + c, 0, to.down, from.data + r * from.down + c * from.across, down,
                       SG_MIN(QUERIES, rows - r), across, SG_MIN(QUERIES, columns - c));
    }
}

SG_LOCAL void multiply_words(matrix c, matrix a, matrix b, sg_int rows, sg_int depth, sg_int columns, int accumulate) {
    prefetch_queue nothing;
    clear_prefetches(&nothing);
    product m = {.a = a.data, .a_pitch = a.down, .a_step = a.across, .b_step = b.down, .c_pitch = c.down, .rows = rows,
                 .taps = 1, .depth = depth, .accumulate = accumulate, .prefetches = &nothing};
    for (sg_int n = 0; n < columns; n += PANEL) {
        m.b = b.data + n;
        m.c = c.data + n;
        multiply(&m, SG_MIN(PANEL, columns - n));
    }
}

#if SG_OPERAND_BYTES == 2
/* At most a tile of `m`, with its neighbours along the rows paired. Vectors may be read only where they are whole. */
SG_LOCAL matrix paired_rows(real *to, matrix m, sg_int rows, sg_int columns) {
    const int lies_down = m.across != 1 && m.down == 1;
    if ((lies_down ? rows : columns) % LANES || (!lies_down && m.across != 1)) {
        const matrix copy = lies_down ? transposed(by_queries(to)) : by_queries(to);
        copy_matrix(copy, m, rows, columns);
        m = copy;
    }
    if (lies_down) pair_across(to, QUERIES, m.data, m.across, columns, rows);
    for (sg_int r = 0; r < rows && !lies_down; r++) pair_along(to + r * QUERIES, from_row(m, r).data, columns);
    return lies_down ? transposed(by_queries(to)) : by_queries(to);
}
#endif

/* c (+)= a b, where the rows of b and c are whole vectors. For pairs, the operands are rounded a tile at a time. */
SG_LOCAL void multiply_matrices(matrix c, matrix a, matrix b, sg_int rows, sg_int depth, sg_int columns, int accumulate) {
#if SG_OPERAND_BYTES == 2
    _Alignas(64) real a_pairs[TILE], b_pairs[TILE / 2];
    for (sg_int k = 0; k < depth; k += QUERIES)
        for (sg_int n = 0; n < columns; n += QUERIES) {
            const sg_int steps = SG_MIN(QUERIES, depth - k), width = SG_MIN(QUERIES, columns - n);
            const matrix panels = {b_pairs, WHOLE_VECTORS(width), 1};
            pair_across(b_pairs, panels.down, from_row(b, k).data + n, b.down, steps, width);
            for (sg_int r = 0; r < rows; r += QUERIES) {
                const sg_int height = SG_MIN(QUERIES, rows - r);
                const matrix pairs = paired_rows(a_pairs, shifted(a, r * a.down + k * a.across), height, steps);
                multiply_words(shifted(c, r * c.down + n), pairs, panels, height, WORDS_OF(steps), width, accumulate || k);
            }
        }
#else
    multiply_words(c, a, b, rows, depth, columns, accumulate);
#endif
}

SG_LOCAL int is_finite(matrix m, sg_int rows, sg_int columns) {
    if (m.across != 1 && m.down == 1) return is_finite(transposed(m), columns, rows);
    const sg_int whole = m.across == 1 ? columns / LANES * LANES : 0;
    words spoilt = {0};
    int is_spoilt = 0;
    for (sg_int r = 0; r < rows; r++) {
        const real *const row = from_row(m, r).data;
        for (sg_int c = 0; c < whole; c += LANES) spoilt |= MASK(AT(row + c) * 0 != 0);
        for (sg_int c = whole; c < columns; c++) is_spoilt |= row[c * m.across] * 0 != 0;
    }
    return !is_spoilt && !any_lane(spoilt);
}

/* c += a b, where a weight of zero takes nothing, not even from a NaN. The weights are a, or else b. */
SG_LOCAL void add_weighted(matrix c, matrix a, matrix b, sg_int rows, sg_int depth, sg_int columns, int a_weighs) {
    for (sg_int r = 0; r < rows; r++)
        for (sg_int n = 0; n < columns; n += LANES) {
            vec sum = {0};
            for (sg_int i = 0; i < depth; i++) {
                const vec x = repeated(a.data[r * a.down + i * a.across]), y = AT(b.data + i * b.down + n);
                sum += CHOOSE((a_weighs ? x : y) != 0, x * y, (vec){0});
            }
            AT(c.data + r * c.down + n) += sum;
        }
}

/* A block of queries of one head, and the block of keys that it has got to. */
typedef struct {
    const sg_kernel *kernel;
    const sg_attention *p;
    sg_int head, query, queries, key, keys;
    int hides;     /* Some of the tile is not visible, */
    int is_masked; /* or else it has a bias that is not all zeros. */
    real *free; /* In the scratch. */
    real *q, *scores, *largest, *spare, *visible, *bias, *factor;
    real *loaded_k, *loaded_v; /* Null for what is read where it lies. */
    matrix k, v; /* The whole head's, unless they are loaded. */
    matrix block_k; /* From the tile's first key on. */
} sweep;

SG_INLINE real *take(sweep *w, sg_int count) {
    real *const start = w->free;
    w->free += count;
    return start;
}

SG_LOCAL matrix operand(const sweep *w, const sg_heads *heads) {
    if (heads->arg < 0) return (matrix){0};
    matrix m = {w->kernel->parts.entry.args[heads->arg], heads->down, heads->across, (int)heads->is_narrow};
    for (sg_int axis = w->p->axes, rest = w->head; axis-- > 0; rest /= w->p->extent[axis])
        m = shifted(m, rest % w->p->extent[axis] * heads->stride[axis]);
    return m;
}

SG_LOCAL sweep start_sweep(const sg_kernel *k, sg_int head, sg_int thread) {
    const sg_attention *const p = k->params;
    sweep w = {.kernel = k, .p = p, .head = head, .free = (real *)(k->scratch + thread * k->scratch_pitch)};
    w.q = take(&w, p->width * QUERIES);
    w.scores = take(&w, TILE);
    w.largest = take(&w, QUERIES);
    w.spare = take(&w, TILE);
    w.visible = p->visible.function ? take(&w, TILE) : 0;
    w.bias = p->bias.function ? take(&w, TILE) : 0;
    w.factor = p->factor.function ? take(&w, TILE) : 0;
    w.loaded_k = k->parts.load.function ? take(&w, QUERIES * WHOLE_VECTORS(p->width)) : 0;
    w.loaded_v = k->parts.second_load.function ? take(&w, QUERIES * WHOLE_VECTORS(p->value_width)) : 0;
    if (!w.loaded_k) w.k = operand(&w, &p->k);
    if (!w.loaded_v) w.v = operand(&w, &p->v);
    return w;
}

/* Fills `to` with the tile's keys or values. The columns of a load are what is adjacent in memory. */
SG_LOCAL matrix load_keys(const sweep *w, const sg_part *load, const sg_heads *heads, sg_int width, real *to) {
    const int lies_along_keys = heads->down == 1;
    const sg_int pitch = lies_along_keys ? QUERIES : WHOLE_VECTORS(width);
    const sg_block block = lies_along_keys ? (sg_block){to, 0, pitch, w->head * width, 1, 0, width, 1, w->key, w->keys, 0}
                                           : (sg_block){to, 0, pitch, w->head * w->p->keys + w->key, 1, 0, w->keys, 1, 0, width, 0};
    sg_run_block(load, &block);
    return lies_along_keys ? (matrix){to, 1, pitch} : (matrix){to, pitch, 1};
}

SG_INLINE matrix tile_keys(const sweep *w) {
    return w->loaded_k ? load_keys(w, &w->kernel->parts.load, &w->p->k, w->p->width, w->loaded_k) : from_row(w->k, w->key);
}

SG_INLINE matrix tile_values(const sweep *w) {
    if (!w->loaded_v) return from_row(w->v, w->key);
    return load_keys(w, &w->kernel->parts.second_load, &w->p->v, w->p->value_width, w->loaded_v);
}

/* The block's rows of `from`, as [column][query]. */
SG_LOCAL void take_queries(const sweep *w, real *to, matrix from, sg_int columns) {
    if (w->queries % LANES)
        for (sg_int r = 0; r < columns; r++) AT(to + r * QUERIES + w->queries / LANES * LANES) = (vec){0};
    copy_matrix(by_queries(to), transposed(from_row(from, w->query)), columns, w->queries);
}

SG_INLINE void scale_all(real *values, sg_int count, real factor) {
    for (sg_int i = 0; i < count; i += LANES) AT(values + i) *= factor;
}

SG_LOCAL void start_queries(sweep *w, sg_int block) {
    w->query = block * QUERIES;
    w->queries = SG_MIN(QUERIES, w->p->queries - w->query);
    w->key = w->keys = 0;
    take_queries(w, w->q, operand(w, &w->p->q), w->p->width);
    for (sg_int r = 0; r < w->p->width; r++) scale_all(w->q + r * QUERIES, w->queries, *(const real *)w->kernel->parts.entry.args[0]);
}

/* Fills a tile with a term as [query][key], up to a whole vector with `filler`. */
SG_LOCAL void load_term(const sweep *w, const sg_part *part, real *tile, sg_int rows, real filler) {
    const sg_block block = {tile, 0, QUERIES, w->head * w->p->queries + w->query, 1, 0, rows, 1, w->key, w->keys, 0};
    sg_run_block(part, &block);
    for (sg_int c = w->keys; c < WHOLE_VECTORS(w->keys); c++)
        for (sg_int r = 0; r < rows; r++) tile[r * QUERIES + c] = filler;
}

SG_INLINE sg_int count_nonzero(const real *tile, sg_int rows, sg_int keys) {
    vec counts = {0};
    for (const real *line = tile; line < tile + rows * QUERIES; line += QUERIES) {
        vec own = {0};
        for (sg_int c = 0; c < keys; c += LANES) own += CHOOSE(AT(line + c) != 0, repeated(1), (vec){0});
        counts += own;
    }
    return (sg_int)sum_of_lanes(counts);
}

/* Whether the bias in the spare tile puts every score `gap` below its query's largest. */
SG_INLINE int is_fully_masked(const sweep *w, sg_int rows, real gap) {
    words above = {0};
    for (sg_int r = 0; r < w->queries; r++) {
        const real *const bias = w->spare + (rows > 1 ? r * QUERIES : 0);
        for (sg_int c = 0; c < w->keys; c += LANES) above |= ~MASK(AT(bias + c) + gap < w->largest[r]);
        if (!r && any_lane(above)) return 0;
    }
    return !any_lane(above);
}

/* Leaves the last keys to the next tile if their term in the spare row is at most `hidden`. This tile then tends to need
 * no mask, and that one to be skipped. */
SG_INLINE void end_before_padding(sweep *w, real hidden) {
    sg_int used = w->keys;
    while (used && w->spare[used - 1] <= hidden) used--;
    if (used) w->keys = used;
}

/* From the spare tile. A single row serves all queries. */
SG_INLINE void transpose_term(const sweep *w, real *tile, sg_int rows) {
    if (rows > 1) copy_matrix(by_queries(tile), transposed(by_queries(w->spare)), w->keys, rows);
    else for (sg_int key = 0; key < w->keys; key++) EACH_QUERY(w, c) AT(tile + key * QUERIES + c) = repeated(w->spare[key]);
}

/* Loads the masks, unless they leave every weight of the tile at zero. */
SG_LOCAL int load_terms(sweep *w) {
    const sg_attention *const p = w->p;
    const sg_int rows = p->masks_keys_only ? 1 : w->queries;
    sg_int seen = rows * w->keys;
    if (w->visible) {
        load_term(w, &p->visible, w->spare, rows, 0);
        seen = count_nonzero(w->spare, rows, w->keys);
        if (seen && rows == 1 && !w->bias) end_before_padding(w, 0);
    }
    if (!seen && !w->bias) return 0;
    w->hides = w->is_masked = seen < rows * w->keys;
    if (w->hides) transpose_term(w, w->visible, rows);
    if (w->bias) {
        load_term(w, &p->bias, w->spare, rows, EXCLUDED);
        if (is_fully_masked(w, rows, seen ? SURE_GAP : 1000)) return 0;
        if (rows == 1) end_before_padding(w, -SURE_GAP);
        w->is_masked |= rows > 1 || count_nonzero(w->spare, 1, w->keys) > WHOLE_VECTORS(w->keys) - w->keys;
        if (w->is_masked) transpose_term(w, w->bias, rows);
    }
    if (w->factor) {
        load_term(w, &p->factor, w->spare, w->queries, 0);
        transpose_term(w, w->factor, w->queries);
    }
    return 1;
}

SG_INLINE void mask_scores(const sweep *w, sg_int at) {
    vec s = AT(w->scores + at);
    if (w->hides) s = CHOOSE(AT(w->visible + at) != 0, s, repeated(w->bias ? 0 : EXCLUDED));
    if (w->bias) s = CHOOSE(AT(w->bias + at) == EXCLUDED, repeated(EXCLUDED), s + AT(w->bias + at));
    AT(w->scores + at) = s;
}

/* Goes on to the next block of keys that matters, and computes its masked scores. */
SG_LOCAL int next_scores(sweep *w) {
    const sg_attention *const p = w->p;
    const sg_int end = p->causal ? SG_MIN(p->keys, w->query + w->queries) : p->keys;
    do {
        w->key += w->keys;
        if (w->key >= end) return 0;
        w->keys = SG_MIN(QUERIES, end - w->key);
    } while (!load_terms(w));
    w->block_k = tile_keys(w);
    multiply_matrices(by_queries(w->scores), w->block_k, by_queries(w->q), w->keys, p->width, w->queries, 0);
    for (sg_int at = 0; at < w->keys * QUERIES && w->is_masked; at += QUERIES) EACH_QUERY(w, c) mask_scores(w, at + c);
    if (p->causal && w->key + w->keys > w->query + 1) {
        vec lane;
        for (sg_int i = 0; i < LANES; i++) LANE(lane, i) = i;
        for (sg_int r = 0; r < w->keys; r++)
            for (sg_int c = 0, first = w->key + r - w->query; c < first; c += LANES) {
                real *const s = w->scores + r * QUERIES + c;
                AT(s) = CHOOSE(lane < (real)(first - c), repeated(EXCLUDED), AT(s));
            }
    }
    return 1;
}

/* Turns scores into weights under the largest score so far, and brings the sums and the results so far under it too. */
SG_LOCAL void fold_scores(const sweep *w, real *totals, real *results) {
    const sg_int size = w->keys * QUERIES;
    EACH_QUERY(w, c) {
        real *const s = w->scores + c;
        const vec before = AT(w->largest + c);
        vec largest = before, other = before, total = {0};
        for (sg_int at = 0; at < size; at += QUERIES) { /* Two chains, since each step waits for the last. */
            const vec next = larger(AT(s + at), other);
            other = largest;
            largest = next;
        }
        largest = larger(other, largest);
        for (sg_int at = 0; at < size; at += QUERIES) {
            const vec weight = exp_nonpositive(AT(s + at) - largest);
            AT(s + at) = weight;
            total += weight;
        }
        for (sg_int at = 0; at < size && w->factor; at += QUERIES) AT(s + at) *= AT(w->factor + at + c);
        const vec shrink = exp_nonpositive(before - largest);
        AT(w->largest + c) = largest;
        AT(totals + c) = AT(totals + c) * shrink + total;
        for (sg_int r = 0; r < w->p->value_width; r++) AT(results + r * QUERIES + c) *= shrink;
    }
}

/* results += keys' weights, where the rows of `keys` are the tile's. They are searched for a NaN only if `in_doubt`. */
SG_LOCAL void add_keys(const sweep *w, real *results, matrix keys, sg_int width, real *weights, int in_doubt) {
    if (in_doubt && !is_finite(keys, w->keys, width))
        add_weighted(by_queries(results), transposed(keys), by_queries(weights), width, w->keys, w->queries, 0);
    else
        multiply_matrices(by_queries(results), transposed(keys), by_queries(weights), width, w->keys, w->queries, 1);
}

SG_INLINE int has_mask(const sweep *w) { return w->p->causal || w->visible || w->bias || w->factor; }

/* Sums the weighted values over all keys, starting from the largest scores that the sweep holds. */
SG_LOCAL void sum_values(sweep *w, real *totals, real *results, int in_doubt) {
    const sg_attention *const p = w->p;
    w->key = w->keys = 0;
    EACH_QUERY(w, c) {
        AT(totals + c) = (vec){0};
        for (sg_int r = 0; r < p->value_width; r++) AT(results + r * QUERIES + c) = (vec){0};
    }
    while (next_scores(w)) {
        fold_scores(w, totals, results);
        add_keys(w, results, tile_values(w), p->value_width, w->scores, in_doubt);
    }
}

SG_INLINE int has_finite_results(const sweep *w, real *results) {
    words spoilt = {0};
    EACH_QUERY(w, c) {
        words own = {0};
        for (sg_int r = 0; r < w->p->value_width; r++) own |= MASK(AT(results + r * QUERIES + c) * 0 != 0);
        spoilt |= own & first_lanes(w->queries - c);
    }
    return !any_lane(spoilt);
}

static void attention_task(const sg_kernel *kernel, sg_int task, sg_int thread) {
    const sg_attention *const p = kernel->params;
    const sg_int items = p->heads * p->blocks;
    for (sg_int item = items * task / p->tasks; item < items * (task + 1) / p->tasks; item++) {
        sweep w = start_sweep(kernel, item / p->blocks, thread);
        real *const totals = take(&w, QUERIES);
        real *const results = take(&w, p->value_width * QUERIES);
        const matrix kept = operand(&w, &p->kept);
        start_queries(&w, item % p->blocks);
        EACH_QUERY(&w, c) AT(w.largest + c) = repeated(LOWEST);
        sum_values(&w, totals, results, 0);
        /* A NaN may have come from a masked value. The results are fewer to search than the values. */
        if (has_mask(&w) && !has_finite_results(&w, results)) sum_values(&w, totals, results, 1);
        EACH_QUERY(&w, c) {
            const vec total = AT(totals + c);
            words zeros = {0};
            if (p->guard) zeros = p->guard == SG_GUARD_NAN_ROWS ? ~MASK(total > 0) : MASK(total == 0);
            const vec inverse = CHOOSE(zeros, (vec){0}, 1 / total);
            AT(totals + c) = inverse;
            for (real *y = results + c; y < results + p->value_width * QUERIES; y += QUERIES) AT(y) = CHOOSE(zeros, inverse, AT(y) * inverse);
        }
        const matrix y = operand(&w, &p->y);
        if (y.data) copy_matrix(from_row(y, w.query), transposed(by_queries(results)), w.queries, p->value_width);
        for (sg_int i = 0; i < w.queries && kept.data; i++) {
            real *const pair = from_row(kept, w.query + i).data;
            pair[0] = w.largest[i];
            pair[kept.across] = totals[i];
        }
    }
}

SG_EXPORT void sg_run_attention(const sg_kernel *k, const sg_runner *runner) {
    runner->parallel(k, attention_task, ((const sg_attention *)k->params)->tasks);
}
