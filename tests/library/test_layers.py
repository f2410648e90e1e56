"""Layers against their formulas in NumPy and SciPy, and initializers against their distributions."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats
from scipy.special import expit, logsumexp

import staticgraph as sg
from staticgraph import initializers, nn
from tests.operators.checks import assert_close, run


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def scrambled(layer):
    """Its weights, after each has been made random."""
    rng = np.random.default_rng(1)
    layer.load_state_dict({name: rng.normal(size=w.shape).astype(w.dtype) for name, w in layer.state_dict().items()})
    return layer.state_dict()


@pytest.mark.parametrize(
    ("make", "groups"), [(lambda: nn.GroupNormalization(2, 6), 2), (lambda: nn.InstanceNormalization(6), 6)]
)
def test_norms(backend, make, groups):
    layer, x = make(), normal(2, 6, 5)
    w, rows = scrambled(layer), x.reshape(2, groups, -1)
    y = ((rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)).reshape(x.shape)
    assert_close(run(backend, layer, x), y * w["gamma"][:, None] + w["beta"][:, None], "float32")


def test_prelu(backend):
    layer, x = nn.PReLU(3), normal(2, 3, 4)
    slopes = scrambled(layer)["W"][:, None]
    assert_close(run(backend, layer, x), np.where(x > 0, x, x * slopes), "float32")


@pytest.mark.parametrize(("kind", "ndim"), [(nn.Convolution1D, 1), (nn.Convolution3D, 3), (nn.DilatedConvolution2D, 2)])
def test_convolutions(backend, kind, ndim):
    dilate = 1 + (ndim == 2)
    layer, x = kind(2, 3, 2, 1, 0, *[dilate] * (ndim == 2)), normal(1, 2, *[5] * ndim)
    w = scrambled(layer)
    filters = np.zeros((3, 2, *[dilate + 1] * ndim))
    filters[(..., *[slice(None, None, dilate)] * ndim)] = w["W"]
    expected = [signal.correlate(x[0], own, "valid")[0] + b for own, b in zip(filters, w["b"])]
    assert_close(run(backend, layer, x)[0], expected, "float32")


@pytest.mark.parametrize(("kind", "ndim"), [(nn.Deconvolution1D, 1), (nn.Deconvolution3D, 3)])
def test_deconvolutions(backend, kind, ndim):
    layer, x = kind(2, 3, 2), normal(1, 2, *[4] * ndim)
    w = scrambled(layer)
    expected = [sum(map(signal.convolve, x[0], w["W"][:, out])) + w["b"][out] for out in range(3)]
    assert_close(run(backend, layer, x)[0], expected, "float32")


def test_depthwise_convolution(backend):
    layer, x = nn.DepthwiseConvolution2D(None, 2, 3), normal(1, 3, 5, 6)
    layer(x)
    w = scrambled(layer)
    maps = [signal.correlate(x[0, c], w["W"][m, c], "valid") for c in range(3) for m in range(2)]
    assert_close(run(backend, layer, x)[0], maps + w["b"][:, None, None], "float32")


def dense(w, name, x):
    return x @ w[f"{name}.W"].T + w.get(f"{name}.b", 0)


def test_lstm_cell(backend):
    cell, c, h, x = nn.StatelessLSTM(3, 4), normal(2, 4) / 2, normal(2, 4), normal(2, 3)
    assert cell.upward.b.value.reshape(4, 4).tolist() == [[0, 0, 1, 0]] * 4
    w = scrambled(cell)
    a, i, f, o = (dense(w, "upward", x) + dense(w, "lateral", h)).reshape(2, 4, 4).transpose(2, 0, 1)
    new = np.tanh(a) * expit(i) + expit(f) * c
    assert_close(np.stack(run(backend, cell, c, h, x)), [new, expit(o) * np.tanh(new)], "float32")


def test_gru_and_mgu_cells(backend):
    gru, mgu, h, x = nn.StatelessGRU(3, 4), nn.StatelessMGU(3, 4), normal(2, 4), normal(2, 3)
    w = scrambled(gru)
    r, z = (expit(dense(w, f"W_{gate}", x) + dense(w, f"U_{gate}", h)) for gate in "rz")
    expected = z * np.tanh(dense(w, "W", x) + dense(w, "U", r * h)) + (1 - z) * h
    assert_close(run(backend, gru, h, x), expected, "float32")
    w = scrambled(mgu)
    f = expit(dense(w, "W_f", np.hstack([h, x])))
    assert_close(run(backend, mgu, h, x), f * np.tanh(dense(w, "W_h", np.hstack([f * h, x]))) + (1 - f) * h, "float32")


def test_crf_against_all_paths(backend):
    crf, xs, ys = nn.CRF1d(3), normal(1, 4, 3), np.int32([[2, 0, 0, 1]])
    cost = scrambled(crf)["cost"]
    scores = {p: xs[0, range(4), p].sum() + cost[p[:-1], p[1:]].sum() for p in itertools.product(range(3), repeat=4)}
    loss, best = run(backend, lambda xs, ys: (crf(xs, ys, transpose=True), crf.argmax(xs, True)[1]), xs, ys)
    assert_close(loss, logsumexp(list(scores.values())) - scores[2, 0, 0, 1], "float32")
    assert tuple(best[0]) == max(scores, key=scores.get)


def uniform(variance):
    return stats.uniform(-((3 * variance) ** 0.5), (12 * variance) ** 0.5)


@pytest.mark.parametrize(
    ("initializer", "law"),
    [
        (initializers.Normal(), stats.norm(0, 0.05)),
        (initializers.Uniform(2), stats.uniform(-2, 4)),
        (initializers.LeCunNormal(3), stats.norm(0, 3 / 90**0.5)),
        (initializers.GlorotNormal(), stats.norm(0, (2 / 450) ** 0.5)),
        (initializers.HeNormal(), stats.norm(0, (2 / 90) ** 0.5)),
        (initializers.HeNormal(fan_option="fan_out"), stats.norm(0, (2 / 360) ** 0.5)),
        (initializers.LeCunUniform(), uniform(1 / 90)),
        (initializers.GlorotUniform(), uniform(2 / 450)),
        (initializers.HeUniform(), uniform(2 / 90)),
    ],
)
def test_random_initializers(initializer, law):
    sg.seed(0)
    weights = nn.Convolution2D(10, 40, 3, initialW=initializer).W.value
    assert stats.kstest(weights.ravel(), law.cdf).pvalue > 0.001


def test_other_initializers():
    make = initializers.generate_array
    wide, tall = (make(initializers.Orthogonal(2), shape).reshape(shape[0], -1) for shape in ((3, 2, 4), (5, 3)))
    assert_allclose([wide @ wide.T, tall.T @ tall], [4 * np.eye(3)] * 2, atol=1e-5)
    assert_allclose(make(initializers.Identity(3), (2, 2)), [[3, 0], [0, 3]])
    constants = initializers.Zero(), initializers.One(), initializers.NaN(), initializers.Constant([7])
    assert_allclose([make(each, (1,))[0] for each in constants], [0, 1, np.nan, 7])
    assert_allclose(make(initializers.UpsamplingDeconvFilter(), (1, 1, 4))[0, 0], [0.25, 0.75, 0.75, 0.25])
    assert_allclose(make(initializers.DownsamplingConvFilter(), (1, 1, 3))[0, 0], [0.25, 0.5, 0.25])
    with pytest.raises(sg.ShapeError, match="square"):
        nn.Linear(2, 3, initialW=initializers.Identity())
