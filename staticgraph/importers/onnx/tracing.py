"""Building the graph of an ONNX body, node by node."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Mapping, Sequence

import onnx

from staticgraph.errors import DTypeError, FormatError
from staticgraph.importers.onnx.call import Call
from staticgraph.importers.onnx.files import blaming
from staticgraph.importers.onnx.known import Knowledge
from staticgraph.importers.onnx.operators import CONVERTERS
from staticgraph.importers.onnx.operators.sequences import READERS, TensorList
from staticgraph.importers.onnx.structure import (
    STANDARD_DOMAINS,
    Body,
    Node,
    all_protos,
    find_schema,
    function_body,
    has_body,
)
from staticgraph.ir.origin import Origin, current_layer, current_origin, inheriting
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.leaves import constant

OLDEST_OPSET, NEWEST_OPSET = 7, 29
UNUSABLE_BODIES = ("SequenceMap",)  # Its body is a graph that only the operator can run.


def is_supported(operator: str, opset: int) -> bool:
    schema = find_schema(operator, opset)
    if schema is None or schema.since_version > NEWEST_OPSET:
        return False
    if operator == "Scan" and schema.since_version < 9:  # It had an axis of batches then.
        return False
    # An older file is fine as long as the operator meant the same then.
    oldest = find_schema(operator, max(opset, OLDEST_OPSET))
    if oldest is None or oldest.since_version != schema.since_version:
        return False
    return operator in CONVERTERS or (has_body(schema) and operator not in UNUSABLE_BODIES)


def check_operators(graph: onnx.GraphProto, opset: int) -> None:
    missing = {
        node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in all_protos(graph.node)
        if node.domain not in STANDARD_DOMAINS or not is_supported(node.op_type, opset)
    }
    if missing:
        hint = "; convert the model to opset 9 or later" if opset < 9 else ""
        raise FormatError(f"unsupported operators (opset {opset}): {', '.join(sorted(missing))}{hint}")


class Tracer:
    """One call of an imported module."""

    def __init__(self, graph: Body, file: str, train: bool) -> None:
        self._graph, self._file, self._train = graph, file, train
        self._known, self._layer = Knowledge(), current_layer.get()

    def _origin(self, body: Body, place: int) -> Origin:
        """Plans and errors name the model's own node, also for the parts of its body. Its place stands for a line."""
        if body is not self._graph:
            return current_origin()
        path = ".".join(filter(None, (self._layer.path, body.nodes[place].name)))
        return Origin(self._layer._replace(path=path), self._file, place)

    def run(self, body: Body, operands: Sequence[Tensor | None], outer: Mapping[str, Tensor]) -> list[Tensor]:
        if len(operands) != len(body.inputs):
            raise FormatError(f"its body takes {len(body.inputs)} inputs, expected {len(operands)}")
        own = {name: constant(array) for name, array in body.arrays.items()}
        own |= {name: x for name, x in zip(body.inputs, operands, strict=True) if x is not None}
        absent = {"", *(name for name, x in zip(body.inputs, operands, strict=True) if x is None)}
        scope = ChainMap(own, outer)  # type: ignore[arg-type]
        for place, node in enumerate(body.nodes):
            with blaming(str(node)), inheriting(self._origin(body, place)):
                inputs = [None if name in absent else _look_up(scope, name) for name in node.inputs]
                results = self._convert(node, inputs, scope)
                if any(node.outputs[len(results) :]):
                    raise FormatError(f"got {len(node.outputs)} outputs, expected at most {len(results)}")
            own.update(zip(node.outputs, results, strict=False))
        return [_look_up(scope, name) for name in body.outputs]

    def _convert(self, node: Node, inputs: list[Tensor | None], scope: Mapping[str, Tensor]) -> Sequence[Tensor]:
        tensors = inputs[:2] if node.operator == "Loop" else inputs[node.operator in READERS :]
        if any(isinstance(x, TensorList) for x in tensors):
            raise DTypeError("got a sequence, expected a tensor")
        if node.operator in CONVERTERS:
            call = Call(node, self._known, self._train, self._graph.inputs, functools.partial(self.run, outer=scope))
            results = CONVERTERS[node.operator](call, *inputs)
            return [results] if isinstance(results, Tensor) else results
        if not is_supported(node.operator, node.opset):
            raise FormatError("this operator is unsupported")
        body = function_body(node, inputs)
        # A function's optional outputs exist only where the node asks for them.
        asked = {name: place for place, name in enumerate(body.outputs) if any(node.outputs[place : place + 1])}
        operands = (inputs + [None] * len(body.inputs))[: len(body.inputs)]
        values = self.run(Body(body.inputs, tuple(asked), body.nodes, {}), operands, {})
        by_place = dict(zip(asked.values(), values, strict=True))
        return [by_place.get(place, values[0]) for place in range(len(body.outputs))]


def _look_up(scope: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in scope:
        raise FormatError(f"the value {name!r} is used, but no input, initializer or earlier node gives it")
    return scope[name]
