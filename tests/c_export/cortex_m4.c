/* Starts a hosted program on qemu's mps2-an386 board. A fault ends it with a status of its own. */
#include <stdint.h>
#include <stdlib.h>

void _start(void);

static void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* Turns the FPU on. */
    __asm__ volatile("dsb; isb");
    _start();
}

static void fault(void) { _Exit(99); }

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))0x20400000, reset, fault, fault};
