"""Which ONNX operators are chosen, and the values at which runtimes' operators differ from ours."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from staticgraph.ops.elementwise import RULES, apply
from tests import small_workloads
from tests.onnx_export.runtime import assert_exports, operators, session


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def test_an_image_model_has_one_node_for_each_layer_and_few_guards(tmp_path):
    model = nn.Sequential(
        *(nn.Convolution2D(3, 4, 3, pad=1, initial_bias=0.5), nn.BatchNormalization(4), F.relu),
        *(lambda h: F.max_pooling_2d(h, 3, 2, 1), nn.Deconvolution2D(4, 4, 4, 2, 1, initial_bias=0.25), F.leaky_relu),
        *(lambda h: F.average_pooling_2d(h, 2), lambda h: F.clip(h, 0, 6), nn.Dropout(), lambda h: F.mean(h, (2, 3))),
        *(nn.Linear(4, 5, initial_bias=1), nn.LayerNormalization(5), F.softmax),
    )
    body = ["Conv", "BatchNormalization", "Relu", "MaxPool", "AveragePool", "Min", "Max", "ConvTranspose", "LeakyRelu"]
    body, head = [*body, "AveragePool", "Clip"], ["Reshape", "Gemm", "LayerNormalization", "Softmax"]
    x = sg.input("x", ("batch", 3, 9, 8))
    proto = assert_exports(tmp_path / "m.onnx", [x], [model(x)], [normal(2, 3, 9, 8)], [normal(0, 3, 9, 8)])
    assert operators(proto) == [*body, "GlobalAveragePool", *head]
    x = sg.input("x", ("batch", 3, "height", "width"))
    proto = assert_exports(tmp_path / "m.onnx", [x], [model(x)], [normal(2, 3, 9, 8)], [normal(1, 3, 4, 13)])
    layers = [*body, "Cast", "ReduceMean", "Cast", *head]
    assert operators(proto)[: len(layers)] == layers
    assert proto.graph.node[-3].name == "expected height - 1 >= 0 and width - 1 >= 0/Gather"


def test_attention_at_free_sizes_needs_no_shape_arithmetic(tmp_path):
    x = sg.input("x", ("batch", "time", 8))
    heads = F.transpose(F.reshape(nn.Linear(8)(x, n_batch_axes=2), ("batch", "time", 2, 4)), (0, 2, 1, 3))
    mixed = F.softmax(F.matmul(heads, heads, transb=True) * 0.5, -1) @ heads
    y = F.gelu(F.reshape(F.transpose(mixed, (0, 2, 1, 3)), x.shape))
    proto = assert_exports(tmp_path / "m.onnx", [x], [y], [normal(2, 5, 8)], [normal(0, 3, 8)])
    assert set(operators(proto)) == {"Transpose", "MatMul", "Add", "Reshape", "Mul", "Softmax", "Div", "Erf"}


def test_each_recurrent_layer_is_one_scan_each_way(tmp_path):
    step = small_workloads.build("sru").step(backend="numpy")
    assert operators(sg.export_onnx(step, tmp_path / "m.onnx", state="io")).count("Scan") == 4


def test_a_product_that_others_read_keeps_its_bias_apart(tmp_path):
    x = sg.input("x", (3, 3))
    y, z = F.linear(x, normal(3, 3)), x @ x
    proto = assert_exports(tmp_path / "m.onnx", [x], [y, y + normal(3), z + normal(3, 1)], [normal(3, 3)])
    assert operators(proto) == ["Gemm", "Gemm", "Add", "Add"]


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("pool", [F.max_pooling_2d, F.average_pooling_2d])
def test_zeros_from_a_pad_are_not_the_poolings_own_padding(tmp_path, pool, width):
    x = sg.input("x", ("batch", 2, 5, 5))
    padded = F.pad(x, [(0, 0), (0, 0), (width, width), (width, width)], "constant")
    assert_exports(tmp_path / "m.onnx", [x], [pool(padded, 3, 1)], [-1 - abs(normal(2, 2, 5, 5))])


def test_pooling_gradients_go_to_real_elements_where_all_are_minus_infinity(tmp_path):
    x = sg.input("x", (1, 2, 4, 5))
    data = np.full(x.shape, -np.inf, "float32")
    data[0, 1, 2, 2] = 1
    assert_exports(tmp_path / "m.onnx", [x], [sg.grad(F.max_pooling_2d(x, 3, 2, pad), x) for pad in (0, 1, 3)], [data])


def test_masked_and_large_scores(tmp_path):
    x, t = sg.input("x", (3, 3)), sg.input("t", (3,), "int32")
    outputs = [F.softmax(x), F.logsumexp(x, 1), F.softmax_cross_entropy(x, t), F.softplus(x), F.sigmoid(x), F.tanh(x)]
    data = np.array([[0, -np.inf, 1], [1e4, -1e4, 0], [-np.inf, -np.inf, -200]], "float32")
    assert_exports(
        tmp_path / "m.onnx", [x, t], outputs + [sg.grad(y, x) for y in outputs], [data, np.int32([2, 1, -1])]
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_an_extreme_shows_a_nan_wherever_it_lies(tmp_path, dtype):
    x, data = sg.input("x", (6, 5), dtype), normal(6, 5).astype(dtype)
    data[range(5), range(5)] = np.nan
    data[4, 0] = np.inf
    outputs = [reduce(x, axis) for reduce in (F.max, F.min, F.argmax) for axis in (0, 1)]
    sg.export_onnx(sg.compile([x], outputs, backend="numpy"), tmp_path / "m.onnx")
    expected = [reduce(data, axis) for reduce in (np.max, np.min, np.argmax) for axis in (0, 1)]
    for got, wanted in zip(session(tmp_path / "m.onnx").run(None, {"x": data}), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_long_sums_do_not_drift(tmp_path):
    x = sg.input("x", ("n", 2))
    outputs = [F.sum(x, 0), F.mean(x, 0) * 1e6, F.cumsum(x, 0)[-1]]
    sg.export_onnx(sg.compile([x], outputs, backend="numpy"), tmp_path / "m.onnx")
    assert_allclose(session(tmp_path / "m.onnx").run(None, {"x": np.full((10**6, 2), 0.1, "f4")}), 1e5, rtol=1e-6)


def test_float64_functions_that_are_spelled_out_are_right_to_the_last_places(tmp_path):
    x = sg.input("x", ("n",), "float64")
    sg.export_onnx(sg.compile([x], [F.erf(x), F.softplus(x)], backend="numpy"), tmp_path / "m.onnx")
    data = np.concatenate([np.linspace(-7, 7, 2801), [1e-300, -50, 800, np.inf, -np.inf, np.nan]])
    erf, softplus = session(tmp_path / "m.onnx").run(None, {"x": data})
    assert_allclose(erf, [math.erf(value) for value in data], rtol=1e-14)
    with np.errstate(invalid="ignore"):
        assert_allclose(softplus, np.logaddexp(0, data), rtol=1e-14)


def test_every_elementwise_primitive(tmp_path):
    """Some are reached only through gradients or imported models."""
    a, b = sg.input("a", (49,), "int32"), sg.input("b", (49,), "int32")
    operands = {"i": (a, b), "f": (F.cast(a + 4, "float32") / 2, F.cast(b, "float32") + 0.5), "b": (a > 0, b > 0)}
    outputs = [
        apply(name, *operands[kind][: getattr(rule.reference, "nin", 1 + (name in ("scramble", "power")))])
        for name, rule in RULES.items()
        for kind in operands
        if kind in rule.accepts and name != "where"
    ]
    assert_exports(tmp_path / "m.onnx", [a, b], outputs, list(np.mgrid[-3:4, -3:4].reshape(2, 49).astype("int32")))
