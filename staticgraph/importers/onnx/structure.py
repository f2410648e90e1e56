"""ONNX graphs as plain data, checked against the operators' schemas."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from onnx.defs import OpSchema

from staticgraph.errors import FormatError
from staticgraph.importers.onnx.files import blaming, read_array
from staticgraph.importers.onnx.guards import unguarded
from staticgraph.importers.onnx.hashes import HASH, with_hashes
from staticgraph.ir.dtypes import Array
from staticgraph.ir.tensor import Tensor

STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class Node:
    operator: str
    version: int  # The opset that gave the operator the meaning it has here.
    opset: int
    name: str
    inputs: tuple[str, ...]  # An empty name is an operand that was left out.
    outputs: tuple[str, ...]
    attributes: dict[str, Any]  # With the defaults of its version.
    proto: bytes = field(repr=False)  # Only where the schema has a function body, which is made from it.

    def __str__(self) -> str:
        return f"{self.operator} node {self.name!r}"

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]


@dataclass(frozen=True)
class Body:
    """A model's graph, a branch, the inside of a loop, or a function."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    arrays: dict[str, Array]

    def all_nodes(self) -> Iterator[Node]:
        """In order, each after the nodes of its own bodies."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.all_nodes()
            yield node


@functools.cache
def find_schema(operator: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(operator, opset, "")
    except onnx.defs.SchemaError:
        return None


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def standard_opset(owner: onnx.ModelProto | onnx.FunctionProto) -> int | None:
    return max((entry.version for entry in owner.opset_import if entry.domain in STANDARD_DOMAINS), default=None)


def all_protos(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_protos(attribute.g.node)


@dataclass(frozen=True)
class Reader:
    opset: int
    model_path: Path | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # The attributes of the function being read.
    drops_guards: bool = False

    def graph(self, graph: onnx.GraphProto) -> Body:
        if graph.sparse_initializer:
            raise FormatError("got sparse initializers, expected dense ones")
        nodes = [unguarded(node) if self.drops_guards else node for node in with_hashes(graph)]
        used = {name for node in all_protos(nodes) for name in node.input} | {x.name for x in graph.output}
        used |= {x.name for node in all_protos(graph.node) for value in node.attribute for x in value.g.output}
        stored = {tensor.name: tensor for tensor in graph.initializer}
        return Body(
            tuple(x.name for x in graph.input if x.name not in stored),
            tuple(x.name for x in graph.output),
            tuple(map(self.node, nodes)),
            {name: read_array(tensor, self.model_path) for name, tensor in stored.items() if name in used},
        )

    def node(self, proto: onnx.NodeProto) -> Node:
        name = proto.name or next(iter(proto.output), "")
        if proto.op_type == HASH:
            return Node(HASH, self.opset, self.opset, name, tuple(proto.input), tuple(proto.output), {}, b"")
        with blaming(f"{proto.op_type} node {name!r}"):
            schema = find_schema(proto.op_type, self.opset)
            if schema is None:
                raise FormatError(f"opset {self.opset} has no such operator")
            _check_arity("inputs", proto.input, schema.inputs, schema.min_input, schema.max_input)
            _check_arity("outputs", proto.output, (), schema.min_output, schema.max_output)
            inputs, outputs, attributes = tuple(proto.input), tuple(proto.output), self._attributes(proto, schema)
        stored = self._without_references(proto, attributes) if has_body(schema) else b""
        return Node(proto.op_type, schema.since_version, self.opset, name, inputs, outputs, attributes, stored)

    def _attributes(self, proto: onnx.NodeProto, schema: OpSchema) -> dict[str, Any]:
        declared: Mapping[str, Any] = schema.attributes
        values = {name: self._value(spec.default_value) for name, spec in declared.items() if spec.default_value.type}
        for attribute in proto.attribute:
            name = attribute.name
            if attribute.ref_attr_name:
                if attribute.ref_attr_name in self.arguments:
                    values[name] = self.arguments[attribute.ref_attr_name]
            elif name not in declared:
                raise FormatError(f"got the attribute {name!r}, which it does not have in opset {self.opset}")
            elif attribute.type != int(declared[name].type):
                raise FormatError(f"got another type for the attribute {name!r}, expected {declared[name].type.name}")
            else:
                values[name] = self._value(attribute)
        for name, spec in declared.items():
            if spec.required and name not in values:
                raise FormatError(f"the attribute {name!r} is missing")
        return values

    def _value(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value)
        if isinstance(value, onnx.TensorProto):
            return read_array(value, self.model_path)
        if isinstance(value, list):
            return tuple(item.decode() if isinstance(item, bytes) else item for item in value)
        return value.decode() if isinstance(value, bytes) else value

    @staticmethod
    def _without_references(proto: onnx.NodeProto, attributes: Mapping[str, Any]) -> bytes:
        plain = onnx.helper.make_node(proto.op_type, proto.input, proto.output)
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                plain.attribute.append(attribute)
            elif attribute.name in attributes:
                value = attributes[attribute.name]
                plain.attribute.append(onnx.helper.make_attribute(attribute.name, value, attr_type=attribute.type))
        return bytes(plain.SerializeToString())


def _check_arity(what: str, names: Sequence[str], formal: Sequence[Any], least: int, most: int) -> None:
    if not least <= len(names) <= most:
        expected = least if least == most else f"at least {least}" if len(names) < least else f"at most {most}"
        raise FormatError(f"got {len(names)} {what}, expected {expected}")
    for place, name in enumerate(names if formal else ()):
        parameter = formal[min(place, len(formal) - 1)]
        if not name and parameter.option != OpSchema.FormalParameterOption.Optional:
            raise FormatError(f"its input {parameter.name} is missing")


def function_body(node: Node, operands: Sequence[Tensor | None]) -> Body:
    """The standard's own definition of ``node`` by simpler operators."""
    schema: Any = find_schema(node.operator, node.opset)
    typed = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if typed else schema.function_opset_versions
    version = max((v for v in versions if v <= node.opset), default=min(versions))
    if typed:
        types = [_type_of(x).SerializeToString() for x in operands]
        data = schema.get_context_dependent_function_with_opset_version(version, node.proto, types)
    else:
        data = schema.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise FormatError("the standard defines it for no such operands and attributes")
    reader = Reader(standard_opset(function) or version, arguments=node.attributes)
    return Body(tuple(function.input), tuple(function.output), tuple(map(reader.node, function.node)), {})


def _type_of(x: Tensor | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), shape)
