"""The hand-written float32 functions and float16 conversions, against NumPy in float64."""

import math

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F

SPECIAL = [
    0.0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1e-45,
    1e-39,
    -1e-39,
    3.4e38,
    -3.4e38,
    88.72,
    88.73,
    -103.9,
    -104.1,
    1,
    -1,
]
EXACT = {
    F.exp: np.exp,
    F.expm1: np.expm1,
    F.log: np.log,
    F.tanh: np.tanh,
    F.sin: np.sin,
    F.cos: np.cos,
    F.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    F.erf: np.vectorize(math.erf),
    F.softplus: lambda x: np.logaddexp(0, x),
}


@pytest.mark.parametrize("function", EXACT, ids=lambda function: function.__name__)
def test_within_a_few_ulp(function):
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 2**32, 50_000, np.uint32).view("f4")
    values = np.concatenate(
        [SPECIAL, anything[~np.isnan(anything)], rng.normal(0, 3, 50_000), rng.uniform(-90, 90, 20_000)]
    )
    values = np.concatenate([values, np.arange(20_000) * (np.pi / 2)]).astype("f4")  # Where sines cancel most.
    x = sg.input("x", values.shape)
    got = sg.compile([x], function(x), backend="native")(values)
    with np.errstate(all="ignore"):
        want = EXACT[function](values.astype("f8"))
        rounded = want.astype("f4")
        finite = np.isfinite(rounded)
        error = np.abs(got - want)[finite] / np.spacing(np.abs(rounded[finite]).clip(1e-31, 1e38))
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[:2]), np.signbit(rounded[:2]))
    assert error.max() <= 4


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh"])
def test_float64_is_within_a_few_ulp_of_numpy(name):
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 2**64, 50_000, np.uint64).view("f8")
    edges = [5e-324, 1e-310, 709.78, 709.79, -745.1, -745.2, 1.7e308]
    values = np.concatenate([SPECIAL, edges, anything, rng.normal(0, 2, 50_000), rng.uniform(-750, 750, 20_000)])
    x = sg.input("x", values.shape, "f8")
    got = sg.compile([x], getattr(F, name)(x), backend="native")(values)
    with np.errstate(all="ignore"):
        want = getattr(np, name)(values)
        finite = np.isfinite(want)
        error = np.abs(got - want)[finite] / np.spacing(np.abs(want[finite]).clip(0, 1e308))
    np.testing.assert_array_equal(got[~finite], want[~finite])
    np.testing.assert_array_equal(np.signbit(got[:2]), np.signbit(want[:2]))
    assert error.max() <= 4


def test_powers_follow_c():
    rng = np.random.default_rng(0)
    edges = np.array([*SPECIAL, 0.5, -0.5, 2, -2, 3, -3, 2**24 - 1, 2**24, 1 + 2**-23, 1 - 2**-24], "f4")
    a, b = (grid.ravel() for grid in np.meshgrid(edges, edges))
    a = np.concatenate([a, np.exp(rng.normal(0, 4, 20_000)), rng.normal(0, 4, 20_000)], dtype="f4")
    b = np.concatenate([b, rng.normal(0, 8, 20_000), rng.integers(-40, 40, 20_000)], dtype="f4")
    x, y = sg.input("x", a.shape), sg.input("y", b.shape)
    got = sg.compile([x, y], x**y, backend="native")(a, b)
    with np.errstate(all="ignore"):
        want = np.power(a.astype("f8"), b.astype("f8")).astype("f4")
    np.testing.assert_allclose(got, want, rtol=1.2e-7, atol=1.5e-45)
    np.testing.assert_array_equal(np.signbit(got[~np.isnan(want)]), np.signbit(want[~np.isnan(want)]))


def test_saturating_functions_reach_their_bounds_and_stay_within():
    values = np.append(np.linspace(2, 30, 400_000), np.inf).astype("f4")
    x = sg.input("x", values.shape)
    for y in sg.compile([x], [F.tanh(x), F.erf(x), F.sigmoid(x), -F.tanh(-x)], backend="native")(values):
        assert y.max() == 1 and (y[values > 18] == 1).all()


def test_exact_points():
    x = sg.input("x", (2,))
    ones = sg.compile([x], [F.cos(x), F.exp(x), F.sin(x + np.pi / 2), -F.cos(x + np.pi)], backend="native")([0.0, -0.0])
    np.testing.assert_array_equal(ones, 1)


def test_float16_conversions_are_exact():
    halves = np.arange(2**16, dtype=np.uint16).view("f2")
    finite = np.sort(halves[np.isfinite(halves)]).astype("f8")
    ties = (finite[1:] + finite[:-1]) / 2
    doubles = np.concatenate(
        [SPECIAL, [65519.99, 65520], ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
    )
    singles = doubles.astype("f4")
    inputs = [sg.input(str(k), array.shape, array.dtype) for k, array in enumerate((halves, singles, doubles))]
    outputs = [F.cast(x, dtype) for x, dtype in zip(inputs, ("f4", "f2", "f2"))]
    results = sg.compile(inputs, outputs, backend="native")(halves, singles, doubles)
    with np.errstate(all="ignore"):
        for got, want in zip(results, (halves.astype("f4"), singles.astype("f2"), doubles.astype("f2"))):
            np.testing.assert_array_equal(got, want)


def test_the_callers_denormals_survive_a_training_step():
    w = sg.parameter(np.ones((300, 300), "f4"))
    sg.compile([], [], updates={w: w @ w}, backend="native", threads=2)()
    assert np.float32(1e-39) * np.float32(2) > 0
    x = sg.input("x", (400_000,))
    assert (sg.compile([x], x * 2, backend="native", threads=2)(np.full(x.shape, 1e-39, "f4")) > 0).all()
