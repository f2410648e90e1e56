"""One training step of a workload on each engine, from the same weights.

Run by compare.py as `engines.py ENGINE WORKLOADS_FILE NAME`: it builds the step, prints a JSON line,
then times one burst of steps for each line on its standard input.
"""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from on_jax import Jax
from on_staticgraph import Chainer, StaticGraph
from on_torch import Torch

ENGINES = {
    "torch": lambda: Torch(False, False),
    "torch-cl": lambda: Torch(False, True),
    "compile": lambda: Torch(True, False),
    "compile-cl": lambda: Torch(True, True),
    "jax": Jax,
    "chainer": Chainer,
    "native": lambda: StaticGraph("native"),
    "numpy": lambda: StaticGraph("numpy"),
}


def batch(work, seed=1):
    rng = np.random.default_rng(seed)

    def values(shape, choices):
        return rng.integers(0, choices, shape).astype("i4") if choices else rng.normal(size=shape).astype("f4")

    return values(work.x, work.classes if work.tokens is True else work.tokens), values(work.t, work.classes)


def resident_mb(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith(field))


def burst(step, seconds=0.4, most=60):
    """Median milliseconds. The cap keeps a memorised batch from driving the gradients into denormals."""
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 2 or (time.perf_counter() < deadline and len(times) < most):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def load_workloads(path):
    sys.path.append(str(Path(path).resolve().parent))  # torch.compile needs an importable module
    return importlib.import_module(Path(path).stem).WORKLOADS


def serve(engine, path, name):
    work, layers = load_workloads(path)[name], ENGINES[engine]()
    x, t = batch(work)
    before, start = resident_mb("VmRSS"), time.perf_counter()
    step = layers.build(work, x, t)
    losses = [step()]
    first = time.perf_counter() - start
    print(json.dumps({"first_s": first, "losses": [*losses, step(), step()]}), flush=True)
    for _ in sys.stdin:
        print(json.dumps({"ms": burst(step), "mb": resident_mb("VmHWM") - before}), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
