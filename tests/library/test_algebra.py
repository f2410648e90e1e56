"""Factorizations, solvers and Fourier transforms on random shapes and layouts, and where they have no answer."""

import os

import numpy as np
import pytest
import scipy.linalg
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.functions.linalg import slogdet
from staticgraph.ops.linalg import Cholesky
from staticgraph.ops.ordering import Argsort
from tests.c_export.machines import MACHINES, trace
from tests.library.models import stft
from tests.onnx_export.runtime import assert_exports
from tests.operators.checks import assert_close, run
from tests.sizes.models import count_work

EXAMPLES = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "12"))
DTYPES = st.sampled_from(["float32", "float64"])
STACKS = st.sampled_from([(), (1,), (3,), (9,), (2, 17)])
# Each is its own inverse, in NumPy and in a graph.
LAYOUTS = st.sampled_from([lambda x: x, lambda x: swapped(x), lambda x: x[..., ::-1, ::-1]])


def swapped(x):
    return x.swapaxes(-2, -1) if isinstance(x, np.ndarray) else F.swapaxes(x, -2, -1)


def matrices(rng, stack, size):
    """A positive definite matrix and one that needs pivots. Both are well conditioned, with a determinant near 1."""
    noise = rng.standard_normal((*stack, size, size)) / (8 * size**0.5)
    positive = np.eye(size) + noise + swapped(noise)
    return positive, rng.permutation(np.eye(size) + noise, axis=-2)


def solutions(positive, general, b):
    solved = F.solve(general, b)
    triangles = [F.solve_triangular(positive, b, upper=upper) for upper in (False, True)]
    return [F.cholesky(positive), solved, sg.grad(solved, b, b), *triangles, F.inv(general)]


def expected_solutions(positive, general, b):
    systems = general, swapped(general), np.tril(positive), np.triu(positive)
    return [np.linalg.cholesky(positive), *(np.linalg.solve(a, b) for a in systems), np.linalg.inv(general)]


@settings(max_examples=EXAMPLES)
@given(STACKS, st.integers(1, 16) | st.integers(17, 110), st.integers(1, 3) | st.integers(1, 150), DTYPES, LAYOUTS)
@example((), 211, 150, "float32", swapped)  # The threads share the matrix.
@example((), 333, 1, "float64", swapped)  # Its depth has two blocks.
@example((9,), 16, 5, "float32", lambda x: x)
def test_random_systems_on_native(stack, size, columns, dtype, layout):
    rng = np.random.default_rng(size)
    arrays = [*matrices(rng, stack, size), rng.standard_normal((*stack, size, columns))]
    given = [layout(array).astype(dtype, order="C") for array in arrays]
    for backend in ("native", "numpy"):
        results = run(backend, lambda *xs: solutions(*map(layout, xs)), *given, threads=2)
        for place, (got, wanted) in enumerate(zip(results, expected_solutions(*arrays), strict=True)):
            assert_close(got, wanted.astype(dtype), dtype, (backend, place))


@pytest.mark.parametrize(("count", "size"), [(9, 5), (2, 60)])
def test_determinants(backend, count, size):
    a = np.random.default_rng(0).standard_normal((count, size, size))
    det, sign, logarithm = run(backend, lambda a: [F.det(a), *slogdet(a * 1e300)], a)
    assert_allclose(det, np.linalg.det(a), rtol=1e-10)
    assert_allclose([sign, logarithm], np.linalg.slogdet(a * 1e300), rtol=1e-12)


def check_matrices_without_an_answer(backend, count, size):
    """Only the first matrix of the stack has none."""
    rng = np.random.default_rng(0)
    arrays = [*matrices(rng, (count,), size), rng.standard_normal((count, size, 2))]
    expected = expected_solutions(*arrays)
    arrays[0][0, -1, -1] = 0
    arrays[1][0, :, size // 2] = 0
    results = run(backend, lambda *xs: [*solutions(*xs), F.det(xs[1])], *arrays)
    *results, det = (x.get() if backend == "cupy" else x for x in results)
    assert det[0] == 0
    for got, wanted in zip(results, expected, strict=True):
        assert np.isnan(got[0]).all()
        assert_close(got[1:], wanted[1:], "float64")


@pytest.mark.parametrize(("count", "size"), [(9, 3), (2, 70)])
def test_a_matrix_without_an_answer_is_nan_alone(backend, count, size):
    check_matrices_without_an_answer(backend, count, size)


def test_a_matrix_without_an_answer_in_onnx(tmp_path):
    a, b = sg.input("a", ("n", "size", "size")), sg.input("b", ("n", "size", 1))
    arrays = [np.float32([[[1, 2], [2, 4]], [[1, 0], [0, 0]], [[2, 1], [1, 3]]]), np.ones((3, 2, 1), "f4")]
    assert_exports(tmp_path / "model.onnx", [a, b], solutions(a, a, b), arrays)


@pytest.mark.parametrize(("count", "size", "columns"), [(9, 4, 2), (1, 60, 1), (1, 60, 20)])
def test_the_other_triangle_is_not_read(backend, count, size, columns):
    rng = np.random.default_rng(0)
    positive, b = matrices(rng, (count,), size)[0], rng.standard_normal((count, size, columns))

    def build(a, b):
        solved = F.solve_triangular(a, b)
        return [F.cholesky(a), solved, F.solve_triangular(swapped(a), b, upper=True), sg.grad(solved, a)]

    spoiled = np.where(np.tri(size, dtype=bool), positive, np.nan)
    for got, wanted in zip(run(backend, build, spoiled, b), run(backend, build, positive, b), strict=True):
        assert_array_equal(got, wanted)


def test_pivoting_keeps_the_residual_of_a_hard_matrix_small(backend):
    rng = np.random.default_rng(0)
    a = rng.permutation(scipy.linalg.hilbert(90) + 1e-10 * rng.standard_normal((90, 90)))
    b = rng.standard_normal((90, 3))
    x = run(backend, F.solve, a, b)
    assert abs(a @ x - b).max() < 1e-14 * abs(x).max()


def test_a_kernel_that_writes_densely_may_be_a_part_of_a_concatenation(backend):
    def build(a):
        return F.concat([Argsort(2, False)(a), Argsort(2, True)(a)], 1), F.concat([a, Cholesky()(a)], 1)

    places, factor = run(backend, build, np.float32([[4, 2], [2, 10]]))
    assert_array_equal(places, [[1, 0, 0, 1], [0, 1, 1, 0]])
    assert_array_equal(factor, [[4, 2, 2, 0], [2, 10, 1, 3]])


def spectra(real, imag):
    return [*F.fft((real, imag)), *F.ifft((real, imag)), *F.rfft(real), F.irfft((real, imag), real.shape[-1])]


def expected_spectra(real, imag):
    z = real + 1j * imag
    parts = (part for y in (np.fft.fft(z), np.fft.ifft(z), np.fft.rfft(real)) for part in (y.real, y.imag))
    return [*parts, np.fft.irfft(z, z.shape[-1])]


@settings(max_examples=2 * EXAMPLES)
@given(STACKS, st.integers(1, 9), st.integers(1, 40) | st.integers(41, 700), DTYPES, LAYOUTS)
@example((3,), 9, 400, "float32", swapped)
@example((), 9, 2 * 521, "float32", lambda x: x)  # Half of it is a prime.
@example((), 1, 2053, "float32", lambda x: x)  # These two are too long for one kernel.
@example((), 2, 45 * 49, "float64", lambda x: x)
def test_random_spectra_on_native(stack, rows, length, dtype, layout):
    arrays = np.random.default_rng(length).standard_normal((2, *stack, rows, length))
    given = [layout(array).astype(dtype, order="C") for array in arrays]
    results = run("native", lambda *xs: spectra(*map(layout, xs)), *given, threads=2)
    for place, (got, wanted) in enumerate(zip(results, expected_spectra(*arrays), strict=True)):
        assert_close(got, wanted.astype(dtype), dtype, place)


def test_a_signal_does_not_disturb_its_neighbours(backend):
    x = np.random.default_rng(0).standard_normal((9, 30))
    alone = run(backend, spectra, x, x)
    x[0], x[1] = np.nan, 1e300
    for got, wanted in zip(run(backend, spectra, x, x), alone, strict=True):
        assert_array_equal(got[2:], wanted[2:])


def test_a_named_length(backend):
    real, imag = (sg.input(name, (2, "length")) for name in ("real", "imag"))
    function = sg.compile([real, imag], spectra(real, imag), backend=backend)
    for length in (7, 601, 1000):
        arrays = np.random.default_rng(0).standard_normal((2, 2, length))
        for got, wanted in zip(function(*arrays.astype("f4")), expected_spectra(*arrays), strict=True):
            assert_close(got, wanted.astype("f4"), "float32")


def test_named_sizes_in_a_saved_function_and_in_portable_c(tmp_path):
    x, a = sg.input("x", (3, "samples")), sg.input("a", (2, "n", "n"))
    real, imag = F.stft(x, 10, 4, window=np.hanning(10))
    function = sg.compile([x, a], [real, imag, F.cholesky(a), F.inv(a), sg.grad(real * imag, x)], backend="numpy")
    rng, sizes = np.random.default_rng(0), [[40, 18], [63, 29]]
    calls = [[rng.standard_normal((3, samples)), matrices(rng, (2,), n)[0]] for samples, n in sizes]
    function.save(tmp_path / "saved.sg")
    loaded = sg.load(tmp_path / "saved.sg")
    sg.export_c(function, tmp_path / "c", processor="portable", samples=(40, 64), n=(17, 32))
    shapes = [[y.shape for y in function(*call)] for call in calls]
    exported = trace(MACHINES["portable"], tmp_path / "c", calls, sizes, shapes).outputs
    for (signal, positive), from_c in zip(calls, exported, strict=True):
        expected = stft(np.pad(signal, [(0, 0), (5, 5)], "reflect"), np.hanning(10), 4)
        expected += [np.linalg.cholesky(positive), np.linalg.inv(positive), function(signal, positive)[-1]]
        for results in (loaded(signal, positive), from_c):
            for got, wanted in zip(results, expected, strict=True):
                assert_close(got, wanted.astype("f4"), "float32")


def test_one_plan_serves_a_range_of_sizes(monkeypatch):
    x, a = sg.input("x", ("batch", "samples")), sg.input("a", ("batch", "n", "n"))
    outputs = [*F.stft(x, 400, 160), *F.rfft(x), F.cholesky(a), F.solve(a, a)]
    function, work = sg.compile([x, a], outputs, backend="native"), count_work(monkeypatch)
    for batch, samples, size in ((5, 3000, 17), (8, 4001, 32), (6, 2500, 23)):
        function.plan(batch=batch, samples=samples, n=size)
    assert work["plans"] == 1


def test_examples_that_share_a_matrix_under_vmap():
    rng = np.random.default_rng(0)
    a, b = matrices(rng, (2,), 4)[1], rng.standard_normal((5, 2, 4, 3))
    assert_allclose(run("numpy", lambda a, b: sg.vmap(lambda b: F.solve(a, b))(b), a, b), np.linalg.solve(a, b))


def test_empty_operands(backend):
    def build(a, none):
        return [F.det(a), F.inv(a), F.cholesky(a), F.solve(np.eye(2), none), *F.rfft(swapped(none))]

    det, *empty = run(backend, build, np.zeros((2, 0, 0)), np.zeros((2, 0)))
    assert_array_equal(det, [1, 1])
    assert [x.shape for x in empty] == [(2, 0, 0), (2, 0, 0), (2, 0), (0, 2), (0, 2)]


SQUARE, SIGNAL = np.ones((3, 3), "f4"), np.ones(8, "f4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.solve(SQUARE[:2], SQUARE), "solve: a"),
        (lambda: F.solve(SQUARE, SQUARE[:2]), r"solve: got b of shape \(2, 3\)"),
        (lambda: F.solve(SQUARE, SIGNAL), r"solve: got b of shape \(8,\)"),
        (lambda: F.solve_triangular(np.stack([SQUARE] * 2), np.stack([SQUARE] * 3)), "solve_triangular"),
        (lambda: F.solve(SQUARE, SQUARE.astype("f8")), "solve"),
        (lambda: F.rfft(1.0), "rfft: got a scalar"),
        (lambda: F.rfft(SIGNAL[:0]), "at least one sample"),
        (lambda: F.irfft(SIGNAL), "pair"),
        (lambda: F.irfft((SIGNAL, SIGNAL), 0), "n=0"),
        (lambda: F.stft(SIGNAL, 4, 0), "hop=0"),
        (lambda: F.stft(SIGNAL, 16, 2), "8 samples"),
        (lambda: F.stft(SIGNAL, 9, 2, center=False), "8 samples"),
        (lambda: F.stft(SIGNAL, 4, 2, window=SIGNAL), "window"),
        (
            lambda: sg.compile([x := sg.input("x", ("n",))], F.stft(x, 16, 2), backend="numpy")(SIGNAL),
            "too few samples",
        ),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(sg.Error, match=message):
        call()
