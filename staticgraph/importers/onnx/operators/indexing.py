"""Gathers and scatters."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import staticgraph.functions as F
from staticgraph.errors import ShapeError
from staticgraph.forms.indexing import from_either_end
from staticgraph.forms.scatter import scatter_rows
from staticgraph.functions.checks import integers
from staticgraph.importers.onnx.call import Call, Converter, fixed
from staticgraph.importers.onnx.known import NotKnown
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.sizes import Dim, Shape, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import cast, expect
from staticgraph.ops.elementwise import where
from staticgraph.ops.indexing import CheckIndex, Take, take, take_each
from staticgraph.ops.leaves import positions
from staticgraph.ops.shaping import along, reshape

# Without a reduction ONNX forbids repeated indices. Models do repeat them, and runtimes keep the last.
REDUCTIONS = {"none": "last", "add": "add", "mean": "mean", "mul": "multiply", "max": "maximum", "min": "minimum"}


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


def _gather_elements(call: Call, x: Tensor, index: Tensor) -> Tensor:
    return Take()(_as_rows(x, x.ndim), _element_rows(x, index, call.axis(x.ndim)))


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


def _scatter(call: Call, x: Tensor, axes: int, rows: Tensor, updates: Tensor) -> Tensor:
    """Combine ``updates`` into the ``rows`` of x, whose first ``axes`` count as one."""
    reduction = REDUCTIONS[call.choice("reduction", REDUCTIONS, "none")]
    new = cast(expect(updates, rows.shape + x.shape[axes:], "updates"), x.dtype)
    y = scatter_rows(_as_rows(x, axes), _as_rows(rows, rows.ndim), _as_rows(new, rows.ndim), reduction)
    return reshape(y, x.shape)


def _scatter_elements(call: Call, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return _scatter(call, x, x.ndim, _element_rows(x, index, call.axis(x.ndim)), updates)


def _scatter_nd(call: Call, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    rows, axes = _tuple_rows(x, index, 0)
    return _scatter(call, x, axes, rows, updates)


def _compress(call: Call, x: Tensor, condition: Tensor) -> Tensor:
    x, axis = (_as_rows(x, x.ndim), 0) if call.get("axis") is None else (x, call.axis(x.ndim))
    return F.get_item(x, (*[slice(None)] * axis, call.array("condition", condition).reshape(-1).nonzero()[0]))


def _reverse_sequence(call: Call, x: Tensor, lengths: Tensor) -> Tensor:
    time, batch = call.axis(x.ndim, "time_axis"), call.axis(x.ndim, "batch_axis")
    lengths = CheckIndex(0, x.shape[time] + 1, "sequence length")(expect(lengths, (x.shape[batch],), "sequence_lens"))
    step, length = positions(x.shape, time), along(cast(lengths, INT64), batch, x.ndim)
    return take_each(x, broadcast(where(step < length, length - 1 - step, step), x.shape), time)


CONVERTERS: dict[str, Converter] = {
    "Compress": _compress,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
