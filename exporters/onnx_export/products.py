"""Matrix products, and the linear recurrence."""

from __future__ import annotations

from onnx import GraphProto, helper

from staticgraph.exporters.onnx_export.builder import Value, element_type
from staticgraph.exporters.onnx_export.translator import Rules, Translator
from staticgraph.ir.dtypes import DType
from staticgraph.ir.sizes import Shape, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.recurrence import Recurrence
from staticgraph.ops.shaping import Ints


def _einsum(onnx: Translator, node: Tensor, op: Einsum, a: Tensor, b: Tensor) -> Value | Tensor:
    batch, rows, depth, columns = op.roles
    if rows and columns and op.out == batch + columns + rows:
        return Einsum(op.b, op.a, op.out)(b, a)
    sizes = dict(zip(op.b + op.a, b.shape + a.shape, strict=True))

    def merged(groups: list[Ints]) -> Shape:
        return tuple(product(sizes[label] for label in group) for group in groups)

    def arranged(x: Tensor, labels: Ints, groups: list[Ints]) -> Value:
        moved = onnx.transpose(onnx.value(x), [labels.index(label) for group in groups for label in group])
        return onnx.reshape(moved, merged(groups))

    stack: list[Ints] = [(label,) for label in batch]
    if batch or (len(rows) > 1 and len(depth) == 1 and op.a == rows + depth):
        front = [*stack, rows] if batch else [(label,) for label in rows]
        y = onnx.op("MatMul", arranged(a, op.a, [*front, depth]), arranged(b, op.b, [*stack, depth, columns]))
    else:
        front, turn_a, turn_b = [rows], op.a == depth + rows, op.b == columns + depth
        left = arranged(a, op.a, [depth, rows] if turn_a else [rows, depth])
        right = arranged(b, op.b, [columns, depth] if turn_b else [depth, columns])
        y = onnx.op("Gemm", left, right, transA=int(turn_a), transB=int(turn_b))
    labels = batch + rows + columns
    y = onnx.reshape(y._replace(shape=merged([*front, columns])), [sizes[label] for label in labels])
    return onnx.transpose(y, [labels.index(label) for label in op.out])._replace(shape=None)


def _one_step(dtype: DType) -> GraphProto:
    """From the carry and one step's a and b, to the next carry and the carry that this step saw."""
    nodes = [
        helper.make_node("Mul", ["a", "carry"], ["kept"]),
        helper.make_node("Add", ["kept", "b"], ["next"]),
        helper.make_node("Identity", ["carry"], ["seen"]),
    ]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, element_type(dtype), None) for name in names]
        for names in (("carry", "a", "b"), ("next", "seen"))
    )
    return helper.make_graph(nodes, "recurrence", inputs, outputs)


def _recurrence(onnx: Translator, node: Tensor, op: Recurrence, a: Tensor, b: Tensor, start: Tensor) -> Value:
    # The start is nearly always a broadcast along the axis, which need not be carried out.
    source = onnx.compact(start)
    source = onnx.reshape(source, (1,) * (node.ndim - len(source.shape or ())) + (source.shape or ()))
    first = onnx.op("Gather", source, onnx.constant(-1 if op.reverse else 0), axis=op.axis)
    order = [op.axis, *(axis for axis in range(node.ndim) if axis != op.axis)]
    steps = onnx.op(
        "Scan",
        onnx.expand(first, tuple(node.shape[axis] for axis in order[1:])),
        *(onnx.transpose(onnx.value(x), order) for x in (a, b)),
        body=_one_step(node.dtype),
        num_scan_inputs=2,
        scan_input_directions=[int(op.reverse)] * 2,
        scan_output_directions=[int(op.reverse)],
    )
    return onnx.transpose(steps, [order.index(axis) for axis in range(node.ndim)])


RULES: Rules = {Einsum: _einsum, Recurrence: _recurrence}
