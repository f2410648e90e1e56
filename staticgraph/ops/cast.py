"""Changes of dtype, and the operators that change nothing."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import TRAITS, Array, DType, extremes, is_float
from staticgraph.ir.sizes import Shape, shapes_differ
from staticgraph.ir.tensor import Kind, Op, Order, Spec, Tensor


@dataclass(frozen=True)
class Cast(Op):
    kind = Kind.MAP
    dtype: DType

    @property
    def cheap(self) -> bool:
        return True

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, self.dtype)

    def reference(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor | None]:
        return (cast(gy, x.dtype) if is_float(x.dtype) else None,)


@dataclass(frozen=True)
class Saturate(Op):
    """The nearest whole number to a float32, plus an int32 zero point, within the range of a byte."""

    kind = Kind.MAP
    dtype: DType

    def infer(self, x: Tensor, zero: Tensor) -> Spec:
        return Spec(x.shape, self.dtype)

    def reference(self, x: Array, zero: Array) -> Array:
        return np.asarray(np.clip(np.rint(x) + zero, *extremes(self.dtype))).astype(self.dtype)


@dataclass(frozen=True)
class Identity(Op):
    """A new tensor with the same value."""

    kind = Kind.COMPOSITE

    @property
    def cheap(self) -> bool:
        return True

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Tensor) -> Tensor:
        return x

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor | None]:
        return (gy,)


@dataclass(frozen=True)
class Again(Identity):
    """A gradient that was asked for once before in the same list."""


@dataclass(frozen=True)
class StopGradient(Identity):
    def passes_gradients(self, node: Tensor) -> bool:
        return False

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[None]:
        return (None,)


@dataclass(frozen=True)
class WithFloatForm(Identity):
    """Whole numbers, and a faster way to the same ones in float32, for whoever would convert them anyway."""

    def infer(self, x: Tensor, *floats: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Tensor, *floats: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class Expect(Identity):
    """A check of a shape that has to wait for named sizes."""

    shape: Shape
    what: str

    def infer(self, x: Tensor) -> Spec:
        if shapes_differ(x.shape, self.shape):
            raise ShapeError(f"{self.what} has shape {x.shape}, expected {self.shape}")
        return Spec(self.shape, x.dtype)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (expect(gy, x.shape, self.what),)


@dataclass(frozen=True)
class Copy(Op):
    """The same value in memory of its own, in row-major order."""

    kind = Kind.MAP

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def order(self, node: Tensor) -> Order:
        return Order.ROW_MAJOR

    def reference(self, x: Array) -> Array:
        return x.copy()

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (gy,)

    def flops(self, node: Tensor) -> int:
        return 0


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else Cast(dtype)(x)


def widen(x: Tensor) -> Tensor:
    """A float of 16 bits as float32. Operators that accumulate never see one."""
    return cast(x, TRAITS[x.dtype].accumulator)


def expect(x: Tensor, shape: Shape, what: str) -> Tensor:
    return x if x.shape == shape else Expect(shape, what)(x)
