"""Making tensors, and moving their elements. PyTorch has already worked out the shapes of the results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import staticgraph.functions as F
from staticgraph.forms.padding import crop, pad_with_elements, pad_with_value
from staticgraph.importers.torch.operators.table import Call, add_rows, converts, in_dtype, require
from staticgraph.ir.dtypes import FLOAT64, INT64, is_float
from staticgraph.ir.sizes import Dim, Shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import Identity, cast
from staticgraph.ops.leaves import Iota
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import split


def on_axis(x: Tensor, dim: int, index: Any) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), index)]


def _filled(call: Call, value: Any) -> Tensor:
    return broadcast(in_dtype(value, call.dtype), call.shape)


@converts("arange.start_step")
def _arange(call: Call, start: Any, end: Any, step: Any, *rest: Any) -> Tensor:
    dtype = FLOAT64 if is_float(call.dtype) or isinstance(start, float) or isinstance(step, float) else INT64
    return Iota(call.shape, dtype)() * in_dtype(step, dtype) + in_dtype(start, dtype)


@converts("slice.Tensor")
def _slice(call: Call, x: Tensor, dim: int, start: Dim | None, end: Dim | None, step: int) -> Tensor:
    is_open = isinstance(end, int) and end >= 2**62
    return reshape(on_axis(x, dim, slice(start, None if is_open else end, step)), call.shape)


@converts("cat")
def _concatenate(call: Call, xs: Sequence[Tensor], dim: int) -> Tensor:
    return F.concat([cast(x, call.dtype) for x in xs if x.shape != (0,) or len(call.shape) == 1], dim)


def _widths(x: Tensor, pads: Sequence[Dim]) -> tuple[Shape, Shape]:
    """Before and after each axis. PyTorch lists pairs, from the last axis on."""
    untouched = (0,) * (x.ndim - len(pads) // 2)
    return (*untouched, *pads[-2::-2]), (*untouched, *pads[::-2])


@converts("constant_pad_nd")
def _pad(call: Call, x: Tensor, pads: Sequence[Dim], value: Any) -> Tensor:
    return pad_with_value(x, *_widths(x, pads), in_dtype(value, x.dtype))


def _pad_with_elements(mode: str, call: Call, x: Tensor, pads: Sequence[Dim]) -> Tensor:
    return crop(pad_with_elements(x, *_widths(x, pads), mode), *_widths(x, pads))


@converts("as_strided")
def _as_strided(call: Call, x: Tensor, shape: Any, strides: Any, offset: Any) -> Tensor:
    """It addresses PyTorch's storage, which is known only where x is all of that."""
    layout = call.layouts[0]
    order = layout.memory_order()
    require(layout.is_dense(), "as_strided of a view with gaps")
    start = 0 if offset is None else offset - int(layout.offset)
    row = reshape(F.transpose(x, order), (x.size,))
    return F.as_strided(Identity()(row), shape, strides, start)


@converts("unfold")
def _windows(call: Call, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return broadcast(x, call.shape)
    places = Iota((call.shape[dim % x.ndim], 1), INT64)() * step + Iota((size,), INT64)()
    return F.moveaxis(on_axis(x, dim, places), dim % x.ndim + 1, x.ndim)


add_rows(
    {
        "alias clone _to_copy lift_fresh_copy prims.convert_element_type": lambda call, x, *rest: x,
        "view _unsafe_view squeeze.dim squeeze.dims unsqueeze": lambda call, x, *rest: reshape(x, call.shape),
        "expand": lambda call, x, *rest: broadcast(x, call.shape),
        "copy": lambda call, x, source, *rest: _filled(call, source),
        "permute": lambda call, x, dims: F.transpose(x, [dim % x.ndim for dim in dims]),
        "flip": lambda call, x, dims: F.flip(x, tuple(dims)) if x.ndim and dims else x,
        "select.int": lambda call, x, dim, index: on_axis(x, dim, index),
        "split_with_sizes": lambda call, x, sizes, dim: split(x, dim % x.ndim, sizes),
        "repeat": lambda call, x, repeats: F.tile(x, tuple(repeats)) if repeats else x,
        "diagonal": lambda call, x, offset, first, second: F.diagonal(x, offset, first, second),
        "tril": lambda call, x, k: F.tril(x, k),
        "triu": lambda call, x, k: F.triu(x, k),
        "reflection_pad1d reflection_pad2d reflection_pad3d": functools.partial(_pad_with_elements, "reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": functools.partial(_pad_with_elements, "edge"),
        "full full_like fill.Scalar fill.Tensor": lambda call, like, value, *rest: _filled(call, value),
        "scalar_tensor": lambda call, value, *rest: _filled(call, value),
        "empty.memory_format empty_strided empty_permuted empty_like": lambda call, *rest: _filled(call, 0),
    }
)
