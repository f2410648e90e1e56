/* borders.h: lets an integer convolution skip the taps that meet only padding, which are a sixth of all on 7 by 7 pixels.
 *
 * A border is the first or the last position of a box on one axis. Where that reaches into the padding, whole tiles of its
 * positions become a product of their own, without the outermost taps. Floats cannot do so: there a weight that is not
 * finite must spoil the result. */
#include "box.h"
#include "tile.h"

#define HAS_BORDERS (SG_OPERAND_BYTES == 1 && LANES > 1)
#define MOST_BORDERS (2 * SG_AXES)

typedef struct {
    sg_int axis, is_last, first_tap, taps, depth;
} border_entry;

/* The rows of a box: those of each border, and then the rest. */
typedef struct {
    sg_int *a_rows, *c_rows;
    sg_int ends[MOST_BORDERS];
} sorted_rows;

/* Returns whether any border has rows. */
SG_LOCAL int sort_rows(sorted_rows *sorted, const sg_convolution *p, sg_int box, sg_int rows, char *scratch) {
    const sg_direct_convolution *const d = &p->direct;
    sg_int *const order = sorted->a_rows = (sg_int *)(scratch + d->sorted_at);
    sg_int *const is_taken = sorted->c_rows = order + rows;
    sg_memset(is_taken, 0, rows * sizeof *is_taken);
    box_bounds bounds;
    locate_box(&p->input, box, &bounds);
    sg_int count = 0;
    for (sg_int i = 0; i < d->borders; i++) {
        const border_entry *const border = (const border_entry *)d->border_table + i;
        const sg_int axis = border->axis, is_last = border->is_last, start = count;
        const int is_padded = is_last ? bounds.high[axis] < p->input.extent[axis] : bounds.low[axis] > 0;
        sg_int inner = 1;
        for (sg_int later = axis + 1; later < p->output.axes; later++) inner *= p->output.extent[later];
        const sg_int period = inner * p->output.extent[axis];
        for (sg_int first = is_last * (period - inner); is_padded && first < rows; first += period)
            for (sg_int row = first; row < SG_MIN(first + inner, rows); row++)
                if (!is_taken[row]) order[count++] = row;
        sorted->ends[i] = count -= (count - start) % SG_TILE_ROWS;
        for (sg_int at = start; at < count; at++) is_taken[order[at]] = 1;
    }
    if (!count) return 0;
    for (sg_int row = 0; row < rows; row++)
        if (!is_taken[row]) order[count++] = row;
    for (sg_int at = 0; at < rows; at++) {
        const sg_int row = order[at];
        sorted->a_rows[at] = d->a_rows.table ? d->a_rows.table[row] : row * d->a_rows.pitch;
        sorted->c_rows[at] = d->c_rows.table ? d->c_rows.table[row] : row * d->c_rows.pitch;
    }
    return 1;
}

SG_INLINE void multiply_sorted(const product *whole, const sg_direct_convolution *d, const sorted_rows *sorted, sg_int columns) {
    for (sg_int i = d->borders; i >= 0; i--) {
        const sg_int start = i ? sorted->ends[i - 1] : 0;
        product m = *whole;
        m.a_rows = sorted->a_rows + start;
        m.c_rows = sorted->c_rows + start;
        m.rows = (i < d->borders ? sorted->ends[i] : whole->rows) - start;
        if (i < d->borders) {
            const border_entry *const border = (const border_entry *)d->border_table + i;
            m.a_taps = d->border_a_taps + border->first_tap;
            m.b_taps = d->border_b_taps + border->first_tap;
            m.taps = border->taps;
            m.depth = border->depth;
        }
        if (m.rows) multiply(&m, columns);
    }
}
