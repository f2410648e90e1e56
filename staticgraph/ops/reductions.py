"""Reductions beyond the sum."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import FLOAT64, INT32, Array, DType, extremes
from staticgraph.ir.sizes import Dim, below, product
from staticgraph.ir.tensor import Kind, Spec, Tensor
from staticgraph.ops.broadcast import Reduce, Reduction, broadcast, sum_over
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.leaves import positions
from staticgraph.ops.shaping import Ints


def extent(x: Tensor, axes: Ints) -> Dim:
    return product(x.shape[axis] for axis in axes)


@dataclass(frozen=True)
class Extremum(Reduce):
    def infer(self, x: Tensor) -> Spec:
        if below(extent(x, self.axes), 1):
            raise ShapeError(f"{self.name}: got shape {x.shape}, expected at least one element along axes {self.axes}")
        return super().infer(x)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        """Tied elements share it. Beside a NaN there are none."""
        tied, wide = apply("equal", x, y), widen(gy)
        ties = apply("maximum", sum_over(cast(tied, wide.dtype), self.axes), 1)
        return (where(tied, cast(wide / ties, gy.dtype), 0),)


@dataclass(frozen=True)
class Max(Extremum, Reduction):
    function = "maximum"

    def identity(self, dtype: DType) -> float:
        return extremes(dtype)[0]

    def reference(self, x: Array) -> Array:
        return np.asarray(x.max(self.axes, keepdims=True))


@dataclass(frozen=True)
class Min(Extremum, Reduction):
    function = "minimum"

    def identity(self, dtype: DType) -> float:
        return extremes(dtype)[1]

    def reference(self, x: Array) -> Array:
        return np.asarray(x.min(self.axes, keepdims=True))


@dataclass(frozen=True)
class Argmax(Extremum):
    """The first maximum along one axis. As in NumPy, a NaN beats every number."""

    kind = Kind.COMPOSITE

    def infer(self, x: Tensor) -> Spec:
        if below(np.iinfo(INT32).max, x.shape[self.axes[0]] - 1):
            raise ShapeError(f"argmax: got an axis of {x.shape[self.axes[0]]} elements, more than int32 can index")
        return Spec(super().infer(x).shape, INT32)

    def expand(self, x: Tensor) -> Tensor:
        return first_maximum(x, self.axes, positions(x.shape, self.axes[0], INT32))


def first_maximum(x: Tensor, axes: Ints, places: Tensor) -> Tensor:
    """The least of the int32 ``places`` at which x has its maximum over ``axes``, or a NaN."""
    best = apply("equal", x, Max(axes)(x)) | apply("not_equal", x, x)
    return Min(axes)(where(best, places, np.iinfo(INT32).max))


@dataclass(frozen=True)
class Mean(Reduce):
    kind = Kind.COMPOSITE

    def expand(self, x: Tensor) -> Tensor:
        return sum_over(x, self.axes) / extent(x, self.axes)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (broadcast(gy / extent(x, self.axes), x.shape),)


@dataclass(frozen=True)
class BatchMean(Mean):
    """A mean that shares its sum with the Variance of the same values."""

    def expand(self, x: Tensor) -> Tensor:
        return cast(Mean(self.axes)(cast(x, FLOAT64)), x.dtype)


@dataclass(frozen=True)
class Variance(Reduce):
    """The biased variance."""

    kind = Kind.COMPOSITE

    def expand(self, x: Tensor) -> Tensor:
        mean = Mean(self.axes)
        if x.dtype == FLOAT64:
            centred = x - mean(x)
            return mean(centred * centred)
        # float64 holds a float32 square exactly, so one pass over x is enough, even far from zero.
        wide = cast(x, FLOAT64)
        centre = mean(wide)
        return cast(apply("relu", mean(wide * wide) - centre * centre), x.dtype)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return ((x - BatchMean(self.axes)(x)) * (gy * 2 / extent(x, self.axes)),)
