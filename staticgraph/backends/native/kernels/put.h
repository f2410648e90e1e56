/* put.h: writing rows by index, and finding the indices that repeat. Both only move memory. */
#include "kernel.h"

#define SG_PREFETCH_ROWS 8

static void copy_table(const sg_kernel *k, sg_int task, sg_int thread SG_UNUSED) {
    const sg_put *const p = k->params;
    const sg_int rows = p->outer * p->rows, start = rows * task / p->tasks * p->row_bytes;
    void *const *const args = k->parts.entry.args;
    sg_memcpy((char *)args[3] + start, (char *)args[0] + start, rows * (task + 1) / p->tasks * p->row_bytes - start);
}

/* args: x, the indices, the values and the result, all dense. The result may be x itself. */
SG_EXPORT void sg_run_put(const sg_kernel *k, const sg_runner *runner) {
    const sg_put *const p = k->params;
    void *const *const args = k->parts.entry.args;
    const sg_i64 *const index = args[1];
    const char *values = args[2];
    char *y = args[3];
    if (y != args[0]) runner->parallel(k, copy_table, p->tasks);
    for (sg_int outer = 0; outer < p->outer; outer++) {
        for (sg_int entry = 0; entry < p->entries; entry++) {
            if (entry + SG_PREFETCH_ROWS < p->entries)
                SG_PREFETCH_TO_WRITE(y + index[entry + SG_PREFETCH_ROWS] * p->row_bytes);
            sg_memcpy(y + index[entry] * p->row_bytes, values, p->row_bytes);
            values += p->row_bytes;
        }
        y += p->rows * p->row_bytes;
    }
}

/* args: the indices and the result, both dense. The workspace is a hash table of entries, at most half full. */
SG_EXPORT void sg_run_first_equal(const sg_kernel *k, const sg_runner *runner SG_UNUSED) {
    const sg_first_equal *const p = k->params;
    const sg_i64 *const index = k->parts.entry.args[0];
    sg_i64 *const firsts = k->parts.entry.args[1];
    sg_i64 *const table = (sg_i64 *)k->workspace;
    const sg_u64 mask = ((sg_u64)1 << p->bits) - 1;
    for (sg_u64 slot = 0; slot <= mask; slot++) table[slot] = -1;
    for (sg_int entry = 0; entry < p->entries; entry++) {
        sg_u64 slot = (sg_u64)index[entry] * 0x9E3779B97F4A7C15u >> (64 - p->bits);
        while (table[slot] >= 0 && index[table[slot]] != index[entry]) slot = (slot + 1) & mask;
        if (table[slot] < 0) table[slot] = entry;
        firsts[entry] = table[slot];
    }
}
