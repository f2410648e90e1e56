/* lanes.h: loads and stores for drivers that give each lane of a vector a problem of its own, from a stack of them. */
#include "gather.h"

typedef struct {
    real *at;
    sg_int count;         /* Of lanes in use. The others repeat the last problem. */
    sg_int starts[LANES]; /* From `at`. */
} lane_places;

/* Where problem number `index` starts in an argument. */
SG_INLINE sg_int stacked_offset(const sg_stack *stack, const sg_stacked *operand, sg_int index) {
    sg_int offset = 0;
    for (sg_int axis = stack->axes - 1; axis > 0; axis--) {
        offset += index % stack->extent[axis] * operand->stride[axis];
        index /= stack->extent[axis];
    }
    return offset + index * operand->stride[0];
}

SG_LOCAL void find_lanes(lane_places *found, const sg_kernel *k, const sg_stack *stack, const sg_stacked *operand, sg_int first) {
    found->at = k->parts.entry.args[operand->arg];
    found->count = SG_MIN(LANES, stack->count - first);
    for (sg_int lane = 0; lane < LANES; lane++)
        found->starts[lane] = stacked_offset(stack, operand, first + SG_MIN(lane, found->count - 1));
}

/* to[i * pitch] gets the element at `start + i * step` of each problem. */
SG_LOCAL void load_lanes(vec *to, sg_int pitch, const lane_places *from, sg_int start, sg_int step, sg_int count) {
    const real *const at = from->at + start;
    sg_int starts[LANES]; /* For all that the compiler knows, a store could change those in *from. */
    UNROLLED for (int lane = 0; lane < LANES; lane++) starts[lane] = from->starts[lane];
    sg_int i = 0;
    if (adjacent(starts, LANES))
        for (; i < count; i++) to[i * pitch] = *(const vec *)(at + starts[0] + i * step);
    else if (step == 1)
        for (; i + 4 <= count; i += 4) {
            real *lines[4];
            UNROLLED for (int j = 0; j < 4; j++) lines[j] = (real *)(to + (i + j) * pitch);
            transpose_rows(lines, at + i, starts, LANES);
        }
    for (; i < count; i++) {
        vec element = {0};
        UNROLLED for (int lane = 0; lane < LANES; lane++) LANE(element, lane) = at[starts[lane] + i * step];
        to[i * pitch] = element;
    }
}

SG_LOCAL void store_lanes(const vec *from, sg_int pitch, const lane_places *to, sg_int start, sg_int step, sg_int count) {
    real *const at = to->at + start;
    const sg_int lanes = to->count;
    sg_int done = 0;
    if (adjacent(to->starts, LANES))
        for (real *const first = at + to->starts[0]; done < count; done++) *(vec *)(first + done * step) = from[done * pitch];
    else if (step == 1 && LANES >= 4) {
        sg_int offsets[8];
        count_by(offsets, 8, pitch * LANES);
        done = count / 8 * 8;
        for (sg_int lane = 0; lane < lanes; lane += 4) {
            real *lines[4];
            UNROLLED for (int j = 0; j < 4; j++) lines[j] = at + to->starts[(lane + j) % LANES];
            for (sg_int i = 0; i < done; i += 8) {
                real *const parts[4] = {lines[0] + i, lines[1] + i, lines[2] + i, lines[3] + i};
                transpose_rows(parts, (const real *)(from + i * pitch) + lane, offsets, 8);
            }
        }
    }
    for (sg_int lane = 0; lane < lanes && done < count; lane++) {
        real *const own = at + to->starts[lane];
        for (sg_int i = done; i < count; i++) own[i * step] = ((const real *)(from + i * pitch))[lane];
    }
}
