"""Saying how the ranks differ in what they are about to do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

MOST_LISTED = 8


class Intent(NamedTuple):
    action: str
    facts: Sequence[str] = ()  # They must be the same on all ranks.


ENDED = Intent("its exit")


def _only(rank: int, own: Sequence[str], other: Sequence[str]) -> list[str]:
    extra = list(Counter(own) - Counter(other))
    more = [f"and {len(extra) - MOST_LISTED} more"] if len(extra) > MOST_LISTED else []
    return [f"  only on rank {rank}: {line}" for line in (*extra[:MOST_LISTED], *more)]


def difference(first: int, a: Sequence[str], second: int, b: Sequence[str]) -> str:
    return "\n".join([*_only(first, a, b), *_only(second, b, a)])


def explain(intents: Sequence[Intent]) -> str:
    actions = [intent.action for intent in intents]
    if ENDED.action in actions:
        waiting = next(rank for rank, action in enumerate(actions) if action != ENDED.action)
        return (
            f"rank {actions.index(ENDED.action)} has ended, while rank {waiting} needs it for {actions[waiting]}; "
            "unless it failed, see that all ranks take the same number of steps"
        )
    for rank, action in enumerate(actions):
        if action != actions[0]:
            return f"rank 0 is at {actions[0]} and rank {rank} at {action}; all ranks must make the same calls"
    rank = next(rank for rank, intent in enumerate(intents) if intent.facts != intents[0].facts)
    lines = difference(0, intents[0].facts, rank, intents[rank].facts)
    return f"ranks 0 and {rank} built different graphs for {actions[0]}:\n{lines}"
