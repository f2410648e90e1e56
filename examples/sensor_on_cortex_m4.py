"""A vibration classifier that adapts its last layer, over an int8 body, on a Cortex-M4 with 256 KB of RAM.

It is trained here on one fan, and then meets another, which turns faster and has its sensor mounted askew. The
vibrations are simulated, and so is the board.

apt-get install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm
python examples/sensor_on_cortex_m4.py [--out DIR]
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim

SOURCES = Path(__file__).resolve().parent / "cortex_m4"
CONDITIONS = ("healthy", "unbalanced", "misaligned", "worn bearing")
SAMPLES, RAM_BYTES, NO_LABEL = 128, 256 << 10, -1
M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
QEMU = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-nic", "none", "-semihosting"]


def record(rng, count, speed, tilt):
    """Windows of a three-axis accelerometer, and the fan's condition in each. ``speed`` is in turns per window."""
    labels = rng.integers(len(CONDITIONS), size=count, dtype="i4")
    turns = speed * rng.uniform(0.9, 1.1, (count, 1)) * np.arange(SAMPLES) / SAMPLES + rng.random((count, 1))
    angle, condition = 2 * np.pi * turns, labels[:, None]
    swing = np.where(condition == 1, 1.2, 0.5) * rng.uniform(0.8, 1.2, (count, 1))
    knocks = (condition == 3) * np.exp(-6 * (turns * 1.6 % 1)) * rng.normal(0, 1.5, turns.shape)
    x, y, z = swing * np.cos(angle) + knocks, swing * np.sin(angle), (condition == 2) * 0.6 * np.sin(2 * angle)
    axes = np.stack([x * np.cos(tilt) + z * np.sin(tilt), y, z * np.cos(tilt) - x * np.sin(tilt)], axis=1)
    return (axes + rng.normal(0, 0.2, axes.shape)).astype("f4"), labels


def unit(channels, ksize):
    return nn.ConvolutionND(1, None, channels, ksize, stride=2, nobias=True), nn.BatchNormalization(), F.relu


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/cortex-m4"))
    args = parser.parse_args()

    sg.seed(0)
    rng = np.random.default_rng(0)
    x, t = sg.input("window", ("batch", 3, SAMPLES)), sg.input("label", ("batch",), "int32")
    head = nn.Linear(len(CONDITIONS))
    model = nn.Sequential(*unit(16, 7), *unit(32, 5), *unit(64, 3), lambda h: F.mean(h, 2), head)
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    train = sg.compile([x, t], loss, updates=optim.Adam(model.parameters(), lr=3e-3).minimize(loss))
    for windows, labels in data.batches(*record(rng, 6400, speed=6, tilt=0), size=32, seed=0):
        train(windows, labels)

    # One step both classifies and learns. Without a label its gradient is zero, so plain SGD changes nothing.
    scores = model(x)
    updates = optim.SGD(head.parameters(), lr=0.05).minimize(F.softmax_cross_entropy(scores, t, ignore_label=NO_LABEL))
    # The body is frozen, so it is stored and multiplied as int8. The head stays float32.
    guess = {"guess": F.argmax(scores, 1)}
    adapt = sg.compile([x, t], guess, updates=updates, memory_limit=RAM_BYTES, precision="int8")
    exported = sg.export_c(adapt, args.out, name="sensor", processor="portable", batch=1)
    print(f"the header says at most {exported.ram_bytes} bytes of RAM and {exported.flash_bytes} of flash", flush=True)

    strict = ["-std=c11", "-pedantic", "-Wall", "-Werror", "-O2", "-I."]
    link = ["-nostartfiles", "--specs=nano.specs", "-T", SOURCES / "board.ld", "-Wl,--print-memory-usage", "-lm"]
    sources = [SOURCES / "firmware.c", SOURCES / "board.c", "sensor.c"]
    subprocess.run(["arm-none-eabi-gcc", *M4, *strict, *sources, *link, "-o", "firmware.elf"], cwd=args.out, check=True)

    windows, labels = record(rng, 600, speed=10, tilt=1.2)  # firmware.c scores 200, learns from 200, and scores 200.
    recording = np.hstack([windows.reshape(len(labels), -1).view("i4"), labels[:, None]])
    recording.tofile(args.out / "recording.bin")
    subprocess.run([*QEMU, "-kernel", "firmware.elf"], cwd=args.out, stdin=subprocess.DEVNULL, check=True)

    adapt.load_state(args.out / "adapted.safetensors")
    accuracy = sg.compile([x, t], F.accuracy(scores, t))(windows[400:], labels[400:])
    print(f"the same in Python, from the device's checkpoint: {round(200 * float(accuracy))} of 200 right")


if __name__ == "__main__":
    main()
