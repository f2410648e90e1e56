"""Groups of nodes that are one operator to a runtime. Each function gets the operands of the group's last node."""

from __future__ import annotations

import math
from collections.abc import Callable

from staticgraph.exporters.onnx_export.builder import Value
from staticgraph.exporters.onnx_export.pooling import average_pool
from staticgraph.exporters.onnx_export.translator import Translator
from staticgraph.ir.dtypes import FLOAT32
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Broadcast
from staticgraph.ops.convolution import Convolution, Deconvolution
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.elementwise import is_function
from staticgraph.ops.leaves import Constant
from staticgraph.ops.pooling import SumPooling
from staticgraph.ops.shaping import resized


def _number(x: Tensor) -> float | None:
    """The value of a broadcast scalar constant."""
    source = x.inputs[0] if isinstance(x.op, Broadcast) else x
    return float(source.op.reference()) if isinstance(source.op, Constant) and not source.shape else None


def _biased(onnx: Translator, y: Tensor, bias: Tensor) -> Value | None:
    if not isinstance(y.op, Convolution | Deconvolution | Einsum) or onnx.uses[y] > 1:
        return None
    product, b = onnx.compact(y).node, onnx.compact(bias)
    if product.op_type not in ("Conv", "ConvTranspose", "Gemm") or len(product.inputs) != 2 or b.shape is None:
        return None
    if (1,) * (y.ndim - len(b.shape)) + b.shape != resized((1,) * y.ndim, 1, y.shape[1]):
        return None
    return onnx.op(product.op_type, *product.inputs, onnx.reshape(b, y.shape[1:2]), **product.attributes)


def _average(onnx: Translator, sums: Tensor, count: Tensor) -> Value | None:
    if not isinstance(sums.op, SumPooling):
        return None
    counter = count.inputs[0] if isinstance(count.op, Broadcast) else count
    if _number(count) == sums.op.window.taps:
        return average_pool(onnx, sums.op.window, sums.inputs[0], count_padding=True)
    if counter.op == sums.op and _number(counter.inputs[0]) == 1:
        return average_pool(onnx, sums.op.window, sums.inputs[0], count_padding=False)
    return None


def _leaky_relu(onnx: Translator, positive: Tensor, x: Tensor, scaled: Tensor) -> Value | None:
    if x.dtype != FLOAT32 or not is_function(positive, "less") or not is_function(scaled, "multiply"):
        return None
    slope = _number(scaled.inputs[1])
    if slope is None or _number(positive.inputs[0]) != 0 or not positive.inputs[1] is scaled.inputs[0] is x:
        return None
    return onnx.op("LeakyRelu", onnx.value(x), alpha=slope)


def _clip(onnx: Translator, raised: Tensor, high: Tensor) -> Value | None:
    if raised.dtype != FLOAT32 or not is_function(raised, "maximum"):
        return None
    x, low = raised.inputs
    least, most = _number(low), _number(high)
    if least is None or most is None or not least <= most:
        return None
    return onnx.op("Clip", onnx.value(x), onnx.compact(low), onnx.compact(high))


def _gelu(onnx: Translator, x: Tensor, gate: Tensor) -> Value | None:
    """Opset 18 has no Gelu, but runtimes fuse it when it is spelled this way."""

    def beside(node: Tensor | None, function: str, place: int, number: float) -> Tensor | None:
        fits = node is not None and is_function(node, function) and _number(node.inputs[place]) == number
        return node.inputs[1 - place] if node is not None and fits else None

    erf = beside(beside(gate, "multiply", 1, 0.5), "add", 0, 1)
    if x.dtype != FLOAT32 or erf is None or not is_function(erf, "erf") or onnx.uses[erf] > 1 or onnx.uses[gate] > 1:
        return None
    if beside(erf.inputs[0], "multiply", 1, float(FLOAT32.type(math.sqrt(0.5)))) is not x:
        return None
    value, (root, one, half) = onnx.value(x), (onnx.constant(number, FLOAT32) for number in (math.sqrt(2), 1, 0.5))
    twice = onnx.op("Add", onnx.op("Erf", onnx.op("Div", value, root)), one)
    return onnx.op("Mul", onnx.op("Mul", value, half), twice)


IDIOMS: dict[str, Callable[..., Value | None]] = {
    "add": _biased,
    "divide": _average,
    "where": _leaky_relu,
    "minimum": _clip,
    "multiply": _gelu,
}
