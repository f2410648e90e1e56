"""Searching for the least recomputation that meets a memory limit.

The budget is bisected eight times, and the cheapest program that meets the limit is taken. Small values, such as batch
statistics, are always kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from staticgraph.errors import MemoryLimitError
from staticgraph.ir.extents import assumed_at_most, typical
from staticgraph.ir.program import Program
from staticgraph.passes.planning.groups import Group
from staticgraph.passes.planning.memory import live_bytes, plan_memory
from staticgraph.passes.planning.rematerialize import work

HALVINGS = 8


@dataclass(frozen=True)
class Limit:
    """``peak_bytes`` may be at most ``nbytes``. ``outside`` counts what a program holds beside its arena."""

    nbytes: int
    outside: Callable[[Program], int]
    recomputes: bool = True  # Otherwise a program that exceeds it is refused at once.

    def allows(self, placed: Program) -> bool:
        return assumed_at_most(placed.arena_bytes + self.outside(placed), self.nbytes)

    def peak(self, placed: Program) -> int:
        return typical(placed.arena_bytes + self.outside(placed))

    def least_peak(self, program: Program) -> int:
        """What no placement can get below."""
        return live_bytes(program) + typical(self.outside(program))


def within(
    limit: Limit,
    unlimited: Program,
    plain: Program,
    repeat: Callable[[int], Sequence[Group] | None],
    buffered: Callable[[Sequence[Group]], Program],
    reuse: bool,
) -> Program:
    """Bisect the budget that ``repeat`` gets. ``plain`` repeats nothing, and is not placed yet.

    Until one fits, the budgets tried do not depend on the limit. So the least peak among them is a limit that
    can be met, and so is any larger one.
    """
    refused: list[tuple[int, Program]] = []

    def fitted(program: Program) -> Program | None:
        least = limit.least_peak(program)
        if least <= limit.nbytes and limit.peak(placed := plan_memory(program, reuse)) <= limit.nbytes:
            return placed
        refused.append((least, program))
        return None

    if (program := fitted(plain)) is not None:
        return program
    fitting: list[tuple[int, Program]] = []
    low, high = 0, live_bytes(plain) * 3 // 2  # Budgets count no reuse in place, so they run higher than peaks.
    for _ in range(HALVINGS if reuse else 0):
        budget = (low + high) // 2
        if (order := repeat(budget)) is None:
            low = budget
        elif (program := fitted(buffered(order))) is None:
            high = budget
        else:
            low = budget
            fitting.append((work(order), program))
    if fitting:
        return min(fitting, key=lambda pair: pair[0])[1]
    required = limit.peak(unlimited)
    for least, program in sorted(refused, key=lambda pair: pair[0]):
        if least < required:
            required = min(required, limit.peak(plan_memory(program, reuse)))
    raise MemoryLimitError(
        f"memory_limit={limit.nbytes} is too low even with recomputation; memory_limit={required} can be met", required
    )
