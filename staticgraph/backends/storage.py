"""The memory that backends work on: aligned arrays, and tensors whose value outlives a call."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import operator
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from staticgraph.errors import MemoryLimitError
from staticgraph.ir.dtypes import Array, DType
from staticgraph.ir.program import ALIGNMENT
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.leaves import State

HUGE_PAGE = 2 << 20


def refused_memory(what: str, nbytes: int) -> MemoryLimitError:
    return MemoryLimitError(
        f"the system refuses {nbytes} bytes for {what}; use smaller sizes, or set memory_limit", nbytes
    )


def _on_huge_pages(nbytes: int) -> Array:
    """Kernels walk down the columns of large arrays, which on small pages misses the TLB at every row."""
    mapping = mmap.mmap(-1, nbytes + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    raw = np.frombuffer(mapping, np.uint8)
    start = -raw.ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, (nbytes + HUGE_PAGE // 8) // HUGE_PAGE * HUGE_PAGE)
    return raw[start:]


def aligned_empty(shape: tuple[int, ...], dtype: DType, what: str) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    huge = nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        raw = _on_huge_pages(nbytes) if huge else np.empty(nbytes + ALIGNMENT, np.uint8)
    except (MemoryError, OSError, OverflowError):
        raise refused_memory(what, nbytes) from None
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def copy_all(targets: Iterable[Array], sources: Iterable[Array]) -> None:
    """All the copies or none. They allocate nothing, and no bytecode runs between them, so no Ctrl-C lands there."""
    any(map(operator.setitem, list(targets), itertools.repeat(...), list(sources)))  # type: ignore[arg-type]


class Clock:
    """Counts the writes of one writer."""

    __slots__ = ("ticks",)

    def __init__(self) -> None:
        self.ticks = 0


class Mirror(Protocol):
    """A copy of a stored tensor on a device."""

    def download(self, host: Array) -> None:
        """Bring ``host`` up to date, if the device has the newer value."""


class Stored(Tensor):
    """A tensor with a value at a fixed address, shared by every function that uses it."""

    __slots__ = ("_host", "clocks", "mirror", "trainable")

    def __init__(
        self, value: Array, name: str | None = None, *, trainable: bool = False, borrowed: bool = False
    ) -> None:
        """With ``borrowed``, the dense array ``value`` is itself the storage."""
        super().__init__(State(name), (), value.shape, value.dtype)
        self.trainable = trainable
        self._host = value if borrowed else aligned_empty(value.shape, value.dtype, "state")
        if not borrowed:
            self._host[...] = value
        self.clocks = [Clock()]  # Assignments first, then one for each function that updates it.
        self.mirror: Mirror | None = None

    @property
    def version(self) -> int:
        return sum(clock.ticks for clock in self.clocks)

    def host(self) -> Array:
        """The stored array itself, up to date. The caller has been admitted to it."""
        if self.mirror is not None:
            self.mirror.download(self._host)
        return self._host
