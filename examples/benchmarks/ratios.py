"""Ratios between two ways of running one workload, taking turns in one process.

python ratios.py [inference] [minilm] [threads] [batch] [memory] [winograd] [call] [callers]
"""

import argparse
import dataclasses
import itertools
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
from engines import StaticGraph, batch, burst
from workloads import WORKLOADS

import staticgraph as sg
import staticgraph.functions as F


def alternate(*steps, rounds=21):
    """The median milliseconds of each."""
    times = [[] for _ in steps]
    for _ in range(rounds + 1):
        for step, seen in zip(steps, times, strict=True):
            time.sleep(0.15)  # The other's threads stop spinning.
            seen.append(burst(step))
    return [statistics.median(seen[1:]) for seen in times]


def training(name, size=None, **options):
    work = WORKLOADS[name]
    if size:
        work = dataclasses.replace(work, x=(size, *work.x[1:]), t=(size, *work.t[1:]))
    arrays = batch(work)
    return partial(StaticGraph("native").function(work, *arrays, **options), *arrays)


class Trained(StaticGraph):
    """Normalizes by stored statistics, as a model does once it is trained."""

    def _norm(self, x, g, b):
        mean, var = self.rng.normal(0, 0.1, g.shape), self.rng.uniform(0.5, 1.5, g.shape)
        return self.F.fixed_batch_normalization(x, g, b, sg.state(mean.astype("f4")), sg.state(var.astype("f4")))


def session_beside(function, path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = function.threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def against_onnxruntime(title, function, session, feed):
    (theirs,) = session.run(None, feed)
    np.testing.assert_allclose(function(**feed), theirs, atol=1e-4 * np.abs(theirs).max())
    ours, other = alternate(partial(function, **feed), partial(session.run, None, feed))
    print(f"{title}: {ours:.2f} ms, onnxruntime {other:.2f} ms: {other / ours:.2f}x")


def inference():
    work = WORKLOADS["resnet18"]
    x = sg.input("x", ("batch", *work.x[1:]))
    function = sg.compile([x], work.model(Trained("native"), x), backend="native")
    with tempfile.TemporaryDirectory() as folder:
        sg.export_onnx(function, path := os.path.join(folder, "model.onnx"))
        session = session_beside(function, path)
    for size in (1, 8):
        against_onnxruntime(f"resnet18 inference, batch {size}", function, session, {"x": batch(work)[0][:size]})


def minilm():
    from huggingface_hub import hf_hub_download

    model = sg.import_onnx(path := hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    function = sg.compile(model.inputs, model(*model.inputs), backend="native")
    session, rng = session_beside(function, path), np.random.default_rng(0)
    for size, length in itertools.product((1, 16), (16, 64, 128)):
        ids = rng.integers(1000, 30000, (size, length))
        mask = np.arange(length) < rng.integers(length // 2, length + 1, (size, 1))
        feed = {"input_ids": ids, "attention_mask": mask.astype("int64"), "token_type_ids": np.zeros_like(ids)}
        against_onnxruntime(f"MiniLM inference, batch {size} of {length} tokens", function, session, feed)


def threads():
    one, two = alternate(training("resnet20", threads=1), training("resnet20", threads=2))
    print(f"resnet20: {one:.1f} ms on one thread, {two:.1f} ms on two: {one / two:.2f}x")


def batch_sizes():
    small, large = alternate(training("resnet20", 64), training("resnet20", 640))
    print(f"resnet20: {small:.1f} ms at batch 64, {large:.1f} ms at batch 640: {large / small:.2f} times the time")


def memory():
    free = training("resnet20")
    peak = free.func.plan().peak_bytes
    limited = training("resnet20", memory_limit=peak // 2)
    np.testing.assert_allclose([limited() for _ in range(3)], [free() for _ in range(3)], rtol=1e-5)
    usual, lean = alternate(free, limited)
    print(f"resnet20: {usual:.1f} ms in {peak / 1e6:.1f} MB, ", end="")
    print(f"{lean:.1f} ms in {limited.func.plan().peak_bytes / 1e6:.1f} MB: {lean / usual:.2f} times the time")


def convolution_error(size, ndim, side):
    """The worst of the result and both gradients, against float64 and as a share of the largest element."""
    rng = np.random.default_rng(0)
    image, filters = (8, 64, *(side,) * ndim), (64, 64, *(size,) * ndim)
    arrays = [rng.normal(size=shape).astype("f4") for shape in (image, filters, image)]

    def passes(dtype):
        x, w, gy = (sg.input(name, array.shape, dtype) for name, array in zip("xwg", arrays, strict=True))
        y = F.convolution_nd(x, w, pad=size // 2)
        return sg.compile([x, w, gy], [y, *sg.grad(y, [x, w], [gy])], backend="native")(*arrays)

    pairs = zip(passes("float32"), passes("float64"), strict=True)
    return max(np.abs(got - exact).max() / np.abs(exact).max() for got, exact in pairs)


def winograd():
    direct = mock.patch.dict(os.environ, STATICGRAPH_WINOGRAD="0")
    for size, ndim, side in ((3, 2, 32), (5, 2, 32), (7, 2, 32), (3, 3, 16)):
        errors = (measure(size, ndim, side) for measure in (convolution_error, direct(convolution_error)))
        print("x".join([str(size)] * ndim), "error: {:.0e} with Winograd, {:.0e} without".format(*errors))
    fast, plain = alternate(training("resnet20"), direct(training)("resnet20"))
    print(f"resnet20: {fast:.1f} ms with Winograd, {plain:.1f} ms without: {plain / fast:.2f}x")


def call():
    x = sg.input("x", (4,))
    (milliseconds,) = alternate(partial(sg.compile([x], x + 1, backend="native"), np.ones(4, "f4")))
    print(f"a call that does next to nothing: {milliseconds * 1e3:.1f} microseconds")


def callers():
    """Threads that each call a one-thread inference function of their own, on the same weights."""
    work = WORKLOADS["resnet20"]
    images, x = batch(work)[0][:4], sg.input("x", (4, *work.x[1:]))
    y = work.model(Trained("native"), x)
    functions = [sg.compile([x], y, backend="native", threads=1) for _ in range(2)]

    def serve(function):
        for _ in range(50):
            function(images)

    with ThreadPoolExecutor(2) as pool:
        one, two = alternate(partial(serve, functions[0]), lambda: list(pool.map(serve, functions)))
    print(f"resnet20 inference, batch 4: two callers have {2 * one / two:.2f} times the throughput of one")


MEASURES = {measure.__name__: measure for measure in (inference, minilm, threads, memory, winograd, call, callers)}
MEASURES["batch"] = batch_sizes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="|".join(MEASURES))
    for name in parser.parse_args().names or MEASURES:
        MEASURES[name]()
