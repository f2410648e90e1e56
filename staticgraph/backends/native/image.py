"""A program as C runs it: one block of words, with a list of those that hold addresses.

The executor adds the real addresses to them. The C export prints them as an initializer, and leaves that to the linker.
For a range of sizes some words are extents, which get their values when a call brings its sizes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from staticgraph.backends.native import contract
from staticgraph.backends.native.contract import Address, Memory, Parts
from staticgraph.backends.native.record import Grid, Record
from staticgraph.backends.native.unit import Unit
from staticgraph.backends.storage import Stored
from staticgraph.ir.extents import Extent
from staticgraph.ir.program import Access, Buffer, Kernel, Program
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.indexing import CheckIndex

WORD_BYTES = 8
KERNEL_WORDS = contract.Kernel.word_count()
Symbol: TypeAlias = Memory | Unit | Tensor | Buffer  # A tensor is a variable or a constant.


@dataclass(frozen=True)
class Launch:
    parts: Parts
    params: Record | None
    threads: int
    checks: Sequence[CheckIndex] = ()


class Builder(Protocol):
    """Made cheaply while planning. Only ``launch`` prints code and fills tables."""

    @property
    def workspace_bytes(self) -> int:
        """In the arena, for all threads together."""

    @property
    def scratch_bytes(self) -> int:
        """For each thread."""

    def launch(self, literal: bool) -> Launch:
        """With ``literal``, extents and strides are a part of the code. Otherwise the same code serves other sizes."""


@dataclass(eq=False)
class Image:
    """It starts with an ``sg_kernel`` for each kernel of the program. One that runs in Python is left blank."""

    scratch_pitch: int
    workers: int  # The most threads that a kernel gets, whatever it was planned for.
    threads: int = 1
    words: list[Any] = field(default_factory=list)  # Ints and extents.
    relocations: dict[Symbol, list[int]] = field(default_factory=lambda: defaultdict(list))  # Those words hold offsets.
    checks: list[CheckIndex] = field(default_factory=list)  # By the number that a fault reports, less one.
    lent: Mapping[Buffer, int] = field(default_factory=dict)  # Each with its place among the inputs and results.
    apart: Collection[Buffer] = ()  # Each is a symbol of its own, since it need not lie in the arena.
    starts: list[int] = field(default_factory=list)  # Of each table and record.
    grids: dict[Grid, int] = field(default_factory=dict)  # Where each starts. Their words wait for the sizes.
    rewritten: list[int] = field(default_factory=list)  # The words that loops change as they run.
    is_literal: bool = True  # Its code serves only the sizes that it was printed for.
    is_brief: bool = False  # A call ends too soon to be worth letting other threads of Python run.

    @property
    def units(self) -> list[Unit]:
        return [symbol for symbol in self.relocations if isinstance(symbol, Unit)]

    def units_by_kernel(self, kernels: int) -> list[list[Unit]]:
        at = {place: unit for unit in self.units for place in self.relocations[unit]}
        starts = range(0, kernels * KERNEL_WORDS, KERNEL_WORDS)
        return [[at[place] for place in range(start, start + KERNEL_WORDS) if place in at] for start in starts]


def _flushes_denormals(program: Program) -> bool:
    """They are very slow on some processors. Weights and moments decay into them, and products meet those."""
    return any(isinstance(state, Stored) and state.trainable for state in program.updates)


@dataclass
class Writer:
    """Adds the kernels of a program to an image: the step itself, or the body of a loop."""

    image: Image
    program: Program
    arena: Address
    slots: Mapping[Tensor, Address]  # Of the ports that have a fixed place.
    scratch: Address
    flush: bool

    def address(self, target: Any) -> Address:
        """Of memory or code, or of a table or a record, which is added to the image."""
        if isinstance(target, Access):
            return self.address(target.buffer).plus(target.offset * target.dtype.itemsize)
        if isinstance(target, Buffer):
            if target in self.image.apart:
                return Address(target)
            home = target.home
            return (
                self.arena.plus(self.program.offsets[target]) if home is None else self.slots.get(home) or Address(home)
            )
        if isinstance(target, Address):
            return target
        if isinstance(target, Memory | Unit):
            return Address(target)
        if isinstance(target, Grid):
            if target not in self.image.grids:
                axes = [number for axis in zip(target.counts, target.strides, strict=True) for number in axis]
                self.image.grids[target] = self.append(axes + [0] * target.capacity) + len(axes)
            return Address(Memory.IMAGE, self.image.grids[target])
        if isinstance(target, np.ndarray):
            target = target.ravel().tolist()
        elif callable(target):
            target = target(self)
        return Address(Memory.IMAGE, self.append(target.words() if isinstance(target, Record) else target))

    def append(self, values: Sequence[Any]) -> int:
        words, start = self.image.words, len(self.image.words)
        self.image.starts.append(start)
        words += values
        for place, value in enumerate(values, start):
            if type(value) is int or type(value) is Extent:
                continue
            if isinstance(value, bool | np.integer):
                words[place] = int(value)
            else:
                symbol, words[place] = self.address(value)
                self.image.relocations[symbol].append(place)
        return start

    def record(self, kernel: Kernel, launch: Launch) -> contract.Kernel:
        image, checks_before = self.image, len(self.image.checks)
        image.checks += launch.checks
        image.threads = max(image.threads, launch.threads)
        return contract.Kernel(
            parts=launch.parts,
            params=launch.params,
            workspace=kernel.workspace or Memory.ARENA,
            scratch=self.scratch,
            scratch_pitch=image.scratch_pitch,
            fault=Memory.FAULT,
            checks_before=checks_before,
            threads=min(launch.threads, image.workers),
            flush=self.flush or kernel.anchor is not None,
        )

    def kernels(self, launches: Sequence[Launch | None]) -> Address:
        words: list[Any] = []
        for kernel, launch in zip(self.program.kernels, launches, strict=True):
            words += [0] * KERNEL_WORDS if launch is None else self.record(kernel, launch).words()
        return self.address(words)


def step_writer(image: Image, program: Program) -> Writer:
    return Writer(image, program, Address(Memory.ARENA), {}, Address(Memory.SCRATCH), _flushes_denormals(program))
