"""Which hoisted values, such as packed weights, are up to date. All programs of a function share them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import cast

from staticgraph.backends.protocol import Executable, Executor, Room
from staticgraph.ir.program import Hoisted, Program
from staticgraph.runtime.state import Variable


class HoistedValues:
    def __init__(self) -> None:
        self._made_from: dict[Hashable, Hashable] = {}  # By key, the versions of the state.
        self._checked: weakref.WeakSet[Program] = weakref.WeakSet()  # Since the last write to any state.

    def suspect(self) -> None:
        """Someone may have written state."""
        self._checked.clear()

    def forget(self) -> None:
        """Something else has been written to their memory."""
        self._checked.clear()
        self._made_from = {}

    def reserve(self, executor: Executor, room: Room) -> None:
        made_from = self._made_from
        self.forget()  # If it fails, nobody knows what is left.
        lost = set(executor.reserve(room))
        self._made_from = {key: source for key, source in made_from.items() if key not in lost}

    def refresh(self, program: Program, executable: Executable) -> None:
        """Run the setup kernels of those values that are missing or out of date."""
        if program in self._checked or not program.hoisted:
            return

        def source(value: Hoisted) -> Hashable:
            return tuple([cast(Variable, variable).version for variable in value.state])

        sources = {value: source(value) for value in program.hoisted.values()}
        stale = [value for value, own in sources.items() if self._made_from.get(value.key) != own]
        kernels = {index for value in stale for index in value.kernels}
        # Those kernels write other values too, and Ctrl-C may come between two of them.
        written = [value for value in sources if value.kernels[-1] in kernels]
        for value in written:
            self._made_from.pop(value.key, None)
        for index in sorted(kernels):
            executable.run_kernels(index, index + 1)
        self._made_from |= {value.key: sources[value] for value in written}
        self._checked.add(program)
