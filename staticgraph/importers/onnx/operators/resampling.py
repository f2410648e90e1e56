"""Resize and GridSample."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import staticgraph.functions as F
from staticgraph.errors import FormatError, ShapeError
from staticgraph.forms.resizing import ROUNDINGS, TRANSFORMS, Stretch, interpolate, resize_nearest
from staticgraph.importers.onnx.call import Call, Converter, counted, distinct_axes, fixed, floating
from staticgraph.importers.onnx.known import Ratio
from staticgraph.ir.dtypes import FLOAT64, is_float
from staticgraph.ir.sizes import below
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.shaping import along, reshape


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
    transform = call.choice("coordinate_transformation_mode", TRANSFORMS, "asymmetric")
    if transform == "tf_crop_and_resize":
        if roi is None:
            raise FormatError("tf_crop_and_resize needs a roi")
        starts, ends = cast(reshape(roi, (2, len(axes))), FLOAT64)
        regions = list(zip(starts, ends, strict=True))
    fractions = [(factor.top, factor.bottom) for factor in factors]
    return list(map(Stretch, axes, given, outs, fractions, [transform] * len(axes), regions))


def _value(scale: Ratio) -> float:
    return fixed("scale", scale.top) / fixed("scale", scale.bottom)


def _resize(call: Call, x: Tensor, *given: Tensor | None) -> Tensor:
    old = call.node.version < 11 or call.node.operator == "Upsample"
    roi, scales, sizes = (None, (*given, None)[0], None) if old else (*given, None, None, None)[:3]
    nearest = call.choice("mode", ("nearest", "linear") + ("cubic",) * (not old)) == "nearest"
    cubic, antialias = call["cubic_coeff_a"] if call["mode"] == "cubic" else None, bool(call.get("antialias"))
    y, inside = x if nearest else floating(x), []
    for stretch in _stretches(call, x, roi, scales, sizes):
        if stretch.whole_scale == 1 and stretch.region is None and stretch.transform != "tf_half_pixel_for_nn":
            continue
        scale = Ratio(*stretch.scale)
        if nearest:  # The first opsets name no rounding. Runtimes round up when they shrink.
            rounding = call.choice("nearest_mode", ROUNDINGS, "ceil" if scale.floor() == 0 else "floor")
            y = resize_nearest(y, stretch, rounding)
        else:
            widens = antialias and _value(scale) < 1
            y = interpolate(y, stretch, cubic, widens, bool(call.get("exclude_outside")))
        if stretch.region is not None:
            place = stretch.places()
            inside.append(along((place >= 0) & (place <= stretch.size - 1), stretch.axis, x.ndim))
    if inside:
        y = where(functools.reduce(Tensor.__and__, inside), floating(y), call["extrapolation_value"])
    return cast(y if nearest or is_float(x.dtype) else apply("rint", y), x.dtype)


def _grid_sample(call: Call, x: Tensor, grid: Tensor) -> Tensor:
    return cast(F.grid_sample(floating(x), grid, call["mode"], call["padding_mode"], call["align_corners"]), x.dtype)


CONVERTERS: dict[str, Converter] = {"GridSample": _grid_sample, "Resize": _resize, "Upsample": _resize}
