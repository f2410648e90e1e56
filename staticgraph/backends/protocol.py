"""What a backend provides. Each compiled function has its own, which holds the arena of all its plans."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from staticgraph.backends.options import CompileOptions
from staticgraph.backends.storage import Stored, aligned_empty, refused_memory
from staticgraph.errors import BackendError, MemoryLimitError
from staticgraph.ir.dtypes import UINT8, Array
from staticgraph.ir.program import Access, Buffer, Program
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Tensor

Code = TypeVar("Code")


class MissingCodeError(BackendError):
    """Some code is neither saved nor cached, and there is no compiler."""


class Executable:
    """A program, loaded on the arena as it was then. Inputs come in the order of ``program.inputs``."""

    program: Program

    def run(self, inputs: Sequence[Any], setup: bool) -> list[Any]:
        """The whole call."""
        self.feed(inputs)
        return self.finish(0 if setup else self.program.setup)

    def feed(self, inputs: Sequence[Any]) -> None:
        raise NotImplementedError

    def run_kernels(self, first: int, end: int) -> None:
        """Return only once they have finished."""
        raise NotImplementedError

    def finish(self, first: int) -> list[Any]:
        """The rest of a call, which applies all its updates or none. The results share no memory with anything."""
        raise NotImplementedError

    def inspect(self, access: Access) -> Array:
        """The values on the host, valid until the next kernel runs."""
        raise NotImplementedError

    # For the rows that a stepped loop moves. Each access is a dense run of bytes.
    def copy(self, target: Access, source: Access) -> None:
        raise NotImplementedError

    def clear(self, target: Access) -> None:
        raise NotImplementedError


class Backend(Target):
    """Making one needs no device and no compiler: only ``check`` and what follows it do."""

    name: ClassVar[str]
    runs_alone = False  # Its calls overlap with no other.

    def __init__(self, options: CompileOptions) -> None:
        self.options, self.threads = options, options.threads
        self.workers = options.threads  # A loaded function may run on fewer threads than it was planned for.
        self.warn: Callable[[str], None] | None = None  # Before it gives way to NumPy. With None, it never does.
        self.saved_code: list[dict[str, Any]] = []  # From the file that its function was loaded from.
        self.compilations = 0  # How often it has needed a compiler.
        self.sizes_vary = False  # Its code now takes extents and strides as arguments.
        self._has_code = False

    def check(self) -> None:
        """Raise ``BackendError`` if this backend cannot run here."""

    def device_array(self, value: Any) -> Any | None:
        """``value`` as an array of this backend's device, if it lives there."""
        return None

    def acquire(self, variables: Sequence[Stored]) -> None:
        """Bring this backend's view of the state up to date. Called whenever another party may have written."""
        raise NotImplementedError

    def has_room(self, program: Program) -> bool:
        raise NotImplementedError

    def reserve(self, program: Program) -> None:
        """Make room for a program. The memory may move, which voids what was loaded."""
        raise NotImplementedError

    def compile(self, program: Program, settled: bool = False) -> Callable[[], Executable]:
        """The slow part, which touches neither arena nor state. It returns the quick part, which loads the program.

        ``settled`` sizes are worth code of their own, even if the function has had others.
        """
        raise NotImplementedError

    @property
    def can_compile_ahead(self) -> bool:
        return False

    def units(self, program: Program, literal: bool) -> Sequence[Hashable]:
        """The pieces of its code that a saved function holds: for just its own sizes, or for any."""
        return ()

    def compile_ahead(self, units: Sequence[Any]) -> None:
        """Add them to ``code``."""

    def code(self) -> list[dict[str, Any]]:
        """What a saved function needs to run without a compiler, as plain values and bytes."""
        return self.saved_code

    def choose_code(self, printed: Callable[[bool], Code], is_compiled: Callable[[Code], bool], settled: bool) -> Code:
        """The first sizes get literal code. Once others would need the compiler, all new ones share general code."""
        code, is_first = printed(settled or not self.sizes_vary), not self._has_code
        self._has_code = True
        if is_compiled(code):
            return code
        if not (is_first or settled or self.sizes_vary):
            self.sizes_vary = True
            return self.choose_code(printed, is_compiled, settled)
        self.compilations += 1
        return code

    def source(self, program: Program) -> str:
        raise BackendError(f"the {self.name} backend generates no source; ask for 'native' or 'cupy'")


def physical_memory() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


class HostBackend(Backend):
    """A backend whose arena and state are NumPy arrays."""

    def __init__(self, options: CompileOptions) -> None:
        super().__init__(options)
        self.arena = np.empty(0, np.uint8)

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
