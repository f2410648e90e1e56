/* Scores the factory's classifier on this fan, adapts it, stores the result, and scores it again. */
#include "board.h"
#include "sensor.h"

enum { WINDOWS = 200, NO_LABEL = -1 };

/* A window and a checkpoint are never needed at once. */
static union {
    float window[SENSOR_IN0_WINDOW_COUNT];
    char checkpoint[SENSOR_SAVED_BYTES];
} buffer;

static void run(const char *title, int learns) {
    unsigned right = 0;
    for (int i = 0; i < WINDOWS; i++) {
        int32_t truth, guess;
        board_read_sensor(buffer.window, sizeof buffer.window);
        board_read_sensor(&truth, sizeof truth); /* On a real device, somebody would press a button. */
        const int32_t label = learns ? truth : NO_LABEL;
        if (sensor_step(buffer.window, &label, &guess)) board_exit(1);
        right += guess == truth;
    }
    board_print(title), board_print_number(right), board_print(" of "), board_print_number(WINDOWS), board_print(" right\n");
}

int main(void) {
    run("before adapting: ", 0);
    run("while adapting: ", 1);
    if (sensor_save_buffer(buffer.checkpoint, sizeof buffer.checkpoint)) return 1;
    board_store(buffer.checkpoint, sizeof buffer.checkpoint);

    sensor_reset(); /* As after a loss of power. */
    board_recall(buffer.checkpoint, sizeof buffer.checkpoint);
    if (sensor_load_buffer(buffer.checkpoint, sizeof buffer.checkpoint)) return 1;
    run("after adapting: ", 0);
    return 0;
}
