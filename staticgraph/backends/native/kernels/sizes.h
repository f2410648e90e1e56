/* sizes.h: fills an image for the sizes of a call, from the tables of sizes.py. */
#include "kernel.h"

typedef union { sg_int number; const void *pointer; void (*function)(void); } sg_word;
/* One value that follows from the sizes: an operator on the values in rows a and b. */
typedef struct { sg_i64 a; sg_i32 b; char operation; } sg_formula;
/* A word that holds such a value, as a number or as an offset from `base`. */
typedef struct { sg_int place, value; const char *base; } sg_patch;

/* Whether the sizes pass all the guards of a plan. Division rounds down. */
SG_LOCAL int sg_evaluate(const sg_formula *formula, const sg_i64 *sizes, sg_i64 *values) {
    for (sg_i64 *value = values; formula->operation; formula++, value++) {
        if (formula->operation == 's' || formula->operation == 'c') {
            *value = formula->operation == 's' ? sizes[formula->a] : formula->a;
            continue;
        }
        const sg_i64 a = values[formula->a], b = values[formula->b];
        switch (formula->operation) {
        case '+': *value = a + b; break;
        case '-': *value = a - b; break;
        case '*': *value = a * b; break;
        case '<': *value = a < b; break;
        case '=': *value = a == b; break;
        case 'v': *value = a < b ? a : b; break;
        case '^': *value = a < b ? b : a; break;
        case 'g':
            if (a != b) return 0;
            break;
        default:
            if (!b) return 0;
            *value = a / b - (a % b && (a < 0) != (b < 0));
            if (formula->operation == '%') *value = a - *value * b;
        }
    }
    return 1;
}

/* The offsets of all indices, in row-major order. The count and the stride of each axis lie before them. */
SG_INLINE void sg_fill_grid(sg_word *offsets, sg_int axes) {
    sg_int length = 1;
    offsets[0].number = 0;
    for (const sg_word *axis = offsets - 2; axes--; axis -= 2) {
        const sg_int count = axis[0].number, stride = axis[1].number;
        for (sg_int at = length; at < length * count; at++) offsets[at].number = offsets[at - length].number + stride;
        length *= count;
    }
}

/* `grids` has the place and the number of axes of each. Both lists end with a place of -1. */
SG_LOCAL void sg_resize(sg_word *words, const sg_patch *patch, const sg_int *grids, const sg_i64 *values) {
    for (; patch->place >= 0; patch++) {
        const sg_int value = (sg_int)values[patch->value];
        if (patch->base) words[patch->place].pointer = patch->base + value;
        else words[patch->place].number = value;
    }
    for (; grids[0] >= 0; grids += 2) sg_fill_grid(words + grids[0], grids[1]);
}
