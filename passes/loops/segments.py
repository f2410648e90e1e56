"""Keeping only every k-th carry of a scan. Its gradient runs each segment again, just before it needs the values."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from staticgraph.ir.extents import typical
from staticgraph.ir.graph import AnyGraph, moved
from staticgraph.ir.tensor import Result, Tensor
from staticgraph.ops.loop import Draft, Loop, Role, role_of, with_bodies
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import Concat, narrow
from staticgraph.passes.loops.prune import prune

LEAST_STEPS = 4


class _Stretch(NamedTuple):
    """``segments`` times ``steps`` rows."""

    start: int
    segments: int
    steps: int

    def of(self, rows: Tensor) -> Tensor:
        own = narrow(rows, 0, self.start, self.segments * self.steps)
        return reshape(own, (self.segments, self.steps, *rows.shape[1:]))


def _stretches(length: int) -> list[_Stretch]:
    """With the square root of the length, the kept carries and one segment's values take about the same memory."""
    steps = math.isqrt(typical(length))
    segments, rest = divmod(length, steps)
    return [_Stretch(0, segments, steps), *([_Stretch(segments * steps, 1, rest)] if rest else [])]


def _forward_of(node: Tensor) -> Tensor | None:
    """The scan whose stacked values this gradient reads."""
    op = node.op
    if not isinstance(op, Loop) or op.limited or not node.origin.backward or typical(op.steps) < LEAST_STEPS:
        return None
    sources = [x.inputs[0] for x in op.body.of_role(Role.SLICE, node.inputs).values() if _is_stack(x)]
    others = [x for x in sources if isinstance(x.op, Loop) and not x.op.limited and x.op.reverse != op.reverse]
    return max(others, key=lambda x: x.id, default=None)


def _is_stack(x: Tensor) -> bool:
    return (
        isinstance(x.op, Result) and isinstance(loop := x.inputs[0].op, Loop) and x.op.index >= len(loop.body.carries)
    )


class _Segmented:
    """A scan as scans over segments. ``forward`` is run again in each, for the operands that ``again`` numbers."""

    def __init__(
        self, op: Loop, operands: tuple[Tensor, ...], forward: _Segmented | None, again: dict[int, int]
    ) -> None:
        self.op, self.operands = op, operands
        self.kept: dict[_Stretch, list[Tensor]] = {}  # The carries at the start of each segment.
        count, stretches = len(op.body.carries), _stretches(op.steps)
        carries, stacks = list(operands[:count]), {}
        for stretch in reversed(stretches) if op.reverse else stretches:
            draft = Draft(stretch.segments, op.reverse)
            ports, known = [draft.carry(x) for x in carries], {}
            if forward is not None:
                repeat = forward.segment(draft, stretch, [draft.slice(x) for x in forward.kept[stretch]], {})
                known = {place: Result(index)(repeat) for place, index in again.items()}
            inner = self.segment(draft, stretch, ports, known)
            draft.next.update((port, Result(index)(inner)) for index, port in enumerate(ports))
            collected = [Result(count + index)(inner) for index in range(len(op.body.collected))]
            results = draft.finish({value: value for value in collected})
            carries, self.kept[stretch] = list(map(results.last, ports)), list(map(results.stacked, ports))
            rows = stretch.segments * stretch.steps
            stacks[stretch] = [reshape(results.stacked(value), (rows, *value.shape[1:])) for value in collected]
        self.results = carries + [Concat(0)(*parts) for parts in zip(*(stacks[s] for s in stretches), strict=True)]

    def segment(self, draft: Draft, stretch: _Stretch, carries: list[Tensor], known: dict[int, Tensor]) -> Tensor:
        operands = list(carries)
        for place in range(len(carries), len(self.operands)):
            if place in known:
                operands.append(known[place])
            elif role_of(self.op.body.ports[place]) is Role.SLICE:
                operands.append(draft.slice(stretch.of(self.operands[place])))
            else:
                operands.append(draft.capture(self.operands[place]))
        return replace(self.op, length=stretch.steps)(*operands)


def segment_scans(graph: AnyGraph) -> AnyGraph:
    """For a graph whose sizes are bound."""
    forward_of = {node: forward for node in graph.nodes if (forward := _forward_of(node)) is not None}
    involved = {*forward_of, *forward_of.values()}
    segmented: dict[Tensor, _Segmented] = {}

    def build(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if isinstance(old.op, Result) and old.inputs[0] in segmented:
            return segmented[old.inputs[0]].results[old.op.index]
        if not isinstance(old.op, Loop):
            return moved(old, inputs)
        if old not in involved:
            return with_bodies(old, segment_scans)(*inputs)
        forward, again = forward_of.get(old), {}
        for place, (port, x) in enumerate(zip(old.op.body.ports, old.inputs, strict=True)):
            if isinstance(x.op, Result) and x.inputs[0] is forward and _is_stack(x) and role_of(port) is Role.SLICE:
                again[place] = x.op.index
        segmented[old] = _Segmented(old.op, inputs, None if forward is None else segmented[forward], again)
        return moved(old, inputs)

    return prune(graph.rebuild(build))
