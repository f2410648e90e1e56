"""Which calls may run at the same time.

Whoever touches state says what it reads and writes, joins a queue, and waits for the earlier entries that conflict
with it. So calls on separate state overlap, readers share, and a writer is never starved.

An entry holds a lock of its own for as long as it is in force. Waiting is taking that lock, and ``with`` releases it
even if Ctrl-C lands in the clean-up, so an interrupted call blocks nobody.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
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
        entry = _Entry(self)
        with entry.in_force:
            try:
                entry.wait()
                return work(*arguments)
            finally:
                _queue.pop(entry, None)


class _Entry:
    __slots__ = ("awaited", "claim", "in_force", "thread")

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.thread = threading.get_ident()
        self.in_force = threading.Lock()
        self.awaited: list[_Entry] = []  # Empty once it has been admitted.

    def wait(self) -> None:
        with _joining:
            if _queue:
                self.awaited = self._conflicting()
            _queue[self] = None
        while self.awaited:
            with self.awaited[-1].in_force:
                self.awaited.pop()

    def _conflicting(self) -> list[_Entry]:
        earlier = [entry for entry in list(_queue) if entry.in_force.locked()]
        conflicting = [entry for entry in earlier if entry.claim.conflicts(self.claim)]
        stalled = _waiting_for(self.thread, earlier) if conflicting else set()
        # This comes from inside a CustomOp. The calls that it holds up have written nothing yet, so it goes first.
        for entry in stalled:
            if not entry.awaited and not entry.claim.writes.isdisjoint(self.claim.writes):
                raise BackendError(
                    "a compiled function cannot be called from inside one of its own CustomOps, "
                    "and a CustomOp cannot write state that the call around it updates"
                )
        return [entry for entry in conflicting if entry not in stalled]


def _waiting_for(thread: int, entries: list[_Entry]) -> set[_Entry]:
    """The entries that cannot end before ``thread`` goes on: its own, and those that wait for them."""
    if all(entry.thread != thread for entry in entries):
        return set()
    holds_up: nx.DiGraph[_Entry | int] = nx.DiGraph()
    for entry in entries:
        holds_up.add_edge(entry.thread, entry)
        holds_up.add_edges_from((awaited, entry.thread) for awaited in list(entry.awaited))
    return {entry for entry in nx.descendants(holds_up, thread) if isinstance(entry, _Entry)}


_queue: dict[_Entry, None] = {}
_joining = threading.RLock()  # A signal handler may read state while its thread is joining the queue.
_forks: dict[int, _Entry] = {}  # By thread.


def _before_fork() -> None:
    """A fork waits for the running calls, so that the child never sees half a step."""
    entry = _forks[threading.get_ident()] = _Entry(Claim(alone=True))
    entry.in_force.acquire()
    entry.wait()


def _after_fork() -> None:
    entry = _forks.pop(threading.get_ident())
    _queue.pop(entry, None)
    entry.in_force.release()


def _in_child() -> None:
    global _joining
    _joining = threading.RLock()
    for entry in list(_queue):
        if entry.thread != threading.get_ident():  # Only the forking thread lives on.
            del _queue[entry]
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
