"""Padding and cropping, in the modes of ``numpy.pad``: constant, edge, reflect and wrap."""

from __future__ import annotations

from staticgraph.errors import ShapeError
from staticgraph.forms.arithmetic import quotient_and_remainder
from staticgraph.ir.dtypes import BOOL, INT64
from staticgraph.ir.sizes import Shape, below, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.elementwise import where
from staticgraph.ops.extension import Extend
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import Constant, Iota
from staticgraph.ops.shaping import resized
from staticgraph.ops.slicing import Pad, narrow, pad


def crop(x: Tensor, before: Shape, after: Shape) -> Tensor:
    """Takes away as much as the negative widths say."""
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        start = larger(-first, 0)
        kept = x.shape[axis] - start - larger(-last, 0)
        if kept != x.shape[axis]:
            x = narrow(x, axis, start, larger(kept, 0))
    return x


def pad_with_value(x: Tensor, before: Shape, after: Shape, fill: Tensor) -> Tensor:
    """``fill`` is a scalar. A negative width crops."""
    shape = tuple(map(sum, zip(x.shape, before, after, strict=True)))
    x, starts = crop(x, before, after), tuple(larger(first, 0) for first in before)
    if x.shape == shape:
        return x
    if isinstance(fill.op, Constant):
        return Pad(starts, (1,) * x.ndim, shape)(x, fill)
    return where(pad(full(x.shape, 1, BOOL), starts, shape), pad(x, starts, shape), fill)


def pad_with_elements(x: Tensor, before: Shape, after: Shape, mode: str) -> Tensor:
    """A negative width does nothing, since callers differ on whether it crops first or last."""
    before, after = (tuple(larger(width, 0) for width in widths) for widths in (before, after))
    for axis, (size, first, last) in enumerate(zip(x.shape, before, after, strict=True)):
        if size == 0 and (first, last) != (0, 0):
            raise ShapeError(f"pad: got shape {x.shape}, expected an element to repeat on axis {axis}")
        if mode != "edge" and size != 0 and (below(size - 1, first) or below(size - 1, last)):  # More than once around.
            period = size if mode == "wrap" else larger(2 * size - 2, 1)
            _, index = quotient_and_remainder(Iota((first + size + last,), INT64)() - first, period)
            x = take(x, where(index < size, index, period - index), axis)
            before, after = resized(before, axis, 0), resized(after, axis, 0)
    extend = Extend(before, after, mode)
    return extend(x) if extend.axes else x
