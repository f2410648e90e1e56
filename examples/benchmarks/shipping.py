"""One keyword spotter on each route by which a model can be shipped. It needs the test extra."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import wasmtime

import staticgraph as sg

from . import board
from .harness import alternate, chosen

CLASSES = 12
WEB_RUNTIME = "dist/ort-wasm-simd-threaded.wasm"  # The build of onnxruntime-web for the CPU alone.


class Shipped(NamedTuple):
    files: list[Path]
    call: object  # Runs the model once, and returns its scores.


def as_onnx(function, folder, x):
    sg.export_onnx(function, path := folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(path, options)
    return Shipped([path], lambda: runtime.run(None, {"x": x})[0])


def as_saved_function(function, folder, x):
    function.save(path := folder / "model.sg")
    return Shipped([path], partial(sg.load(path), x))


def as_c(function, folder, x):
    sg.export_c(function, folder)
    build = ["cc", "-O2", "-s", "-shared", "-fPIC", "model.c", "-lm", "-pthread", "-o", "model.so"]
    subprocess.run(build, cwd=folder, check=True)
    code, weights = folder / "model.so", folder / "model.safetensors"
    library, scores = ctypes.CDLL(str(code)), np.zeros((1, CLASSES), "f4")
    library.model_load(bytes(weights))
    addresses = [ctypes.c_void_p(array.ctypes.data) for array in (x, scores)]

    def call():
        library.model_step(*addresses)
        return scores

    return Shipped([code, weights], call)


def as_webassembly(function, folder, x):
    sg.export_c(function, folder, processor="wasm32")
    calls = [f"-Wl,--export={name}" for name in ("model_step", "model_load_buffer", "malloc")]
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "wasm32-wasi", "-mexec-model=reactor"]
    subprocess.run([*zig, "-O2", "-s", *calls, "model.c", "-o", "model.wasm"], cwd=folder, check=True)
    code, weights = folder / "model.wasm", folder / "model.safetensors"
    store = wasmtime.Store()
    module = wasmtime.Instance(store, wasmtime.Module.from_file(store.engine, code), []).exports(store)
    memory, step = module["memory"], module["model_step"]

    def copy_in(content):
        address = module["malloc"](store, len(content))
        memory.write(store, content, address)
        return address

    module["model_load_buffer"](store, copy_in(weights.read_bytes()), weights.stat().st_size)
    features, scores = copy_in(x.tobytes()), copy_in(bytes(4 * CLASSES))

    def call():
        step(store, features, scores)
        return np.frombuffer(memory.read(store, scores, scores + 4 * CLASSES), "f4")[None]

    return Shipped([code, weights], call)


ROUTES = {"onnx": as_onnx, "saved": as_saved_function, "c": as_c, "wasm": as_webassembly}


def row(route, files, latency=""):
    sizes = {file.name: file.stat().st_size for file in files}
    parts = ", ".join(f"{name} {size}" for name, size in sizes.items())
    return {"route": route, "bytes": sum(sizes.values()), "latency, ms": latency, "files": parts}


def shipping(*names, rounds=9, web=""):
    """The bytes to ship, and the time of one call from Python on one thread. It fails unless all routes agree.

    The routes are onnx, saved, c and wasm. With none named, the emulated Cortex-M4 follows if ./dev board has run.
    --web is the folder of npm's onnxruntime-web, whose WebAssembly a page would download beside the ONNX file.
    """
    x = np.random.default_rng(0).standard_normal((1, 1, 49, 10), "f4")
    with tempfile.TemporaryDirectory() as temporary:
        reference = board.keyword_spotter()
        reference.save(path := Path(temporary, "reference.sg"))
        function = sg.load(path, backend="native", threads=1)
        shipped = {}
        for name, ship in chosen(ROUTES, names).items():
            (folder := Path(temporary, name)).mkdir()
            shipped[name] = ship(function, folder, x)
            np.testing.assert_allclose(shipped[name].call(), reference(x), rtol=1e-3, atol=1e-5, err_msg=name)
        times = alternate(*(route.call for route in shipped.values()), rounds=rounds)
        for (name, route), seconds in zip(shipped.items(), times, strict=True):
            yield row(name, route.files, f"{seconds * 1e3:.3f}")
    if web:
        yield row("onnxruntime-web", [Path(web, WEB_RUNTIME)])
    if not names and shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm"):
        yield from board.microcontroller()
