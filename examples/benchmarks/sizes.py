"""What it costs that sizes vary. It needs what onnx_models.py needs."""

import itertools
import statistics
import tempfile
import time
from functools import partial

import numpy as np
import psutil
import torch

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim

from . import onnx_models
from .harness import Child, alternate, chosen, empty_caches, timed


def minilm(shape_of, trains=True):
    model = sg.import_onnx(onnx_models.download_minilm())
    inputs = [sg.input(x.name, shape_of("batch", "time"), x.dtype) for x in model.inputs]
    if not trains:
        return sg.compile(inputs, model(*inputs), backend="native")
    loss = F.mean(F.mean(model(*inputs, train=True), 1) ** 2)
    return sg.compile(inputs, loss, updates=optim.Adam(model.parameters(), lr=1e-5).minimize(loss), backend="native")


def sentences(batch, time):
    return list(onnx_models.sentences(batch, time).values())


def graph_network(shape_of):
    x, labels = sg.input("x", shape_of("nodes", 64)), sg.input("labels", shape_of("nodes"), "int64")
    source, target = (sg.input(name, shape_of("edges"), "int64") for name in ("source", "target"))
    layers, h = nn.Sequential(nn.Linear(64), nn.Linear(64), nn.Linear(7)), x
    for layer in layers:
        h = layer(F.relu(h))
        h = F.scatter_add(h, target, h[source] * 0.25)
    loss = F.softmax_cross_entropy(h, labels)
    updates = optim.Adam(layers.parameters()).minimize(loss)
    return sg.compile([x, labels, source, target], loss, updates=updates, backend="native")


def graphs(nodes, edges):
    rng = np.random.default_rng(nodes)
    return [
        rng.normal(size=(nodes, 64)).astype("f4"),
        rng.integers(7, size=nodes),
        *rng.integers(nodes, size=(2, edges)),
    ]


def convolutions(shape_of):
    x, labels = sg.input("x", shape_of("batch", 3, "height", "width")), sg.input("t", shape_of("batch"), "int64")
    stages = [(32, 1), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1)]
    layers = [[nn.Convolution2D(None, n, 3, stride, 1), nn.BatchNormalization(n), F.relu] for n, stride in stages]
    model = nn.Sequential(*itertools.chain(*layers), partial(F.mean, axis=(2, 3)), nn.Linear(10))
    loss = F.softmax_cross_entropy(model(x), labels)
    return sg.compile([x, labels], loss, updates=optim.Adam(model.parameters()).minimize(loss), backend="native")


def pictures(batch, height, width):
    rng = np.random.default_rng(height)
    return [rng.normal(size=(batch, 3, height, width)).astype("f4"), rng.integers(10, size=batch)]


# Each with its arguments, the range in which it meets new sizes, and a size of another range.
MODELS = {
    "minilm": (minilm, sentences, {"batch": (9, 16), "time": (33, 64)}, (4, 20)),
    "minilm-inference": (partial(minilm, trains=False), sentences, {"batch": (3, 4), "time": (33, 64)}, (1, 12)),
    "graph": (graph_network, graphs, {"nodes": (2800, 3200), "edges": (10000, 12000)}, (900, 3000)),
    "convolutions": (convolutions, pictures, {"batch": (5, 8), "height": (33, 64), "width": (33, 64)}, (3, 24, 20)),
}


def named(*shape):
    return shape


def _added_by_new_sizes(function, arguments, sizes):
    """The first call with each size against the second. An earlier size comes before both."""
    earlier, ratios = arguments(*sizes[0]), []
    for arrays in itertools.starmap(arguments, sizes[1:]):
        first, second = [(function(*earlier), timed(function, *arrays))[1] for _ in range(2)]
        ratios.append(first / second)
    return statistics.median(ratios) - 1


def ranges(*names, sizes=25, rounds=5):
    """Prepares a range of sizes. Times new sizes in it, two sizes in turn, and three beside graphs of fixed shapes."""
    rng = np.random.default_rng(0)
    for name, (make, arguments, bounds, distant) in chosen(MODELS, names).items():
        function = make(named)
        function.prepare(**bounds)
        drawn = (tuple(int(rng.integers(low, high + 1)) for low, high in bounds.values()) for _ in range(sizes))
        met = list(dict.fromkeys(drawn))
        added = _added_by_new_sizes(function, arguments, met)
        near, far = (partial(function, *arguments(*size)) for size in (met[0], distant))
        *alone, in_turn = alternate(near, far, lambda: (near(), far()), rounds=rounds)  # noqa: B023
        speeds = []
        for size in met[:3]:
            values = dict(zip(bounds, size, strict=True))
            fixed = make(lambda *shape, values=values: [values.get(axis, axis) for axis in shape])
            general, literal = alternate(*(partial(f, *arguments(*size)) for f in (function, fixed)), rounds=rounds)
            speeds.append(literal / general)
        yield {
            "model": name,
            "a call, ms": f"{alone[0] * 1e3:.1f}",
            "a new size adds": f"{added:.1%}",
            "in turn / alone": f"{in_turn / sum(alone):.2f}",
            "speed / a fixed shape's": ", ".join(f"{speed:.2f}" for speed in speeds),
        }


def _first_calls(name):
    make, arguments, bounds, _ = MODELS[name]
    function, arrays = make(named), arguments(*(high for _, high in bounds.values()))
    yield [timed(function, *arrays) for _ in range(6)]


def first_call(*names):
    """The first call in a new process, from an empty cache and from a warm one, in steps."""
    for name in chosen(MODELS, names):
        row = {"model": name}
        with empty_caches():
            for cache in ("empty", "warm"):
                with Child(_first_calls, name) as child:
                    first, *later = next(child)
                row[f"{cache} cache"] = f"{first:.2f} s, {first / statistics.median(later):.1f} steps"
        yield row


def many_sizes(*, sizes=10_000):
    """The memory of a process that trains the graph network on so many different sizes."""
    function, rng = graph_network(named), np.random.default_rng(0)
    function.prepare(nodes=(100, 400), edges=(300, 1000))
    every = list(itertools.product(range(100, 401), range(300, 1001)))
    for count, place in enumerate(rng.choice(len(every), sizes, replace=False), 1):
        function(*graphs(*every[place]))
        if count % (sizes // 5) == 0 or count == sizes // 10:
            yield {"sizes": count, "resident MB": f"{psutil.Process().memory_info().rss / 1e6:.1f}"}


# The free axes of the models that PyTorch exports, with their ranges.
FREE_AXES = {
    "mobilenet": {0: ("batch", 1, 2), 2: ("height", 96, 256), 3: ("width", 96, 256)},
    "encoder": {0: ("batch", 1, 8), 1: ("time", 8, 200)},
}


def serving(*names, requests=200):
    """Answers a stream of requests whose sizes are new, after ``prepare`` from an empty cache, beside onnxruntime."""
    rng = np.random.default_rng(0)
    for name, axes in chosen(FREE_AXES, names).items():
        make, sample = onnx_models.EXPORTED[name]
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder, empty_caches():
            free = {axis: label for axis, (label, _, _) in axes.items()}
            example, path = (torch.randn(4, *sample),), f"{folder}/model.onnx"
            torch.onnx.export(make().eval(), example, path, input_names=["x"], dynamic_shapes=(free,), verbose=False)
            function = onnx_models.compiled(sg.import_onnx(path))
            preparing = timed(partial(function.prepare, **{label: (low, high) for label, low, high in axes.values()}))
            session = onnx_models.session_for(path, function.threads)
        stream = []
        for _ in range(requests):
            drawn = {axis: rng.integers(low, high + 1) for axis, (_, low, high) in axes.items()}
            stream.append(rng.normal(size=[drawn.get(*own) for own in enumerate((1, *sample))]).astype("f4"))
        engines = {function: [], lambda x, session=session: session.run(None, {"x": x})[0]: []}
        for first in range(0, requests, 20):
            for engine, times in engines.items():
                time.sleep(0.15)
                times += [timed(engine, x) for x in stream[first : first + 20]]
        for x in stream[:10]:
            np.testing.assert_allclose(*(engine(x) for engine in engines), atol=1e-3)
        ours, theirs = engines.values()
        yield {
            "model": name,
            "prepare, s": f"{preparing:.1f}",
            "times as fast": f"{sum(theirs) / sum(ours):.2f}",
            "slowest, ms": f"{max(ours) * 1e3:.1f}",
            "onnxruntime's": f"{max(theirs) * 1e3:.1f}",
        }
