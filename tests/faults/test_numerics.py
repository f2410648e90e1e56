"""Values that rounding, a narrow dtype or a masked NaN could spoil."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

import staticgraph as sg
import staticgraph.functions as F
from tests.faults.test_reported import onnx_model
from tests.operators.checks import run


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


def test_a_loss_scale_reaches_a_float16_gradient(backend):
    slope = run(backend, lambda x: sg.grad(F.sum(x * x) * 2**17 / 2**18, x), np.float16([0.125, 0.25]))
    assert slope.tolist() == [0.125, 0.25]


def test_a_size_that_an_integer_dtype_cannot_hold_is_refused():
    x, n = sg.input("x", ("size",), "uint8"), sg.input("n", (), "int32")
    with pytest.raises(sg.DTypeError, match="int32 cannot hold"):
        sg.compile([x, n], n + x.shape[0]).plan(size=2**31)


def on_onnxruntime(build, tmp_path, *arrays):
    xs = [sg.input(f"x{place}", array.shape, array.dtype) for place, array in enumerate(arrays)]
    sg.export_onnx(sg.compile(xs, build(*xs)), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    return lambda *given: session.run(None, {x.name: array for x, array in zip(xs, given)})


def test_small_logarithms_of_a_softmax(backend, tmp_path):
    x, small = np.float32([[0, 25, 0]]), 2 * np.exp(-25)

    def loss_and_slope(x):
        loss = F.softmax_cross_entropy(x, [1])
        return [loss, -sg.grad(loss, x)[0, 1]]

    def others(x):
        return [-F.log_softmax(x)[0, 1], F.logsumexp(x - 25), F.softmax_cross_entropy(x, [[0.0, 1.0, 0.0]])]

    got = *run(backend, loss_and_slope, x), *run(backend, others, x), *on_onnxruntime(loss_and_slope, tmp_path, x)(x)
    assert_allclose(got, small, rtol=1e-5)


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


@pytest.mark.parametrize(
    "use",
    [
        lambda t: F.embed_id(t, np.eye(3, dtype="float32")),
        lambda t: F.softmax_cross_entropy(np.eye(2, 3, dtype="float32"), t),
        lambda t: F.one_hot(t, 3),
        lambda t: sg.grad(F.select_item(w := sg.parameter(np.eye(2, 3)), t), w),
    ],
)
def test_exported_onnx_refuses_an_index_out_of_range(tmp_path, use):
    good = np.int32([0, 2])
    exported = on_onnxruntime(use, tmp_path, good)
    assert_allclose(exported(good)[0], run("numpy", use, good), rtol=1e-6)
    for bad in (-2, 3):
        with pytest.raises(Exception, match="out of data bounds"):
            exported(np.int32([0, bad]))


@pytest.mark.parametrize("dtype", ["int8", "int64"])
@pytest.mark.parametrize(("operator", "expected"), [("Div", [-3, 2]), ("Mod", [1, 1])])
def test_an_imported_integer_division_by_zero_is_refused(backend, operator, expected, dtype):
    feed = {"a": np.array([-7, 7], dtype), "b": np.array([2, 3], dtype)}
    model = sg.import_onnx(onnx_model([helper.make_node(operator, ["a", "b"], ["y"])], feed))
    function = sg.compile(model.inputs, model(*model.inputs), backend=backend)
    assert function(**feed).tolist() == expected
    with pytest.raises(sg.BoundsError, match="division by zero"):
        function(feed["a"], np.array([2, 0], dtype))


def test_a_size_divided_by_zero_is_refused():
    x = sg.input("x", ("a", "b"))
    with pytest.raises(sg.ShapeError, match="by zero"):
        sg.compile([x], F.cast(x.shape[0] // x.shape[1], "int32"))(np.zeros((2, 0)))
