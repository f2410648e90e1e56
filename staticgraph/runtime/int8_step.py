"""A step that holds only the int8 form of its frozen weights, as it is shipped."""

from __future__ import annotations

from dataclasses import replace

from staticgraph.ir.graph import Graph, evaluate, nodes_behind
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.quantized import Quantized
from staticgraph.passes.rewrites.int8_weights import quantize_weights
from staticgraph.passes.rewrites.specialize import expand
from staticgraph.runtime.state import Variable
from staticgraph.runtime.step import Step


def with_int8_state(step: Step) -> Step:
    """A weight ``w`` becomes the state ``w.int8`` and ``w.scale``, with the values that it has now."""
    names = {variable: name for name, variable in step.state.items()}

    def store(weight: Tensor, quantized: Quantized) -> Quantized:
        assert quantized.scale is not None
        graph = expand(Graph([quantized.values, quantized.scale]))
        values = evaluate(graph, {node: node.value for node in graph.nodes if isinstance(node, Variable)})
        stem = next(names[node] for node in nodes_behind(weight) if isinstance(node, Variable))
        while {f"{stem}.int8", f"{stem}.scale"} & set(names.values()):
            stem += "_"
        whole, scale = (
            Variable(values[x].copy(), f"{stem}.{end}") for x, end in zip(graph.outputs, ("int8", "scale"), strict=True)
        )
        names.update({whole: f"{stem}.int8", scale: f"{stem}.scale"})
        return Quantized(whole, scale)

    graph = quantize_weights(step.graph, store)
    used = {*graph.nodes, *graph.updates}
    return replace(step, graph=graph, state={name: variable for variable, name in names.items() if variable in used})
