"""A step's plans for one target: one for each range of sizes, made when a size in it is first asked for.

The passes first try the whole range. If they need the numbers themselves, or if the graph refuses the sizes, they run
again for just those sizes. The failed attempt is kept with its guards, so that similar sizes do not repeat it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import ClassVar, TypeAlias

from staticgraph import progress
from staticgraph.backends.options import CompileOptions
from staticgraph.backends.stepper import has_stepped_loops
from staticgraph.errors import BoundsError, DTypeError, MemoryLimitError, ShapeError
from staticgraph.ir.extents import Bounds, NeedsExactSizes, SamplesChanged, SizeRange, Values, known, largest
from staticgraph.ir.program import Program
from staticgraph.ir.sizes import Binding, plain_name, product
from staticgraph.ir.target import Target
from staticgraph.ops.binding import Binder
from staticgraph.ops.leaves import Constant
from staticgraph.ops.loop import Loop
from staticgraph.ops.planned_loop import all_kernels, loop_of
from staticgraph.passes.pipeline import Limit, Options, Pipeline
from staticgraph.runtime.attempts import Attempt, RangePlan
from staticgraph.runtime.plan_cache import PlanCache
from staticgraph.runtime.ranges import PARTS, is_one_size, range_of, ranges_over
from staticgraph.runtime.step import Step

KEPT_BYTES = 256 << 20  # For the plans of one function. They share one arena, which is not counted here.
NODE_BYTES = 2000  # About what a node takes in a plan, with its accesses and its part of the loaded code.
REFUSALS = (ShapeError, BoundsError, DTypeError)

Sizes: TypeAlias = tuple[int, ...]  # In the order of the step's names.


def memory_outside(step: Step, target: Target, sizes: Mapping[str, int], program: Program) -> dict[str, int]:
    """The parts of the peak that are not in the arena."""
    kernels = [kernel for kernel in all_kernels(program) if loop_of(kernel) is None]
    homes = {buffer.home for kernel in all_kernels(program) for buffer in kernel.buffers() if buffer.home is not None}
    value_of = Binding(sizes)
    return {
        "state": sum(variable.nbytes for variable in step.state.values()),
        "constants": sum(home.nbytes for home in homes if isinstance(home.op, Constant)),
        "inputs": sum(value_of(product(x.shape)) * x.dtype.itemsize for x in step.inputs),
        "outputs": sum(node.nbytes for node, _ in program.outputs),
        "scratch": target.scratch_bytes(program),
        "temporaries": largest(map(target.transient_bytes, kernels)),
    }


def _kept_bytes(program: Program, outside: Mapping[str, int]) -> int:
    nodes = sum(len(kernel.nodes) + len(kernel.reads) for kernel in all_kernels(program))
    return NODE_BYTES * (1 + nodes) + outside.get("constants", 0)


class Planner:
    """It takes no lock, so planning blocks nobody. Two threads that ask for one new range may both plan it."""

    # What ends an attempt, and leaves its sizes to a narrower range.
    NARROWING: ClassVar[tuple[type[Exception], ...]] = (NeedsExactSizes, MemoryLimitError, *REFUSALS)
    MOST_PLANS = 2000  # To cover given ranges.
    CAN_STEP = True  # Python may step through the loops of its programs.

    def __init__(self, step: Step, target: Target, options: CompileOptions, cache: PlanCache | None = None) -> None:
        self.step, self.target, self.options, self.cache = step, target, options, cache
        self._attempts: dict[Bounds, list[Attempt]] = {}  # The range that was used longest ago comes first.
        self._prepared: set[Bounds] = set()  # They are never dropped.

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        options = self.options
        optimize = options.optimize and not options.check_numerics  # Fusion would hide the value that it has to name.
        stepped = options.check_numerics and self.CAN_STEP
        return Pipeline(self.step.graph, Options(self.target, optimize, options.optimize, stepped))

    @functools.cached_property
    def _count_steps(self) -> list[bool]:
        """For each named size, whether it is the length of a loop."""
        lengths = {plain_name(node.op.length) for node in self.step.graph.nodes if isinstance(node.op, Loop)}
        return [name in lengths for name in self.step.size_names]

    def outside(self, sizes: Mapping[str, int], program: Program) -> dict[str, int]:
        return memory_outside(self.step, self.target, sizes, program)

    def ranges(self, sizes: Sizes) -> list[Bounds]:
        """Those that it tries, from the widest. The last one may recompute values to meet a memory limit."""
        if not self.options.optimize or self.options.check_numerics:
            return []
        parts = (1,) if self.options.memory_limit is None else (1, PARTS)
        return [
            tuple(range_of(size, count, own) for size, own in zip(sizes, self._count_steps, strict=True))
            for count in parts
        ]

    def pieces(self, wanted: Bounds) -> Iterator[Bounds]:
        """``wanted``, cut wherever its widest ranges end."""
        return ranges_over(wanted, self._count_steps)

    def attempts(self, sizes: Sizes, keep: bool = False, whole: bool = False) -> Iterator[tuple[Attempt, Values]]:
        """Those that hold for these sizes. The last is their plan: with ``whole``, not just its outline."""
        ranges = self.ranges(sizes)
        for bounds in dict.fromkeys([*ranges, tuple(zip(sizes, sizes, strict=True))]):
            if keep:
                self._prepared.add(bounds)
            found = self._known(sizes, bounds, whole)
            if found is None:
                attempt, size_range = self._attempt(sizes, bounds, recomputes=bounds not in ranges[:-1])
                found = attempt, Values(size_range.values.copy())
                self._keep(bounds, [attempt])
                if self.cache is not None and not isinstance(attempt, RangePlan):
                    self.cache.write_failure(bounds, attempt)
            yield found
            if isinstance(found[0], RangePlan):
                return

    def _known(self, sizes: Sizes, bounds: Bounds, whole: bool) -> tuple[Attempt, Values] | None:
        if (attempts := self._attempts.pop(bounds, None)) is not None:
            self._attempts[bounds] = attempts
        elif self.cache is not None and (attempts := self.cache.read(bounds)):
            self._keep(bounds, attempts)
        for attempt in attempts or ():
            is_outline = isinstance(attempt, RangePlan) and attempt.range is None
            if not (whole and is_outline) and (by_slot := attempt.formulas.evaluate(sizes)) is not None:
                return attempt, Values(by_slot)
        return None

    def find(self, sizes: Sizes, whole: bool = False) -> tuple[RangePlan, Values]:
        *_, (plan, values) = self.attempts(sizes, whole=whole)
        assert isinstance(plan, RangePlan)
        return plan, values

    def kept(self) -> set[Attempt]:
        return {attempt for attempts in self._attempts.copy().values() for attempt in attempts}

    def _keep(self, bounds: Bounds, attempts: list[Attempt]) -> None:
        self._attempts.setdefault(bounds, []).extend(attempts)
        if isinstance(plan := attempts[-1], RangePlan):
            droppable = [other for other in self._attempts.copy() if other not in self._prepared]
            for other in droppable[: -max(1, KEPT_BYTES // plan.nbytes)]:
                self._attempts.pop(other, None)

    @progress.stage("planning")
    def _attempt(self, sizes: Sizes, bounds: Bounds, recomputes: bool) -> tuple[Attempt, SizeRange]:
        size_range = SizeRange(dict(zip(self.step.size_names, sizes, strict=True)), bounds)
        is_exact = is_one_size(bounds)
        while True:
            try:
                attempt: Attempt = self._plan(size_range, is_exact, recomputes or is_exact)
            except SamplesChanged:
                continue
            except self.NARROWING as error:
                if is_exact:
                    raise
                attempt = Attempt(size_range.formulas, was_refused=isinstance(error, REFUSALS))
            size_range.is_sealed = True
            return attempt, size_range

    def _plan(self, size_range: SizeRange, is_exact: bool, recomputes: bool) -> RangePlan:
        sizes = size_range.start()
        has_formulas = is_exact or self.target.takes_extents

        def outside_bytes(program: Program) -> int:
            if has_formulas:
                return sum(self.outside(sizes, program).values())
            at_anchor = {name: known(size) for name, size in sizes.items()}
            return sum(self.outside(at_anchor, Binder(known).program(program)).values())

        nbytes = self.options.memory_limit
        program = self.pipeline.program(sizes, None if nbytes is None else Limit(nbytes, outside_bytes, recomputes))
        outside = self.outside(sizes, program) if has_formulas else {}
        if has_stepped_loops(program) and self.target.takes_extents and not is_exact:
            raise NeedsExactSizes  # Python steps through a program with numbers, which such a target would plan anew.
        places = {x.name: place for place, x in enumerate(self.step.inputs)}
        anchor = tuple(map(known, sizes.values()))
        used = [places[x.name] for x in program.inputs]
        return RangePlan(
            size_range.formulas,
            range=size_range,
            program=program,
            used_inputs=None if used == list(range(len(places))) else used,
            is_exact=is_exact,
            may_have_gate=not size_range.has_own_sample and size_range.bounds in self.ranges(anchor)[:1],
            outside=outside,
            nbytes=_kept_bytes(program, outside),
        )

    def exact(self, sizes: Sizes) -> RangePlan:
        """A plan for these sizes alone, which is not kept."""
        plan, _ = self._attempt(sizes, tuple(zip(sizes, sizes, strict=True)), recomputes=True)
        assert isinstance(plan, RangePlan)
        return plan
