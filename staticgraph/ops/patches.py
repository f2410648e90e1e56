"""Sliding windows as a view, and their transpose. Neither pads."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from staticgraph.ir.dtypes import Array
from staticgraph.ir.sizes import Shape, larger
from staticgraph.ir.tensor import Kind, Op, Order, Spec, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.shaping import Ints, View, ints
from staticgraph.ops.slicing import Slice, pad
from staticgraph.ops.window import Window


@dataclass(frozen=True)
class Unfold(View):
    """``(lead..., size..., rest...)`` to ``(lead..., kernel..., out..., rest...)``, with ``lead`` leading axes."""

    window: Window
    lead: int = 2

    def infer(self, x: Tensor) -> Spec:
        self.window.check("im2col")
        return Spec(self._shape(x.shape), x.dtype)

    def _shape(self, shape: Shape) -> Shape:
        return shape[: self.lead] + self.window.kernel + self.window.out + shape[self.lead + self.window.ndim :]

    def reference(self, x: Array) -> Array:
        strides, _ = self.restride(x.shape, x.strides)
        return np.lib.stride_tricks.as_strided(x, ints(self._shape(x.shape)), strides, writeable=False)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (cast(Fold(self.window, self.lead)(widen(gy)), gy.dtype),)

    def restride(self, shape: Ints, strides: Ints) -> tuple[Ints, int]:
        end = self.lead + self.window.ndim
        spatial = strides[self.lead : end]
        steps = tuple(a * b for a, b in zip(spatial * 2, self.window.dilate + self.window.stride, strict=True))
        return strides[: self.lead] + steps + strides[end:], 0


@dataclass(frozen=True)
class Fold(Op):
    """Adds each entry where Unfold reads it, from zeros, taking kernel offsets in row-major order."""

    kind = Kind.GATHER
    window: Window
    lead: int = 2

    def infer(self, col: Tensor) -> Spec:
        self.window.check("col2im")
        return Spec(self._shape(col.shape), col.dtype)

    def _shape(self, shape: Shape) -> Shape:
        return shape[: self.lead] + self.window.size + shape[self.lead + 2 * self.window.ndim :]

    def reference(self, col: Array) -> Array:
        y = np.zeros(ints(self._shape(col.shape)), col.dtype)
        unfold = Unfold(self.window, self.lead)
        places = np.lib.stride_tricks.as_strided(y, col.shape, unfold.restride(y.shape, y.strides)[0])
        for offsets in np.ndindex(*self.window.kernel):
            tap = (slice(None),) * self.lead + offsets
            places[tap] += col[tap]
        return y

    def gradient(self, gy: Tensor, y: Tensor, col: Tensor) -> tuple[Tensor]:
        return (Unfold(self.window, self.lead)(gy),)

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return full(node.shape, 0, node.dtype)

    def order(self, node: Tensor) -> Order:
        return Order.CHANNELS_LAST if self.lead == 2 and node.dims[1] >= 4 else Order.ROW_MAJOR

    def flops(self, node: Tensor) -> int:
        return node.inputs[0].count


@dataclass(frozen=True)
class Im2col(Op):
    """``(n, c, size...)`` to ``(n, c, kernel..., out...)``, with padding."""

    kind = Kind.COMPOSITE
    window: Window
    fill: str = "0.0"  # The text of a float, which tells 0.0 from -0.0 when operators are compared.

    def infer(self, x: Tensor) -> Spec:
        self.window.check("im2col")
        return Spec(x.shape[:2] + self.window.kernel + self.window.out, x.dtype)

    def expand(self, x: Tensor) -> Tensor:
        inner = _without_padding(self.window)
        return Unfold(inner)(pad(x, (0, 0, *self.window.pad), x.shape[:2] + inner.size, float(self.fill)))

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (Col2im(self.window)(gy),)


@dataclass(frozen=True)
class Col2im(Op):
    kind = Kind.COMPOSITE
    window: Window

    def infer(self, col: Tensor) -> Spec:
        self.window.check("col2im")
        return Spec(col.shape[:2] + self.window.size, col.dtype)

    def expand(self, col: Tensor) -> Tensor:
        whole = Fold(_without_padding(self.window))(widen(col))
        crop = Slice((0, 0, *self.window.pad), (1,) * whole.ndim, col.shape[:2] + self.window.size)
        return cast(crop(whole), col.dtype)

    def gradient(self, gy: Tensor, y: Tensor, col: Tensor) -> tuple[Tensor]:
        return (Im2col(self.window)(gy),)


def _without_padding(window: Window) -> Window:
    """The same windows, over an operand that already holds its padding."""
    options = zip(window.size, window.kernel, window.stride, window.pad, window.dilate, window.out, strict=True)
    size = tuple(larger(d + p, (o - 1) * s + (k - 1) * r + 1) for d, k, s, p, r, o in options)
    return replace(window, size=size, pad=(0,) * window.ndim, pad_end=(0,) * window.ndim)
