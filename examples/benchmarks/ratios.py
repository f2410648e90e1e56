"""staticgraph against itself: two ways to run one step, which take turns in one process."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import staticgraph as sg
import staticgraph.functions as F

from .engines.on_staticgraph import StaticGraph, Trained
from .harness import alternate, chosen, take_turns, timed
from .workloads import WORKLOADS, select


def plans(*names):
    """The planned peak of each workload, and how much of its arena is lost to gaps. Nothing is compiled."""
    for name, work in select(names).items():
        plan = StaticGraph().function(work).plan()
        gaps = plan.arena_bytes / plan.live_bytes - 1
        yield {
            "workload": name,
            "peak, MB": f"{plan.peak_bytes / 1e6:.1f}",
            "arena above the live bytes": f"{gaps:.2%}",
        }


def step_of(work, **options):
    return partial(StaticGraph().function(work, **options), *work.batch())


def precision(*names, seconds=3.0):
    """Each workload with precision="bfloat16" beside float32, in turns of single steps."""
    for name, work in select(names).items():
        steps = step_of(work, precision="bfloat16"), step_of(work)
        np.testing.assert_allclose(*(step() for step in steps), rtol=0.02)
        turns = take_turns([partial(timed, step) for step in steps], math.ceil(seconds / 2 / timed(steps[1])), 0)
        narrow, wide = (step.func.plan() for step in steps)
        yield {
            "workload": name,
            "time / float32's": f"{np.median(np.divide(*turns)):.3f}",
            "arena, MB": f"{narrow.arena_bytes / 1e6:.1f}",
            "arena / float32's": f"{narrow.arena_bytes / wide.arena_bytes:.2f}",
            "products in bfloat16": sum(kernel.precision == "bfloat16" for kernel in narrow.kernels),
        }


def peak_of(step):
    return step.func.plan().peak_bytes


def threads(work):
    return {"two threads": step_of(work, threads=2), "one": step_of(work, threads=1)}


def batch(work):
    large = dataclasses.replace(work, x=(10 * work.x[0], *work.x[1:]), t=(10 * work.t[0], *work.t[1:]))
    return {f"batch {own.x[0]}": step_of(own) for own in (work, large)}


def memory(work):
    free = step_of(work)
    limited = step_of(work, memory_limit=peak_of(free) // 2)
    np.testing.assert_allclose([limited() for _ in range(3)], [free() for _ in range(3)], rtol=1e-5)
    return {f"in {peak_of(step) / 1e6:.1f} MB": step for step in (free, limited)}


def direct(work):
    return {"with Winograd": step_of(work), "without": step_of(work, winograd=False)}


def callers(work):
    """Each has a one-thread inference function of its own, on the same weights."""
    images, x = work.batch()[0][:4], sg.input("x", (4, *work.x[1:]))
    y, pool = work.forward(Trained(), x), ThreadPoolExecutor(2)
    functions = [sg.compile([x], y, backend="native", threads=1) for _ in range(2)]

    def serve(function):
        for _ in range(50):
            function(images)

    return {"two callers": lambda: list(pool.map(serve, functions)), "one": lambda: list(map(serve, functions))}


def call(_):
    x = sg.input("x", (4,))
    ones = np.ones(4, "f4")
    return {"x + 1": partial(sg.compile([x], x + 1, backend="native"), ones), "in NumPy": lambda: ones + 1}


def vocabulary(_, rows=4096, width=64, classes=50_000):
    rng = np.random.default_rng(0)
    h, weights = (sg.parameter(rng.normal(size=(count, width)).astype("f4") / 4) for count in (rows, classes))
    logits = F.linear(h, weights)
    loss = F.softmax_cross_entropy(logits, rng.integers(classes, size=rows))
    outputs = [loss, *sg.grad(loss, [h, weights])]
    # Logits that something else reads are stored whole.
    steps = [partial(sg.compile([], own, backend="native")) for own in ([*outputs, logits[0, 0]], outputs)]
    return {f"in {peak_of(step) / 1e6:.0f} MB": step for step in steps}


PAIRS = {pair.__name__: pair for pair in (threads, batch, memory, direct, callers, call, vocabulary)}


def ratios(*names, workload="resnet20", rounds=21):
    """Times two ways to run one step: threads, batch, memory, direct, callers, call or vocabulary."""
    for name, make in chosen(PAIRS, names).items():
        ways = make(chosen(WORKLOADS, [workload])[workload])
        first, second = alternate(*ways.values(), rounds=rounds)
        yield {
            "pair": name,
            "first, ms": f"{first * 1e3:.4g}",
            "second, ms": f"{second * 1e3:.4g}",
            "second / first": f"{second / first:.2f}",
            "first; second": "; ".join(ways),
        }


def winograd(*kernels, channels=64):
    """The worst error of a convolution and its gradients, against float64 and as a share of the largest element."""

    def passes(arrays, dtype, **options):
        x, w, gy = (sg.input(name, array.shape, dtype) for name, array in zip("xwg", arrays, strict=True))
        y = F.convolution_nd(x, w, pad=w.shape[-1] // 2)
        return sg.compile([x, w, gy], [y, *sg.grad(y, [x, w], [gy])], backend="native", **options)(*arrays)

    for kernel in kernels or ("3x3", "5x5", "7x7", "3x3x3"):
        sides, rng = tuple(map(int, kernel.split("x"))), np.random.default_rng(0)
        image = (8, channels, *[16 if len(sides) == 3 else 32] * len(sides))
        arrays = [rng.normal(size=shape).astype("f4") for shape in (image, (channels, channels, *sides), image)]
        exact, row = passes(arrays, "float64"), {"kernel": kernel}
        for title, is_on in (("with Winograd", True), ("without", False)):
            pairs = zip(passes(arrays, "float32", winograd=is_on), exact, strict=True)
            row[title] = f"{max(np.abs(got - want).max() / np.abs(want).max() for got, want in pairs):.0e}"
        yield row
