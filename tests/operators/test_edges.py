"""Ties, kinks, infinities, rounding and mixed dtypes: what finite differences cannot check."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from tests.operators import models
from tests.operators.cases import draw_case
from tests.operators.checks import assert_close, derivatives, run

inf, nan = np.inf, np.nan
LOG2 = np.log(2)
POINTS = {  # A function, its operands, its value, and the first operands' gradients under a seed of 3.
    "relu": (F.relu, [[-inf, 0, 2, inf, nan]], [0, 0, 2, inf, nan], [[0, 0, 3, 3, 0]]),
    "leaky_relu": (lambda x: F.leaky_relu(x, 0.5), [[-2, 0, inf]], [-1, 0, inf], [[1.5, 1.5, 3]]),
    "absolute": (F.absolute, [[-inf, 0, 2]], [inf, 0, 2], [[-3, 0, 3]]),
    "log": (F.log, [[0, -1, inf]], [-inf, nan, inf], [[inf, -3, 0]]),
    "tanh": (F.tanh, [[-inf, -6e4, 6e4, nan]], [-1, -1, 1, nan], [[0, 0, 0, nan]]),
    "sigmoid": (F.sigmoid, [[-inf, -6e4, 6e4, inf]], [0, 0, 1, 1], [[0, 0, 0, 0]]),
    "softplus": (lambda x: F.softplus(x, 2), [[-inf, -6e4, 0, 6e4]], [0, 0, LOG2 / 2, 6e4], [[0, 0, 1.5, 3]]),
    "erf": (F.erf, [[-inf, 6e4, nan]], [-1, 1, nan], [[0, 0, nan]]),
    "gelu": (F.gelu, [[-6e4, 0, 6e4]], [0, 0, 6e4], [[0, 1.5, 3]]),
    "clip": (lambda x: F.clip(x, -1, 2), [[-inf, -1, 2, 3]], [-1, -1, 2, 2], [[0, 3, 3, 0]]),
    "clip of NaN": (lambda x: F.clip(x, -1, 2), [[nan]], [nan], []),
    "maximum": (F.maximum, [[1, 2, inf], [1, 3, inf]], [1, 3, inf], [[3, 0, 3], [0, 3, 0]]),
    "minimum": (F.minimum, [[1, 4, -inf], [1, 3, -inf]], [1, 3, -inf], [[3, 0, 3], [0, 3, 0]]),
    "extremes of NaN": (
        lambda a, b: F.concat([F.maximum(a, b), F.minimum(a, b)], 0),
        [[nan, 1], [1, nan]],
        [nan] * 4,
        [],
    ),
    "pow at zero": (F.pow, [[0, 0, 0, 2], [0, 1, 2, 0]], [1, 0, 0, 1], [[0, 3, 0, 0], [0, 0, 0, 3 * LOG2]]),
    "pow of negatives": (F.pow, [[-2, -2, -2, -2], [3, -1, 0, 0.5]], [-8, -0.5, 1, nan], [[36, -0.75, 0, nan]]),
    "pow by one half": (lambda x: 1 / x**0.5, [[-0.0, -inf, -1, 4]], [inf, 0, nan, 0.5], []),
    "pow of scalars": (lambda x: x**0 + x**2 + 2**x + 0**x, [[0, 2]], [3, 9], [[3 * LOG2, 12 + 12 * LOG2]]),
    "where": (lambda a, b: F.where(a > 0, a, b), [[1, nan], [nan, 2]], [1, 2], [[3, 0], [0, 3]]),
    "max": (lambda x: F.max(x, 1), [[[2, 1, 2], [-inf] * 3]], [2, -inf], [[[1.5, 0, 1.5], [1, 1, 1]]]),
    "min": (F.min, [[[1, 2], [1, 1]]], 1, [[[1, 0], [1, 1]]]),
    "max of NaN": (lambda x: F.max(x, 1), [[[nan, 1, 2], [1, 2, nan]]], [nan, nan], []),
    "logsumexp": (lambda x: F.logsumexp(x, 1), [[[-inf, -inf], [inf, 0], [6e4, -inf]]], [-inf, inf, 6e4], []),
    "logsumexp of nothing": (lambda x: F.logsumexp(x[:0]), [[1]], -inf, [[0]]),
    "softmax": (F.softmax, [[[6e4, 6e4, -inf]]], [[0.5, 0.5, 0]], [[[0, 0, 0]]]),
    "log_softmax": (F.log_softmax, [[[2000, -inf, 0]]], [[0, -inf, -2000]], [[[-6, 3, 3]]]),
    "ignored row": (lambda x: F.softmax_cross_entropy(x, [-1, 0]), [[[nan, inf], [0, 900]]], 900, [[[0, 0], [-3, 3]]]),
    "all ignored": (lambda x: F.softmax_cross_entropy(x, [-1]), [[[1, 2]]], 0, [[[0, 0]]]),
    "sigmoid_cross_entropy": (
        lambda x: F.sigmoid_cross_entropy(x, [1, 0, 0, -1], reduce="no"),
        [[inf, -inf, 900, nan]],
        [0, 0, 900, 0],
        [[0, 0, 3, 0]],
    ),
    "ignored id": (lambda w: F.embed_id([7, 1, 1], w, 7), [[[nan], [2]]], [[0], [2], [2]], [[[0], [6]]]),
    "pooling tie": (
        lambda x: F.max_pooling_2d(x, 2, 1),
        [[[[[0, 5, 5], [5, 5, 1]]]]],
        [[[[5, 5]]]],
        [[[[[0, 6, 0], [0] * 3]]]],
    ),
    "window of padding": (lambda x: F.max_pooling_nd(x, 1, 2), [[[[-1, -2]]]], [[[-1, -inf]]], [[[[3, 0]]]]),
    "pooling of NaN": (lambda x: F.max_pooling_nd(x, 2), [[[[nan, 1, 1, nan]]]], [[[nan, nan]]], []),
    "unread element": (
        lambda x, w: F.convolution_nd(x, w, stride=2),
        [[[[1, nan, 2, inf]]], [[[2]]]],
        [[[2, 4]]],
        [[[[6, 0, 6, 0]]], [[[9]]]],
    ),
    "one value to normalize": (lambda x: F.batch_normalization(x, [2], [1]), [[[5]]], [[1]], [[[0]]]),
}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_special_points(backend, dtype):
    inputs, values, outputs = [], [], {}
    for name, (function, operands, _, slopes) in POINTS.items():
        xs = [sg.input(f"{name} {k}", np.shape(operand), dtype) for k, operand in enumerate(operands)]
        y = function(*xs)
        inputs, values, outputs[name] = inputs + xs, values + operands, [y, *sg.grad(y, xs[: len(slopes)], 3)]
    for name, results in sg.compile(inputs, outputs, backend=backend)(*values).items():
        for got, expected in zip(results, [POINTS[name][2], *POINTS[name][3]], strict=True):
            tolerance = 8 * np.finfo(dtype).eps
            assert_allclose(got, np.array(expected, dtype), tolerance, tolerance, err_msg=name, strict=True)


def test_powers_differentiate_to_zero_at_zero(backend):
    def build(x):
        slopes = [x**3]
        for _ in range(5):
            slopes.append(sg.grad(slopes[-1], x))
        return slopes

    assert_array_equal(run(backend, build, [0.0, -2.0]), [[0, -8], [0, 12], [0, -12], [6, 6], [0, 0], [0, 0]])


def test_argmax_and_accuracy(backend):
    scores = np.float16([[1, 7, 7], [-inf, -inf, -inf], [2, 9, 3], [0, nan, nan]])

    def build(y, t):
        shares = F.accuracy(y, t), F.accuracy(y, t, ignore_label=2), F.accuracy(y[:1], t[:1], ignore_label=1)
        assert sg.grad(shares, y) is None
        return [F.argmax(y, 1), F.argmax(y[:3], -2), F.argmax(y[:3]), F.argmax(t)], shares

    indices, shares = run(backend, build, scores, [1, 2, 0, 1])
    for got, expected in zip(indices, [[1, 0, 1, 1], [2, 2, 0], 7, 1]):
        assert_array_equal(got, np.int32(expected), strict=True)
    assert_array_equal(shares, np.float16([0.5, 2 / 3, 0]), strict=True)


def test_casts_round_once(backend):
    halfway = 1 + 2.0**-11
    floats = np.array(
        [halfway, halfway + 2.0**-40, 1 + 3 * 2.0**-11, 2.0**-25, 65519.9, 65520, -0.0, nan, 1e300, 1e-300]
    )
    whole = np.array([-1.9, -0.5, 0.5, 2.5, 100.99])
    pairs = [(floats, "float16"), (floats, "float32"), (floats, "bool"), (whole, "int32"), (np.float16(whole), "int64")]
    pairs += [(np.uint8([0, 255]), "float16"), (np.int8([-128, 1]), "float32"), (np.array([True, False]), "float64")]
    pairs += [(np.int64([2**53 + 1, 2**40 + 2**16 + 1]), "float32"), (np.int64([2**32, 0]), "bool")]
    arrays, targets = zip(*pairs)
    for got, (array, target) in zip(run(backend, lambda *xs: list(map(F.cast, xs, targets)), *arrays), pairs):
        with np.errstate(over="ignore"):
            assert_array_equal(got, array.astype(target), strict=True)
    assert run(backend, lambda: F.cast(0.1, "float64")) == 0.1


def test_integers_keep_their_dtype_and_every_bit(backend):
    def build(np_or_f, a, b):
        return [a + b, 3 - a, a * b, -a, np_or_f.sum(a), np_or_f.where(a > b, a, b), np_or_f.stack([a, b])]

    a, b = np.int64([2**53 + 1, -7, 5]), np.int64([3, 2**40, 5])
    for got, expected in zip(run(backend, lambda a, b: build(F, a, b), a, b), build(np, a, b)):
        assert_array_equal(got, expected, strict=True)
    assert run(backend, F.sum, np.int32([1, 2])).dtype == np.int32


def test_float16_accumulates_in_float32(backend):
    def build(x):
        image, one = x.reshape(1, 1, -1), sg.constant(np.ones(1, np.float16))
        sums = [F.sum(x), x @ x, F.linear(x[None], x[None]), F.convolution_nd(image, image), sg.grad(x * one, one)]
        sums += [sg.grad(one[np.zeros(5000, int)], one), sg.grad(F.as_strided(one, (5000,), (0,)), one)]
        return sums, [F.mean(x * 100), F.average_pooling_nd(image * 100, 5000), F.mean_squared_error(x * 10, x * 0)]

    sums, means = run(backend, build, np.ones(5000, np.float16))
    assert [(y.item(), y.dtype) for y in sums + means] == [(5000, np.float16)] * 7 + [(100, np.float16)] * 3


@pytest.mark.parametrize("name", ["convolution_2d", "deconvolution_nd", "local_convolution_2d", "linear"])
def test_weights_of_another_dtype(backend, name):
    case = next(case for seed in range(99) if len((case := draw_case(name, seed, smallest=2)).arrays) == 3)
    case = case.astype("float16").astype("float64")
    inputs, values, tensors = derivatives(case, order=1)
    values[3] = values[3].astype("float16")
    exact = sg.compile(inputs, tensors, backend="numpy", optimize=False)(*values)
    for dtypes in [("float16", "float32", "float64"), ("float64", "float16", "float32")]:
        mixed = case._replace(arrays=[array.astype(dtype) for array, dtype in zip(case.arrays, dtypes)])
        inputs, _, tensors = derivatives(mixed, order=1)
        results = sg.compile(inputs, tensors, backend=backend)(*values)
        for got, expected, dtype in zip(results, exact, (dtypes[0], *dtypes), strict=True):
            assert got.dtype == dtype
            assert_close(got.astype(narrow := min(np.dtype(dtype), np.dtype(dtypes[0]))), expected, narrow, name)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_patches_give_the_bits_of_the_definition(backend, dtype):
    window = {"stride": (1, 2), "pad": (2, 1), "dilate": (2, 1)}
    rng = np.random.default_rng(0)
    x, col = (rng.standard_normal(shape).astype(dtype) for shape in [(2, 3, 6, 7), (2, 3, 3, 4, 6, 4)])
    x[0, 0, 0, :3] = -0.0, inf, nan
    unfold = window | {"ksize": (3, 4), "cover_all": True, "pval": -0.0}
    patches, image = run(
        backend, lambda a, b: [F.im2col_nd(a, **unfold), F.col2im_nd(b, dims=(6, 7), **window)], x, col
    )
    assert patches.tobytes() == models.im2col(x, **unfold).tobytes()
    wide = col.astype(np.promote_types(dtype, "float32"))
    assert image.tobytes() == models.col2im(wide, dims=(6, 7), **window).astype(dtype).tobytes()


def test_layer_normalization_far_from_zero(backend):
    data = (1000 + 0.1 * np.random.default_rng(0).standard_normal((3, 500))).astype(np.float32)
    got = run(backend, lambda x: F.layer_normalization(x, [1.0] * 500, [0.0] * 500), data)
    exact = data.astype(np.float64)
    assert_allclose(
        got, (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5), atol=1e-3
    )


def test_arrays_and_numbers_on_the_left():
    a, data = np.float32([[1, 2], [3, 4]]), np.float32([[2, 2], [1, 8]])

    def build(x):
        return [a + x, a - x, a * x, a / x, a**x, a @ x, a < x, a <= x, a > x, a >= x, 2 - x, 2 / x, 2**x, x <= 2, x.T]

    for got, expected in zip(run("numpy", build, data), build(data)):
        assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(("extreme", "sign"), [(F.max, 1), (F.min, -1)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_extreme_moves_as_fast_as_all_its_ties(backend, extreme, sign, dtype):
    x, values = sg.input("x", (2, 4096), dtype), np.zeros((2, 4096), dtype)
    values[0, :2] = sign
    y = extreme(x, 1)
    slope, speed = sg.compile([x], [sg.grad(y, x), sg.jvp(y, x, np.ones_like(values))], backend=backend)(values)
    assert slope.tolist() == [[0.5] * 2 + [0] * 4094, [1 / 4096] * 4096]
    assert speed.tolist() == [1, 1]


MASKED = np.ma.masked_equal(np.float32([1, 2, -9999]), -9999)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: sg.compile([x], x, backend="numpy")(MASKED),
        lambda x: sg.compile([rows := sg.input("rows", (1, 3))], rows, backend="numpy")([MASKED]),
        lambda x: sg.compile([x], sg.CustomOp(lambda _: MASKED)(x), backend="numpy")([1, 2, 3]),
        lambda x: x + MASKED,
        lambda x: MASKED * x,
        lambda x: x[MASKED.astype("int32")],
        lambda x: sg.parameter(MASKED),
        lambda x: setattr(sg.state(np.zeros(3, "float32")), "value", MASKED),
        lambda x: sg.nn.Linear(1, 3, initial_bias=MASKED),
        lambda x: sg.nn.Linear(1, 3).load_state_dict({"W": np.ones((3, 1), "float32"), "b": MASKED}),
        lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, MASKED),
        lambda x: sg.check_gradients(F.sin, [MASKED]),
        lambda x: sg.data.batches(MASKED, size=1),
    ],
)
def test_a_masked_array_is_not_taken_without_its_mask(use):
    with pytest.raises(sg.DTypeError, match="masked array"):
        use(sg.input("x", (3,)))
