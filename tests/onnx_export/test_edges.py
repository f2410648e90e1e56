"""Sizes and values at which onnxruntime's own operators are silently wrong, against NumPy's answers."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.ir.sizes import evaluate
from tests.onnx_export import cases
from tests.onnx_export.runtime import assert_close, operators, session

FLOATS = ["float16", "float32", "float64"]


@pytest.fixture
def exported(tmp_path):
    """Gives a function that runs the file on onnxruntime, after it has seen our importer give the same."""

    def export(inputs, outputs):
        model = sg.export_onnx(sg.compile(inputs, outputs, backend="numpy"), tmp_path / "m.onnx")
        runtime, module = session(tmp_path / "m.onnx"), sg.import_onnx(model)
        imported = module(*module.inputs)
        again = sg.compile(module.inputs, list(imported) if len(outputs) > 1 else [imported], backend="numpy")

        def run(*arrays):
            results = runtime.run(None, {x.name: array for x, array in zip(inputs, arrays, strict=True)})
            for got, wanted in zip(again(*arrays), results, strict=True):
                assert_close(got, wanted, 1e-2 if got.dtype == "float16" else 1e-4)
            return results

        return run

    return export


def with_extremes(shape, dtype, seed=0):
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    values = np.array([np.nan, np.inf, limits.max, limits.min, 1, -2, 0, -np.inf], dtype)
    return rng.choice(values, shape, p=[0.05, 0.05, 0.05, 0.1, 0.05, 0.05, 0.05, 0.6])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("channels", "ndim"), [(3, 1), (3, 2), (16, 2), (2, 3)])
def test_max_pooling_keeps_nan_and_infinities_in_their_windows(exported, dtype, channels, ndim):
    x = sg.input("x", ("batch", channels, *[7] * ndim), dtype)
    run = exported([x], [F.max_pooling_nd(h, 2, 1, 1) for h in (x, F.relu(x))])
    data, space = with_extremes((4, *x.shape[1:]), dtype), tuple(range(-ndim, 0))
    for got, source in zip(run(data), (data, np.maximum(data, 0))):
        padded = np.pad(source, [(0, 0)] * 2 + [(1, 1)] * ndim, constant_values=-np.inf)
        assert_array_equal(got, sliding_window_view(padded, (2,) * ndim, space).max(space))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_sorts_above_infinity(exported, dtype):
    x, data = sg.input("x", ("rows", "n"), dtype), with_extremes((9, 40), dtype)
    rising, falling, top = exported([x], [F.argsort(x), F.argsort(x, descending=True), F.top_k(x, 3)[1]])(data)
    ranks = np.searchsorted(np.unique(data), data)
    assert_array_equal(rising, np.argsort(ranks, kind="stable"))
    assert_array_equal(falling, np.argsort(-ranks, kind="stable"))
    assert_array_equal(top, falling[:, :3])


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_mean_of_nothing_is_nan(exported, dtype):
    x = sg.input("x", (2, 3, "h", "w"), dtype)
    run = exported([x], [F.mean(x), F.mean(x, 2), F.mean(x, (2, 3))])
    assert all(np.isnan(y).all() and y.size for y in run(np.ones((2, 3, 0, 4), dtype)))
    assert all((y == 1).all() for y in run(np.ones((2, 3, 5, 4), dtype)))


@pytest.mark.parametrize("side", [300, "side"])
def test_means_of_large_images_do_not_drift(exported, side):
    x = sg.input("x", (1, 16, side, side))
    for mean in exported([x], [F.mean(x, (2, 3)), F.average_pooling_2d(x, 300)])(np.full((1, 16, 300, 300), 0.1, "f4")):
        assert_allclose(mean, 0.1, rtol=1e-6)


def test_long_products_with_a_vector_do_not_drift(exported):
    x, v = sg.input("x", (4, "n")), sg.input("v", ("n",))
    for y in exported([x, v], [x @ v, v @ x.T, x[0] @ v])(np.full((4, 10**6), 0.1, "f4"), np.ones(10**6, "f4")):
        assert_allclose(y, 1e5, rtol=1e-6)


def test_the_gradient_of_a_row_that_is_often_read_does_not_drift(exported):
    table, ids = sg.input("table", (2, 1)), sg.input("ids", ("n",), "int32")
    run = exported([table, ids], [sg.grad(F.embed_id(ids, table) * 0.1, table)])
    assert_allclose(run(np.ones((2, 1), "f4"), np.zeros(10**5, "i4"))[0], [[1e4], [0]], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_sums_are_exact(exported, dtype):
    x, limits = sg.input("x", (3, "n", 2), dtype), np.iinfo(dtype)
    run = exported([x], [F.sum(x), F.sum(x, 1), F.sum(x, (0, 2))])
    for count in (5, 0):
        data = np.random.default_rng(0).integers(limits.min, limits.max, (3, count, 2), dtype)
        for got, axes in zip(run(data), (None, 1, (0, 2))):
            assert_array_equal(got, data.sum(axes, dtype))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
def test_a_sigmoid_keeps_its_digits_far_below_zero(exported, dtype, tolerance):
    x, data = sg.input("x", ("n",), dtype), np.append(np.linspace(-80, 30, 221), [np.inf, -np.inf, np.nan])
    (got,) = exported([x], [F.sigmoid(x)])(data.astype(dtype))
    assert_allclose(got, 1 / (1 + np.exp(-data)), rtol=tolerance)


def test_a_gate_before_a_product_is_a_plain_sigmoid(tmp_path):
    x = sg.input("x", ("batch", 4))
    function = sg.compile([x], nn.Linear(4, 2)(F.silu(x)), backend="numpy")
    assert operators(sg.export_onnx(function, tmp_path / "m.onnx")) == ["Sigmoid", "Mul", "Gemm"]


@pytest.mark.parametrize("with_lengths", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "tanh", "relu"])
def test_recurrent_layers_on_nothing_and_on_nan(exported, kind, with_lengths):
    options = {"nonlinearity": kind} if kind.islower() else {}
    layer = (nn.RNN if options else getattr(nn, kind))(5, 37, 2, bidirectional=True, **options)
    inputs = [sg.input("x", ("batch", "time", 5)), sg.input("lengths", ("batch",), "int32")][: 1 + with_lengths]
    ys, state = layer(inputs[0], None, *inputs[1:])
    outputs = [ys, *(state if kind == "LSTM" else [state])]
    run, ours = exported(inputs, outputs), sg.compile(inputs, outputs, backend="numpy", optimize=False)
    for batch, time in [(0, 3), (2, 0), (0, 0), (3, 4)]:
        data = np.random.default_rng(0).normal(size=(batch, time, 5)).astype("f4")
        data[:1, 1:2, 2] = np.nan
        data[1:2, 1:2, 2] = np.inf
        arrays = [data, np.full(batch, max(time - 1, 0), "i4")][: len(inputs)]
        for got, wanted in zip(run(*arrays), ours(*arrays), strict=True):
            assert_close(got, wanted)


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        return error


def shape_of(*sizes):
    return sg.input("shape", sizes).shape


# Each with the shapes of its inputs.
SIZED = {
    "one name on two axes": (F.add, [("a",), ("a",)]),
    "a size that follows from another": (lambda x, y: F.sum(x) + y, [("a",), (shape_of("a")[0] + 1,)]),
    "equal shapes": (F.mean_squared_error, [("a",), ("b",)]),
    "broadcasting": (F.add, [("a",), ("b",)]),
    "pooling": (lambda x: F.max_pooling_2d(F.max_pooling_2d(x, 2, cover_all=False), (1, 2), 2), [(1, 1, "a", "b")]),
    "a window larger than the image": (lambda x: F.average_pooling_2d(x, 3, 2), [(1, 1, "a", "b")]),
    "an extreme": (lambda x: F.max(x, 1), [("a", "b")]),
    "the place of an extreme": (lambda x: F.argmax(x, 1), [("a", "b")]),
    "an index": (lambda x: x[2, -2], [("a", "b")]),
    "equal sections": (lambda x: F.split_axis(x, 2, 0)[0] > 0, [("a",)]),
    "squeezing": (lambda x: F.squeeze(x, 0), [("a", "b")]),
    "a stack of products": (lambda x, y: F.batch_matmul(x, y), [("a", 2, 2), ("b", 2, 2)]),
    "joining": (lambda x, y: F.concat([x, y], 0), [("a", "b"), (1, "c")]),
    "a strided view": (lambda x: F.as_strided(x, (x.shape[0] // 2, 2), (3, 1)), [("a",)]),
    "in a loop": (lambda x, y: sg.scan(lambda c, row: (c + F.max(row), None), F.sum(y), x)[0], [("a", "b"), (2,)]),
}


@pytest.mark.parametrize("name", SIZED)
def test_the_runtime_fails_on_just_the_sizes_that_a_call_refuses(tmp_path, name):
    build, shapes = SIZED[name]
    inputs = [sg.input(f"x{place}", shape) for place, shape in enumerate(shapes)]
    ours = sg.compile(inputs, build(*inputs), backend="numpy", optimize=False)
    module = sg.import_onnx(sg.export_onnx(ours, tmp_path / "m.onnx"))
    runtime, imported = session(tmp_path / "m.onnx"), sg.compile(inputs, module(*inputs), backend="numpy")
    free, refusals = [(x, axis) for x in inputs for axis, size in enumerate(x.shape) if isinstance(size, str)], []
    for lengths in itertools.product(range(5 if len(free) < 3 else 3), repeat=len(free)):
        given = dict(zip(free, lengths))
        dims = [[given.get((x, axis), size) for axis, size in enumerate(x.shape)] for x in inputs]
        arrays = [np.random.default_rng(0).normal(size=shape).astype("f4") for shape in dims]
        wanted = outcome(ours, *arrays)
        refusals.append(isinstance(wanted, sg.Error))
        on_runtime = outcome(runtime.run, None, {x.name: array for x, array in zip(inputs, arrays)})
        assert isinstance(on_runtime, Exception) == refusals[-1], (dims, on_runtime)
        if refusals[-1]:
            assert isinstance(outcome(imported, *arrays), sg.Error), dims
        else:
            assert_close(on_runtime[0], wanted)
            assert_close(imported(*arrays), wanted)
    assert set(refusals) == {False, True}


@pytest.mark.parametrize("name", cases.CASES)
def test_random_calls_at_sizes_that_may_not_fit(tmp_path, name):
    for seed in range(40, 43):
        draw = cases.Draw(seed, "float32")
        draw.free = 1
        outputs = list(cases.CASES[name](draw))
        ours = sg.compile(draw.inputs, outputs, backend="numpy", optimize=False)
        sg.export_onnx(ours, tmp_path / "m.onnx")
        runtime = session(tmp_path / "m.onnx")
        for _ in range(6):
            sizes = {size: draw.int(0, 3) for size in draw.sizes}
            shapes = [[max(evaluate(size, sizes), 0) for size in x.shape] for x in draw.inputs]
            arrays = [np.zeros(shape, x.dtype) for x, shape in zip(draw.inputs, shapes)]
            if isinstance(outcome(ours, *arrays), sg.ShapeError):
                feed = {x.name: array for x, array in zip(draw.inputs, arrays)}
                assert isinstance(outcome(runtime.run, None, feed), Exception), (seed, sizes)


def test_a_training_step_fails_on_an_empty_batch(tmp_path):
    x, layer = sg.input("x", ("batch", 3)), nn.Linear(3, 1)
    step = sg.compile([x], [], updates=optim.Adam(layer.parameters()).minimize(F.sum(layer(x))), backend="numpy")
    sg.export_onnx(step, tmp_path / "m.onnx", state="io")
    with pytest.raises(Exception, match="expected batch - 1 >= 0"):
        session(tmp_path / "m.onnx").run(None, {"x": np.zeros((0, 3), "f4")})


def test_the_importer_leaves_the_guards_out(tmp_path):
    x = sg.input("x", ("batch", 2, "h", "w"))
    h = F.max_pooling_2d(F.relu(F.max_pooling_2d(nn.Convolution2D(2, 3, 3)(x), 2)), 2)
    ours = sg.compile([x], [F.sigmoid(F.mean(h, (2, 3))), F.max(h)], backend="native", threads=1)
    module = sg.import_onnx(sg.export_onnx(ours, tmp_path / "m.onnx"))
    again = sg.compile([x], module(x), backend="native", threads=1)
    first, second = ([kernel.ops for kernel in each.plan(batch=2, h=9, w=12).kernels] for each in (ours, again))
    assert first == second


def test_guards_stay_once_another_tool_has_rewritten_the_graph(tmp_path):
    """onnxruntime folds the first of two guards around a MaxPool into the convolution."""
    x, data = sg.input("x", (1, 2, 6, 6)), np.random.default_rng(0).normal(size=(1, 2, 6, 6)).astype("f4")
    ours = sg.compile([x], F.max_pooling_2d(nn.Convolution2D(2, 3, 3)(x), 2), backend="numpy")
    sg.export_onnx(ours, tmp_path / "m.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    onnxruntime.InferenceSession(str(tmp_path / "m.onnx"), options)
    assert operators(onnx.load(tmp_path / "folded.onnx")).count("Mul") == 1
    assert_close(sg.compile([x], sg.import_onnx(tmp_path / "folded.onnx")(x), backend="numpy")(data), ours(data))
