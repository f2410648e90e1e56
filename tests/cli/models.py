"""ONNX classifiers, made without staticgraph."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def save_linear(path, shape, weights, bias=None, softmax=False):
    """Flatten, then ``x @ weights.T + bias``."""
    bias = np.zeros(len(weights)) if bias is None else bias
    nodes = [
        helper.make_node("Flatten", ["image"], ["flat"]),
        helper.make_node("Gemm", ["flat", "W", "b"], ["logits"], transB=1),
        helper.make_node("Softmax" if softmax else "Identity", ["logits"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [shape[0], len(weights)])],
        [numpy_helper.from_array(np.float32(weights), "W"), numpy_helper.from_array(np.float32(bias), "b")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def save_graph(path, nodes, shape, classes, arrays):
    """From ``image`` to ``y``. A node is its operator, its inputs and its outputs as words, and its attributes."""
    graph = helper.make_graph(
        [helper.make_node(kind, inputs.split(), outputs.split(), **more) for kind, inputs, outputs, more in nodes],
        "classifier",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [shape[0], classes])],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def runtime_scores(path, images):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: np.float32(images)})[0]


def runtime_accuracy(path, images, labels):
    return np.mean(runtime_scores(path, images).argmax(axis=1) == labels)
