/* Random products in every form, against three plain loops. The numbers are small integers, so all sums are exact.
 * Each array has just the size that product.h promises, so AddressSanitizer sees any read beyond it. */
#define TEST(name) JOINED(name, real)

static real *TEST(numbers)(sg_int count) {
    real *const values = malloc((count + !count) * sizeof(real));
    for (sg_int i = 0; i < count; i++) values[i] = between(-4, 4);
    return values;
}

static void TEST(one_product)(void) {
    enum { ROW_MAJOR, TRANSPOSED, STRIDED, TILED, WINDOWS, LANEWISE, MOST_ROWS = 40, MOST_TAPS = 3 };
    const int form = between(ROW_MAJOR, LANEWISE), has_taps = form >= WINDOWS;
    const sg_int columns = form == TILED ? PANEL : between(1, form == LANEWISE ? LANEWISE_COLUMNS : PANEL);
    const sg_int width = WHOLE_VECTORS(columns), depth = between(1, between(0, 1) ? 9 : 70);
    sg_int a_rows[MOST_ROWS], c_rows[MOST_ROWS], a_taps[MOST_TAPS] = {0}, b_taps[MOST_TAPS];
    prefetch_queue queue;
    clear_prefetches(&queue);
    product p = {.rows = between(1, MOST_ROWS), .taps = has_taps ? between(0, MOST_TAPS) : 1, .depth = depth,
                 .b_step = width + between(0, 3), .b_across = LANES, .c_pitch = width + between(0, 3),
                 .accumulate = between(0, 1), .prefetches = &queue, .in_tiles = form == TILED};
    p.a_step = form == ROW_MAJOR ? 1 : form == TRANSPOSED ? p.rows : form == TILED ? SG_TILE_ROWS : between(1, 2);
    p.a_pitch = form == TRANSPOSED || form == TILED ? 1 : depth * p.a_step + between(0, 2);
    if (form == TILED || (has_taps && between(0, 1))) p.a_rows = a_rows;
    if (has_taps && between(0, 1)) p.c_rows = c_rows;
    if (has_taps && between(0, 1)) p.b_taps = b_taps;
    if (has_taps) p.a_taps = a_taps;
    sg_int last_row = 0, last_tap = 0;
    for (sg_int m = 0; m < p.rows; m++) {
        a_rows[m] = p.a_rows ? between(0, 99) : m * p.a_pitch;
        if (form == TILED) a_rows[m] = m / SG_TILE_ROWS * SG_TILE_ROWS * depth + m % SG_TILE_ROWS;
        c_rows[m] = (p.c_rows ? p.rows - 1 - m : m) * p.c_pitch;
        last_row = SG_MAX(last_row, a_rows[m]);
    }
    for (sg_int t = 0; t < p.taps; t++) {
        if (has_taps) a_taps[t] = between(0, 20);
        b_taps[t] = (p.b_taps ? p.taps - 1 - t : t) * depth * p.b_step;
        last_tap = SG_MAX(last_tap, a_taps[t]);
    }
    const sg_int c_size = p.rows * p.c_pitch;
    real *const a = TEST(numbers)(last_row + last_tap + (depth - 1) * p.a_step + (form == LANEWISE ? width : 1));
    real *const b = TEST(numbers)(p.taps * depth * p.b_step), *const c = TEST(numbers)(c_size);
    real *const expected = memcpy(TEST(numbers)(c_size), c, c_size * sizeof(real));
    for (sg_int m = 0; m < p.rows; m++)
        for (sg_int n = 0; n < width; n++) {
            real sum = p.accumulate ? c[c_rows[m] + n] : 0;
            for (sg_int t = 0; t < p.taps; t++)
                for (sg_int k = 0; k < depth; k++)
                    sum += a[a_rows[m] + a_taps[t] + k * p.a_step + (form == LANEWISE ? n : 0)] * b[b_taps[t] + k * p.b_step + n];
            expected[c_rows[m] + n] = sum;
        }

    /* Prefetches may point anywhere, and change only which inner loops run. */
    for (int spans = between(0, 3); spans; spans--) prefetch_span(&queue, c, between(1, 3000), 4096, between(1, 9));
    pace_prefetches(&queue, 0, between(1, 2000));
    p.a = a;
    p.b = b;
    p.c = c;
    if (has_taps) {
        multiply_in_k_blocks(&p, columns, between(1, 200), form == LANEWISE);
    } else if (form == TILED && between(0, 1)) {
        const sg_int tiles = between(0, 5), steps = between(1, 50), source_step = tiles * SG_TILE_ROWS + 8;
        real *const source = TEST(numbers)(steps * source_step), *const packed = TEST(numbers)(tiles * steps * SG_TILE_ROWS);
        const tiled_copy copy = {.tiles = packed, .source = source, .pitch = steps * SG_TILE_ROWS, .depth = steps, .whole = tiles};
        const sg_int done = multiply_while_packing(&p, &copy, source_step);
        assert(done <= steps);
        for (sg_int k = 0; k < done; k++)
            for (sg_int m = 0; m < tiles * SG_TILE_ROWS; m++)
                assert(packed[m / SG_TILE_ROWS * copy.pitch + k * SG_TILE_ROWS + m % SG_TILE_ROWS] == source[k * source_step + m]);
        packed_steps += done;
        free(source);
        free(packed);
    } else {
        multiply(&p, columns);
    }
    for (sg_int i = 0; i < c_size; i++) assert(c[i] == expected[i]);
    free(a);
    free(b);
    free(c);
    free(expected);
}
