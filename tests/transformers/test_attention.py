"""Attention and two derivatives against the formula in float64. STATICGRAPH_TEST_EXAMPLES sets the number of seeds."""

import os
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native import backend as native
from staticgraph.backends.native import cpu
from staticgraph.backends.native.toolchain import find_toolchain
from tests.native.test_processors import PROCESSORS, ZIG
from tests.onnx_export.runtime import session
from tests.operators.cases import Case
from tests.operators.checks import run
from tests.transformers.formula import check, in_numpy, on, random_case

SEEDS = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "8"))
attention = F.scaled_dot_product_attention


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_on_numpy(seed):
    check(random_case(seed), on("numpy", optimize=seed % 4 > 0))


@pytest.mark.parametrize("seed", range(100, 100 + 2 * SEEDS))
def test_in_blocks(seed, small_blocks):
    check(random_case(seed), on("numpy"))


@pytest.mark.parametrize(("queries", "order"), [(1, 0), (70, 1)])
@pytest.mark.parametrize("is_added", [False, True])
def test_padding_that_starts_anywhere_in_a_tile(queries, order, is_added):
    rng, visible = np.random.default_rng(0), np.arange(150) < np.array([150, 128, 67, 1, 0])[:, None, None, None]
    mask = np.where(visible, 0, -np.inf).astype("f4") if is_added else visible
    arrays = [rng.standard_normal((5, *shape), "f4") for shape in ((2, queries, 32), (1, 150, 32), (1, 150, 240))]
    check(Case(attention, in_numpy, [*arrays, mask], {}), on("native"), order)


@pytest.mark.parametrize("seed", range(200, 200 + SEEDS))
def test_second_derivatives_on_native(seed, request):
    if seed % 2:
        request.getfixturevalue("small_blocks")
    check(random_case(seed), on("native", threads=2))


@pytest.mark.parametrize("seed", range(300, 300 + 4 * SEEDS))
def test_the_native_kernels(seed, monkeypatch):
    monkeypatch.setattr(cpu, "PARALLEL_CYCLES", 1)
    check(random_case(seed, ["float32", "float32", "float64"][seed % 3]), on("native", threads=1 + seed % 4), order=1)


@pytest.mark.parametrize("seed", range(400, 400 + 2 * SEEDS))
def test_through_onnxruntime(seed, tmp_path):
    def exported(inputs, tensors, values):
        sg.export_onnx(sg.compile(inputs, tensors, backend="numpy"), tmp_path / "m.onnx")
        return session(tmp_path / "m.onnx").run(None, {x.name: value for x, value in zip(inputs, values)})

    check(random_case(seed), exported)


@pytest.mark.parametrize("processor", [*PROCESSORS, "zig"])
def test_other_processors_and_compilers(processor, monkeypatch):
    if processor == "zig":
        monkeypatch.setenv("CC", subprocess.list2cmdline(ZIG))
    else:
        own, chosen = find_toolchain(), PROCESSORS[processor]
        other = type(own)(own.command, own.flags, "", chosen, f"{own.fingerprint}{chosen}")
        monkeypatch.setattr(native, "find_toolchain", lambda: other)
    for seed in (301, 303, 306):
        check(random_case(seed, "float32"), on("native"), order=1)


def test_dropout_drops_weights_and_the_gradient_shares_the_mask(backend):
    """With the identity as v, the result is the weights themselves."""
    rng = np.random.default_rng(0)
    q, k, seed = rng.normal(size=(2, 90, 8)), rng.normal(size=(2, 70, 8)), rng.normal(size=(2, 90, 70))
    eye = np.stack([np.eye(70)] * 2)

    def build(q, k, v):
        y = attention(q, k, v, dropout=0.25)
        return [y, *sg.grad(y, [q, k, v], sg.constant(seed))]

    y, gq, gk, gv = run(backend, build, q, k, eye)
    p, factor = in_numpy(q, k, eye), (y != 0) / 0.75
    assert abs((y == 0).mean() - 0.25) < 0.02 and (factor[0] != factor[1]).any()
    gs = p * (seed * factor - (seed * y).sum(-1, keepdims=True)) * 8**-0.5
    for got, wanted in zip((y, gq, gk, gv), (p * factor, gs @ k, gs.swapaxes(1, 2) @ q, y.swapaxes(1, 2) @ seed)):
        assert_allclose(got, wanted, atol=1e-12)


def test_large_scores_and_a_finite_mask(backend):
    """Beside -1e9 the scores of a row that is all masked vanish in float32, so it is a plain mean."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(130, 4)).astype("f4") for _ in range(3))
    mask = np.where(np.arange(130)[:, None] > np.arange(130), 0, -1e9).astype("f4")
    y, gv = run(backend, lambda *xs: [y := attention(*xs), sg.grad(y, xs[2])], q, k, v, mask)
    assert_allclose(y, [v.mean(0), *in_numpy(q, k, v, mask.astype("f8"))[1:]], atol=1e-5)
    assert_allclose(gv.sum(0), 130, rtol=1e-5)
    assert_allclose(run(backend, attention, q * 300, k, v), in_numpy(q * 300.0, k.astype("f8"), v), atol=1e-3)


@pytest.mark.parametrize("shapes", [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0), (1, 3, 4, 1100)])
def test_empty_and_very_wide_operands(backend, shapes):
    (heads, queries, keys, width), rng = shapes, np.random.default_rng(0)
    q, k, v = (rng.normal(size=(heads, *shape)) for shape in ((queries, width), (keys, width), (keys, 2)))
    wanted = in_numpy(q, k, v) if heads else np.zeros((0, queries, 2))
    assert_allclose(run(backend, attention, q, k, v), wanted, atol=1e-12, strict=True)


def test_heads_are_read_and_written_in_place():
    x = sg.input("x", (4, 100, 3, 6, 32))
    qkv = F.transpose(x, (2, 0, 3, 1, 4))
    y = F.transpose(attention(qkv[0], qkv[1], qkv[2], causal=True), (0, 2, 1, 3))
    W = sg.parameter(np.ones((192, 192), "f4"))
    kernels = sg.compile([x], F.linear(y.reshape(400, 192), W), backend="native").plan().kernels
    assert [kernel.name for kernel in kernels if kernel.phase != "setup"] == ["attention", "matmul"]


@pytest.mark.parametrize(
    ("shapes", "options", "error", "words"),
    [
        ([(3, 4), (3, 5), (3, 4)], {}, sg.ShapeError, "got q of"),
        ([(3, 4), (3, 4), (2, 4)], {}, sg.ShapeError, "got q of"),
        ([(5, 3, 4), (2, 3, 4), (2, 3, 4)], {}, sg.ShapeError, "5 heads in q and 2"),
        ([(3, 4)] * 3, {"mask": np.ones((2, 3), bool)}, sg.ShapeError, "the mask"),
        ([(3, 4)] * 3, {"mask": np.ones((3, 3), "i4")}, sg.DTypeError, "true attends"),
        ([(3, 4)] * 3, {"dropout": 1}, sg.ArgumentError, "dropout=1"),
    ],
)
def test_refusals(shapes, options, error, words):
    with pytest.raises(error, match=words):
        attention(*map(np.ones, shapes), **options)
