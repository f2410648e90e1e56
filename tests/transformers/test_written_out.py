"""Attention that is written out becomes the kernel, and large softmaxes never exist whole."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg
import staticgraph.functions as F
from tests.onnx_import import models
from tests.operators.checks import assert_close
from tests.transformers.formula import names

TIME = 70
LOWER = np.tri(TIME, dtype=bool)


def scores(q, k):
    return F.matmul(q, k, transb=True)


def earlier(q):
    return F.arange(q.shape[-2])[:, None] >= F.arange(q.shape[-2])


def merged(x):
    return x.reshape(-1, *x.shape[-2:])


FORMS = {
    "plain": lambda q, k, v, b: F.softmax(scores(q, k), -1) @ v,
    "scaled first": lambda q, k, v, b: F.softmax((q * 0.3) @ F.transpose(k, (0, 1, 3, 2)), 3) @ v,
    "divided": lambda q, k, v, b: F.softmax(scores(q, k) / 3 + b, -1) @ v,
    "bias, then scale": lambda q, k, v, b: F.softmax((b + scores(q, k)) * 0.5, -1) @ v,
    "learned scale": lambda q, k, v, b: F.softmax(scores(q, k) * F.exp(b[:, :1, :1]), -1) @ v,
    "positions": lambda q, k, v, b: F.softmax(F.where(earlier(q), scores(q, k), -np.inf), -1) @ v,
    "constant mask": lambda q, k, v, b: F.softmax(F.where(~LOWER, -1e9, scores(q, k) * 0.5), -1) @ v,
    "added mask": lambda q, k, v, b: F.softmax(scores(q, k) + np.where(LOWER, 0, -np.inf), -1) @ v,
    "both masks": lambda q, k, v, b: F.softmax(F.where(b > -1, scores(q, k), -30) - b[0, :1] + (LOWER * 9.0), -1) @ v,
    "merged heads": lambda q, k, v, b: F.softmax(scores(merged(q), merged(k)).reshape(2, 3, TIME, TIME) + b, -1) @ v,
    "shared keys": lambda q, k, v, b: F.softmax(scores(q, k[:, :1]), -1) @ v[0, 0],
    "dropout": lambda q, k, v, b: F.dropout(F.softmax(scores(q, k), -1), 0.3) @ v,
}
SHAPES = [(2, 3, TIME, 8), (2, 3, TIME, 8), (2, 3, TIME, 5), (3, TIME, TIME)]


def both_ways(build, backend, monkeypatch):
    """The results with their gradients, which equal those of the graph as written, and the kernels."""
    rng = np.random.default_rng(0)
    xs, arrays = [sg.input(f"x{i}", s, "f8") for i, s in enumerate(SHAPES)], [rng.normal(size=s) for s in SHAPES]

    def function(**options):
        sg.seed(0)
        y = build(*xs)
        return sg.compile(xs, [y, *(g for g in sg.grad(F.sin(y), xs) if g is not None)], **options)

    ours = function(backend=backend)
    monkeypatch.setattr("staticgraph.passes.rewrites.attention._match", lambda node: None)
    written = function(backend="numpy", optimize=False)(*arrays)
    monkeypatch.undo()
    for got, wanted in zip(ours(*arrays), written, strict=True):
        assert_close(got, wanted, "float64")
    return ours.plan()


@pytest.mark.parametrize("form", FORMS)
def test_forms(form, monkeypatch):
    plan = both_ways(FORMS[form], "native", monkeypatch)
    assert names(plan).count("attention") == 2 and not any("einsum" in kernel.ops for kernel in plan.kernels)


@pytest.mark.parametrize(
    "build",
    [
        lambda q, k, v, b: F.softmax(scores(q, k), 2) @ v,
        lambda q, k, v, b: F.matmul(F.softmax(scores(q, k), -1), v, transa=True),
        lambda q, k, v, b: F.softmax(F.tanh(scores(q, k)), -1) @ v,
        lambda q, k, v, b: F.softmax(b - scores(q, k), -1) @ v,
        lambda q, k, v, b: (p := F.softmax(scores(q, k), -1)) @ v + p[..., :5],
    ],
)
def test_lookalikes_keep_their_meaning(build, monkeypatch):
    assert "attention" not in names(both_ways(build, "native", monkeypatch))


def test_the_gradient_of_the_weights_can_be_asked_for():
    q, v = sg.input("q", (4, 3), "f8"), sg.input("v", (4, 2), "f8")
    p = F.softmax(scores(q, q), -1)
    got = sg.compile([q, v], sg.grad(p @ v, p), backend="numpy")(np.ones((4, 3)), np.arange(8.0).reshape(4, 2))
    assert_allclose(got, [[1, 5, 9, 13]] * 4)


ONNX_FORMS = {
    "as exporters write it": (
        18,
        "t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, t)  d = Div(s, root)  m = Add(d, mask)"
        "  p = Softmax <axis = -1> (m)  y = MatMul(p, v)",
    ),
    "with a guard": (
        18,
        "t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, t)  m = Add(s, mask)  p = Softmax <axis = -1> (m)"
        "  bad = IsNaN(p)  safe = Where(bad, zero, p)  y = MatMul(safe, v)",
    ),
    "before opset 13": (
        11,
        "t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, t)  p = Softmax <axis = 3> (s)  y = MatMul(p, v)",
    ),
    "the operator": (23, "y = Attention (q, k, v)"),
    "the causal operator": (23, "y = Attention <is_causal = 1> (q, k, v)"),
    "the operator with a mask": (23, "y = Attention (q, k, v, mask)"),
}


@pytest.mark.parametrize("form", ONNX_FORMS)
def test_in_an_onnx_file(form):
    (opset, nodes), sequence = ONNX_FORMS[form], "float[batch, 3, time, 8]"
    inputs = f"{sequence} q, {sequence} k, {sequence} v, float[batch, 1, time, time] mask"
    model = models.parse(inputs, nodes, opset, root=3.0, zero=0.0)
    module = sg.import_onnx(model)
    function, feed = models.compiled(module, "native"), models.feed_for(module.inputs, {"batch": 2, "time": TIME})
    feed["mask"][0, 0, 3] = -np.inf if form in ("with a guard", "the operator with a mask") else 0
    models.assert_same(function(**feed), models.on_runtime(model, feed))
    assert sum("attention" in name for name in names(function.plan(batch=2, time=TIME))) == 1


@pytest.mark.parametrize(
    "build", [lambda *xs: F.scaled_dot_product_attention(*xs[:3], causal=True), FORMS["positions"]]
)
def test_memory_is_linear_in_time(backend, build):
    xs = [sg.input(name, (1, 4, "time", 32)) for name in "qkv"]
    function = sg.compile(xs, sg.grad(F.sin(build(*xs, None)), xs), backend=backend)
    assert function.plan(time=16384).peak_bytes < 9 * function.plan(time=2048).peak_bytes


def classifier(rows, width, classes, dtype="f4", **options):
    x, t = sg.input("x", (rows, width), dtype), sg.input("t", (rows,), "int32")
    W, b = sg.input("W", (classes, width), dtype), sg.input("b", (classes,), dtype)
    loss = F.softmax_cross_entropy(F.linear(x, W, b), t, **options)
    return [x, W, b, t], [loss, *sg.grad(loss, [x, W, b])]


def test_the_logits_never_exist_whole(backend):
    assert sg.compile(*classifier(4096, 64, 50_000), backend=backend).plan().peak_bytes < 4096 * 50_000


@pytest.mark.parametrize("rows", [24, 31])
@pytest.mark.parametrize("reduce", ["mean", "no"])
def test_cross_entropy_in_blocks(backend, small_blocks, rows, reduce):
    rng = np.random.default_rng(0)
    x, W, b, t = rng.normal(size=(rows, 5)), rng.normal(size=(90, 5)), rng.normal(size=90), rng.integers(90, size=rows)
    t[::7] = -1
    function = sg.compile(*classifier(rows, 5, 90, "f8", reduce=reduce), backend=backend)
    p = np.exp(x @ W.T + b)
    p, share = p / p.sum(1, keepdims=True), (t >= 0) / ((t >= 0).sum() if reduce == "mean" else 1)
    losses, g = -np.log(p[np.arange(rows), t]) * share, (p - np.eye(90)[t]) * share[:, None]
    for got, wanted in zip(
        function(x, W, b, t), [losses.sum() if reduce == "mean" else losses, g @ W, g.T @ x, g.sum(0)]
    ):
        assert_allclose(got, wanted, atol=1e-12)
    assert any(kernel.body for kernel in function.plan().kernels)
    t[-1] = 90
    with pytest.raises(sg.BoundsError, match="90"):
        function(x, W, b, t)
