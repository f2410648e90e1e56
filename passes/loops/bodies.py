"""Planning the body of each loop as a step of its own, whose state is the loop's ports."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.program import Program
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Result, Tensor
from staticgraph.ops.cast import Copy
from staticgraph.ops.loop import Body, Loop, Port, Role, all_nodes, role_of
from staticgraph.ops.planned_loop import Lane, PlannedLoop, SteppedLoop
from staticgraph.passes.loops.rows import batch_axes, with_rows

PlanStep = Callable[[StepGraph, Target], Program]


def plan_bodies(graph: StepGraph, target: Target, plan: PlanStep, stepped: bool) -> StepGraph:
    """With ``stepped``, Python steps through every loop, whatever the target could do."""
    if not any(isinstance(node.op, Loop) for node in graph.nodes):
        return graph

    def build(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if isinstance(old.op, Result) and isinstance(loop := inputs[0].op, Loop) and not loop.length:
            return inputs[0].inputs[old.op.index]  # Its stacks are empty, so only carries are asked for.
        if not isinstance(old.op, Loop) or not old.op.length:
            return moved(old, inputs)
        op, dense = old.op, {x: Copy()(x) for x in inputs}  # The layout drops a copy of what is dense already.
        if stepped or not target.runs_loops or any(node.op.kind is Kind.HOST for node in all_nodes(op.body)):
            planned: PlannedLoop = SteppedLoop(op, (_lane(op.body, target, plan),))
        else:
            planned = PlannedLoop(op, _lanes(op, target, plan))
        return planned(*map(dense.__getitem__, inputs))

    return graph.rebuild(build)


def _lane(body: Body, target: Target, plan: PlanStep) -> Lane:
    collected = tuple(Port(Role.COLLECT, value.shape, value.dtype)() for value in body.collected)
    updates = dict(zip(body.carries + collected, body.next_carries + body.collected, strict=True))
    return Lane(plan(StepGraph((), updates), target), body.ports, collected)


def _lanes(op: Loop, target: Target, plan: PlanStep) -> tuple[Lane, ...]:
    body = op.body
    axes = batch_axes(body) if target.threads > 1 and not op.limited else {}
    rows = next((node.dims[axis] for node, axis in axes.items()), 0)
    shared_bytes = sum(port.nbytes for port in body.ports if role_of(port) is Role.CAPTURE and port not in axes)
    flops = sum(node.op.flops(node) for node in body.nodes if node in axes and node.inputs)
    count = target.lanes(rows, shared_bytes, flops * int(op.length)) if rows else 1
    if count == 1:
        return (_lane(body, target, plan),)
    of_size = functools.cache(lambda size: _lane(with_rows(body, axes, size), target.on_one_thread(), plan))
    cuts = [rows * lane // count for lane in range(count + 1)]
    lanes = ((of_size(end - first), first) for first, end in itertools.pairwise(cuts))
    return tuple(Lane(lane.program, lane.ports, lane.collected, first) for lane, first in lanes)
