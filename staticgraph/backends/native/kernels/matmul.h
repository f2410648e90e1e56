/* matmul.h: c[batch][rows][columns] = a[batch][rows][depth] * b[batch][depth][columns], where each of the four is any
 * number of strided axes. args: a, b.
 *
 * A task computes blocks of c in its scratch, and hands each to the epilogue. A block is summed over k blocks, which are
 * ranges of the depth. Within a k block, the microkernel multiplies all the rows of a by one panel of b at a time. Both
 * are read where they lie or packed first, as `a_form` and `b_form` say, so a transposed operand costs no pass of its own.
 * An operand that is stored in another type is packed by a generated load: `load` for a, and `second_load` for b.
 * For a microkernel of bfloat16, the driver rounds what the loads give into pairs. An operand that lies in pairs already
 * needs no load, and its strides count words.
 * While one k block is multiplied, the operands of the next are prefetched.
 *
 * An item is one block of rows of one matrix of the batch, and a slot is a range of items. A task is one slot in one block
 * of columns. With too few tasks for the threads, split-k divides the k blocks too, and the partial sums are added in order. */
#include "gather.h"
#include "narrow.h"
#include "packing.h"

/* The offsets of `count` indices of a group of axes, from `first` on. */
SG_LOCAL void list_offsets(sg_int *offsets, const sg_axis_group *group, const sg_int *strides, sg_int first, sg_int count) {
    const sg_int inner = group->axes - 1, step = strides[inner];
    sg_int period = 1, done = 0; /* Divisions are slow, and the offsets repeat with each step of the first axis. */
    for (sg_int axis = 1; axis <= inner; axis++) period *= group->extent[axis];
    while (done < (inner ? SG_MIN(count, period) : count)) {
        sg_int rest = first + done, start = 0, run = count - done;
        for (sg_int axis = inner; axis; axis--) {
            const sg_int place = rest % group->extent[axis];
            if (axis == inner) run = SG_MIN(run, group->extent[axis] - place);
            start += place * strides[axis];
            rest /= group->extent[axis];
        }
        start += rest * strides[0];
        for (sg_int i = 0; i < run; i++) offsets[done + i] = start + i * step;
        done += run;
    }
    for (const sg_int jump = strides[0]; done < count; done++) offsets[done] = offsets[done - period] + jump;
}

/* A block of the result, and the range of the depth that is being added to it. */
typedef struct {
    sg_int a, b; /* The offsets of its matrices. For an operand with a generated load, their numbers in its stack. */
    sg_int item, batch, row, rows, column, columns, step, depth;
} k_block;

/* What a thread has packed. It lies at the start of its scratch. */
typedef struct {
    k_block held; /* Whose b it holds. */
    sg_int a_item, a_step; /* The k block whose a it has begun to pack ahead, */
    sg_int a_steps_done;
    sg_int a_side; /* and into which of the two copies. */
} packing_state;

/* Blocks differ by one tile at most, so that threads finish together. */
SG_INLINE sg_int first_row(const sg_matmul *p, sg_int block) {
    const sg_i64 tiles = (p->rows.count + SG_TILE_ROWS - 1) / SG_TILE_ROWS;
    return block ? (sg_int)(tiles * block / p->row_blocks) * SG_TILE_ROWS : 0;
}

SG_LOCAL k_block k_block_at(const sg_kernel *k, sg_int column, sg_int item, sg_int step) {
    const sg_matmul *p = k->params;
    const sg_int batch = item / p->row_blocks, place = item % p->row_blocks;
    const sg_int row = first_row(p, place), end = SG_MIN(first_row(p, place + 1), p->rows.count);
    sg_int a_start = 0, b_start = 0;
    if (batch) {
        list_offsets(&a_start, &p->batch, p->batch.a_stride, batch, 1);
        list_offsets(&b_start, &p->batch, p->batch.b_stride, batch, 1);
    }
    return (k_block){
        .a = a_start, .b = b_start,
        .item = item, .batch = batch,
        .row = row, .rows = end - row,
        .column = column, .columns = SG_MIN(p->column_block, p->columns.count - column),
        .step = step, .depth = SG_MIN(p->depth_block, p->depth.count - step),
    };
}

SG_INLINE const real *matrix_a(const sg_kernel *k, const k_block *w) { return (const real *)k->parts.entry.args[0] + w->a; }
SG_INLINE const real *matrix_b(const sg_kernel *k, const k_block *w) { return (const real *)k->parts.entry.args[1] + w->b; }

SG_INLINE const real *prepacked_panel(const sg_kernel *k, const k_block *w, sg_int n) {
    const sg_matmul *p = k->params;
    return matrix_b(k, w) + (w->column + n) * WORDS_OF(p->depth.count) + WORDS_OF(w->step) * PANEL;
}

SG_INLINE sg_block plain_block(sg_int row, sg_int rows, sg_int column, sg_int columns) {
    return (sg_block){.lines = 1, .row = row, .rows = rows, .row_step = 1, .column = column, .columns = columns};
}

/* A k block of a, as its generated load sees it. The columns of a load are what is adjacent in memory. */
SG_INLINE sg_block loaded_a(const sg_matmul *p, const k_block *w) {
    if (p->a_form == SG_A_LOADED) return plain_block(w->a * p->rows.count + w->row, w->rows, w->step, w->depth);
    return plain_block(w->a * p->depth.count + w->step, w->depth, w->row, w->rows);
}

/* The same for b, from the k block's column `n` on. */
SG_INLINE sg_block loaded_b(const sg_matmul *p, const k_block *w, sg_int n, sg_int columns) {
    const sg_int column = w->column + n;
    if (p->b_form == SG_B_LOADED) return plain_block(w->b * p->depth.count + w->step, w->depth, column, columns);
    if (p->b_form == SG_B_LOADED_PREPACKED) return plain_block(column / PANEL * p->depth.count + w->step, w->depth, 0, columns);
    return plain_block(w->b * p->columns.count + column, columns, w->step, w->depth);
}

SG_INLINE void run_load(const sg_part *load, sg_block block, real *tile, sg_int pitch) {
    block.tile = tile;
    block.pitch = pitch;
    sg_run_block(load, &block);
}

/* Runs a load whose depth lies down its rows, or else along its columns. For pairs, a few rows at a time are staged. */
SG_INLINE void load_words(const sg_kernel *k, const sg_part *load, sg_block block, int is_down, real *tile, sg_int pitch,
                          char *scratch) {
#if SG_OPERAND_BYTES == 2
    const sg_matmul *p = k->params;
    real *const staged = (real *)(scratch + p->staged_at);
    for (sg_int done = 0; done < block.rows; done += SG_STAGED_COLUMNS) {
        const sg_int rows = SG_MIN(SG_STAGED_COLUMNS, block.rows - done);
        run_load(load, plain_block(block.row + done, rows, block.column, block.columns), staged, p->staged_pitch);
        if (is_down) pair_across(tile + done / 2 * pitch, pitch, staged, p->staged_pitch, rows, block.columns);
        for (sg_int r = 0; r < rows && !is_down; r++) pair_along(tile + (done + r) * pitch, staged + r * p->staged_pitch, block.columns);
    }
#else
    (void)k, (void)is_down, (void)scratch;
    run_load(load, block, tile, pitch);
#endif
}

/* Fills one panel through the load of b. If b is transposed, a few columns at a time are staged as they lie, which the
 * load does by vectors, and then transposed. The panel and the stage have room for whole fours of steps. */
SG_LOCAL void load_panel(const sg_kernel *k, const k_block *w, sg_int n, sg_int width, real *panel, char *scratch) {
    const sg_matmul *p = k->params;
    const sg_int pitch = WHOLE_VECTORS(width);
    if (p->b_form != SG_B_LOADED_TRANSPOSED) {
        load_words(k, &k->parts.second_load, loaded_b(p, w, n, width), 1, panel, pitch, scratch);
        return;
    }
    real *const staged = (real *)(scratch + p->staged_at);
    sg_int starts[SG_STAGED_COLUMNS];
    count_by(starts, SG_STAGED_COLUMNS, p->staged_pitch);
    for (sg_int first = 0; first < width; first += SG_STAGED_COLUMNS) {
        const sg_int count = SG_MIN(SG_STAGED_COLUMNS, width - first), depth = WORDS_OF(w->depth);
        load_words(k, &k->parts.second_load, loaded_b(p, w, n + first, count), 0, staged, p->staged_pitch, scratch);
        for (sg_int step = 0; step < depth; step += 4) {
            real *const to = panel + step * pitch + first;
            real *const lines[4] = {to, to + pitch, to + 2 * pitch, to + 3 * pitch};
            if (count == SG_STAGED_COLUMNS) transpose_rows(lines, staged + step, starts, SG_STAGED_COLUMNS);
            else transpose_rows(lines, staged + step, starts, count);
        }
    }
}

/* A block of a plain matrix, if it lies along one of its axes. */
SG_LOCAL void prefetch_matrix(prefetch_queue *prefetches, const real *start, sg_int down, sg_int across, sg_int rows,
                              sg_int columns) {
    const sg_int size = sizeof(real);
    if (across == 1) prefetch_span(prefetches, start, columns * size, down * size, rows);
    else if (down == 1) prefetch_span(prefetches, start, rows * size, across * size, columns);
}

SG_INLINE void prefetch_a(prefetch_queue *prefetches, const sg_kernel *k, const k_block *w) {
    const sg_matmul *p = k->params;
    const sg_int down = p->rows.a_stride[0], across = p->a_step;
    if (!p->prefetches_a) return;
    if (p->a_form >= SG_A_LOADED) {
        const sg_block block = loaded_a(p, w);
        prefetch_block(prefetches, &k->parts.load, &block);
    } else {
        prefetch_matrix(prefetches, matrix_a(k, w) + w->row * down + WORDS_OF(w->step) * across, down, across, w->rows, WORDS_OF(w->depth));
    }
}

SG_LOCAL void prefetch_b(prefetch_queue *prefetches, const sg_kernel *k, const k_block *w, sg_int n, sg_int columns) {
    const sg_matmul *p = k->params;
    const sg_int down = p->depth.b_stride[0], across = p->columns.b_stride[0];
    if (!p->prefetches_b) return;
    if (p->b_form >= SG_B_LOADED) {
        const sg_block block = loaded_b(p, w, n, columns);
        prefetch_block(prefetches, &k->parts.second_load, &block);
    } else if (p->b_form == SG_B_PREPACKED) {
        prefetch_matrix(prefetches, prepacked_panel(k, w, n), PANEL, 1, WORDS_OF(w->depth), PANEL);
    } else {
        prefetch_matrix(prefetches, matrix_b(k, w) + WORDS_OF(w->step) * down + (w->column + n) * across, down, across, WORDS_OF(w->depth), columns);
    }
}

/* Then each panel of b is prefetched during the one before. Otherwise a whole k block is. */
SG_INLINE int is_read_by_panels(const sg_matmul *p) {
    return p->b_form == SG_B_PREPACKED || p->b_form == SG_B_GATHERED || p->b_form == SG_B_LOADED_PREPACKED;
}

SG_INLINE int prefetches_by_panels(const sg_matmul *p, int packs_b) {
    return p->prefetches_b && is_read_by_panels(p) && (packs_b || p->b_form == SG_B_PREPACKED);
}

SG_INLINE tiled_copy tiles_of_a(const sg_kernel *k, const k_block *w, char *scratch, sg_int side) {
    const sg_matmul *p = k->params;
    const sg_int readable = SG_MAX(0, p->rows.count - w->row - 8 + SG_TILE_ROWS); /* pack_four_steps reads eight rows. */
    return (tiled_copy){(real *)(scratch + p->a_at + side * p->second_a), matrix_a(k, w) + w->row, p->a_pitch, w->rows, w->depth,
                        SG_MIN(w->rows + SG_TILE_ROWS - 1, readable) / SG_TILE_ROWS};
}

/* Points the product at the k block's a, which it packs if need be. `rows` is room for a table of their offsets. */
SG_LOCAL void prepare_a(product *m, const sg_kernel *k, const k_block *w, char *scratch, sg_int *rows) {
    const sg_matmul *p = k->params;
    real *const packed = (real *)(scratch + p->a_at);
    sg_int steps[SG_MOST_SIDE];
    if (p->a_form == SG_A_IN_PLACE) {
        m->a = matrix_a(k, w) + WORDS_OF(w->step) * p->a_step;
        m->a_pitch = p->rows.a_stride[0];
        m->a_step = p->a_step;
        if (p->rows.axes > 1) {
            list_offsets(rows, &p->rows, p->rows.a_stride, w->row, w->rows);
            m->a_rows = rows;
        } else {
            m->a += w->row * m->a_pitch;
        }
    } else if (p->a_form == SG_A_GATHERED) {
        list_offsets(rows, &p->rows, p->rows.a_stride, w->row, w->rows);
        list_offsets(steps, &p->depth, p->depth.a_stride, WORDS_OF(w->step), m->depth);
        gather(packed, 0, p->a_pitch, matrix_a(k, w), rows, w->rows, steps, m->depth);
        m->a = packed;
        m->a_pitch = p->a_pitch;
        m->a_step = 1;
    } else if (p->a_form >= SG_A_LOADED) {
        load_words(k, &k->parts.load, loaded_a(p, w), p->a_form != SG_A_LOADED, packed, p->a_pitch, scratch);
        m->a = packed;
        m->a_pitch = p->a_form == SG_A_LOADED ? p->a_pitch : 1;
        m->a_step = p->a_form == SG_A_LOADED ? 1 : p->a_pitch;
    } else {
        packing_state *const state = (packing_state *)scratch;
        const int is_begun = p->second_a && state->a_item == w->item && state->a_step == w->step;
        const tiled_copy copy = tiles_of_a(k, w, scratch, p->second_a ? state->a_side : 0);
        list_offsets(steps, &p->depth, p->depth.a_stride, w->step, w->depth);
        pack_tiles(&copy, steps, is_begun ? state->a_steps_done : 0);
        state->a_steps_done = 0;
        for (sg_int r = 0, start = 0; r < w->rows; start += p->a_pitch)
            for (sg_int i = 0; i < SG_TILE_ROWS && r < w->rows; i++, r++) rows[r] = start + i;
        m->a = copy.tiles;
        m->a_rows = rows;
        m->in_tiles = 1;
        m->a_pitch = 1;
        m->a_step = SG_TILE_ROWS;
    }
}

/* Multiplies a full panel, and meanwhile packs the next k block's a. */
SG_LOCAL void multiply_and_pack(const product *m, const sg_kernel *k, const k_block *next, char *scratch) {
    const sg_matmul *p = k->params;
    packing_state *const state = (packing_state *)scratch;
    state->a_side ^= 1;
    tiled_copy copy = tiles_of_a(k, next, scratch, state->a_side);
    copy.source += next->step * p->a_step;
    state->a_item = next->item;
    state->a_step = next->step;
    state->a_steps_done = multiply_while_packing(m, &copy, p->a_step);
}

/* Adds a k block's products to the result. With `packs_b`, its panels have yet to be filled. `next_b` is `next` if that
 * has to read b. */
SG_LOCAL void add_k_block(product *m, const sg_kernel *k, const k_block *w, const k_block *next, const k_block *next_b,
                          char *scratch, real *panels, int packs_b) {
    const sg_matmul *p = k->params;
    const int loads_b = p->b_form >= SG_B_LOADED;
    sg_int steps[SG_MOST_SIDE], columns[PANEL];
    real *const result = m->c;
    if (packs_b && !loads_b) list_offsets(steps, &p->depth, p->depth.b_stride, WORDS_OF(w->step), m->depth);
    if (packs_b && p->b_form == SG_B_BY_ROWS)
        pack_panels(panels, p->panel_pitch, matrix_b(k, w) + w->column, steps, m->depth, w->columns);
    for (sg_int n = 0; n < w->columns; n += PANEL, panels += p->panel_pitch) {
        const sg_int width = SG_MIN(PANEL, w->columns - n);
        m->c = result + n;
        if (p->b_form == SG_B_PREPACKED) {
            m->b = prepacked_panel(k, w, n);
            m->b_step = PANEL;
        } else if (p->b_form == SG_B_IN_PLACE) {
            m->b_step = p->depth.b_stride[0];
            m->b = matrix_b(k, w) + WORDS_OF(w->step) * m->b_step + w->column + n;
        } else {
            m->b = panels;
            m->b_step = WHOLE_VECTORS(width);
        }
        if (packs_b && p->b_form == SG_B_GATHERED) {
            list_offsets(columns, &p->columns, p->columns.b_stride, w->column + n, width);
            gather(panels, 0, m->b_step, matrix_b(k, w), steps, m->depth, columns, width);
        }
        if (packs_b && loads_b) load_panel(k, w, n, width, panels, scratch);
        if (prefetches_by_panels(p, packs_b)) { /* The next panel is needed before all else. */
            if (n + PANEL < w->columns) prefetch_b(m->prefetches, k, w, n + PANEL, PANEL);
            else if (next_b) prefetch_b(m->prefetches, k, next_b, 0, PANEL);
        }
        const int is_last_full_panel = width == PANEL && n + 2 * PANEL > w->columns;
        if (SG_PREFETCHES && p->second_a && next && is_last_full_panel) multiply_and_pack(m, k, next, scratch);
        else multiply(m, width);
    }
}

/* Sums `count` k blocks, from `w` on, into `result`. Leaves `w` at the k block that this thread is likely to take next.
 * `block` is what the epilogue will get, or null under split-k. */
SG_LOCAL void sum_k_blocks(const sg_kernel *k, char *scratch, k_block *w, sg_int count, real *result, const sg_block *block) {
    const sg_matmul *p = k->params;
    const sg_int tile_size = p->row_block * p->tile_pitch;
    k_block *const held = &((packing_state *)scratch)->held;
    real *const earlier = (real *)(scratch + p->earlier_at), *const panels = (real *)(scratch + p->panels_at);
    const int is_held = p->holds_b && held->b == w->b && held->column == w->column;
    const int packs_b = !is_held && p->b_form >= SG_B_BY_ROWS;
    sg_int a_rows[SG_MOST_SIDE];
    prefetch_queue prefetches;
    *held = *w;
    for (sg_int done = 0; done < count; done++) {
        const int starts_sum = done % SG_K_BLOCKS_PER_SUM == 0;
        if (done && starts_sum)
            for (sg_int i = 0; i < tile_size; i++) earlier[i] = result[i] + (done > SG_K_BLOCKS_PER_SUM ? earlier[i] : 0);
        const int is_last = done + 1 == count;
        const int has_next = !is_last || (block && w->item + 1 < p->batch.count * p->row_blocks);
        const k_block next = has_next ? k_block_at(k, w->column, is_last ? w->item + 1 : w->item, is_last ? 0 : w->step + w->depth) : *w;
        const int next_reads_b = has_next && (is_last ? !p->holds_b || next.b != w->b : !is_held);
        product m = {.c = result, .c_pitch = p->tile_pitch, .rows = w->rows, .taps = 1, .depth = WORDS_OF(w->depth),
                     .accumulate = !starts_sum, .prefetches = &prefetches};
        prepare_a(&m, k, w, scratch, a_rows);

        clear_prefetches(&prefetches);
        if (next_reads_b && !is_read_by_panels(p)) prefetch_b(&prefetches, k, &next, 0, next.columns);
        if (p->prefetches_held && has_next && !next_reads_b)
            prefetch_span(&prefetches, panels + (is_last ? 0 : done + 1) * p->k_block_pitch, p->k_block_pitch * sizeof(real), 0, 1);
        if (has_next) prefetch_a(&prefetches, k, &next);
        if (is_last && block) prefetch_block(&prefetches, &k->parts.store, block);
        const sg_int bytes_to_come = prefetches_by_panels(p, packs_b) ? (p->b_form >= SG_B_LOADED ? w->depth : m.depth) * w->columns * (sg_int)sizeof(real) : 0;
        if (bytes_to_come || prefetches.size)
            pace_prefetches(&prefetches, bytes_to_come, w->rows / SG_TILE_ROWS * m.depth * WHOLE_VECTORS(w->columns) / PANEL);

        add_k_block(&m, k, w, has_next ? &next : 0, next_reads_b ? &next : 0, scratch, panels + done * p->k_block_pitch, packs_b);
        *w = next;
    }
    if (count > SG_K_BLOCKS_PER_SUM)
        for (sg_int i = 0; i < tile_size; i++) result[i] += earlier[i];
}

SG_INLINE real *partial_sums(const sg_kernel *k, const sg_matmul *p, sg_int split, sg_int task) {
    return (real *)(k->workspace + p->partials_at) + (split * p->slots * p->column_blocks + task) * p->row_block * p->tile_pitch;
}

/* Under split-k, a slot is one item. */
static void matmul_split_task(const sg_kernel *k, sg_int index, sg_int thread) {
    const sg_matmul *p = k->params;
    const sg_int tasks = p->slots * p->column_blocks, split = index / tasks, task = index % tasks;
    const sg_int first = p->k_blocks * split / p->splits, end = p->k_blocks * (split + 1) / p->splits;
    k_block w = k_block_at(k, task / p->slots * p->column_block, task % p->slots, first * p->depth_block);
    sum_k_blocks(k, k->scratch + thread * k->scratch_pitch, &w, end - first, partial_sums(k, p, split, task), 0);
}

/* The slots form bands. Tasks run down the slots of a band for each block of columns, and then take the next band. */
static void matmul_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_matmul *p = k->params;
    const sg_int band = ((task / p->column_blocks + 1) * p->bands - 1) / p->slots;
    const sg_int top = p->slots * band / p->bands, height = p->slots * (band + 1) / p->bands - top;
    const sg_int place = task - top * p->column_blocks, across = place / height;
    /* Neighbouring columns start at other rows, or their threads would fight for the lines that lie between them. */
    const sg_int stagger = p->splits == 1 && across % 2 ? height / 2 : 0;
    const sg_int slot = top + (place + stagger) % height;
    const sg_int column = across * p->column_block, items = p->batch.count * p->row_blocks;
    char *const scratch = k->scratch + thread * k->scratch_pitch;
    real *const result = p->splits > 1 ? partial_sums(k, p, 0, task) : (real *)(scratch + p->result_at);
    k_block w = k_block_at(k, column, items * slot / p->slots, 0);
    for (sg_int left = items * (slot + 1) / p->slots - w.item; left; left--) {
        const sg_block block = {.tile = result, .pitch = p->tile_pitch, .lines = 1,
                                .row = w.batch * p->rows.count + w.row, .rows = w.rows, .row_step = 1,
                                .column = column, .columns = w.columns, .totals = k->workspace + slot * p->slot_bytes};
        if (p->splits == 1) sum_k_blocks(k, scratch, &w, p->k_blocks, result, &block);
        for (sg_int split = 1; split < p->splits; split++) {
            const real *const partial = partial_sums(k, p, split, task);
            for (sg_int i = 0; i < w.rows * p->tile_pitch; i += LANES) *(vec *)(result + i) += *(const vec *)(partial + i);
        }
        sg_run_block(&k->parts.store, &block);
    }
}

SG_EXPORT void sg_run_matmul(const sg_kernel *k, const sg_runner *runner) {
    const sg_matmul *p = k->params;
    for (sg_int thread = 0; thread < k->threads && (p->holds_b || p->second_a); thread++)
        *(packing_state *)(k->scratch + thread * k->scratch_pitch) = (packing_state){.held.column = -1};
    if (p->splits > 1) runner->parallel(k, matmul_split_task, p->splits * p->slots * p->column_blocks);
    sg_run_with_totals(k, runner, matmul_task, p->slots * p->column_blocks, p->slots);
}
