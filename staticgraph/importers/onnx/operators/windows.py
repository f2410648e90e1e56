"""Convolutions, pooling and patches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from staticgraph.errors import FormatError, ShapeError
from staticgraph.functions.checks import check_image, floats, per_axis
from staticgraph.functions.products import biased, weight
from staticgraph.functions.reduction import root
from staticgraph.importers.onnx.call import Call, Converter, counted, fixed
from staticgraph.importers.onnx.operators.indexing import scatter
from staticgraph.ir.dtypes import FLOAT32, INT64, is_float
from staticgraph.ir.sizes import Dim, Shape, is_static, larger, product, row_major, smaller
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.convolution import Convolution, Deconvolution
from staticgraph.ops.elementwise import apply
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import Iota, positions
from staticgraph.ops.patches import Col2im
from staticgraph.ops.pooling import MaxPooling, PoolChoice, SumPooling
from staticgraph.ops.shaping import Ints, ints, reshape, resized
from staticgraph.ops.slicing import Slice, pad
from staticgraph.ops.window import Window, output_size

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Options:
    """The attributes that every sliding window has."""

    kernel: Ints
    stride: Ints
    dilate: Ints
    before: Shape
    after: Shape
    auto_pad: str
    ceil: bool

    @staticmethod
    def of(call: Call, ndim: int, kernel: Sequence[Dim]) -> Options:
        def read(name: str, count: int, least: int) -> Ints:
            return per_axis("window", name, call.get(name) or least, count, least)

        auto_pad = call.choice("auto_pad", AUTO_PADS) if call.get("auto_pad") else "NOTSET"
        pads = read("pads", 2 * ndim, 0) if auto_pad == "NOTSET" else (0,) * (2 * ndim)
        taps = per_axis("window", "kernel_shape", [fixed("kernel", size) for size in kernel], ndim, 1)
        stride, dilate = read("strides", ndim, 1), read("dilations", ndim, 1)
        return Options(taps, stride, dilate, pads[:ndim], pads[ndim:], auto_pad, bool(call.get("ceil_mode")))

    @property
    def extent(self) -> Ints:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilate, strict=True))

    def halves(self, totals: Sequence[Dim]) -> tuple[Shape, Shape]:
        """The padding before and after. Only SAME_UPPER puts the odd element at the end."""
        less, more = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)

    def pads(self, size: Shape) -> tuple[Shape, Shape]:
        if not self.auto_pad.startswith("SAME"):
            return self.before, self.after
        each = zip(size, self.stride, self.extent, strict=True)
        return self.halves([larger(((d + s - 1) // s - 1) * s + extent - d, 0) for d, s, extent in each])

    def window(self, size: Shape, before: Shape, after: Shape, out: Shape) -> Window:
        return Window(size, self.kernel, self.stride, ints(before), ints(after), self.dilate, out)

    def out(self, size: Shape) -> Shape:
        if self.auto_pad.startswith("SAME"):
            return tuple((d + s - 1) // s for d, s in zip(size, self.stride, strict=True))
        counts = []
        for d, s, extent, first, last in zip(size, self.stride, self.extent, self.before, self.after, strict=True):
            count = output_size(d, extent, s, int(first + last), 1, self.ceil)
            if self.ceil and int(last) + s > extent:  # A window that would start beyond the input is dropped.
                count = larger(smaller(count, (d + first - 1) // s + 1), count - 1)
            counts.append(count)
        return tuple(counts)

    def over(self, x: Tensor, fill: float = 0) -> tuple[Tensor, Window]:
        """The windows on x. A Window holds only fixed padding, so any that follows a named size is written out."""
        size = x.shape[2:]
        (before, after), out = self.pads(size), self.out(size)
        if not is_static(before + after):
            size = tuple(map(sum, zip(size, before, after, strict=True)))
            x = pad(x, (0, 0, *before), x.shape[:2] + size, fill)
            before = after = (0,) * len(size)
        return x, self.window(size, before, after, out)


def _convolution_operands(call: Call, x: Tensor, w: Tensor) -> tuple[Tensor, Options, int]:
    check_image("convolution", floats("convolution", x), None)
    groups = call["group"]
    if w.ndim != x.ndim or groups < 1 or call.get("kernel_shape", w.shape[2:]) != w.shape[2:]:
        got = f"x of {x.shape}, W of {w.shape}, kernel_shape={call.get('kernel_shape')} and group={groups}"
        raise ShapeError(f"got {got}, expected them to agree")
    w = expect(
        weight("convolution", w, x), resized(w.shape, 0, w.shape[0] // groups * groups), f"in {groups} groups, W"
    )
    return w, Options.of(call, x.ndim - 2, w.shape[2:]), groups


def _conv(call: Call, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    w, options, groups = _convolution_operands(call, x, w)
    x = expect(x, resized(x.shape, 1, w.shape[1] * groups), f"for W of shape {w.shape} and group={groups}, x")
    padded, window = options.over(widen(x))
    return biased("convolution", Convolution(window, groups)(padded, w), b, x, w.shape[:1], x.ndim - 2)


def _conv_transpose(call: Call, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    w, options, groups = _convolution_operands(call, x, w)
    x = expect(x, resized(x.shape, 1, w.shape[0]), f"for W of shape {w.shape}, x")
    ndim, given = x.ndim - 2, x.shape[2:]
    reach = tuple(s * (d - 1) + extent for d, s, extent in zip(given, options.stride, options.extent, strict=True))
    extra = per_axis("window", "output_padding", call.get("output_padding") or 0, ndim, 0)
    whole = [length + more for length, more in zip(reach, extra, strict=True)]
    before, after = options.before, options.after
    if call.get("output_shape") or options.auto_pad.startswith("SAME"):
        same = tuple(d * s for d, s in zip(given, options.stride, strict=True))
        size = tuple(counted("output_shape", (call.get("output_shape") or same)[-ndim:], ndim))
        before, after = options.halves([larger(length - d, 0) for length, d in zip(whole, size, strict=True)])
    else:
        size = tuple(length - first - last for length, first, last in zip(whole, before, after, strict=True))
    Deconvolution.check_size("deconvolution", size)
    spare = [d + first + last - length for d, first, last, length in zip(size, before, after, reach, strict=True)]
    if is_static((*spare, *before, *after)) and all(map(int.__lt__, ints(tuple(spare)), options.stride)):
        y = Deconvolution(options.window(size, before, after, given), groups, strict=True)(widen(x), w)
    else:  # No convolution has this geometry, so the unpadded result is extended and cropped.
        y = Deconvolution(options.window(reach, (0,) * ndim, (0,) * ndim, given), groups, strict=True)(widen(x), w)
        covered = tuple(larger(length, first + d) for length, first, d in zip(reach, before, size, strict=True))
        y = Slice((0, 0, *before), (1,) * x.ndim, y.shape[:2] + size)(pad(y, (0,) * x.ndim, y.shape[:2] + covered))
    return biased("deconvolution", y, b, x, y.shape[1:2], ndim)


def _pool_options(call: Call, x: Tensor) -> Options:
    check_image("pooling", x, None)
    return Options.of(call, x.ndim - 2, call["kernel_shape"])


def _max_pool(call: Call, x: Tensor) -> list[Tensor]:
    options, size = _pool_options(call, x), x.shape[2:]
    padded, window = options.over(x if is_float(x.dtype) else cast(x, FLOAT32), -float("inf"))
    y = cast(MaxPooling(window)(padded), x.dtype)
    if not call.wants(1):
        return [y]
    choice = cast(PoolChoice(window)(padded), INT64)
    index = Iota(x.shape[:2] + (1,) * len(size), INT64)() * product(size)
    steps = row_major(size[::-1])[::-1] if call.get("storage_order") else row_major(size)
    before, _ = options.pads(size)
    for axis in reversed(range(len(size))):
        outer = apply("floor_divide", choice, window.kernel[axis])
        tap, choice = choice - outer * window.kernel[axis], outer
        place = positions(y.shape, 2 + axis) * window.stride[axis] + tap * window.dilate[axis] - before[axis]
        index = index + place * steps[axis]
    return [y, index]


def _average_pool(call: Call, x: Tensor) -> Tensor:
    options, wide = _pool_options(call, x), widen(floats("pooling", x))
    padded, window = options.over(wide)
    size = x.shape[2:]
    before, after = options.pads(size)
    ones = full((1, 1, *size), 1, wide.dtype)
    count: Tensor | int
    if not options.ceil and (call["count_include_pad"] or set(before + after) == {0}):
        count = window.taps
    elif call["count_include_pad"]:  # The padding counts, but not what ceil_mode adds beyond it.
        if max(options.dilate) > 1 and window.out != replace(options, ceil=False).out(size):
            # The standard's examples count it here, and runtimes do not.
            raise FormatError("with dilations, ceil_mode and count_include_pad, the last window has no agreed divisor")
        size, none = tuple(map(sum, zip(size, before, after, strict=True))), (0,) * len(size)
        count = SumPooling(options.window(size, none, none, window.out))(full((1, 1, *size), 1, wide.dtype))
    else:
        count = SumPooling(window)(options.over(ones)[0])
    return cast(SumPooling(window)(padded) / count, x.dtype)


def _lp_pool(call: Call, x: Tensor) -> Tensor:
    powers, window = _pool_options(call, x).over(abs(widen(x)) ** call["p"])
    return cast(root(SumPooling(window)(powers), call["p"]), x.dtype)


def _max_unpool(call: Call, x: Tensor, index: Tensor, given: Tensor | None = None) -> Tensor:
    options = _pool_options(call, x)
    each = zip(x.shape[2:], options.stride, options.kernel, options.before, options.after, strict=True)
    shape = x.shape[:2] + tuple((d - 1) * s + k - first - last for d, s, k, first, last in each)
    if given is not None and tuple(call.sizes("output_shape", given)) != shape:
        # The standard's examples count the indices in the first shape, and runtimes count them in the second.
        raise ShapeError(f"got an output_shape other than {shape}, for which the meaning of the indices is not agreed")
    rows = CheckIndex(0, product(shape), "MaxUnpool: index")(index)
    return scatter(full(shape, 0, x.dtype), len(shape), rows, x)


def _col2im(call: Call, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    size = tuple(call.sizes("image_shape", image))
    options = Options.of(call, len(size), call.sizes("block_shape", block))
    window = options.window(size, options.before, options.after, options.out(size))
    n, rows, _ = counted("sizes", x.shape, 3)
    x = expect(x, (n, rows // window.taps * window.taps, product(window.out)), "the input")
    return Col2im(window)(reshape(x, (n, rows // window.taps, *window.kernel, *window.out)))


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "Col2Im": _col2im,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
