"""Parameters and state: tensors whose value outlives a call."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from staticgraph.errors import DTypeError, ShapeError
from staticgraph.ir.dtypes import Array, DType, as_array
from staticgraph.ir.tensor import Kind, Op, Tensor

ALIGNMENT = 64
HUGE_PAGE = 2 << 20


def _on_huge_pages(nbytes: int) -> Array:
    """Kernels walk down the columns of large arrays, which on small pages misses the TLB at every row."""
    try:
        mapping = mmap.mmap(-1, nbytes + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
    raw = np.frombuffer(mapping, np.uint8)
    start = -raw.ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, (nbytes + HUGE_PAGE // 8) // HUGE_PAGE * HUGE_PAGE)
    return raw[start:]


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    nbytes = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    huge = nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    raw = _on_huge_pages(nbytes) if huge else np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


class Clock:
    """Counts writes."""

    __slots__ = ("ticks",)

    def __init__(self) -> None:
        self.ticks = 0


# Functions share state and one thread pool, so all calls and assignments take turns.
turn = threading.RLock()
# Ticks at every write to any state. While it stands still, a function need not look at its own state.
any_write = Clock()

if hasattr(os, "register_at_fork"):  # A fork waits for the running step, so the child never sees half of one.
    os.register_at_fork(before=turn.acquire, after_in_parent=turn.release, after_in_child=turn.release)


class Mirror(Protocol):
    """A copy of a variable on a device."""

    def download(self, host: Array) -> None:
        """Bring ``host`` up to date, if the device has the newer value."""


@dataclass(frozen=True)
class State(Op):
    kind = Kind.LEAF
    label: str | None = None


class Variable(Tensor):
    """A tensor with a stored value at a fixed address, shared by every function that uses it."""

    __slots__ = ("_host", "clocks", "mirror", "owner", "role", "trainable")

    def __init__(self, value: Array, name: str | None = None, *, trainable: bool = False) -> None:
        super().__init__(State(name), (), value.shape, value.dtype)
        self.trainable = trainable
        self._host = aligned_empty(value.shape, value.dtype)
        self._host[...] = value
        self.clocks = [Clock()]  # Assignments first, then one for each function that updates it.
        self.mirror: Mirror | None = None
        # Unnamed state is called "<owner's name>.<role>", as in "0.W.adam.m".
        self.owner: Variable | None = None
        self.role: str | None = None

    @property
    def version(self) -> int:
        return sum(clock.ticks for clock in self.clocks)

    def host(self) -> Array:
        """The stored array itself, up to date. The caller holds ``turn``."""
        if self.mirror is not None:
            self.mirror.download(self._host)
        return self._host

    @property
    def value(self) -> Array:
        """A copy of the value. Assigning writes through to every compiled function."""
        with turn:
            return self.host().copy()

    @value.setter
    def value(self, value: Any) -> None:
        array = self.checked(value)
        with turn:
            self.host()[...] = array
            self.clocks[0].ticks += 1
            any_write.ticks += 1

    def checked(self, value: Any) -> Array:
        """``value`` as an array that this variable can take."""
        where = f"assigning to {self!r}"
        if isinstance(value, np.ndarray) and (value.dtype.kind == "f") != (self.dtype.kind == "f"):
            raise DTypeError(f"{where}: got dtype {value.dtype}, expected {self.dtype}")
        array = as_array(value, where, self.dtype)
        if array.shape != self.shape:
            raise ShapeError(f"{where}: got shape {array.shape}, expected {self.shape}")
        return array

    def __deepcopy__(self, memo: object) -> Variable:
        return Variable(self.value, self.name, trainable=self.trainable)
