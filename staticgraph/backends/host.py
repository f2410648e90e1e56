"""The arena and the calls of the backends whose memory is NumPy arrays."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from staticgraph.backends.protocol import Executable, Executor, Room
from staticgraph.backends.storage import HUGE_PAGE, Stored, aligned_empty, refused_memory
from staticgraph.errors import MemoryLimitError
from staticgraph.ir.dtypes import UINT8, Array
from staticgraph.ir.extents import Values
from staticgraph.ir.program import Access, Buffer, Program, aligned
from staticgraph.ir.tensor import Tensor

SLACK_BYTES = 1 << 20  # Small hoisted values of other programs are not worth packing all weights again.


def physical_memory() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


class HostExecutor(Executor):
    """Hoisted values have memory of their own, so that programs for other sizes find them.

    It holds no more than the largest room that it was asked for. Where programs hoist different values, and all of them
    would take more, it keeps only those of the latest.
    """

    keeps_hoisted = True

    def __init__(self) -> None:
        self.arena = np.empty(0, UINT8)
        self.hoisted: dict[Hashable, Array] = {}
        self.generation = 0  # It changes when any memory has moved.
        self._hoisted_bytes = 0
        self._allowed_bytes = 0
        self._used_bytes = 0  # Of the arena. The pages beyond were never touched.

    def acquire(self, variables: Sequence[Stored]) -> None:
        for variable in variables:
            variable.host()

    def _missing(self, room: Room) -> dict[Hashable, int]:
        held = self.hoisted
        return {key: nbytes for key, nbytes in room.hoisted.items() if key not in held or len(held[key]) < nbytes}

    def has_room(self, room: Room) -> bool:
        return room.working <= self._used_bytes and not self._missing(room)

    def spare(self, room: Room) -> tuple[int, int]:
        return self._used_bytes - room.working, 0

    def reserve(self, room: Room) -> Collection[Hashable]:
        if (available := physical_memory()) is not None and room.arena > available:
            message = f"the plan needs an arena of {room.arena} bytes, and this machine has {available}"
            raise MemoryLimitError(f"{message}; use smaller sizes, or set memory_limit", room.arena)
        self._allowed_bytes = max(self._allowed_bytes, room.arena)
        lost = self._reserve_arena(room)
        missing = self._missing(room)
        block = aligned_empty((sum(map(aligned, missing.values())),), UINT8, "the hoisted values")
        self._hoisted_bytes += block.nbytes
        for key, nbytes in missing.items():
            self.generation += 1
            self.hoisted[key] = block[:nbytes]
            block = block[aligned(nbytes) :]
        return [*lost, *missing]

    def _reserve_arena(self, room: Room) -> list[Hashable]:
        """Returns the hoisted values that had to give way."""
        allowed = self._allowed_bytes + SLACK_BYTES
        had_arena = self.arena.nbytes > 0
        lost = []
        if max(self._used_bytes, room.working) + self._hoisted_bytes + sum(self._missing(room).values()) > allowed:
            lost = list(self.hoisted)
            self.generation += 1
            self.hoisted = {}
            self._hoisted_bytes = 0
        is_too_large = self._used_bytes + room.arena - room.working > allowed
        if is_too_large or room.working > self.arena.nbytes:
            self.arena = np.empty(0, UINT8)  # So that the old arena and the new one are never held together.
            self._used_bytes = 0
            self.generation += 1
            # Once sizes grow, it gets the addresses for the whole range. Pages cost nothing until they are used.
            growth = room.growth if had_arena and room.working >= HUGE_PAGE else 0
            self.arena = aligned_empty((room.working + growth,), UINT8, "the arena")
        self._used_bytes = max(self._used_bytes, room.working)
        return lost


def home_bytes(home: Tensor) -> Array:
    """The memory of a variable or a constant."""
    array = home.host() if isinstance(home, Stored) else home.op.reference()
    return array.reshape(-1).view(np.uint8)


class HostExecutable(Executable):
    def __init__(self, program: Program, executor: HostExecutor, values: Values) -> None:
        self.program, self.values = program, values
        self.arena, self.hoisted = executor.arena, executor.hoisted
        self.end = len(program.kernels)

    @functools.cached_property
    def _input_views(self) -> list[Array]:
        return [self.inspect(access) for access in self.program.inputs.values()]

    @functools.cached_property
    def _output_views(self) -> list[Array]:
        return [self.inspect(access) for _, access in self.program.outputs]

    def memory(self, buffer: Buffer) -> Array:
        """The bytes of a buffer."""
        if buffer.home is not None:
            return home_bytes(buffer.home)
        if buffer in self.program.hoisted:
            return self.hoisted[self.program.hoisted[buffer].key]
        start = self.values(self.program.offsets[buffer])
        return self.arena[start : start + self.values(buffer.nbytes)]

    def inspect(self, access: Access) -> Array:
        shape = tuple(map(self.values, access.shape))
        if 0 in shape:
            return np.empty(shape, access.dtype)
        size = access.dtype.itemsize
        strides = [self.values(stride) * size for stride in access.strides]
        return np.ndarray(shape, access.dtype, self.memory(access.buffer), self.values(access.offset) * size, strides)

    def feed(self, inputs: Sequence[Any]) -> None:
        for view, array in zip(self._input_views, inputs, strict=True):
            view[...] = array

    def finish(self, first: int) -> list[Any]:
        try:  # Before any update, since there may be no room for them.
            results = [np.empty(view.shape, view.dtype) for view in self._output_views]
        except MemoryError:
            raise self.no_room_for_results() from None
        self.run_kernels(first, self.end)
        for result, view in zip(results, self._output_views, strict=True):
            result[...] = view
        return results

    def write(self, access: Access, values: Array) -> None:
        self.inspect(access)[...] = values

    def copy(self, target: Access, source: Access) -> None:
        self.inspect(target)[...] = self.inspect(source)

    def clear(self, target: Access) -> None:
        self.inspect(target)[...] = 0

    def no_room_for_results(self) -> MemoryLimitError:
        return refused_memory("the results", sum(self.inspect(access).nbytes for _, access in self.program.outputs))
