"""The oracle: a graph of primitives as it is written, with one array for each node and no plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.backends.protocol import Executable
from staticgraph.backends.storage import Stored, copy_all
from staticgraph.ir.graph import StepGraph, evaluate
from staticgraph.ops.leaves import Input


class Interpreter(Executable):
    def __init__(self, graph: StepGraph, input_names: Sequence[str]) -> None:
        self.graph, self.input_names = graph, input_names

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        graph, by_name = self.graph, dict(zip(self.input_names, inputs, strict=True))
        known = {node: by_name[node.op.label] for node in graph.nodes if isinstance(node.op, Input)}
        values = evaluate(graph, known | {node: node.host() for node in graph.nodes if isinstance(node, Stored)})
        copies = [np.array(values[output], output.dtype, order="C") for output in graph.outputs]
        copy_all([variable.host() for variable in graph.updates], copies[len(graph.results) :])
        return copies[: len(graph.results)]
