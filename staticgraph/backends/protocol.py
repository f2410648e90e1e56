"""What a backend provides. Each compiled function has its own, which holds the arena of all its plans."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from staticgraph.errors import BackendError, MemoryLimitError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.program import Access, Buffer, Program
from staticgraph.ir.target import Target
from staticgraph.ir.variable import Variable, aligned_empty


class Executable:
    """A program, loaded on the arena as it was then. Inputs come in the order of ``program.inputs``."""

    def run(self, inputs: Sequence[Any], setup: bool) -> list[Any]:
        """The whole call. The results share no memory with anything."""
        raise NotImplementedError

    # The same in single steps, for profiling and for ``check_numerics``.
    def feed(self, inputs: Sequence[Any]) -> None:
        raise NotImplementedError

    def run_kernel(self, index: int) -> None:
        """Return only once the kernel has finished."""
        raise NotImplementedError

    def inspect(self, access: Access) -> Array:
        """The values on the host, valid until the next kernel runs."""
        raise NotImplementedError

    def results(self) -> list[Any]:
        raise NotImplementedError


class Backend(Target):
    """Making one needs no device and no compiler: only ``check`` and what follows it do."""

    name: ClassVar[str]

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def check(self) -> None:
        """Raise ``BackendError`` if this backend cannot run here."""

    def device_array(self, value: Any) -> Any | None:
        """``value`` as an array of this backend's device, if it lives there."""
        return None

    def acquire(self, variables: Sequence[Variable]) -> None:
        """Bring this backend's view of the state up to date. Called whenever another party may have written."""
        raise NotImplementedError

    def reserve(self, nbytes: int) -> bool:
        """Make the arena at least this large. True if it moved, which voids what was loaded."""
        raise NotImplementedError

    def load(self, program: Program) -> Executable:
        raise NotImplementedError

    def source(self, program: Program) -> str:
        raise BackendError(f"the {self.name} backend generates no source; ask for 'native' or 'cupy'")


def physical_memory() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


class HostBackend(Backend):
    """A backend whose arena and state are NumPy arrays."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.arena = np.empty(0, np.uint8)

    def acquire(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            variable.host()

    def reserve(self, nbytes: int) -> bool:
        if nbytes <= self.arena.nbytes:
            return False
        if (available := physical_memory()) is not None and nbytes > available:
            message = f"the plan needs an arena of {nbytes} bytes, and this machine has {available}"
            raise MemoryLimitError(f"{message}; use smaller sizes, or set memory_limit", nbytes)
        self.arena = aligned_empty((nbytes,), self.arena.dtype)
        return True


class HostExecutable(Executable):
    def __init__(self, program: Program, arena: Array) -> None:
        self.program, self.arena = program, arena
        self.input_views = [self.inspect(access) for access in program.inputs.values()]
        self.output_views = [self.inspect(access) for _, access in program.outputs]

    def memory(self, buffer: Buffer) -> Array:
        """The bytes of a buffer."""
        if buffer.home is None:
            start = self.program.offsets[buffer]
            return self.arena[start : start + buffer.nbytes]
        array = buffer.home.host() if isinstance(buffer.home, Variable) else buffer.home.op.reference()
        return array.reshape(-1).view(np.uint8)

    def inspect(self, access: Access) -> Array:
        if 0 in access.shape:
            return np.empty(access.shape, access.dtype)
        size = access.dtype.itemsize
        strides = [stride * size for stride in access.strides]
        return np.ndarray(access.shape, access.dtype, self.memory(access.buffer).data, access.offset * size, strides)

    def feed(self, inputs: Sequence[Any]) -> None:
        for view, array in zip(self.input_views, inputs, strict=True):
            view[...] = array

    def results(self) -> list[Any]:
        return [view.copy() for view in self.output_views]
