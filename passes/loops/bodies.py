"""Planning the body of each loop as a step of its own, whose state is the loop's ports.

The body's arena is the loop kernel's workspace, and its setup kernels run once before the first step. Small steps that
carry nothing are shared among the threads. The native backend runs a loop inside C. Python steps through it on the
other backends, under ``check_numerics``, and where the body holds a ``CustomOp``.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable
from dataclasses import replace

from staticgraph.ir.extents import typical
from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.program import Program
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Result, Tensor
from staticgraph.ops.loop import Body, Loop, Port, Role, all_nodes, role_of
from staticgraph.ops.planned_loop import Partition, PlannedLoop, SteppedLoop
from staticgraph.passes.loops.rows import batch_axes, with_rows

KEPT_BODIES = 256


class BodyPlanner:
    """Plans each body once. A new length changes no body, and many batch sizes cut into the same few partitions."""

    def __init__(self, plan: Callable[[StepGraph, Target, BodyPlanner], Program]) -> None:
        self._plan = plan
        self._known: dict[Hashable, Partition] = {}

    def __call__(self, body: Body, target: Target) -> Partition:
        places = {node: place for place, node in enumerate(body.nodes)}
        nodes = tuple((node.op, node.origin[1:], *map(places.__getitem__, node.inputs)) for node in body.nodes)
        key = (target.threads, nodes, len(body.carries), len(body.ports), *map(places.__getitem__, body.outputs))
        if (partition := self._known.get(key)) is None:
            collected = tuple(Port(Role.COLLECT, value.shape, value.dtype)() for value in body.collected)
            updates = dict(zip(body.carries + collected, body.next_carries + body.collected, strict=True))
            partition = Partition(self._plan(StepGraph((), updates), target, self), body.ports, collected)
            if len(self._known) == KEPT_BODIES:
                self._known.clear()
            self._known[key] = partition
        return partition


def plan_bodies(graph: StepGraph, target: Target, plan: BodyPlanner, stepped: bool) -> StepGraph:
    """With ``stepped``, Python steps through every loop, whatever the target could do."""
    if not any(isinstance(node.op, Loop) for node in graph.nodes):
        return graph

    def build(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if isinstance(old.op, Result) and isinstance(loop := inputs[0].op, Loop) and not loop.length:
            return inputs[0].inputs[old.op.index]  # Its stacks are empty, so only carries are asked for.
        if not isinstance(old.op, Loop) or not old.op.length:
            return moved(old, inputs)
        op = old.op
        if stepped or not target.runs_loops or any(node.op.kind is Kind.HOST for node in all_nodes(op.body)):
            planned: PlannedLoop = SteppedLoop(op, (plan(op.body, target),))
        else:
            planned = PlannedLoop(op, _partitions(op, target, plan))
        return planned(*inputs)

    return graph.rebuild(build)


def _partitions_of_steps(op: Loop, target: Target, plan: BodyPlanner) -> tuple[Partition, ...]:
    """Steps that carry nothing can run at once. Each partition has an arena, so that is only for small values."""
    body, length = op.body, typical(op.steps)
    shared_bytes = sum(typical(port.nbytes) for port in body.ports if role_of(port) is Role.CAPTURE)
    count = target.partitions(
        length, shared_bytes, length * sum(typical(node.op.flops(node)) for node in body.nodes if node.inputs)
    )
    if count == 1 or any(typical(node.nbytes) > target.cache_bytes for node in body.nodes if node.inputs):
        return (plan(body, target),)
    partition = plan(body, target.on_one_thread())
    return tuple(replace(partition) for _ in range(count))


def _partitions(op: Loop, target: Target, plan: BodyPlanner) -> tuple[Partition, ...]:
    body = op.body
    if not body.carries:
        return _partitions_of_steps(op, target, plan)
    axes = batch_axes(body) if target.threads > 1 and not op.limited else {}
    rows = next((node.dims[axis] for node, axis in axes.items()), 0)
    shared_bytes = sum(
        typical(port.nbytes) for port in body.ports if role_of(port) is Role.CAPTURE and port not in axes
    )
    flops = sum(typical(node.op.flops(node)) for node in body.nodes if node in axes and node.inputs)
    count = target.partitions(typical(rows), shared_bytes, flops * typical(op.steps)) if rows else 1
    if count == 1:
        return (plan(body, target),)
    of_size = functools.cache(lambda size: plan(with_rows(body, axes, size), target.on_one_thread()))
    cuts = [rows * partition // count for partition in range(count + 1)]
    return tuple(replace(of_size(end - first), first_row=first) for first, end in itertools.pairwise(cuts))
