"""The paths that small shapes do not reach, against the graph as written on NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from staticgraph.backends.cupy import convolution, loops, products
from staticgraph.ops.elementwise import FLOATS, RULES, apply
from tests.operators.checks import normal


def both(build, *arrays):
    """The results on the GPU and on NumPy. The replayed graph must give the bits of the first run."""
    results = []
    for backend in ("cupy", "numpy"):
        sg.seed(0)
        xs = [sg.input(f"x{index}", array.shape, array.dtype) for index, array in enumerate(arrays)]
        function = sg.compile(xs, build(*xs), backend=backend, optimize=backend == "cupy")
        results.append([y.get() if backend == "cupy" else y for y in function(*arrays)])
        if backend == "cupy" and not function.step.updates:
            assert [y.get().tobytes() for y in function(*arrays)] == [y.tobytes() for y in results[0]]
    return list(zip(*results, strict=True))


def assert_close(pairs):
    for got, expected in pairs:
        assert got.dtype == expected.dtype
        assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def with_gradients(y, *xs):
    return [y, *sg.grad(y, list(xs), normal(*y.shape, seed=9).astype(y.dtype))]


@pytest.mark.parametrize("wide", [False, True], ids=["32-bit indices", "64-bit indices"])
def test_reductions_over_lanes_and_blocks(cupy, monkeypatch, wide):
    def build(x, n):
        sums = [F.sum(x * x, axes) for axes in (None, 0, 1, 2, (0, 2), (0, 1))]
        return [*sums, F.max(x), F.min(x, (0, 1)), F.mean(x[::-1, :, ::2], (1, 2)), F.sum(n), F.max(n, 0)]

    if wide:
        monkeypatch.setattr(loops, "NARROW_LIMIT", 0)
    assert_close(both(build, normal(67, 5, 131), (1000 * normal(9001, 3)).astype("int32")))


def test_a_nan_wins_the_maximum_from_any_lane(cupy):
    x = normal(4, 9000)
    x[0, 0] = x[1, 4567] = x[2, -1] = np.nan
    for got, expected in both(lambda x: [F.max(x, 1), F.min(x.T, 0)], x):
        assert_array_equal(got, expected)


@pytest.mark.parametrize("patch_bytes", [1, 7000, 20000, convolution.PATCH_BYTES])
def test_convolutions_in_parts_of_channels_groups_and_images(cupy, monkeypatch, patch_bytes):
    def build(x, w, dense, up):
        grouped = F.convolution_2d(x, w, pad=(1, 2), dilate=(1, 2), groups=2)
        joined = F.concat(
            [F.convolution_2d(x, dense, stride=(1, 2)), F.convolution_2d(x[:, ::-1], dense, stride=(1, 2))]
        )
        tiled = F.deconvolution_2d(x, up, stride=2)
        return [*with_gradients(grouped, x, w), *with_gradients(joined, x, dense), *with_gradients(tiled, x, up)]

    monkeypatch.setattr(convolution, "PATCH_BYTES", patch_bytes)
    assert_close(both(build, normal(3, 4, 9, 8), normal(6, 2, 3, 3), normal(5, 4, 1, 1), normal(4, 3, 2, 2)))


def test_patches_stay_within_their_bound(cupy):
    x = sg.input("x", (256, 64, 56, 56))
    w = sg.parameter(np.zeros((64, 64, 3, 3), "f4"))
    y = F.convolution_2d(x, w, pad=1)
    kernels = sg.compile([x], [y, *sg.grad(y, [x, w], y)], backend="cupy").plan().program.kernels
    assert 9 * x.nbytes > 20 * convolution.PATCH_BYTES
    assert 0 < max(k.workspace.nbytes for k in kernels if k.workspace) < 1.2 * convolution.PATCH_BYTES


def test_products_in_pieces_of_their_depth(cupy, monkeypatch):
    def build(a, b, x, w):
        stacked = [F.matmul(a, b), F.matmul(a[:, :, :17], b[:, :17]), a[0] @ b[1], a[0, :1] @ b[0, :, :1]]
        return [*stacked, *with_gradients(F.convolution_2d(x, w, pad=1), x, w)]

    monkeypatch.setattr(products, "MOST_DEPTH", 16)
    monkeypatch.setattr(convolution, "PATCH_BYTES", 7000)
    assert_close(both(build, normal(3, 5, 101), normal(3, 101, 4), normal(2, 3, 8, 9), normal(2, 3, 3, 3)))


def test_products_of_views(cupy):
    def build(a, b):
        wide = F.broadcast_to(a[:1], a.shape)
        products = [a.T @ b.T, a[::-1] @ b[:, ::-1], a[::2, ::3] @ b[::3, ::2], wide @ b, a[:1] @ b, a @ b[:, 2:3]]
        return [*products, a[:, :1] @ b[:1], F.concat([a @ b, b.T @ a.T], 1)]

    assert_close(both(build, normal(7, 6).astype("f8"), normal(6, 7).astype("f8")))


@pytest.mark.parametrize("entries", [1, 256, 1300])
def test_scatter_adds_in_the_order_of_numpy(cupy, entries):
    def build(table, index, gy):
        return [sg.grad(F.embed_id(index, table), table, gy.T)]

    index = np.random.default_rng(0).integers(0, 40, entries).astype("int32") // 3 * 3
    gy = (normal(7, entries) * 10.0 ** (4 * normal(7, entries, seed=1))).astype("f8")
    assert_array_equal(*both(build, np.zeros((41, 7)), index, gy)[0])


def test_dropout_and_patches_have_the_bits_of_the_cpu(cupy):
    def build(x):
        patches = F.im2col(x, 3, stride=2, pad=1, dilate=2)
        return [nn.Dropout(0.3)(F.transpose(x), train=True), *with_gradients(patches, x)]

    for got, expected in both(build, normal(2, 3, 17, 19)):
        assert got.tobytes() == expected.tobytes()


def test_no_contraction_and_no_flushing(cupy):
    def build(a, b, tiny):
        return [a * b - F.max(a * b, 1, keepdims=True), a * b + a, tiny * 0.5 + tiny]

    for got, expected in both(build, 1e6 * normal(9, 33), normal(9, 33, seed=1), np.float32([1e-40, -3e-42, 2e-38])):
        assert_array_equal(got, expected)


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 2e-3), ("float32", 1e-6), ("float64", 1e-14)])
def test_every_float_function_at_special_values(cupy, dtype, rtol):
    def build(x, y):
        binary = {"divide", "power", "fmod", "copysign"}
        names = [name for name, rule in RULES.items() if rule.accepts == FLOATS]
        values = [apply(name, x, y) if name in binary else apply(name, x) for name in names]
        return [*values, *(apply(name, x, y) for name in ("maximum", "minimum")), abs(x), F.cast(x, "float16")]

    special = np.array([0, -0.0, 1, -1, 0.5, -2.5, 3.3, 1e-7, np.inf, -np.inf, np.nan], dtype)
    for got, expected in both(build, *np.meshgrid(special, special)):
        assert_allclose(got, expected, rtol=rtol)


def test_float64_is_rounded_to_float16_once(cupy):
    x = np.array([1 + 2**-11 + 2**-40, 1 + 2**-11, -1 - 3 * 2**-11 + 2**-40, 65519.999999, 1e300, 2**-25 + 2**-70])
    assert_array_equal(*both(lambda x: [F.cast(x, "float16")], x)[0])
