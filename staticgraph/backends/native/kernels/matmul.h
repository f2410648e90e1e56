/* matmul.h: c[batch][rows][columns] = a[batch][rows][depth] * b[batch][depth][columns], where each of the four is any
 * number of strided axes. args: a, b. Transposed operands cost no pass of their own: both are packed a block at a time. */
#include "gather.h"
#include "tile.h"

SG_LOCAL void list_offsets(sg_int *offsets, const sg_axis_group *group, const sg_int *strides, sg_int first, sg_int count) {
    const sg_int inner = group->axes - 1, step = strides[inner];
    for (sg_int done = 0; done < count;) {
        sg_int rest = first + done, start = 0, run = count - done;
        for (sg_int axis = inner; axis > 0; rest /= group->extent[axis--]) {
            if (axis == inner) run = SG_MIN(run, group->extent[axis] - rest % group->extent[axis]);
            start += rest % group->extent[axis] * strides[axis];
        }
        start += rest * strides[0];
        for (sg_int i = 0; i < run; i++) offsets[done + i] = start + i * step;
        done += run;
    }
}

static void matmul_task(const sg_kernel *k, sg_int task, sg_int thread) {
    const sg_matmul *p = k->params;
    const sg_int slot = task / p->column_blocks, items = p->batch.count * p->row_blocks;
    const sg_int column = task % p->column_blocks * p->column_block;
    const sg_int columns = SG_MIN(p->column_block, p->columns.count - column), tile_size = p->row_block * p->tile_pitch;
    real *const panel = (real *)(k->scratch + thread * k->scratch_pitch);
    real *const result = panel + p->depth_block * PANEL, *const packed_a = result + tile_size;
    real *const earlier = packed_a + p->pack_a * p->row_block * p->a_pitch;
    const sg_int size = sizeof(real), b_step = p->depth.b_stride[0], b_stride = p->columns.b_stride[0];
    lookahead ahead;
    sg_int a_rows[SG_MOST_SIDE], a_depth[SG_MOST_SIDE], b_depth[SG_MOST_SIDE], b_columns[SG_MOST_SIDE], a_start, b_start;
    list_offsets(b_columns, &p->columns, p->columns.b_stride, column, columns);

    for (sg_int item = items * slot / p->slots, listed = -1; item < items * (slot + 1) / p->slots; item++) {
        const sg_int batch = item / p->row_blocks, row = item % p->row_blocks * p->row_block;
        const sg_int rows = SG_MIN(p->row_block, p->rows.count - row);
        list_offsets(&a_start, &p->batch, p->batch.a_stride, batch, 1);
        list_offsets(&b_start, &p->batch, p->batch.b_stride, batch, 1);
        list_offsets(a_rows, &p->rows, p->rows.a_stride, row, rows);
        const real *const a = (const real *)k->parts.entry.args[0] + a_start, *const b = (const real *)k->parts.entry.args[1] + b_start;
        const sg_block block = {result, 0, p->tile_pitch, batch * p->rows.count + row, 1, 0, rows, 1, column, columns,
                                k->workspace + slot * p->slot_bytes};
        sg_int piece = 0;
        for (sg_int step = 0; step < p->depth.count; step += p->depth_block, piece++) {
            const sg_int depth = SG_MIN(p->depth_block, p->depth.count - step);
            if (listed != step) {
                list_offsets(a_depth, &p->depth, p->depth.a_stride, step, p->pack_a ? depth : 1);
                list_offsets(b_depth, &p->depth, p->depth.b_stride, listed = step, depth);
            }
            if (piece && piece % SG_PIECES_PER_SUM == 0)
                for (sg_int i = 0; i < tile_size; i++) earlier[i] = result[i] + (piece > SG_PIECES_PER_SUM ? earlier[i] : 0);
            product m = {.c_pitch = p->tile_pitch, .rows = rows, .taps = 1, .depth = depth};
            m.accumulate = piece % SG_PIECES_PER_SUM != 0;
            if (p->pack_a) {
                gather(packed_a, 0, p->a_pitch, a, a_rows, rows, a_depth, depth);
                m.a = packed_a, m.a_pitch = p->a_pitch, m.a_step = 1;
            } else {
                m.a = a + a_depth[0], m.a_rows = a_rows, m.a_step = p->depth.a_stride[0];
            }
            const sg_int next = SG_MIN(p->depth_block, p->depth.count - step - depth);
            const real *const next_b = b + b_columns[0] + (step + depth) * b_step;
            ahead.size = 0, m.ahead = &ahead;
            if (!next) expect_block(&ahead, &k->parts.store, &block);
            else if (p->expects_b && b_stride == 1) expect_span(&ahead, next_b, columns * size, b_step * size, next);
            for (sg_int n = 0; n < columns; n += PANEL) {
                const sg_int width = SG_MIN(PANEL, columns - n);
                m.b = panel, m.b_step = p->packed_b ? PANEL : WHOLE_VECTORS(width), m.c = result + n;
                if (p->packed_b) m.b = b + (column + n) * p->depth.count + step * PANEL;
                else gather(panel, 0, m.b_step, b, b_depth, depth, b_columns + n, width);
                if (p->expects_b && b_step == 1 && n + PANEL < columns)
                    expect_span(&ahead, b + b_columns[n + PANEL] + step, depth * size, b_stride * size, PANEL);
                else if (p->expects_b && b_step == 1 && next) expect_span(&ahead, next_b, next * size, b_stride * size, PANEL);
                multiply(&m, width);
            }
        }
        if (piece > SG_PIECES_PER_SUM)
            for (sg_int i = 0; i < tile_size; i++) result[i] += earlier[i];
        sg_run_block(&k->parts.store, &block);
    }
}

SG_EXPORT void sg_run_matmul(const sg_kernel *k, const sg_runner *runner) {
    const sg_matmul *p = k->params;
    sg_run_with_totals(k, runner, matmul_task, p->slots * p->column_blocks, p->slots);
}
