"""State that lies in the memory of PyTorch's tensors, so that a call copies no weights."""

from __future__ import annotations

import ctypes

import numpy as np
import torch

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.tape import Layout
from staticgraph.importers.torch.tensors import checked_dtype
from staticgraph.ir.dtypes import Array
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.leaves import State
from staticgraph.ops.shaping import transpose
from staticgraph.runtime.state import Variable

address_of = torch.Tensor.const_data_ptr  # Unlike data_ptr, it does not count as a write.


def fed_state(value: Array, name: str | None = None, borrowed: bool = False) -> Variable:
    """State that is set anew before each call, so that nothing which follows from it is kept between calls."""
    variable = Variable(value, name, borrowed=borrowed)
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
