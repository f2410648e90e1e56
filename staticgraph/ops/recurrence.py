"""Running sums and products, the linear recurrence, and the mark of a recurrent layer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.sizes import below
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.shaping import resized
from staticgraph.ops.slicing import narrow, pad


@dataclass(frozen=True)
class Recurrence(Op):
    """The carry *before* each step: ``p[0] = start[0]`` and ``p[t + 1] = a[t] * p[t] + b[t]`` along ``axis``.

    All operands have one shape. In this form the gradient is the same scan the other way round, and
    neither needs a shifted operand, so both fuse with the elementwise work around them.
    """

    kind = Kind.SCAN
    axis: int
    reverse: bool = False

    def infer(self, a: Tensor, b: Tensor, start: Tensor) -> Spec:
        if below(a.shape[self.axis], 1):
            raise ShapeError("sru or the gradient of cumprod: got a sequence of 0 steps, expected at least one")
        return Spec(a.shape, a.dtype)

    def reference(self, a: Array, b: Array, start: Array) -> Array:
        result = np.empty_like(b)
        direction = -1 if self.reverse else 1
        a, b, start, p = (np.moveaxis(x, self.axis, 0)[::direction] for x in (a, b, start, result))
        p[0] = start[0]
        for t in range(len(p) - 1):
            p[t + 1] = a[t] * p[t] + b[t]
        return result

    def gradient(self, gp: Tensor, p: Tensor, a: Tensor, b: Tensor, start: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        later = Recurrence(self.axis, not self.reverse)(a, gp, full(a.shape, 0, a.dtype))
        first = a.shape[self.axis] - 1 if self.reverse else 0
        gp0, a0, later0 = (narrow(x, self.axis, first, 1) for x in (gp, a, later))
        return later * p, later, pad(gp0 + a0 * later0, resized((0,) * a.ndim, self.axis, first), a.shape)

    def flops(self, node: Tensor) -> int:
        return 2 * node.count


@dataclass(frozen=True)
class Accumulate(Op):
    """Each element with all before it along ``axis``, folded by the ``function`` add or multiply."""

    kind = Kind.SCAN
    function: str
    axis: int
    reverse: bool = False

    @property
    def name(self) -> str:
        return "cumsum" if self.function == "add" else "cumprod"

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        flipped = (self.axis,) * self.reverse
        y: Array = np.flip(getattr(np, self.function).accumulate(np.flip(x, flipped), self.axis, x.dtype), flipped)
        return y

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        if self.function == "add":
            return (Accumulate("add", self.axis, not self.reverse)(gy),)
        later = Recurrence(self.axis, not self.reverse)(x, gy * x, full(x.shape, 0, x.dtype))
        return (self.product_before(x) * (gy + later),)  # With no division, so it is right beside a zero.

    def product_before(self, x: Tensor) -> Tensor:
        return Recurrence(self.axis, self.reverse)(x, full(x.shape, 0, x.dtype), full(x.shape, 1, x.dtype))


@dataclass(frozen=True)
class LayerResult(Op):
    """Passes on a result of a recurrent layer's loop: ys with time first, h or c.

    The other operands are the layer's own: x with time first, Wx, Wh, bx, bh, the first state, and any lengths. They
    let an exporter write the layer as one operator.
    """

    kind = Kind.COMPOSITE
    cell: str  # "lstm", "gru", "tanh" or "relu".
    reverse: bool
    index: int

    @property
    def cheap(self) -> bool:
        return True

    def infer(self, value: Tensor, *layer: Tensor) -> Spec:
        return Spec(value.shape, value.dtype)

    def expand(self, value: Tensor, *layer: Tensor) -> Tensor:
        return value

    def gradient(self, gy: Tensor, y: Tensor, value: Tensor, *layer: Tensor) -> list[Tensor | None]:
        return [gy, *[None] * len(layer)]
