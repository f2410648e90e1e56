"""Stand-ins for NVRTC and for CUDA's modules: the source is compiled as C++, and run by grid.cpp."""

import ctypes
import functools
import json
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from staticgraph.files.cache import digest
from tests.gpu.shim.machine import Violation

HERE = Path(__file__).parent
HEADER = (HERE / "cuda_on_cpu.h").read_text()
FLAGS = ("-x", "c++", "-std=c++17", "-ffp-contract=off", "-fno-exceptions", "-shared", "-fPIC", "-pipe", "-w")
KERNEL = re.compile(r"^SG_KERNEL (\w+)\(([^)]*)\)", re.MULTILINE)


def _build(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS, "-", *flags, "-o", f"{folder}/out.so"]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[:4000]
        return Path(folder, "out.so").read_bytes()


def _open(image, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=f"-{digest(image)}.so") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name, mode)


@functools.cache
def _run_grid():
    run = _open(_build((HERE / "grid.cpp").read_text(), "-O1"), ctypes.RTLD_GLOBAL).run_grid
    run.restype = ctypes.c_bool
    return run


class Compiler:
    version = f"shim {digest(HEADER, Path(__file__).read_text())}"

    def architecture(self, capability):
        return f"sm_{capability}"

    def compile(self, source, architecture):
        """Each kernel gets a caller that unpacks its arguments, and a record of their types."""
        parts = [HEADER, source]
        for name, params in KERNEL.findall(source):
            types = [re.sub(r"(__restrict__ )?\w+$", "", param.strip()) for param in params.split(",")]
            args = ", ".join(f"({kind})args[{index}]" for index, kind in enumerate(types))
            parts.append(f'extern "C" void call_{name}(const long long *args) {{ {name}({args}); }}')
            parts.append(f"const char *types_{name} = {json.dumps(','.join(types))};")
        return _build("\n".join(parts), "-nostdlib", "-Wl,--no-as-needed", "-lm", "-lgcc")


class Module:
    def __init__(self, machine):
        self.machine = machine

    def load(self, cubin):
        self.machine.refuse_in_capture("loading a module")
        assert type(cubin) is bytes
        _run_grid()
        self.library = _open(cubin)

    def get_function(self, name):
        types = ctypes.c_char_p.in_dll(self.library, f"types_{name}").value.decode().split(",")
        return functools.partial(_launch, self.machine, name, self.library[f"call_{name}"], types)


def _launch(machine, name, entry, types, grid, block, args, shared_mem=0, stream=None):
    (blocks,), (threads,) = grid, block
    if not (0 < blocks < 2**31 and 0 < threads <= 1024):
        raise Violation(f"{name} is launched with {blocks} blocks of {threads}")
    if len(args) != len(types) or any(type(arg) is not np.int64 for arg in args):
        raise Violation(f"{name} takes {types}, and got {args}")
    words = (ctypes.c_longlong * len(args))(*args)
    pointers = [word for word, kind in zip(words, types) if "*" in kind]
    machine.counts["launches"] += 1

    def run():
        touched = {machine.on_device(pointer, 1, f"an argument of {name}") for pointer in pointers}
        machine.counts["kernels run"] += 1
        backwards = (machine.counts["kernels run"] * 0x9E3779B1) >> 31 & 1
        if not _run_grid()(entry, words, blocks, threads, backwards):
            raise Violation(f"not all threads of {name} reach the same barrier")
        for allocation in touched:
            allocation.check_fences()

    (stream or machine.current[-1]).put(run)
