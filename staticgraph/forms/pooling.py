"""Pooling of ``(n, c, size...)`` over sliding windows or over a given number of bins, and its transpose."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from staticgraph.forms.arithmetic import quotient_and_remainder, root
from staticgraph.forms.windows import padded_size, sliding, with_fixed_padding, without_padding
from staticgraph.ir.dtypes import FLOAT32, FLOAT64, INT64, is_below_int32, is_float
from staticgraph.ir.sizes import Shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.indexing import take_each
from staticgraph.ops.leaves import Iota, positions
from staticgraph.ops.patches import Col2im
from staticgraph.ops.pooling import MaxPooling, PoolChoice, SumPooling
from staticgraph.ops.reductions import Argmax, Mean
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import Concat, narrow
from staticgraph.ops.window import Window


def _for_maxima(x: Tensor, window: Window) -> tuple[Tensor, Window]:
    """The operators take floats, which hold every integer of up to 32 bits."""
    floats = x if is_float(x.dtype) else cast(x, FLOAT32 if is_below_int32(x.dtype) else FLOAT64)
    return with_fixed_padding(floats, window, -math.inf)


def max_pool(x: Tensor, window: Window) -> Tensor:
    padded, window = _for_maxima(x, window)
    return cast(MaxPooling(window)(padded), x.dtype)


def max_pool_offsets(x: Tensor, window: Window) -> Tensor:
    """The row-major offset of each first maximum in its window."""
    padded, window = _for_maxima(x, window)
    return cast(PoolChoice(window)(padded), INT64)


def max_pool_indices(x: Tensor, window: Window, strides: Shape) -> Tensor:
    """Where each first maximum lies in an image whose spatial axes have these strides."""
    offsets = max_pool_offsets(x, window)
    index = full((), 0, INT64)
    for axis in reversed(range(window.ndim)):
        offsets, tap = quotient_and_remainder(offsets, window.kernel[axis])
        start = positions(tap.shape, 2 + axis) * window.stride[axis] - window.pad[axis]
        index = index + (start + tap * window.dilate[axis]) * strides[axis]
    return index


def sum_pool(x: Tensor, window: Window) -> Tensor:
    """In at least float32."""
    padded, window = with_fixed_padding(widen(x), window)
    return SumPooling(window)(padded)


def has_partial_window(window: Window) -> bool:
    """Whether a last window may reach beyond the padding."""
    whole = sliding(window.size, window.kernel, window.stride, window.pad, window.pad_end, window.dilate)
    return window.out != whole.out


def average_pool(x: Tensor, window: Window, count_padding: bool) -> Tensor:
    """What a last window has beyond the padding never counts."""
    sums = sum_pool(x, window)
    counted = without_padding(window, padded_size(window)) if count_padding else window
    if counted.size == padded_size(window) and not has_partial_window(window):
        return cast(sums / window.taps, x.dtype)
    return cast(sums / sum_pool(full((1, 1, *counted.size), 1, sums.dtype), counted), x.dtype)


def lp_pool(x: Tensor, window: Window, p: float) -> Tensor:
    return cast(root(sum_pool(abs(widen(x)) ** p, window), p), x.dtype)


def _bins(x: Tensor, axis: int, count: int) -> list[Tensor]:
    """Neighbours share an element that lies on their border."""
    size = x.shape[axis]
    bounds = ((i * size // count, ((i + 1) * size + count - 1) // count) for i in range(count))
    return [narrow(x, axis, start, end - start) for start, end in bounds]


def adaptive_average_pool(x: Tensor, out: Sequence[int]) -> Tensor:
    size, y = x.shape[2:], widen(x)
    if set(out) == {1}:
        return cast(Mean(tuple(range(2, x.ndim)))(y), x.dtype)
    kernel = tuple(map(operator.floordiv, size, out))
    if size == tuple(map(operator.mul, kernel, out)):
        zeros, ones = (0,) * len(out), (1,) * len(out)
        return average_pool(x, Window(size, kernel, kernel, zeros, zeros, ones, tuple(out)), count_padding=True)
    for axis, count in enumerate(out, 2):
        y = Concat(axis)(*map(Mean((axis,)), _bins(y, axis, count)))
    return cast(y, x.dtype)


def adaptive_max_pool(x: Tensor, out: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The first maximum of each bin, and its row-major index in the image."""
    index = broadcast(Iota(x.shape[2:], INT64)(), x.shape)
    for axis, count in reversed(list(enumerate(out, 2))):
        bins = _bins(x, axis, count)
        best = [cast(Argmax((axis,))(widen(part)), INT64) for part in bins]
        x = Concat(axis)(*map(take_each, bins, best, [axis] * count))
        index = Concat(axis)(*map(take_each, _bins(index, axis, count), best, [axis] * count))
    return x, index


def spread_over_windows(x: Tensor, window: Window) -> Tensor:
    """Each element added to all of its window: the transpose of ``sum_pool``."""
    tiled_size = tuple(map(operator.mul, window.out, window.kernel))
    if window.kernel == window.stride and not any(window.pad) and window.size == tiled_size:
        apart, repeated = (
            (*x.shape[:2], *itertools.chain(*zip(window.out, times, strict=True)))
            for times in ((1,) * window.ndim, window.kernel)
        )
        return reshape(broadcast(reshape(x, apart), repeated), x.shape[:2] + window.size)
    spread = reshape(x, x.shape[:2] + (1,) * window.ndim + window.out)
    return Col2im(window)(broadcast(spread, x.shape[:2] + window.kernel + window.out))
