"""Broadcasting and summing, each the gradient of the other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import TRAITS, Array, DType
from staticgraph.ir.sizes import Dim, Shape, below, differ, is_static, larger
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.leaves import constant
from staticgraph.ops.shaping import Ints, View, ints, reshape


@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape
    where: str = field(default="broadcast_to", compare=False, repr=False)  # The operator that a refusal names.

    def infer(self, x: Tensor) -> Spec:
        pairs = zip(reversed(x.shape), reversed(self.shape), strict=False)
        clash = any(old not in (1, new) and differ((old - 1) * (old - new), 0) for old, new in pairs)
        if clash or x.ndim > len(self.shape) or any(below(size, 0) for size in self.shape):
            raise ShapeError(f"{self.where}: got {x.shape}, expected a shape that broadcasts to {self.shape}")
        return Spec(self.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, ints(self.shape))

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (SumTo(x.shape)(gy),)

    def restride(self, shape: Ints, strides: Ints) -> tuple[Ints, int]:
        kept = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        return (0,) * (len(self.shape) - len(shape)) + kept, 0


@dataclass(frozen=True)
class Reduce(Op):
    """Folds ``axes``, which are sorted and keep length 1."""

    kind = Kind.REDUCE
    axes: Ints

    def infer(self, x: Tensor) -> Spec:
        return Spec(tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)), x.dtype)

    def flops(self, node: Tensor) -> int:
        return node.inputs[0].count


@dataclass(frozen=True)
class Reduction(Reduce):
    """A primitive, which folds with an elementwise ``function``, starting from its ``identity``."""

    function: ClassVar[str]

    def identity(self, dtype: DType) -> float:
        raise NotImplementedError(self.name)

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return full(node.shape, self.identity(node.dtype), node.dtype)


@dataclass(frozen=True)
class Sum(Reduction):
    function = "add"

    def identity(self, dtype: DType) -> float:
        return 0

    def reference(self, x: Array) -> Array:
        # NumPy sums pairwise only along the innermost axis; elsewhere float32 would drift.
        return np.asarray(x.sum(self.axes, TRAITS[x.dtype].total, keepdims=True)).astype(x.dtype, copy=False)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (broadcast(gy, x.shape),)


@dataclass(frozen=True)
class SumTo(Op):
    """Undoes a broadcast. Whether a named size was stretched from 1 is known only once it is bound."""

    kind = Kind.COMPOSITE
    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        return Spec(self.shape, x.dtype)

    def expand(self, x: Tensor) -> Tensor:
        padded = (1,) * (x.ndim - len(self.shape)) + self.shape
        axes = [axis for axis, size in enumerate(padded) if size == 1 and x.shape[axis] != 1]
        return reshape(sum_over(x, axes), self.shape)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (broadcast(gy, x.shape),)


def broadcast(x: Tensor, shape: Shape, where: str = "broadcast_to") -> Tensor:
    return x if x.shape == shape else Broadcast(shape, where)(x)


def sum_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    return cast(Sum(tuple(sorted(axes)))(widen(x)), x.dtype) if axes else x


def full(shape: Shape, value: float, dtype: DType) -> Tensor:
    return broadcast(constant(np.array(value, dtype)), shape)


def common_shape(where: str, shapes: Sequence[Shape]) -> Shape:
    """NumPy's broadcasting. What a named size leaves open, Broadcast checks when it is bound."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if size in (1, known):
                continue
            if known != 1 and is_static((size, known)):
                raise ShapeError(f"{where}: got {' and '.join(map(str, shapes))}, expected shapes that broadcast")
            if known == 1 or isinstance(size, int):
                result[axis] = size
            elif not isinstance(known, int):
                result[axis] = larger(known, size)
    return tuple(result)
