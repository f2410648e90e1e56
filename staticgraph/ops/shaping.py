"""Operators that only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from staticgraph.errors import BoundsError, DTypeError, ShapeError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.sizes import Dim, Shape, below, differ, is_static, product, shapes_differ
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.leaves import constant

Ints: TypeAlias = tuple[int, ...]


def ints(shape: Shape) -> Ints:
    return tuple(map(int, shape))


@dataclass(frozen=True)
class View(Op):
    kind = Kind.VIEW

    def restride(self, shape: Ints, strides: Ints) -> tuple[Ints, int] | None:
        """The result's strides and added offset, given the operand's; None if it takes a copy."""
        raise NotImplementedError(self.name)

    def flops(self, node: Tensor) -> int:
        return 0


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        if differ(x.size, product(self.shape)) or any(below(size, 0) for size in self.shape):
            raise ShapeError(f"reshape: got {self.shape} for a tensor of shape {x.shape}, expected {x.size} elements")
        return Spec(self.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return x.reshape(ints(self.shape))

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (reshape(gy, x.shape),)

    def restride(self, shape: Ints, strides: Ints) -> tuple[Ints, int] | None:
        if 0 in shape:
            return (0,) * len(self.shape), 0
        runs = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
        result: list[int] = []
        left, step = 1, 0  # What remains of the innermost evenly spaced run, and its spacing.
        for size in reversed(ints(self.shape)):
            while left % size:
                extent, stride = runs.pop()
                if left == 1:
                    step = stride
                elif stride != left * step:
                    return None
                left *= extent
            result.append(step if size != 1 else 0)
            left, step = left // size, step * size
        return tuple(reversed(result)), 0


@dataclass(frozen=True)
class Transpose(View):
    axes: Ints

    def infer(self, x: Tensor) -> Spec:
        return Spec(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (transpose(gy, [self.axes.index(axis) for axis in range(x.ndim)]),)

    def restride(self, shape: Ints, strides: Ints) -> tuple[Ints, int]:
        return tuple(strides[axis] for axis in self.axes), 0


def _check_range(starts: Shape, steps: Ints, counts: Shape, shape: Shape) -> None:
    for axis, (start, step, count, size) in enumerate(zip(starts, steps, counts, shape, strict=True)):
        if is_static((start, count, size)) and count:
            for index in (int(start), int(start + step * (count - 1))):
                if not 0 <= index < int(size):
                    shown = index - int(size) if index < 0 else index
                    raise BoundsError(
                        f"get_item: index {shown} is out of range on axis {axis}, "
                        f"expected at least {-int(size)} and below {size}"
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


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x if list(axes) == sorted(axes) else Transpose(tuple(axes))(x)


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
