"""``sg.grad``, ``sg.CustomOp`` and the gradient checker."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from tests.operators.cases import Draw
from tests.operators.checks import run

DATA = np.array([0.5, -2.0, 1.5])


def test_seeds():
    def build(x):
        ys, total = [x * 2, x * x], F.sum(x)
        several = [sg.grad(ys, x), sg.grad(ys, x, [None, DATA]), sg.grad([x, x], x, [1, x]), sg.grad(x, x, [1, 2, 3])]
        return several, [sg.grad(total, x, seed) for seed in (2, [2.0], np.float32(2), np.array(2.0), [np.array(2.0)])]

    several, scalar = run("numpy", build, DATA)
    assert_array_equal(several, [2 + 2 * DATA, 2 * DATA**2, 1 + DATA, [1, 2, 3]])
    assert_array_equal(scalar, np.full((5, 3), 2))


def test_no_dependence_gives_none():
    x, other, t = sg.input("x", (2, 2)), sg.input("other", (2,)), sg.input("t", (2,), "int32")
    assert sg.grad(x * 2, [other, other]) == [None, None]
    assert sg.grad([x * 2], x, [None]) is None
    for y in (F.stop_gradient(x), F.cast(F.cast(x, "int32"), "float32"), F.where(x > 0, other, 0), F.argmax(x)):
        assert sg.grad(y, x) is None
    assert sg.grad(F.softmax_cross_entropy(x, t, class_weight=other), other) is None


def test_gradient_of_an_inner_tensor_does_not_cut_the_path_through_it():
    def build(x):
        h = x * 3
        frozen = F.stop_gradient(h)
        return sg.grad(h * h + frozen * 5, [h, x, frozen])

    assert_array_equal(run("numpy", build, DATA), [6 * DATA, 18 * DATA, np.full(3, 5)])


def test_slices_that_tile_overlap_or_repeat():
    def build(x):
        return x[:2] * x[2:4], x[4:], x[1:3], x[:2], x[:, :1] * x[:, 1:], x[::2], F.pad(x[:2], ((0, 3), (0, 0))) * x

    sg.check_gradients(build, [Draw(0).normal(5, 2)], backend="numpy")


def test_third_derivative_of_a_network():
    def build(x, w, gamma, v):
        h = F.batch_normalization(F.convolution_2d(x, w, pad=1), gamma, gamma * 0.5, eps=0.1)
        return F.softmax_cross_entropy(F.linear(F.max_pooling_2d(F.gelu(h), 2), v), [0, 2])

    draw = Draw(0)
    arrays = [draw.normal(2, 1, 3, 4), draw.normal(2, 1, 3, 3), draw.normal(2), draw.normal(3, 8)]
    sg.check_gradients(build, arrays, order=3, backend="numpy")


@pytest.mark.parametrize("output", range(3))
def test_each_output_of_sru_alone(output):
    draw = Draw(output)
    arrays = [draw.normal(*shape) for shape in [(2, 3, 4), (9, 3), (6,), (2, 3), (2, 3)]]
    sg.check_gradients(lambda *xs: F.sru(*xs[:4], mask_x=xs[4])[output], arrays, backend="numpy")


def test_custom_operator_with_named_sizes(backend):
    outer = sg.CustomOp(np.outer, lambda a, b: a + b, lambda gy, y, a, b: (gy @ b, a @ gy))
    a, b = sg.input("a", ("n",), "float64"), sg.input("b", (2,), "float64")
    y = outer(a * 2, b)
    assert y.shape == ("n", 2)
    got, slope = sg.compile([a, b], [y + 1, sg.grad(y, a)], backend=backend)(DATA, [1, 2])
    assert_array_equal(got, np.outer(2 * DATA, [1, 2]) + 1)
    assert_array_equal(slope, np.full(3, 6))


def test_custom_operator_without_a_gradient():
    ranks = sg.CustomOp(np.sort)
    with pytest.raises(sg.ArgumentError, match="sort.*no gradient"):
        run("numpy", lambda x: sg.grad(ranks(x), x), DATA)
    for build in (lambda x: x * ranks(F.stop_gradient(x)), lambda x: x * F.stop_gradient(ranks(x))):
        assert_array_equal(run("numpy", lambda x, build=build: sg.grad(build(x), x), DATA), np.sort(DATA))


def test_custom_operator_that_breaks_its_shape_rule(backend):
    with pytest.raises(sg.ShapeError, match=r"diff.*\(2,\).*expected \(3,\)"):
        run(backend, sg.CustomOp(np.diff), DATA)


def cube(gradient):
    return sg.CustomOp(lambda x: x**3, gradient=gradient)


def test_checker_accepts_a_right_gradient(backend):
    operator = cube(lambda gy, y, x: gy * 3 * x * x)
    sg.check_gradients(lambda i, x, unused: [operator(x)[i], i], [[0, 2], np.float32(DATA), 1.0], backend=backend)


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda gy, y, x: gy * 3 * x * x * [1, 1.001, 1], r"order 1 with respect to input 0 .* element \(1,\)"),
        (lambda gy, y, x: 3 * x * x, "order 1"),
        (lambda gy, y, x: None, "order 1.* gives 0,"),
        (lambda gy, y, x: gy * 3 * x * x * [1, 1, np.nan], r"element \(2,\).* nan"),
        (lambda gy, y, x: gy * 3 * x * F.stop_gradient(x), "order 2 with respect to input 0"),
        (lambda gy, y, x: F.stop_gradient(gy) * 3 * x * x, "order 2 with respect to seed 0"),
    ],
)
def test_checker_names_a_wrong_gradient(gradient, message):
    with pytest.raises(AssertionError, match=message) as failure:
        sg.check_gradients(cube(gradient), [DATA], backend="numpy")
    assert isinstance(failure.value, sg.Error)


def test_checker_finds_one_wrong_element_among_many():
    scale = np.ones(5000)
    scale[1234] = 1.1
    with pytest.raises(AssertionError, match="order 1"):
        sg.check_gradients(cube(lambda gy, y, x: gy * 3 * x * x * scale), [np.ones(5000)], backend="numpy")


def test_checker_holds_dropout_and_running_statistics_still():
    model = nn.Sequential(nn.Dropout(0.3), nn.BatchNormalization(3, eps=0.1))
    sg.check_gradients(lambda x: model(x, train=True), [Draw(0).normal(6, 3)], backend="numpy")
    assert_allclose(model[1].avg_mean.value, 0)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [(F.exp, DATA), (F.negative, [[1, 2]]), (F.argmax, [DATA]), (lambda x: F.cast(x, "float32"), [DATA])],
)
def test_checker_refuses_what_it_cannot_check(function, inputs):
    with pytest.raises(sg.DTypeError, match="check_gradients.*expected"):
        sg.check_gradients(function, inputs, backend="numpy")
