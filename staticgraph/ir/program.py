"""What backends run: kernels in order, over buffers at fixed offsets of one arena."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from staticgraph.ir.dtypes import DType
from staticgraph.ir.tensor import Kind, Result, Tensor

ALIGNMENT = 64  # Of every buffer, in bytes.


@dataclass(eq=False)
class Buffer:
    """A run of bytes: the memory of ``home``, if that is a variable or a constant, else a part of the arena."""

    nbytes: int
    home: Tensor | None = None


@dataclass(slots=True, unsafe_hash=True)  # Never changed, but frozen ones are slow to make.
class Access:
    """Element ``i`` lies ``offset + sum(i * strides)`` elements into the buffer.

    A float32 value may lie there as bfloat16.
    """

    buffer: Buffer
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(eq=False)
class Kernel:
    """One pass over ``shape``.

    ``body`` is evaluated for each element, operands first. With an ``anchor`` (a heavy or host
    operator) the body is its epilogue or its ``Result`` nodes, and ``loads`` are the nodes that it evaluates while it
    reads its operands. Any other operand is in ``reads``, as are all operands of a gather.

    With a ``row_axis``, the body also holds what follows from reductions along that axis, and the broadcasts that
    bring it back to the row. It may reduce over all the other axes too.
    """

    shape: tuple[int, ...]
    body: tuple[Tensor, ...]
    reads: dict[Tensor, Access]
    writes: dict[Tensor, Access]
    anchor: Tensor | None = None
    loads: tuple[Tensor, ...] = ()
    workspace: Buffer | None = None  # Scratch memory, of the size that the target asked for.
    row_axis: int | None = None
    precision: str | None = None  # Of a product's operands.

    @property
    def nodes(self) -> tuple[Tensor, ...]:
        return self.loads + (() if self.anchor is None else (self.anchor,)) + self.body

    @property
    def results(self) -> dict[int, Access]:
        """Where each result of an anchor without an epilogue goes, by its number. Unused ones are left out."""
        return {node.op.index if isinstance(node.op, Result) else 0: write for node, write in self.writes.items()}

    @property
    def is_plain(self) -> bool:
        return self.anchor is None and self.row_axis is None

    @property
    def on_host(self) -> bool:
        return self.anchor is not None and self.anchor.op.kind is Kind.HOST

    @property
    def writes_state(self) -> bool:
        return any(access.buffer.home is not None for access in self.writes.values())

    def start_of(self, value: Tensor) -> Tensor | None:
        """The operand that the anchor can turn into this result where it lies."""
        node = self.anchor
        if node is None or (value is not node and not isinstance(value.op, Result)):
            return None
        place = node.op.starts_from(value.op.index if isinstance(value.op, Result) else 0)
        return None if place is None or node.inputs.count(node.inputs[place]) > 1 else node.inputs[place]

    def buffers(self) -> Iterator[Buffer]:
        for access in (*self.reads.values(), *self.writes.values()):
            yield access.buffer
        if self.workspace is not None:
            yield self.workspace


@dataclass(frozen=True, eq=False)
class Hoisted:
    """A value that the setup computes and the step reads."""

    key: Hashable  # Equal in all programs that compute the same bytes.
    kernels: tuple[int, ...]  # Those of the setup that it needs.
    state: tuple[Tensor, ...]  # The variables that it follows from.


@dataclass(eq=False)
class PausePoint:
    """What a caller needs to stop a program before its ``Pause``, and to go on after it."""

    kernel: int
    outputs: list[Access]
    answers: dict[int, Access]  # Those that are used.
    kept: list[Access]  # The bytes of the arena that must outlast the pause.
    read_later: list[Tensor]  # The inputs and the variables.


@dataclass(eq=False)
class Program:
    """The first ``setup`` kernels read only state that the program does not update, and constants.

    They need to run again only when that state has changed. What they leave for the step is ``hoisted``. It lies at the
    top of the arena, and an executor may keep it elsewhere, to share it among programs.

    In a program for a range of sizes, any size, stride or offset may be an ``Extent``.
    """

    kernels: list[Kernel]
    inputs: dict[Tensor, Access]  # Those that are used.
    outputs: list[tuple[Tensor, Access]]  # Dense and row-major.
    updates: dict[Tensor, Tensor]  # The node that each updated variable holds at the end.
    setup: int = 0
    hoisted: dict[Buffer, Hoisted] = field(default_factory=dict)
    offsets: dict[Buffer, int] = field(default_factory=dict)
    arena_bytes: int = 0
    pause: PausePoint | None = None

    @property
    def first_update(self) -> int:
        """The kernels before this one leave the state alone."""
        return next((index for index, kernel in enumerate(self.kernels) if kernel.writes_state), len(self.kernels))


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def sources(node: Tensor) -> list[Tensor]:
    """The leaves and computed values whose memory ``node`` addresses."""
    found, pending = [], [node]
    while pending:
        node = pending.pop()
        if node.op.kind in (Kind.VIEW, Kind.CONCAT):
            pending += node.inputs
        else:
            found.append(node)
    return found
