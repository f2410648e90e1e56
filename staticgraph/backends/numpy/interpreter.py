"""The oracle: a graph of primitives as it is written, with one array for each node and no plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.backends.protocol import Executable
from staticgraph.ir.dtypes import Array
from staticgraph.ir.graph import Graph
from staticgraph.ir.tensor import Tensor
from staticgraph.ir.variable import Variable
from staticgraph.ops.leaves import Input


def evaluate(graph: Graph, inputs: Mapping[str, Array]) -> list[Array]:
    values: dict[Tensor, Array] = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if isinstance(node.op, Input):
                values[node] = inputs[node.op.label]
            elif isinstance(node, Variable):
                values[node] = node.host()
            else:
                values[node] = np.asarray(node.op.reference(*(values[x] for x in node.inputs)))
    return [np.array(values[output], output.dtype, order="C") for output in graph.outputs]


class Interpreter(Executable):
    """The last outputs of ``graph`` are the next values of ``updated``."""

    def __init__(self, graph: Graph, input_names: Sequence[str], updated: Sequence[Variable]) -> None:
        self.graph, self.input_names, self.updated = graph, input_names, updated

    def run(self, inputs: Sequence[Any], setup: bool) -> list[Any]:
        results = evaluate(self.graph, dict(zip(self.input_names, inputs, strict=True)))
        for variable in reversed(self.updated):
            variable.host()[...] = results.pop()
        return results
