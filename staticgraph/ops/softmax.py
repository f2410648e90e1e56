"""The softmax family, each with a gradient that stays finite."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import Reduce, sum_over
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.leaves import positions
from staticgraph.ops.reductions import Max
from staticgraph.ops.shaping import Ints


def _shifted(x: Tensor, axes: Ints) -> Tensor:
    return x - Max(axes)(x) if x.size != 0 else x


def _log_of_total(shifted: Tensor, axes: Ints) -> Tensor:
    """``log(sum(exp(shifted)))``. The maximum's term of 1 stays apart, since it would round small ones away."""
    is_top = apply("equal", shifted, 0)
    rest, tops = sum_over(where(is_top, 0, apply("exp", shifted)), axes), sum_over(cast(is_top, shifted.dtype), axes)
    return apply("log1p", rest + (tops - 1))


@dataclass(frozen=True)
class Softmax(Op):
    kind = Kind.COMPOSITE
    axes: Ints

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Tensor) -> Tensor:
        weights = apply("exp", _shifted(x, self.axes))
        return weights / sum_over(weights, self.axes)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (y * (gy - sum_over(gy * y, self.axes)),)


@dataclass(frozen=True)
class LogSoftmax(Softmax):
    def expand(self, x: Tensor) -> Tensor:
        shifted = _shifted(x, self.axes)
        return shifted - _log_of_total(shifted, self.axes)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (gy - Softmax(self.axes)(x) * sum_over(gy, self.axes),)


@dataclass(frozen=True)
class LogSumExp(Reduce):
    kind = Kind.COMPOSITE

    def expand(self, x: Tensor) -> Tensor:
        if x.size == 0:
            return apply("log", sum_over(x, self.axes))
        top = Max(self.axes)(x)
        shift = where(abs(top) < np.inf, top, 0)
        return shift + _log_of_total(x - shift, self.axes)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        # Where every term is impossible, none moves the sum, and the softmax would be NaN.
        is_impossible = apply("equal", y, -np.inf)
        return (where(is_impossible, 0, gy) * Softmax(self.axes)(where(is_impossible, 0, x)),)


@dataclass(frozen=True)
class CrossEntropy(Op):
    """``-log_softmax(x)[t]`` along axis 1, where ``t`` and ``counted`` have length 1; 0 where not counted."""

    kind = Kind.COMPOSITE

    def infer(self, x: Tensor, t: Tensor, counted: Tensor) -> Spec:
        return Spec(t.shape, x.dtype)

    def expand(self, x: Tensor, t: Tensor, counted: Tensor) -> Tensor:
        shifted, chosen = _shifted(x, (1,)), self._chosen(x, t)
        picked = sum_over(where(chosen, shifted, 0), (1,))
        others = sum_over(where(chosen, 0, apply("exp", shifted)), (1,))
        # The label's own term stays apart, since a term of 1 would round small ones away.
        return where(counted, apply("log1p", others + apply("expm1", picked)) - picked, 0)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor, t: Tensor, counted: Tensor) -> tuple[Tensor, None, None]:
        # For the label, p - 1 would cancel where p is near 1.
        return where(counted, gy * where(self._chosen(x, t), apply("expm1", -y), Softmax((1,))(x)), 0), None, None

    @staticmethod
    def _chosen(x: Tensor, t: Tensor) -> Tensor:
        return apply("equal", positions(x.shape, 1, t.dtype), t)


@dataclass(frozen=True)
class Softplus(Op):
    kind = Kind.COMPOSITE

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Tensor) -> Tensor:
        return apply("relu", x) + apply("log1p", apply("exp", -abs(x)))

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (gy * apply("sigmoid", x),)
