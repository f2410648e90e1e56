/* attention_single.h: attention for one query, as in decoding. It means what attention.h does, but its vectors run along
 * the width for the products and along the keys for the softmax. Rows of k and v must be whole, adjacent vectors. */
#include "attention.h"

#define KEYS_AT_ONCE 4
#define MOST_SUMS 8 /* Vectors of the result that stay in registers. */

/* Returns the number of keys of the block up to the last one that counts. */
SG_INLINE sg_int load_single_terms(sweep *w) {
    const sg_attention *const p = w->p;
    sg_int used = w->keys;
    w->hides = w->visible != 0;
    if (w->visible) load_term(w, &p->visible, w->visible, 1, 0);
    if (w->bias) {
        load_term(w, &p->bias, w->bias, 1, EXCLUDED);
        while (used && w->bias[used - 1] == EXCLUDED) used--;
    } else if (w->visible) {
        if (!count_nonzero(w->visible, 1, used)) return 0;
        while (w->visible[used - 1] == 0) used--;
    }
    return used;
}

SG_INLINE void single_scores(const sweep *w) {
    const sg_attention *const p = w->p;
    const matrix k = tile_keys(w);
    for (sg_int key = 0; key < w->keys; key += KEYS_AT_ONCE) {
        const real *rows[KEYS_AT_ONCE];
        vec sums[KEYS_AT_ONCE] = {0};
        UNROLLED for (int i = 0; i < KEYS_AT_ONCE; i++) rows[i] = k.data + SG_MIN(key + i, w->keys - 1) * k.down;
        for (sg_int c = 0; c < p->width; c += LANES)
            UNROLLED for (int i = 0; i < KEYS_AT_ONCE; i++) sums[i] += AT(rows[i] + c) * AT(w->q + c);
        UNROLLED for (int i = 0; i < KEYS_AT_ONCE; i++) w->scores[key + i] = sum_of_lanes(sums[i]);
    }
    for (sg_int key = 0; key < w->keys; key += LANES) mask_scores(w, key);
    for (sg_int key = w->keys; key < WHOLE_VECTORS(w->keys); key++) w->scores[key] = EXCLUDED;
}

/* A weight of zero under a mask takes nothing, not even from a NaN. */
SG_INLINE void add_values(const sweep *w, real *result, matrix v, vec shrink, const int vectors) {
    const int skips_zeros = has_mask(w);
    vec sums[MOST_SUMS];
    UNROLLED for (int j = 0; j < vectors; j++) sums[j] = AT(result + j * LANES) * shrink;
    for (sg_int key = 0; key < w->keys; key++)
        if (w->scores[key] != 0 || !skips_zeros)
            UNROLLED for (int j = 0; j < vectors; j++) sums[j] += w->scores[key] * AT(v.data + key * v.down + j * LANES);
    UNROLLED for (int j = 0; j < vectors; j++) AT(result + j * LANES) = sums[j];
}

static void single_task(const sg_kernel *kernel, sg_int task, sg_int thread) {
    const sg_attention *const p = kernel->params;
    for (sg_int head = p->heads * task / p->tasks; head < p->heads * (task + 1) / p->tasks; head++) {
        sweep w = start_sweep(kernel, head, thread);
        real *const result = take(&w, p->value_width), largest = LOWEST, total = 0;
        const sg_int end = p->causal ? SG_MIN(p->keys, 1) : p->keys;
        w.queries = 1;
        copy_matrix(by_queries(w.q), operand(&w, &p->q), 1, p->width);
        scale_all(w.q, p->width, *(const real *)kernel->parts.entry.args[0]);
        for (sg_int c = 0; c < p->value_width; c += LANES) AT(result + c) = (vec){0};
        for (; w.key < end; w.key += QUERIES) {
            w.keys = SG_MIN(QUERIES, end - w.key);
            if (!(w.keys = load_single_terms(&w))) continue;
            single_scores(&w);
            const real before = largest;
            vec most = repeated(largest), weights = {0};
            for (sg_int key = 0; key < w.keys; key += LANES) most = larger(AT(w.scores + key), most);
            for (sg_int i = 0; i < LANES; i++) largest = SG_MAX(LANE(most, i), largest);
            for (sg_int key = 0; key < w.keys; key += LANES) weights += AT(w.scores + key) = exp_nonpositive(AT(w.scores + key) - largest);
            const vec shrink = exp_nonpositive(repeated(before - largest));
            total = total * LANE(shrink, 0) + sum_of_lanes(weights);
            const matrix v = tile_values(&w);
            sg_int c = 0;
            UNROLLED for (int halved = 0; halved < 4; halved++)
                for (const int vectors = MOST_SUMS >> halved; c + vectors * LANES <= p->value_width; c += vectors * LANES)
                    add_values(&w, result + c, shifted(v, c), shrink, vectors);
        }
        const int is_zero = p->guard && (p->guard == SG_GUARD_NAN_ROWS ? !(total > 0) : total == 0);
        for (sg_int c = 0; c < p->value_width; c += LANES) AT(result + c) *= 1 / total;
        if (is_zero) sg_memset(result, 0, p->value_width * sizeof(real));
        copy_matrix(operand(&w, &p->y), by_queries(result), 1, p->value_width);
    }
}

SG_EXPORT void sg_run_attention_single(const sg_kernel *k, const sg_runner *runner) {
    runner->parallel(k, single_task, ((const sg_attention *)k->params)->tasks);
}
