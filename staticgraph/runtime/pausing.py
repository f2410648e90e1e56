"""Calls in two halves, for a caller that computes the loss itself: a forward pass, and later its backward pass.

Both are one program with a ``Pause`` between them, so they are laid out, fused and planned together. What the second
half needs stays in the arena. It is moved to the call's own memory only when another call comes first.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from staticgraph.backends.protocol import Backend, Executable, Room
from staticgraph.ir.dtypes import Array
from staticgraph.ir.program import PausePoint
from staticgraph.runtime.function import Function
from staticgraph.runtime.plans import Entry
from staticgraph.runtime.step import Step


class PausedCall:
    def __init__(self, entry: Entry, executable: Executable, inputs: Sequence[Any]) -> None:
        self.entry, self.executable, self.inputs = entry, executable, inputs
        assert executable.program.pause is not None
        self.point: PausePoint = executable.program.pause
        self.kept: list[Array] | None = None  # Unless that lies in the arena.

    def save(self) -> None:
        if self.kept is None:
            self.kept = [self.executable.inspect(access).copy() for access in self.point.kept]


class PausingFunction(Function):
    """Of a step with one ``Pause`` and no updates."""

    def __init__(self, step: Step, backend: Backend) -> None:
        super().__init__(step, backend)
        self._in_arena: weakref.ref[PausedCall] | None = None

    def _interprets(self, backend: Backend) -> bool:
        return False

    def _vacate(self) -> None:
        if self._in_arena is not None and (call := self._in_arena()) is not None:
            call.save()
        self._in_arena = None

    def _make_room(self, entry: Entry, room: Room) -> None:
        self._vacate()
        super()._make_room(entry, room)

    def start(self, arrays: Sequence[Array]) -> tuple[PausedCall, list[Array]]:
        """The call, and the operands of its pause."""
        return self._claim.run(self._start, *self._prepared(*self._known(tuple(arrays))))

    def _start(self, entry: Entry, arrays: Sequence[Any]) -> tuple[PausedCall, list[Array]]:
        self._vacate()
        executable = self._ready(entry)
        call = PausedCall(entry, executable, entry.inputs_among(arrays))
        executable.start(call.inputs, call.point.kernel)
        self._in_arena = weakref.ref(call)
        return call, [executable.inspect(access).copy() for access in call.point.outputs]

    def resume(
        self, call: PausedCall, answers: Sequence[Array], memory: Sequence[Array | None], again: bool
    ) -> list[Any]:
        """The results of the step. With ``again``, the call can be resumed once more."""
        return self._claim.run(self._resume, call, answers, memory, again)

    def _resume(
        self, call: PausedCall, answers: Sequence[Array], memory: Sequence[Array | None], again: bool
    ) -> list[Any]:
        if self._in_arena is None or self._in_arena() is not call:
            self._vacate()
            self._restore(call)
        if again:
            call.save()
        self._in_arena = None
        for number, answer in enumerate(answers):
            if number in call.point.answers:
                call.executable.write(call.point.answers[number], answer)
        return call.executable.resume(call.inputs, call.point.kernel, memory)

    def _restore(self, call: PausedCall) -> None:
        assert call.kept is not None
        if self._plans.by_sizes.get(call.entry.key) is not call.entry:
            call.entry.executable = None  # Nobody has unloaded it since it was dropped.
        call.executable = self._ready(call.entry)
        for access, values in zip(call.point.kept, call.kept, strict=True):
            call.executable.write(access, values)
