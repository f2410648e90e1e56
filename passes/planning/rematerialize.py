"""Meeting a memory budget by giving values up and computing them again.

The schedule is simulated with a budget. When a group would exceed it, resident values are evicted, best first, by their
bytes and the time until their next use over the work to rebuild them. A later group that misses a value runs its
producers again. The groups that the simulation ran, repeats included, are the new schedule.
"""

from __future__ import annotations

import bisect
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from staticgraph.ir.extents import typical
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.passes.planning.groups import Group
from staticgraph.passes.planning.layout import Places

FLOPS_PER_BYTE = 4  # What moving a byte costs, so that elementwise kernels do not look free.
MOST_WORK = 6  # Kernels, as a multiple of the plain step's. Beyond it a budget counts as out of reach.
SMALL_SHARE = 100  # The smallest values, up to this share of all bytes, are kept for good: statistics, scales.
MOST_TRACED = 100  # Values looked at to price one recomputation.
NEARLY = 0.9  # A choice this close to the best is taken without pricing the others again.


def _bytes(value: Tensor) -> int:
    return typical(value.nbytes)


class _Simulation:
    """Runs the schedule on paper. When memory is short, it drops what frees most, for longest, at least cost."""

    def __init__(
        self,
        order: Sequence[Group],
        places: Places,
        kept: Collection[Tensor],
        next_values: Collection[Tensor],
        scratch: Mapping[Group, int],
        budget: int,
    ) -> None:
        self.places, self.scratch, self.budget = places, scratch, budget
        # Next values lie in the state's own memory, where they stay, so state is still updated once.
        self.producer = {value: group for group in order for value in group.outputs if value not in next_values}
        self.uses: dict[Tensor, list[int]] = defaultdict(list)
        for time, group in enumerate(order):
            for value in group.needs:
                self.uses[places[value].base].append(time)
        small = _small_size([_bytes(base) for base in {places[value].base for value in self.producer}])
        self.pinned = set(kept) | {
            places[value].base
            for value, group in self.producer.items()
            if _bytes(places[value].base) <= small or group.may_refuse
        }
        self.parts = {value: group.computing([value]) for value, group in self.producer.items()}
        self.costs = {value: _cost(part) for value, part in self.parts.items()}
        self.resident: dict[Tensor, set[Tensor]] = {}  # The values that each base holds now.
        self.locks: Counter[Tensor] = Counter()
        self.used = 0
        # Bases by what dropping them was worth when last priced. That mostly falls, until the base is used again.
        self.candidates: list[tuple[float, int, Tensor]] = []
        self.priced: dict[Tensor, float] = {}  # The entry of each that is not out of date.
        self.result: list[Group] = []
        self.time = 0

    def absent(self, value: Tensor) -> bool:
        return value in self.producer and value not in self.resident.get(self.places[value].base, ())

    def next_use(self, base: Tensor) -> int | None:
        uses = self.uses[base]
        index = bisect.bisect_left(uses, self.time)
        return uses[index] if index < len(uses) else None

    def cost_again(self, base: Tensor, when: int) -> int:
        """The work to rebuild ``base`` at time ``when``, with whatever behind it is gone by then."""
        pending = sorted(self.resident[base], key=lambda value: value.id)
        seen, total = set(pending), 1
        while pending:
            if len(seen) > MOST_TRACED:
                return total * MOST_TRACED
            value = pending.pop()
            total += self.costs[value]
            for need in self.parts[value].needs:
                home = self.places[need].base
                gone = self.absent(need) or (home not in self.pinned and self.uses[home][-1] < when)
                if gone and need in self.producer and need not in seen:
                    seen.add(need)
                    pending.append(need)
        return total

    def worth_dropping(self, base: Tensor) -> float:
        when = self.next_use(base)
        if when is None:  # Rebuilt on the way to something else, and of no further use of its own.
            return math.inf
        return _bytes(base) * (1 + when - self.time) / self.cost_again(base, when)

    def offer(self, base: Tensor, worth: float = math.inf) -> None:
        if base in self.resident and base not in self.pinned and self.priced.get(base) != worth:
            self.priced[base] = worth
            heapq.heappush(self.candidates, (-worth, base.id, base))

    def drop(self, base: Tensor) -> None:
        self.used -= _bytes(base)
        del self.resident[base]
        self.priced.pop(base, None)

    def make_room(self, scratch: int) -> None:
        while self.used + scratch > self.budget and self.candidates:
            negated, _, base = heapq.heappop(self.candidates)
            if self.priced.get(base) != -negated:
                continue
            del self.priced[base]
            if self.locks[base]:  # It is offered again when it is released.
                continue
            worth = self.worth_dropping(base)
            if self.candidates and worth < -self.candidates[0][0] * NEARLY:
                self.offer(base, worth)
            else:
                self.drop(base)

    def execute(self, group: Group, scratch: int, held: list[Tensor]) -> list[Tensor]:
        """Run a group whose operands are ``held``. Returns the bases that it read or wrote."""
        values = [value for value in group.outputs if value in self.producer]
        bases = list(dict.fromkeys(self.places[value].base for value in values))
        new = tuple(base for base in bases if base not in self.resident)
        for value in values:
            self.resident.setdefault(self.places[value].base, set()).add(value)
        self.used += sum(_bytes(base) for base in new)
        self.locks.update(bases)
        self.make_room(scratch)
        self.result.append(replace(group, renews=new))
        touched = held + bases
        self.locks.subtract(touched)
        for base in touched:
            self.offer(base)
        return touched

    def step(self, group: Group, limit: int) -> bool:
        stack: list[tuple[Group, int, list[Tensor]]] = [(group, self.scratch[group], [])]
        touched: list[Tensor] = []
        while stack and len(self.result) < limit:
            current, scratch, held = stack[-1]
            present = [self.places[value].base for value in current.needs if not self.absent(value)]
            self.locks.update(present)
            held += present
            missing = [value for value in current.needs if self.absent(value)]
            if missing:  # The latest first: the way to it often passes the others.
                value = max(missing, key=lambda value: value.id)
                stack.append((self.parts[value], self.scratch[self.producer[value]], []))
            else:
                touched += self.execute(current, scratch, stack.pop()[2])
        self.time += 1
        for base in touched:
            if base in self.resident and base not in self.pinned and self.next_use(base) is None:
                self.drop(base)
        return not stack


def _small_size(sizes: Sequence[int]) -> int:
    """The size up to which all values together are negligible."""
    room, small = sum(sizes) // SMALL_SHARE, 0
    for size, count in sorted(Counter(sizes).items()):
        if (room := room - size * count) >= 0:
            small = size
    return small


def work(groups: Sequence[Group]) -> int:
    """An estimate of the time that they take, in FLOPs."""
    return sum(map(_cost, groups))


def _cost(group: Group) -> int:
    nodes = [*group.body, *([] if group.anchor is None else [group.anchor])]
    moved = sum(_bytes(value) for value in (*group.outputs, *group.needs) if value.op.kind is not Kind.LEAF)
    return sum(typical(node.op.flops(node)) for node in nodes) + FLOPS_PER_BYTE * moved


def rematerialize(
    order: Sequence[Group],
    places: Places,
    kept: Collection[Tensor],
    next_values: Collection[Tensor],
    scratch: Mapping[Group, int],
    budget: int,
) -> list[Group] | None:
    """``order`` with repeats, whose values and scratch stay within ``budget`` bytes where they can.

    ``kept`` are bases that are never dropped.
    A repeat reads the same old state, and so draws the same dropout mask. None means too much work.
    """
    simulation = _Simulation(order, places, kept, next_values, scratch, budget)
    if not all(simulation.step(group, MOST_WORK * len(order)) for group in order):
        return None
    return simulation.result
