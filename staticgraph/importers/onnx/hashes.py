"""Finding the hash behind the dropout masks of an exported step.

It is written with uint32, which tensors do not have, so its nodes are read back as the one primitive they came from.
"""

from __future__ import annotations

import onnx
from onnx import NodeProto, TensorProto

from staticgraph.ops.elementwise import SCRAMBLE_FACTORS

HASH = "staticgraph.Hash"  # No schema has this name, so no file can ask for it.


class _Mismatch(Exception):
    """These nodes are something else."""


class _Matcher:
    """Walks back from a result. Each method takes the name of a value, and returns the name it was made from."""

    def __init__(self, makers: dict[str, NodeProto], arrays: dict[str, TensorProto]) -> None:
        self._makers, self._arrays = makers, arrays
        self.parts: list[str] = []

    def operands(self, name: str, operator: str, count: int, **attributes: object) -> list[str]:
        node = self._makers.get(name)
        if node is None or node.op_type != operator or len(node.input) != count:
            raise _Mismatch
        if {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute} != attributes:
            raise _Mismatch
        self.parts.append(name)
        return list(node.input)

    def by_number(self, name: str, operator: str, number: int, **attributes: object) -> str:
        bits, other = self.operands(name, operator, 2, **attributes)
        tensor = self._arrays.get(other)
        if tensor is None or tensor.data_type != TensorProto.UINT32 or tensor.dims or tensor.external_data:
            raise _Mismatch
        if onnx.numpy_helper.to_array(tensor) != number:
            raise _Mismatch
        return bits

    def mixed(self, name: str, shift: int) -> str:
        bits, shifted = self.operands(name, "BitwiseXor", 2)
        if self.by_number(shifted, "BitShift", shift, direction=b"RIGHT") != bits:
            raise _Mismatch
        return bits

    def hashed(self, name: str) -> list[str]:
        bits = self.mixed(self.operands(name, "Cast", 1, to=TensorProto.INT32)[0], 16)
        for shift, factor in zip((15, 16), reversed(SCRAMBLE_FACTORS), strict=True):
            bits = self.mixed(self.by_number(bits, "Mul", factor), shift)
        return self.operands(self.operands(bits, "Cast", 1, to=TensorProto.UINT32)[0], "BitwiseXor", 2)


def with_hashes(graph: onnx.GraphProto) -> list[NodeProto]:
    """The nodes of ``graph``, with one HASH node for each hash."""
    makers = {name: node for node in graph.node for name in node.output}
    arrays = {tensor.name: tensor for tensor in graph.initializer}
    replaced: dict[str, list[NodeProto]] = {}
    for name in (name for name, node in makers.items() if node.op_type == "Cast"):
        matcher = _Matcher(makers, arrays)
        try:
            operands = matcher.hashed(name)
        except _Mismatch:
            continue
        replaced |= {part: [] for part in matcher.parts} | {name: [onnx.helper.make_node(HASH, operands, [name])]}
    return [new for node in graph.node for new in replaced.get(next(iter(node.output), ""), [node])]
