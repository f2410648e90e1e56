/* qemu's mps2-an386. Files on the host stand in for the sensor and the storage, through Arm's semihosting calls. */
#include "board.h"

#include <stdint.h>
#include <string.h>

#include "sensor.h"

enum { OPEN = 1, CLOSE = 2, WRITE = 5, READ = 6, EXIT = 0x20, TO_READ = 1, TO_WRITE = 5, FINISHED = 0x20026 };
static uintptr_t console, sensor;

static uintptr_t host(uintptr_t call, uintptr_t a, const void *b, uintptr_t c) {
    const uintptr_t words[] = {a, (uintptr_t)b, c};
    register uintptr_t result __asm__("r0") = call;
    register const uintptr_t *arguments __asm__("r1") = words;
    __asm__ volatile("bkpt 0xAB" : "+r"(result) : "r"(arguments) : "memory");
    return result;
}

_Noreturn void board_exit(int status) {
    for (;;) host(EXIT, FINISHED, (void *)status, 0);
}

static uintptr_t open_file(const char *path, uintptr_t mode) { return host(OPEN, (uintptr_t)path, (void *)mode, strlen(path)); }

static void transfer(uintptr_t call, uintptr_t file, const void *data, size_t bytes) {
    if (host(call, file, data, bytes)) board_exit(2);
}

static void use_storage(uintptr_t call, const void *data, size_t bytes) {
    const uintptr_t file = open_file("adapted.safetensors", call == READ ? TO_READ : TO_WRITE);
    transfer(call, file, data, bytes);
    host(CLOSE, file, 0, 0);
}

void board_read_sensor(void *to, size_t bytes) { transfer(READ, sensor, to, bytes); }
void board_store(const void *from, size_t bytes) { use_storage(WRITE, from, bytes); }
void board_recall(void *to, size_t bytes) { use_storage(READ, to, bytes); }
void board_print(const char *text) { transfer(WRITE, console, text, strlen(text)); }

void board_print_number(unsigned number) {
    if (number >= 10) board_print_number(number / 10);
    board_print((char[]){(char)('0' + number % 10), 0});
}

/* The stack is at the bottom of the RAM, so that an overflow is a fault. The firmware's own frames get 256 bytes. */
__attribute__((section(".stack"))) static uint64_t stack[(SENSOR_STACK_BYTES + 256) / 8];
extern char data_in_flash[], data_start[], data_end[], bss_end[]; /* From board.ld. */
int main(void);

void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* Turns the FPU on. */
    __asm__ volatile("dsb; isb");
    memcpy(data_start, data_in_flash, (size_t)(data_end - data_start));
    memset(data_end, 0, (size_t)(bss_end - data_end));
    console = open_file(":tt", TO_WRITE), sensor = open_file("recording.bin", TO_READ);
    board_exit(main());
}

static void fault(void) { board_exit(3); }

__attribute__((section(".vectors"), used)) static const struct {
    void *stack_top;
    void (*handlers[3])(void);
} vectors = {stack + sizeof stack / sizeof *stack, {reset, fault, fault}};
