"""Constants, shapes, and operators that only move elements."""

from __future__ import annotations

import math

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import FormatError, ShapeError
from staticgraph.forms.padding import crop, pad_with_elements, pad_with_value
from staticgraph.importers.onnx.call import Call, Converter, counted, distinct_axes, numeric
from staticgraph.importers.onnx.files import element_type
from staticgraph.ir.dtypes import FLOAT32, INT64, is_float
from staticgraph.ir.sizes import Dim, at_most, below, is_static, larger, positive, product, smaller
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, common_shape
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import where
from staticgraph.ops.leaves import Iota, SizeValue, constant, positions
from staticgraph.ops.shaping import ints, reshape, resized
from staticgraph.ops.slicing import Slice, split

FAR = 2**31 - 1  # Exporters write "to the end" as the largest int32 or int64.


def _constant(call: Call) -> Tensor:
    ((name, value),) = counted("attributes", list(call.node.attributes.items()), 1)
    if name == "value":
        return constant(value)
    if name not in ("value_float", "value_floats", "value_int", "value_ints"):
        raise FormatError(f"got {name}, expected a dense tensor or numbers")
    return constant(np.array(value, FLOAT32 if "float" in name else INT64))


def _constant_of_shape(call: Call, shape: Tensor) -> Tensor:
    value = call.get("value", np.zeros(1, FLOAT32))
    return broadcast(constant(value.reshape(())), tuple(call.sizes("shape", shape)))


def _shape(call: Call, x: Tensor) -> Tensor:
    sizes = x.shape[call.get("start", 0) : call.get("end")]
    if is_static(sizes):
        return constant(np.array(sizes, INT64))
    return F.concat([reshape(SizeValue(size, INT64)(), (1,)) for size in sizes], 0)


def _range(call: Call, *bounds: Tensor) -> Tensor:
    start, limit, delta = (widen(reshape(bound, ())) for bound in bounds)
    (span,), (step,) = call.ratios("length", limit - start), call.ratios("delta", delta)
    if step.top == 0:
        raise FormatError("got delta=0, expected any other step")
    count = -call.known.divide(-span, step).floor()
    if is_float(start.dtype) and isinstance(count, int):  # Runtimes divide the rounded floats.
        count = math.ceil(float(call.array("length", limit - start)) / float(call.array("delta", delta)))
    return cast(start + cast(Iota((larger(count, 0),), INT64)(), start.dtype) * delta, bounds[0].dtype)


def _eye_like(call: Call, x: Tensor) -> Tensor:
    counted("sizes", x.shape, 2)
    dtype = x.dtype if call.get("dtype") is None else element_type(call["dtype"])
    return cast(F.equal(positions(x.shape, 0) + call["k"], positions(x.shape, 1)), dtype)


def _trilu(call: Call, x: Tensor, k: Tensor | None = None) -> Tensor:
    return (F.triu if call["upper"] else F.tril)(x, 0 if k is None else reshape(k, ()))


def _reshape(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    sizes = call.sizes("shape", shape)
    if not call.get("allowzero"):
        if 0 in sizes[x.ndim :]:
            raise ShapeError(f"got {sizes} for shape {x.shape}, expected 0 only where there is a size to copy")
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return F.reshape(x, sizes)


def _flatten(call: Call, x: Tensor) -> Tensor:
    axis = x.ndim if call["axis"] == x.ndim else call.axis(x.ndim)
    return reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def _expand(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    return broadcast(x, common_shape("expand", [tuple(call.sizes("shape", shape)), x.shape]))


def _slice(call: Call, x: Tensor, *given: Tensor | None) -> Tensor:
    starts, ends, axes, steps = (*given, None, None, None, None)[:4]
    firsts = call.sizes("starts", starts)
    lasts = counted("ends", call.sizes("ends", ends), len(firsts))
    chosen = distinct_axes(counted("axes", call.ints("axes", axes) or range(len(firsts)), len(firsts)), x.ndim)
    strides = counted("steps", call.ints("steps", steps) or [1] * len(firsts), len(firsts))
    if 0 in strides:
        raise FormatError(f"got steps {list(strides)}, expected none of 0")
    bounds: list[tuple[Dim, int, Dim]] = [(0, 1, size) for size in x.shape]
    for axis, start, stop, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = x.shape[axis]
        # Unlike Python, ONNX clamps a start before the front to the first element, in either direction.
        first, last = larger(_position(start, size), 0), _position(stop, size)
        if step > 0:
            distance = smaller(larger(last, 0), size) - first
        else:
            first = smaller(first, size - 1)
            distance = first - larger(last, -1)
        count = larger((distance + abs(step) - 1) // abs(step), 0)
        bounds[axis] = (0 if count == 0 else first, 1 if at_most(count, 1) else step, count)
    offsets, spacings, counts = (tuple(bound[part] for bound in bounds) for part in range(3))
    return Slice(offsets, ints(spacings), counts)(x)


def _position(index: Dim, size: Dim) -> Dim:
    """Counted from the front."""
    if isinstance(index, int):
        far = FAR if not isinstance(size, int) else max(FAR, size + 1)
        return size if index >= far else -1 if index <= -far else index + size if index < 0 else index
    return index if at_most(0, index) or index in (size, size - 1) else index + size * positive(-index)


def _split(call: Call, x: Tensor, given: Tensor | None = None) -> list[Tensor]:
    axis, parts = call.axis(x.ndim), len(call.node.outputs)
    size, counts = x.shape[axis], call.sizes("split", given)
    if not counts and call.node.version >= 18:
        most = (size + parts - 1) // parts
        counts = [most] * (parts - 1) + [size - most * (parts - 1)]
    counts = list(counted("split", counts or [size // parts] * parts, parts))
    if any(below(count, 0) for count in counts):
        raise ShapeError(f"got parts of {counts} for size {size}, expected none below 0")
    return split(expect(x, resized(x.shape, axis, sum(counts)), f"for parts of {counts}, the input"), axis, counts)


def _pad(
    call: Call, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    chosen = distinct_axes(call.ints("axes", axes), x.ndim) if axes is not None else range(x.ndim)
    widths = counted("pads", call.sizes("pads", pads), 2 * len(chosen))
    mode = call.choice("mode", ("constant", "reflect", "edge", "wrap"))
    firsts, lasts = (dict(zip(chosen, side, strict=False)) for side in (widths, widths[len(chosen) :]))
    before, after = (tuple(side.get(axis, 0) for axis in range(x.ndim)) for side in (firsts, lasts))
    for size, first, last in zip(x.shape, before, after, strict=True):
        left = size + first + last if mode == "constant" else size + smaller(first, 0) + smaller(last, 0)
        if below(left, 0):
            raise ShapeError(
                f"got pads {list(widths)} for shape {x.shape}, expected them to crop no more than there is"
            )
    if mode != "constant":
        return pad_with_elements(crop(x, before, after), before, after, mode)
    fill = call.operand("value", value)
    fill = cast(constant(np.zeros(())) if fill is None or fill.size == 0 else reshape(fill, ()), x.dtype)
    number = call.if_known(fill)
    return pad_with_value(x, before, after, fill if number is None else constant(number))


def _one_hot(call: Call, index: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    (size,) = counted("depth", call.sizes("depth", depth), 1)
    axis = call.axis(index.ndim + 1)
    index = F.expand_dims(cast(numeric(index), INT64), axis)
    if call.node.version >= 11:
        index = where(index < 0, index + size, index)
    values = reshape(values, (2,))
    return where(F.equal(index, positions(resized(index.shape, axis, size), axis)), values[1], values[0])


def _squeeze(call: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
    """Without axes the rank would depend on whether a named size is 1, so that size is refused."""
    if chosen := call.ints("axes", axes):
        return F.squeeze(x, chosen)
    y = F.squeeze(x)
    never_one = tuple(smaller(2 * size, larger(size, 2)) for size in y.shape)
    what = "a Squeeze without axes needs an sg.input of fixed size to drop a named size of 1: its result"
    return expect(expect(y, never_one, what), y.shape, what)


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda call, *xs: F.concat(xs, call["axis"]),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": lambda call, x: F.depth2space(x, call["blocksize"], mode=call.get("mode", "DCR")),
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Identity": lambda call, x: x,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call, x: SizeValue(x.size, INT64)(),
    "Slice": _slice,
    "SpaceToDepth": lambda call, x: F.space2depth(x, call["blocksize"], mode=call.get("mode", "DCR")),
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda call, x, repeats: F.tile(x, counted("repeats", call.sizes("repeats", repeats), x.ndim)),
    "Transpose": lambda call, x: F.transpose(x, call.get("perm")),
    "Trilu": _trilu,
    "Unsqueeze": lambda call, x, axes=None: F.expand_dims(x, call.ints("axes", axes)),
}
