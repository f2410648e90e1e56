"""vmap against a loop, and jvp against finite differences. STATICGRAPH_TEST_EXAMPLES sets the number of seeds."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from staticgraph.ir.graph import Graph, moved
from staticgraph.ops.cast import StopGradient
from staticgraph.ops.loop import all_nodes, transplant
from staticgraph.ops.updates import AttachedUpdate
from tests.loops.bodies import InGraph, RandomLoop
from tests.operators.checks import assert_close, run
from tests.passes.graph_builder import Case
from tests.transformers.formula import names

SEEDS = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "40"))


class InFloat64(Case):
    dtype = property(lambda self: np.dtype("float64"), lambda self, value: None)


def random_graph(seed):
    """Its leaves, their values and its outputs. It updates nothing, and no gradient is stopped."""
    if seed % 4 == 3:
        loop = RandomLoop(seed, InGraph, named=False)
        leaves, values, outputs = loop.inputs, loop.arrays, loop.outputs
    else:
        case = InFloat64(seed)
        leaves, outputs = case.inputs + case.parameters, case.outputs
        values = case.feed() + [parameter.value for parameter in case.parameters]
    ends = Graph(outputs).rebuild(
        lambda node, inputs: inputs[0] if isinstance(node.op, AttachedUpdate) else moved(node, inputs)
    )

    def function(*xs):
        copies = transplant(ends.outputs, lambda node: dict(zip(leaves, xs)).get(node))
        return [copies[y] for y in ends.outputs]

    return function, [np.asarray(value) for value in values], ends


@pytest.mark.parametrize("seed", range(SEEDS))
def test_vmap_equals_a_loop(seed):
    (function, values, _), rng = random_graph(seed), np.random.default_rng(seed)
    axes = [0 if place == 0 or rng.random() < 0.5 else None for place in range(len(values))]
    examples = [
        [x * scale if axis == 0 and x.dtype.kind == "f" else x for x, axis in zip(values, axes)]
        for scale in (1, 0.9, -0.8)
    ]
    batch = [column[0] if axis is None else np.stack(column) for column, axis in zip(zip(*examples), axes)]
    xs = [
        sg.input(f"x{i}", x.shape if axis is None else ("batch", *x.shape[1:]), x.dtype)
        for i, (x, axis) in enumerate(zip(batch, axes))
    ]
    got = sg.compile(xs, sg.vmap(function, axes)(*xs), backend="native" if seed % 10 == 0 else "numpy")(*batch)
    for y, expected in zip(got, zip(*(run("numpy", function, *example, optimize=False) for example in examples))):
        expected = np.stack(expected)
        assert_allclose(y, expected, rtol=0, atol=1e-8 * max(1, np.abs(expected * 1.0).max(initial=0)), strict=True)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_jvp_equals_finite_differences(seed):
    while any(isinstance(node.op, StopGradient) for node in all_nodes(random_graph(seed)[2])):
        seed += 1000
    (function, values, _), rng, step = random_graph(seed), np.random.default_rng(seed), 1e-7
    tangents = {place: rng.normal(size=x.shape) for place, x in enumerate(values) if x.dtype.kind == "f"}

    def shifted(by):
        return run("numpy", function, *(x + by * tangents[i] if i in tangents else x for i, x in enumerate(values)))

    got = run("numpy", lambda *xs: sg.jvp(function(*xs), [xs[i] for i in tangents], list(tangents.values())), *values)
    for y, above, below in zip(got, shifted(step), shifted(-step), strict=True):
        expected = (above - below) / (2 * step) if y.dtype.kind == "f" else np.zeros_like(y)
        scale = max(1, np.abs(expected * 1.0).max(initial=0), np.abs(above * 1.0).max(initial=0))
        assert_allclose(y, expected, rtol=0, atol=1e-5 * scale, strict=True)


def small_network():
    sg.seed(0)
    layers = (
        nn.Convolution2D(2, 4, 3, pad=1, groups=2),
        nn.GroupNormalization(2),
        F.relu,
        nn.Deconvolution2D(4, 3, 2, 2),
    )
    return nn.Sequential(*layers, lambda h: F.max_pooling_2d(h, 3), nn.Linear(5))


def test_per_example_gradients_need_no_loop(backend):
    model, rng = small_network(), np.random.default_rng(0)
    x, t = sg.input("x", ("batch", 2, 5, 5)), sg.input("t", ("batch",), "int32")

    def gradients(x, t):
        return sg.grad(F.softmax_cross_entropy(model(x), t), model.parameters())

    each = sg.compile([x, t], sg.vmap(lambda x, t: gradients(x[None], t[None]))(x, t), backend=backend)
    one, images, labels = (
        sg.compile([x, t], gradients(x, t), backend="numpy"),
        rng.normal(size=(6, 2, 5, 5)),
        rng.integers(5, size=6),
    )
    for got, expected in zip(each(images, labels), zip(*(one(images[i, None], labels[i, None]) for i in range(6)))):
        assert_close(got, np.stack(expected), "float32")
    assert "scan" not in names(each.plan(batch=6))


def test_trees_axes_and_nesting():
    a, b = np.arange(6.0).reshape(2, 3), np.arange(4.0)

    def build(a, b):
        outer = sg.vmap(lambda row: sg.vmap(lambda y, x: x["a"] * y, (0, None))(b, {"a": row}), -1)
        return {"outer": outer(a), "same": sg.vmap(lambda _: (b, None))(a)}

    got = run("numpy", build, a, b)
    assert_allclose(got["outer"], np.einsum("ij,k->jki", a, b))
    assert_allclose(got["same"][0], [b, b])


def test_examples_take_their_own_branches_and_steps(backend):
    def collatz(x):
        def one(pair):
            return sg.cond(F.fmod(pair[0], 2) > 0, lambda: 3 * pair[0] + 1, lambda: pair[0] / 2), pair[1] + 1

        return sg.while_loop(lambda pair: pair[0] > 1, one, (x, 0), max_steps=200)[1]

    assert run(backend, sg.vmap(collatz), [1.0, 6, 27]).tolist() == [0, 8, 111]


def test_whole_matrices_of_derivatives():
    A, point, v = np.arange(9.0).reshape(3, 3) / 9, np.array([0.3, -1, 2]), np.array([1.0, 2, 3])
    x = sg.input("x", ("n",), "f8")
    y, unused = F.sin(A @ x), sg.parameter(np.ones(2))
    outputs = [
        *sg.jacobian(y, [x, unused]),
        sg.hessian(y, x),
        sg.hvp(y, x, v),
        sg.jvp({"y": y}, (x, unused), (v, None))["y"],
    ]
    first, second = np.cos(A @ point)[:, None] * A, -A.T * np.sin(A @ point) @ A
    for got, expected in zip(
        sg.compile([x], outputs, backend="numpy")(point), [first, np.zeros((3, 2)), second, second @ v, first @ v]
    ):
        assert_allclose(got, expected, atol=1e-12, strict=True)


def test_refusals():
    x, norm = sg.input("x", (3, 2, 4)), nn.BatchNormalization(4)
    for words, call in [
        ("running statistics", lambda: sg.vmap(lambda row: norm(row, train=True))(x)),
        ("argument 1", lambda: sg.vmap(F.add)(x, x[:2])),
        ("an axis 3", lambda: sg.vmap(F.sin, 3)(x)),
        ("2 in_axes", lambda: sg.vmap(F.sin, (0, 0))(x)),
        ("no argument", lambda: sg.vmap(F.sin, None)(x)),
        ("a tangent has shape", lambda: sg.jvp(x * x, x, x[0])),
        ("another form", lambda: sg.jvp(x * x, [x], [x, x])),
    ]:
        with pytest.raises(sg.Error, match=words):
            call()
