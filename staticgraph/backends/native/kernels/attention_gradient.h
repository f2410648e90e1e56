/* attention_gradient.h: the backward pass of attention.h.
 *
 * A task sums the gradients of k and v over its blocks of queries, in rows of whole vectors. With too few heads for the
 * threads, several tasks split a head, and their sums are added afterwards, in order. */
#include "attention.h"

SG_INLINE sg_int pitch_of_sums(const sg_attention *p) { return WHOLE_VECTORS(p->width) + WHOLE_VECTORS(p->value_width); }

SG_LOCAL void store_sums(const sweep *w, real *sums) {
    const sg_attention *const p = w->p;
    const matrix gk = operand(w, &p->gk), gv = operand(w, &p->gv);
    if (gk.data) copy_matrix(gk, (matrix){sums, pitch_of_sums(p), 1}, p->keys, p->width);
    if (gv.data) copy_matrix(gv, (matrix){sums + WHOLE_VECTORS(p->width), pitch_of_sums(p), 1}, p->keys, p->value_width);
}

/* From scores to the weights as they were used, and from the gradient of those to that of the scores. Both are zero for
 * a masked key, whatever its value holds, and for a query whose inverse is zero. */
SG_INLINE void weigh(const sweep *w, real *gradients, const real *inverses, const real *means, const int has_factor) {
    const vec zero = {0};
    real *const scores = w->scores;
    const sg_int size = w->keys * QUERIES;
    EACH_QUERY(w, c) {
        const vec largest = AT(w->largest + c), inverse = AT(inverses + c), mean = AT(means + c);
        const words is_used = MASK(inverse != 0);
        for (sg_int at = c; at < size; at += QUERIES) {
            const vec power = exp_nonpositive(AT(scores + at) - largest), weight = power * inverse;
            const vec factor = has_factor ? AT(w->factor + at) : repeated(1);
            const vec gradient = has_factor ? CHOOSE(factor != 0, AT(gradients + at) * factor, zero) : AT(gradients + at);
            const words counts = MASK(power != 0) & is_used;
            AT(scores + at) = blend(counts, weight * factor, zero);
            AT(gradients + at) = blend(counts, weight * (gradient - mean), zero);
        }
    }
}

/* sums += weights rows, where `rows` has one for each query. */
SG_INLINE void add_queries(const sweep *w, matrix sums, real *weights, matrix rows, sg_int width, int are_finite) {
    if (are_finite) multiply_matrices(sums, by_queries(weights), rows, w->keys, w->queries, width, 1);
    else add_weighted(sums, by_queries(weights), rows, w->keys, w->queries, width, 1);
}

SG_LOCAL void add_block(sweep w, sg_int block, real *sums, int doubts_keys) {
    const sg_attention *const p = w.p;
    const sg_int pitch = pitch_of_sums(p), v_first = WHOLE_VECTORS(p->width);
    real *const gradients = w.spare;
    real *const inverses = take(&w, QUERIES);
    real *const means = take(&w, QUERIES);
    real *const gy = take(&w, p->value_width * QUERIES);
    real *const gq = take(&w, SG_MAX(p->width, p->value_width) * QUERIES);
    real *const rows = take(&w, QUERIES * pitch); /* q and gy side by side, as the sums lie. */
    const matrix kept = operand(&w, &p->kept), gbias = operand(&w, &p->gbias);
    const matrix q_rows = {rows, pitch, 1}, gy_rows = {rows + v_first, pitch, 1};
    start_queries(&w, block);
    take_queries(&w, w.largest, kept, 1);
    take_queries(&w, inverses, (matrix){kept.data + kept.across, kept.down, 0}, 1);
    take_queries(&w, gy, operand(&w, &p->gy), p->value_width);
    take_queries(&w, gq, operand(&w, &p->y), p->value_width);
    EACH_QUERY(&w, c) {
        vec mean = {0}; /* Of the gradients of a query's weights, under those weights. */
        for (sg_int r = 0; r < p->value_width; r++) mean += AT(gy + r * QUERIES + c) * AT(gq + r * QUERIES + c);
        AT(means + c) = mean;
        if (has_mask(&w) && any_lane(MASK(mean != mean))) { /* A query that the loss does not use keeps its NaN to itself. */
            words is_used = {0};
            for (sg_int r = 0; r < p->value_width; r++) is_used |= MASK(AT(gy + r * QUERIES + c) != 0);
            AT(inverses + c) = blend(is_used, AT(inverses + c), (vec){0});
        }
        for (sg_int r = 0; r < p->width; r++) AT(gq + r * QUERIES + c) = (vec){0};
    }
    copy_matrix(q_rows, transposed(by_queries(w.q)), w.queries, p->width);
    copy_matrix(gy_rows, from_row(operand(&w, &p->gy), w.query), w.queries, p->value_width);
    const int has_finite_q = !has_mask(&w) || is_finite(q_rows, w.queries, p->width);
    const int has_finite_gy = !has_mask(&w) || is_finite(gy_rows, w.queries, p->value_width);
    real zero = 0;
    if (gbias.data) copy_matrix(from_row(gbias, w.query), (matrix){&zero, 0, 0}, w.queries, p->keys);

    while (next_scores(&w)) {
        multiply_matrices(by_queries(gradients), tile_values(&w), by_queries(gy), w.keys, p->value_width, w.queries, 0);
        if (w.factor) weigh(&w, gradients, inverses, means, 1);
        else weigh(&w, gradients, inverses, means, 0);
        if (gbias.data) copy_matrix(from_row(transposed(from_row(gbias, w.query)), w.key), by_queries(gradients), w.keys, w.queries);
        for (sg_int at = 0; at < w.keys * QUERIES && w.hides; at += QUERIES)
            EACH_QUERY(&w, c) AT(gradients + at + c) = CHOOSE(AT(w.visible + at + c) != 0, AT(gradients + at + c), (vec){0});
        const matrix gk = {sums + w.key * pitch, pitch, 1}, gv = {gk.data + v_first, pitch, 1};
        if (p->gv.arg >= 0) add_queries(&w, gv, w.scores, gy_rows, p->value_width, has_finite_gy);
        if (p->gk.arg >= 0) add_queries(&w, gk, gradients, q_rows, p->width, has_finite_q);
        if (p->gq.arg >= 0) add_keys(&w, gq, w.block_k, p->width, gradients, doubts_keys);
    }
    if (p->gq.arg < 0) return;
    for (sg_int r = 0; r < p->width; r++) scale_all(gq + r * QUERIES, w.queries, *(const real *)w.kernel->parts.entry.args[0]);
    copy_matrix(from_row(operand(&w, &p->gq), w.query), transposed(by_queries(gq)), w.queries, p->width);
}

static void attention_gradient_task(const sg_kernel *kernel, sg_int task, sg_int thread) {
    const sg_attention *const p = kernel->params;
    const sg_int items = p->heads * p->splits, size = p->keys * pitch_of_sums(p);
    for (sg_int item = items * task / p->tasks; item < items * (task + 1) / p->tasks; item++) {
        sweep w = start_sweep(kernel, item / p->splits, thread);
        real *const sums = p->splits > 1 ? (real *)kernel->workspace + item * size : take(&w, size);
        for (sg_int i = 0; i < size; i += LANES) AT(sums + i) = (vec){0};
        const int doubts_keys = has_mask(&w) && (w.loaded_k || !is_finite(w.k, p->keys, p->width));
        for (sg_int block = item % p->splits; block < p->blocks; block += p->splits) add_block(w, block, sums, doubts_keys);
        if (p->splits == 1) store_sums(&w, sums);
    }
}

static void attention_sums_task(const sg_kernel *kernel, sg_int head, sg_int thread) {
    const sg_attention *const p = kernel->params;
    const sg_int size = p->keys * pitch_of_sums(p);
    real *const sums = (real *)kernel->workspace + head * p->splits * size;
    for (sg_int i = 0; i < size; i += LANES)
        for (sg_int split = 1; split < p->splits; split++) AT(sums + i) += AT(sums + split * size + i);
    const sweep w = start_sweep(kernel, head, thread);
    store_sums(&w, sums);
}

SG_EXPORT void sg_run_attention_gradient(const sg_kernel *k, const sg_runner *runner) {
    const sg_attention *const p = k->params;
    runner->parallel(k, attention_gradient_task, p->tasks);
    if (p->splits > 1) runner->parallel(k, attention_sums_task, p->heads);
}
