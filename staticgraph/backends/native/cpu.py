"""What the kernels need to know about a processor."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from staticgraph.backends.native.extensions import enabled_by
from staticgraph.backends.native.host import has_fast_bfloat16
from staticgraph.backends.native.microkernels import (
    BF16,
    F32,
    FAST_BFLOAT16,
    I8,
    Element,
    Microkernel,
    find_microkernel,
)
from staticgraph.errors import BackendError
from staticgraph.ir.extents import maximum, minimum, typical, varies
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.precision import is_rounded, may_round

LINE_BYTES = 64
PANEL_BYTES = 20 << 10  # Of b, that the microkernel reuses from the first-level cache.
STREAMED_BYTES = 128 << 10  # A smaller array is likely to be in the cache already, so it is not prefetched.
STRIP = 8  # Columns that can each be walked down at once, even if all fall into one set of the cache.
USUAL_CACHE_BYTES = 512 << 10
# Below this many cycles, waking another thread and moving the data to it cost more than they save.
PARALLEL_CYCLES = 24_000
TASKS_PER_THREAD = 6  # Enough for stealing to even out a core that is slower for a while.


class Limits(NamedTuple):
    """What decides the stack and the scratch of a kernel. In C, ``most_side`` is ``SG_MOST_SIDE``."""

    most_side: int = 512  # Of a block of a matmul.
    most_chunk: int = 512  # Of the innermost loop of generated code, where it has temporaries.
    scatter_columns: int = 256
    attention_block: int = 64  # Queries, and keys, in a tile of scores.
    listed_rows: int = 256  # Offsets that a convolution lists at once.
    transformed_taps: int = 8192  # Weights that wait for Winograd's transform.
    roomy_bytes: int = 1 << 20  # A convolution's scratch beyond this counts against its design.


USUAL_LIMITS = Limits()
PORTABLE_LIMITS = Limits(
    most_side=32,
    most_chunk=32,
    scatter_columns=32,
    attention_block=8,
    listed_rows=32,
    transformed_taps=1,
    roomy_bytes=4 << 10,
)


@dataclass(frozen=True)
class Cpu:
    features: tuple[str, ...] = ()  # Names from extensions.py, or "portable".
    cache_bytes: int = USUAL_CACHE_BYTES  # The second level, of one core.

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", tuple(self.features))  # From a file, they come as a list.

    @property
    def portable(self) -> bool:
        """Plain C for little memory: one lane, one thread, no Winograd and no second copy of weights."""
        return "portable" in self.features

    @property
    def limits(self) -> Limits:
        return PORTABLE_LIMITS if self.portable else USUAL_LIMITS

    @property
    def vector_bytes(self) -> int:
        return self.microkernel(F32).vector_bytes

    def without(self, *features: str) -> Cpu:
        return replace(self, features=tuple(own for own in self.features if own not in features))

    def microkernel(self, operand: Element) -> Microkernel:
        row = find_microkernel(self.features, operand.c_type)
        if row is None:
            raise BackendError(f"the native backend has no microkernel for {operand.name} on this processor")
        return row


def from_macros(macros: Collection[str]) -> Cpu:
    """The processor that a compiler with these predefined macros builds for."""
    features = enabled_by(macros)
    return Cpu(features + (FAST_BFLOAT16,) * ("avx512f" in features and has_fast_bfloat16()), _cache_bytes())


@functools.cache
def _cache_bytes() -> int:
    try:
        kilobytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return USUAL_CACHE_BYTES
    return min(max(kilobytes, 256), 1024) << 10  # Two threads of a core may share a larger one.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def even_block(total: int, most: int, unit: int = 1) -> int:
    """The size, in whole ``unit``s and about ``most`` at most, that divides ``total`` into the most equal blocks."""
    return round_up(ceil_div(total, ceil_div(total, maximum(unit, most // unit * unit))), unit)


def fitted_block(total: int, block: int, unit: int) -> int:
    """For a total that varies: as many equal blocks as ``block`` gives for the typical one, and none larger."""
    if not varies(total):
        return block
    count = ceil_div(typical(total), block)
    return minimum(round_up(block, unit), round_up(ceil_div(total, count), unit))


@dataclass(frozen=True)
class Machine:
    """A processor, as the kernels for one type of operand see it."""

    cpu: Cpu
    operand: Element
    threads: int
    winograd: bool = False  # Whether it may be used.
    serves: bool = False  # The step trains nothing, and is no body of a loop.
    precision: str = "float32"  # The lowest that products may use.

    @functools.cached_property
    def microkernel(self) -> Microkernel:
        return self.cpu.microkernel(self.operand)

    @functools.cached_property
    def itemsize(self) -> int:
        """Of a sum."""
        return self.microkernel.sum.itemsize

    @functools.cached_property
    def lanes(self) -> int:
        return self.microkernel.lanes

    @functools.cached_property
    def panel(self) -> int:
        return self.lanes * self.microkernel.tile.vectors

    @property
    def tile_rows(self) -> int:
        return self.microkernel.tile.rows

    @functools.cached_property
    def in_pairs(self) -> Machine | None:
        """The same with the microkernel for bfloat16, if the processor has one."""
        has_row = self.operand == F32 and find_microkernel(self.cpu.features, BF16.c_type) is not None
        return replace(self, operand=BF16, winograd=False) if has_row else None

    def for_product(self, node: Tensor) -> Machine | None:
        """``in_pairs``, if the product may use it."""
        is_allowed = all(map(is_rounded, node.inputs)) or (self.precision != "float32" and may_round(node))
        return self.in_pairs if is_allowed else None

    @property
    def is_integer(self) -> bool:
        return self.operand == I8

    def words(self, steps: int) -> int:
        return ceil_div(steps, self.microkernel.depth_interleave)

    def vectors(self, count: int) -> int:
        return -(-count // self.lanes)

    def padded(self, count: int) -> int:
        return round_up(count, self.lanes)

    def odd_lines(self, count: int) -> int:
        """Rows this far apart use every set of the cache."""
        line = LINE_BYTES // self.itemsize
        return count if self.cpu.portable else (ceil_div(count, line) // 2 * 2 + 1) * line

    def pitch(self, count: int) -> int:
        """For rows of whole vectors that the microkernel walks down."""
        return self.padded(count) if typical(count) * self.itemsize <= LINE_BYTES else self.odd_lines(count)

    def most_depth(self, columns: int) -> int:
        """The steps of a k block, whose panel of b stays in the nearest cache."""
        return max(
            128 * self.microkernel.depth_interleave,
            PANEL_BYTES // (min(self.panel, self.padded(columns)) * self.operand.itemsize),
        )

    def threads_for(self, cycles: float) -> int:
        return max(1, min(self.threads, int(2 * cycles / PARALLEL_CYCLES)))

    def step_cycles(self, rows: int, columns: int) -> float:
        return self.microkernel.step_cycles(rows, self.vectors(columns))

    def product_cycles(self, rows: int, columns: int, depth: int) -> float:
        k_blocks = 1 + depth // self.most_depth(columns)
        overhead = self.microkernel.tile_cycles(rows, self.vectors(columns))
        return self.step_cycles(rows, columns) * depth + overhead * k_blocks

    def lanewise_cycles(self, rows: int, vectors: int, steps: float, overhead: float) -> float:
        """``overhead`` is for each tile."""
        row = self.microkernel
        return vectors * ceil_div(rows, row.narrow_rows) * (row.costs.lanewise_step * steps + overhead)


class Scratch:
    """Lays out a workspace, in bytes."""

    def __init__(self, start: int = 0) -> None:
        self.nbytes = round_up(start, LINE_BYTES)

    def take(self, nbytes: int) -> int:
        start = self.nbytes
        self.nbytes += round_up(nbytes, LINE_BYTES)
        return start
