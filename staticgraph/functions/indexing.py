"""NumPy's indexing, and embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from staticgraph.forms.indexing import from_either_end, in_range
from staticgraph.functions.checks import Operand, floats, integers, one_axis, whole
from staticgraph.functions.strided import cells_of
from staticgraph.ir.dtypes import BOOL, INT64, refuse_masked
from staticgraph.ir.sizes import Dim, Size, as_dim, at_most, below, is_static, larger, positive, product, smaller
from staticgraph.ir.tensor import Cells, Tensor
from staticgraph.ops.broadcast import common_shape
from staticgraph.ops.cast import cast, expect
from staticgraph.ops.elementwise import ANY, apply, same_dtype, where
from staticgraph.ops.indexing import Put, Take, take
from staticgraph.ops.leaves import Constant, Iota, as_tensor, constant
from staticgraph.ops.shaping import Reshape, ints, reshape, resized, transpose
from staticgraph.ops.slicing import Slice

__all__ = ["embed_id", "get_item", "put_at", "slice_at"]


def _from_start(index: Dim, size: Dim) -> Dim:
    """A negative index counts from the end. The sign of a named one is known only once it is bound."""
    if at_most(0, index) or index in (size, size - 1):
        return index
    return index + size * positive(-index)


def slice_bounds(name: str, span: slice, size: Dim) -> tuple[Dim, int, Dim]:
    """The start, step and count that ``span`` selects."""
    step = 1 if span.step is None else whole(name, "step", span.step)
    if step == 0:
        raise ArgumentError(f"{name}: got a slice with step 0, expected any other step")
    if isinstance(span.start, Tensor) or isinstance(span.stop, Tensor):
        raise DTypeError(f"{name}: got a tensor as the end of a slice, whose length must be known; use F.slice_at")
    if span.start is None and span.stop is None and abs(step) == 1:
        return (0 if step == 1 or size == 0 else size - 1), step, size
    start, stop = (None if end is None else _from_start(as_dim(end, name), size) for end in (span.start, span.stop))
    if step > 0:
        first = 0 if start is None else larger(start, 0)
        distance = (size if stop is None else smaller(stop, size)) - first
    else:
        first = size - 1 if start is None else smaller(start, size - 1)
        distance = first - (-1 if stop is None else larger(stop, -1))
    count = larger((distance + abs(step) - 1) // abs(step), 0)
    return (0 if count == 0 else first), (1 if at_most(count, 1) else step), count


def _as_index(item: Any) -> Any:
    """None, an ellipsis, a slice, a size, an integer tensor or a bool array."""
    if item is None or item is Ellipsis or isinstance(item, slice | Size):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        if abs(int(item)) >= 2**63:
            raise BoundsError(f"get_item: index {item} is out of range, expected one that int64 holds")
        return int(item)
    if isinstance(item, Tensor) and isinstance(item.op, Constant):
        item = item.op.reference()
    if isinstance(item, Tensor):
        if item.dtype == BOOL:
            raise DTypeError("get_item: got a computed mask, expected a constant one; select with F.where instead")
        return integers("get_item", item, "an index")
    refuse_masked(item, "get_item")
    try:
        array = np.asarray(item)
    except ValueError:
        raise ShapeError(f"get_item: got the index {item!r}, expected a rectangular array") from None
    if array.dtype == BOOL:
        return array
    if array.dtype.kind not in "iu" and (array.size or isinstance(item, np.ndarray)):
        raise DTypeError(f"get_item: got an index of {array.dtype}, expected integers, slices, None, ... or a mask")
    return constant((np.minimum(array, np.uint64(2**62)) if array.dtype == np.uint64 else array).astype(INT64))


def _axes_used(item: Any) -> int:
    return item.ndim if isinstance(item, np.ndarray) else int(item is not None and item is not Ellipsis)


def get_item(x: Operand, slices: Any) -> Tensor:
    """``x[slices]`` by NumPy's rules, for any dtype and with NumPy's result shape.

    It takes ints, slices, ``None``, ``...``, integer arrays or tensors, and masks that are constants.
    An index out of range raises ``sg.BoundsError``. The gradients of an index that repeats add up.

    >>> run(F.get_item([[1, 2, 3], [4, 5, 6]], (slice(None), [2, 0])))
    [[3, 1], [6, 4]]
    """
    x = as_tensor(x, "get_item")
    items = [_as_index(item) for item in (slices if isinstance(slices, tuple) else (slices,))]
    used, ellipses = sum(map(_axes_used, items)), sum(item is Ellipsis for item in items)
    if used > x.ndim or ellipses > 1:
        got = f"{used} indices" if used > x.ndim else f"{ellipses} ellipses"
        raise ShapeError(f"get_item: got {got} for shape {x.shape}, expected at most {x.ndim} indices and one ellipsis")
    advanced = any(isinstance(item, Tensor | np.ndarray) for item in items)
    cells, shape = cells_of(x), x.shape
    bounds: list[tuple[Dim, int, Dim]] = []  # For each axis of x.
    kept: list[tuple[Dim, Dim]] = []  # The size and logical stride of each axis after the basic indices.
    arrays: dict[int, Tensor] = {}  # The advanced index on some of those.
    places: list[int] = []

    def keep(span: slice = slice(None)) -> None:
        bounds.append(slice_bounds("get_item", span, shape[len(bounds)]))
        kept.append((bounds[-1][2], cells.strides[len(bounds) - 1] * bounds[-1][1]))

    for place, item in enumerate(items if ellipses else [*items, Ellipsis]):
        if item is None:
            kept.append((1, 0))
        elif item is Ellipsis:
            for _ in range(x.ndim - used):
                keep()
        elif isinstance(item, slice):
            keep(item)
        elif not advanced:
            bounds.append((_from_start(item, shape[len(bounds)]), 1, 1))
        else:
            places.append(place)
            if not isinstance(item, np.ndarray):
                arrays[len(kept)] = as_tensor(item, "get_item", INT64)
                keep()
            elif item.ndim == 0:
                arrays[len(kept)] = constant(np.zeros(int(item), INT64))
                kept.append((1, 0))
            else:
                axis = len(bounds)
                masked = x.shape[:axis] + item.shape + x.shape[axis + item.ndim :]
                x = expect(x, masked, f"get_item: for a mask of shape {item.shape}, x")
                for index in item.nonzero():
                    arrays[len(kept)] = constant(index.astype(INT64))
                    keep()
    starts, steps, counts = (tuple(bound[part] for bound in bounds) for part in range(3))
    sizes = tuple(size for size, _ in kept)
    if advanced:
        y = Reshape(sizes)(Slice(starts, ints(steps), counts)(x))
        return _take(y, arrays, together=places[-1] - places[0] == len(places) - 1)
    offset = cells.offset + sum(start * stride for start, stride in zip(starts, cells.strides, strict=True))
    sliced = Cells(counts, tuple(stride * step for stride, step in zip(cells.strides, steps, strict=True)), offset)
    y = Slice(starts, ints(steps), counts, seen_as=sliced)(x)
    return Reshape(sizes, seen_as=Cells(sizes, tuple(stride for _, stride in kept), offset))(y)


def _take(x: Tensor, arrays: dict[int, Tensor], together: bool) -> Tensor:
    """The indexed axes' result stands where they stood if they stood together, else first."""
    shape = common_shape("get_item", [index.shape for index in arrays.values()])
    row = constant(np.zeros(ints(shape) if 0 in shape and is_static(shape) else (), INT64))
    for axis, index in arrays.items() if row.size else ():
        size = x.shape[axis]
        row = row * size + from_either_end(index, size, "get_item: index")
    rest = [axis for axis in range(x.ndim) if axis not in arrays]
    rows = product(x.shape[axis] for axis in arrays)
    y = Take()(reshape(transpose(x, [*arrays, *rest]), [rows, *(x.shape[axis] for axis in rest)]), row)
    before = min(arrays) if together else 0
    return transpose(y, [*range(row.ndim, row.ndim + before), *range(row.ndim), *range(row.ndim + before, y.ndim)])


def run_from(name: str, start: Any, count: Dim, size: Dim) -> Tensor:
    """``count`` indices from ``start`` on, all below ``size``. It is checked itself, so that no sum can wrap around."""
    first = integers(name, as_tensor(start, name, INT64), "start")
    first = reshape(expect(first, (1,) * first.ndim, f"{name}: start"), ())
    if below(count, 0) or below(size, count):
        raise ShapeError(f"{name}: got {count} elements, expected from 0 to the {size} that there is room for")
    return in_range(cast(first, INT64), 0, size - count + 1, f"{name}: start") + Iota((count,), INT64)()


def slice_at(x: Operand, start: Any, size: Dim, axis: int = 0) -> Tensor:
    """``x[start : start + size]`` along ``axis``, where ``start`` may be a tensor. The result has that ``size`` there.

    A slice that does not lie inside ``x`` raises ``sg.BoundsError``.

    >>> run(F.slice_at([1.0, 2.0, 3.0], sg.constant(1), 2))
    [2.0, 3.0]
    """
    x = as_tensor(x, "slice_at")
    axis = one_axis("slice_at", axis, x.ndim)
    return take(x, run_from("slice_at", start, as_dim(size, "slice_at: size"), x.shape[axis]), axis)


def put_at(x: Operand, start: Any, values: Operand, axis: int = 0) -> Tensor:
    """``x`` in its own shape, with ``values`` in place of the slice from ``start`` along ``axis``, as in ``slice_at``.

    As the next value of a state or of a loop's carry, it writes only that slice.

    >>> run(F.put_at([1.0, 2.0, 3.0], sg.constant(1), [9.0]))
    [1.0, 9.0, 3.0]
    """
    x, values = same_dtype("put_at", (x, values), ANY)
    axis = one_axis("put_at", axis, x.ndim)
    if values.ndim != x.ndim:
        raise ShapeError(f"put_at: got values of shape {values.shape} for x of {x.shape}, expected as many axes")
    values = expect(values, resized(x.shape, axis, values.shape[axis]), f"put_at: for x of shape {x.shape}, values")
    return Put(axis)(x, run_from("put_at", start, values.shape[axis], x.shape[axis]), values)


def embed_id(x: Operand, W: Operand, ignore_label: int | None = None) -> Tensor:
    """``W[x]`` for integer ids ``x`` and ``W`` of ``(vocabulary, size)``, as ``(*x.shape, size)``.

    ``ignore_label`` gives zeros. Any other id outside the vocabulary raises ``sg.BoundsError``.

    >>> run(F.embed_id([1, -1], [[1.0, 2.0], [3.0, 4.0]], ignore_label=-1))
    [[3.0, 4.0], [0.0, 0.0]]
    """
    ids, table = integers("embed_id", x, "ids"), floats("embed_id", W)
    if table.ndim != 2:
        raise ShapeError(f"embed_id: got W of shape {table.shape}, expected (vocabulary, size)")
    if ignore_label is None:
        return Take()(table, in_range(ids, 0, table.shape[0], "embed_id: id"))
    counted = apply("not_equal", ids, whole("embed_id", "ignore_label", ignore_label))
    rows = Take()(table, in_range(where(counted, ids, 0), 0, table.shape[0], "embed_id: id"))
    return where(reshape(counted, (*ids.shape, 1)), rows, 0)
