"""Matrix products."""

from __future__ import annotations

from staticgraph.exporters.onnx_export.builder import Value
from staticgraph.exporters.onnx_export.translator import Rules, Translator
from staticgraph.ir.dtypes import FLOAT32
from staticgraph.ir.sizes import Shape, at_most, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.shaping import Ints

LONGEST_FLOAT32_VECTOR = 32768


def _einsum(onnx: Translator, node: Tensor, op: Einsum, a: Tensor, b: Tensor) -> Value | Tensor:
    batch, rows, depth, columns = op.roles
    if rows and columns and op.out == batch + columns + rows:
        return Einsum(op.b, op.a, op.out)(b, a)
    sizes = dict(zip(op.b + op.a, b.shape + a.shape, strict=True))

    def merged(groups: list[Ints]) -> Shape:
        return tuple(product(sizes[label] for label in group) for group in groups)

    # A runtime adds a product of matrices in blocks, but one with a vector term by term, which drifts.
    height, length, width = merged([rows, depth, columns])
    may_drift = node.dtype == FLOAT32 and 1 in (height, width) and not at_most(length, LONGEST_FLOAT32_VECTOR)

    def arranged(x: Tensor, labels: Ints, groups: list[Ints]) -> Value:
        value = onnx.wide(onnx.value(x))._replace(shape=x.shape) if may_drift else onnx.value(x)
        moved = onnx.transpose(value, [labels.index(label) for group in groups for label in group])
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
    y = onnx.reshape(
        onnx.cast(y, node.dtype)._replace(shape=merged([*front, columns])), [sizes[label] for label in labels]
    )
    return onnx.transpose(y, [labels.index(label) for label in op.out])._replace(shape=None)


RULES: Rules = {Einsum: _einsum}
