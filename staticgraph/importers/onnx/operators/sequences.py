"""Sequences whose length is known when the graph is built. They are lists of tensors, and no part of the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import DTypeError, ShapeError
from staticgraph.importers.onnx.call import Call, counted, fixed
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.sizes import Dim, below
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import expect
from staticgraph.ops.leaves import constant
from staticgraph.ops.shaping import resized
from staticgraph.ops.slicing import split


@dataclass(frozen=True)
class TensorList:
    items: tuple[Tensor, ...]


def _items(sequence: object) -> tuple[Tensor, ...]:
    if not isinstance(sequence, TensorList):
        raise DTypeError("got a tensor, expected a sequence")
    return sequence.items


def _place(call: Call, position: Tensor, count: int, last: int) -> int:
    (place,) = counted("position", call.ints("position", position), 1)
    if not -count <= place <= last:
        raise ShapeError(f"got position {place} in a sequence of {count}, expected {-count} to {last}")
    return place + count if place < 0 else place


def _split(call: Call, x: Tensor, given: Tensor | None = None) -> list[TensorList]:
    axis = call.axis(x.ndim)
    counts: list[Dim] = [1] if given is None else call.sizes("split", given)
    if given is None or given.ndim == 0:
        size, each = fixed("number of parts", x.shape[axis]), fixed("split", counts[0])
        if each < 1:
            raise ShapeError(f"got split={each}, expected at least 1")
        counts = [min(each, size - start) for start in range(0, size, each)]
    if any(below(count, 0) for count in counts):
        raise ShapeError(f"got parts of {counts}, expected none below 0")
    parts = split(expect(x, resized(x.shape, axis, sum(counts)), f"for parts of {counts}, the input"), axis, counts)
    return [TensorList(tuple(F.squeeze(y, axis) if given is None and not call["keepdims"] else y for y in parts))]


def _at(call: Call, sequence: TensorList, position: Tensor) -> Tensor:
    items = _items(sequence)
    return items[_place(call, position, len(items), len(items) - 1)]


def _insert(call: Call, sequence: TensorList, x: Tensor, position: Tensor | None = None) -> list[TensorList]:
    items = _items(sequence)
    place = len(items) if position is None else _place(call, position, len(items), len(items))
    return [TensorList((*items[:place], x, *items[place:]))]


def _erase(call: Call, sequence: TensorList, position: Tensor | None = None) -> list[TensorList]:
    items = _items(sequence)
    place = _place(call, constant(np.array(-1, INT64)) if position is None else position, len(items), len(items) - 1)
    return [TensorList(items[:place] + items[place + 1 :])]


CONVERTERS: dict[str, Callable[..., Any]] = {
    "ConcatFromSequence": lambda call, xs: (F.stack if call["new_axis"] else F.concat)(_items(xs), call["axis"]),
    "SequenceAt": _at,
    "SequenceConstruct": lambda call, *xs: [TensorList(xs)],
    "SequenceEmpty": lambda call: [TensorList(())],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda call, xs: constant(np.array(len(_items(xs)), INT64)),
    "SplitToSequence": _split,
}
# Those whose first operand may be a sequence. A Loop may carry any number.
READERS = ("ConcatFromSequence", "Identity", "SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength")
