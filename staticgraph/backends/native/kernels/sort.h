/* sort.h: the places of the first elements of each row in sorted order. args: the keys and the result, both dense. */
#include "kernel.h"

typedef struct {
    real key;
    sg_i64 place;
} item;

/* Strictly. A NaN is the largest. */
SG_INLINE int is_before(real a, real b, int descending) {
    const real low = descending ? b : a, high = descending ? a : b;
    return !(low >= high) & (low == low);
}

#ifdef SG_PORTABLE
#define SG_FIRST_RUN 4
#else
#define SG_FIRST_RUN 64
#endif

/* Each item goes behind as many as come before it. Unlike a merge, that count vectorizes. */
SG_INLINE void sort_by_counting(const item *from, item *to, sg_i32 count, int descending) {
    real keys[SG_FIRST_RUN];
    sg_i32 ranks[SG_FIRST_RUN];
    for (sg_i32 i = 0; i < count; i++) {
        keys[i] = from[i].key;
        ranks[i] = 0;
    }
    for (sg_i32 j = 0; j < count; j++) {
        const real other = keys[j];
        SG_VECTORIZE
        for (sg_i32 i = 0; i < count; i++)
            ranks[i] += is_before(other, keys[i], descending) | ((j < i) & !is_before(keys[i], other, descending));
    }
    for (sg_i32 i = 0; i < count; i++) to[ranks[i]] = from[i];
}

/* A merge sort from the bottom up, which keeps equal keys in their order. It returns the half that has the result. */
SG_INLINE item *merge_all(item *items, item *spare, sg_int count, int descending) {
    for (sg_int start = 0; start < count; start += SG_FIRST_RUN)
        sort_by_counting(items + start, spare + start, (sg_i32)SG_MIN(SG_FIRST_RUN, count - start), descending);
    item *from = spare;
    item *to = items;
    for (sg_int run = SG_FIRST_RUN; run < count; run *= 2) {
        for (sg_int start = 0; start < count; start += 2 * run) {
            const sg_int middle = SG_MIN(start + run, count), end = SG_MIN(start + 2 * run, count);
            sg_int left = start, right = middle, at = start;
            while (left < middle && right < end) {
                /* Without a branch, which no processor could predict. */
                const sg_int overtakes = is_before(from[right].key, from[left].key, descending);
                to[at++] = from[left + ((right - left) & -overtakes)];
                right += overtakes;
                left += 1 - overtakes;
            }
            while (left < middle) to[at++] = from[left++];
            while (right < end) to[at++] = from[right++];
        }
        item *const merged = to;
        to = from;
        from = merged;
    }
    return from;
}

/* Whenever the list is full it is sorted and truncated, and from then on only keys before its last one join it. */
SG_INLINE void sort_row(const sg_sort *p, const real *keys, sg_i64 *places, item *scratch, int descending) {
    item *list = scratch;
    sg_int held = 0;
    for (sg_int at = 0; at < p->length;) {
        const int is_truncated = held > 0;
        const real last = is_truncated ? list[held - 1].key : 0;
        for (; at < p->length && held < p->capacity; at++)
            if (!is_truncated || is_before(keys[at], last, descending)) list[held++] = (item){keys[at], at};
        list = merge_all(list, list == scratch ? scratch + p->capacity : scratch, held, descending);
        held = p->count;
    }
    for (sg_int at = 0; at < p->count; at++) places[at] = list[at].place;
}

static void sort_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_sort *const p = k->params;
    item *const scratch = (item *)(k->scratch + thread * k->scratch_pitch);
    for (sg_int row = p->rows * task / p->tasks; row < p->rows * (task + 1) / p->tasks; row++) {
        const real *const keys = (const real *)k->parts.entry.args[0] + row * p->length;
        sg_i64 *const places = (sg_i64 *)k->parts.entry.args[1] + row * p->count;
        if (p->descending) sort_row(p, keys, places, scratch, 1);
        else sort_row(p, keys, places, scratch, 0);
    }
}

SG_EXPORT void sg_run_sort(const sg_kernel *k, const sg_runner *runner) {
    runner->parallel(k, sort_task, ((const sg_sort *)k->params)->tasks);
}
