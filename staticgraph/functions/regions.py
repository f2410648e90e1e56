"""Pooling over regions of interest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from staticgraph.errors import ShapeError
from staticgraph.forms.resizing import nearest_inside
from staticgraph.functions import reduction
from staticgraph.functions.checks import (
    Operand,
    PerAxis,
    at_least,
    check_image,
    floats,
    integers,
    listed,
    number,
    per_axis,
)
from staticgraph.functions.control import scan, while_loop
from staticgraph.ir.dtypes import FLOAT64, INT32, INT64
from staticgraph.ir.sizes import Dim, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import StopGradient, cast, expect, widen
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import CheckIndex, Take
from staticgraph.ops.leaves import Iota, positions
from staticgraph.ops.precision import in_full_precision
from staticgraph.ops.shaping import move_axis, reshape
from staticgraph.ops.slicing import Concat, pad

__all__ = ["roi_average_align_2d", "roi_average_pooling_2d", "roi_max_align_2d", "roi_max_pooling_2d", "roi_pooling_2d"]


class _Taps(NamedTuple):
    """The elements that a sample reads along one axis."""

    indices: list[Tensor]
    weights: list[Tensor]  # There are none for a single element.
    is_inside: Tensor


class _WholeElements:
    """The bins along one axis, whose samples are the elements. ``steps`` numbers the bins."""

    def __init__(self, extra: int, axis: int, low: Tensor, high: Tensor, size: Dim, steps: Tensor) -> None:
        start = apply("rint", low)
        width = apply("maximum", apply("rint", high) - start + extra, 1) / steps.size
        self.size = self.most = size
        self.first = apply("relu", start + apply("floor", steps * width))
        self.end = apply("minimum", start - apply("floor", -(steps + 1) * width), size)

    def taps(self, sample: Tensor) -> _Taps:
        return _Taps([nearest_inside(sample, self.size)], [], sample < self.end)

    def weights(self) -> Tensor:
        """Of each element in the mean of each bin of one region."""
        places = positions((self.size,), 0, FLOAT64)
        members = cast((places >= self.first[:, None]) & (places < self.end[:, None]), FLOAT64)
        return members / apply("maximum", reduction.sum(members, 1, keepdims=True), 1)


class _AlignedSamples:
    """The same for bilinear samples, which are counted from the start of their region."""

    def __init__(
        self, ratios: Sequence[int | None], axis: int, low: Tensor, high: Tensor, size: Dim, steps: Tensor
    ) -> None:
        self.low, self.size, self.steps, self.ratio = low, size, steps, ratios[axis]
        self.width = apply("maximum", high - low, 1) / steps.size
        self.each = -apply("floor", -self.width) if self.ratio is None else low * 0 + self.ratio
        # Unless there is one for each bin, samples are over half an element apart. So few are inside the image.
        self.most = 2 * size + 5 if self.ratio is None else self.ratio
        self.skipped = apply("relu", apply("floor", (-1 - low) * self.each / self.width - 0.5))
        self.first = apply("maximum", steps * self.each, self.skipped)
        self.end = (steps + 1) * self.each

    def _place(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest in the image, and whether the sample counts as inside."""
        place = self.low + (sample + 0.5) * self.width / self.each
        return apply("minimum", apply("relu", place), self.size - 1), (place >= -1) & (place <= self.size)

    def taps(self, sample: Tensor) -> _Taps:
        place, is_inside = self._place(sample)
        below = apply("floor", place)
        indices = [nearest_inside(tap, self.size) for tap in (below, below + 1)]
        return _Taps(indices, [1 - (place - below), place - below], is_inside & (sample < self.end))

    def weights(self) -> Tensor:
        count = larger(self.steps.size, self.most) if self.ratio is None else self.steps.size * self.ratio
        sample = positions((count, 1), 0, FLOAT64) + self.skipped
        place, is_inside = self._place(sample)
        own = apply("equal", apply("floor", (sample + 0.5) / self.each), self.steps)
        shares = cast((own & is_inside).T, FLOAT64) / self.each
        return shares @ apply("relu", 1 - abs(place - positions((self.size,), 0, FLOAT64)))


Bins = _WholeElements | _AlignedSamples
Binning = Callable[[int, Tensor, Tensor, Dim, Tensor], Bins]  # Of the axis, the regions' ends, the size and the steps.
# Down and across, for boxes of (..., 4). For each, the number of axes that follow that of its bins.
BinsOf = Callable[[Tensor, tuple[int, int]], list[Bins]]


def _whole_elements(extra: int) -> Binning:
    return functools.partial(_WholeElements, extra)


def _aligned_samples(name: str, sampling_ratio: Any) -> Binning:
    ratios = [
        None if ratio is None else at_least(name, "sampling_ratio", ratio, 1) for ratio in listed(sampling_ratio, 2)
    ]
    if len(ratios) != 2:
        raise ShapeError(f"{name}: got sampling_ratio={sampling_ratio!r}, expected None, an int, or a pair of them")
    return functools.partial(_AlignedSamples, ratios)


def _average(x: Tensor, boxes: Tensor, index: Tensor, bins_of: BinsOf) -> Tensor:
    """A scan takes one region at a time, and treats each of its axes apart."""

    def one(_: None, region: tuple[Tensor, Tensor]) -> tuple[None, Tensor]:
        box, image = region
        down, across = (cast(bins.weights(), x.dtype) for bins in bins_of(box, (0, 0)))
        return None, einsum(einsum(Take()(x, image), "chw", down, "ih", "ciw"), "ciw", across, "jw", "cij")

    means: Tensor = scan(one, None, (boxes, index))[1]
    return means


def _most_samples(bins: Bins) -> Tensor:
    """In any bin. It is at least 1, also with no regions or with a NaN."""
    counts = reshape(
        where(bins.end > bins.first, apply("minimum", bins.end - bins.first, bins.most), 1), (bins.end.size,)
    )
    return reduction.max(pad(counts, (0,), (counts.size + 1,), 1))


class _Sampler:
    """Reads one sample of all bins at a time. Values are ``(regions, bins down, bins across, channels)``."""

    def __init__(self, x: Tensor, boxes: Tensor, index: Tensor, bins_of: BinsOf) -> None:
        count, channels, height, self.width = x.shape
        self.pixels = reshape(move_axis(x, 1, 3), (count * height * self.width, channels))
        self.down, self.across = bins_of(boxes[:, None, None, None], (2, 1))
        # The check refuses images without a pixel.
        check = CheckIndex(0, self.pixels.shape[0], "region pooling: pixel")
        self.corners = check(cast(index, INT64) * (height * self.width))[:, None, None, None]

    def sample(
        self, step: Tensor, columns: Tensor | Dim, read: Callable[[list[Tensor]], list[Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """Its value and whether it counts. ``step`` numbers the samples of a bin, which has so many ``columns``."""
        row = apply("floor", (step + 0.5) / columns)
        vertical = self.down.taps(self.down.first + row)
        horizontal = self.across.taps(self.across.first + (step - row * columns))
        lines = [self.corners + y * self.width for y in vertical.indices]
        taps = read([line + column for line in lines for column in horizontal.indices])
        values = [_blend(taps[at : at + len(lines)], horizontal.weights) for at in range(0, len(taps), len(lines))]
        return _blend(values, vertical.weights), vertical.is_inside & horizontal.is_inside


def _average_of_samples(x: Tensor, boxes: Tensor, index: Tensor, bins_of: BinsOf) -> Tensor:
    """With a fixed number of samples in a bin, it reads only those, however large the image is."""
    sampler = _Sampler(x, boxes, index, bins_of)
    count = sampler.down.most * sampler.across.most
    steps = Iota((count, 1, 1, 1, 1), FLOAT64)()
    value, counts = sampler.sample(
        steps, sampler.across.most, lambda rows: [Take()(sampler.pixels, row[..., 0]) for row in rows]
    )
    return move_axis(reduction.sum(where(counts, value, 0), 0) / count, 3, 1)


def _maximum(x: Tensor, boxes: Tensor, index: Tensor, bins_of: BinsOf, empty: float = -math.inf) -> Tensor:
    """A loop finds the first maximum of each bin, in row-major order. Its gradient reads that again."""
    sampler, channels = _Sampler(x, boxes, index, bins_of), x.shape[1]
    pixels, down, across = sampler.pixels, sampler.down, sampler.across
    columns = _most_samples(across)

    def compare(carry: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        step, best, choice = carry
        value, counts = sampler.sample(
            step, columns, lambda rows: [Take()(StopGradient()(pixels), row[..., 0]) for row in rows]
        )
        wins = counts & ((choice < 0) | (~(value <= best) & apply("equal", best, best)))
        return step + 1, where(wins, value, best), where(wins, cast(step, INT32), choice)

    def read_each_channel(rows: list[Tensor]) -> list[Tensor]:
        """In one lookup, so that the gradient is one scatter."""
        places = Concat(0)(*(row[None] * channels + positions((channels,), 0) for row in rows))
        taps = Take()(reshape(pixels, (pixels.size,)), places)
        return [taps[tap] for tap in range(len(rows))]

    steps = _most_samples(down) * columns
    shape = (*down.first.shape[:2], across.first.shape[2], channels)
    start = full((), 0, FLOAT64), full(shape, 0, x.dtype), full(shape, -1, INT32)
    choice = while_loop(lambda carry: carry[0] < steps, compare, start, max_steps=down.most * across.most)[2]
    value, _ = sampler.sample(cast(choice, FLOAT64), columns, read_each_channel)
    return move_axis(where(choice < 0, empty, value), 3, 1)


def _blend(values: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    if not weights:
        return values[0]
    return values[0] * cast(weights[0], values[0].dtype) + values[1] * cast(weights[1], values[1].dtype)


def _pooled(
    name: str,
    given: Operand,
    rois: Operand,
    roi_indices: Operand,
    outsize: PerAxis,
    scale: float,
    binning: Binning,
    pool: Callable[..., Tensor],
) -> Tensor:
    x, index, bins = (
        floats(name, given),
        integers(name, roi_indices, "roi_indices"),
        per_axis(name, "outsize", outsize, 2, 1),
    )
    check_image(name, x, 2)
    boxes = expect(StopGradient()(floats(name, rois)), (*index.shape[:1], 4), f"{name}: rois")
    index = CheckIndex(0, x.shape[0], f"{name}: image")(expect(index, boxes.shape[:1], f"{name}: roi_indices"))

    def bins_of(boxes: Tensor, later_axes: tuple[int, int]) -> list[Bins]:
        steps = [Iota((count, *[1] * later), FLOAT64)() for count, later in zip(bins, later_axes, strict=True)]
        return [binning(k, boxes[..., k], boxes[..., 2 + k], x.shape[2 + k], steps[k]) for k in range(2)]

    return cast(pool(widen(x), cast(boxes, FLOAT64) * number(name, "spatial_scale", scale), index, bins_of), x.dtype)


@in_full_precision
def roi_average_pooling_2d(
    x: Operand, rois: Operand, roi_indices: Operand, outsize: PerAxis, spatial_scale: float
) -> Tensor:
    """The means of each region's bins, as ``(regions, c, *outsize)``. An empty bin gives 0.

    x is ``(n, c, h, w)``, and ``roi_indices`` names each region's image. ``rois`` has rows of
    ``(y_min, x_min, y_max, x_max)``, which are scaled and rounded to whole elements, and have no gradient.

    >>> run(F.roi_average_pooling_2d([[[[1.0, 3.0, 9.0]]]], [[0.0, 0, 1, 2]], [0], 1, 1.0))
    [[[[2.0]]]]
    """
    return _pooled("roi_average_pooling_2d", x, rois, roi_indices, outsize, spatial_scale, _whole_elements(0), _average)


def roi_max_pooling_2d(
    x: Operand, rois: Operand, roi_indices: Operand, outsize: PerAxis, spatial_scale: float
) -> Tensor:
    """The maxima of the bins of ``roi_average_pooling_2d``. An empty bin gives -inf.

    >>> run(F.roi_max_pooling_2d([[[[1.0, 3.0, 9.0]]]], [[0.0, 0, 1, 2]], [0], 1, 1.0))
    [[[[3.0]]]]
    """
    return _pooled("roi_max_pooling_2d", x, rois, roi_indices, outsize, spatial_scale, _whole_elements(0), _maximum)


def roi_pooling_2d(x: Operand, rois: Operand, outh: int, outw: int, spatial_scale: float) -> Tensor:
    """Max pooling for rows of ``(image, x_min, y_min, x_max, y_max)``, ends included. An empty bin gives 0.

    >>> run(F.roi_pooling_2d([[[[1.0, 3.0, 9.0]]]], [[0.0, 0, 0, 2, 0]], 1, 1, 1.0))
    [[[[9.0]]]]
    """
    name = "roi_pooling_2d"
    rois = floats(name, rois)
    rois = expect(rois, (*rois.shape[:1], 5), f"{name}: rois")
    boxes, index = rois[:, [2, 1, 4, 3]], cast(rois[:, 0], INT64)
    return _pooled(
        name, x, boxes, index, (outh, outw), spatial_scale, _whole_elements(1), functools.partial(_maximum, empty=0)
    )


@in_full_precision
def roi_average_align_2d(
    x: Operand, rois: Operand, roi_indices: Operand, outsize: PerAxis, spatial_scale: float, sampling_ratio: Any = None
) -> Tensor:
    """Like ``roi_average_pooling_2d``, but of bilinear samples, with no rounding.

    A bin has ``sampling_ratio`` samples along each axis; by default its size, rounded up.

    >>> run(F.roi_average_align_2d([[[[1.0, 3.0, 9.0]]]], [[0.0, 0, 1, 2]], [0], 1, 1.0))
    [[[[4.0]]]]
    """
    name = "roi_average_align_2d"
    pool = _average if None in listed(sampling_ratio, 2) else _average_of_samples
    return _pooled(name, x, rois, roi_indices, outsize, spatial_scale, _aligned_samples(name, sampling_ratio), pool)


@in_full_precision
def roi_max_align_2d(
    x: Operand, rois: Operand, roi_indices: Operand, outsize: PerAxis, spatial_scale: float, sampling_ratio: Any = None
) -> Tensor:
    """The maxima of the samples of ``roi_average_align_2d``.

    >>> run(F.roi_max_align_2d([[[[1.0, 3.0, 9.0]]]], [[0.0, 0, 1, 2]], [0], 1, 1.0))
    [[[[6.0]]]]
    """
    name = "roi_max_align_2d"
    return _pooled(name, x, rois, roi_indices, outsize, spatial_scale, _aligned_samples(name, sampling_ratio), _maximum)
