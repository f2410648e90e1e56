"""Padding and cropping, in the modes of ``numpy.pad``: constant, edge, reflect and wrap."""

from __future__ import annotations

from staticgraph.errors import ShapeError
from staticgraph.forms.arithmetic import quotient_and_remainder
from staticgraph.ir.dtypes import BOOL, INT64
from staticgraph.ir.sizes import Dim, Shape, below, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.elementwise import where
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import Constant, Iota
from staticgraph.ops.shaping import resized
from staticgraph.ops.slicing import Concat, Pad, Slice, narrow, pad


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
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        x = _extended(x, axis, larger(first, 0), larger(last, 0), mode)
    return x


def _backwards(x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    steps = tuple(-1 if other == axis else 1 for other in range(x.ndim))
    return Slice(resized((0,) * x.ndim, axis, start), steps, resized(x.shape, axis, count))(x)


def _extended(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    size = x.shape[axis]
    if before == after == 0:
        return x
    if size == 0:
        raise ShapeError(f"pad: got shape {x.shape}, expected an element to repeat on axis {axis}")
    if mode == "edge":
        first = broadcast(narrow(x, axis, 0, 1), resized(x.shape, axis, before))
        last = broadcast(narrow(x, axis, size - 1, 1), resized(x.shape, axis, after))
    elif below(size - 1, before) or below(size - 1, after):  # More than once around.
        period = size if mode == "wrap" else larger(2 * size - 2, 1)
        _, index = quotient_and_remainder(Iota((before + size + after,), INT64)() - before, period)
        return take(x, where(index < size, index, period - index), axis)
    elif mode == "wrap":
        first, last = narrow(x, axis, size - before, before), narrow(x, axis, 0, after)
    else:
        first, last = _backwards(x, axis, before, before), _backwards(x, axis, size - 2, after)
    return Concat(axis)(first, x, last)
