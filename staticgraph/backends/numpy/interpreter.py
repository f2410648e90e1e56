"""The oracle: a graph of primitives as it is written, with one array for each node and no plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.backends.protocol import Executable
from staticgraph.backends.storage import Stored, copy_all
from staticgraph.ir.dtypes import Array
from staticgraph.ir.graph import Graph, StepGraph
from staticgraph.ir.tensor import Several, Tensor
from staticgraph.ops.leaves import Input


def evaluate(graph: Graph, inputs: Mapping[str, Array]) -> list[Array]:
    values: dict[Tensor, Array] = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if isinstance(node.op, Input):
                values[node] = inputs[node.op.label]
            elif isinstance(node, Stored):
                values[node] = node.host()
            else:
                value = node.op.reference(*(values[x] for x in node.inputs))
                values[node] = value if isinstance(node.op, Several) else np.asarray(value)
    return [np.array(values[output], output.dtype, order="C") for output in graph.outputs]


class Interpreter(Executable):
    def __init__(self, graph: StepGraph, input_names: Sequence[str]) -> None:
        self.graph, self.input_names = graph, input_names

    def run(self, inputs: Sequence[Any], setup: bool) -> list[Any]:
        values, count = evaluate(self.graph, dict(zip(self.input_names, inputs, strict=True))), len(self.graph.results)
        copy_all([variable.host() for variable in self.graph.updates], values[count:])
        return values[:count]
