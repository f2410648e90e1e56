"""State that lies in the memory of PyTorch's tensors, so that a call copies no weights.

A function packs the weights that it only reads once, and so must learn of every write to them. ``_version`` misses
those through ``.data``. Copy-on-write misses none: a storage that has been lazily cloned loses that mark at the next
write, and once the clone is gone it copies nothing for it. Memory that others can write to directly, such as a NumPy
array's, counts as written before each call.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable

import numpy as np
import torch

from staticgraph.backends.storage import Clock
from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.tape import Layout
from staticgraph.importers.torch.tensors import checked_dtype
from staticgraph.ir.dtypes import Array
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.leaves import State
from staticgraph.ops.shaping import transpose
from staticgraph.runtime.state import Variable, last_write, mark_written

address_of = torch.Tensor.const_data_ptr  # Unlike data_ptr, it does not count as a write.
_is_unwritten = torch._C._is_cow_tensor
_clocks: weakref.WeakKeyDictionary[torch.UntypedStorage, Clock] = weakref.WeakKeyDictionary()  # For all functions.


def fed_state(value: Array, name: str) -> Variable:
    """State that is set anew before each call, so that nothing which follows from it is kept between calls."""
    variable = Variable(value, name)
    variable.op = State(name, is_fed=True)
    return variable


class Borrowed(Variable):
    """A dense tensor, with its axes in the order that they have in memory."""

    __slots__ = ("address", "order", "tensor")

    def __init__(self, tensor: torch.Tensor, name: str) -> None:
        dtype = checked_dtype(tensor, name)
        self.tensor = tensor.detach()  # It keeps the memory, even if the user's tensor gets other data.
        self.address, self.order = tensor.data_ptr(), Layout.of(tensor).memory_order()
        memory = (ctypes.c_char * tensor.nbytes).from_address(self.address)  # numpy() would mark the storage as lent.
        array = np.frombuffer(memory, dtype).reshape([tensor.shape[axis] for axis in self.order])
        super().__init__(array, name, trainable=tensor.requires_grad, borrowed=True)
        self.clocks.append(_clocks.setdefault(tensor.untyped_storage(), Clock()))

    def host(self) -> Array:
        if address_of(self.tensor) != self.address:
            raise ArgumentError(f"PyTorch has moved {self.name}; call the step, and take its function again")
        return super().host()


class Shared:
    """The variables of one function."""

    def __init__(self) -> None:
        self.variables: dict[torch.Tensor, Borrowed] = {}
        self._latest: dict[torch.Tensor, Tensor] = {}
        self._assigned: dict[torch.Tensor, None] = {}
        self._names: set[str] = set()

    def hold(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if tensor not in self.variables:
            if not Layout.of(tensor).is_dense():
                raise ArgumentError(f"{name} is a view with gaps; make it contiguous")
            while name in self._names:
                name += "_"
            self._names.add(name)
            variable = self.variables[tensor] = Borrowed(tensor, name)
            self._latest[tensor] = _permuted(variable, np.argsort(variable.order).tolist())
        return tensor

    def latest(self, tensor: torch.Tensor) -> Tensor:
        return self._latest[tensor]

    def assign(self, tensor: torch.Tensor, value: Tensor) -> None:
        self._latest[tensor] = cast(value, self.variables[tensor].dtype)
        self._assigned[tensor] = None

    def updates(self) -> dict[Variable, Tensor]:
        return {self.variables[x]: _permuted(self._latest[x], self.variables[x].order) for x in self._assigned}


def _permuted(x: Tensor, axes: list[int]) -> Tensor:
    return x if axes == sorted(axes) else transpose(x, tuple(axes))


class Lender:
    """Tells a function, before each of its calls, what PyTorch has done to its variables."""

    def __init__(self, state: Iterable[Variable], updated: Iterable[Variable], has_device: bool) -> None:
        self._on_device = list(state) if has_device else []
        self._updated = [variable for variable in updated if isinstance(variable, Borrowed)]
        self._read = [
            variable for variable in state if isinstance(variable, Borrowed) and variable not in set(self._updated)
        ]
        self._updated_tensors = [variable.tensor for variable in self._updated]
        self._addresses = [variable.address for variable in self._updated]
        self._read_tensors = [variable.tensor for variable in self._read]

    def __call__(self) -> None:
        if not all(map(_is_unwritten, self._read_tensors)):
            self._note_writes()
        if self._updated:
            # data_ptr counts as a write, which tells the functions that only read these tensors.
            if list(map(torch.Tensor.data_ptr, self._updated_tensors)) != self._addresses:
                for variable in self._updated:
                    variable.host()
            torch._C._increment_version(self._updated_tensors)
        if self._on_device:
            mark_written(self._on_device)

    def _note_writes(self) -> None:
        last_write.mark = object()  # The function then looks at each variable, and at whether it has moved.
        for variable in self._read:
            if not _is_unwritten(variable.tensor):
                storage = variable.tensor.untyped_storage()
                _clocks[storage].ticks += 1
                if storage.resizable() and not storage.is_shared():
                    torch._lazy_clone(variable.tensor)
