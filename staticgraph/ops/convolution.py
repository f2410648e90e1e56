"""The convolution and its two gradients. The gradients of each are the other two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import FLOAT64, Array
from staticgraph.ir.sizes import Shape, below
from staticgraph.ir.tensor import Kind, Op, Order, Spec, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.einsum import matmul_in_pieces
from staticgraph.ops.patches import Unfold
from staticgraph.ops.shaping import ints
from staticgraph.ops.window import Window

PATCH_ELEMENTS = 1 << 19  # The references unfold a few images at a time, to stay in cache.


@dataclass(frozen=True)
class ConvolutionPass(Op):
    """With x ``(n, ci, size...)``, W ``(co, ci/groups, kernel...)`` and y ``(n, co, out...)``, two give the third."""

    kind = Kind.HEAVY
    window: Window
    groups: int = 1

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return full(node.shape, 0, node.dtype)

    def images_at_once(self, channels: int) -> int:
        return max(1, PATCH_ELEMENTS // max(1, channels * self.window.taps * math.prod(ints(self.window.out))))

    def _chunks(self, images: int, channels: int) -> Iterator[slice]:
        step = self.images_at_once(channels)
        return (slice(start, start + step) for start in range(0, images, step))

    def _patches(self, x: Array) -> Array:
        """``(n, groups, ci/groups * taps, positions)``."""
        col = Unfold(self.window).reference(self.window.padded(x))
        depth = x.shape[1] // self.groups * self.window.taps
        return col.reshape(len(x), self.groups, depth, math.prod(ints(self.window.out)))

    def _filters(self, w: Array) -> Array:
        return w.reshape(self.groups, len(w) // self.groups, math.prod(w.shape[1:]))

    def _maps(self, y: Array) -> Array:
        return y.reshape(len(y), self.groups, y.shape[1] // self.groups, math.prod(y.shape[2:]))


@dataclass(frozen=True)
class Convolution(ConvolutionPass):
    def infer(self, x: Tensor, w: Tensor) -> Spec:
        self.window.check("convolution")
        return Spec((x.shape[0], w.shape[0], *self.window.out), x.dtype)

    def order(self, node: Tensor) -> Order:
        return Order.CHANNELS_LAST

    def reference(self, x: Array, w: Array) -> Array:
        y = np.empty((len(x), len(w), *ints(self.window.out)), x.dtype)
        filters = self._filters(w)
        for chunk in self._chunks(*x.shape[:2]):
            matmul_in_pieces(filters, self._patches(x[chunk]), out=self._maps(y[chunk]))
        return y

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return Deconvolution(self.window, self.groups)(gy, w), FilterGradient(self.window, self.groups)(x, gy)

    def flops(self, node: Tensor) -> int:
        return 2 * node.count * math.prod(node.inputs[1].dims[1:])


@dataclass(frozen=True)
class Deconvolution(ConvolutionPass):
    """The gradient of x, from that of y and from W."""

    strict: bool = False  # A user's deconvolution, whose result may not be empty.

    @staticmethod
    def check_size(where: str, size: Shape) -> None:
        if any(below(length, 1) for length in size):
            raise ShapeError(f"{where}: got an output size of {size}, expected at least 1 on each axis")

    def infer(self, y: Tensor, w: Tensor) -> Spec:
        if self.strict:
            self.check_size("deconvolution", self.window.size)
        self.window.check("deconvolution")
        return Spec((y.shape[0], w.shape[1] * self.groups, *self.window.size), y.dtype)

    def order(self, node: Tensor) -> Order:
        return Order.CHANNELS_LAST

    def reference(self, y: Array, w: Array) -> Array:
        window, channels = self.window, w.shape[1] * self.groups
        x = np.empty((len(y), channels, *ints(window.size)), y.dtype)
        filters = self._filters(w).swapaxes(1, 2)
        for chunk in self._chunks(len(y), channels):
            col = matmul_in_pieces(filters, self._maps(y[chunk]))
            col = col.reshape(len(col), channels, window.taps, *ints(window.out))
            padded = np.zeros((len(col), channels, *window.padded_size), y.dtype)
            for tap, places in enumerate(window.each_tap(padded)):
                places += col[:, :, tap]
            x[chunk] = window.cropped(padded)
        return x

    def gradient(self, gx: Tensor, x: Tensor, y: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return Convolution(self.window, self.groups)(gx, w), FilterGradient(self.window, self.groups)(gx, y)

    def flops(self, node: Tensor) -> int:
        return 2 * node.inputs[0].count * math.prod(node.inputs[1].dims[1:])


@dataclass(frozen=True)
class FilterGradient(ConvolutionPass):
    """The gradient of W, from x and from the gradient of y."""

    def infer(self, x: Tensor, y: Tensor) -> Spec:
        self.window.check("convolution")
        return Spec((y.shape[1], x.shape[1] // self.groups, *self.window.kernel), x.dtype)

    def reference(self, x: Array, y: Array) -> Array:
        w = np.zeros((y.shape[1], x.shape[1] // self.groups, *self.window.kernel), FLOAT64)
        filters = self._filters(w)
        for chunk in self._chunks(*x.shape[:2]):
            patches, maps = self._patches(x[chunk]), self._maps(y[chunk])
            # The images of a chunk join the sum over positions, so that no gradient is held for each.
            maps, patches = (np.moveaxis(part, 0, 2) for part in (maps, patches))
            maps, patches = (part.reshape(*part.shape[:2], math.prod(part.shape[2:])) for part in (maps, patches))
            filters += matmul_in_pieces(maps, patches.swapaxes(1, 2))
        return w.astype(x.dtype, copy=False)

    def gradient(self, gw: Tensor, w: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return Deconvolution(self.window, self.groups)(y, gw), Convolution(self.window, self.groups)(x, gw)

    def flops(self, node: Tensor) -> int:
        return 2 * node.inputs[1].count * math.prod(node.dims[1:])
