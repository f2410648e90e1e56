"""Finding the plans that cover given ranges of sizes, for ``prepare`` and ``save``."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from staticgraph.errors import ArgumentError, MemoryLimitError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.extents import Bounds, Values, sample_points
from staticgraph.ir.formulas import Formulas
from staticgraph.ops.loop import all_nodes
from staticgraph.runtime.attempts import Attempt, RangePlan
from staticgraph.runtime.planner import REFUSALS, Planner, Sizes
from staticgraph.runtime.ranges import range_of

MOST_LISTED = 1 << 16  # Of a range with more sizes than this, only so many are checked against the guards.
POINTS_AT_ONCE = 4096
USUAL_SIZE = 16  # For a function that has not run.
LIKELY_UP_TO, LIKELY_GROWTH = 256, 64
LIKELY_NODES = 60_000  # In all the plans for likely sizes, so that a large graph is still saved in reasonable time.


class Covered(NamedTuple):
    plan: RangePlan
    largest: Sizes  # Those of the wanted sizes for which its arena is largest.


def _served(attempts: Sequence[Attempt], points: Array) -> tuple[Array, Array]:
    """Which points pass the guards of all those attempts, and the arena of the last one at each."""
    last, holds, arenas = attempts[-1], [], []
    for part in np.array_split(points, -(-len(points) // POINTS_AT_ONCE)):
        outcomes = [attempt.formulas.evaluate_all(part) for attempt in attempts]
        holds.append(np.all([passes for passes, _ in outcomes], axis=0))
        slot = getattr(last.program.arena_bytes, "slot", None) if isinstance(last, RangePlan) else None
        arenas.append(np.zeros(len(part)) if slot is None else outcomes[-1][1][slot])
    return np.concatenate(holds), np.concatenate(arenas)


def highest_values(formulas: Formulas, wanted: Bounds) -> Values:
    """The largest magnitude of each slot, among the wanted sizes that pass the guards."""
    points, highest = sample_points(wanted, MOST_LISTED), [0] * formulas.slots
    for part in np.array_split(points, -(-len(points) // POINTS_AT_ONCE)):
        holds, values = formulas.evaluate_all(part)
        own = (np.abs(np.broadcast_to(value, holds.shape)).max(where=holds, initial=0) for value in values)
        highest = list(map(max, highest, map(int, own)))
    return Values(highest)


def covering(planner: Planner, wanted: Bounds, where: str) -> list[Covered]:
    """It passes over sizes that the graph refuses, such as odd ones for a U-Net, unless that is all of them."""
    advice = "narrow them, or fix one of the sizes"
    too_many = ArgumentError(f"{where}: these ranges need more than {planner.MOST_PLANS} plans; {advice}")
    pieces = list(itertools.islice(planner.pieces(wanted), planner.MOST_PLANS + 1))
    covered: list[Covered] = []
    refusals: list[Exception] = []
    for place, bounds in enumerate(pieces):
        points = sample_points(bounds, MOST_LISTED)[::-1]
        while len(points):
            room = planner.MOST_PLANS - len(covered) - (len(pieces) - place)
            if room < 0 or len(refusals) > Planner.MOST_PLANS:
                raise too_many
            attempts: list[Attempt] = []
            try:
                for attempt, _ in planner.attempts(tuple(points[0].tolist()), keep=True):
                    attempts.append(attempt)
            except REFUSALS as error:
                refusals.append(error)
                attempts = attempts[-1:] if attempts and attempts[-1].was_refused else []
            holds, arenas = _served(attempts, points) if attempts else (np.arange(len(points)) == 0, points[:, 0])
            if attempts and isinstance(plan := attempts[-1], RangePlan):
                if plan.is_exact and attempts[:-1] and _served(attempts[:-1], points)[0].sum() > room + 1:
                    raise too_many  # Each of those needs a plan of its own.
                covered.append(Covered(plan, tuple(points[holds][np.argmax(arenas[holds])].tolist())))
            holds[0] = True
            points = points[~holds]
    if not covered:
        raise refusals[0]
    return covered


def likely(planner: Planner, seen: Sequence[Sizes]) -> Iterator[Covered]:
    """Plans for the sizes that a saved function may meet, from the nearest to those that it has ``seen``."""
    step = planner.step
    first = seen[0] if seen else (USUAL_SIZE,) * len(step.size_names)
    tops = [
        [1 << bits for bits in range(range_of(max(LIKELY_UP_TO, LIKELY_GROWTH * size))[1].bit_length())]
        for size in first
    ]

    def distance(sizes: Sizes) -> int:
        """A size of 1 is common wherever the function started."""
        return sum(
            1 if new == 1 else abs(new.bit_length() - old.bit_length()) for new, old in zip(sizes, first, strict=True)
        )

    corners = sorted(itertools.islice(itertools.product(*tops), MOST_LISTED), key=distance)
    for corner in corners[: 1 + LIKELY_NODES // (1 + len(all_nodes(step.graph)))]:
        # A range may have been split between round sizes and others.
        for sizes in dict.fromkeys([corner, tuple(max(size - 1, range_of(size)[0]) for size in corner)]):
            with contextlib.suppress(*REFUSALS, MemoryLimitError):
                yield Covered(planner.find(sizes)[0], sizes)
