"""From a function's arrays to the tensors that eager PyTorch would have handed out or changed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

import staticgraph.functions as F
from staticgraph.importers.torch.convert import Converter
from staticgraph.importers.torch.operators.table import in_dtype
from staticgraph.importers.torch.tape import SYMBOLIC, Node, Output, Own, Tape
from staticgraph.importers.torch.tensors import as_numpy, as_torch
from staticgraph.ir.dtypes import BOOL, FLOAT64, INT64
from staticgraph.ir.tensor import Tensor

NO_BACKWARD = (
    "a result of sg.compile_torch has no backward pass; call backward inside the compiled function, "
    "or detach the result"
)
_DTYPES = {torch.SymInt: INT64, torch.SymFloat: FLOAT64, torch.SymBool: BOOL}


class Results:
    """Outputs that share memory with an input or with each other do so here too, so they are made as views.

    The arrays are, in order: one for each piece of memory and each number, the new values of the arguments that are
    changed in place, and the shape, strides and offset of each view.
    """

    def __init__(self, tape: Tape, fed: Collection[Node]) -> None:
        self._written = {node.args[0]: value for node, value in tape.written.items() if node in fed}
        self._moved = [node.args[0] for node in tape.moved]
        wanted = [*tape.outputs, *tape.moved.values()]
        memories = [x.memory for x in wanted if isinstance(x, Output)]
        # A lone view of an intermediate value needs no more than its own elements.
        self._outputs = [
            x._replace(memory=x.value, view=None)
            if isinstance(x, Output) and x.memory.op is not Own.INPUT and x.view and memories.count(x.memory) == 1
            else x
            for x in wanted
        ]
        self._places: dict[Any, int] = {}  # Among the arrays.
        self._returned: list[Any] = []
        for x in self._outputs:
            is_computed = x.memory.op is not Own.INPUT if isinstance(x, Output) else isinstance(x, SYMBOLIC)
            if is_computed and self._key(x) not in self._places:
                self._places[self._key(x)] = len(self._returned)
                self._returned.append(x.memory if isinstance(x, Output) else x)
        self._views = [x.view for x in self._outputs if isinstance(x, Output) and x.view is not None]
        self._orders: list[list[int]] = [x.layout.memory_order() if isinstance(x, Node) else [] for x in self._returned]
        self._is_plain = (
            not (self._written or self._moved or self._views)
            and len(self._returned) == len(self._outputs)
            and all(isinstance(x, Output) and not x.requires_grad for x in self._outputs)
            and all(order == sorted(order) for order in self._orders)
        )

    @staticmethod
    def _key(x: Any) -> Any:
        return x.memory if isinstance(x, Output) else id(x)

    def needs(self) -> list[Any]:
        return [self._returned, list(self._written.values()), [(*x.shape, *x.strides, x.offset) for x in self._views]]

    def tensors(self, convert: Converter) -> tuple[list[Tensor], list[Tensor]]:
        """The results, and the rest."""
        values, written, views = convert(self.needs())
        returned = [
            F.transpose(value, order) if isinstance(x, Node) else in_dtype(value, _DTYPES[type(x)])
            for x, value, order in zip(self._returned, values, self._orders, strict=True)
        ]
        return returned, [*written, *(F.stack([in_dtype(number, INT64) for number in view]) for view in views)]

    def deliver(self, inputs: Sequence[Any], arrays: list[Any]) -> list[Any]:
        if self._is_plain:
            return [*map(as_torch, arrays[: len(self._outputs)])]
        tensors = [*map(as_torch, arrays)]
        rest = iter(tensors[len(self._returned) :])
        for place in self._written:  # copy_ would wake PyTorch's threads, which then spin on our cores.
            as_numpy(inputs[place])[...] = as_numpy(next(rest))
        torch._C._increment_version([inputs[place] for place in self._written])
        results = []
        for x in self._outputs:
            if isinstance(x, Output):
                results.append(self._tensor(x, inputs, tensors, None if x.view is None else next(rest).tolist()))
            else:
                results.append(arrays[self._places[id(x)]].item() if isinstance(x, SYMBOLIC) else x)
        count = len(results) - len(self._moved)
        for place, data in zip(self._moved, results[count:], strict=True):
            inputs[place].data = data
        return results[:count]

    def _tensor(self, output: Output, inputs: Sequence[Any], tensors: Sequence[Any], view: Any) -> Any:
        if output.memory.op is Own.INPUT:
            x = inputs[output.memory.args[0]].detach()
        else:
            x, order = tensors[self._places[output.memory]], self._orders[self._places[output.memory]]
            x = x if order == sorted(order) else x.movedim(sorted(order), order)
        if view is not None:
            ndim = len(view) // 2
            x = x.as_strided(view[:ndim], view[ndim:-1], x.storage_offset() + view[-1])
        if not output.requires_grad:
            return x
        x = x.detach().requires_grad_()
        return x if output.is_leaf else torch._C._functions.DelayedError(NO_BACKWARD, 1)(x)
