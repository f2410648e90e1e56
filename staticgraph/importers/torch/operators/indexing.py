"""Reading by index. A write finds its places by reading a tensor of positions in the same way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import staticgraph.functions as F
from staticgraph.importers.torch.operators.shapes import on_axis
from staticgraph.importers.torch.operators.table import Call, add_rows, converts, in_dtype, require
from staticgraph.ir.dtypes import BOOL, FLOAT64, INT64, is_float
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.indexing import CheckIndex, Put, scatter_add
from staticgraph.ops.leaves import Iota
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import narrow


def _flat(x: Tensor) -> Tensor:
    return reshape(x, (x.size,))


def _positions(x: Tensor) -> Tensor:
    return Iota(x.shape, INT64)()


def _corner(x: Tensor, like: Tensor, but: int | None = None) -> Tensor:
    for axis in range(x.ndim):
        x = x if axis == but or x.shape[axis] == like.shape[axis] else narrow(x, axis, 0, like.shape[axis])
    return x


def _gathered(x: Tensor, dim: int, index: Tensor) -> Tensor:
    x, places = (own if own.ndim else _flat(own) for own in (x, index))
    checked = CheckIndex(0, x.shape[dim], "index")(places)
    return reshape(F.take_along_axis(_corner(x, places, dim % x.ndim), checked, dim), index.shape)


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[tuple(slice(None) if index is None else index for index in indices)]


def _written(x: Tensor, places: Tensor, values: Any, how: str = "set", with_old: bool = True) -> Tensor:
    old, new, rows = _flat(x), _flat(broadcast(in_dtype(values, x.dtype), places.shape)), _flat(places)
    if how == "set":
        return reshape(Put(0)(old, rows, new), x.shape)
    require(how in ("sum", "add", "mean"), f"a scatter that reduces by {how}")
    old, new = (widen(own) if is_float(x.dtype) else cast(own, FLOAT64) for own in (old, new))
    hits = scatter_add(full(new.shape, 1, new.dtype), rows, old.size)
    total = (old if with_old else F.where(hits > 0, 0, old)) + scatter_add(new, rows, old.size)
    total = total / F.maximum(hits + with_old, 1) if how == "mean" else total
    return reshape(total if is_float(x.dtype) else F.floor(total), x.shape)


@converts("scatter.src scatter.value scatter_reduce.two scatter.reduce scatter.value_reduce")
def _scatter(
    call: Call, x: Tensor, dim: int, index: Tensor, values: Any, how: str = "set", with_old: bool = True
) -> Tensor:
    if isinstance(values, Tensor):
        values = _corner(values, index) if values.ndim == index.ndim else reshape(_flat(values)[:1], index.shape)
    return _written(x, _gathered(_positions(x), dim, index), values, how, with_old)


@converts("index_put _unsafe_index_put")
def _index_put(call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool) -> Tensor:
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype == BOOL and values.size == 1:
        after = x.ndim - given[0].ndim - [index is None for index in indices].index(False)
        new = cast(reshape(values, ()), x.dtype)
        return F.where(reshape(given[0], (*given[0].shape, *[1] * after)), x + new if adds else new, x)
    places = _indexed(_positions(x), indices)
    values = reshape(values, values.shape[max(0, values.ndim - places.ndim) :])
    return _written(x, places, values, "sum" if adds else "set")


@converts("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(call: Call, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    mask = full(x.shape or (1,), 0, INT64)
    chosen = _written(mask, on_axis(_positions(mask), dim, _flat(index)), 1)
    return F.where(reshape(chosen, x.shape) > 0, in_dtype(value, x.dtype), x)


@converts("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen = _flat(broadcast(mask, call.shape))
    places = F.where(chosen, F.cumsum(cast(chosen, INT64)) - 1, 0)
    return F.where(mask, reshape(_flat(source)[places], call.shape), x)


@converts("slice_scatter")
def _slice_scatter(
    call: Call, x: Tensor, values: Tensor, dim: int, start: Dim | None, end: Dim | None, step: int
) -> Tensor:
    if step != 1:
        return _written(x, on_axis(_positions(x), dim, slice(start, end, step)), values)
    before = on_axis(x, dim, slice(0, start or 0))
    first = before.shape[dim] + values.shape[dim]
    return reshape(
        F.concat([before, cast(values, x.dtype), narrow(x, dim % x.ndim, first, x.shape[dim] - first)], dim), x.shape
    )


@converts("embedding")
def _embedding(call: Call, table: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Tensor:
    require(not by_frequency, "scale_grad_by_freq")
    rows = F.embed_id(ids, table)
    return rows if padding < 0 else F.where(F.equal(ids, padding)[..., None], F.stop_gradient(rows), rows)


@converts("searchsorted.Tensor searchsorted.Scalar")
def _search(
    call: Call, edges: Tensor, values: Any, as_int32: bool, right: bool, side: Any = None, order: Any = None
) -> Tensor:
    """Each value is compared with every edge."""
    dtype = edges.dtype if isinstance(values, Tensor) and values.dtype == edges.dtype else FLOAT64
    edges, x = cast(edges if edges.ndim == 1 else edges[..., None, :], dtype), in_dtype(values, dtype)[..., None]
    return F.sum(cast(~(edges > x) if right or side == "right" else ~(edges >= x), INT64), -1)


add_rows(
    {
        "gather": lambda call, x, dim, index, sparse: _gathered(x, dim, index),
        "index.Tensor _unsafe_index.Tensor": lambda call, x, indices: _indexed(x, indices),
        "index_select": lambda call, x, dim, index: reshape(
            on_axis(x if x.ndim else _flat(x), dim, _flat(index)), call.shape
        ),
        "take": lambda call, x, index: _flat(x)[index],
        "put": lambda call, x, index, new, adds: _written(
            x, _flat(_positions(x))[_flat(index)], _flat(new), "sum" if adds else "set"
        ),
        "scatter_add": lambda call, x, dim, index, values: _scatter(call, x, dim, index, values, "sum"),
        "select_scatter": lambda call, x, new, dim, index: _slice_scatter(
            call, x, F.expand_dims(new, dim), dim, index, None, 1
        ),
        "diagonal_scatter": lambda call, x, new, *where: _written(x, F.diagonal(_positions(x), *where), new),
        "bucketize.Tensor": lambda call, x, edges, as_int32, right: _search(call, edges, x, as_int32, right),
        "one_hot": lambda call, x, classes: F.one_hot(CheckIndex(0, call.shape[-1], "label")(x), call.shape[-1], INT64),
    }
)
