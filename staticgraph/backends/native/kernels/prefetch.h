/* prefetch.h: memory that a driver will need soon. The microkernel prefetches a little of it during each register tile, so
 * that loads and epilogues, which wait on memory, overlap with the products, which do not. */
#include "vector.h"

#define MOST_SPANS (SG_PREFETCHES ? 192 : 1)
#define MOST_BURST 12 /* Lines that are fetched at once. */

typedef struct {
    sg_uint start;
    sg_int bytes, pitch, count; /* That many runs of `bytes`. */
} memory_span;

/* A stack: what was added last is needed first. */
typedef struct {
    sg_int size, offset;
    sg_int pace; /* Bytes for each step of the inner loop. */
    memory_span spans[MOST_SPANS];
} prefetch_queue;

SG_INLINE void clear_prefetches(prefetch_queue *prefetches) { prefetches->size = 0, prefetches->pace = SG_LINE_BYTES; }

SG_INLINE void prefetch_span(prefetch_queue *prefetches, const void *start, sg_int bytes, sg_int pitch, sg_int count) {
    if (!SG_PREFETCHES || prefetches->size == MOST_SPANS) return;
    if (bytes == pitch) bytes *= count, count = 1;
    prefetches->spans[prefetches->size++] = (memory_span){(sg_uint)start, bytes, pitch, count};
    prefetches->offset = 0;
}

/* What `part` will touch for a block. */
SG_LOCAL void prefetch_block(prefetch_queue *prefetches, const sg_part *part, const sg_block *b) {
    for (const sg_int *stream = part->streams; SG_PREFETCHES && stream[0] >= 0; stream += 5) {
        const sg_int row_bytes = stream[1], bytes = b->columns * stream[2], pitch = b->row_step * row_bytes;
        const sg_int jumps = stream[4] ? b->row / stream[3] * stream[4] : 0;
        const char *const start = (const char *)part->args[stream[0]] + b->row * row_bytes + jumps + b->column * stream[2];
        if (bytes == pitch) prefetch_span(prefetches, start, bytes * b->rows, b->line_step * row_bytes, b->lines);
        else
            for (sg_int line = 0; line < b->lines; line++)
                prefetch_span(prefetches, start + line * b->line_step * row_bytes, bytes, pitch, b->rows);
    }
}

/* Spreads what is expected, and so many bytes `to_come`, over most of `steps`. Faster than memory, prefetches stall. */
SG_LOCAL void pace_prefetches(prefetch_queue *prefetches, sg_int to_come, sg_int steps) {
    for (sg_int i = 0; i < prefetches->size; i++) to_come += prefetches->spans[i].bytes * prefetches->spans[i].count;
    if (to_come) prefetches->pace = SG_MIN(SG_LINE_BYTES, 4 + (to_come + to_come / 2) / SG_MAX(steps, 1));
}

/* Where to prefetch at each of the next `turns` turns of the inner loop, a line at most: along `runs` runs, for `length`
 * turns each. Short runs are fetched at once instead. */
typedef struct {
    sg_uint at;
    sg_int step, runs, length, jump;
} prefetch_plan;

SG_LOCAL prefetch_plan take_runs(prefetch_queue *prefetches, sg_int steps, sg_int turns) {
    prefetch_plan next = {0};
    for (sg_int room = steps * prefetches->pace, burst = MOST_BURST; prefetches->size && room > 0 && burst > 0;) {
        memory_span *const s = &prefetches->spans[prefetches->size - 1];
        const sg_int most = SG_MAX(SG_LINE_BYTES, SG_MIN(2 * room, turns * SG_LINE_BYTES)); /* Better a whole run than a scrap. */
        const sg_int bytes = SG_MIN(s->bytes - prefetches->offset, most);
        const sg_uint start = s->start + prefetches->offset;
        sg_int runs = 1;
        if (bytes > 4 * SG_LINE_BYTES) {
            if (!prefetches->offset) runs = SG_MIN(s->count, (sg_u32)SG_MIN(room + bytes - 1, most) / (sg_u32)bytes);
            const sg_int length = (sg_u32)turns / (sg_u32)runs, step = (sg_u32)(bytes + length - 1) / (sg_u32)length;
            next = (prefetch_plan){start, step, runs, length, s->pitch - step * length}, room = 0;
        } else
            for (sg_int at = 0; at < bytes; at += SG_LINE_BYTES, burst--) SG_PREFETCH((const void *)(start + at));
        room -= bytes;
        if ((prefetches->offset += bytes) < s->bytes) break;
        prefetches->offset = 0, s->start += runs * s->pitch;
        prefetches->size -= !(s->count -= runs);
    }
    return next;
}

/* Where one run is enough, this needs no call and at most one division, which short sums would feel. */
SG_INLINE prefetch_plan plan_prefetches(prefetch_queue *prefetches, sg_int steps, sg_int turns, const int steps_per_turn) {
    memory_span *const s = &prefetches->spans[prefetches->size - 1];
    const sg_int left = s->bytes - prefetches->offset, step = SG_MIN(SG_LINE_BYTES, 2 * prefetches->pace * steps_per_turn);
    const sg_uint start = s->start + prefetches->offset;
    if (left > step * turns) return prefetches->offset += step * turns, (prefetch_plan){start, step, 1, turns, 0};
    if (left <= 4 * SG_LINE_BYTES || 3 * left < 2 * steps * prefetches->pace) return take_runs(prefetches, steps, turns);
    prefetches->offset = 0, s->start += s->pitch, prefetches->size -= !--s->count;
    return (prefetch_plan){start, (sg_u32)(left + turns - 1) / (sg_u32)turns, 1, turns, 0};
}
