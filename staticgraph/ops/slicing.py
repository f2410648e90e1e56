"""Taking a part of a tensor, and putting parts together."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from staticgraph.errors import BoundsError, DTypeError, ShapeError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.sizes import Dim, Shape, Size, below, shapes_differ
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.leaves import constant
from staticgraph.ops.shaping import Ints, View, ints, resized


def _check_range(starts: Shape, steps: Ints, counts: Shape, shape: Shape) -> None:
    for axis, (start, step, count, size) in enumerate(zip(starts, steps, counts, shape, strict=True)):
        if not isinstance(count, Size) and count:  # A count that is a named size is that of a range cut to fit.
            for index in (start, start + step * (count - 1)):
                if below(index, 0) or below(size - 1, index):
                    shown = index - size if below(index, 0) else index
                    raise BoundsError(
                        f"get_item: index {shown} is out of range on axis {axis}, "
                        f"expected at least {-size} and below {size}"
                    )


def _slices(starts: Shape, steps: Ints, counts: Shape) -> tuple[slice, ...]:
    def one(start: int, step: int, count: int) -> slice:
        stop = start + step * count
        return slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0)

    return tuple(map(one, ints(starts), steps, ints(counts)))


@dataclass(frozen=True)
class Slice(View):
    """``y[i] = x[starts + i * steps]``."""

    starts: Shape
    steps: Ints
    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        _check_range(self.starts, self.steps, self.shape, x.shape)
        return Spec(self.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return x[_slices(self.starts, self.steps, self.shape)]

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (Pad(self.starts, self.steps, x.shape)(gy, constant(np.zeros((), gy.dtype))),)

    def restride(self, shape: Ints, strides: Ints) -> tuple[Ints, int]:
        offset = sum(start * stride for start, stride in zip(ints(self.starts), strides, strict=True))
        return tuple(stride * step for stride, step in zip(strides, self.steps, strict=True)), offset


@dataclass(frozen=True)
class Pad(Op):
    """``y[starts + i * steps] = x[i]``, and the constant scalar ``fill`` elsewhere: the transpose of Slice."""

    kind = Kind.GATHER
    starts: Shape
    steps: Ints
    shape: Shape

    def infer(self, x: Tensor, fill: Tensor) -> Spec:
        _check_range(self.starts, self.steps, x.shape, self.shape)
        return Spec(self.shape, x.dtype)

    def reference(self, x: Array, fill: Array) -> Array:
        y = np.full(ints(self.shape), fill, x.dtype)
        y[_slices(self.starts, self.steps, x.shape)] = x
        return y

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor, fill: Tensor) -> tuple[Tensor, None]:
        return Slice(self.starts, self.steps, x.shape)(gy), None

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return broadcast(node.inputs[1], self.shape)


@dataclass(frozen=True)
class Concat(Op):
    kind = Kind.CONCAT
    axis: int

    def infer(self, *xs: Tensor) -> Spec:
        first = xs[0]
        for x in xs:
            if x.dtype != first.dtype:
                raise DTypeError(f"concat: got {first.dtype} and {x.dtype}, expected one dtype")
            if x.ndim != first.ndim or shapes_differ(
                resized(x.shape, self.axis, 0), resized(first.shape, self.axis, 0)
            ):
                raise ShapeError(
                    f"concat: got {first.shape} and {x.shape}, expected to differ only on axis {self.axis}"
                )
        return Spec(resized(first.shape, self.axis, sum(x.shape[self.axis] for x in xs)), first.dtype)

    def reference(self, *xs: Array) -> Array:
        return np.concatenate(xs, self.axis)

    def gradient(self, gy: Tensor, y: Tensor, *xs: Tensor) -> list[Tensor]:
        return split(gy, self.axis, [x.shape[self.axis] for x in xs])

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return self(*(x for x in node.inputs if 0 not in x.shape))


def narrow(x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    return Slice(resized((0,) * x.ndim, axis, start), (1,) * x.ndim, resized(x.shape, axis, count))(x)


def split(x: Tensor, axis: int, counts: Sequence[Dim]) -> list[Tensor]:
    starts = itertools.accumulate([0, *counts])
    return [narrow(x, axis, start, count) for start, count in zip(starts, counts, strict=False)]


def pad(x: Tensor, before: Shape, shape: Shape, fill: float = 0) -> Tensor:
    if shape == x.shape:
        return x
    with np.errstate(over="ignore"):
        return Pad(before, (1,) * x.ndim, shape)(x, constant(np.array(fill).astype(x.dtype)))
