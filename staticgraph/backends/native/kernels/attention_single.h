/* attention_single.h: attention for one query, as in decoding. It means what attention.h does, but its vectors run along
 * the width for the products and along the keys for the softmax. Rows of k and v must be whole, adjacent vectors. */
#include "attention.h"

#define LINE_VALUES (SG_LINE_BYTES / (sg_int)sizeof(real))
#define KEYS_AHEAD 8

/* Turns the terms of a block of keys into the query's scores. It returns 0 if all are hidden. The weights of a model
 * have pushed its keys and values out of the cache, so it prefetches both. */
SG_INLINE int single_scores(sweep *w) {
    const sg_attention *const p = w->p;
    if (w->visible) {
        load_term(w, &p->visible, 0);
        if (!w->bias && !count_visible(w)) return 0;
        sg_memcpy(w->visible, w->spare, w->keys * sizeof(real));
    }
    if (w->bias) load_term(w, &p->bias, EXCLUDED);
    const matrix k = tile_keys(w);
    for (sg_int key = 0; key < WHOLE_VECTORS(w->keys); key++) {
        const int is_excluded = key >= w->keys || (w->bias && w->spare[key] == EXCLUDED);
        const int is_seen = !is_excluded && (!w->visible || w->visible[key] != 0);
        for (sg_int c = 0; is_seen && !w->loaded_v && c < p->value_width; c += LINE_VALUES)
            SG_PREFETCH(w->v.data + (w->key + key) * w->v.down + c);
        for (sg_int c = 0; is_seen && c < p->width; c += LINE_VALUES) SG_PREFETCH(k.data + (key + KEYS_AHEAD) * k.down + c);
        vec sum = {0};
        for (sg_int c = 0; is_seen && c < p->width; c += LANES) sum += AT(k.data + key * k.down + c) * AT(w->q + c);
        w->scores[key] = is_excluded || !(is_seen || w->bias) ? EXCLUDED : sum_of_lanes(sum) + (w->bias ? w->spare[key] : 0);
    }
    return 1;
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
        for (; w.key < end; w.key += w.keys) {
            w.keys = SG_MIN(QUERIES, end - w.key);
            if (!single_scores(&w)) continue;
            const real before = largest;
            for (sg_int key = 0; key < w.keys; key++) largest = w.scores[key] > largest ? w.scores[key] : largest;
            vec weights = {0};
            for (sg_int key = 0; key < w.keys; key += LANES) weights += AT(w.scores + key) = exp_nonpositive(AT(w.scores + key) - largest);
            const vec shrink = exp_nonpositive(repeated(before - largest));
            total = total * LANE(shrink, 0) + sum_of_lanes(weights);
            const matrix v = tile_values(&w);
            const int skips_zeros = has_mask(&w);
            for (sg_int c = 0; c < p->value_width; c += LANES) AT(result + c) *= shrink;
            for (sg_int key = 0; key < w.keys; key++) {
                const real weight = w.scores[key], *const row = v.data + key * v.down;
                if (weight != 0 || !skips_zeros)
                    for (sg_int c = 0; c < p->value_width; c += LANES) AT(result + c) += weight * AT(row + c);
            }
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
