"""A NaN, an infinity or a huge value changes only the outputs whose window holds it, in every algorithm.

STATICGRAPH_TEST_EXAMPLES sets the number of seeds for a longer run.
"""

import itertools
import os
import random

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.backends.native import cpu
from staticgraph.backends.native.convolution import design, forward, gradient, gradient_design
from tests.c_export.machines import MACHINES, trace

SEEDS = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "8"))
OUTLIERS = [np.nan, np.inf, -np.inf, -9999, 1e3, 1e8, 1e20, -3e38]
KERNELS = [(3, 3), (3,), (3, 3), (5, 5), (3, 3, 3), (7,), (1, 3), (2, 4), (7, 7)]
ALGORITHMS = {
    "winograd": lambda d: d.winograd and not getattr(d, "filter_block", 0),
    "winograd without packing": lambda d: d.winograd and getattr(d, "filter_block", 1),
    "direct": lambda d: not d.winograd and not d.lanewise,
    "lanewise": lambda d: d.lanewise,
}


@np.errstate(all="ignore")
def by_taps(x, w, gy, pad, dilate, groups):
    """The result and both gradients in float64, one tap at a time."""
    x, w, gy = (np.moveaxis(a.astype("f8"), 1, -1) for a in (x, w, gy))
    padded = np.pad(x, [(0, 0), *((p, p) for p in pad), (0, 0)])
    y, gx, gw = np.zeros_like(gy), np.zeros_like(padded), np.zeros_like(w)
    ins, outs = w.shape[-1], len(w) // groups
    for tap, group in itertools.product(np.ndindex(w.shape[1:-1]), range(groups)):
        rows = (slice(j * d, j * d + n) for j, d, n in zip(tap, dilate, gy.shape[1:]))
        window, own = np.s_[:, *rows, group * ins : (group + 1) * ins], slice(group * outs, (group + 1) * outs)
        y[..., own] += padded[window] @ w[own, *tap].T
        gx[window] += gy[..., own] @ w[own, *tap]
        gw[own, *tap] = gy[..., own].reshape(-1, outs).T @ padded[window].reshape(-1, ins)
    gx = gx[:, *(slice(p, p + n) for p, n in zip(pad, x.shape[1:]))]
    return [np.moveaxis(a, -1, 1) for a in (y, gx, gw)]


def assert_within_each_window(results, arrays, options):
    wanted, bounds = by_taps(*arrays, **options), by_taps(*map(np.abs, arrays), **options)
    for name, got, want, bound in zip(("y", "gx", "gw"), results, wanted, bounds):
        fits = bound < 1e38  # Otherwise a float32 sum may overflow.
        excess = np.abs(got[fits] - want[fits]) - 1e-4 * bound[fits]
        assert (excess <= 0).all(), f"{name}: {(~(excess <= 0)).sum()} of {got.size} are off"
        assert not np.isfinite(got[~np.isfinite(want)]).any(), name


def specks(rng, a):
    a.flat[rng.integers(a.size, size=rng.integers(1, 8))] = rng.choice(OUTLIERS)


def block(rng, a):
    return np.s_[:, *(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in a.shape[1:])]


def no_data(rng, a):
    a[block(rng, a)] = rng.choice(OUTLIERS)


def background(rng, a):
    a[:, :, *block(rng, a)[2:]] *= rng.choice([0, 0, 1e-2, 1e-4, 1e-25])


def sparse(rng, a):
    a *= rng.random(a.shape) < 0.2 / a.shape[1]


def force(monkeypatch, algorithm, seed):
    """Returns the designs that get chosen."""
    chosen = {}
    for user, module in ((forward, design), (gradient, gradient_design)):

        def pick(problem, *_, module=module):
            designs = [candidate for candidate, _ in module.candidates(problem)]
            wanted = list(filter(ALGORITHMS[algorithm], designs)) or designs
            return chosen.setdefault((module, problem), random.Random(seed).choice(wanted))

        monkeypatch.setattr(user, "choose", pick)
    monkeypatch.setattr(cpu, "PARALLEL_CYCLES", 1)
    return chosen.values()


def with_gradients(x_shape, w_shape, options, threads=1):
    x, w = sg.input("x", x_shape), sg.input("w", w_shape)
    y = F.convolution_nd(x, w, **options)
    gy = sg.input("gy", y.shape)
    return sg.compile([x, w, gy], [y, *sg.grad(y, [x, w], gy)], backend="native", threads=threads)


def noise(function, rng):
    return [rng.standard_normal(x.shape, "f4") for x in function.inputs]


@pytest.mark.parametrize(
    ("algorithm", "seed"),
    [(name, seed) for name in ALGORITHMS for seed in range(SEEDS if "winograd" in name else SEEDS // 2)],
)
def test_outliers_at_random_places(algorithm, seed, monkeypatch):
    dice, rng, kernel = random.Random(f"{algorithm} {seed}"), np.random.default_rng(seed), KERNELS[seed % len(KERNELS)]
    dilate, pad = [dice.choice([1, 1, 2]) for _ in kernel], [dice.randint(0, 3) for _ in kernel]
    size = [k * d + dice.randint(3, (60, 16, 5)[len(kernel) - 1]) for k, d in zip(kernel, dilate)]
    narrow = algorithm == "lanewise"
    ins, outs = (dice.choice([1, 2] if narrow else [4, 9, 16, 35, 72]) for _ in range(2))
    options = {"pad": pad, "dilate": dilate, "groups": 19 if narrow else dice.randint(1, 2)}
    chosen = force(monkeypatch, algorithm, seed)
    shapes = (2, ins * options["groups"], *size), (outs * options["groups"], ins, *kernel)
    function = with_gradients(*shapes, options, threads=dice.randint(1, 3))
    for spoil in (specks, specks, no_data, no_data, background, sparse):
        x, w, gy = noise(function, rng)
        spoil(rng, x)
        spoil(rng, gy)
        assert_within_each_window(function(x, w, gy)[:2], (x, w, gy), options)
    x, w, gy = noise(function, rng)
    w.flat[rng.integers(w.size)] = rng.choice([1e4, 1e10, 1e20])
    assert_within_each_window(function(x, w, gy)[:2], (x, w, gy), options)
    assert any(map(ALGORITHMS[algorithm], chosen))


PLAIN = {"pad": (1, 1), "dilate": (1, 1), "groups": 1}


@pytest.fixture
def winograd(monkeypatch):
    chosen = force(monkeypatch, "winograd", 0)
    yield with_gradients((2, 16, 22, 22), (16, 16, 3, 3), PLAIN)
    assert chosen
    assert all(each.winograd for each in chosen)


@pytest.mark.parametrize("value", [-9999, 1e8, 1e20])
def test_no_data_that_the_loss_masks_stays_out_of_the_weights_gradient(winograd, value):
    x, w, gy = noise(winograd, np.random.default_rng(0))
    x[..., 11:], gy[..., 10:] = value, 0
    assert_within_each_window(winograd(x, w, gy), (x, w, gy), PLAIN)


@pytest.mark.parametrize("row", range(8, 12))
def test_weights_of_zero_hide_the_rows_below(winograd, row):
    x, w, gy = noise(winograd, np.random.default_rng(0))
    x[:, :, row:], w[:, :, 2] = -9999, 0
    assert_within_each_window(winograd(x, w, gy)[:2], (x, w, gy), PLAIN)


def test_a_channel_in_other_units_does_not_hide_an_outlier(winograd):
    x, w, gy = noise(winograd, np.random.default_rng(0))
    x[:, 0] *= 1e6
    w[:, 0] /= 1e6
    x[:, 1, ::7, ::7] = -99999
    assert_within_each_window(winograd(x, w, gy)[:1], (x, w, gy), PLAIN)


def test_an_infinity_stays_one(winograd):
    x, w, gy = noise(winograd, np.random.default_rng(0))
    x[0, 3, 9, 9] = np.inf
    np.testing.assert_allclose(winograd(x, w, gy)[0], by_taps(x, w, gy, **PLAIN)[0], atol=1e-3)


def test_exported_c_has_the_guard(winograd, tmp_path):
    rng, batches = np.random.default_rng(0), []
    for spoil in (specks, no_data, background, sparse):
        batches.append(noise(winograd, rng))
        spoil(rng, batches[-1][0])
        spoil(rng, batches[-1][2])
    sg.export_c(winograd, tmp_path)
    for arrays, results in zip(batches, trace(MACHINES["x86-64-v3"], tmp_path, batches).outputs, strict=True):
        assert_within_each_window(results[:2], arrays, PLAIN)


def test_a_causal_convolution_does_not_see_a_later_nan():
    rng, x = np.random.default_rng(0), sg.input("x", (4, 64, 256))
    series, w = rng.standard_normal(x.shape, "f4"), rng.standard_normal((64, 64, 3), "f4") / 14
    causal = sg.compile([x], F.convolution_nd(x, sg.parameter(w), pad=2)[..., :256], backend="native")
    expected = by_taps(series, w, np.zeros((4, 64, 258)), (2,), (1,), 1)[0]
    for now in range(103, 99, -1):
        series[..., now:] = np.nan
        np.testing.assert_allclose(causal(series)[..., :now], expected[..., :now], atol=1e-4)


def test_no_data_leaves_the_windows_beside_it_alone():
    rng, x = np.random.default_rng(0), sg.input("x", (2, 64, 34, 34))
    image, w = rng.standard_normal(x.shape, "f4"), rng.standard_normal((64, 64, 3, 3), "f4") / 24
    image[..., 19:] = 1e20
    result = sg.compile([x], F.convolution_2d(x, sg.parameter(w)), backend="native")(image)
    assert_within_each_window([result], (image, w, np.zeros_like(result)), PLAIN | {"pad": (0, 0)})
