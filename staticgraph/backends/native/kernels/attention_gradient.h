/* attention_gradient.h: the backward pass of attention.h.
 *
 * A task sums the gradients of k and v over its blocks of queries, in rows of whole vectors. With too few heads for the
 * threads, several tasks share a head, and their sums are added afterwards, in order. */
#include "attention.h"

SG_INLINE sg_int pitch_of_sums(const sg_attention *p) { return WHOLE_VECTORS(p->width) + WHOLE_VECTORS(p->value_width); }

SG_LOCAL void store_sums(const sweep *w, real *sums) {
    const sg_attention *const p = w->p;
    const matrix gk = operand(w, &p->gk), gv = operand(w, &p->gv);
    if (gk.data) copy_matrix(gk, (matrix){sums, pitch_of_sums(p), 1}, p->keys, p->width);
    if (gv.data) copy_matrix(gv, (matrix){sums + WHOLE_VECTORS(p->width), pitch_of_sums(p), 1}, p->keys, p->value_width);
}

/* From scores to the weights as they were used, and from the gradient of those to that of the scores. */
SG_LOCAL void weigh(const sweep *w, real *slopes, const real *inverses, const real *means) {
    EACH_QUERY(w, c) {
        const vec largest = AT(w->largest + c), inverse = AT(inverses + c), mean = AT(means + c);
        if (w->factor)
            for (sg_int at = c; at < w->keys * QUERIES; at += QUERIES) {
                const vec weight = decay(AT(w->scores + at) - largest) * inverse, factor = AT(w->factor + at);
                AT(w->scores + at) = weight * factor, AT(slopes + at) = weight * (AT(slopes + at) * factor - mean);
            }
        else
            for (sg_int at = c; at < w->keys * QUERIES; at += QUERIES) {
                const vec weight = decay(AT(w->scores + at) - largest) * inverse;
                AT(w->scores + at) = weight, AT(slopes + at) = weight * (AT(slopes + at) - mean);
            }
    }
}

SG_LOCAL void add_block(sweep w, sg_int block, real *sums) {
    const sg_attention *const p = w.p;
    const sg_int pitch = pitch_of_sums(p), v_first = WHOLE_VECTORS(p->width);
    real *const slopes = w.spare, *const inverses = take(&w, QUERIES), *const means = take(&w, QUERIES);
    real *const gy = take(&w, p->value_width * QUERIES), *const gq = take(&w, SG_MAX(p->width, p->value_width) * QUERIES);
    real *const rows = take(&w, QUERIES * pitch); /* q and gy side by side, as the sums lie. */
    const matrix k = operand(&w, &p->k), v = operand(&w, &p->v), kept = operand(&w, &p->kept), gbias = operand(&w, &p->gbias);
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
        for (sg_int r = 0; r < p->width; r++) AT(gq + r * QUERIES + c) = (vec){0};
    }
    copy_matrix(q_rows, turned(by_queries(w.q)), w.queries, p->width);
    copy_matrix(gy_rows, from_row(operand(&w, &p->gy), w.query), w.queries, p->value_width);
    real zero = 0;
    if (gbias.data) copy_matrix(from_row(gbias, w.query), (matrix){&zero, 0, 0}, w.queries, p->keys);

    while (next_scores(&w, k)) {
        multiply_matrices(by_queries(slopes), from_row(v, w.key), by_queries(gy), w.keys, p->value_width, w.queries, 0);
        weigh(&w, slopes, inverses, means);
        if (gbias.data) copy_matrix(from_row(turned(from_row(gbias, w.query)), w.key), by_queries(slopes), w.keys, w.queries);
        for (sg_int at = 0; at < w.keys * QUERIES && w.hides; at += QUERIES)
            EACH_QUERY(&w, c) AT(slopes + at + c) = CHOOSE(AT(w.visible + at + c) != 0, AT(slopes + at + c), (vec){0});
        const matrix gk = {sums + w.key * pitch, pitch, 1}, gv = {gk.data + v_first, pitch, 1};
        if (p->gv.arg >= 0) multiply_matrices(gv, by_queries(w.scores), gy_rows, w.keys, w.queries, p->value_width, 1);
        if (p->gk.arg >= 0) multiply_matrices(gk, by_queries(slopes), q_rows, w.keys, w.queries, p->width, 1);
        if (p->gq.arg >= 0) multiply_matrices(by_queries(gq), turned(from_row(k, w.key)), by_queries(slopes), p->width, w.keys, w.queries, 1);
    }
    if (p->gq.arg < 0) return;
    for (sg_int r = 0; r < p->width; r++) scale_all(gq + r * QUERIES, w.queries, *(const real *)w.kernel->parts.entry.args[0]);
    copy_matrix(from_row(operand(&w, &p->gq), w.query), turned(by_queries(gq)), w.queries, p->width);
}

static void attention_gradient_task(const sg_kernel *kernel, sg_int task, sg_int thread) {
    const sg_attention *const p = kernel->params;
    const sg_int items = p->heads * p->shares, size = p->keys * pitch_of_sums(p);
    for (sg_int item = items * task / p->tasks; item < items * (task + 1) / p->tasks; item++) {
        sweep w = start_sweep(kernel, item / p->shares, thread);
        real *const sums = p->shares > 1 ? (real *)kernel->workspace + item * size : take(&w, size);
        for (sg_int i = 0; i < size; i += LANES) AT(sums + i) = (vec){0};
        for (sg_int block = item % p->shares; block < p->blocks; block += p->shares) add_block(w, block, sums);
        if (p->shares == 1) store_sums(&w, sums);
    }
}

static void attention_sums_task(const sg_kernel *kernel, sg_int head, sg_int thread) {
    const sg_attention *const p = kernel->params;
    const sg_int size = p->keys * pitch_of_sums(p);
    real *const sums = (real *)kernel->workspace + head * p->shares * size;
    for (sg_int i = 0; i < size; i += LANES)
        for (sg_int share = 1; share < p->shares; share++) AT(sums + i) += AT(sums + share * size + i);
    const sweep w = start_sweep(kernel, head, thread);
    store_sums(&w, sums);
}

SG_EXPORT void sg_run_attention_gradient(const sg_kernel *k, const sg_runner *runner) {
    const sg_attention *const p = k->params;
    runner->parallel(k, attention_gradient_task, p->tasks);
    if (p->shares > 1) runner->parallel(k, attention_sums_task, p->heads);
}
