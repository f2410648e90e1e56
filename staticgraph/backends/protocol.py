"""A backend is three objects, one for each job. Each compiled function has its own.

The target tells the passes how to plan. The compiler turns a program into code. The executor owns the memory that all
of the function's programs run in. Only the last two need a C compiler or a device.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from staticgraph.backends.options import CompileOptions
from staticgraph.backends.storage import Stored
from staticgraph.errors import BackendError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.program import Access, Program
from staticgraph.ir.target import Target

Code = TypeVar("Code")
SavedCode: TypeAlias = Sequence[dict[str, Any]]  # Libraries and their keys, as plain values and bytes.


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


class Executor:
    runs_alone = False  # Its calls overlap with no other.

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


Loader: TypeAlias = Callable[[Any], Executable]  # It takes the executor of the backend that made it.


class Compiler:
    def __init__(self, saved_code: SavedCode = ()) -> None:
        self._saved_code = saved_code  # From the file that the function was loaded from.
        self._has_code = False
        self.compilations = 0  # How often it has needed a C compiler.
        self.sizes_vary = False  # Its code now takes extents and strides as arguments.

    def compile(self, program: Program, settled: bool = False) -> Loader:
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
        """Add them to ``saved_code``."""

    def saved_code(self) -> SavedCode:
        """What a saved function needs to run without a C compiler."""
        return self._saved_code

    def choose_code(self, printed: Callable[[bool], Code], is_compiled: Callable[[Code], bool], settled: bool) -> Code:
        """The first sizes get literal code. Once others would need the compiler, all new ones share general code."""
        code = printed(settled or not self.sizes_vary)
        is_first = not self._has_code
        self._has_code = True
        if is_compiled(code):
            return code
        if not (is_first or settled or self.sizes_vary):
            self.sizes_vary = True
            return self.choose_code(printed, is_compiled, settled)
        self.compilations += 1
        return code


@dataclass(frozen=True)
class Backend:
    name: str
    options: CompileOptions
    target: Target
    compiler: Compiler
    executor: Executor
    # Called before the backend gives way to NumPy. With None it never does.
    warn_of_fallback: Callable[[str], None] | None = None
