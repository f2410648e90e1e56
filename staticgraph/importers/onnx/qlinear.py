"""The quantized operators of onnxruntime's own domain, as the standard ones that they stand for.

Each dequantizes its operands, applies a float operator, and quantizes the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
from onnx.helper import get_attribute_value, make_node

DOMAIN = "com.microsoft"
FLOAT_OPERATORS = {
    f"QLinear{name}": name
    for name in ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax")
} | {"QGemm": "Gemm"}


def _parts(node: onnx.NodeProto) -> tuple[Sequence[str], Sequence[str], str]:
    """The operands with their scales and zero points, the result's scale and zero point, and a bias."""
    names = [*node.input, *[""] * 9]
    if node.op_type == "QLinearConcat":
        return node.input[2:], names[:2], ""
    if node.op_type == "QGemm":
        return names[:6], names[7:9], names[6]
    count = 6 if node.op_type in ("QLinearAdd", "QLinearMul") else 3
    return names[:count], names[count : count + 2], ""


def _standard(node: onnx.NodeProto, opset: int) -> Iterator[onnx.NodeProto]:
    attributes: dict[str, Any] = {own.name: get_attribute_value(own) for own in node.attribute}
    flattens = attributes.pop("opset", 13) < 13  # As the older Softmax does.
    is_same = node.op_type != "QLinearSoftmax" or attributes.get("axis", -1) == -1 or flattens == (opset < 13)
    operands, result, bias = _parts(node)
    if attributes.pop("channels_last", 0) or not is_same or (result[0] and not result[1]) or len(node.output) != 1:
        yield node  # It is refused by its name.
        return
    if node.op_type == "QLinearSoftmax":
        attributes.setdefault("axis", -1)
    (y,), floats = node.output, []
    for first in range(0, len(operands), 3):
        floats.append(f"{y}:operand_{first // 3}")
        axis = {"axis": 0} if first and attributes.get("transB") and opset >= 13 else {}
        yield make_node("DequantizeLinear", operands[first : first + 3], floats[-1:], **axis)  # type: ignore[arg-type]
    if bias:
        yield make_node("Cast", [bias], [f"{y}:bias"], to=onnx.TensorProto.FLOAT)
        yield make_node("Mul", [operands[1], operands[4]], [f"{y}:bias_scale"])
        yield make_node("Mul", [f"{y}:bias", f"{y}:bias_scale"], [f"{y}:float_bias"])
        floats.append(f"{y}:float_bias")
        attributes["beta"] = attributes.get("alpha", 1.0)
    yield make_node(FLOAT_OPERATORS[node.op_type], floats, [f"{y}:float" if result[0] else y], node.name, **attributes)
    if result[0]:
        yield make_node("QuantizeLinear", [f"{y}:float", *result], [y])


def with_standard_operators(graph: onnx.GraphProto, opset: int) -> onnx.GraphProto:
    def is_theirs(node: onnx.NodeProto) -> bool:
        return node.domain == DOMAIN and node.op_type in FLOAT_OPERATORS

    if not any(map(is_theirs, graph.node)):
        return graph
    changed = onnx.GraphProto()
    changed.CopyFrom(graph)
    del changed.node[:]
    changed.node.extend(own for node in graph.node for own in (_standard(node, opset) if is_theirs(node) else [node]))
    return changed
