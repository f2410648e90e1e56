"""The formulas over their whole ranges, sorting with ties, and what is refused."""

import numpy as np
import pytest
import scipy.special as S
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from tests.operators.checks import run

SPECIAL = [0.0, -0.0, 1, -1, 2, np.inf, -np.inf, np.nan]
# The most relative error, in units of the dtype's epsilon. Where exp(x * x) is a factor, x itself costs 2 * x * x.
RANGES = {
    **{name: (getattr(np, name), 8) for name in ("arccos", "arcsin", "arctan", "arctanh", "arcsinh", "arccosh", "tan")},
    **{name: (getattr(np, name), 8) for name in ("cosh", "sinh", "expm1", "log2", "log10", "ceil", "rint")},
    "fix": (np.trunc, 0),
    **{name: (getattr(S, name), 40) for name in ("erfinv", "erfcinv", "ndtri")},
    **{name: (getattr(S, name), 2000) for name in ("erfc", "erfcx", "ndtr", "log_ndtr")},
}


def everywhere(dtype):
    rng, top = np.random.default_rng(0), np.log10(np.finfo(dtype).max) - 0.01
    sizes = np.concatenate([10 ** rng.uniform(-top + 2, top, 3000), rng.uniform(0, 4, 3000), rng.uniform(0, 100, 1000)])
    return np.concatenate([SPECIAL, sizes, -sizes, 1 - 10 ** rng.uniform(-16, 0, 500)]).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_relative_error_everywhere(backend, dtype):
    x, info = everywhere(dtype), np.finfo(dtype)
    results = run(backend, lambda x: {name: getattr(F, name)(x) for name in RANGES}, x)
    for name, (model, units) in RANGES.items():
        with np.errstate(all="ignore"):
            expected = model(x.astype("f8")).astype(dtype)
        assert_allclose(results[name], expected, rtol=units * info.eps, atol=info.tiny * 10, err_msg=name)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-6), ("float64", 1e-13)])
def test_the_gamma_family(backend, dtype, tolerance):
    x = everywhere(dtype)[len(SPECIAL) :]
    x = x[(x > -30) & (abs(x) > 1e-2) & (x < 1e30) & ((x > 0) | (abs(x - np.rint(x)) > 0.01))]
    got = run(
        backend, lambda x: [F.lgamma(x), F.digamma(x), F.polygamma(1, x), F.polygamma(5, x), F.polygamma(11, x)], x
    )
    x = x.astype("f8")
    for y, expected in zip(got[:2], (S.gammaln(x), S.digamma(x))):  # They have roots.
        assert_allclose(y, expected, rtol=tolerance, atol=4 * tolerance)
    for y, order in zip(got[2:], (1, 5, 11)):
        assert_allclose(y, S.polygamma(order, x), rtol=tolerance * 4 * order, atol=1e-25)
    assert_array_equal(run(backend, F.lgamma, np.array([0, -3, 1, 2, np.inf], dtype)), [np.inf, np.inf, 0, 0, np.inf])


def test_two_operands_at_special_values(backend):
    a, b = np.meshgrid(*[np.float32([*SPECIAL, -7.5, 0.1, 3e30, 1e-30])] * 2)
    angle, rest = run(backend, lambda a, b: [F.arctan2(a, b), F.fmod(a, b)], a, b)
    with np.errstate(all="ignore"):
        assert_allclose(angle, np.arctan2(a, b), rtol=1e-6, atol=1e-37)
        assert_array_equal(rest, np.fmod(a, b))


def test_the_remainder_is_exact():
    a, b = np.random.default_rng(0).integers(0, 2**32, (2, 200_000), np.uint32).view("f4")
    with np.errstate(all="ignore"):
        assert_array_equal(run("native", F.fmod, a, b), np.fmod(a, b))


def test_whole_logarithms(backend):
    assert_array_equal(run(backend, F.log2, np.float32(2) ** np.arange(-120, 120, dtype="f4")), np.arange(-120, 120))


def check_sort(backend, seed, rows, length, dtype, descending):
    rng = np.random.default_rng(seed)
    x, k = rng.integers(-9, 9, (rows, length)).astype(dtype), int(rng.integers(length + 1) ** rng.choice([0.3, 1]))
    x = x * 2**59 + (x > 0) if dtype == "i8" else np.where(x == 3, np.nan, x) if dtype != "i4" else x
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if descending else ranks, kind="stable")
    got = run(backend, lambda x: [F.argsort(x, 1, descending), *F.top_k(x, k, 1, descending)], x)
    for y, expected in zip(got, [order, np.take_along_axis(x, order[:, :k], 1), order[:, :k]]):
        assert_array_equal(y.get() if backend == "cupy" else y, expected)


@settings(max_examples=25)
@given(
    st.integers(0, 999),
    st.integers(1, 5),
    st.integers(1, 700),
    st.sampled_from(["f2", "f4", "f8", "i4", "i8"]),
    st.booleans(),
)
def test_sorting_keeps_ties_in_order_on_native(seed, rows, length, dtype, descending):
    for backend in ("numpy", "native"):
        check_sort(backend, seed, rows, length, dtype, descending)


def test_a_long_running_sum_does_not_drift(backend):
    assert_allclose(run(backend, F.cumsum, np.full(10**6, 0.1, "f4"))[-1], 1e5, rtol=1e-6)
    assert run(backend, F.cumsum, np.int64([2**60, 1]))[-1] == 2**60 + 1


def test_singular_matrices(backend):
    a = np.array([[[1.0, 2], [2, 4]], [[0, 1], [1, 0]]])
    det, inverse, factor = run(backend, lambda a: [F.det(a), F.inv(a), F.cholesky(a)], a)
    assert_array_equal(det, [0, -1])
    assert_array_equal(inverse, [np.full((2, 2), np.nan), a[1]])
    assert np.isnan(factor).any((1, 2)).all()


def test_ctc_of_labels_that_do_not_fit(backend):
    def build(x):
        losses = F.connectionist_temporal_classification(x, np.int32([[1, 1], [1, 2]]), 0, reduce="no")
        return [losses, sg.grad(losses, x)]

    losses, slope = run(backend, build, np.zeros((2, 2, 3)))
    assert_allclose(losses, [np.inf, np.log(9)])
    assert not slope[:, 0].any() and np.isfinite(slope).all()


def test_a_class_that_is_ruled_out_takes_no_part():
    x, t = np.array([[0, 0, -np.inf]]), np.array([[0.5, 0.5, 0]])
    loss, slope = run("numpy", lambda x, t: [y := F.softmax_cross_entropy(x, t), sg.grad(y, x)], x, t)
    assert_allclose(loss, np.log(2))
    assert_array_equal(slope, 0)


def test_tensor_methods():
    x = np.arange(6.0).reshape(2, 3)

    def methods(x):
        return [x.sum(), x.mean(0), x.max(axis=1, keepdims=True), x.min((0, 1)), x.astype("int32")]

    for got, expected in zip(run("numpy", methods, x), methods(x)):
        assert_array_equal(got, expected, strict=True)


M, IMAGE = np.ones((2, 3)), np.ones((1, 3, 4, 4))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.top_k(M, 4), "k=4"),
        (lambda: F.inv(M), "inv: a"),
        (lambda: F.einsum("ij,jk", M, M), "label j"),
        (lambda: F.einsum("ij->k", M), "one that fits"),
        (lambda: F.tensordot(M, M, 1), "tensordot"),
        (lambda: F.bias(M, np.ones(2)), "bias"),
        (lambda: F.absolute_error(M, M[:, :1]), "x1"),
        (lambda: F.group_normalization(IMAGE, 2), "2 groups"),
        (lambda: F.depth2space(IMAGE, 2), "r=2"),
        (lambda: F.resize(IMAGE, 2, "area"), "'nearest', 'linear' or 'cubic'"),
        (lambda: F.sum_to(M, (2,)), "sum_to"),
        (lambda: F.transpose_sequence([[1], [2, 3]]), "longest first"),
        (lambda: F.fft(M), "pair"),
        (lambda: F.convolution_1d(IMAGE, IMAGE), r"\(n, c, d\)"),
        (lambda: F.negative_sampling(M, [0, 1], M, lambda shape: np.zeros(shape, "i4"), 1), "sg.random"),
        (lambda: run("numpy", lambda t: F.one_hot(t, 3), [3]), "label 3"),
        (lambda: run("numpy", lambda i: F.take_along_axis(M, i), [[3], [0]]), "index 3"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(sg.Error, match=words):
        call()
