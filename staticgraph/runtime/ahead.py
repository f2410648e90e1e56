"""Compiling for sizes that no call has brought yet: for ``prepare``, and for a saved function."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from staticgraph.backends.protocol import Backend, Compiler, MissingCodeError, Room, SavedCode
from staticgraph.backends.stepper import flattened, has_stepped_loops
from staticgraph.errors import ArgumentError
from staticgraph.ir.extents import Bounds, OutsideRange
from staticgraph.ir.target import Target
from staticgraph.passes.pipeline import collector_paused
from staticgraph.reports.plan import Plan
from staticgraph.runtime.attempts import RangePlan
from staticgraph.runtime.coverage import Covered, covering, likely
from staticgraph.runtime.planner import Planner, Sizes
from staticgraph.runtime.plans import Entry
from staticgraph.runtime.ranges import check_ranges, is_one_size
from staticgraph.runtime.step import Step


@collector_paused()
def _compile_together(compiler: Compiler, covered: Iterable[tuple[RangePlan, Sizes]], literal: bool) -> None:
    """That is quicker than one plan after another."""
    units: list[Hashable] = []
    for plan, sizes in covered:
        if plan.range is not None and plan.code is None:
            with contextlib.suppress(OutsideRange), plan.range.anchored(sizes):
                program = flattened(plan.program) if has_stepped_loops(plan.program) else plan.program
                units += compiler.units(program, literal)
    compiler.compile_ahead(units)


def cover(planner: Planner, compiler: Compiler, wanted: Bounds, literal: bool, where: str) -> list[Covered]:
    """Printing a plan's code may add guards, and so leave some sizes to another plan."""
    done: set[RangePlan] = set()
    while True:
        covered = covering(planner, wanted, where)
        new = [own for own in covered if own.plan not in done]
        if not new or not planner.target.takes_extents:
            return covered
        done.update(plan for plan, _ in new)
        _compile_together(compiler, new, literal)


def highest_peak(entries: Sequence[Entry]) -> tuple[Plan, Room, Sequence[Entry]]:
    """The plan to report, the memory to reserve, and the entries that have room in it together."""
    highest = max(entries, key=lambda entry: entry.room.arena + sum(entry.outside.values()))
    backend, room = highest.backend, highest.room
    if backend.executor.keeps_hoisted:
        room = functools.reduce(Room.with_room_for, (entry.room for entry in entries))
    others = {"other sizes": room.arena + room.scratch - highest.room.arena - highest.room.scratch}
    plan = Plan(highest.bound, highest.sizes, backend.name, highest.outside | others)
    if backend.options.memory_limit is not None and plan.peak_bytes > backend.options.memory_limit:
        return highest.report, highest.room, [highest]
    return plan, room, entries


class CodeToSave:
    """For the function's own processor, and for an older one. Its plans are not kept."""

    def __init__(self, step: Step, backend: Backend) -> None:
        self._step, self._backend = step, backend
        self._done: set[tuple[Sizes, bool]] = set()
        self._has_likely_code = False

    @functools.cached_property
    def _processors(self) -> list[tuple[Target, Compiler]]:
        older = self._backend.compiler.for_older_processors()
        return [(self._backend.target, self._backend.compiler), *filter(None, [older])]

    def _planners(self) -> list[tuple[Planner, Compiler]]:
        return [(Planner(self._step, target, self._backend.options), own) for target, own in self._processors]

    def compile_for(self, given: Any) -> None:
        """Those sizes, or an error."""
        listed = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping) else [given]
        if not all(isinstance(sizes, Mapping) for sizes in listed):
            raise ArgumentError(f"save: got sizes={given!r}, expected a list of dicts, such as [{{'batch': 1}}]")
        for wanted in [check_ranges(self._step.size_names, sizes, "save") for sizes in listed]:
            for planner, compiler in self._planners():
                cover(planner, compiler, wanted, is_one_size(wanted), "save")

    def compile_for_likely(self, run: Sequence[Entry]) -> None:
        """Those that have ``run``, and at the first save those around them. Later saves stay quick."""
        if not self._backend.compiler.can_compile_ahead:
            return
        new = {(entry.plan, entry.is_literal): (entry.key, entry.is_literal) for entry in run}.values()
        with contextlib.suppress(MissingCodeError):  # The compiler turned out not to work.
            for planner, compiler in self._planners():
                forms: dict[bool, dict[RangePlan, Sizes]] = {True: {}, False: {}}
                for sizes, is_literal in set(new) - self._done:
                    plan, _ = planner.find(sizes)
                    for literal in {is_literal, not sizes}:
                        forms[literal][plan] = sizes
                if not self._has_likely_code:
                    forms[not self._step.size_names].update(likely(planner, [entry.key for entry in run]))
                for literal, covered in forms.items():
                    _compile_together(compiler, covered.items(), literal)
        self._done.update(new)
        self._has_likely_code = True

    def rows(self) -> SavedCode:
        """A file that was loaded and is saved again may hold an older processor's libraries already."""
        rows = (row for _, compiler in self._processors for row in compiler.saved_code())
        return list({(row["data"], *row["keys"]): row for row in rows}.values())
