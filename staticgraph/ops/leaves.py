"""Nodes without operands: inputs, constants and counting."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from staticgraph.ir.dtypes import FLOAT32, INT64, Array, DType, as_array
from staticgraph.ir.extents import Extent, varies
from staticgraph.ir.sizes import Dim, Shape, Size
from staticgraph.ir.tensor import Cells, Kind, Op, Spec, Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.shaping import ints


@dataclass(frozen=True)
class Input(Op):
    kind = Kind.LEAF
    label: str
    shape: Shape
    dtype: DType
    declared: Cells | None = None

    @property
    def varies(self) -> bool:
        return True

    def infer(self) -> Spec:
        return Spec(self.shape, self.dtype)


@dataclass(frozen=True)
class State(Op):
    """A parameter or state. The node itself holds the value."""

    kind = Kind.LEAF
    label: str | None = None
    is_fed: bool = False  # Its owner sets it before each call, as if it were an input.

    @property
    def varies(self) -> bool:
        return self.is_fed


@dataclass(frozen=True)
class Constant(Op):
    """Compared by its bytes, which tells 0.0 from -0.0."""

    kind = Kind.LEAF
    data: bytes = field(repr=False)
    shape: tuple[int, ...]
    dtype: DType

    def infer(self) -> Spec:
        return Spec(self.shape, self.dtype)

    def reference(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class SizeValue(Op):
    """A named size as a scalar."""

    kind = Kind.COMPOSITE
    size: Dim
    dtype: DType

    def infer(self) -> Spec:
        if not isinstance(self.size, Size) and self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            if not limits.min <= self.size <= limits.max:
                as_array(int(self.size), "a size", self.dtype)  # It words the refusal.
        return Spec((), self.dtype)

    def expand(self) -> Tensor:
        if varies(self.size):
            return cast(Iota((), INT64, *ints((self.size,)))(), self.dtype)
        return constant(np.array(self.size).astype(self.dtype))


@dataclass(frozen=True)
class Iota(Op):
    """Each element's position in row-major order. With a ``start`` and no axes, it is the value of an extent."""

    kind = Kind.MAP
    shape: Shape
    dtype: DType
    start: int = 0

    def infer(self) -> Spec:
        return Spec(self.shape, self.dtype)

    def reference(self) -> Array:
        dims = tuple(map(int, self.shape))
        return np.arange(self.start, self.start + math.prod(dims)).astype(self.dtype, copy=False).reshape(dims)


def constant(array: Array) -> Tensor:
    return Constant(array.tobytes(), array.shape, array.dtype)()


def positions(shape: Shape, axis: int, dtype: DType = INT64) -> Tensor:
    """0, 1, 2... along ``axis``, ready to broadcast to ``shape``."""
    return Iota(tuple(size if other == axis else 1 for other, size in enumerate(shape)), dtype)()


def is_untyped(value: Any) -> bool:
    """Numbers, lists and named sizes take the dtype of the tensor beside them."""
    return isinstance(value, int | float | np.generic | list | tuple | Size | Extent)


def as_tensor(value: Any, where: str, like: DType | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Size) or varies(value):
        return SizeValue(value, FLOAT32 if like is None else like)()
    return constant(as_array(value, where, like if is_untyped(value) else None))
