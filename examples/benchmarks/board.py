"""Exported C on QEMU's Cortex-M4. It needs the tools of ./dev board."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from onnxruntime import quantization

import staticgraph as sg
import staticgraph.functions as F
from examples.sensor_on_cortex_m4 import M4, QEMU
from staticgraph import nn

# Under -icount, an instruction takes a nanosecond, and the board's SysTick ticks in 40.
PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "model.h"
void _start(void);
static void reset(void) { *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; __asm__ volatile("dsb; isb"); _start(); }
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))0x20400000, reset};
static float x[490], y[12];
static __attribute__((noinline)) int stack(int paints) {
    volatile unsigned char below[8192];
    int unused = 0;
    for (int i = 0; paints && i < 8192; i++) below[i] = 0xA5;
    while (below[unused] == 0xA5 && unused < 8191) unused++;
    return 8192 - unused;
}
int main(void) {
    volatile uint32_t *const tick = (volatile uint32_t *)0xE000E010;
    for (int i = 0; i < 490; i++) x[i] = (i * 37 % 101 - 50) / 25.0f;
    model_step(x, y);
    stack(1);
    tick[1] = 0xFFFFFF, tick[2] = 0, tick[0] = 5;
    model_step(x, y);
    const unsigned long ticks = 0xFFFFFF - tick[2];
    printf("%lu %d\\n", 40 * ticks, stack(0));
}
"""


def keyword_spotter():
    """Depthwise, with about 24,000 weights, for 49 frames of 10 coefficients."""
    layers = [nn.Convolution2D(1, 64, (10, 4), stride=2, pad=(4, 1)), F.relu]
    for _ in range(4):
        layers += [nn.Convolution2D(64, 64, 3, pad=1, groups=64), F.relu, nn.Convolution2D(64, 64, 1), F.relu]
    x = sg.input("x", (1, 1, 49, 10))
    return sg.compile([x], nn.Sequential(*layers, lambda h: F.mean(h, (2, 3)), nn.Linear(12))(x), backend="numpy")


class Noise(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter(np.random.default_rng(0).standard_normal((8, 1, 1, 49, 10), "f4"))

    def get_next(self):
        return next(({"x": x} for x in self.samples), None)


def measure(path):
    def call(*command):
        return subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)

    model, folder = sg.import_onnx(path), path.with_suffix("")
    sg.export_c(sg.compile(model.inputs, model(*model.inputs), backend="numpy"), folder, processor="portable")
    (folder / "count.c").write_text(PROGRAM)
    gcc = ["arm-none-eabi-gcc", *M4, "-O2", "-ffunction-sections", "-fdata-sections"]
    call(*gcc, "-c", "model.c")
    call(*gcc, "-nostartfiles", "-Wl,--entry=model_step,--gc-sections", "model.o", "-lm", "-o", "alone")
    text, data, bss = map(int, call("arm-none-eabi-size", "alone").stdout.splitlines()[1].split()[:3])
    call(*gcc, "count.c", "model.o", "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-lm", "-o", "count")
    instructions, stack = map(int, call(*QEMU, "-icount", "shift=0", "-kernel", "count").stdout.split())
    return {"flash": text + data, "RAM": data + bss + stack, "instructions": instructions}


def microcontroller():
    """The bytes that one call needs, and its instructions. The int8 file is that of onnxruntime's quantizer."""
    with tempfile.TemporaryDirectory() as folder:
        plain, quantized = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        sg.export_onnx(keyword_spotter(), plain)
        quantization.quantize_static(plain, quantized, Noise(), per_channel=True)
        for path in (plain, quantized):
            yield {"file": path.stem, **measure(path)}
