"""Pooling over ``(n, c, size...)``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from staticgraph.ir.dtypes import INT32, Array, extremes
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import broadcast, full, sum_over
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.patches import Col2im, Im2col
from staticgraph.ops.shaping import reshape
from staticgraph.ops.window import Window


@dataclass(frozen=True)
class Pooling(Op):
    kind = Kind.GATHER
    window: Window
    of_padding: ClassVar[float] = 0  # The result where a window holds no element.

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return full(node.shape, self.of_padding, node.dtype)

    def infer(self, x: Tensor, *choice: Tensor) -> Spec:
        self.window.check(self.name)
        return Spec(x.shape[:2] + self.window.out, x.dtype)

    def flops(self, node: Tensor) -> int:
        return max(node.count, node.inputs[0].count)


@dataclass(frozen=True)
class MaxPooling(Pooling):
    of_padding = -np.inf

    def reference(self, x: Array) -> Array:
        taps = self.window.each_tap(self.window.padded(x, extremes(x.dtype)[0]))
        y = next(taps).copy()
        for tap in taps:
            np.maximum(y, tap, out=y)
        return y

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (unpool(self.window, gy, PoolChoice(self.window)(x)),)


@dataclass(frozen=True)
class PoolChoice(Pooling):
    """The row-major offset of each window's first maximum or first NaN. Padding is never chosen: -1 if all is."""

    of_padding = -1

    def infer(self, x: Tensor, *choice: Tensor) -> Spec:
        return Spec(super().infer(x).shape, INT32)

    def reference(self, x: Array) -> Array:
        best = MaxPooling(self.window).reference(x)
        has_nan = np.isnan(best).any()
        taps = self.window.each_tap(self.window.padded(x))
        inside = self.window.each_tap(self.window.padded(np.ones(x.shape[2:], bool)))
        choice = np.full(best.shape, -1, INT32)
        unset = np.ones(best.shape, bool)
        for offset, (tap, real) in enumerate(zip(taps, inside, strict=True)):
            hit = ((tap == best) | np.isnan(tap) if has_nan else tap == best) & unset
            if not real.all():
                hit &= real
            choice += hit * np.int32(offset + 1)
            unset ^= hit
        return choice


@dataclass(frozen=True)
class PoolPick(Pooling):
    """The element of each window that ``choice`` names."""

    def reference(self, x: Array, choice: Array) -> Array:
        y = np.zeros(choice.shape, x.dtype)
        for offset, tap in enumerate(self.window.each_tap(self.window.padded(x))):
            np.copyto(y, tap, where=choice == offset)
        return y

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor, choice: Tensor) -> tuple[Tensor, None]:
        return unpool(self.window, gy, choice), None


@dataclass(frozen=True)
class Unpool(Pooling):
    """Adds each element where ``choice`` points: the transpose of PoolPick."""

    def infer(self, x: Tensor, *choice: Tensor) -> Spec:
        return Spec(x.shape[:2] + self.window.size, x.dtype)

    def reference(self, y: Array, choice: Array) -> Array:
        padded = np.zeros(y.shape[:2] + self.window.padded_size, y.dtype)
        finite = np.isfinite(y).all()  # Then a product masks as well as a selection does, and faster.
        for offset, places in enumerate(self.window.each_tap(padded)):
            places += y * (choice == offset) if finite else np.where(choice == offset, y, 0)
        return self.window.cropped(padded)

    def gradient(self, gx: Tensor, x: Tensor, y: Tensor, choice: Tensor) -> tuple[Tensor, None]:
        return PoolPick(self.window)(gx, choice), None


@dataclass(frozen=True)
class SumPooling(Pooling):
    kind = Kind.COMPOSITE

    def infer(self, x: Tensor, *choice: Tensor) -> Spec:
        self.window.check("average_pooling")
        return super().infer(x)

    def expand(self, x: Tensor) -> Tensor:
        sums = sum_over(Im2col(self.window)(x), range(2, 2 + self.window.ndim))
        return reshape(sums, x.shape[:2] + self.window.out)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        window = self.window
        spread = reshape(gy, gy.shape[:2] + (1,) * window.ndim + window.out)
        return (Col2im(window)(broadcast(spread, gy.shape[:2] + window.kernel + window.out)),)


def unpool(window: Window, y: Tensor, choice: Tensor) -> Tensor:
    return cast(Unpool(window)(widen(y), choice), y.dtype)
