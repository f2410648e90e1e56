/* scatter.cuh: y[index[i], j] += x[i, j] without atomics, and its kin. It follows prelude.cuh.
 * Entry i has the key index[i] * entries + i. Keys are distinct, so each one's sorted place is a count of smaller keys. */

/* How many of the sorted keys are below this one. */
SG_INLINE sg_i64 sg_keys_below(const sg_i64 *keys, sg_i64 count, sg_i64 key) {
    sg_i64 low = 0;
    while (low < count) {
        const sg_i64 middle = (low + count) / 2;
        if (keys[middle] < key) low = middle + 1;
        else count = middle;
    }
    return low;
}

/* Makes the keys, sorted in runs of SG_BLOCK. */
SG_KERNEL sg_sort_runs(const sg_i64 *index, sg_i64 *keys, sg_i64 entries) {
    __shared__ sg_i64 run[SG_BLOCK];
    const sg_i64 entry = SG_THREAD, first = entry - threadIdx.x;
    if (entry < entries) run[threadIdx.x] = index[entry] * entries + entry;
    __syncthreads();
    if (entry >= entries) return;
    sg_i64 place = first;
    for (int other = 0; other < SG_BLOCK && first + other < entries; other++) place += run[other] < run[threadIdx.x];
    keys[place] = run[threadIdx.x];
}

/* Merges each pair of sorted runs of this length. */
SG_KERNEL sg_merge_runs(const sg_i64 *keys, sg_i64 *merged, sg_i64 entries, sg_i64 length) {
    const sg_i64 entry = SG_THREAD;
    if (entry >= entries) return;
    const sg_i64 run = entry / length, other = (run ^ 1) * length, left = entries - other;
    const sg_i64 below = left > 0 ? sg_keys_below(keys + other, left < length ? left : length, keys[entry]) : 0;
    merged[run / 2 * 2 * length + entry % length + below] = keys[entry];
}

/* One thread for each element of y adds its entries in their order. x and y are dense. */
template <class T> SG_INLINE void sg_add_rows(const sg_i64 *keys, const T *x, T *y, sg_i64 entries, sg_i64 rows, sg_i64 columns) {
    const sg_i64 cell = SG_THREAD, row = cell / columns, column = cell % columns, least = row * entries;
    if (row >= rows) return;
    double total = 0;
    for (sg_i64 at = sg_keys_below(keys, entries, least); at < entries && keys[at] < least + entries; at++)
        total += x[(keys[at] - least) * columns + column];
    y[cell] = (T)total;
}

SG_KERNEL sg_scatter_float32(const sg_i64 *keys, const float *x, float *y, sg_i64 entries, sg_i64 rows, sg_i64 columns) {
    sg_add_rows(keys, x, y, entries, rows, columns);
}

SG_KERNEL sg_scatter_float64(const sg_i64 *keys, const double *x, double *y, sg_i64 entries, sg_i64 rows, sg_i64 columns) {
    sg_add_rows(keys, x, y, entries, rows, columns);
}

/* Equal indices are neighbours among the sorted keys, and the first of them is the earliest entry. */
SG_KERNEL sg_first_equal(const sg_i64 *keys, sg_i64 *firsts, sg_i64 entries) {
    if (SG_THREAD >= entries) return;
    const sg_i64 key = keys[SG_THREAD], entry = key % entries;
    firsts[entry] = keys[sg_keys_below(keys, entries, key - entry)] % entries;
}

/* One thread for each byte of the values. It writes nothing after a bad index, since y may be state. */
SG_KERNEL sg_put(const sg_u64 *flag, const sg_i64 *index, const sg_u8 *values, sg_u8 *y, sg_i64 outer, sg_i64 rows,
                 sg_i64 entries, sg_i64 row_bytes) {
    const sg_i64 line = SG_THREAD / row_bytes;
    if (*flag || line >= outer * entries) return;
    y[(line / entries * rows + index[line % entries]) * row_bytes + SG_THREAD % row_bytes] = values[SG_THREAD];
}

/* Whether place a of a row comes before place b. A NaN is the largest key, and equal keys keep their order. */
template <class T> SG_INLINE bool sg_is_before(const T *keys, sg_i64 a, sg_i64 b, sg_i64 descending) {
    const T low = keys[descending ? b : a], high = keys[descending ? a : b];
    return low == high || (sg_is_nan(low) && sg_is_nan(high)) ? a < b : low < high || sg_is_nan(high);
}

/* Merges each pair of sorted runs of places, in each row of the keys. Runs of one are the places themselves. */
template <class T>
SG_INLINE void sg_merge_places(const T *keys, const sg_i64 *places, sg_i64 *merged, sg_i64 count, sg_i64 length, sg_i64 run,
                               sg_i64 descending) {
    if (SG_THREAD >= count) return;
    const sg_i64 at = SG_THREAD % length, row = SG_THREAD - at, own = run == 1 ? at : places[SG_THREAD];
    const sg_i64 other = (at / run ^ 1) * run;
    sg_i64 low = other, high = other + run < length ? other + run : length;
    while (low < high) {
        const sg_i64 middle = (low + high) / 2;
        if (sg_is_before(keys + row, run == 1 ? middle : places[row + middle], own, descending)) low = middle + 1;
        else high = middle;
    }
    merged[row + at / run / 2 * 2 * run + at % run + low - other] = own;
}

SG_KERNEL sg_merge_float32(const float *keys, const sg_i64 *places, sg_i64 *merged, sg_i64 count, sg_i64 length, sg_i64 run, sg_i64 down) {
    sg_merge_places(keys, places, merged, count, length, run, down);
}

SG_KERNEL sg_merge_float64(const double *keys, const sg_i64 *places, sg_i64 *merged, sg_i64 count, sg_i64 length, sg_i64 run, sg_i64 down) {
    sg_merge_places(keys, places, merged, count, length, run, down);
}

SG_KERNEL sg_merge_int64(const sg_i64 *keys, const sg_i64 *places, sg_i64 *merged, sg_i64 count, sg_i64 length, sg_i64 run, sg_i64 down) {
    sg_merge_places(keys, places, merged, count, length, run, down);
}
