"""Narrow layers over many rows run a block of rows at a time, and steps that carry nothing run at once."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native.target import NativeTarget


def plain(x, layers):
    return F.mean(layers(x) ** 2), []


def with_slopes(x, layers):
    slope = sg.grad(layers(x), x)
    return F.mean((sg.grad(slope[..., 0], x) - 1) ** 2), []


def with_results(x, layers):
    y = layers(x)
    return F.mean(F.dropout(y, 0.25) ** 2), [y, F.max(y, 0)]


def centered(x, layers):
    y = layers(x)
    return F.mean((y - F.mean(y, 0)) ** 2), []


def root_of_mean(x, layers):
    return F.sqrt(F.mean(layers(x) ** 2)), []


def rows_meet(x, layers):
    y = layers(x)
    return F.mean((y[1:] - y[:-1]) ** 2), []


def step(loss_of, shape, width, dtype, **options):
    sg.seed(0)
    rng = np.random.default_rng(0)
    sizes = (shape[-1], width, width, width, 2)
    weights = [sg.parameter((rng.normal(size=(n, m)) / m**0.5).astype(dtype)) for m, n in itertools.pairwise(sizes)]
    biases = [sg.parameter(np.full(n, 0.25, dtype)) for n in sizes[1:-1]]

    def layers(h):
        for w, b in zip(weights, biases):
            h = F.tanh(F.linear(h, w, b, n_batch_axes=h.ndim - 1))
        return F.linear(h, weights[-1], n_batch_axes=h.ndim - 1)

    x = sg.input("x", shape, dtype)
    loss, others = loss_of(x, layers)
    return sg.compile([x], [loss, *others, *sg.grad(loss, weights + biases)], **options)


@pytest.mark.parametrize(
    ("loss_of", "in_blocks"),
    [
        (plain, True),
        (with_slopes, True),
        (with_results, True),
        (centered, False),
        (root_of_mean, False),
        (rows_meet, False),
    ],
)
@settings(max_examples=2)
@given(st.sampled_from([(1601, 3), (2000, 5), (77, 23, 2)]), st.sampled_from([16, 21]), st.sampled_from([1, 2, 5]))
def test_blocks_give_the_results_of_the_whole(loss_of, in_blocks, shape, width, threads):
    data = np.random.default_rng(1).normal(size=shape).astype("f4")
    expected = step(loss_of, shape, width, "f8", backend="numpy", optimize=False)(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NativeTarget, "cache_bytes", 48 << 10)
        function = step(loss_of, shape, width, "f4", backend="native", threads=threads)
        results = function(data)
        assert any(kernel.body for kernel in function.plan().kernels) == in_blocks
        repeated = step(loss_of, shape, width, "f4", backend="native", threads=threads)(data)
    for got, want, again in zip(results, expected, repeated):
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * np.abs(want).max())
        np.testing.assert_array_equal(got, again)


def test_memory_hardly_grows_with_the_rows():
    few, many = (step(with_slopes, (rows, 2), 48, "f4", backend="native", threads=2).plan() for rows in (192, 19200))
    assert many.arena_bytes < 6 * few.arena_bytes


@pytest.mark.parametrize("reverse", [False, True])
def test_steps_without_carries_are_shared_among_threads(reverse):
    rng = np.random.default_rng(0)
    data, ids = rng.normal(size=(101, 9, 40)).astype("f4"), rng.integers(0, 40, 101).astype("i4")
    w = sg.parameter(rng.normal(size=(40, 40)).astype("f4"))
    x, t = sg.input("x", data.shape), sg.input("t", ids.shape, "int32")
    _, y = sg.scan(lambda _, own: (None, F.relu(own[0] @ (2 * w)) + w[own[1]]), None, (x, t), reverse=reverse)
    function = sg.compile([x, t], y, backend="native", threads=4)
    for _ in range(2):
        w.value = rng.normal(size=w.shape)
        expected = np.maximum(data.astype("f8") @ (2 * w.value), 0) + w.value[ids, None]
        np.testing.assert_allclose(function(data, ids), expected, atol=1e-4)
    ids[70] = 40
    with pytest.raises(IndexError, match="40"):
        function(data, ids)


def test_chains_that_wait_for_each_other(monkeypatch):
    """Each has a sum that the other's second output needs, so their scans cannot both stay whole."""
    monkeypatch.setattr(NativeTarget, "cache_bytes", 4096)
    rng, x = np.random.default_rng(0), sg.input("x", (2000, 4))
    rows, weights = rng.standard_normal(x.shape, "f4"), rng.standard_normal((2, 4, 16), "f4")

    def sums(x, tanh):
        a, b = (tanh(x @ w) for w in weights)
        means = a.mean(0), b.mean(0)
        return [tanh(a + means[1]).sum(0), tanh(b + means[0]).sum(0)]

    function = sg.compile([x], sums(x, F.tanh), backend="native")
    kernels = function.plan().kernels
    assert any(kernel.name == "scan" for kernel in kernels)
    assert sum("matmul" in kernel.ops for kernel in kernels if not kernel.body) == 1
    np.testing.assert_allclose(function(rows), sums(rows.astype("f8"), np.tanh), atol=1e-2)
