"""Conversions to and from 8-bit integers, and products of those."""

from __future__ import annotations

from collections.abc import Callable

import staticgraph.functions as F
from staticgraph.errors import DTypeError
from staticgraph.importers.onnx.call import Call, Converter
from staticgraph.importers.onnx.files import element_type
from staticgraph.importers.onnx.operators.windows import conv
from staticgraph.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, extremes
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import WithFloatForm, cast, expect, widen
from staticgraph.ops.elementwise import apply
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import Iota
from staticgraph.ops.quantized import BYTES
from staticgraph.ops.shaping import along, reshape, resized


def _spread(call: Call, setting: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point, which serves the whole tensor, each place along an axis, or each block."""
    if setting.size == 1:
        return reshape(setting, ())
    axis, block = call.axis(x.ndim), call.get("block_size", 0)
    if block <= 0:
        return broadcast(along(setting, axis, x.ndim), x.shape)
    blocks = expect(setting, resized(x.shape, axis, (x.shape[axis] + block - 1) // block), "a scale or zero point")
    return take(blocks, apply("floor_divide", Iota((x.shape[axis],), INT64)(), block), axis)


def _saturated(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    y = apply("rint", steps) if zero is None else apply("rint", steps) + cast(zero, steps.dtype)
    return cast(F.clip(y, *extremes(dtype)), dtype)


def _centred(call: Call, x: Tensor, zero: Tensor | None, dtype: DType, place: Callable[[Tensor], Tensor]) -> Tensor:
    known = None if zero is None else call.if_known(zero)
    is_zero = zero is None or (known is not None and not known.any())
    return cast(x, dtype) if zero is None or is_zero else cast(x, dtype) - cast(place(zero), dtype)


def _quantize(call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = element_type(call.get("output_dtype") or 2) if zero is None else zero.dtype  # 2 is uint8.
    if dtype.kind not in "iu" or dtype.itemsize != 1:
        raise DTypeError(f"got {dtype} as the quantized type, expected int8 or uint8")
    precision = element_type(call["precision"]) if call.get("precision") else scale.dtype
    steps = widen(cast(x, precision) / cast(_spread(call, scale, x), precision))
    return _saturated(steps, None if zero is None else _spread(call, zero, x), dtype)


def _dequantize(call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    step = widen(_spread(call, scale, x))
    y = _centred(call, x, zero, step.dtype, lambda zero: _spread(call, zero, x))
    return cast(y * step, element_type(call["output_dtype"]) if call.get("output_dtype") else scale.dtype)


def _on_axis(axis: int, ndim: int) -> Callable[[Tensor], Tensor]:
    """For a scale or a zero point that is one number, a vector along that axis, or has all the axes."""
    return lambda x: reshape(x, ()) if x.size == 1 else along(x, axis % ndim, ndim) if x.ndim == 1 else x


def _matmul_sums(
    call: Call, dtype: DType, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None
) -> Tensor:
    rows = _centred(call, a, a_zero, dtype, _on_axis(-2, a.ndim))
    return F.matmul(rows, _centred(call, b, b_zero, dtype, _on_axis(-1, b.ndim)))


def _conv_sums(call: Call, dtype: DType, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None) -> Tensor:
    image = _centred(call, x, x_zero, dtype, lambda zero: reshape(zero, ()))
    return conv(call, image, _centred(call, w, w_zero, dtype, _on_axis(0, w.ndim)))


def _check_bytes(*operands: Tensor) -> None:
    if any(x.dtype not in BYTES for x in operands):
        raise DTypeError(f"got {' and '.join(str(x.dtype) for x in operands)}, expected int8 or uint8")


def _in_integers(sums: Callable[..., Tensor]) -> Converter:
    def convert(call: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
        _check_bytes(a, b)
        exact, fast = (sums(call, dtype, a, b, a_zero, b_zero) for dtype in (FLOAT64, FLOAT32))
        return WithFloatForm()(cast(cast(exact, INT64), INT32), fast)

    return convert


def _qlinear_matmul(call: Call, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    _check_bytes(a, b, y_zero)
    sums = _matmul_sums(call, FLOAT32, a, b, a_zero, b_zero)
    by_rows, by_columns = (_on_axis(axis, max(1, sums.ndim)) for axis in (-2, -1))
    factor = widen(by_rows(a_scale)) * widen(by_columns(b_scale)) / widen(by_rows(y_scale))
    return _saturated(sums * factor, by_rows(y_zero), y_zero.dtype)


def _qlinear_conv(call: Call, *operands: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = operands
    _check_bytes(x, w, y_zero)
    sums, by_channels = _conv_sums(call, FLOAT32, x, w, x_zero, w_zero), _on_axis(1, x.ndim)
    if bias and bias[0] is not None:
        sums = sums + cast(by_channels(bias[0]), FLOAT32)
    factor = reshape(x_scale, ()) * by_channels(w_scale) / reshape(y_scale, ())
    return _saturated(sums * factor, reshape(y_zero, ()), y_zero.dtype)


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": _in_integers(_conv_sums),
    "DequantizeLinear": _dequantize,
    "MatMulInteger": _in_integers(_matmul_sums),
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
}
