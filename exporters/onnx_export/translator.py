"""The walk that gives each tensor its ONNX value.

Most operators become their namesakes. These do not:

- A convolution's input gradient is a ConvTranspose. Its weight gradient is a Conv with images and channels exchanged,
  or a matrix product for 1x1 kernels. ``cover_all`` becomes padding at the far end.
- im2col, col2im, local convolution and the gradients of pooling go through a table of indices that the graph computes.
- Cross entropy is the steps of a softmax, so that a small loss is not rounded to zero. Attention holds its scores
  whole.
- A check of an id, label, index or length is a Gather that reads past its end if the check fails.
- Recurrent layers are LSTM, GRU or RNN in a float32 graph without gradients, and otherwise a Scan.
- Sorting is a TopK, and random values are hashed with BitwiseXor, BitShift and Mul on uint32.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from staticgraph.errors import ArgumentError
from staticgraph.exporters.onnx_export.builder import Builder, Value
from staticgraph.ir.graph import Graph, nodes_behind
from staticgraph.ir.origin import inheriting
from staticgraph.ir.sizes import Dim
from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Kind, Op, Tensor
from staticgraph.ops.convolution import ConvolutionPass
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.loop import Loop, all_nodes
from staticgraph.passes.rewrites.simplify import without_empty

# A rule takes the translator, the node, its operator and its operands. It gives the ONNX value, or the same
# result as other tensors. A value that states a shape other than the node's stands for its broadcast.
Rule: TypeAlias = Callable[..., Value | Tensor | list[Value]]
Rules: TypeAlias = Mapping[type[Op], Rule]


def expanded(onnx: Translator, node: Tensor, op: Op, *operands: Tensor) -> Tensor:
    return op.expand(*operands)


def _behind_results(graphs: Sequence[Graph]) -> set[Tensor]:
    """What reaches a result other than through a product or a convolution, whose sum would drown a tiny term."""
    found = {y for graph in graphs for y in graph.outputs}
    for graph in graphs:
        for node in reversed(graph.nodes):
            if node in found and not isinstance(node.op, Einsum | ConvolutionPass):
                found.update(node.inputs)
    return found


class Translator(Builder):
    def __init__(self, graph: Graph, rules: Table[Rule], margins: Iterable[Dim]) -> None:
        super().__init__()
        self.margins = set(margins)  # The run fails if one of these is negative.
        self._rules = rules
        self._values: ChainMap[Tensor, Value] = ChainMap()
        self.results: dict[Tensor, list[Value]] = {}  # Of the nodes that have several.
        nodes = all_nodes(graph)
        graphs = [graph, *(node.op.body for node in nodes if isinstance(node.op, Loop))]
        self.uses = Counter(
            [*(y for each in graphs for y in each.outputs), *(x for node in nodes for x in node.inputs)]
        )
        self.before_products = set(nodes) - _behind_results(graphs)
        self.has_gradients = any(node.origin.backward for node in nodes)
        foreign = [node for node in nodes if node.op not in rules and node.op.kind not in (Kind.COMPOSITE, Kind.LEAF)]
        if foreign:
            listed = "; ".join(dict.fromkeys(f"{node.op.name!r} ({node.origin})" for node in foreign))
            raise ArgumentError(f"export_onnx: standard ONNX has no form of {listed}; export a function without it")

    def declare(self, tensor: Tensor, label: str, array: Any = None) -> Value:
        """An input, or with its ``array`` a variable."""
        self._values[tensor] = self.leaf(label, tensor.dtype, tensor.shape, array)
        return self._values[tensor]

    def _memos(self) -> list[ChainMap[Any, Any]]:
        return [*super()._memos(), self._values]

    def bind(self, ports: Mapping[Tensor, Value]) -> None:
        self._values.update({port: value._replace(shape=port.shape) for port, value in ports.items()})

    def value(self, tensor: Tensor) -> Value:
        return self.expand(self.compact(tensor), tensor.shape)

    def compact(self, tensor: Tensor) -> Value:
        """The value before any broadcast, for operators that broadcast by themselves."""
        outer = self.scope
        for node in nodes_behind(tensor, known=self._values):
            origin = node.origin
            self.scope = "".join(f"{part}/" for part in (origin.layer.path, "gradient" * origin.backward) if part)
            with inheriting(origin):
                self._values[node] = self._translate(node)
        self.scope = outer
        return self._values[tensor]

    def _translate(self, node: Tensor) -> Value:
        if 0 in node.shape:
            return self.constant(0, node.dtype)
        rule = expanded if node.op.kind is Kind.COMPOSITE and node.op not in self._rules else self._rules[node.op]
        result: Value | Tensor | list[Value] = node
        if any(0 in x.shape for x in node.inputs):  # Runtimes differ on empty operands, so none is left to them.
            result = node.op.expand(*node.inputs) if node.op.kind is Kind.COMPOSITE else without_empty(node)
        if result is node:
            result = rule(self, node, node.op, *node.inputs)
        if isinstance(result, list):
            self.results[node], result = result, self.absent
        if isinstance(result, Tensor):
            result = self.compact(result) if result.shape == node.shape else self.value(result)._replace(shape=None)
        return Value(result.node, node.dtype, node.shape if result.shape is None else result.shape)
