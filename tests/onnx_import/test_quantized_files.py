"""The files of onnxruntime's quantizer, in each of its formats."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import staticgraph as sg
from tests.c_export.machines import MACHINES, check_footprint, on_the_board, trace
from tests.operators.checks import normal

DATA = normal(4, 1, 3, 12, 12)


def residual_network(path):
    shapes = {"a": (16, 3, 3, 3), "b": (16, 1, 3, 3), "c": (16, 16, 1, 1), "d": (10, 32), "a0": (16,), "d0": (10,)}
    weights = [numpy_helper.from_array(normal(*shape, seed=len(name)) / 3, name) for name, shape in shapes.items()]
    node = helper.make_node
    nodes = [
        node("Conv", ["x", "a", "a0"], ["1"], pads=[1] * 4),
        node("Relu", ["1"], ["2"]),
        node("MaxPool", ["2"], ["3"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["3", "b"], ["4"], pads=[1] * 4, group=16),
        node("Conv", ["4", "c"], ["5"]),
        node("Add", ["5", "3"], ["6"]),
        node("Sigmoid", ["6"], ["7"]),
        node("Mul", ["6", "7"], ["8"]),
        node("Concat", ["8", "3"], ["9"], axis=1),
        node("GlobalAveragePool", ["9"], ["10"]),
        node("Flatten", ["10"], ["11"]),
        node("Gemm", ["11", "d", "d0"], ["y"], transB=1),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, shape) for name, shape in (("x", DATA.shape[1:]), ("y", (1, 10))))
    graph = helper.make_graph(nodes, "network", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.rest = iter(DATA)

    def get_next(self):
        return next(({"x": x} for x in self.rest), None)


def quantized(folder, **options):
    """The imported function, and what onnxruntime gives without its own integer kernels, which may saturate."""
    plain, path = folder / "plain.onnx", folder / "quantized.onnx"
    residual_network(plain)
    if options:
        quantization.quantize_static(plain, path, Samples(), **options)
    else:
        quantization.quantize_dynamic(plain, path, weight_type=QuantType.QUInt8)
    model = sg.import_onnx(path)
    return sg.compile(model.inputs, model(*model.inputs), backend="native"), on_runtime(path)


def on_runtime(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return np.stack([session.run(None, {"x": x})[0] for x in DATA])


def assert_within_a_step(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=np.ptp(wanted) / 200)


UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
FORMATS = {
    "dynamic": {},
    "QDQ": {"per_channel": True},
    "unsigned QDQ": UNSIGNED,
    # Without VNNI, onnxruntime's QLinearConv saturates on weights of all eight bits.
    "operators": UNSIGNED | {"quant_format": QuantFormat.QOperator, "per_channel": True, "reduce_range": True},
}


@pytest.mark.parametrize("name", FORMATS)
def test_they_run_as_integers_and_export_again(name, tmp_path):
    function, wanted = quantized(tmp_path, **FORMATS[name])
    assert_within_a_step([function(x) for x in DATA], wanted)
    assert [kernel.precision for kernel in function.plan().kernels].count("int8") >= 3
    sg.export_onnx(function, tmp_path / "again.onnx")
    assert_within_a_step(on_runtime(tmp_path / "again.onnx"), wanted)


@pytest.mark.parametrize(
    "machine",
    [
        "portable",
        "wasm32",
        pytest.param("cortex-m4", marks=on_the_board),
        pytest.param("aarch64", marks=pytest.mark.cross),
    ],
)
def test_as_exported_c(machine, tmp_path):
    function, wanted = quantized(tmp_path, per_channel=True)
    sg.export_c(function, tmp_path, processor=MACHINES[machine].processor)
    got = trace(MACHINES[machine], tmp_path, [(x,) for x in DATA])
    assert_within_a_step([y for (y,) in got.outputs], wanted)
    if machine == "cortex-m4":
        check_footprint(tmp_path, got.stack_bytes)
