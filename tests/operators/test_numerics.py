"""Values that rounding, a narrow dtype, a rewrite or a masked NaN could spoil."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from tests.operators.checks import normal, run

# Narrow dtypes


@pytest.mark.parametrize(
    ("dtype", "values", "formula"),
    [
        ("float16", [0.25, -0.5], lambda x: x * 100_000),
        ("float16", [4, 30_000], lambda x: 1e5 / x),
        ("float16", [60_000, 30_000], lambda x: x - np.float32(70_000)),
        ("float16", [60_000, 0], lambda x: x * [1e-8, 1e8]),
        ("float16", [np.inf, 0], lambda x: (x <= 1e6) & (x < 1e-9)),
        ("float32", [1e30, 1e38], lambda x: x * 1e-50),
        ("float32", [1e30, 1e38], lambda x: x / 1e50),
    ],
)
def test_beside_a_number_that_the_dtype_cannot_hold(backend, dtype, values, formula):
    x = np.array(values, dtype)
    got, expected = run(backend, formula, x), formula(x.astype(float))
    assert_array_equal(got, expected if expected.dtype == bool else expected.astype(dtype), strict=True)


def test_float16_beside_a_number_that_float16_cannot_hold(backend):
    """A size or a loss scale above 65504 does not turn a result that fits float16 into zero or infinity."""
    x = sg.input("x", ("n",), "float16")
    mean, scaled = sg.compile([x], [F.sum(x) / x.size, x[0] * 65536], backend=backend)(np.full(70_000, 0.25, "f2"))
    assert_allclose([mean, scaled], [0.25, 16384], rtol=2e-3)


@pytest.mark.parametrize("shape", [(300, 300), ("rows", "columns")])
def test_float16_sum_divided_by_a_large_size(backend, shape):
    x = sg.input("x", shape, "float16")
    mean = sg.compile([x], F.sum(x) / x.size, backend=backend)(np.full((300, 300), 0.25, "float16"))
    assert_array_equal(mean, np.float16(0.25), strict=True)


def test_a_loss_scale_reaches_a_float16_gradient(backend):
    slope = run(backend, lambda x: sg.grad(F.sum(x * x) * 2**17 / 2**18, x), np.float16([0.125, 0.25]))
    assert slope.tolist() == [0.125, 0.25]


def test_a_size_that_an_integer_dtype_cannot_hold_is_refused():
    x, n = sg.input("x", ("size",), "uint8"), sg.input("n", (), "int32")
    with pytest.raises(sg.DTypeError, match="int32 cannot hold"):
        sg.compile([x, n], n + x.shape[0]).plan(size=2**31)


def test_argmax_refuses_an_axis_that_int32_cannot_index():
    with pytest.raises(sg.ShapeError, match="argmax.*int32"):
        x = sg.input("x", (2**31 + 16,), "uint8")
        sg.compile([x], F.argmax(F.cast(x, "float32"))).plan()


def test_a_size_divided_by_zero_is_refused():
    x = sg.input("x", ("a", "b"))
    with pytest.raises(sg.ShapeError, match="by zero"):
        sg.compile([x], F.cast(x.shape[0] // x.shape[1], "int32"))(np.zeros((2, 0)))


# Special values


def test_times_zero_keeps_nan_and_infinity(backend):
    """NaN or infinity times zero is NaN, so the product cannot be folded to zero."""
    x = sg.input("x", (36,))
    f = sg.compile([x], [x * 0, 0.0 * x + 1], backend=backend)
    product, shifted = f(np.tile(np.float32([np.nan, np.inf, -np.inf, 2]), 9))
    assert_array_equal(product, np.tile([np.nan, np.nan, np.nan, 0], 9))
    assert_array_equal(shifted, np.tile([np.nan, np.nan, np.nan, 1], 9))


def test_adding_zero_follows_the_sign_rules(backend):
    """Negative zero plus zero is positive zero, and plus negative zero stays negative."""
    x = sg.input("x", (19,))
    f = sg.compile([x], [1 / (x + 0.0), 1 / (x + -0.0)], backend=backend)
    positive, negative = f(np.full(19, -0.0, np.float32))
    assert_array_equal(positive, np.full(19, np.inf))
    assert_array_equal(negative, np.full(19, -np.inf))


def test_cross_entropy_with_masked_classes(backend):
    """Classes masked with minus infinity add nothing to the loss and get a zero gradient."""
    logits = np.float32([[0, -np.inf, 0, -np.inf], [-np.inf, 5, 5, 5]])
    x, t = sg.input("x", (2, 4)), sg.input("t", (2,), "int32")
    loss = F.softmax_cross_entropy(x, t)
    value, slope = sg.compile([x, t], [loss, sg.grad(loss, x)], backend=backend)(logits, [2, 1])
    assert_allclose(value, (np.log(2) + np.log(3)) / 2, rtol=1e-5)
    assert_allclose(slope, [[1 / 4, 0, -1 / 4, 0], [0, -1 / 3, 1 / 6, 1 / 6]], atol=1e-6)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_sampling_outside_an_image_reads_none_of_it(backend, mode):
    image, grid = np.full((1, 1, 4, 4), np.nan, "float32"), np.float32([[[[-3, 0], [0, 9], [np.inf, 0]]]])

    def sample(image, grid):
        y = F.grid_sample(image, grid, mode)
        return [y, *sg.grad(y, [image, grid])]

    assert not any(part.any() for part in run(backend, sample, image, grid) if part is not None)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, n: F.connectionist_temporal_classification(x, [[1], [2]], 0, n),
        lambda x, n: F.crf1d(np.eye(3, dtype="float32"), x, np.ones((4, 2), "int32"), lengths=n),
        lambda x, n: F.sum(F.gru_sequence(x.transpose(1, 0, 2), [[1, 2, 3]] * 3, [[1]] * 3, lengths=n)[0]),
    ],
)
def test_nan_behind_a_length_reaches_nothing(backend, loss):
    x, n = sg.input("x", (4, 2, 3)), np.int32([4, 2])
    function = sg.compile([x], [y := loss(x, n), sg.grad(y, x)], backend=backend)
    values = np.random.default_rng(0).normal(size=x.shape)
    expected = function(values)
    values[2:, 1] = np.nan
    np.testing.assert_equal(function(values), expected)


# Cancellation and long sums


def test_small_logarithms_of_a_softmax(backend):
    x, small = np.float32([[0, 25, 0]]), 2 * np.exp(-25)

    def loss_and_slope(x):
        loss = F.softmax_cross_entropy(x, [1])
        return [loss, -sg.grad(loss, x)[0, 1]]

    def others(x):
        return [-F.log_softmax(x)[0, 1], F.logsumexp(x - 25), F.softmax_cross_entropy(x, [[0.0, 1.0, 0.0]])]

    got = *run(backend, loss_and_slope, x), *run(backend, others, x)
    assert_allclose(got, small, rtol=1e-5)


def test_tiny_cross_entropy_is_not_rounded_to_zero(backend):
    """A confident, right answer has a small loss and a small pull on its own score, not none."""
    x = sg.input("x", (1, 3))
    loss = F.softmax_cross_entropy(x, [0])
    value, slope = sg.compile([x], [loss, sg.grad(loss, x)], backend=backend)([[20, 0, 0]])
    assert_allclose(value, np.log1p(2 * np.exp(-20)), rtol=1e-4)
    assert_allclose(slope, np.exp(-20) * np.array([[-2, 1, 1]]), rtol=1e-4)


def test_batch_normalization_far_from_zero(backend):
    """A small spread around a large mean is normalized without cancellation."""
    data = 1000 + 0.1 * normal(16, 3, 6, 6)
    x = sg.input("x", data.shape)
    layer = nn.BatchNormalization(3, eps=2e-5)
    got = sg.compile([x], layer(x, train=True), backend=backend)(data)
    exact = data.astype(np.float64)
    centred = exact - exact.mean((0, 2, 3), keepdims=True)
    assert_allclose(got, centred / np.sqrt(exact.var((0, 2, 3), keepdims=True) + 2e-5), atol=2e-2)


def test_long_float32_sum_does_not_drift(backend):
    """The sum and mean of millions of float32 values stay close to the exact ones."""
    data = np.full(6_000_000, 0.1, np.float32)
    x = sg.input("x", data.shape)
    total, mean = sg.compile([x], [F.sum(x), F.mean(x)], backend=backend, threads=1)(data)
    assert total.dtype == mean.dtype == np.float32
    assert_allclose(total, 600_000, rtol=1e-4)
    assert_allclose(mean, 0.1, rtol=1e-4)


def test_long_sums_keep_their_accuracy(backend):
    def sums(x):
        w, table = sg.parameter(np.ones((1, 3, 1), "float32")), sg.parameter(np.ones((1, 3), "float32"))
        images, one = x[:, :, None], x * 0 + 1
        return [
            F.sum(x, 0),
            F.cumsum(x, 0)[-1],
            (one.T[:, None] @ x.T[:, :, None]).reshape(3),
            sg.grad(F.convolution_nd(images, w), w).reshape(3),
            F.convolution_nd(x.T[:, :, None], one[None, :, :1]).reshape(3),
            sg.grad(F.embed_id(F.cast(x[:, 0], "int32"), table), table, x)[0],
        ]

    assert_allclose(run(backend, sums, np.full((500_000, 3), 0.1, "float32")), 50_000, rtol=1e-4)


def test_long_weight_gradient_on_numpy_keeps_the_promised_accuracy():
    images = np.full((16, 1, 512, 512), 0.1, "float32")
    x, W = sg.input("x", images.shape), sg.parameter(np.ones((1, 1, 1, 1), "float32"))
    slope = sg.compile([x], sg.grad(F.convolution_2d(x, W), W), backend="numpy")
    np.testing.assert_allclose(slope(images).item(), images.sum(dtype="float64"), rtol=1e-4)


def test_long_product_on_numpy_keeps_the_promised_accuracy():
    rows = np.full((10**6, 3), 0.1, "float32")
    x = sg.input("x", rows.shape)
    total = sg.compile([x], F.matmul(np.ones(len(rows), "float32"), x), backend="numpy")
    np.testing.assert_allclose(total(rows), rows.sum(0, dtype="float64"), rtol=1e-4)
