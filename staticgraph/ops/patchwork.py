"""The gradient of many slices of one tensor, at about the cost of the slices themselves.

Padding each slice's gradient with zeros and adding them up would cost the whole tensor for each slice.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from staticgraph.ir.sizes import Shape, Size, is_static
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.leaves import Constant, constant
from staticgraph.ops.shaping import Ints, reshape, resized
from staticgraph.ops.slicing import Concat, Pad, Slice, narrow, pad


@dataclass(frozen=True)
class Patchwork(Op):
    """The sum of its operands, each put in its place among zeros."""

    kind = Kind.COMPOSITE
    places: tuple[Pad, ...]

    def infer(self, *parts: Tensor) -> Spec:
        return Spec(self.places[0].shape, parts[0].dtype)

    def gradient(self, gy: Tensor, y: Tensor, *parts: Tensor) -> list[Tensor]:
        return [Slice(place.starts, place.steps, x.shape)(gy) for place, x in zip(self.places, parts, strict=True)]

    def expand(self, *parts: Tensor) -> Tensor:
        shape, zero = self.places[0].shape, constant(np.zeros((), parts[0].dtype))
        terms = []
        by_steps: dict[Ints, list[_Piece]] = defaultdict(list)
        for place, x in zip(self.places, parts, strict=True):
            cut = [axis for axis in range(x.ndim) if x.shape[axis] != shape[axis] or place.steps[axis] != 1]
            known = is_static(size for axis in cut for size in (place.starts[axis], x.shape[axis], shape[axis]))
            if not known:  # An export keeps named sizes, and then it is not known which slices overlap.
                terms.append(place(x, zero))
            elif 0 not in x.shape:
                by_steps[tuple(map(abs, place.steps))].append(_forwards(x, place))
        terms += [_strided_sum(pieces, steps, shape) for steps, pieces in by_steps.items()]
        return functools.reduce(Tensor.__add__, terms) if terms else full(shape, 0, zero.dtype)


def is_zero_padding(x: Tensor) -> bool:
    return isinstance(x.op, Pad) and isinstance(fill := x.inputs[1].op, Constant) and not any(fill.data)


def sum_of_padded(padded: Sequence[Tensor]) -> Tensor:
    if len(padded) == 1:
        return padded[0]
    places = tuple(x.op for x in padded if isinstance(x.op, Pad))
    return Patchwork(places)(*(x.inputs[0] for x in padded))


class _Piece(NamedTuple):
    """A value and the index of its first element. Only an axis that every piece spans may have a named size."""

    value: Tensor
    starts: Ints

    def end(self, axis: int) -> int:
        return self.starts[axis] + self.value.dims[axis]


def _forwards(x: Tensor, place: Pad) -> _Piece:
    flips = tuple(-1 if step < 0 else 1 for step in place.steps)
    lasts = tuple(size - 1 if flip < 0 else 0 for size, flip in zip(x.dims, flips, strict=True))
    starts = (start + step * last for start, step, last in zip(place.starts, place.steps, lasts, strict=True))
    lowest = tuple(0 if isinstance(start, Size) else start for start in starts)
    return _Piece(Slice(lasts, flips, x.shape)(x) if -1 in flips else x, lowest)


def _strided_sum(pieces: list[_Piece], steps: Ints, shape: Shape) -> Tensor:
    """An axis that is sliced with a step is cut into rows of that length. Each slice is then a column of those."""
    axis = next((axis for axis, step in enumerate(steps) if step != 1), None)
    if axis is None:
        value, starts = _sum(pieces)
        return pad(value, starts, shape)

    def widened(values: Shape, rows: object, column: int) -> Ints:
        return (*values[:axis], rows, column, *values[axis + 1 :])  # type: ignore[arg-type]

    step, rows = steps[axis], -(-shape[axis] // steps[axis])
    columns = [
        _Piece(reshape(x, widened(x.shape, x.shape[axis], 1)), widened(starts, *divmod(starts[axis], step)))
        for x, starts in pieces
    ]
    total = _strided_sum(columns, widened(steps, 1, 1), widened(shape, rows, step))
    return narrow(reshape(total, resized(shape, axis, rows * step)), axis, 0, shape[axis])


def _sum(pieces: list[_Piece]) -> _Piece:
    """Over the smallest box that holds them all. Pieces that lie apart are concatenated, and others halved."""
    first = pieces[0]
    axes = [
        axis
        for axis in range(first.value.ndim)
        if any((p.starts[axis], p.value.shape[axis]) != (first.starts[axis], first.value.shape[axis]) for p in pieces)
    ]
    if not axes:
        return _Piece(functools.reduce(Tensor.__add__, (piece.value for piece in pieces)), first.starts)
    starts, shape = list(first.starts), list(first.value.dims)
    for axis in axes:
        starts[axis] = min(piece.starts[axis] for piece in pieces)
        shape[axis] = max(piece.end(axis) for piece in pieces) - starts[axis]
    for axis in axes:
        runs = _runs(pieces, axis)
        if len(runs) > 1:
            return _Piece(_side_by_side([_sum(run) for run in runs], axis, tuple(starts), tuple(shape)), tuple(starts))
    widest = max(axes, key=lambda axis: len({piece.starts[axis] for piece in pieces}))
    ordered = sorted(pieces, key=lambda piece: (piece.starts[widest], piece.end(widest)))
    halves = _sum(ordered[: len(ordered) // 2]), _sum(ordered[len(ordered) // 2 :])
    left, right = (_in_box(half, tuple(starts), tuple(shape)) for half in halves)
    return _Piece(left + right, tuple(starts))


def _runs(pieces: list[_Piece], axis: int) -> list[list[_Piece]]:
    """Sets of pieces that share no index on ``axis``, in order."""
    runs: list[list[_Piece]] = []
    end = 0
    for piece in sorted(pieces, key=lambda piece: piece.starts[axis]):
        if not runs or piece.starts[axis] >= end:
            runs.append([])
        runs[-1].append(piece)
        end = max(end, piece.end(axis))
    return runs


def _in_box(piece: _Piece, starts: Ints, shape: Shape) -> Tensor:
    return pad(piece.value, tuple(own - start for own, start in zip(piece.starts, starts, strict=True)), shape)


def _side_by_side(pieces: list[_Piece], axis: int, starts: Ints, shape: Ints) -> Tensor:
    parts, end = [], starts[axis]
    for piece in pieces:
        if gap := piece.starts[axis] - end:
            parts.append(full(resized(shape, axis, gap), 0, piece.value.dtype))
        own = (*starts[:axis], piece.starts[axis], *starts[axis + 1 :])
        parts.append(_in_box(piece, own, resized(shape, axis, piece.value.shape[axis])))
        end = piece.end(axis)
    return Concat(axis)(*parts)
