"""Saved functions travel to an emulated host and back. hosts.sh runs each stage, in one folder.

send        here: saves functions with this machine's code, and records what NumPy computes for them
receive     there: compiles and runs them, saves them again, and runs them without a compiler
take_back   here: the files that return still hold this machine's code
"""

import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim


def training(sample, *layers):
    x, t = sg.input("x", ("batch", *sample)), sg.input("t", ("batch",), "int32")
    model, rng = nn.Sequential(*layers, nn.Linear(5)), np.random.default_rng(0)
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    updates = optim.SGD(model.parameters(), lr=0.02).minimize(loss)
    calls = [(rng.normal(size=(size, *sample)), rng.integers(0, 5, size)) for size in (8, 8, 37)]
    return sg.compile([x, t], [loss], updates=updates, backend="native", threads=2), calls


def library(dtype):
    """One function that calls all of tests/library, and so all that kernels need from libm."""
    from tests.library.cases import CASES

    cases = [case.astype(dtype) for case in CASES.values()]
    inputs = [case.placeholders(f"x{number}_") for number, case in enumerate(cases)]
    outputs = [y for case, xs in zip(cases, inputs) for y in case.build(*xs)]
    function = sg.compile([x for xs in inputs for x in xs], outputs, backend="native", threads=2)
    return function, [[array for case in cases for array in case.arrays]]


# The steps use each driver between them, and are large enough for the pool's threads.
FUNCTIONS = {
    "convolutional": lambda: training(
        (3, 12, 12),
        *(nn.Convolution2D(3, 24, 3, pad=1), nn.BatchNormalization(), F.tanh),
        *(nn.Convolution2D(24, 24, 3, pad=1), F.tanh, nn.Convolution2D(24, 24, 3, 2, groups=24)),
    ),
    "recurrent": lambda: training((9, 16), nn.LSTM(16, 40), lambda ys, state: ys, nn.Dropout(0.2)),
    "transformer": lambda: training((20, 32), nn.TransformerBlock(32, 4, causal=True)),
    "float32": lambda: library("float32"),
    "float64": lambda: library("float64"),
}


def stored(path):
    return list(np.load(path).values())


def results(function, name):
    arrays, count = stored(f"{name}-arguments.npz"), len(function.inputs)
    return [y for first in range(0, len(arrays), count) for y in function(*arrays[first : first + count])]


def assert_same_without_a_compiler(name, expected):
    with mock.patch.dict(os.environ, CC="no-such-compiler", STATICGRAPH_CACHE="empty-cache"):
        got = results(sg.load(f"{name}-returned.sg", backend="native"), name)
    for ours, theirs in zip(got, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


def send(name):
    sys.path.append(str(Path(__file__).parents[2]))
    sg.seed(0)
    function, calls = FUNCTIONS[name]()
    function.save(f"{name}.sg")
    np.savez(f"{name}-arguments", *(array for call in calls for array in call))
    np.savez(f"{name}-results", *results(sg.load(f"{name}.sg", backend="numpy"), name))


def receive(name):
    function = sg.load(f"{name}.sg", backend="native")
    function.save(f"{name}-returned.sg")
    got = results(function, name)
    for ours, theirs in zip(got, stored(f"{name}-results.npz"), strict=True):
        tolerance = {"float32": 1e-4, "float64": 1e-10}.get(theirs.dtype.name, 0)
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10, strict=True)
    assert_same_without_a_compiler(name, got)


def take_back(name):
    assert_same_without_a_compiler(name, results(sg.load(f"{name}.sg", backend="native"), name))


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    for name in FUNCTIONS:
        {"send": send, "receive": receive, "take_back": take_back}[sys.argv[1]](name)
        print(f"{sys.argv[1]}: {name}", flush=True)
