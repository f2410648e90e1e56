"""The programs that are exported, and the reasons why there may be none.

Unlike a function, an export plans all its sizes as one range, so that its source stays small. Only where the graph or
a kernel behaves differently, as it may at a size of 1, does a part of that range get a plan of its own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from staticgraph.backends.native.attention import BlockedAttention
from staticgraph.backends.native.backend import host_cpu
from staticgraph.backends.native.microkernels import FAST_BFLOAT16
from staticgraph.backends.native.target import NativeTarget
from staticgraph.errors import ArgumentError, MemoryLimitError, ShapeError
from staticgraph.exporters.c_export.footprint import Footprint, constants_of
from staticgraph.exporters.c_export.frozen import FlashTarget, with_constants
from staticgraph.exporters.c_export.printed import Needs, Printed, needs_of, print_plan
from staticgraph.exporters.c_export.processors import Processor
from staticgraph.exporters.c_export.saved import SavedState
from staticgraph.ir.extents import Bounds, NeedsExactSizes, Values
from staticgraph.ir.program import Kernel, Program
from staticgraph.ir.sizes import Binding, product
from staticgraph.ir.tensor import Kind
from staticgraph.ops.attention import score_shape
from staticgraph.ops.planned_loop import all_kernels, loop_of
from staticgraph.ops.shaping import ints
from staticgraph.passes.rewrites.int8_weights import quantize_weights
from staticgraph.runtime.attempts import RangePlan
from staticgraph.runtime.coverage import covering, highest_values
from staticgraph.runtime.function import Function
from staticgraph.runtime.int8_step import with_int8_state
from staticgraph.runtime.planner import REFUSALS, Planner, Sizes
from staticgraph.runtime.ranges import is_one_size

MOST_STATIC_BYTES = 2**31 - 2**26  # What a linker can address in the usual code model, less room for the code.
MOST_INDEX = 2**31 - 2**16  # With 32 bits, less room for a loop to step past its end.


@dataclass(frozen=True)
class Export:
    processor: Processor
    target: NativeTarget
    bounds: Bounds
    largest: Sizes  # That the graph takes.
    plans: list[Printed]
    needs: Needs  # Of all plans, at all sizes.
    saved: SavedState
    footprint: Footprint | None  # Of portable C.

    @property
    def threads(self) -> int:
        return max(plan.image.threads for plan in self.plans)


class _Planner(Planner):
    NARROWING = (NeedsExactSizes, *REFUSALS)
    MOST_PLANS = 64
    CAN_STEP = False

    def __init__(self, function: Function, processor: Processor, bounds: Bounds, limit: int | None) -> None:
        step, portable = function.step, processor.is_portable
        if function.options.precision == "int8":  # Portable C folds the rounding, and its checkpoints keep their names.
            step = replace(step, graph=quantize_weights(step.graph)) if portable else with_int8_state(step)
        threads = function.threads if processor.has_threads else 1
        options = replace(function.options, threads=threads, memory_limit=limit)
        cpu = processor.cpu or host_cpu().without(FAST_BFLOAT16, "avxvnni", "dotprod")  # It cannot check for these.
        self.native = (FlashTarget if portable else NativeTarget)(options, cpu)
        frozen = step.frozen if portable else {}
        self.saved = SavedState(step, frozen)
        if frozen:
            step = replace(step, graph=with_constants(step.graph, {x: self.saved.values[x] for x in frozen.values()}))
        super().__init__(step, self.native, options)
        self.processor, self.bounds = processor, bounds
        self.reserved_bytes = 0  # For what the other plans of the export take.

    def ranges(self, sizes: Sizes) -> list[Bounds]:
        return [self.bounds]

    def pieces(self, wanted: Bounds) -> Iterator[Bounds]:
        yield wanted

    def input_bytes(self, sizes: Mapping[str, int]) -> list[int]:
        value_of = Binding(sizes)
        return [value_of(product(x.shape)) * x.dtype.itemsize for x in self.step.inputs]

    def _print(self, program: Program) -> Printed:
        return print_plan(program, self.native, self.step.inputs, literal=is_one_size(self.bounds))

    def outside(self, sizes: Mapping[str, int], program: Program) -> dict[str, int]:
        _check_for_python(program)
        if not self.processor.is_portable or self.options.memory_limit is None:
            return super().outside(sizes, program)
        plan = self._print(replace(program, offsets=defaultdict(int)))
        footprint = Footprint([plan], needs_of(plan, self.input_bytes(sizes)), self.native, self.saved)
        return footprint.beside_arena | {"other plans": self.reserved_bytes}

    def export(self) -> Export:
        done: dict[RangePlan, tuple[Printed, Needs]] = {}
        # Printing may add guards, and so leave some sizes to another plan.
        while True:
            covered = covering(self, self.bounds, "export_c")
            if not (new := [own for own in covered if own.plan not in done]):
                break
            done |= {plan: self._printed(plan, sizes) for plan, sizes in new}
        plans = [printed for printed, _ in done.values()]
        needs = Needs.together([needs for _, needs in done.values()])
        portable = self.processor.is_portable
        constants = sum(len(own.data) for own in set().union(*(constants_of(plan.program) for plan in plans)))
        arrays = self.saved.nbytes + portable * self.saved.embedded_bytes + constants + sum(needs.arguments)
        _check_static_bytes(needs.arena_and_hoisted + self.native.threads * needs.scratch_pitch + arrays)
        footprint = Footprint(plans, needs, self.native, self.saved) if portable else None
        return Export(self.processor, self.native, self.bounds, covered[0].largest, plans, needs, self.saved, footprint)

    def _printed(self, plan: RangePlan, sizes: Sizes) -> tuple[Printed, Needs]:
        assert plan.range is not None
        with plan.range.anchored(sizes):
            printed = self._print(plan.program)
            needs = needs_of(printed, self.input_bytes(plan.range.sizes))
            # The guards that this adds refuse a size that was not tried, and that needs more than all which were.
            needs = needs.at_most(highest_values(plan.formulas, self.bounds))
            if not is_one_size(self.bounds):
                printed = printed._replace(formulas=plan.formulas.only_for(()))
            if self.processor.may_have_32_bits:
                counts = {kernel: list(_counts(kernel)) for kernel in all_kernels(plan.program)}
                _check_indices(counts, printed, highest_values(plan.formulas, self.bounds), self.processor)
        return printed, needs


def plan_export(function: Function, processor: Processor, bounds: Bounds, limit: int | None) -> Export:
    _check_static_bytes(sum(variable.nbytes for variable in function.step.state.values()))
    planner = _Planner(function, processor, bounds, limit)
    if limit is not None and processor.is_portable and not is_one_size(bounds):
        unlimited = _Planner(function, processor, bounds, None).export()
        assert unlimited.footprint is not None
        if sum(unlimited.footprint.ram.values()) <= limit:
            return unlimited
        # Twice as much, since a plan that recomputes has longer tables.
        planner.reserved_bytes = 2 * unlimited.footprint.for_other_sizes
    export = planner.export()
    if limit is not None and export.footprint is not None and (ram := sum(export.footprint.ram.values())) > limit:
        raise MemoryLimitError(f"export_c: memory_limit={limit} is too low for these ranges, which take {ram}", ram)
    return export


def _check_for_python(program: Program) -> None:
    nodes = (node for kernel in all_kernels(program) if loop_of(kernel) is None for node in kernel.nodes)
    if in_python := sorted({f"{node.op.name} ({node.origin})" for node in nodes if node.op.kind is Kind.HOST}):
        raise ArgumentError(f"export_c: these operators run in Python, so they have no C: {', '.join(in_python)}")


def _check_static_bytes(needed: int) -> None:
    if needed > MOST_STATIC_BYTES:
        advice = f"expected at most {MOST_STATIC_BYTES}; use smaller sizes, or set memory_limit"
        raise MemoryLimitError(f"export_c: got {needed} bytes of static memory with the arguments, {advice}", needed)


def _counts(kernel: Kernel) -> Iterator[int]:
    """What its indices run through. That may be far more than lies in memory."""
    yield from (node.count for node in kernel.nodes)
    yield from (math.prod(access.shape) for access in kernel.reads.values())
    if kernel.anchor is not None and isinstance(kernel.anchor.op, BlockedAttention) and kernel.anchor.op.formulas:
        yield math.prod(ints(score_shape(*kernel.anchor.inputs[1:3])))
    if (loop := loop_of(kernel)) is not None:
        yield loop.loop.steps


def _check_indices(counts: Mapping[Kernel, list[int]], plan: Printed, highest: Values, processor: Processor) -> None:
    advice = f"expected at most {MOST_INDEX}, since indices may have 32 bits with processor={processor.name!r}"
    for kernel, own in counts.items():
        if (count := max(map(highest, own))) > MOST_INDEX:
            node = kernel.anchor or kernel.nodes[-1]
            raise ShapeError(f"export_c: {node.op.name} ({node.origin}) counts to {count}, {advice}")
    if (largest := max((abs(highest(word)) for word in plan.image.words), default=0)) > MOST_INDEX:
        raise ShapeError(f"export_c: got a size or a stride of {largest}, {advice}")
