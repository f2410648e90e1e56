"""Reading by index. A write finds its places by reading a tensor of positions in the same way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import staticgraph.functions as F
from staticgraph.forms.indexing import from_either_end
from staticgraph.forms.scatter import scatter_rows
from staticgraph.importers.torch.operators.shapes import on_axis
from staticgraph.importers.torch.operators.table import Call, add_rows, converts, in_dtype, require
from staticgraph.importers.torch.tape import Layout
from staticgraph.ir.dtypes import BOOL, FLOAT64, INT64
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import cast
from staticgraph.ops.indexing import CheckIndex, Take, flat_places, take
from staticgraph.ops.leaves import Iota
from staticgraph.ops.shaping import move_axis, reshape, resized
from staticgraph.ops.slicing import Slice, narrow

REDUCTIONS = {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}  # The others keep their names.


def _flat(x: Tensor) -> Tensor:
    return reshape(x, (x.size,))


def _positions(x: Tensor) -> Tensor:
    return Iota(x.shape, INT64)()


def _places(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Those that ``gather`` reads, counted through all elements of x."""
    shape, places = x.shape or (1,), index if index.ndim else _flat(index)
    checked = cast(CheckIndex(0, shape[dim], "index")(places), INT64)
    return reshape(flat_places(shape, checked, dim % len(shape)), index.shape)


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[tuple(slice(None) if index is None else index for index in indices)]


def _written(x: Tensor, places: Tensor, values: Any, how: str = "set", with_old: bool = True) -> Tensor:
    """``places`` count through all elements of x."""
    new = _flat(broadcast(in_dtype(values, x.dtype), places.shape))
    return reshape(scatter_rows(_flat(x), _flat(places), new, REDUCTIONS.get(how, how), with_old), x.shape)


def _written_along(x: Tensor, axis: int, rows: Tensor, values: Tensor, how: str, with_old: bool = True) -> Tensor:
    """Whole slices of x, at the ``rows`` of one axis, which are in range."""
    new = broadcast(cast(values, x.dtype), resized(x.shape, axis, rows.size))
    table, new = move_axis(x, axis, 0), move_axis(new, axis, 0)
    return move_axis(scatter_rows(table, cast(_flat(rows), INT64), new, REDUCTIONS.get(how, how), with_old), 0, axis)


def _rows_of(index: Tensor, layout: Layout, x: Tensor, axis: int) -> Tensor | None:
    """The vector that ``index`` was expanded from, if it names whole slices of x. Graph networks index so."""
    others = [other for other in range(x.ndim) if other != axis]
    if index.ndim != x.ndim or any(index.shape[other] != x.shape[other] for other in others):
        return None
    if any(
        index.shape[other] != 1 and not (isinstance(step := layout.strides[other], int) and not step)
        for other in others
    ):
        return None
    first = index[tuple(slice(None) if other == axis else 0 for other in range(x.ndim))]
    return CheckIndex(0, x.shape[axis], "index")(first)


@converts("gather")
def _gather(call: Call, x: Tensor, dim: int, index: Tensor, sparse: bool) -> Tensor:
    rows = _rows_of(index, call.layouts[2], x, dim % x.ndim) if x.ndim and x.size != 0 else None
    return Take()(_flat(x), _places(x, dim, index)) if rows is None else take(x, rows, dim % x.ndim)


@converts("scatter.src scatter.value scatter_reduce.two scatter.reduce scatter.value_reduce")
def _scatter(
    call: Call, x: Tensor, dim: int, index: Tensor, values: Any, how: str = "set", with_old: bool = True
) -> Tensor:
    if isinstance(values, Tensor) and values.ndim:
        corner = Slice((0,) * index.ndim, (1,) * index.ndim, index.shape)
        values = corner(values) if values.ndim == index.ndim else reshape(_flat(values)[:1], index.shape)
    if x.ndim and x.size != 0 and (rows := _rows_of(index, call.layouts[2], x, dim % x.ndim)) is not None:
        return _written_along(x, dim % x.ndim, rows, in_dtype(values, x.dtype), how, with_old)
    return _written(x, _places(x, dim, index), values, how, with_old)


@converts("index_reduce")
def _index_reduce(call: Call, x: Tensor, dim: int, index: Tensor, values: Tensor, how: str, with_old: bool) -> Tensor:
    x = x if x.ndim else _flat(x)
    rows = CheckIndex(0, x.shape[dim], "index")(index)
    return reshape(_written_along(x, dim % x.ndim, rows, values, how, with_old), call.shape)


@converts("index_add")
def _index_add(call: Call, x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: Any) -> Tensor:
    return _index_reduce(call, x, dim, index, values if alpha == 1 else call.promoted(values) * alpha, "sum", True)


@converts("index_put _unsafe_index_put")
def _index_put(call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool) -> Tensor:
    given, how = [index for index in indices if index is not None], "sum" if adds else "set"
    axis = [index is None for index in indices].index(False)
    if len(given) == 1 and given[0].dtype == BOOL and values.size == 1:
        new = cast(reshape(values, ()), x.dtype)
        return F.where(
            reshape(given[0], (*given[0].shape, *[1] * (x.ndim - given[0].ndim - axis))), x + new if adds else new, x
        )
    if len(given) == 1 and given[0].ndim == 1 and values.ndim <= x.ndim:
        return _written_along(x, axis, from_either_end(given[0], x.shape[axis], "index"), values, how)
    places = _indexed(_positions(x), indices)
    values = reshape(values, values.shape[max(0, values.ndim - places.ndim) :])
    return _written(x, places, values, how)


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


@converts("select_scatter")
def _select_scatter(call: Call, x: Tensor, new: Tensor, dim: int, index: Any) -> Tensor:
    if isinstance(index, Tensor):
        rows = from_either_end(index, x.shape[dim], "index")
        return _written_along(x, dim % x.ndim, rows, F.expand_dims(new, dim), "set")
    return _slice_scatter(call, x, F.expand_dims(new, dim), dim, index, None, 1)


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
        "index.Tensor _unsafe_index.Tensor": lambda call, x, indices: _indexed(x, indices),
        "index_select": lambda call, x, dim, index: reshape(
            on_axis(x if x.ndim else _flat(x), dim, _flat(index)), call.shape
        ),
        "take": lambda call, x, index: _flat(x)[index],
        "put": lambda call, x, index, new, adds: _written(
            x, _flat(_positions(x))[_flat(index)], _flat(new), "sum" if adds else "set"
        ),
        "scatter_add": lambda call, x, dim, index, values: _scatter(call, x, dim, index, values, "sum"),
        "diagonal_scatter": lambda call, x, new, *where: _written(x, F.diagonal(_positions(x), *where), new),
        "bucketize.Tensor": lambda call, x, edges, as_int32, right: _search(call, edges, x, as_int32, right),
        "one_hot": lambda call, x, classes: F.one_hot(CheckIndex(0, call.shape[-1], "label")(x), call.shape[-1], INT64),
    }
)
