"""Gathers and scatters."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import staticgraph.functions as F
from staticgraph.errors import ShapeError
from staticgraph.functions.checks import integers
from staticgraph.functions.indexing import from_either_end
from staticgraph.importers.onnx.call import Call, Converter, fixed, numeric
from staticgraph.importers.onnx.known import NotKnown
from staticgraph.importers.onnx.operators.integers import multilinear
from staticgraph.ir.dtypes import FLOAT64, INT64, extremes, is_float
from staticgraph.ir.sizes import Dim, Shape, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import CheckIndex, Take, scatter_add, take
from staticgraph.ops.leaves import positions
from staticgraph.ops.reductions import Max, Min
from staticgraph.ops.shaping import along, reshape, resized
from staticgraph.ops.slicing import narrow, pad


def _checked(index: Tensor, size: Dim) -> Tensor:
    return from_either_end(integers("indices", index, "indices"), size, "index")


def _rows(shape: Shape, indices: Sequence[Tensor]) -> Tensor:
    """The row-major position in ``shape`` that one index for each axis names."""
    row = _checked(indices[0], shape[0])
    for size, index in zip(shape[1:], indices[1:], strict=True):
        row = row * size + _checked(index, size)
    return row


def _as_rows(x: Tensor, axes: int) -> Tensor:
    return reshape(x, (product(x.shape[:axes]), *x.shape[axes:]))


def _gather(call: Call, x: Tensor, index: Tensor) -> Tensor:
    axis = call.axis(x.ndim)
    if index.size == 1:
        with contextlib.suppress(NotKnown):  # One known index is a view.
            (place,) = call.sizes("indices", index)
            picked = F.get_item(x, (*[slice(None)] * axis, place))
            return reshape(picked, x.shape[:axis] + index.shape + x.shape[axis + 1 :])
    return take(x, _checked(index, x.shape[axis]), axis)


def _element_rows(x: Tensor, index: Tensor, axis: int) -> Tensor:
    if index.ndim != x.ndim:
        raise ShapeError(f"got indices of shape {index.shape} for data of shape {x.shape}, expected equal ranks")
    return _rows(x.shape, [index if other == axis else positions(index.shape, other) for other in range(x.ndim)])


def gather_elements(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return Take()(_as_rows(x, x.ndim), _element_rows(x, index, axis))


def _tuple_rows(x: Tensor, index: Tensor, batch_axes: int) -> tuple[Tensor, int]:
    """The rows that the last axis of ``index`` names, and how many axes of x they count through."""
    axes = batch_axes + (fixed("number of indices", index.shape[-1]) if index.ndim else 0)
    if not 0 <= batch_axes < index.ndim or not batch_axes < axes <= x.ndim:
        raise ShapeError(f"got indices of shape {index.shape} for data of {x.shape} and batch_dims={batch_axes}")
    batch = [positions(index.shape[:-1], axis) for axis in range(batch_axes)]
    return _rows(x.shape[:axes], batch + [index[..., place] for place in range(axes - batch_axes)]), axes


def _gather_nd(call: Call, x: Tensor, index: Tensor) -> Tensor:
    rows, axes = _tuple_rows(x, index, call.get("batch_dims", 0))
    return Take()(_as_rows(x, axes), rows)


def _last_updates(rows: Tensor, count: Dim) -> Tensor:
    """For each of ``count`` rows, the last place in ``rows`` that names it, counted from 1. Without one it is 0."""
    order = cast(F.argsort(rows), INT64)
    ranked = Take()(rows, order)
    following = narrow(pad(ranked, (0,), (rows.size + 1,), -1), 0, 1, rows.size)
    places = where(F.equal(ranked, following), 0, order + 1)
    return cast(scatter_add(cast(places, FLOAT64), ranked, count), INT64)


def scatter(x: Tensor, axes: int, rows: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """Combine ``updates`` into the ``rows`` of x, whose first ``axes`` count as one."""
    old = widen(numeric(_as_rows(x, axes)))
    new = _as_rows(cast(expect(updates, rows.shape + old.shape[1:], "updates"), old.dtype), rows.ndim)
    rows, count = cast(reshape(rows, (rows.size,)), INT64), old.shape[0]
    if rows.size == 0:
        return x
    if reduction == "none":  # ONNX forbids repeated indices here. Models do repeat them, and runtimes keep the last.
        last = _last_updates(rows, count)
        from_one = pad(new, resized((0,) * new.ndim, 0, 1), resized(new.shape, 0, rows.size + 1))
        y = where(along(last, 0, old.ndim) > 0, Take()(from_one, last), old)
    elif reduction in ("add", "mean"):
        y = old + cast(multilinear(lambda part: scatter_add(part, rows, count), new), old.dtype)
        if reduction == "mean":
            hits = cast(along(scatter_add(full(rows.shape, 1, FLOAT64), rows, count), 0, old.ndim), y.dtype) + 1
            y = y / hits if is_float(y.dtype) else apply("floor_divide", y, hits)
    else:  # Only sums can be scattered, so each row looks at every update.
        mine = F.equal(along(positions((count,), 0), 0, old.ndim + 1), along(rows, 1, old.ndim + 1))
        if reduction == "mul":
            y = old * F.prod(where(mine, new, 1), 1)
        else:
            candidates = F.concat([old[:, None], where(mine, new, extremes(old.dtype)[reduction == "min"])], 1)
            y = (Max if reduction == "max" else Min)((1,))(candidates)
    return reshape(cast(y, x.dtype), x.shape)


def _reduction(call: Call) -> str:
    return call.choice("reduction", ("none", "add", "mean", "mul", "max", "min"), "none")


def _scatter_elements(call: Call, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return scatter(x, x.ndim, _element_rows(x, index, call.axis(x.ndim)), updates, _reduction(call))


def _scatter_nd(call: Call, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    rows, axes = _tuple_rows(x, index, 0)
    return scatter(x, axes, rows, updates, _reduction(call))


def _compress(call: Call, x: Tensor, condition: Tensor) -> Tensor:
    x, axis = (_as_rows(x, x.ndim), 0) if call.get("axis") is None else (x, call.axis(x.ndim))
    return F.get_item(x, (*[slice(None)] * axis, call.array("condition", condition).reshape(-1).nonzero()[0]))


def _reverse_sequence(call: Call, x: Tensor, lengths: Tensor) -> Tensor:
    time, batch = call.axis(x.ndim, "time_axis"), call.axis(x.ndim, "batch_axis")
    lengths = CheckIndex(0, x.shape[time] + 1, "sequence length")(expect(lengths, (x.shape[batch],), "sequence_lens"))
    step, length = positions(x.shape, time), along(lengths, batch, x.ndim)
    return gather_elements(x, broadcast(where(step < length, length - 1 - step, step), x.shape), time)


CONVERTERS: dict[str, Converter] = {
    "Compress": _compress,
    "Gather": _gather,
    "GatherElements": lambda call, x, index: gather_elements(x, index, call.axis(x.ndim)),
    "GatherND": _gather_nd,
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
