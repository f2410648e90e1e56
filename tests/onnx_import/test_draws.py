"""The random operators, by their distributions, since no two runtimes draw the same values."""

import numpy as np
import pytest

import staticgraph as sg
from tests.onnx_import.models import compiled, parse


@pytest.mark.parametrize(
    ("node", "dtype", "mean", "deviation"),
    [
        ("RandomNormal <shape = [4, 5000], mean = 3.0, scale = 2.0> ()", "f4", 3, 2),
        ("RandomNormalLike <dtype = 11> (x)", "f8", 0, 1),
        ("RandomUniform <shape = [4, 5000], low = 2.0, high = 8.0, seed = 1.0> ()", "f4", 5, 3**0.5),
        ("RandomUniformLike(x)", "f4", 0.5, 12**-0.5),
        ("Bernoulli(x)", "f4", 0.2, 0.4),
    ],
)
def test_each_call_draws_anew_from_the_distribution(node, dtype, mean, deviation):
    sg.seed(0)
    function, x = compiled(sg.import_onnx(parse("float[n, 5000] x", f"y = {node}"))), np.full((4, 5000), 0.2, "f4")
    (y,) = function(x)
    assert (y.shape, y.dtype) == (x.shape, dtype)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)
    assert (function(x)[0] != y).any()


def test_multinomial_takes_log_probabilities():
    sg.seed(0)
    chances = np.float32([[0.1, 0.6, 0.3], [0.5, 0.25, 0.25]])
    model = parse("float[n, 3] x", "y = Multinomial <sample_size = 8000> (x)")
    (y,) = compiled(sg.import_onnx(model))(np.log(chances) + 5)
    assert y.dtype == np.int32
    np.testing.assert_allclose([np.bincount(row) / 8000 for row in y], chances, atol=0.02)


@pytest.mark.parametrize(("divisor", "outside_training"), [(0.5, {1}), (0.25, {0, 4})])
def test_train_decides_a_dropout_that_is_spelled_out(divisor, outside_training):
    nodes = "u = RandomUniformLike(x)  l = Less(u, p)  k = Cast <to = 1> (l)  m = Div(k, q)  y = Mul(x, m)"
    module, x = sg.import_onnx(parse("float[n] x", nodes, p=0.5, q=divisor)), np.ones(200, "f4")
    assert set(compiled(module)(x)[0]) == outside_training
    assert set(compiled(module, train=True)(x)[0]) == {0, 1 / divisor}
