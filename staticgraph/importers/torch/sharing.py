"""State that lies in the memory of PyTorch's tensors, so that a step copies no weights."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import torch

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.tensors import array_of
from staticgraph.runtime.state import Variable


class Shared:
    """The variables of one function. They serve it until PyTorch gives one of the tensors other memory."""

    def __init__(self) -> None:
        self._variables: dict[torch.Tensor, Variable] = {}
        self._addresses: list[int] = []

    def variable(self, tensor: torch.Tensor, name: str, trainable: bool = False) -> Variable:
        if tensor not in self._variables:
            array_of(tensor, name)
            if not tensor.is_contiguous():
                tensor.data = tensor.data.contiguous()
            self._variables[tensor] = Variable(array_of(tensor, name), name, trainable=trainable, borrowed=True)
            self._addresses.append(tensor.data_ptr())
        return self._variables[tensor]

    @property
    def variables(self) -> Collection[Variable]:
        return self._variables.values()

    def is_current(self) -> bool:
        return [x.is_contiguous() and x.data_ptr() for x in self._variables] == self._addresses

    def check_apart(self, updated: Collection[Variable]) -> None:
        spans = sorted(zip(self._addresses, self.variables, strict=True), key=lambda pair: pair[0])
        for (start, first), (following, second) in itertools.pairwise(span for span in spans if span[1].count):
            if following < start + first.nbytes and (first in updated or second in updated):
                raise ArgumentError(f"{first.name} and {second.name} share memory; tie weights by using one Parameter")
