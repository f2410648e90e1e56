"""The passes, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from staticgraph.errors import MemoryLimitError
from staticgraph.ir.graph import Graph
from staticgraph.ir.program import Program
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Tensor
from staticgraph.passes.bufferize import bufferize
from staticgraph.passes.fold_norm import fold_normalization
from staticgraph.passes.fuse import fuse, unfused
from staticgraph.passes.groups import Group
from staticgraph.passes.hoist import hoist
from staticgraph.passes.layout import assign_layouts
from staticgraph.passes.memory import blocks_of, live_profile, plan_memory
from staticgraph.passes.rematerialize import rematerialize
from staticgraph.passes.schedule import schedule
from staticgraph.passes.simplify import simplify, without_empty
from staticgraph.passes.specialize import expand, specialize
from staticgraph.passes.verify import verify

# Budgets to try under a memory limit, as shares of the unlimited need. They do not depend on the limit,
# so the least peak among them is a limit that can be met.
BUDGETS = tuple(0.96**step for step in range(56))


@dataclass(frozen=True)
class Limit:
    """``peak_bytes`` may be at most ``nbytes``. ``outside`` counts what a program holds beside its arena."""

    nbytes: int
    outside: Callable[[Program], int]


def lower_graph(graph: Graph, updated: Sequence[Tensor], target: Target, optimize: bool) -> Graph:
    """From a graph with bound sizes to the target's primitives."""
    steps: list[Callable[[Graph], Graph]]
    if optimize:
        steps = [
            functools.partial(fold_normalization, updated=set(updated)),  # Before it is expanded out of sight.
            expand,
            simplify,
            target.lower,  # After simplify, so that it sees no empty or dead operator.
            simplify,  # Layers that share weights then share their packed form.
        ]
    else:
        steps = [expand, lambda graph: graph.rewrite(without_empty), target.lower]
    return functools.reduce(lambda graph, step: step(graph), steps, graph)


def make_program(
    graph: Graph,
    updated: Sequence[Tensor],
    sizes: Mapping[str, int],
    target: Target,
    *,
    optimize: bool = True,
    reuse: bool = True,
    limit: Limit | None = None,
) -> Program:
    """The last outputs of ``graph`` are the next values of ``updated``; the others are results.

    Without ``optimize`` each node is a kernel, and state changes last. Without ``reuse`` each has its own memory.
    """
    count = len(graph.outputs) - len(updated)
    graph = lower_graph(specialize(graph, sizes), updated, target, optimize)
    pairs = zip(updated, graph.outputs[count:], strict=True)
    changed = {variable: value for variable, value in pairs if value is not variable and variable.count}
    graph, places = assign_layouts(Graph([*graph.outputs[:count], *changed.values()]), count, target)
    results, updates = graph.outputs[:count], dict(zip(changed, graph.outputs[count:], strict=True))

    def buffered(setup: Sequence[Group], step: Sequence[Group]) -> Program:
        return bufferize(setup, step, places, results, updates, target, in_place=optimize)

    groups = fuse(graph, places, target) if optimize else unfused(graph)
    setup, step = hoist(groups, places, graph.outputs, updates) if optimize else ([], groups)
    program = plan_memory(buffered(setup, schedule(step, places, results, updates) if optimize else step), reuse)

    def leaner() -> Iterator[Program]:
        order = schedule(groups, places, results, updates) if optimize else groups
        plain = buffered([], order)
        yield plain
        scratch = {g: k.workspace.nbytes if k.workspace else 0 for g, k in zip(order, plain.kernels, strict=False)}
        kept = {places[result].base for result in results}
        need = max(live_profile(blocks_of(plain)))
        for share in BUDGETS if reuse else ():
            repeated = rematerialize(order, places, kept, set(updates.values()), scratch, int(need * share))
            if repeated is None:
                return
            yield buffered([], repeated)

    if limit is not None and program.arena_bytes + limit.outside(program) > limit.nbytes:
        program = _within(limit, program, leaner(), reuse)
    verify(program)
    return program


def _within(limit: Limit, unlimited: Program, candidates: Iterator[Program], reuse: bool) -> Program:
    """The first candidate that fits, since they come with the least recomputation first."""
    bounds: list[tuple[int, int, int, Program]] = []
    for candidate in candidates:
        outside = limit.outside(candidate)
        bounds.append((max(live_profile(blocks_of(candidate))) + outside, len(bounds), outside, candidate))
        if bounds[-1][0] <= limit.nbytes:
            program = plan_memory(candidate, reuse)
            if program.arena_bytes + outside <= limit.nbytes:
                return program
    required = unlimited.arena_bytes + limit.outside(unlimited)
    for bound, _, outside, candidate in sorted(bounds)[:4]:
        if bound < required:
            required = min(required, plan_memory(candidate, reuse).arena_bytes + outside)
    raise MemoryLimitError(
        f"memory_limit={limit.nbytes} is too low even with recomputation; memory_limit={required} can be met", required
    )
