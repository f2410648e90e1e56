"""The arena and the calls of the backends whose memory is NumPy arrays."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.backends.protocol import Executable, Executor
from staticgraph.backends.storage import Stored, aligned_empty, refused_memory
from staticgraph.errors import MemoryLimitError
from staticgraph.ir.dtypes import UINT8, Array
from staticgraph.ir.program import Access, Buffer, Program
from staticgraph.ir.tensor import Tensor


def physical_memory() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


class HostExecutor(Executor):
    def __init__(self) -> None:
        self.arena = np.empty(0, UINT8)

    def acquire(self, variables: Sequence[Stored]) -> None:
        for variable in variables:
            variable.host()

    def has_room(self, program: Program) -> bool:
        return program.arena_bytes <= self.arena.nbytes

    def reserve(self, program: Program) -> None:
        nbytes = program.arena_bytes
        if (available := physical_memory()) is not None and nbytes > available:
            message = f"the plan needs an arena of {nbytes} bytes, and this machine has {available}"
            raise MemoryLimitError(f"{message}; use smaller sizes, or set memory_limit", nbytes)
        if nbytes > self.arena.nbytes:
            self.arena = np.empty(0, UINT8)  # So that the old arena and the new one are never held together.
            self.arena = aligned_empty((nbytes,), UINT8, "the arena")


def home_bytes(home: Tensor) -> Array:
    """The memory of a variable or a constant."""
    array = home.host() if isinstance(home, Stored) else home.op.reference()
    return array.reshape(-1).view(np.uint8)


class HostExecutable(Executable):
    def __init__(self, program: Program, arena: Array) -> None:
        self.program, self.arena = program, arena
        self.input_views = [self.inspect(access) for access in program.inputs.values()]
        self.output_views = [self.inspect(access) for _, access in program.outputs]
        self.result_types = [(view.shape, view.dtype) for view in self.output_views]
        self.end = len(program.kernels)

    def memory(self, buffer: Buffer) -> Array:
        """The bytes of a buffer."""
        if buffer.home is None:
            start = self.program.offsets[buffer]
            return self.arena[start : start + buffer.nbytes]
        return home_bytes(buffer.home)

    def inspect(self, access: Access) -> Array:
        if 0 in access.shape:
            return np.empty(access.shape, access.dtype)
        size = access.dtype.itemsize
        strides = [stride * size for stride in access.strides]
        return np.ndarray(access.shape, access.dtype, self.memory(access.buffer).data, access.offset * size, strides)

    def feed(self, inputs: Sequence[Any]) -> None:
        for view, array in zip(self.input_views, inputs, strict=True):
            view[...] = array

    def finish(self, first: int) -> list[Any]:
        try:  # Before any update, since there may be no room for them.
            results = [np.empty(shape, dtype) for shape, dtype in self.result_types]
        except MemoryError:
            raise self.no_room_for_results() from None
        self.run_kernels(first, self.end)
        for result, view in zip(results, self.output_views, strict=True):
            result[...] = view
        return results

    def copy(self, target: Access, source: Access) -> None:
        self.inspect(target)[...] = self.inspect(source)

    def clear(self, target: Access) -> None:
        self.inspect(target)[...] = 0

    def no_room_for_results(self) -> MemoryLimitError:
        return refused_memory("the results", sum(view.nbytes for view in self.output_views))
