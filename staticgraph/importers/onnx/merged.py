"""Parting the weights that PyTorch's newer exporter has merged because they were equal, as fresh gains are.

It notes on each node the call that it came from, with the names of that call's parameters. Two nodes whose calls have
no parameter in common did not share a weight.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import networkx as nx
import onnx

from staticgraph.importers.onnx.structure import Body, Node

SIGNATURE, CALL = "pkg.torch.export.ExportedProgram.graph_signature", "pkg.torch.onnx.fx_node"


def _parameters_by_output(model: onnx.ModelProto) -> dict[str, list[str]]:
    """For the first output of each node, the paths of the parameters of its call."""
    signature = "".join(entry.value for entry in model.graph.metadata_props if entry.key == SIGNATURE)
    paths = dict(re.findall(r"^(\w+): PARAMETER target='(.*)'$", signature, re.MULTILINE))
    calls = ((node, entry.value) for node in model.graph.node for entry in node.metadata_props if entry.key == CALL)
    return {
        output: [paths[name] for name in re.findall(r"%(\w+)", call) if name in paths]
        for node, call in calls
        for output in node.output[:1]
    }


def _path(node: Node, name: str, body: Body, paths: list[str]) -> str:
    """Which of its call's parameters an operand is. A call has its weight first and its bias last."""
    stored = [operand for operand in node.inputs if operand in body.arrays]
    return paths[-1] if node.operator == "Add" else paths[min(stored.index(name), len(paths) - 1)]


def with_own_weights(model: onnx.ModelProto, body: Body, weights: Collection[str]) -> tuple[Body, dict[str, str]]:
    """Each layer gets its own copy of those ``weights`` that it did not share. Also gives the source of each copy."""
    by_output = _parameters_by_output(model)
    paths = [by_output.get(next(iter(node.outputs), ""), []) for node in body.nodes]
    readers: dict[str, nx.Graph[int | str]] = defaultdict(nx.Graph)  # The places of nodes, joined by parameters.
    for place, node in enumerate(body.nodes):
        for name in node.inputs:
            if name in weights:
                readers[name].add_edges_from((place, path) for path in paths[place])
    arrays, nodes, sources = dict(body.arrays), list(body.nodes), {}
    for name, graph in readers.items():
        layers = sorted(nx.connected_components(graph), key=lambda layer: name not in layer)
        for layer in layers[1:]:
            places = sorted(place for place in layer if isinstance(place, int))
            first = body.nodes[places[0]]
            copy = _path(first, name, body, paths[places[0]])
            copy = f"{first.outputs[0]}.{name}" if copy in arrays else copy
            arrays[copy], sources[copy] = arrays[name], name
            for place in places:
                nodes[place] = replace(
                    nodes[place], inputs=tuple(copy if x == name else x for x in nodes[place].inputs)
                )
    return replace(body, nodes=tuple(nodes), arrays=arrays), sources
