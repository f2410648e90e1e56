"""How the values of a model are used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import numpy as np

from staticgraph.importers.onnx.files import ELEMENT_TYPES
from staticgraph.importers.onnx.structure import Body, Node
from staticgraph.ir.dtypes import is_float

Reading = tuple[Node, int]  # With the place among its inputs.

# For each operator, the first of the inputs that shape the graph. What they are computed from must stay constant.
FIRST_SETTING = {
    **dict.fromkeys(("ConstantOfShape", "If", "Range"), 0),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK", "Upsample"), 1),
}
NO_GRADIENT = (
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Hardmax", "IsInf", "IsNaN", "Less", "LessOrEqual"),
    *("DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "QuantizeLinear"),
)
SHAPE_ONLY = ("EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size")
PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
MOVES = ("Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
SPREADS = (*MOVES, "Concat", "Expand", "Gather", "Slice", "Split", "Tile")


class Usage:
    def __init__(self, body: Body) -> None:
        self._body, self._nodes = body, list(body.all_nodes())
        self.makers = {name: node for node in self._nodes for name in node.outputs}
        self.uses: dict[str, list[Reading]] = defaultdict(list)
        for node in self._nodes:
            for place, name in enumerate(_value_inputs(node)):
                self.uses[name].append((node, place))

    def readers(self, name: str, through: Collection[str] = MOVES) -> list[Reading]:
        """The nodes that compute with a value, beyond those that only move it."""
        readers, seen, pending = [], {name}, [name]
        while pending:
            for node, place in self.uses[pending.pop()]:
                if node.operator not in through:
                    readers.append((node, place))
                    continue
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
        return readers

    def before_moves(self, name: str, moves: Collection[str] = MOVES) -> str:
        for _ in self._nodes:  # A damaged file may go round in a circle.
            if name not in self.makers or self.makers[name].operator not in moves:
                break
            name = self.makers[name].inputs[0]
        return name

    def reached(self) -> set[str]:
        """The values that a gradient can reach."""
        inner = (name for node in self._nodes for body in node.bodies for name in body.outputs)
        return self._sources([*self._body.outputs, *inner], _trained_inputs)

    def after(self, operators: Collection[str]) -> set[str]:
        """The values that are computed by way of one of these operators."""
        found: set[str] = set()
        for node in self._nodes:
            if node.operator in operators or node.bodies or not found.isdisjoint(_value_inputs(node)):
                found.update(filter(None, node.outputs))
        return found

    def settings(self) -> set[str]:
        """The values that shape the graph. One that follows the data, such as a Pad's fill, pins no weight."""
        nodes = self._nodes
        varying = {*self._body.inputs, *(name for node in nodes for inner in node.bodies for name in inner.inputs)}
        for node in nodes:
            if node.bodies or not varying.isdisjoint(_value_inputs(node)):
                varying.update(filter(None, node.outputs))
        needed = (name for node in nodes for name in node.inputs[FIRST_SETTING.get(node.operator, len(node.inputs)) :])
        return self._sources((name for name in needed if name not in varying), _value_inputs)

    def _sources(self, names: Iterable[str], follow: Callable[[Node], Iterable[str]]) -> set[str]:
        found = set(names)
        for node in reversed(self._nodes):
            if not found.isdisjoint(filter(None, node.outputs)):
                found.update(follow(node))
        return found


def _value_inputs(node: Node) -> tuple[str, ...]:
    """Those whose values count, not just their shape or dtype."""
    if node.operator in SHAPE_ONLY:
        return ()
    return node.inputs[:1] if node.operator == "CastLike" else node.inputs


def _trained_inputs(node: Node) -> tuple[str, ...]:
    to_integers = node.operator == "Cast" and not is_float(ELEMENT_TYPES.get(node.attributes["to"], np.dtype(int)))
    return () if to_integers or node.operator in NO_GRADIENT else _value_inputs(node)


def is_statistic(node: Node, place: int) -> bool:
    return node.operator == "BatchNormalization" and place >= 3
