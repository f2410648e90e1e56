"""Exact integers, repeated indices, and gradients at ties, poles and behind a length."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from tests.onnx_import.models import compiled, normal, on_runtime, parse


def slope(model, x, backend="numpy"):
    module = sg.import_onnx(model)
    return sg.compile(module.inputs, sg.grad(F.sum(module(*module.inputs)), module.inputs[0]), backend=backend)(x)


def test_a_squeeze_without_axes_refuses_the_size_at_which_it_would_drop_another_axis(backend):
    model = parse("float[n, 1, 3] x", "s = Squeeze(x)  y = ReduceSum <keepdims = 0> (s, first)", first=[0])
    module = sg.import_onnx(model)
    function = compiled(module, backend)
    for x in (normal(0, 1, 3), normal(2, 1, 3), normal(5, 1, 3)):
        assert_allclose(function(x)[0], x.sum((0, 1)), atol=1e-6)
    with pytest.raises(sg.ShapeError, match="Squeeze without axes"):
        function(x := normal(1, 1, 3))
    assert_allclose(sg.compile([], module(x), backend=backend)(), on_runtime(model, {"x": x})[0], atol=1e-6)


@pytest.mark.parametrize(("kind", "dtype"), [("int64", np.int64), ("int32", np.int32)])
def test_integer_products_and_totals_keep_every_bit(backend, kind, dtype):
    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 3, 3), dtype)
    nodes = """p = MatMul(a, b)  g = Gemm <alpha = 2.0, transB = 1> (a, b, a)  e = Einsum <equation = "ij,ij->i"> (a, b)
        s = CumSum(a, one)  r = ReduceProd <keepdims = 0> (a, rows)  m = ReduceMean <keepdims = 0> (a, rows)"""
    outputs = ", ".join(f"{kind}[] {name}" for name in "pgesrm")
    model = parse(f"{kind}[3, 3] a, {kind}[3, 3] b", nodes, outputs=outputs, one=1, rows=[1])
    means = [abs(sum(row)) // 3 * (1 if sum(row) > 0 else -1) for row in a.tolist()]
    expected = [a @ b, 2 * a @ b.T + a, np.einsum("ij,ij->i", a, b), a.cumsum(1, dtype), a.prod(1, dtype), means]
    for got, wanted in zip(compiled(sg.import_onnx(model), backend)(a, b), expected, strict=True):
        assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("reduction", "combine"), [("add", np.add), ("mul", np.multiply), ("max", np.maximum), ("min", np.minimum)]
)
def test_integer_scatters_keep_every_bit(backend, reduction, combine):
    x, index, new = np.int64([2**60 + 1, -(2**61) - 1, 2**63 - 1]), np.int64([1, 0, 1]), np.int64([3, 2**60 + 3, -5])
    model = parse("int64[3] x, int64[n] i, int64[n] u", f'y = ScatterElements <reduction = "{reduction}"> (x, i, u)')
    (y,) = compiled(sg.import_onnx(model), backend)(x, index, new)
    combine.at(x, index, new)
    assert_array_equal(y, x)


def test_the_last_of_repeated_updates_stays_and_takes_the_gradient(backend):
    model = parse("float[n, 2] u, int64[n, 1] i", "y = ScatterND(x, i, u)", x=normal(4, 2))
    module, feed = sg.import_onnx(model), {"u": normal(5, 2), "i": np.int64([[2], [0], [2], [-2], [0]])}
    feed["u"][0] = np.nan
    y = module(*module.inputs)
    function = sg.compile(module.inputs, [y, sg.grad(F.sum(y), module.inputs[0])], backend=backend)
    got, gradient = function(**feed)
    assert_array_equal(got, on_runtime(model, feed)[0])
    assert_array_equal(gradient[:, 0], [0, 0, 0, 1, 1])
    assert_array_equal(function(feed["u"][:0], feed["i"][:0])[0], normal(4, 2))


def result(inputs, node, backend, *arrays):
    return compiled(sg.import_onnx(parse(inputs, f"y = {node}")), backend)(*arrays)[0]


def test_elu_just_below_zero_is_close_to_its_input(backend):
    x = np.float32([-3e-9, -2e-7, -5e-6])
    assert_allclose(result("float[3] x", "Elu(x)", backend, x), np.expm1(x.astype(np.float64)), rtol=1e-4)


def test_a_float_remainder_is_exact(backend):
    """It is right where the quotient rounds up to a whole number, and where the quotient is huge."""
    a, b = np.float64([1, 6, 1e19]), np.float64([0.1, 0.2, 7])
    got = result("double[3] a, double[3] b", "Mod <fmod = 1> (a, b)", backend, a, b)
    assert_allclose(got, np.fmod(a, b), rtol=1e-12)


def test_an_odd_exponent_is_not_rounded_to_an_even_one_in_the_dtype_of_the_base(backend):
    got = result("float16[3] x, int64[3] n", "Pow(x, n)", backend, np.float16([-1, -1, -1]), np.int64([3, 2049, 5001]))
    assert_array_equal(got, [-1, -1, -1])


@pytest.mark.parametrize("dtype", ["int8", "int64"])
@pytest.mark.parametrize(("operator", "expected"), [("Div", [-3, 2]), ("Mod", [1, 1])])
def test_an_integer_division_by_zero_is_refused(backend, operator, expected, dtype):
    function = compiled(sg.import_onnx(parse(f"{dtype}[2] a, {dtype}[2] b", f"y = {operator}(a, b)")), backend)
    a = np.array([-7, 7], dtype)
    assert function(a, np.array([2, 3], dtype))[0].tolist() == expected
    with pytest.raises(sg.BoundsError, match="division by zero"):
        function(a, np.array([2, 0], dtype))


def test_a_repeated_index_stores_the_last_update_and_not_a_blend(backend):
    arrays = np.zeros(4, np.int64), np.int64([1, 1, 2]), np.int64([2, 9, 4])
    got = result("int64[4] x, int64[3] i, int64[3] u", "ScatterElements(x, i, u)", backend, *arrays)
    assert_array_equal(got, [0, 9, 4, 0])


def test_integers_that_a_scatter_does_not_name_keep_every_bit(backend):
    arrays = np.int64([2**63 - 1, 2**60 + 1, 0]), np.int64([[2]]), np.int64([7])
    got = result("int64[3] x, int64[1, 1] i, int64[1] u", "ScatterND(x, i, u)", backend, *arrays)
    assert_array_equal(got, np.int64([2**63 - 1, 2**60 + 1, 7]))


def test_grid_sample_gives_zero_outside_whatever_the_nearest_pixel_holds(backend):
    image, grid = np.ones((1, 1, 4, 4), np.float32), np.float32([[[[-3, -3], [0.25, 0.25]]]])
    image[0, 0, 0, 0] = np.nan
    got = result("float[1, 1, 4, 4] x, float[1, 1, 2, 2] grid", "GridSample(x, grid)", backend, image, grid)
    assert_allclose(got.ravel(), [0, 1], atol=1e-6)


def test_powers_with_integer_exponents(backend):
    base, exponent = np.int64([3, -7, -1, -1, 2, 0, 5]), np.int64([39, 21, 2**60 + 1, -3, -1, 0, 1])
    whole = compiled(sg.import_onnx(parse("int64[n] x, int64[n] e", "y = Pow(x, e)")), backend)
    assert whole(base, exponent)[0].tolist() == [3**39, (-7) ** 21, -1, -1, 0, 1, 5]
    real = compiled(sg.import_onnx(parse("float[n] x, int64[n] e", "y = Pow(x, e)")), backend)
    assert_allclose(real(base.astype("f4"), exponent)[0], [3.0**39, (-7.0) ** 21, -1, -1, 0.5, 1, 5], rtol=1e-6)


@pytest.mark.parametrize(
    ("node", "shares"),
    [
        ("ReduceMax(x)", [0.5, 0, 0.5, 0]),
        ("ReduceMin(x)", [0, 0.5, 0, 0.5]),
        ("GlobalMaxPool(x)", [0.5, 0, 0.5, 0]),
        ("MaxPool <kernel_shape = [4]> (x)", [1, 0, 0, 0]),
        ("Max(x, x, x)", [1, 1, 1, 1]),
        ("Min(x, x)", [1, 1, 1, 1]),
    ],
)
def test_ties_do_not_multiply_the_gradient(backend, node, shares):
    assert_allclose(
        slope(parse("float[1, 1, 4] x", f"y = {node}"), np.float32([[[2, 1, 2, 1]]]), backend)[0, 0], shares
    )


@pytest.mark.parametrize(
    ("nodes", "at_two"),
    [
        ("p = Mul(x, x)  y = Sqrt(p)", 1),
        ("p = Mul(x, x)  y = Pow(p, half)", 1),
        ("p = Log(x)  y = Max(p, floor)", 0.5),
        ("p = Reciprocal(x)  y = Min(p, top)", -0.25),
        ("s = Mul(x, x)  q = Div(s, x)  bad = IsNaN(q)  y = Where(bad, half, q)", 1),
    ],
)
def test_silence_has_a_gradient_of_zero(backend, nodes, at_two):
    model = parse("float[2] x", nodes, half=0.5, floor=-9.0, top=9.0)
    assert_allclose(slope(model, np.float32([0, 2]), backend), [0, at_two], rtol=1e-6)


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_nothing_behind_a_length_is_read(operator, gates):
    node = f'y = {operator} <hidden_size = 2, direction = "bidirectional"> (x, w, r, , lengths)'
    arrays = {"w": normal(2, 2 * gates, 3), "r": normal(2, 2 * gates, 2)}
    module = sg.import_onnx(parse("float[4, 2, 3] x, int32[2] lengths", node, **arrays))
    y, x = module(*module.inputs), normal(4, 2, 3)
    function = sg.compile(module.inputs, [y, *sg.grad(F.sum(y), module.parameters())], backend="numpy")
    clean = function(x, [2, 4])
    x[2:, 0] = np.nan
    for got, wanted in zip(function(x, [2, 4]), clean, strict=True):
        assert_allclose(got, wanted, equal_nan=False)
