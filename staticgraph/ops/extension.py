"""Padding a tensor with its own elements."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.sizes import Dim, Shape, below
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.shaping import ints, placed_back, resized
from staticgraph.ops.slicing import Concat, Slice, narrow, split


@dataclass(frozen=True)
class Extend(Op):
    """``numpy.pad`` in the mode edge, reflect or wrap. The last two go at most once across an axis."""

    kind = Kind.COMPOSITE
    before: Shape
    after: Shape
    mode: str

    @property
    def name(self) -> str:
        return "pad"

    @property
    def axes(self) -> list[int]:
        return [axis for axis, widths in enumerate(zip(self.before, self.after, strict=True)) if widths != (0, 0)]

    def infer(self, x: Tensor) -> Spec:
        for axis in self.axes:
            for width in self.before[axis], self.after[axis]:
                least = 1 if self.mode == "edge" else width + (self.mode == "reflect")
                if below(x.shape[axis], least):
                    raise ShapeError(f"pad: got shape {x.shape}, expected at least {least} elements on axis {axis}")
        return Spec(tuple(map(sum, zip(x.shape, self.before, self.after, strict=True))), x.dtype)

    def reference(self, x: Array) -> Array:
        widths = list(zip(ints(self.before), ints(self.after), strict=True))
        return np.asarray(np.pad(x, widths, self.mode))  # type: ignore[call-overload]

    def _ends(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The views of x that go before and after it."""
        size, before, after = x.shape[axis], self.before[axis], self.after[axis]

        def repeated(place: Dim, count: Dim) -> Tensor:
            return broadcast(narrow(x, axis, place, 1), resized(x.shape, axis, count))

        def backwards(start: Dim, count: Dim) -> Tensor:
            steps = tuple(-1 if other == axis else 1 for other in range(x.ndim))
            return Slice(resized((0,) * x.ndim, axis, start), steps, resized(x.shape, axis, count))(x)

        if self.mode == "edge":
            return repeated(0, before), repeated(size - 1, after)
        if self.mode == "wrap":
            return narrow(x, axis, size - before, before), narrow(x, axis, 0, after)
        return backwards(before, before), backwards(size - 2, after)

    def expand(self, x: Tensor) -> Tensor:
        for axis in self.axes:
            first, last = self._ends(x, axis)
            x = Concat(axis)(first, x, last)
        return x

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        for axis in reversed(self.axes):
            first, middle, last = split(gy, axis, (self.before[axis], x.shape[axis], self.after[axis]))
            gy = middle
            for part, view in zip((first, last), self._ends(middle, axis), strict=True):
                gy = gy + placed_back(part, view, middle)
        return (gy,)
