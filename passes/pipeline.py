"""The passes, in order."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from staticgraph.ir.graph import Graph
from staticgraph.ir.program import Program
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Tensor
from staticgraph.passes.bufferize import bufferize
from staticgraph.passes.fold_norm import fold_normalization
from staticgraph.passes.fuse import fuse, unfused
from staticgraph.passes.groups import Group
from staticgraph.passes.hoist import hoist, steady_nodes
from staticgraph.passes.layout import assign_layouts
from staticgraph.passes.limit import Limit, within
from staticgraph.passes.lookups import multiply_tables
from staticgraph.passes.memory import plan_memory
from staticgraph.passes.rematerialize import rematerialize
from staticgraph.passes.schedule import schedule
from staticgraph.passes.simplify import simplify, without_empty
from staticgraph.passes.specialize import expand, specialize
from staticgraph.passes.verify import verify

__all__ = ["Limit", "lower_graph", "make_program"]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes many objects and next to no cycles, so looking for cycles meanwhile only costs time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _lookups(target: Target, graph: Graph) -> Graph:
    """Simplified again, so that the gradients of a table and of its weights share one scatter."""
    changed = multiply_tables(graph) if target.scatters_fast else graph
    return graph if changed is graph else simplify(changed)


def _lower(target: Target, updated: Sequence[Tensor], graph: Graph) -> Graph:
    """Simplified again, so that layers that share weights share their packed form."""
    lowered = target.lower(graph, steady_nodes(graph, set(updated)))
    return graph if lowered is graph else simplify(lowered)


def lower_graph(graph: Graph, updated: Sequence[Tensor], target: Target, optimize: bool) -> Graph:
    """From a graph with bound sizes to the target's primitives."""
    steps: list[Callable[[Graph], Graph]]
    if optimize:
        steps = [
            functools.partial(fold_normalization, updated=set(updated)),  # Before it is expanded out of sight.
            expand,
            simplify,
            functools.partial(_lookups, target),
            functools.partial(_lower, target, updated),  # After simplify, so that it sees no empty or dead operator.
        ]
    else:
        steps = [expand, lambda graph: graph.rewrite(without_empty), lambda graph: target.lower(graph, ())]
    return functools.reduce(lambda graph, step: step(graph), steps, graph)


@_collector_paused()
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

    if limit is not None and limit.peak(program) > limit.nbytes:
        order = schedule(groups, places, results, updates) if optimize else groups  # Nothing stays hoisted.
        plain = buffered([], order)
        scratch = {g: k.workspace.nbytes if k.workspace else 0 for g, k in zip(order, plain.kernels, strict=False)}
        kept = {places[result].base for result in results}
        repeat = functools.partial(rematerialize, order, places, kept, set(updates.values()), scratch)
        program = within(limit, program, plain, repeat, functools.partial(buffered, []), reuse)
    verify(program)
    return program
