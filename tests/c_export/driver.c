/* Runs a step for each batch in the file "inputs", and writes "outputs" and "checkpoint". Between steps the state goes
 * through a buffer. It prints the most stack that a call has touched. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

#include "arguments.h"

enum { PAINTED = 1 << 15, PAINT = 0xA5 };
static size_t deepest;
static char saved[1 + MODEL_SAVED_BYTES];

/* Paints the stack below the caller's frame, or finds how far down the paint is gone. */
__attribute__((noinline)) static void visit_stack(int paint) {
    volatile unsigned char area[PAINTED], *volatile const start = area;
    size_t at = 0;
    while (paint && at < PAINTED) start[at++] = PAINT;
    while (at < PAINTED && start[at] == PAINT) at++;
    if (PAINTED - at > deepest) deepest = PAINTED - at;
}

#define CHECKED(call)                                 \
    do {                                              \
        visit_stack(1);                               \
        const int status = call;                      \
        visit_stack(0);                               \
        if (status) return puts(#call), 10 + status; \
    } while (0)

int main(void) {
    FILE *inputs = fopen("inputs", "rb"), *outputs = fopen("outputs", "wb"), *checkpoint = fopen("checkpoint", "wb");
    void *arrays[ARGUMENTS + 1];
    for (int i = 0; i < ARGUMENTS; i++) arrays[i] = malloc(most_bytes[i] + 1);
#ifndef MODEL_RAM_BYTES
    CHECKED(model_load("model.safetensors"));
#endif
    for (int step = 0; step < STEPS; step++) {
        for (int i = 0; i < INPUTS; i++)
            if (fread(arrays[i], 1, bytes[step][i], inputs) != bytes[step][i]) return 1;
        CHECKED(STEP(arrays));
        for (int i = INPUTS; i < ARGUMENTS; i++) fwrite(arrays[i], 1, bytes[step][i], outputs);
        CHECKED(model_save_buffer(saved + 1, MODEL_SAVED_BYTES));
        if (step != 1) continue;
#ifdef MODEL_RAM_BYTES
        model_reset();
#else
        CHECKED(model_load("model.safetensors"));
#endif
        CHECKED(model_load_buffer(saved + 1, MODEL_SAVED_BYTES));
    }
    fwrite(saved + 1, 1, MODEL_SAVED_BYTES, checkpoint);
#ifndef MODEL_RAM_BYTES
    CHECKED(model_save("model.safetensors"));
#endif
    printf("%lu\n", (unsigned long)deepest);
    return fclose(outputs) || fclose(checkpoint);
}
