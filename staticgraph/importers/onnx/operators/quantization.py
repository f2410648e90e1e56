"""Conversions to and from 8-bit integers."""

from __future__ import annotations

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import DTypeError
from staticgraph.importers.onnx.call import Call, Converter
from staticgraph.importers.onnx.files import element_type
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import apply
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import Iota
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


def _quantize(call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = element_type(call.get("output_dtype") or 2) if zero is None else zero.dtype  # 2 is uint8.
    if dtype.kind not in "iu" or dtype.itemsize != 1:
        raise DTypeError(f"got {dtype} as the quantized type, expected int8 or uint8")
    precision = element_type(call["precision"]) if call.get("precision") else scale.dtype
    y = apply("rint", widen(cast(x, precision) / cast(_spread(call, scale, x), precision)))
    if zero is not None:
        y = y + cast(_spread(call, zero, x), y.dtype)
    return cast(F.clip(y, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)), dtype)


def _dequantize(call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    step = widen(_spread(call, scale, x))
    y = cast(x, step.dtype) if zero is None else cast(x, step.dtype) - cast(_spread(call, zero, x), step.dtype)
    return cast(y * step, element_type(call["output_dtype"]) if call.get("output_dtype") else scale.dtype)


CONVERTERS: dict[str, Converter] = {"DequantizeLinear": _dequantize, "QuantizeLinear": _quantize}
