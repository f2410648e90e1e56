"""From a step to an ONNX model."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from staticgraph.exporters.onnx_export import (
    convolution,
    elementwise,
    linalg,
    loops,
    movement,
    patches,
    pooling,
    products,
    recurrent,
    reductions,
)
from staticgraph.exporters.onnx_export.builder import Node, Subgraph, Value, element_type
from staticgraph.exporters.onnx_export.names import Names, name_interface
from staticgraph.exporters.onnx_export.size_checks import size_margins, with_size_checks
from staticgraph.exporters.onnx_export.translator import Rule, Translator
from staticgraph.ir.dtypes import Array
from staticgraph.ir.graph import StepGraph
from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Tensor
from staticgraph.passes.loops.prune import prune
from staticgraph.runtime.state import Variable
from staticgraph.runtime.step import Step
from staticgraph.version import VERSION

OPSET, IR_VERSION = 18, 8
ROLES_KEY, CHECKSUM_KEY = OWN_KEYS = "staticgraph.roles", "staticgraph.nodes_crc32"  # Of the metadata.
FAMILIES = (convolution, elementwise, linalg, loops, movement, patches, pooling, products, recurrent, reductions)
RULES = Table[Rule]("the ONNX exporter", {op: rule for family in FAMILIES for op, rule in family.RULES.items()})


def make_model(step: Step, carried: Collection[Variable]) -> tuple[ModelProto, dict[str, Array]]:
    """The model without its initializers, and their arrays, which alias the state. ``carried`` goes in and out."""
    graph, names = StepGraph(step.outputs, {variable: step.updates[variable] for variable in carried}), Names()
    interface = name_interface(names, step, carried)
    fed = dict(zip(step.inputs, interface.inputs, strict=True))
    nonempty = step.size_names if step.trains and carried else ()
    margins = size_margins(graph, fed, nonempty)
    graph = with_size_checks(prune(graph), margins)
    onnx = Translator(graph, RULES, margins)
    named = {onnx.declare(x, name).node: name for x, name in fed.items()}
    state = {variable: onnx.declare(variable, name, variable.host()).node for variable, name in interface.state.items()}
    named |= {node: node.label for node in state.values()}
    fed |= {variable: interface.state[variable] for variable in carried}
    for tensor in graph.nodes:
        onnx.compact(tensor)

    results = []
    for tensor, name in zip(graph.outputs, interface.outputs, strict=True):
        value = onnx.value(tensor)
        if value.node in named or not value.node.op_type:  # An input, a constant or a repeat.
            value = onnx.copy(value)
        named[value.node] = name
        results.append(value.node)
    needed = {*results, *(state[variable] for variable in carried)}
    nodes = _prune(onnx.nodes, needed)
    initializers = [node for node in onnx.initializers if node in needed]
    named |= {node: names.fresh(node.label) for node in initializers if node not in named} | {onnx.absent.node: ""}

    proto = helper.make_graph(
        [_node_proto(node, named, names) for node in nodes],
        "staticgraph",
        [_value_info(name, tensor) for tensor, name in fed.items()],
        [_value_info(name, tensor) for tensor, name in zip(graph.outputs, interface.outputs, strict=True)],
    )
    model = helper.make_model(
        proto,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="staticgraph",
        producer_version=VERSION,
    )
    roles = {
        named[node]: "parameter" if variable.trainable else "state"
        for variable, node in state.items()
        if node in needed and variable.doubt is None
    }
    model.metadata_props.add(key=ROLES_KEY, value=json.dumps(roles))  # ONNX itself has no word for them.
    # The notes of guards hold only for these very nodes, which another tool may rewrite.
    checksum = zlib.crc32(b"".join(node.SerializeToString() for node in proto.node))
    model.metadata_props.add(key=CHECKSUM_KEY, value=str(checksum))
    return model, {named[node]: node.array for node in initializers if node.array is not None}


def _prune(nodes: list[Node], needed: set[Node]) -> list[Node]:
    """The nodes that the ``needed`` values take, which adds their operands to those."""
    for node in reversed(nodes):
        if node in needed or not needed.isdisjoint(node.further):
            needed.update([node, *(x.node for x in node.inputs)])
            for inner in node.attributes.values():
                if isinstance(inner, Subgraph):
                    needed.update(y.node for y in inner.outputs)
                    inner.nodes = _prune(inner.nodes, needed)
    return [node for node in nodes if node in needed]


def _value_info(name: str, tensor: Tensor) -> ValueInfoProto:
    shape = [size if isinstance(size, int) else size.encode(errors="replace").decode() for size in tensor.shape]
    return helper.make_tensor_value_info(name, element_type(tensor.dtype), shape)


def _node_proto(node: Node, named: dict[Node, str], names: Names) -> NodeProto:
    """Names are unique in the whole model, so that no subgraph shadows one."""
    label = names.fresh(node.label)
    outputs = [named.setdefault(node, label), *(named.setdefault(other, names.fresh(label)) for other in node.further)]
    attributes = {
        key: _graph_proto(value, label, named, names) if isinstance(value, Subgraph) else value
        for key, value in node.attributes.items()
    }
    return helper.make_node(node.op_type, [named[x.node] for x in node.inputs], outputs, label, **attributes)


def _graph_proto(graph: Subgraph, scope: str, named: dict[Node, str], names: Names) -> GraphProto:
    def info(value: Value) -> ValueInfoProto:
        shape = None if value.shape is None else [size if isinstance(size, int) else None for size in value.shape]
        return helper.make_tensor_value_info(named[value.node], element_type(value.dtype), shape)

    named |= {x.node: names.fresh(f"{scope}/{x.node.label}") for x in graph.inputs}
    nodes = [_node_proto(node, named, names) for node in graph.nodes]
    return helper.make_graph(nodes, scope, list(map(info, graph.inputs)), list(map(info, graph.outputs)))
