"""What each buffer of the arena holds, and when, in the user's terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from staticgraph.files.text import format_shape
from staticgraph.ir.program import Buffer
from staticgraph.ir.tensor import Tensor
from staticgraph.passes.planning.memory import live_ranges
from staticgraph.reports.facts import PlanFacts
from staticgraph.reports.kernels import written_as

MEANINGS = {
    "input": "input",
    "setup": "kept between calls",
    "forward": "forward value",
    "recompute": "recomputed value",
    "backward": "gradient",
    "update": "next state",
    "scratch": "kernel scratch",
}


class Content(NamedTuple):
    """One value in a buffer. A buffer that is reused in place holds several in turn."""

    buffer: Buffer
    kind: str  # A key of MEANINGS.
    node: Tensor | None
    kernels: range

    @property
    def label(self) -> str:
        if self.node is None:
            return "scratch"
        return self.node.name or " in layer ".join(filter(None, (written_as(self.node), self.node.origin.layer.path)))

    @property
    def details(self) -> list[str]:
        node = self.node
        return [] if node is None else [f"{node.dtype} {format_shape(node.dims)}, {node.origin.source}"]


def contents(plan: PlanFacts) -> Iterator[Content]:
    program = plan.program
    held: dict[Buffer, list[tuple[int, str, Tensor | None]]] = {buffer: [] for buffer in program.offsets}
    for node, access in program.inputs.items():
        held[access.buffer].append((0, "input", node))
    for index, (kernel, info) in enumerate(zip(program.kernels, plan.kernels, strict=True)):
        if kernel.workspace is not None:
            held[kernel.workspace].append((index, "scratch", None))
        for node, access in kernel.writes.items():
            stages = held.get(access.buffer)
            if stages is not None and (not stages or stages[-1][1] != info.phase):
                stages.append((index, info.phase, node))
    ranges = live_ranges(program)
    for buffer, stages in held.items():
        ends = [*(first for first, _, _ in stages[1:]), ranges[buffer][1] + 1]
        for (first, kind, value), end in zip(stages, ends, strict=False):
            yield Content(buffer, kind, value, range(first, end))
