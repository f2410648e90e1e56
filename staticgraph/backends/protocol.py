"""A backend is three objects, one for each job. Each compiled function has its own.

The target tells the passes how to plan. The compiler turns a program into code. The executor owns the memory that all
of the function's programs run in. Only the last two need a C compiler or a device.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from staticgraph.backends.options import CompileOptions
from staticgraph.backends.storage import Stored
from staticgraph.errors import BackendError
from staticgraph.ir.dtypes import Array, DType
from staticgraph.ir.extents import Values
from staticgraph.ir.formulas import Formulas
from staticgraph.ir.program import Access, Program, aligned
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Tensor

SavedCode: TypeAlias = Sequence[dict[str, Any]]  # Libraries and their keys, as plain values and bytes.


class MissingCodeError(BackendError):
    """Some code is neither saved nor cached, and there is no compiler."""


class Signature(NamedTuple):
    """The arguments of a function that need no checks in Python."""

    types: Sequence[tuple[Sequence[int], DType]]  # The shape and the dtype of each. ``~n`` is the named size ``n``.
    used: Sequence[int]  # The argument for each input of the program.
    formulas: Formulas | None  # Which sizes it serves, if there are names.
    may_run_briefly: bool


class Executable:
    """A program, loaded on the arena as it was then. Inputs come in the order of ``program.inputs``."""

    program: Program
    # Whether it can run on a function's arguments as they are. If so, it has taken on their sizes.
    takes: Callable[[tuple[Any, ...]], int] = staticmethod(lambda arguments: False)
    # The same, and it then appends the results to the list, with no Python running meanwhile in any thread.
    run_briefly: Callable[[tuple[Any, ...], list[Any]], int] = staticmethod(lambda arguments, results: False)

    def open_gate(self, signature: Signature) -> bool:
        """Have those two take such arguments, if the backend can."""
        return False

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The whole call, but for the setup."""
        self.feed(inputs)
        return self.finish(self.program.setup)

    def feed(self, inputs: Sequence[Any]) -> None:
        raise NotImplementedError

    def run_kernels(self, first: int, end: int) -> None:
        """Return only once they have finished."""
        raise NotImplementedError

    def finish(self, first: int) -> list[Any]:
        """The rest of a call, which applies all its updates or none. The results share no memory with anything."""
        raise NotImplementedError

    def start(self, inputs: Sequence[Any], pause: int) -> None:
        """A call up to that kernel."""
        self.feed(inputs)
        self.run_kernels(self.program.setup, pause)

    def resume(self, inputs: Sequence[Any], pause: int, memory: Sequence[Array | None]) -> list[Any]:
        """The rest of it. The arena holds again what the call had left there, and the inputs are those of its start.

        It may put each of the first results into those bytes of ``memory``.
        """
        return self.finish(pause + 1)

    def inspect(self, access: Access) -> Array:
        """The values on the host, valid until the next kernel runs."""
        raise NotImplementedError

    def write(self, access: Access, values: Array) -> None:
        """To a dense, row-major part of the arena."""
        raise NotImplementedError

    # For the rows that a stepped loop moves. Each access is a dense run of bytes.
    def copy(self, target: Access, source: Access) -> None:
        raise NotImplementedError

    def clear(self, target: Access) -> None:
        raise NotImplementedError


class Room(NamedTuple):
    """The memory that some programs need, in bytes."""

    arena: int  # With the hoisted values.
    scratch: int
    hoisted: Mapping[Hashable, int]  # By key.
    growth: int = 0  # What the arena of the same plan needs more at its largest sizes.

    @property
    def working(self) -> int:
        """The arena without the hoisted values."""
        return self.arena - sum(map(aligned, self.hoisted.values()))

    def with_room_for(self, other: Room) -> Room:
        hoisted = {**self.hoisted, **{key: max(own, self.hoisted.get(key, 0)) for key, own in other.hoisted.items()}}
        arena = max(self.working, other.working) + sum(map(aligned, hoisted.values()))
        return Room(arena, max(self.scratch, other.scratch), hoisted)


class Executor:
    runs_alone = False  # Its calls overlap with no other.
    keeps_hoisted = False  # Otherwise they lie in the arena, and are lost when another program runs.
    openmp = 0  # The address of ``GOMP_parallel``, if kernels should run on the threads of that library.

    def device_array(self, value: Any) -> Any | None:
        """``value`` as an array of this backend's device, if it lives there."""
        return None

    def acquire(self, variables: Sequence[Stored]) -> None:
        """Bring this backend's view of the state up to date. Called whenever another party may have written."""
        raise NotImplementedError

    def has_room(self, room: Room) -> bool:
        raise NotImplementedError

    def spare(self, room: Room) -> tuple[int, int]:
        """By how many bytes the arena and the scratch of a room that it has could be larger."""
        return 0, 0

    def reserve(self, room: Room) -> Collection[Hashable]:
        """The memory may move, which voids what was loaded. Returns the keys of the hoisted values that are lost."""
        raise NotImplementedError


# It takes the executor of the backend that made it, and the values of the program's extents.
Loader: TypeAlias = Callable[[Any, Values], Executable]


class Code(NamedTuple):
    load: Loader
    is_literal: bool = True  # Otherwise it serves all sizes of its program.
    record: Any = None  # What ``Compiler.restore`` takes.


class Compiler:
    # All that its plans and code depend on beside the graph and the options. With None no plan goes to the cache.
    identity: str | None = None

    def __init__(self, saved_code: SavedCode = ()) -> None:
        self._saved_code = saved_code  # From the file that the function was loaded from.
        self.compilations = 0  # How often it has needed a C compiler.

    def anticipate(self, nodes: Iterable[Tensor]) -> None:
        """Their graph is about to be planned, which leaves the other cores free."""

    def compile(self, program: Program, literal: bool) -> Code:
        """The slow part, which touches neither arena nor state. It returns the quick part, which loads the program.

        ``literal`` asks for extents and strides as a part of the code. Otherwise they are its arguments.
        """
        raise NotImplementedError

    def restore(self, outline: Program, record: Any) -> Loader | None:
        """The code of an earlier process, unless that needs a C compiler again."""
        return None

    @property
    def can_compile_ahead(self) -> bool:
        return False

    def units(self, program: Program, literal: bool) -> Sequence[Hashable]:
        """The pieces of its code: for just its own sizes, or for any."""
        return ()

    def compile_ahead(self, units: Sequence[Any]) -> None:
        """Add them to the cache, and to ``saved_code``."""

    def saved_code(self) -> SavedCode:
        """What a saved function needs to run without a C compiler."""
        return self._saved_code

    def for_older_processors(self) -> tuple[Target, Compiler] | None:
        """A second kind of code that a saved function holds."""
        return None


@dataclass(frozen=True)
class Backend:
    name: str
    options: CompileOptions
    target: Target
    compiler: Compiler
    executor: Executor
    # Called before the backend gives way to NumPy. With None it never does.
    warn_of_fallback: Callable[[str], None] | None = None
