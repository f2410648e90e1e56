"""Arithmetic on named sizes, and graphs that serve many sizes."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.ir.sizes import evaluate, larger, named, smaller
from tests.operators import models

BINARY = [(op, op) for op in (operator.add, operator.sub, operator.mul)] + [(larger, max), (smaller, min)]
EXPRESSIONS = st.recursive(
    st.sampled_from("ab") | st.integers(-3, 4),
    lambda inner: (
        st.tuples(st.sampled_from(BINARY), inner, inner)
        | st.tuples(st.sampled_from([(op, op) for op in (operator.floordiv, operator.mod)]), inner, st.integers(1, 4))
    ),
    max_leaves=8,
)


def compute(expression, names, symbolic):
    if isinstance(expression, tuple):
        functions, *operands = expression
        return functions[not symbolic](*(compute(operand, names, symbolic) for operand in operands))
    return names.get(expression, expression)


@settings(max_examples=200)
@given(EXPRESSIONS)
def test_arithmetic_on_names_equals_that_on_their_values(expression):
    size = compute(expression, {"a": named("a"), "b": named("b")}, True)
    for a, b in np.ndindex(5, 5):
        assert evaluate(size, {"a": a, "b": b}) == compute(expression, {"a": a, "b": b}, False)


@pytest.mark.parametrize("misuse", [int, float, lambda n: n > 1, lambda n: 1 / n, lambda n: n**0.5, lambda n: n * 0.5])
def test_named_size_is_not_a_number(misuse):
    with pytest.raises(sg.ShapeError, match="batch.*F.cast"):
        misuse(sg.input("x", ("batch",)).shape[0])


def test_shapes_keep_their_names():
    x = sg.input("x", ("batch", 3, "h", "w"))
    assert F.convolution_2d(x, np.ones((5, 3, 3, 3)), pad=1).shape == ("batch", 5, "h", "w")
    assert F.reshape(F.reshape(x, (x.shape[0], -1)), (-1, *x.shape[1:])).shape == x.shape
    assert (x[:1] + x).shape == (x[-1:] + x).shape == x[::-1].shape == x.shape


def test_any_named_size_may_be_the_one_that_is_stretched():
    xs = [sg.input(name, (name,)) for name in "abc"]
    y = xs[0][:] * xs[1] * xs[2]
    function = sg.compile(xs, [y, *sg.grad(y, xs)], backend="numpy")
    for stretched in np.ndindex(2, 2, 2):
        arrays = [np.arange(2.0, 3 if one else 6) + k for k, one in enumerate(stretched)]
        got, *slopes = function(*arrays)
        assert_array_equal(got, arrays[0] * arrays[1] * arrays[2])
        for array, slope in zip(arrays, slopes):
            assert_array_equal(slope, (got / array).reshape(len(array), -1).sum(1))


def test_one_graph_serves_any_image_size(backend):
    rng = np.random.default_rng(0)
    x, w = sg.input("x", ("batch", 2, "h", "w"), "float64"), rng.standard_normal((3, 2, 3, 3))
    down = F.convolution_2d(x, w, stride=2, pad=1)
    y = x + F.deconvolution_2d(down, w, stride=2, pad=1, outsize=x.shape[2:])
    function = sg.compile([x], [y, F.average_pooling_2d(y, y.shape[2:]), F.sum(y) / y.size], backend=backend)
    window = {"stride": (2, 2), "pad": (1, 1), "dilate": (1, 1), "groups": 1}
    for shape in [(1, 2, 1, 4), (3, 2, 7, 6)]:
        data = rng.standard_normal(shape)
        small = models.convolution(data, w, cover_all=False, **window)
        expected = data + models.deconvolution(small, w, outsize=shape[2:], **window)
        for got, right in zip(function(data), [expected, expected.mean((2, 3), keepdims=True), expected.mean()]):
            assert_allclose(got, right, atol=1e-11)


def test_sru_does_not_grow_with_time():
    w, b = sg.parameter(np.ones((9, 3), np.float32)), sg.parameter(np.ones(6, np.float32))
    nodes = set()
    for time in (10, 10_000):
        x = sg.input("x", (2, 3, time))
        function = sg.compile([x], sg.grad(F.sru(x, w, b)[0], [x, w, b]), backend="numpy")
        nodes.add(len(function.step.graph.nodes))
        ops = [op for kernel in function.plan().kernels for op in kernel.ops]
        assert (ops.count("matmul"), ops.count("recurrence")) == (3, 2)
    assert len(nodes) == 1


@pytest.mark.parametrize(("blocks", "backend"), [(6, "native"), (100, "numpy")])
def test_named_length_stays_small_through_residual_blocks_that_crop_their_input(blocks, backend):
    values = expected = np.random.default_rng(0).normal(size=(1, 1, blocks + 34))
    h = x = sg.input("x", (1, 1, "time"), "float64")
    for _ in range(blocks):
        y = F.convolution_nd(h, np.full((1, 1, 2), 0.25))
        h = y + h[:, :, -y.shape[2] :] / 2
        expected = 0.25 * expected[:, :, :-1] + 0.75 * expected[:, :, 1:]
    assert len(str(h.shape[2])) < 2000
    assert_allclose(sg.compile([x], h, backend=backend)(values), expected)


@pytest.mark.parametrize(("steps", "backend"), [(10, "native"), (200, "numpy")])
def test_named_length_stays_small_in_a_sliding_window(steps, backend):
    window = x = sg.input("x", ("time",))
    for _ in range(steps):
        window = F.concat([window[1:], window[:1]], 0)
    assert len(str(window.shape[0])) < 2000
    assert_array_equal(sg.compile([x], window, backend=backend)(np.arange(7.0)), np.roll(np.arange(7), -steps))


def test_wavenet_with_a_free_length_exports_and_imports(tmp_path):
    rng = np.random.default_rng(0)
    h = x = sg.input("x", (1, 2, "time"))
    for layer in range(20):
        y = F.convolution_nd(h, rng.normal(size=(2, 2, 2)).astype("f4") / 4, dilate=2 ** (layer % 5))
        h = F.tanh(y) + h[:, :, -y.shape[2] :]
    direct, values = sg.compile([x], h, backend="numpy"), rng.normal(size=(1, 2, 140))
    model = sg.import_onnx(sg.export_onnx(direct, tmp_path / "wavenet.onnx"))
    assert_allclose(sg.compile(model.inputs, model(*model.inputs), backend="numpy")(values), direct(values), atol=1e-5)


def test_a_product_of_sums_is_not_multiplied_out_for_ever():
    size = named("a") + named("b")
    for _ in range(40):
        size = size * size - size * named("b") + named("a") - 1
    assert len(str(size)) < 2000 and evaluate(size, {"a": 1, "b": 0}) == 1


@pytest.mark.parametrize("step", [1, 3, -2])
def test_arange_of_named_sizes(step, backend):
    x = sg.input("x", ("a", "b"))
    function = sg.compile([x], [F.arange(*x.shape, step), F.arange(x.shape[0], dtype="f4")], backend=backend)
    for a, b in [(0, 7), (7, 2), (3, 3)]:
        between, upto = function(np.zeros((a, b)))
        assert_array_equal(between, np.arange(a, b, step, "i4"), strict=True)
        assert_array_equal(upto, np.arange(a, dtype="f4"), strict=True)
