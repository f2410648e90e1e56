"""Convolutions, pooling and patches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from staticgraph.errors import FormatError, ShapeError
from staticgraph.forms import pooling
from staticgraph.forms.scatter import scatter_rows
from staticgraph.forms.windows import Rounding, convolution, reach, sliding, transposed_convolution
from staticgraph.functions.checks import check_image, floats, per_axis
from staticgraph.functions.products import biased, weight
from staticgraph.importers.onnx.call import Call, Converter, counted, fixed
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.sizes import Dim, Shape, larger, product, row_major
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.convolution import Deconvolution
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import Iota
from staticgraph.ops.patches import Col2im
from staticgraph.ops.shaping import Ints, reshape, resized
from staticgraph.ops.window import Window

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
    rounding: Rounding

    @staticmethod
    def of(call: Call, ndim: int, kernel: Sequence[Dim]) -> Options:
        def read(name: str, count: int, least: int) -> Ints:
            return per_axis("window", name, call.get(name) or least, count, least)

        auto_pad = call.choice("auto_pad", AUTO_PADS) if call.get("auto_pad") else "NOTSET"
        pads = read("pads", 2 * ndim, 0) if auto_pad == "NOTSET" else (0,) * (2 * ndim)
        taps = per_axis("window", "kernel_shape", [fixed("kernel", size) for size in kernel], ndim, 1)
        stride, dilate = read("strides", ndim, 1), read("dilations", ndim, 1)
        rounding: Rounding = "ceil" if call.get("ceil_mode") else "floor"
        return Options(taps, stride, dilate, pads[:ndim], pads[ndim:], auto_pad, rounding)

    def halves(self, totals: Sequence[Dim]) -> tuple[Shape, Shape]:
        """The padding before and after. Only SAME_UPPER puts the odd element at the end."""
        less, more = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)

    def placed(self, size: Shape, before: Shape, after: Shape, out: Shape) -> Window:
        return replace(sliding(size, self.kernel, self.stride, before, after, self.dilate), out=out)

    def window(self, size: Shape) -> Window:
        if not self.auto_pad.startswith("SAME"):
            return sliding(size, self.kernel, self.stride, self.before, self.after, self.dilate, self.rounding)
        out = tuple((d + s - 1) // s for d, s in zip(size, self.stride, strict=True))
        spans = reach(out, self.kernel, self.stride, self.dilate)
        return self.placed(size, *self.halves([larger(span - d, 0) for span, d in zip(spans, size, strict=True)]), out)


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


def conv(call: Call, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    w, options, groups = _convolution_operands(call, x, w)
    x = expect(x, resized(x.shape, 1, w.shape[1] * groups), f"for W of shape {w.shape} and group={groups}, x")
    y = convolution(widen(x), w, options.window(x.shape[2:]), groups)
    return biased("convolution", y, b, x, w.shape[:1], x.ndim - 2)


def _conv_transpose(call: Call, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    w, options, groups = _convolution_operands(call, x, w)
    x = expect(x, resized(x.shape, 1, w.shape[0]), f"for W of shape {w.shape}, x")
    ndim, given = x.ndim - 2, x.shape[2:]
    spans = reach(given, options.kernel, options.stride, options.dilate)
    extra = per_axis("window", "output_padding", call.get("output_padding") or 0, ndim, 0)
    whole = [length + more for length, more in zip(spans, extra, strict=True)]
    before, after = options.before, options.after
    if call.get("output_shape") or options.auto_pad.startswith("SAME"):
        same = tuple(d * s for d, s in zip(given, options.stride, strict=True))
        size = tuple(counted("output_shape", (call.get("output_shape") or same)[-ndim:], ndim))
        before, after = options.halves([larger(length - d, 0) for length, d in zip(whole, size, strict=True)])
    else:
        size = tuple(length - first - last for length, first, last in zip(whole, before, after, strict=True))
    Deconvolution.check_size("deconvolution", size)
    y = transposed_convolution(widen(x), w, options.placed(size, before, after, given), groups)
    return biased("deconvolution", y, b, x, y.shape[1:2], ndim)


def _pool_options(call: Call, x: Tensor) -> Options:
    check_image("pooling", x, None)
    return Options.of(call, x.ndim - 2, call["kernel_shape"])


def _pool_window(call: Call, x: Tensor) -> Window:
    return _pool_options(call, x).window(x.shape[2:])


def _max_pool(call: Call, x: Tensor) -> list[Tensor]:
    window, size = _pool_window(call, x), x.shape[2:]
    y = pooling.max_pool(x, window)
    if not call.wants(1):
        return [y]
    strides = row_major(size[::-1])[::-1] if call.get("storage_order") else row_major(size)
    image_starts = Iota(x.shape[:2] + (1,) * len(size), INT64)() * product(size)
    return [y, image_starts + pooling.max_pool_indices(x, window, strides)]


def _average_pool(call: Call, x: Tensor) -> Tensor:
    window, counts_padding = _pool_window(call, floats("pooling", x)), bool(call["count_include_pad"])
    if counts_padding and call.get("ceil_mode") and max(window.dilate) > 1 and pooling.has_partial_window(window):
        # The standard's examples count what lies beyond the padding here, and runtimes do not.
        raise FormatError("with dilations, ceil_mode and count_include_pad, the last window has no agreed divisor")
    return pooling.average_pool(x, window, counts_padding)


def _max_unpool(call: Call, x: Tensor, index: Tensor, given: Tensor | None = None) -> Tensor:
    options = _pool_options(call, x)
    each = zip(x.shape[2:], options.stride, options.kernel, options.before, options.after, strict=True)
    shape = x.shape[:2] + tuple((d - 1) * s + k - first - last for d, s, k, first, last in each)
    if given is not None and tuple(call.sizes("output_shape", given)) != shape:
        # The standard's examples count the indices in the first shape, and runtimes count them in the second.
        raise ShapeError(f"got an output_shape other than {shape}, for which the meaning of the indices is not agreed")
    rows = cast(CheckIndex(0, product(shape), "MaxUnpool: index")(expect(index, x.shape, "indices")), INT64)
    zeros = full((product(shape),), 0, x.dtype)
    return reshape(scatter_rows(zeros, reshape(rows, (x.size,)), reshape(x, (x.size,)), "last"), shape)


def _col2im(call: Call, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    size = tuple(call.sizes("image_shape", image))
    window = Options.of(call, len(size), call.sizes("block_shape", block)).window(size)
    n, rows, _ = counted("sizes", x.shape, 3)
    x = expect(x, (n, rows // window.taps * window.taps, product(window.out)), "the input")
    return Col2im(window)(reshape(x, (n, rows // window.taps, *window.kernel, *window.out)))


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "Col2Im": _col2im,
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "LpPool": lambda call, x: pooling.lp_pool(x, _pool_window(call, x), call["p"]),
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
