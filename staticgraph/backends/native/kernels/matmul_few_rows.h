/* matmul_few_rows.h: a product of one to four rows, as in decoding. It takes the record of matmul.h. args: a, packed b.
 *
 * It goes as fast as the weights come from memory. So a task reads each of its panels once from end to end, and widens
 * weights of bfloat16 in registers. */
#include "vector.h"

#define FEW_ROWS 4
#define STREAM_AHEAD 2048 /* Bytes. */

/* A word of bfloat16 holds two columns. So of two vectors of sums, one has the even columns and the other the odd ones. */
SG_INLINE void stream_panel(real c[][PANEL], const sg_matmul *p, const real *a, const char *b, const int height, const int is_narrow) {
    const sg_int step_bytes = PANEL * (is_narrow ? 2 : 4), a_pitch = p->rows.a_stride[0], a_step = p->a_step;
    const int low_half = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__;
    vec sums[FEW_ROWS][SG_PANEL_VECTORS] = {0};
    for (const char *const end = b + p->depth.count * step_bytes; b != end; b += step_bytes, a += a_step) {
        UNROLLED for (int line = 0; line < step_bytes; line += SG_LINE_BYTES) SG_PREFETCH(b + line + STREAM_AHEAD);
        UNROLLED for (int j = 0; j < SG_PANEL_VECTORS; j++) {
            const words bits = (words)((const vec *)b)[is_narrow ? j / 2 : j];
            const vec weights = (vec)(!is_narrow ? bits : j % 2 == low_half ? bits << 16 : bits & 0xFFFF0000u);
            UNROLLED for (int i = 0; i < height; i++) sums[i][j] += a[i * a_pitch] * weights;
        }
    }
    UNROLLED for (int i = 0; i < height; i++)
        UNROLLED for (int j = 0; j < SG_PANEL_VECTORS; j++)
            for (int lane = 0; lane < LANES; lane++) c[i][is_narrow ? j / 2 * 2 * LANES + 2 * lane + j % 2 : j * LANES + lane] = sums[i][j][lane];
}

static void few_rows_task(const sg_kernel *k, sg_int task, sg_int thread SG_UNUSED) {
    const sg_matmul *p = k->params;
    const int is_narrow = p->b_form == SG_B_LOADED_PREPACKED;
    const sg_int panels = (p->columns.count + PANEL - 1) / PANEL, tasks = SG_MIN(panels, 4 * k->threads);
    real results[FEW_ROWS][PANEL];
    for (sg_int panel = panels * task / tasks; panel < panels * (task + 1) / tasks; panel++) {
        const real *const a = k->parts.entry.args[0];
        const char *const b = (const char *)k->parts.entry.args[1] + panel * PANEL * p->depth.count * (is_narrow ? 2 : 4);
        UNROLLED for (int height = 1; height <= FEW_ROWS; height++) {
            if (p->rows.count == height && is_narrow) stream_panel(results, p, a, b, height, 1);
            else if (p->rows.count == height) stream_panel(results, p, a, b, height, 0);
        }
        const sg_block block = {.tile = results, .pitch = PANEL, .lines = 1, .rows = p->rows.count, .row_step = 1,
                                .column = panel * PANEL, .columns = SG_MIN(PANEL, p->columns.count - panel * PANEL),
                                .totals = k->workspace};
        sg_run_block(&k->parts.store, &block);
    }
}

SG_EXPORT void sg_run_few_rows(const sg_kernel *k, const sg_runner *runner) {
    const sg_matmul *p = k->params;
    sg_run_with_totals(k, runner, few_rows_task, SG_MIN((p->columns.count + PANEL - 1) / PANEL, 4 * k->threads), 1);
}
