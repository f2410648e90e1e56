"""Where ONNX's Resize reads each axis.

Coordinates are graph on constants and named sizes, which the compiler folds once the sizes are bound.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import staticgraph.functions as F
from staticgraph.errors import FormatError, ShapeError
from staticgraph.functions.sampling import interpolate, nearest_inside
from staticgraph.importers.onnx.call import Call, Converter, counted, distinct_axes, fixed, floating
from staticgraph.importers.onnx.known import Ratio
from staticgraph.ir.dtypes import FLOAT64, INT64, is_float
from staticgraph.ir.sizes import Dim, below, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import Iota, SizeValue
from staticgraph.ops.shaping import along, reshape

CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
TRANSFORMS = (*CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@dataclass(frozen=True)
class Stretch:
    """How one axis is resized."""

    axis: int
    size: Dim
    out: Dim
    scale: Ratio
    region: tuple[Tensor, Tensor] | None

    def coordinates(self, transform: str) -> Tensor:
        """Where each element of the result lies in the input. Dividing last keeps whole numbers and ties exact."""
        size, out, top, bottom = self.size, self.out, self.scale.top, self.scale.bottom
        place, several = Iota((out,), FLOAT64)(), SizeValue(out, INT64)() > 1
        if transform == "asymmetric":
            return place * bottom / top
        if transform == "align_corners":
            return place * (size - 1) / larger(out - 1, 1)
        if self.region is not None:
            start, end = self.region
            spread = start * (size - 1) + place * (end - start) * (size - 1) / larger(out - 1, 1)
            return where(several, spread, (start + end) * 0.5 * (size - 1))
        centre = (place + 0.5) * bottom / top
        if transform == "half_pixel_symmetric":
            return (2 * place + 1 - out) * bottom / (2 * top) + SizeValue(size - 1, FLOAT64)() * 0.5
        if transform == "pytorch_half_pixel":
            return where(several, centre - 0.5, 0)
        return centre if transform == "tf_half_pixel_for_nn" else centre - 0.5


def _stretches(call: Call, x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None) -> list[Stretch]:
    axes = distinct_axes(call.get("axes", range(x.ndim)), x.ndim)
    given = [x.shape[axis] for axis in axes]
    factors, outs = call.ratios("scales", scales), call.sizes("sizes", sizes)
    if bool(factors) == bool(outs):
        raise FormatError("expected either scales or sizes")
    if factors:
        outs = [
            (Ratio(d) * factor).floor() for d, factor in zip(given, counted("scales", factors, len(axes)), strict=True)
        ]
    else:
        factors = list(map(Ratio, counted("sizes", outs, len(axes)), given))
        policy = call.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
        if policy != "stretch":
            factor = (min if policy == "not_larger" else max)(factors, key=_value)
            factors, outs = [factor] * len(axes), [(Ratio(d) * factor + Ratio(1, 2)).floor() for d in given]
    if any(below(out, 0) for out in outs) or any(d == 0 and out != 0 for d, out in zip(given, outs, strict=True)):
        raise ShapeError(f"cannot resize axes of {given} to {outs}")
    regions: Sequence[tuple[Tensor, Tensor] | None] = [None] * len(axes)
    if call.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        if roi is None:
            raise FormatError("tf_crop_and_resize needs a roi")
        starts, ends = cast(reshape(roi, (2, len(axes))), FLOAT64)
        regions = list(zip(starts, ends, strict=True))
    return list(map(Stretch, axes, given, outs, factors, regions))


def _value(scale: Ratio) -> float:
    return fixed("scale", scale.top) / fixed("scale", scale.bottom)


def _rounded(place: Tensor, rounding: str) -> Tensor:
    if rounding in ("floor", "round_prefer_ceil"):
        return apply("floor", place if rounding == "floor" else place + 0.5)
    return -apply("floor", -place if rounding == "ceil" else 0.5 - place)


def _repeats(transform: str, rounding: str) -> bool:
    """Whether a whole scale just repeats each element."""
    if transform in CENTRED:
        return rounding.startswith("round")
    return rounding == "floor" and transform in ("asymmetric", "tf_half_pixel_for_nn")


def _resize(call: Call, x: Tensor, *given: Tensor | None) -> Tensor:
    old = call.node.version < 11 or call.node.operator == "Upsample"
    roi, scales, sizes = (None, (*given, None)[0], None) if old else (*given, None, None, None)[:3]
    nearest = call.choice("mode", ("nearest", "linear") + ("cubic",) * (not old)) == "nearest"
    transform = call.choice("coordinate_transformation_mode", TRANSFORMS, "asymmetric")
    y, inside = x if nearest else floating(x), []
    for stretch in _stretches(call, x, roi, scales, sizes):
        axis, factor = stretch.axis, stretch.scale.floor()
        whole = isinstance(factor, int) and factor * stretch.scale.bottom == stretch.scale.top
        if whole and factor == 1 and stretch.region is None and transform != "tf_half_pixel_for_nn":
            continue
        # The first opsets name no rounding. Runtimes round up when they shrink.
        rounding = call.choice("nearest_mode", ROUNDINGS, "ceil" if factor == 0 else "floor")
        place = stretch.coordinates(transform)
        if nearest and whole and _repeats(transform, rounding):
            y = F.repeat(y, factor, axis)
        elif nearest:
            y = take(y, nearest_inside(_rounded(place, rounding), stretch.size), axis)
        else:
            cubic = call["cubic_coeff_a"] if call["mode"] == "cubic" else None
            shrink = min(_value(stretch.scale), 1) if call.get("antialias") else 1
            y = interpolate(y, axis, place, cubic, shrink, bool(call.get("exclude_outside")))
        if stretch.region is not None:
            inside.append(along((place >= 0) & (place <= stretch.size - 1), axis, x.ndim))
    if inside:
        y = where(functools.reduce(Tensor.__and__, inside), floating(y), call["extrapolation_value"])
    return cast(y if nearest or is_float(x.dtype) else apply("rint", y), x.dtype)


def _grid_sample(call: Call, x: Tensor, grid: Tensor) -> Tensor:
    return cast(F.grid_sample(floating(x), grid, call["mode"], call["padding_mode"], call["align_corners"]), x.dtype)


CONVERTERS: dict[str, Converter] = {"GridSample": _grid_sample, "Resize": _resize, "Upsample": _resize}
