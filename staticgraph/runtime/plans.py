"""What a function keeps for the latest sets of sizes that it was called with."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from staticgraph import progress
from staticgraph.backends import backend_module
from staticgraph.backends.protocol import Backend, Code, Executable, Loader, Room, Signature
from staticgraph.backends.stepper import compile_stepper, has_stepped_loops
from staticgraph.ir.extents import Values, typical, varies
from staticgraph.ir.formulas import Formulas
from staticgraph.ir.program import Program
from staticgraph.ops.binding import Binder
from staticgraph.ops.planned_loop import all_kernels, loop_of
from staticgraph.passes.pipeline import collector_paused
from staticgraph.reports.plan import Plan
from staticgraph.runtime import planner
from staticgraph.runtime.arguments import general_types, types_at
from staticgraph.runtime.attempts import RangePlan
from staticgraph.runtime.hoisted import HoistedValues
from staticgraph.runtime.plan_cache import PlanCache
from staticgraph.runtime.planner import Planner, Sizes
from staticgraph.runtime.step import Step

MOST_ENTRIES = 512


class Entry:
    """A plan at one set of sizes, and what a call needs once it has been compiled."""

    def __init__(self, plans: Plans, key: Sizes, plan: RangePlan, values: Values) -> None:
        self.backend, self.hoisted, self._planner = plans.backend, plans.hoisted, plans.planner
        self.key, self.plan, self.values = key, plan, values
        self.load: Callable[[], Executable] | None = None
        self.executable: Executable | None = None  # It is loaded again when the arena has moved.
        self.is_literal = False  # It has asked for code that serves no other size.
        self.used: list[int] | None = None  # The arguments that the program takes, unless that is all of them in order.
        self.arguments: Hashable = None  # Its key in ``by_arguments``.

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.plan.formulas.names, self.key, strict=True))

    def inputs_among(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments if self.used is None else [arguments[place] for place in self.used]

    @functools.cached_property
    def bound(self) -> Program:
        """The whole program, with numbers."""
        plan, values = self.plan, self.values
        if plan.range is None:
            plan, values = self._planner.find(self.key, whole=True)
        return plan.program if plan.is_exact else Binder(values).program(plan.program)

    @functools.cached_property
    def outside(self) -> dict[str, int]:
        if self.plan.outside:
            return {part: self.values(nbytes) for part, nbytes in self.plan.outside.items()}
        return self._planner.outside(self.sizes, self.bound)

    @functools.cached_property
    def report(self) -> Plan:
        return Plan(self.bound, self.sizes, self.backend.name, self.outside)

    @functools.cached_property
    def room(self) -> Room:
        program, values = self.plan.program, self.values
        hoisted = {value.key: values(buffer.nbytes) for buffer, value in program.hoisted.items()}
        arena = values(program.arena_bytes)
        scratch = values(self.plan.outside["scratch"]) if self.plan.outside else self.outside["scratch"]
        return Room(arena, scratch, hoisted, growth=max(0, typical(program.arena_bytes) - arena))

    @property
    def is_general(self) -> bool:
        """Whether its code is that of all the sizes that pass the guards."""
        return self.plan.code is not None and self.plan.may_have_gate and not self.is_literal

    def formulas_with_room(self) -> Formulas:
        """They refuse the sizes that would need more memory than the executor has now."""
        needs: list[Any] = [self.plan.program.arena_bytes, self.plan.outside["scratch"]]
        pairs = zip(needs, self.backend.executor.spare(self.room), strict=True)
        return self.plan.formulas.within((need.slot, self.values(need) + more) for need, more in pairs if varies(need))

    def compiled(self) -> Callable[[], Executable]:
        """The sizes of a range share general code, if the backend takes extents."""
        plan, executor = self.plan, self.backend.executor
        if not self.backend.target.takes_extents:
            return functools.partial(self._code(self.bound).load, executor, Values())
        load = plan.code
        # Printing adds formulas, which the values lack if it came after them.
        if load is not None and len(self.values.by_slot) == plan.formulas.slots:
            return functools.partial(load, executor, self.values)
        assert plan.range is not None
        with plan.range.anchored(self.key):
            load = plan.code or self._shared(self._code(plan.program))
            return functools.partial(load, executor, Values(plan.range.values.copy()))

    @collector_paused()
    @progress.stage("generating code")
    def _code(self, program: Program) -> Code:
        if has_stepped_loops(program):
            return Code(compile_stepper(self.backend.compiler, program, self.is_literal))
        return self.backend.compiler.compile(program, self.is_literal)

    def _shared(self, code: Code) -> Loader:
        if not code.is_literal:
            self.plan.code = code.load
        if self._planner.cache is not None:
            self._planner.cache.write_plan(self.plan, code, self.key)
        return code.load

    def fits(self) -> bool:
        """Whether what a target works out only from the numbers stays within what was planned for the range."""
        target, limit = self.backend.target, self.backend.options.memory_limit
        if target.takes_extents or self.plan.is_exact:
            return True
        for kernel in all_kernels(self.bound):
            planned = 0 if kernel.workspace is None else kernel.workspace.nbytes
            if loop_of(kernel) is None and target.workspace_bytes(kernel) > planned:
                return False
        return limit is None or self.report.peak_bytes <= limit


class Plans:
    def __init__(self, step: Step, backend: Backend) -> None:
        self.step, self.backend = step, backend
        self.planner = Planner(step, backend.target, backend.options, PlanCache(step, backend))
        self.sizes_vary = False  # The first sizes get literal code, and all later ones share general code.
        self.hoisted = HoistedValues()
        self.by_sizes: dict[Sizes, Entry] = {}  # The one asked for longest ago comes first.
        self.by_arguments: dict[Hashable, Entry] = {}  # The compiled ones, by the shapes and dtypes of a call.
        self.by_range: dict[RangePlan, Entry] = {}  # Their executables take all sizes that the memory has room for.

    @functools.cached_property
    def on_numpy(self) -> Plans:
        """For the sizes that have no code, when there is no compiler. A call finds them as it finds the others."""
        plans = Plans(self.step, backend_module("numpy").open_backend(self.backend.options))
        plans.by_arguments = self.by_arguments
        return plans

    def entry(self, sizes: Sizes) -> Entry:
        if (entry := self.by_sizes.pop(sizes, None)) is None:
            entry = Entry(self, sizes, *self.planner.find(sizes))
            if not entry.fits():
                entry = Entry(self, sizes, self.planner.exact(sizes), Values())
            self._drop_oldest(keep=min(MOST_ENTRIES, planner.KEPT_BYTES // entry.plan.nbytes) - 1)
        return self.by_sizes.setdefault(sizes, entry)

    def _drop_oldest(self, keep: int) -> None:
        if len(self.by_sizes) > keep:
            for entry in list(self.by_sizes.copy().values())[: len(self.by_sizes) - max(0, keep) * 7 // 8]:
                self.drop(entry)

    def drop(self, entry: Entry) -> None:
        self.by_sizes.pop(entry.key, None)
        self.by_arguments.pop(entry.arguments, None)

    def open_gates(self, entry: Entry, may_run_briefly: bool) -> None:
        """For an entry that has just been loaded: let later calls find it, or its range, without Python's checks."""
        assert entry.load is not None and entry.executable is not None
        plan, used = entry.plan, range(len(self.step.inputs)) if entry.used is None else entry.used
        if may_run_briefly:
            entry.executable.open_gate(Signature(types_at(self.step, entry.sizes), used, None, True))
        if plan in self.by_range or not entry.is_general or (types := general_types(self.step)) is None:
            return
        ranged = copy.copy(entry)
        ranged.executable = entry.load()
        plan.may_have_gate = ranged.executable.open_gate(
            Signature(types, used, entry.formulas_with_room(), may_run_briefly)
        )
        if plan.may_have_gate:
            is_full = len(self.by_range) * plan.nbytes > planner.KEPT_BYTES
            kept = self.planner.kept() if is_full else self.by_range
            self.by_range = {other: own for other, own in self.by_range.items() if other in kept} | {plan: ranged}

    def unload(self) -> None:
        self.by_range = {}
        for entry in [*self.by_sizes.copy().values(), *self.by_arguments.copy().values()]:
            entry.executable = None
        if "on_numpy" in vars(self):
            self.on_numpy.unload()
