/* factoring.h: what the factorizations share. Each goes through the matrix in steps of one block.
 *
 * A step has one task for each later block of columns. The first of those also factors its own block, which the next step
 * needs, so that no thread waits for that (look-ahead). */
#include "strips.h"

typedef struct {
    sg_kernel kernel; /* Its params point here, which is how a task finds this. */
    const sg_linalg *p;
    const sg_runner *runner; /* Null if one thread has the matrix to itself. */
    char *memory;
    matrix_view a, result;
    sg_int step; /* The first row of the block that was factored last. */
} factoring;

SG_INLINE void run_tasks(const factoring *f, sg_task *task, sg_int count) {
    if (f->runner) f->runner->parallel(&f->kernel, task, count);
    else
        for (sg_int index = 0; index < count; index++) task(&f->kernel, index, 0);
}

SG_INLINE sg_int blocks_from(const factoring *f, sg_int column) { return (f->p->size - column + f->p->block - 1) / f->p->block; }

SG_INLINE void run_steps(factoring *f, sg_task *task) {
    for (f->step = 0; f->step + f->p->block < f->p->size; f->step += f->p->block)
        run_tasks(f, task, blocks_from(f, f->step + f->p->block));
}

/* The strips of at most `most` columns, from `column` on. */
SG_INLINE strip_list strips_from(const factoring *f, sg_int column, sg_int most) {
    const sg_int n = f->p->size;
    const sg_int width = SG_MIN(PANEL, WHOLE_VECTORS(n));
    const sg_int count = (SG_MIN(most, n - column) + PANEL - 1) / PANEL;
    return (strip_list){{(real *)f->memory + column * n, width, 1}, count, n * width, width};
}

SG_INLINE sg_int columns_of_strip(const factoring *f, sg_int column) { return SG_MIN(PANEL, f->p->size - column); }

/* A mask of the lanes below `count`, which may be out of range. Unlike first_lanes, it is a single load. */
SG_INLINE words lanes_below(sg_int count) {
#ifdef SG_PORTABLE
    return MASK(count > 0);
#else
    static const sg_i64 edge[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
    return (words) * (const vec *)((const real *)(edge + 8) - SG_MAX(0, SG_MIN(count, LANES)));
#endif
}
