"""Dropping the results, carries and operands of loops that nothing uses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from staticgraph.ir.graph import AnyGraph, Graph, moved, nodes_behind
from staticgraph.ir.origin import inheriting
from staticgraph.ir.tensor import Result, Tensor
from staticgraph.ops.loop import Body, Loop


class _Kept(NamedTuple):
    op: Loop
    operands: list[int]
    results: dict[int, int]  # The new number of each.


def prune(graph: AnyGraph) -> AnyGraph:
    if not any(isinstance(node.op, Loop) for node in graph.nodes):
        return graph
    return graph.with_outputs(_pruned(graph.outputs))


def _pruned(outputs: Sequence[Tensor]) -> list[Tensor]:
    nodes, live = nodes_behind(*outputs), set(outputs)
    used: dict[Tensor, set[int]] = defaultdict(set)
    loops: dict[Tensor, _Kept] = {}
    for node in reversed(nodes):  # A backward loop comes first, and tells what its forward loop must stack.
        if node not in live:
            continue
        if isinstance(node.op, Result):
            used[node.inputs[0]].add(node.op.index)
        if isinstance(node.op, Loop):
            loops[node] = _keep(node.op, used[node])
        live.update(_operands(node, loops))
    new: dict[Tensor, Tensor] = {}
    for node in filter(live.__contains__, nodes):
        operands = tuple(new[x] for x in _operands(node, loops))
        with inheriting(node.origin):
            if node in loops:
                new[node] = loops[node].op(*operands)
            elif isinstance(node.op, Result) and node.inputs[0] in loops:
                new[node] = Result(loops[node.inputs[0]].results[node.op.index])(*operands)
            else:
                new[node] = moved(node, operands)
    return [new[output] for output in outputs]


def _operands(node: Tensor, loops: dict[Tensor, _Kept]) -> Iterable[Tensor]:
    return (node.inputs[place] for place in loops[node].operands) if node in loops else node.inputs


def _keep(op: Loop, used: set[int]) -> _Kept:
    body, count = op.body, len(op.body.carries)
    stacked = {index: body.collected[index - count] for index in sorted(used) if index >= count}
    collected = list(dict.fromkeys(stacked.values()))
    carries = [index for index in range(count) if index in used or (op.limited and not index)]
    while True:  # A carry that is kept may need others.
        outputs = _pruned([*(body.next_carries[index] for index in carries), *collected])
        reached = set(Graph(outputs).nodes)
        needed = [index for index in range(count) if index in carries or body.carries[index] in reached]
        if needed == carries:
            break
        carries = needed
    operands = carries + [place for place in range(count, len(body.ports)) if body.ports[place] in reached]
    kept = Body((body.ports[place] for place in operands), outputs[: len(carries)], outputs[len(carries) :])
    results = {index: place for place, index in enumerate(carries)}
    results |= {index: len(carries) + collected.index(value) for index, value in stacked.items()}
    return _Kept(replace(op, body=kept), operands, results)
