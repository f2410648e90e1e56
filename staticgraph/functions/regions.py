"""Pooling over regions of interest. A scan takes one region at a time, and treats each of its axes apart."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from staticgraph.errors import ShapeError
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
from staticgraph.functions.control import scan
from staticgraph.ir.dtypes import FLOAT64, INT64
from staticgraph.ir.sizes import Dim, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import StopGradient, cast, expect, widen
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import CheckIndex, Take, take_each
from staticgraph.ops.leaves import positions
from staticgraph.ops.precision import in_full_precision

__all__ = ["roi_average_align_2d", "roi_average_pooling_2d", "roi_max_align_2d", "roi_max_pooling_2d", "roi_pooling_2d"]


class _Bins(NamedTuple):
    """Along one axis of one region."""

    members: Tensor  # (bins, samples)
    divisor: Tensor  # Of the sum of each bin, as (bins, 1) or a scalar.
    samples: Tensor | None = None  # Their weights, as (samples, elements). Without it they are the elements.


Binning = Callable[[int, Tensor, Tensor, Dim, int], _Bins]  # Of the axis, the region's ends, the size and the bins.


def _whole_elements(extra: int) -> Binning:
    def binning(axis: int, low: Tensor, high: Tensor, size: Dim, bins: int) -> _Bins:
        start, places, steps = (
            apply("rint", low),
            positions((bins, size), 1, FLOAT64),
            positions((bins, size), 0, FLOAT64),
        )
        width = apply("maximum", apply("rint", high) - start + extra, 1) / bins
        members = (places - start >= apply("floor", steps * width)) & (places - start < (steps + 1) * width)
        return _Bins(members, apply("maximum", reduction.sum(cast(members, FLOAT64), 1, keepdims=True), 1))

    return binning


def _aligned_samples(name: str, sampling_ratio: Any) -> Binning:
    ratios = [
        None if ratio is None else at_least(name, "sampling_ratio", ratio, 1) for ratio in listed(sampling_ratio, 2)
    ]
    if len(ratios) != 2:
        raise ShapeError(f"{name}: got sampling_ratio={sampling_ratio!r}, expected None, an int, or a pair of them")

    def binning(axis: int, low: Tensor, high: Tensor, size: Dim, bins: int) -> _Bins:
        width, ratio = apply("maximum", high - low, 1) / bins, ratios[axis]
        each = -apply("floor", -width) if ratio is None else low * 0 + ratio
        # Unless there is one for each bin, samples are over half an element apart. So few are inside the image.
        shape = (larger(bins, 2 * size + 5) if ratio is None else bins * ratio, 1)
        first = apply("relu", apply("floor", (-1 - low) * each / width - 0.5)) if ratio is None else 0
        step = positions(shape, 0, FLOAT64) + first
        place = low + (step + 0.5) * width / each
        own = apply("equal", apply("floor", (step + 0.5) / each), positions((bins,), 0, FLOAT64))
        nearest = apply("minimum", apply("relu", place), size - 1)
        samples = apply("relu", 1 - abs(nearest - positions((size,), 0, FLOAT64)))
        return _Bins((own & (place >= -1) & (place <= size)).T, each, samples)

    return binning


def _average(image: Tensor, down: _Bins, across: _Bins) -> Tensor:
    def weights(bins: _Bins) -> Tensor:
        shares = cast(bins.members, FLOAT64) / bins.divisor
        return cast(shares if bins.samples is None else shares @ bins.samples, image.dtype)

    return einsum(einsum(image, "chw", weights(down), "ih", "ciw"), "ciw", weights(across), "jw", "cij")


def _maximum(image: Tensor, down: _Bins, across: _Bins, empty: float = -math.inf) -> Tensor:
    """The gradient goes to the first maximum, in row-major order."""
    if down.samples is not None and across.samples is not None:
        image = einsum(cast(down.samples, image.dtype), "sh", image, "chw", "csw") @ cast(across.samples, image.dtype).T
    for bins in (across, down):
        choice = reduction.argmax(where(bins.members, image[:, :, None], -math.inf), 3)
        is_filled = reduction.max(cast(bins.members, INT64), 1) > 0
        image = take_each(image, cast(choice, INT64), 2)
        image = where(is_filled, image, empty).transpose(0, 2, 1)
    return image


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
    wide = widen(x)

    def one(_: None, region: tuple[Tensor, Tensor]) -> tuple[None, Tensor]:
        box, image = region
        each = (binning(axis, box[axis], box[2 + axis], x.shape[2 + axis], bins[axis]) for axis in range(2))
        return None, pool(Take()(wide, image), *each)

    return cast(scan(one, None, (cast(boxes, FLOAT64) * number(name, "spatial_scale", scale), index))[1], x.dtype)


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
    return _pooled(name, x, rois, roi_indices, outsize, spatial_scale, _aligned_samples(name, sampling_ratio), _average)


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
