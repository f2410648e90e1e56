"""The convolution and its two gradients: ONNX's own operators where runtimes take them, else products of patches."""

from __future__ import annotations

from staticgraph.exporters.onnx_export.builder import Value
from staticgraph.exporters.onnx_export.patches import end_pads, geometry, is_fixed, overhangs
from staticgraph.exporters.onnx_export.translator import Rules, Translator
from staticgraph.ir.dtypes import FLOAT32
from staticgraph.ir.sizes import Dim, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.convolution import Convolution, ConvolutionPass, Deconvolution, FilterGradient
from staticgraph.ops.einsum import einsum
from staticgraph.ops.patches import Col2im, Im2col
from staticgraph.ops.shaping import reshape, transpose


def _fits_conv(op: ConvolutionPass, x: Tensor) -> bool:
    """onnxruntime convolves only float32."""
    return x.dtype == FLOAT32 and is_fixed(op.window)


# Labels of the products: n image, g group, o output channel, k input channel and tap, p position.
def _patches(op: ConvolutionPass, x: Tensor) -> Tensor:
    depth = x.shape[1] // op.groups * op.window.taps
    return reshape(Im2col(op.window)(x), (x.shape[0], op.groups, depth, product(op.window.out)))


def _filters(op: ConvolutionPass, w: Tensor) -> Tensor:
    return reshape(w, (op.groups, w.shape[0] // op.groups, product(w.shape[1:])))


def _maps(op: ConvolutionPass, y: Tensor) -> Tensor:
    return reshape(y, (y.shape[0], op.groups, y.shape[1] // op.groups, product(op.window.out)))


def _convolution(onnx: Translator, node: Tensor, op: Convolution, x: Tensor, w: Tensor) -> Value | Tensor:
    if not _fits_conv(op, x):
        return reshape(einsum(_filters(op, w), "gok", _patches(op, x), "ngkp", "ngop"), node.shape)
    ends, surplus = end_pads(op.window)
    y = onnx.op("Conv", onnx.value(x), onnx.value(w), group=op.groups, **geometry(op.window, ends))
    return onnx.slice(y, surplus)


def _deconvolution(onnx: Translator, node: Tensor, op: Deconvolution, y: Tensor, w: Tensor) -> Value | Tensor:
    window = op.window
    if not _fits_conv(op, y):
        col = einsum(_filters(op, w), "gok", _maps(op, y), "ngop", "ngkp")
        return Col2im(window)(reshape(col, node.shape[:2] + window.kernel + window.out))
    ends: list[int] = []
    extra: list[int] = []
    surplus: dict[int, tuple[Dim, Dim, int]] = {}
    for axis, (overhang, end) in enumerate(zip(overhangs(window), window.pad_end, strict=True)):
        if not isinstance(overhang, int):  # Make the largest size that has this many positions, and cut it.
            overhang, surplus[axis + 2] = end - (window.stride[axis] - 1), (0, window.size[axis], 1)
        ends.append(max(overhang, end))
        extra.append(ends[-1] - overhang)
    attributes = geometry(window, tuple(ends))
    if any(extra):
        attributes["output_padding"] = extra
    return onnx.slice(onnx.op("ConvTranspose", onnx.value(y), onnx.value(w), group=op.groups, **attributes), surplus)


def _filter_gradient(onnx: Translator, node: Tensor, op: FilterGradient, x: Tensor, y: Tensor) -> Value | Tensor:
    """x convolved with y, where images and channels change places, and so do stride and dilation."""
    window = op.window
    if not _fits_conv(op, x) or window.taps == 1:  # With one tap, Conv would be a row of matrix-vector products.
        return reshape(einsum(_maps(op, y), "ngop", _patches(op, x), "ngkp", "gok"), node.shape)
    images, channels, space = x.shape[0], node.shape[1], range(2, x.ndim)
    if op.groups > 1:
        grouped = reshape(x, (images, op.groups, channels, *window.size))
        x = transpose(grouped, (2, 1, 0, *range(3, grouped.ndim)))
        x = reshape(x, (channels, op.groups * images, *window.size))
    else:
        x = transpose(x, (1, 0, *space))
    reached = overhangs(window)
    ends = [
        max(over, 0) if isinstance(over, int) else end for over, end in zip(reached, end_pads(window)[0], strict=True)
    ]
    w = onnx.op(
        "Conv",
        onnx.value(x),
        onnx.value(transpose(y, (1, 0, *space))),
        group=op.groups,
        strides=window.dilate,
        dilations=window.stride,
        pads=(*window.pad, *ends),
    )
    surplus = {axis + 2: (0, window.kernel[axis], 1) for axis, end in enumerate(ends) if end != reached[axis]}
    return onnx.transpose(onnx.slice(w, surplus), (1, 0, *space))


RULES: Rules = {Convolution: _convolution, Deconvolution: _deconvolution, FilterGradient: _filter_gradient}
