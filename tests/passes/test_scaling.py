"""Planning is near-linear and repeatable. Work is counted in Python calls, which no other load disturbs."""

import cProfile
import os
import pstats
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.passes.fusing_backend import compile_on


def chain(x, w):
    for _ in range(x.shape[0] // 2):
        x = F.tanh(x * w[0])
    return x


def wide(x, w):
    return sum(F.tanh(x @ (w * scale)) for scale in range(x.shape[0] // 4))


def stacked_recurrence(x, w):
    steps = x.shape[0] // 8
    x = x[:steps]
    for _ in range(2):
        states = [w[0]]
        for time in range(steps):
            states.append(F.tanh(states[-1] @ w + x[time]))
        x = F.stack(states[1:])
    return x


def shrinking(x, w):
    x, total = x * w[0], 0
    for _ in range(x.shape[0] // 3):
        x = x[1:]
        total = total + x[0]
    return total


def calls_to_plan(model, operators):
    with cProfile.Profile() as profile:
        x, w = sg.input("x", (operators, 4)), sg.parameter(np.ones((4, 4), "float32"))
        loss = F.sum(model(x, w))
        compile_on("fusing", [x], loss, updates=optim.SGD([w], 0.1).minimize(loss)).plan()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("model", [chain, wide, stacked_recurrence, shrinking])
def test_eight_times_the_operators_take_about_eight_times_the_work(model):
    assert calls_to_plan(model, 1200) < 10 * calls_to_plan(model, 150)


def classifier(x):
    return F.softmax_cross_entropy(nn.Linear(32, 4096)(x[:2048]), np.zeros(2048, "int32"))


def narrow_network(x):
    return F.mean(nn.Sequential(nn.Linear(48), F.tanh, nn.Linear(48), F.tanh, nn.Linear(1))(x) ** 2)


@pytest.mark.parametrize("region", [classifier, narrow_network])
def test_eight_times_the_blocked_regions_take_about_eight_times_the_work(region):
    def calls(count):
        x = sg.input("x", (20_000, 32))
        loss = sum(region(x) for _ in range(count))
        weights = sg.compile([x], loss).state.values()
        step = sg.compile([x], loss, updates=optim.SGD(weights, 0.1).minimize(loss), backend="native")
        with cProfile.Profile() as profile:
            plan = step.plan()
        assert sum(kernel.name == "scan" for kernel in plan.kernels) >= count
        return pstats.Stats(profile).total_calls

    assert calls(48) < 10 * calls(6)


PRINT_SOURCES = """
import hashlib, sys
import staticgraph as sg
from tests.passes.graph_builder import Case
from tests.passes.models import residual_network, training_step

earlier = [sg.input("x", (3,)) * 2 for _ in range(int(sys.argv[1]))]  # Shifts ids and addresses.
texts = [sg.compile(c.inputs, c.outputs, updates=c.updates, threads=2).source() for c in map(Case, range(8))]
limit = training_step(residual_network(), "native", threads=2).plan(batch=64).peak_bytes * 7 // 8
texts.append(training_step(residual_network(), "native", threads=2, memory_limit=limit).source(batch=64))
print(*(hashlib.sha256(text.encode()).hexdigest() for text in texts))
"""


def test_the_same_graph_gives_the_same_c_whatever_the_hash_seed():
    def digests(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed, "STATICGRAPH_BACKEND": "native"}
        command, root = [sys.executable, "-c", PRINT_SOURCES, seed], Path(__file__).parents[2]
        return subprocess.run(command, env=environment, cwd=root, check=True, stdout=subprocess.PIPE).stdout.split()

    first = digests("1")
    assert len(set(first)) == 9
    assert digests("777") == first


def test_graph_deeper_than_the_recursion_limit(backend):
    h = x = sg.input("x", (4,), "float64")
    for _ in range(1200):
        h = h * 0.999 + 0.001
    value, slope = sg.compile([x], [h, sg.grad(h, x)], backend=backend)(np.full(4, 3.0))
    np.testing.assert_allclose(value, 1 + 2 * 0.999**1200, rtol=1e-9)
    np.testing.assert_allclose(slope, 0.999**1200, rtol=1e-9)
