"""``check_numerics`` and ``CustomOp``."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.runtime.models import batch, bits, training


def test_first_bad_value_names_operator_layer_and_line(backend):
    line = inspect.currentframe().f_lineno + 1
    model = nn.Sequential(nn.Linear(2, 2, initialW=np.eye(2)), nn.Sequential(lambda h: h, lambda h: F.sqrt(h)))
    x, calls = sg.input("x", (1, 2)), sg.state(0)
    loss = F.sum(model(x))
    opt = optim.SGD(model.parameters(), 1e30)
    step = sg.compile([x], loss, updates={calls: calls + 1} | opt.minimize(loss), backend=backend, check_numerics=True)
    before = bits(step)
    for value, message in [
        (-1, rf"^sqrt gave NaN at index \(0, 1\).*\(layer 1.1, .*test_diagnosis.py:{line}\)"),
        (0, rf"sqrt gave an infinity.*the gradient of layer 1.1, .*test_diagnosis.py:{line}\)"),
        (np.nan, "layer 0.*input 'x'.*already held NaN"),
        (1e-30, rf"gave an infinity.*test_diagnosis.py:{line + 4}\)"),  # In the optimizer.
    ]:
        with pytest.raises(sg.NumericsError, match=message):
            step([[1, value]])
        assert bits(step) == before
    assert step([[1, 4]]) == 3 and calls.value == 1
    model[0].W.value = np.full((2, 2), np.nan)
    with pytest.raises(sg.NumericsError, match=r"its operand '0\.W' already held NaN"):
        step([[1, 4]])


def test_bad_value_that_is_only_passed_on_is_found(backend):
    x, kept = sg.input("x", (2,)), sg.state(np.zeros(2, "f4"))
    for outputs, updates in ((x, None), ([], {kept: x}), (F.where(x > 0, 1.0, np.float32([0, 0])), None)):
        with pytest.raises(sg.NumericsError, match="NaN"):
            sg.compile([x], outputs, updates=updates, backend=backend, check_numerics=True)([1, np.nan])
    assert_array_equal(kept.value, 0)


def test_checked_step_trains_like_a_plain_one(backend):
    checked, plain = training(backend, check_numerics=True)[0], training("numpy")[0]
    for index in range(3):
        assert_allclose(checked(*batch(index)), plain(*batch(index)), rtol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pooling_2d(x, 3, 2, pad=1),
        lambda x: F.max_pooling_2d(x, 2),
        lambda x: F.average_pooling_2d(x, 3, pad=1),
        F.sigmoid,
        F.softplus,
        F.gelu,
        F.tanh,
        F.softmax,
        F.log_softmax,
        F.max,
        lambda x: x**2,
        lambda x: x**0,
        lambda x: F.clip(x, -np.inf, 1),
        lambda x: F.logsumexp(x, 1),
        lambda x: F.sigmoid_cross_entropy(x, np.ones(x.shape, "i4")),
        lambda x: F.softmax_cross_entropy(x, np.full((1, 5, 5), -1, "i4")),
        lambda x: nn.BatchNormalization()(x * 0, train=True),
    ],
)
def test_no_alarm_from_the_inside_of_an_operator(function):
    data, x = np.linspace(-1000, 1000, 75, dtype="f4").reshape(1, 3, 5, 5), sg.input("x", (1, 3, 5, 5))
    data[0, 1, 2, 2] = 0
    y = function(x)
    results = sg.compile([x], [y, sg.grad(y, x)], backend="numpy", check_numerics=True)(data)
    assert all(result is None or np.isfinite(result).all() for result in results)


def spoiling_outer(a, b):
    result = a[:, :, None] * b[None, None, :]
    a[...] = b[...] = np.nan
    return result


outer = sg.CustomOp(
    spoiling_outer,
    lambda a, b: (*a, *b),
    lambda gy, y, a, b: (F.sum(gy * b, 2), F.sum(gy * F.expand_dims(a, 2), (0, 1))),
)


def test_custom_op_inside_a_training_step(backend):
    def train(product, **options):
        sg.seed(0)
        x, layer, b = sg.input("x", ("batch", 4)), nn.Linear(3), sg.parameter([1.0, -2.0])
        h = F.tanh(layer(x))
        loss = F.mean(product(h.T, b) ** 2) + F.sum(h)
        step = sg.compile([x], loss, updates=optim.SGD([layer.W, b], 0.1).minimize(loss), **options)
        return [*(step(batch(size, size)[0]) for size in (5, 5, 2)), *layer.W.value.flat, *b.value]

    expected = train(lambda a, b: F.expand_dims(a, 2) * b, backend="numpy", optimize=False)
    assert_allclose(train(outer, backend=backend), expected, rtol=1e-4, atol=1e-6)


def test_custom_op_has_second_derivatives_and_any_dtype(backend):
    cube = sg.CustomOp(lambda x: x**3, gradient=lambda gy, y, x: gy * 3 * x * x)
    order = sg.CustomOp(np.argsort, dtype="int32")
    x = sg.input("x", ("n",), "float64")
    function = sg.compile([x], [cube(x), sg.grad(sg.grad(cube(x), x), x), x[order(x)]], backend=backend)
    assert_array_equal(function([2, -1, 0]), [[8, -1, 0], [12, -6, 0], [-1, 0, 2]])
    assert_array_equal(function([]), np.zeros((3, 0)))
    with pytest.raises(sg.Error, match="no gradient"):
        sg.grad(sg.CustomOp(np.sin)(x), x)


def test_failing_custom_op_changes_nothing(backend):
    behaviours = [lambda a: 1 / 0, lambda a: a[:1], lambda a: a * 1j, lambda a: step(a), lambda a: a + 1]
    x, w = sg.input("x", (2,)), sg.state(np.zeros(2, "f4"))
    y = sg.CustomOp(lambda a: behaviours.pop(0)(a), name="moody")(x * 2)
    step = sg.compile([x], y * 2, updates={w: w + 1}, backend=backend)
    for kind, message in [
        (ZeroDivisionError, None),
        (sg.ShapeError, "moody"),
        (sg.DTypeError, "moody"),
        (sg.Error, "own"),
    ]:
        with pytest.raises(kind, match=message):
            step([1, 2])
    assert_array_equal([step([1, 2]), w.value], [[6, 10], [1, 1]])


def test_custom_op_may_call_another_function(backend):
    x = sg.input("x", (2,))
    inner = sg.compile([x], x * 3, backend=backend)
    assert_array_equal(sg.compile([x], sg.CustomOp(inner)(x + 1) - x, backend=backend)([1, 2]), [5, 7])
