"""Builds an exported step for a machine, real or emulated, and runs it there on given arrays."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
ZIG = (sys.executable, "-m", "ziglang", "cc")
WARNINGS = ("-Wall", "-Werror")
STRICT = ("-std=c11", "-pedantic", *WARNINGS)
M4 = ("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16")
M4_START = ("--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", HERE / "cortex_m4.c")
BOARD = ("qemu-system-arm", "-M", "mps2-an386", "-nographic", "-nic", "none", "-semihosting", "-kernel")
WASMTIME = """
import sys, wasmtime
store, wasi = wasmtime.Store(), wasmtime.WasiConfig()
wasi.argv = sys.argv[1:]
wasi.inherit_stdout(), wasi.inherit_stderr(), wasi.preopen_dir(".", ".")
store.set_wasi(wasi)
linker = wasmtime.Linker(store.engine)
linker.define_wasi()
linker.instantiate(store, wasmtime.Module.from_file(store.engine, sys.argv[1])).exports(store)["_start"](store)
"""


def call(folder, *command):
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, f"{command[0]} ended with {done.returncode}: {done.stdout[-500:]}{done.stderr[:3000]}"
    return done.stdout


on_the_board = pytest.mark.skipif(
    not (shutil.which(M4[0]) and shutil.which(BOARD[0])), reason="needs the tools of ./dev board"
)


@dataclass(frozen=True)
class Machine:
    processor: str
    compiler: Sequence[str]
    flags: Sequence[str]
    launcher: Sequence[str] = ()
    linked: Sequence[str | Path] = ()
    byte_order: str = "<"

    def compile(self, folder):
        call(folder, *self.compiler, *self.flags, "-c", "model.c", "-o", "model.o")

    def run(self, folder, source):
        call(folder, *self.compiler, "-O2", *WARNINGS, source, "model.o", *self.linked, "-lm", "-o", "program.exe")
        return call(folder, *self.launcher, "./program.exe")


def _under_wasmtime(processor, flags):
    return Machine(processor, (*ZIG, "-target", "wasm32-wasi", "-s"), flags, (sys.executable, "-c", WASMTIME))


MACHINES = {
    "portable": Machine("portable", ("cc",), ("-O2", *STRICT), linked=("-Wl,-z,now",) * (sys.platform == "linux")),
    "cortex-m4": Machine("portable", M4, ("-O2", *STRICT), BOARD, M4_START),
    "wasm32": _under_wasmtime("wasm32", ("-O2", *WARNINGS)),
    "portable-wasm32": _under_wasmtime("portable", ("-O2", *STRICT)),
    "aarch64": Machine("aarch64", ("aarch64-linux-gnu-gcc",), ("-O2", *WARNINGS), ("qemu-aarch64",), ("-static",)),
    "powerpc": Machine("portable", ("powerpc-linux-gnu-gcc",), ("-O2", *STRICT), ("qemu-ppc",), ("-static",), ">"),
    "windows": Machine("x86-64-v3", (*ZIG, "-target", "x86_64-windows-gnu", "-s"), ("-O2", *WARNINGS), ("wine",)),
    "x86-64-v3": Machine("x86-64-v3", ("cc",), ("-O2", *WARNINGS)),
}


@dataclass
class Trace:
    outputs: list[list[np.ndarray]]  # Of each step.
    checkpoint: Path  # After the last.
    stack_bytes: int  # The most that a call has touched.


def defined(folder, macro):
    """The first value that the header gives it, which is the one for 32 bits."""
    return int(re.search(rf"#define MODEL_{macro} (\d+)", (folder / "model.h").read_text())[1])


def arguments(folder):
    """The role of each, and an array as large as it can be. It is flat if the call takes sizes."""
    header = (folder / "model.h").read_text()
    found = re.findall(r"#define MODEL_(IN|OUT)\w+ (\d+) /\* (\w+) \((.*)\) \*/", header)
    return [
        (role, np.zeros(int(count) if "MODEL_SIZE" in header else [*map(int, re.findall(r"\d+", shape))], dtype))
        for role, count, dtype, shape in found
    ]


def braced(rows):
    return "{" + ", ".join(braced(row) if isinstance(row, list) else str(row) for row in rows or [0]) + "}"


def trace(machine, folder, batches, sizes=None, shapes=None):
    """Runs the step that has been exported to ``folder`` on each batch.

    If it takes sizes, give them and the ``shapes`` of the outputs for each batch.
    """
    every = [(role, x.astype(x.dtype.newbyteorder(machine.byte_order))) for role, x in arguments(folder)]
    inputs, outputs = ([array for role, array in every if role == wanted] for wanted in ("IN", "OUT"))
    sizes, shapes = sizes or [[]] * len(batches), shapes or [[y.shape for y in outputs]] * len(batches)
    fed = [[np.asarray(value, x.dtype) for value, x in zip(batch, inputs, strict=True)] for batch in batches]
    results = [[np.zeros(shape, y.dtype) for shape, y in zip(own, outputs, strict=True)] for own in shapes]
    used = [[array.nbytes for array in xs + ys] for xs, ys in zip(fed, results, strict=True)]
    passed = [*(f"sizes[step][{i}]" for i in range(len(sizes[0]))), *(f"a[{i}]" for i in range(len(every)))]
    (folder / "arguments.h").write_text(
        f"enum {{ STEPS = {len(batches)}, INPUTS = {len(inputs)}, ARGUMENTS = {len(every)} }};\n"
        f"const size_t most_bytes[] = {braced([array.nbytes for _, array in every])};\n"
        f"const size_t bytes[][ARGUMENTS + 1] = {braced(used)};\n"
        f"const long sizes[][{len(sizes[0]) + 1}] = {braced(sizes)};\n"
        f"#define STEP(a) model_step({', '.join(passed)})\n"
    )
    shutil.copy(HERE / "driver.c", folder)
    (folder / "inputs").write_bytes(b"".join(x.tobytes() for batch in fed for x in batch))
    machine.compile(folder)
    stack_bytes = int(machine.run(folder, "driver.c"))
    with (folder / "outputs").open("rb") as file:
        steps = [[np.frombuffer(file.read(y.nbytes), y.dtype).reshape(y.shape) for y in own] for own in results]
    return Trace(steps, folder / "checkpoint", stack_bytes)


def linked_sizes(folder):
    """The text, data and bss of the Cortex-M4 object, with all that it takes from the libraries."""
    call(folder, *M4, "-nostartfiles", "-Wl,--entry=model_step", "model.o", "-lm", "-o", "alone")
    return [*map(int, call(folder, "arm-none-eabi-size", "alone").splitlines()[1].split()[:3])]


def check_footprint(folder, stack_bytes):
    """The header's figures against the linker's, and against the stack that a run on the Cortex-M4 has touched."""
    text, data, bss = linked_sizes(folder)
    stack, callers = defined(folder, "STACK_BYTES"), sum(array.nbytes for _, array in arguments(folder))
    assert 0 < stack_bytes <= stack
    spare = defined(folder, "RAM_BYTES") - (data + bss + stack + callers)
    assert 0 <= spare <= data + 2048  # The data are pointers, which the header counts with 64 bits.
    assert text + data <= defined(folder, "FLASH_BYTES")


def in_chromium(page):
    """The document, once its scripts have run."""
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={page.parent / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    return call(page.parent, "chromium", *flags, "--virtual-time-budget=60000", "--dump-dom", page.as_uri())
