"""Telling a function what PyTorch has done to its state since the last call, and PyTorch what the call will do.

A function packs the weights that it only reads once, and so must learn of every write to them. ``_version`` misses
those through ``.data``. Copy-on-write misses none: a storage that has been lazily cloned loses that mark at the next
write, and once the clone is gone it copies nothing for it. That cannot watch memory which PyTorch does not own alone,
such as a mapped file's or a NumPy array's. There a checksum tells, which is cheaper than packing again.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np
import torch

import staticgraph.functions as F
from staticgraph.backends.storage import Clock
from staticgraph.importers.torch.running.sharing import Borrowed, address_of, fed_state
from staticgraph.importers.torch.running.threads import on_pytorchs_threads
from staticgraph.ir.dtypes import INT32, UINT8
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply
from staticgraph.ops.leaves import Iota
from staticgraph.runtime.function import Function, compile
from staticgraph.runtime.state import Variable, last_write, mark_written

ODD = 0x61C88647  # It spreads positions over all the bits.
_is_unwritten = torch._C._is_cow_tensor
_clocks: weakref.WeakKeyDictionary[torch.UntypedStorage, Clock] = weakref.WeakKeyDictionary()  # For all functions.


def _checksum(variable: Borrowed) -> Tensor:
    is_in_words = not variable.nbytes % INT32.itemsize
    words = fed_state(variable.host().reshape(-1).view(INT32 if is_in_words else UINT8), borrowed=True)
    return F.sum(apply("scramble", cast(words, INT32), Iota(words.shape, INT32)() * ODD))


class Lender:
    def __init__(self, function: Function) -> None:
        self._backend, self._threads = function.backend, function.threads
        self._state = list(function.state.values())
        self._borrowed = [variable for variable in self._state if isinstance(variable, Borrowed)]
        self._updated = [variable.tensor for variable in self._borrowed if variable in function.step.updates]
        self._tensors = [variable.tensor for variable in self._borrowed]
        self._addresses = [variable.address for variable in self._borrowed]
        self._watched: Sequence[Variable] = ()
        self._marked_tensors: list[torch.Tensor] = []  # Those that copy-on-write watches.
        self._summed: list[Borrowed] = []
        self._checksums: Function | None = None
        self._sums = np.empty(0, INT32)

    def __call__(self, watched: Sequence[Variable]) -> None:
        if self._updated:
            list(map(torch.Tensor.data_ptr, self._updated))  # It counts as a write, for the functions that read these.
            torch._C._increment_version(self._updated)
        if list(map(address_of, self._tensors)) != self._addresses:
            for variable in self._borrowed:
                variable.host()  # It refuses.
        if self._backend != "native":  # Only there is it worth the watch.
            mark_written(self._state)
            return
        if watched is not self._watched or not all(map(_is_unwritten, self._marked_tensors)):
            self._watch(watched)
        if self._checksums is not None and not np.array_equal(sums := self._checksums(), self._sums):
            mark_written(self._summed)
            self._sums = sums

    def _watch(self, watched: Sequence[Variable]) -> None:
        self._watched, self._marked_tensors, summed = watched, [], []
        for variable in dict.fromkeys(own for own in watched if isinstance(own, Borrowed)):
            storage = variable.tensor.untyped_storage()
            clock = _clocks.setdefault(storage, Clock())
            if clock not in variable.clocks:
                variable.clocks.append(clock)
            if not storage.resizable() or storage.is_shared():  # numpy() takes the first away.
                summed.append(variable)
                continue
            if not _is_unwritten(variable.tensor):
                clock.ticks += 1
                torch._lazy_clone(variable.tensor)
            self._marked_tensors.append(variable.tensor)
        last_write.mark = object()
        if set(summed) != set(self._summed):
            self._summed, self._sums = summed, np.empty(0, INT32)
            self._checksums = None
            if summed:
                sums = F.stack([*map(_checksum, summed)])
                self._checksums = on_pytorchs_threads(compile([], sums, backend="native", threads=self._threads))
