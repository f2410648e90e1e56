"""Which calls may run at the same time.

Whoever touches state says what it reads and writes, joins a queue, and waits for the earlier entries that conflict
with it. So calls on separate state overlap, readers share, and a writer is never starved.

An entry is a lock, held for as long as it is in force. Waiting is taking that lock, and ``with`` releases it
even if Ctrl-C lands in the clean-up, so an interrupted call blocks nobody. No ``with`` takes a lock that others know
of: on Python 3.14 a signal can land after it has taken the lock, and before it is bound to release it.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable
from threading import Lock, get_ident
from typing import TypeVar, TypeVarTuple

import networkx as nx

from staticgraph.errors import BackendError

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Claim:
    """What some work reads and writes. With ``alone`` it overlaps with nothing, as on a shared GPU stream."""

    def __init__(self, reads: Iterable[object] = (), writes: Iterable[object] = (), alone: bool = False) -> None:
        self.writes = frozenset(writes)
        self.touches, self.alone = self.writes.union(reads), alone

    def conflicts(self, other: Claim) -> bool:
        if self.alone or other.alone:
            return True
        return not (self.writes.isdisjoint(other.touches) and other.writes.isdisjoint(self.touches))

    def run(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        entry = Lock()
        with entry:
            try:
                _wait_in_queue(entry, self)
                return work(*arguments)
            finally:
                queue.pop(entry, None)


# For each entry, in the order of arrival: its claim, its thread, and the entries that it still waits for, or None until
# it knows those. It needs no lock, since storing an entry and copying the whole are each atomic.
queue: dict[Lock, tuple[Claim, int, list[Lock] | None]] = {}
_forks: dict[int, Lock] = {}  # By thread.
_call = operator.methodcaller("__call__")


def _wait_in_queue(entry: Lock, claim: Claim) -> None:
    thread = get_ident()
    queue[entry] = claim, thread, None
    awaited = _conflicting(entry, claim) if len(queue) > 1 else []
    queue[entry] = claim, thread, awaited
    while awaited:
        # No bytecode runs between these two calls, and so no signal handler.
        list(map(_call, (awaited[-1].acquire, awaited[-1].release)))
        awaited.pop()


def _conflicting(own: Lock, claim: Claim) -> list[Lock]:
    earlier: dict[Lock, tuple[Claim, int, list[Lock]]] = {}

    def in_the_way_of(later: Claim) -> list[Lock]:
        return [entry for entry, (other, _, _) in earlier.items() if other.conflicts(later)]

    for entry, (other, thread, awaited) in queue.copy().items():
        if entry is own:
            break
        if entry.locked():
            earlier[entry] = other, thread, in_the_way_of(other) if awaited is None else awaited.copy()
    conflicting = in_the_way_of(claim)
    if not conflicting or all(thread != get_ident() for _, thread, _ in earlier.values()):
        return conflicting
    # This comes from inside a CustomOp or a signal handler. The calls that it holds up have written nothing yet, so it
    # goes before them.
    holds_up: nx.DiGraph[Lock | int] = nx.DiGraph()
    for entry, (_, thread, awaited) in earlier.items():
        holds_up.add_edge(thread, entry)
        holds_up.add_edges_from((other, thread) for other in awaited)
    held_up = nx.descendants(holds_up, get_ident())
    for entry, (other, _, awaited) in earlier.items():
        if entry in held_up and not awaited and not other.writes.isdisjoint(claim.writes):
            raise BackendError(
                "a compiled function cannot be called from inside one of its own CustomOps, "
                "and a CustomOp cannot write state that the call around it updates"
            )
    return [entry for entry in conflicting if entry not in held_up]


def _before_fork() -> None:
    """A fork waits for the running calls, so that the child never sees half a step."""
    entry = _forks[get_ident()] = Lock()
    entry.acquire()
    _wait_in_queue(entry, Claim(alone=True))


def _after_fork() -> None:
    entry = _forks.pop(get_ident())
    queue.pop(entry, None)
    entry.release()


def _in_child() -> None:
    for entry, (_, thread, _) in queue.copy().items():
        if thread != get_ident():  # Only the forking thread lives on.
            del queue[entry]
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
