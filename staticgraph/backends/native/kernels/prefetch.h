/* prefetch.h: hides memory traffic behind the products.
 *
 * Loads and epilogues wait on memory, and the microkernel does not. So before a product, a driver lists in a
 * prefetch_queue the memory that it will touch afterwards, and sets a pace. Before each register tile, the microkernel
 * takes a prefetch_plan from the queue. Its inner loop then prefetches one address in each iteration. */
#include "vector.h"

#define MOST_SPANS (SG_PREFETCHES ? 192 : 1)
#define MOST_BURST 12                       /* Lines that are fetched at once. */
#define SHORT_RUN_BYTES (4 * SG_LINE_BYTES) /* A run of no more is fetched at once, without a plan. */

/* `count` runs of `bytes` each, whose starts are `pitch` bytes apart. */
typedef struct {
    sg_uint start;
    sg_int bytes, pitch, count;
} memory_span;

/* The span that was added last is fetched first. */
typedef struct {
    sg_int size;
    sg_int offset; /* The bytes of that span's first run that have been fetched. */
    sg_int pace;   /* Bytes for each step of the depth. */
    memory_span spans[MOST_SPANS];
} prefetch_queue;

/* `at` advances by `step` in each iteration, and by `jump` more after `length` iterations. It does so `runs` times. */
typedef struct {
    sg_uint at;
    sg_int step, runs, length, jump;
} prefetch_plan;

SG_INLINE void clear_prefetches(prefetch_queue *queue) {
    queue->size = 0;
    queue->pace = SG_LINE_BYTES;
}

SG_INLINE void prefetch_span(prefetch_queue *queue, const void *start, sg_int bytes, sg_int pitch, sg_int count) {
    if (!SG_PREFETCHES || queue->size == MOST_SPANS) return;
    if (bytes == pitch) { /* The runs touch, so they are one. */
        bytes *= count;
        count = 1;
    }
    queue->spans[queue->size] = (memory_span){.start = (sg_uint)start, .bytes = bytes, .pitch = pitch, .count = count};
    queue->size++;
    queue->offset = 0;
}

/* Queues what `part` will touch for a block. */
SG_LOCAL void prefetch_block(prefetch_queue *queue, const sg_part *part, const sg_block *block) {
    enum { ARGUMENT, ROW_BYTES, COLUMN_BYTES, ROWS_PER_GAP, GAP_BYTES, STREAM_WORDS };
    for (const sg_int *stream = part->streams; SG_PREFETCHES && stream[ARGUMENT] >= 0; stream += STREAM_WORDS) {
        const sg_int row_bytes = stream[ROW_BYTES];
        const sg_int bytes = block->columns * stream[COLUMN_BYTES];
        const sg_int pitch = block->row_step * row_bytes;
        const sg_int gaps = stream[GAP_BYTES] ? block->row / stream[ROWS_PER_GAP] * stream[GAP_BYTES] : 0;
        const char *const array = part->args[stream[ARGUMENT]];
        const char *const start = array + block->row * row_bytes + gaps + block->column * stream[COLUMN_BYTES];
        if (bytes == pitch) {
            prefetch_span(queue, start, bytes * block->rows, block->line_step * row_bytes, block->lines);
            continue;
        }
        for (sg_int line = 0; line < block->lines; line++)
            prefetch_span(queue, start + line * block->line_step * row_bytes, bytes, pitch, block->rows);
    }
}

/* Spreads the queue, and `later_bytes` that will join it, over most of `steps`. Faster than memory, prefetches stall. */
SG_LOCAL void pace_prefetches(prefetch_queue *queue, sg_int later_bytes, sg_int steps) {
    sg_int total = later_bytes;
    for (sg_int i = 0; i < queue->size; i++) total += queue->spans[i].bytes * queue->spans[i].count;
    if (total) queue->pace = SG_MIN(SG_LINE_BYTES, 4 + (total + total / 2) / SG_MAX(steps, 1));
}

SG_INLINE void finish_runs(prefetch_queue *queue, memory_span *span, sg_int runs) {
    queue->offset = 0;
    span->start += runs * span->pitch;
    span->count -= runs;
    if (!span->count) queue->size--;
}

/* Fetches short runs at once, until it meets a long one. That gets the plan, with as many of its like as fit. */
SG_LOCAL prefetch_plan plan_several_runs(prefetch_queue *queue, sg_int steps, sg_int iterations) {
    prefetch_plan plan = {0};
    sg_int budget = steps * queue->pace;
    sg_int burst = MOST_BURST;
    while (queue->size && budget > 0 && burst > 0) {
        memory_span *const span = &queue->spans[queue->size - 1];
        /* Up to twice the budget, since a whole run is better than a scrap. */
        const sg_int most = SG_MAX(SG_LINE_BYTES, SG_MIN(2 * budget, iterations * SG_LINE_BYTES));
        const sg_int bytes = SG_MIN(span->bytes - queue->offset, most);
        const sg_uint start = span->start + queue->offset;
        sg_int runs = 1;
        if (bytes > SHORT_RUN_BYTES) {
            if (!queue->offset) runs = SG_MIN(span->count, (sg_u32)SG_MIN(budget + bytes - 1, most) / (sg_u32)bytes);
            const sg_int length = (sg_u32)iterations / (sg_u32)runs;
            const sg_int step = (sg_u32)(bytes + length - 1) / (sg_u32)length;
            const sg_int jump = span->pitch - step * length;
            plan = (prefetch_plan){.at = start, .step = step, .runs = runs, .length = length, .jump = jump};
            budget = 0;
        } else {
            for (sg_int at = 0; at < bytes; at += SG_LINE_BYTES) {
                SG_PREFETCH((const void *)(start + at));
                burst--;
            }
            budget -= bytes;
        }
        queue->offset += bytes;
        if (queue->offset < span->bytes) break;
        finish_runs(queue, span, runs);
    }
    return plan;
}

/* The plan for a tile whose inner loop takes `steps` of the depth in `iterations`. Where one run is enough, this needs no
 * call and at most one division, which short sums would feel. */
SG_INLINE prefetch_plan plan_prefetches(prefetch_queue *queue, sg_int steps, sg_int iterations,
                                        const int steps_per_iteration) {
    SG_ASSERT(queue->size > 0);
    memory_span *const span = &queue->spans[queue->size - 1];
    const sg_int bytes_left = span->bytes - queue->offset;
    const sg_int bytes_per_iteration = SG_MIN(SG_LINE_BYTES, 2 * queue->pace * steps_per_iteration);
    const sg_uint start = span->start + queue->offset;
    if (bytes_left > bytes_per_iteration * iterations) { /* The run outlasts this tile. */
        queue->offset += bytes_per_iteration * iterations;
        return (prefetch_plan){.at = start, .step = bytes_per_iteration, .runs = 1, .length = iterations};
    }
    if (bytes_left <= SHORT_RUN_BYTES || 3 * bytes_left < 2 * steps * queue->pace)
        return plan_several_runs(queue, steps, iterations);
    finish_runs(queue, span, 1);
    const sg_int step = (sg_u32)(bytes_left + iterations - 1) / (sg_u32)iterations;
    return (prefetch_plan){.at = start, .step = step, .runs = 1, .length = iterations};
}

SG_INLINE void next_run(prefetch_plan *plan) {
    plan->at += plan->jump;
    plan->runs--;
}
