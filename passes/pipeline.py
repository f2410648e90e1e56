"""The passes, in order."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from staticgraph.errors import MemoryLimitError
from staticgraph.ir.extents import NeedsExactSizes, typical
from staticgraph.ir.graph import StepGraph
from staticgraph.ir.program import Program
from staticgraph.ir.target import Target
from staticgraph.ops.loop import Loop
from staticgraph.ops.precision import round_operands
from staticgraph.passes.loops.blocks import run_chains_in_blocks, run_in_blocks
from staticgraph.passes.loops.bodies import BodyPlanner, plan_bodies
from staticgraph.passes.loops.motion import move_products
from staticgraph.passes.loops.prune import prune
from staticgraph.passes.loops.rare_updates import skip_rare_updates
from staticgraph.passes.loops.segments import segment_scans
from staticgraph.passes.planning.bufferize import bufferize
from staticgraph.passes.planning.fuse import fuse, unfused
from staticgraph.passes.planning.groups import Group
from staticgraph.passes.planning.hoist import hoist, with_hoisted
from staticgraph.passes.planning.layout import Places, assign_layouts, in_state
from staticgraph.passes.planning.limit import Limit, within
from staticgraph.passes.planning.memory import plan_memory
from staticgraph.passes.planning.pause import with_pause
from staticgraph.passes.planning.rematerialize import rematerialize
from staticgraph.passes.planning.schedule import schedule
from staticgraph.passes.rewrites.attention import find_attention
from staticgraph.passes.rewrites.byte_tables import tabulate_byte_functions
from staticgraph.passes.rewrites.fold_norm import fold_normalization
from staticgraph.passes.rewrites.int8_weights import dequantize_in_bodies, quantize_weights, spare_loss_gradients
from staticgraph.passes.rewrites.invariants import invariant_nodes
from staticgraph.passes.rewrites.lookups import multiply_tables
from staticgraph.passes.rewrites.row_updates import update_rows
from staticgraph.passes.rewrites.simplify import simplify, without_empty
from staticgraph.passes.rewrites.specialize import expand, specialize
from staticgraph.passes.rewrites.widen_last import widen_last
from staticgraph.passes.verify import verify

__all__ = ["Limit", "Options", "Pipeline", "collector_paused"]

Rewrite = Callable[[StepGraph], StepGraph]


@dataclass(frozen=True)
class Options:
    target: Target
    optimize: bool = True  # Without it each node is a kernel, and state changes last.
    reuse: bool = True  # Without it each value has its own memory.
    stepped: bool = False  # Python steps through every loop, to look at the values inside.
    is_body: bool = False  # Of a loop. Its setup runs each time that the loop does.


@contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes many objects and next to no cycles, so looking for cycles meanwhile only costs time."""
    if not gc.isenabled():  # The user has turned it off, or another thread, which will turn it on again.
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


class Pipeline:
    """Plans one graph, for one target and any sizes. What does not depend on them is done once."""

    def __init__(self, graph: StepGraph, options: Options) -> None:
        self._given, self._options = graph, options
        self._bodies = BodyPlanner(
            lambda body, target, bodies: _plan(body, replace(options, target=target, is_body=True), bodies)
        )
        self._has_loops = any(isinstance(node.op, Loop) for node in graph.nodes)

    @functools.cached_property
    def as_written(self) -> StepGraph:
        return prune(self._given)

    @functools.cached_property
    def _fastest(self) -> StepGraph:
        return prune(move_products(self._given))

    def _forms(self, sizes: Mapping[str, int]) -> Iterator[StepGraph]:
        """The graph with its sizes bound, from the fastest form of its loops to the one that needs least memory."""
        yield specialize(self._fastest if self._options.optimize else self.as_written, sizes)
        if self._options.optimize and self._has_loops:
            yield (as_written := specialize(self.as_written, sizes))
            yield segment_scans(as_written)

    def for_the_oracle(self, sizes: Mapping[str, int]) -> StepGraph:
        """Primitives as they were written, which round what a lower precision lets any backend round."""
        graph, precision = expand(specialize(self.as_written, sizes)), self._options.target.lowest_precision
        if precision == "int8":
            graph = dequantize_in_bodies(spare_loss_gradients(quantize_weights(graph)))
        return graph if precision == "float32" else round_operands(graph, precision)

    @collector_paused()
    def program(self, sizes: Mapping[str, int], limit: Limit | None = None) -> Program:
        """``sizes`` may be extents."""
        refusals = []
        for graph in self._forms(sizes):
            try:
                return _plan(graph, self._options, self._bodies, limit)
            except MemoryLimitError as refusal:
                refusals.append(refusal)
        raise min(refusals, key=lambda refusal: refusal.required_bytes)


def _plan(graph: StepGraph, options: Options, bodies: BodyPlanner, limit: Limit | None = None) -> Program:
    for rewrite in _rewrites(options, bodies):
        graph = rewrite(graph)
    graph, places = assign_layouts(graph, options.target)
    groups = fuse(graph, places, options.target) if options.optimize else unfused(graph)
    setup, step = hoist(groups, graph, places, options.is_body) if options.optimize else ([], groups)
    step = schedule(step, graph, places) if options.optimize else step
    program = bufferize(setup, step, graph, places, options.target, in_place=options.optimize)
    program = plan_memory(program if options.is_body else with_hoisted(program), options.reuse)
    if limit is not None and not limit.allows(program):
        if not limit.recomputes:
            raise NeedsExactSizes
        program = _recompute(program, groups, graph, places, options, limit)
        if not limit.allows(program):
            raise NeedsExactSizes
    verify(program)
    return with_pause(program)


def _rewrites(options: Options, bodies: BodyPlanner) -> list[Rewrite]:
    """From a graph with bound sizes to the target's primitives."""
    target = options.target
    loops = functools.partial(plan_bodies, target=target, plan=bodies, stepped=options.stepped)
    is_int8 = target.lowest_precision == "int8"
    quantize = [quantize_weights] if is_int8 and not options.is_body else []
    into_bodies = [dequantize_in_bodies] if is_int8 else []
    spare = [spare_loss_gradients] if is_int8 else []
    if not options.optimize:
        return [
            expand,
            *quantize,
            *spare,
            *into_bodies,
            lambda graph: graph.rewrite(without_empty),
            lambda graph: target.lower(loops(graph), ()),
            _changes_only,
        ]
    return [
        fold_normalization,  # These two look for composites, before those are expanded out of sight.
        find_attention,
        functools.partial(expand, keeps=target.keeps),
        simplify,
        _and_simplify(tabulate_byte_functions),
        *map(_and_simplify, quantize),
        *spare,
        # Simplified again, the gradients of a table and of its weights share one scatter.
        *([_and_simplify(multiply_tables)] if target.scatters_fast else []),
        _and_simplify(update_rows),
        _and_simplify(run_in_blocks),
        *([] if options.stepped else [_and_simplify(functools.partial(run_chains_in_blocks, target=target))]),
        # A loop that Python steps through may not write state.
        *([skip_rare_updates] if target.runs_loops and not options.stepped else []),
        *into_bodies,
        loops,
        # It sees no empty or dead operator. Simplified again, layers that share weights share their packed form.
        _and_simplify(lambda graph: target.lower(graph, invariant_nodes(graph))),
        functools.partial(widen_last, target=target),  # After `simplify`, which would cast before it broadcasts.
        _changes_only,
    ]


def _and_simplify(rewrite: Rewrite) -> Rewrite:
    def both(graph: StepGraph) -> StepGraph:
        rewritten = rewrite(graph)
        return graph if rewritten is graph else simplify(rewritten)

    return both


def _changes_only(graph: StepGraph) -> StepGraph:
    updates = {state: value for state, value in graph.updates.items() if value is not state and state.count}
    return graph if len(updates) == len(graph.updates) else StepGraph(graph.results, updates)


def _recompute(
    unlimited: Program, groups: list[Group], graph: StepGraph, places: Places, options: Options, limit: Limit
) -> Program:
    """The program that meets the limit with the least work. Nothing stays hoisted in it."""

    def buffered(order: Sequence[Group]) -> Program:
        return bufferize([], order, graph, places, options.target, in_place=options.optimize)

    order = schedule(groups, graph, places) if options.optimize else groups
    plain = buffered(order)
    scratch = {g: typical(k.workspace.nbytes) if k.workspace else 0 for g, k in zip(order, plain.kernels, strict=False)}
    kept = {places[result].base for result in graph.results}
    repeat = functools.partial(rematerialize, order, places, kept, in_state(graph), scratch)
    return within(limit, unlimited, plain, repeat, buffered, options.reuse)
