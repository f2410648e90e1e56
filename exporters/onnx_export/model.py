"""From a step to an ONNX model."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from staticgraph.exporters.onnx_export import convolution, elementwise, movement, patches, pooling, products, reductions
from staticgraph.exporters.onnx_export.builder import Node, element_type
from staticgraph.exporters.onnx_export.names import Names, name_interface
from staticgraph.exporters.onnx_export.translator import Rule, Translator
from staticgraph.ir.dtypes import Array
from staticgraph.ir.graph import StepGraph
from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Tensor
from staticgraph.runtime.state import Variable
from staticgraph.runtime.step import Step
from staticgraph.version import VERSION

OPSET, IR_VERSION = 18, 8
FAMILIES = (convolution, elementwise, movement, patches, pooling, products, reductions)
RULES = Table[Rule]("the ONNX exporter", {op: rule for family in FAMILIES for op, rule in family.RULES.items()})


def make_model(step: Step, carried: Collection[Variable]) -> tuple[ModelProto, dict[str, Array]]:
    """The model without its initializers, and their arrays, which alias the state. ``carried`` goes in and out."""
    graph, names = StepGraph(step.outputs, {variable: step.updates[variable] for variable in carried}), Names()
    onnx = Translator(graph, RULES)
    interface = name_interface(names, step, carried)
    fed = dict(zip(step.inputs, interface.inputs, strict=True))
    named = {onnx.declare(x, name).node: name for x, name in fed.items()}
    state = {variable: onnx.declare(variable, name, variable.host()).node for variable, name in interface.state.items()}
    named |= {node: node.label for node in state.values()}
    fed |= {variable: interface.state[variable] for variable in carried}
    for tensor in graph.nodes:
        onnx.compact(tensor)

    results = []
    for tensor, name in zip(graph.outputs, interface.outputs, strict=True):
        value = onnx.value(tensor)
        node = value.node
        if node in named or not node.op_type:  # An input, a constant or a repeat.
            node = Node("Identity", "Identity", (value,))
            onnx.nodes.append(node)
        named[node] = name
        results.append(node)
    nodes = _needed(onnx.nodes, [*results, *(state[variable] for variable in carried)])
    labels = {node: names.fresh(node.label) for node in nodes if node.op_type or node not in named}
    named = labels | named

    proto = helper.make_graph(
        [_node_proto(node, labels[node], named, names) for node in nodes if node.op_type],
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
    return model, {named[node]: node.array for node in nodes if node.array is not None}


def _needed(nodes: list[Node], roots: Iterable[Node]) -> list[Node]:
    needed = set(roots)
    for node in reversed(nodes):
        if node in needed:
            needed.update(x.node for x in node.inputs)
    return [node for node in nodes if node in needed]


def _value_info(name: str, tensor: Tensor) -> ValueInfoProto:
    shape = [size if isinstance(size, int) else size.encode(errors="replace").decode() for size in tensor.shape]
    return helper.make_tensor_value_info(name, element_type(tensor.dtype), shape)


def _node_proto(node: Node, name: str, named: dict[Node, str], names: Names) -> NodeProto:
    outputs, attributes = [named[node]], node.attributes
    if node.op_type == "Scan":
        outputs.insert(0, names.fresh(f"{name}/last"))
        attributes = attributes | {"body": _renamed(attributes["body"], name, names)}
    return helper.make_node(node.op_type, [named[x.node] for x in node.inputs], outputs, name, **attributes)


def _renamed(body: GraphProto, scope: str, names: Names) -> GraphProto:
    """A copy that shadows no name of the graph around it."""
    copy = GraphProto()
    copy.CopyFrom(body)
    own = [*(x.name for x in body.input), *(name for node in body.node for name in node.output)]
    new = {name: names.fresh(f"{scope}/{name}") for name in own}
    for info in (*copy.input, *copy.output):
        info.name = new[info.name]
    for node in copy.node:
        node.input[:], node.output[:] = ([new[name] for name in side] for side in (node.input, node.output))
    return copy
