"""Resizing one axis. A place counts elements, from the centre of the first.

Places are graph on constants and named sizes, which the compiler folds once the sizes are bound. The transforms and
the roundings have ONNX's names.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from staticgraph.ir.dtypes import FLOAT64, INT64
from staticgraph.ir.sizes import Dim, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import Iota, SizeValue
from staticgraph.ops.shaping import along, reshape, resized

CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
TRANSFORMS = (*CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@dataclass(frozen=True)
class Stretch:
    """How one axis goes from ``size`` to ``out`` elements."""

    axis: int
    size: Dim
    out: Dim
    scale: tuple[Dim, Dim]  # A fraction. It is out / size, unless out was rounded from it.
    transform: str
    region: tuple[Tensor, Tensor] | None = None  # The ends of a crop, from 0 to 1.

    @property
    def whole_scale(self) -> int | None:
        top, bottom = self.scale
        return factor if isinstance(factor := top // bottom, int) and factor * bottom == top else None

    def places(self) -> Tensor:
        """Where each element of the result lies in the input. Dividing last keeps whole numbers and ties exact."""
        size, out, (top, bottom) = self.size, self.out, self.scale
        place, several = Iota((out,), FLOAT64)(), SizeValue(out, INT64)() > 1
        if self.transform == "asymmetric":
            return place * bottom / top
        if self.transform == "align_corners":
            return place * (size - 1) / larger(out - 1, 1)
        if self.region is not None:
            start, end = self.region
            spread = start * (size - 1) + place * (end - start) * (size - 1) / larger(out - 1, 1)
            return where(several, spread, (start + end) * 0.5 * (size - 1))
        if self.transform == "half_pixel_symmetric":
            return (2 * place + 1 - out) * bottom / (2 * top) + SizeValue(size - 1, FLOAT64)() * 0.5
        centre = (place + 0.5) * bottom / top
        if self.transform == "pytorch_half_pixel":
            return where(several, centre - 0.5, 0)
        return centre if self.transform == "tf_half_pixel_for_nn" else centre - 0.5


def repeat_each(x: Tensor, axis: int, times: Dim) -> Tensor:
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    repeated = broadcast(reshape(x, (*before, 1, *after)), (*before, times, *after), "repeat")
    return reshape(repeated, resized(x.shape, axis, x.shape[axis] * times))


def nearest_inside(place: Tensor, size: Dim) -> Tensor:
    """Of whole places. NaN goes to 0, so the index is always in range."""
    return cast(where(place > 0, apply("minimum", place, size - 1), 0), INT64)


def take_nearest(x: Tensor, axis: int, place: Tensor, rounding: str = "floor") -> Tensor:
    if rounding in ("floor", "round_prefer_ceil"):
        whole = apply("floor", place if rounding == "floor" else place + 0.5)
    else:
        whole = -apply("floor", -place if rounding == "ceil" else 0.5 - place)
    return take(x, nearest_inside(whole, x.shape[axis]), axis)


def resize_nearest(x: Tensor, stretch: Stretch, rounding: str = "floor") -> Tensor:
    if stretch.transform in CENTRED:
        only_repeats = rounding.startswith("round")
    else:
        only_repeats = rounding == "floor" and stretch.transform in ("asymmetric", "tf_half_pixel_for_nn")
    if only_repeats and stretch.whole_scale is not None:
        return repeat_each(x, stretch.axis, stretch.whole_scale)
    return take_nearest(x, stretch.axis, stretch.places(), rounding)


def weight_at(distance: Tensor, cubic: float | None) -> Tensor:
    """The weight of an element at a distance: a triangle, or Keys's cubic with this coefficient."""
    if cubic is None:
        return apply("relu", 1 - distance)
    near = ((cubic + 2) * distance - (cubic + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * cubic
    return where(distance <= 1, near, where(distance < 2, far, 0))


def interpolate(x: Tensor, stretch: Stretch, cubic: float | None, antialias: bool, inside_only: bool) -> Tensor:
    """``antialias`` widens the kernel where the axis shrinks, and needs a fixed scale.

    Places beyond the ends read the outer elements, or with ``inside_only`` have no weight.
    """
    axis, size, place = stretch.axis, stretch.size, stretch.places()
    shrink = min(int(stretch.scale[0]) / int(stretch.scale[1]), 1) if antialias else 1
    reach, base = math.ceil((1 if cubic is None else 2) / shrink), apply("floor", place)
    taps = [base + offset for offset in range(1 - reach, reach + 1)]
    weights = [weight_at(abs(tap - place) * shrink, cubic) for tap in taps]
    if inside_only:
        weights = [where((tap >= 0) & (tap < size), w, 0) for tap, w in zip(taps, weights, strict=True)]
    total = functools.reduce(Tensor.__add__, weights)
    terms = (
        take(x, nearest_inside(tap, size), axis) * along(cast(w / total, x.dtype), axis, x.ndim)
        for tap, w in zip(taps, weights, strict=True)
    )
    return functools.reduce(Tensor.__add__, terms)


def interpolate_as_pytorch(x: Tensor, stretch: Stretch, mode: str, antialias: bool) -> Tensor:
    """``mode`` is linear or cubic. Against aliasing PyTorch follows Pillow, which has another cubic and other ends."""
    cubic = -0.5 if antialias else -0.75
    return interpolate(x, stretch, cubic if mode == "cubic" else None, antialias, inside_only=antialias)
