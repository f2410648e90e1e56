"""Functions that rearrange elements, of any dtype."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.forms.padding import pad_with_elements, pad_with_value
from staticgraph.functions.checks import Axes, Operand, choice, fresh, listed, one_axis, several, some_axes, whole
from staticgraph.functions.indexing import slice_bounds
from staticgraph.functions.strided import cells_of
from staticgraph.ir.dtypes import INT64, as_array, as_dtype
from staticgraph.ir.sizes import as_dim, as_shape, below, differ, is_many, larger, positive, product, row_major
from staticgraph.ir.tensor import Cells, Tensor
from staticgraph.ops.broadcast import Broadcast
from staticgraph.ops.cast import cast, expect
from staticgraph.ops.leaves import Iota, as_tensor, constant
from staticgraph.ops.shaping import Reshape, Transpose, resized
from staticgraph.ops.slicing import Concat, Slice, narrow, split

__all__ = [
    "arange",
    "broadcast_to",
    "concat",
    "expand_dims",
    "flip",
    "pad",
    "reshape",
    "split_axis",
    "squeeze",
    "stack",
    "transpose",
]


def arange(start: Any, stop: Any = None, step: int = 1, dtype: Any = "int32") -> Tensor:
    """``numpy.arange`` of ints, as a vector whose shape may be a named size, like ``start`` and ``stop``.

    >>> F.arange(sg.input("x", ("time",)).shape[0]).shape, run(F.arange(5, 0, -2))
    (('time',), [5, 3, 1])
    """
    first, end = (as_dim(bound, "arange") for bound in ((0, start) if stop is None else (start, stop)))
    if whole("arange", "step", step) == 0:
        raise ArgumentError("arange: got step=0, expected any other step")
    count = larger(((end - first if step > 0 else first - end) + abs(step) - 1) // abs(step), 0)
    values = Iota((count,), INT64)()
    values = values if step == 1 else values * step
    return cast(values if first == 0 else values + first, as_dtype(dtype, "arange"))


def reshape(x: Operand, shape: Any) -> Tensor:
    """The same elements in row-major order, in ``shape``. One size may be -1, and sizes may be named.

    >>> F.reshape(sg.input("x", ("batch", 2, 3)), (-1, 6)).shape
    ('batch', 6)
    """
    x, sizes = as_tensor(x, "reshape"), as_shape(shape, "reshape")
    if -1 in sizes:
        known = product(size for size in sizes if size != -1)
        if sizes.count(-1) > 1 or below(known, 1) or differ(x.size % known, 0):
            raise ShapeError(f"reshape: got {sizes} for a tensor of shape {x.shape}, expected {x.size} elements")
        sizes = resized(sizes, sizes.index(-1), x.size // known)
    cells = cells_of(x)
    each = zip(x.shape, cells.strides, row_major(x.shape), strict=True)
    contiguous = all(size == 1 or stride == dense for size, stride, dense in each)
    return Reshape(sizes, seen_as=Cells(sizes, row_major(sizes), cells.offset) if contiguous else None)(x)


def transpose(x: Operand, axes: Iterable[int] | None = None) -> Tensor:
    """Axis ``i`` of the result is axis ``axes[i]`` of ``x``; by default the axes are reversed.

    >>> F.transpose(np.ones((2, 3, 4)), (1, 2, 0)).shape
    (3, 4, 2)
    """
    x = as_tensor(x, "transpose")
    given = range(x.ndim - 1, -1, -1) if axes is None else listed(axes)
    order = [one_axis("transpose", axis, x.ndim) for axis in given]
    if sorted(order) != list(range(x.ndim)):
        hint = "; F.swapaxes exchanges two" if len(order) == 2 < x.ndim else ""
        raise ShapeError(f"transpose: got axes {axes} for shape {x.shape}, expected each axis once{hint}")
    cells = cells_of(x)
    if order == sorted(order):
        return Reshape(x.shape, seen_as=cells)(x)
    shape, strides = (tuple(values[axis] for axis in order) for values in (x.shape, cells.strides))
    return Transpose(tuple(order), seen_as=Cells(shape, strides, cells.offset))(x)


def broadcast_to(x: Operand, shape: Any) -> Tensor:
    """``x`` repeated to ``shape``, along new leading axes and along those of length 1.

    >>> run(F.broadcast_to([1, 2], (2, 2)))
    [[1, 2], [1, 2]]
    """
    x = as_tensor(x, "broadcast_to")
    y, cells = Broadcast(as_shape(shape, "broadcast_to"))(x), cells_of(x)
    each = zip(x.shape, y.shape[y.ndim - x.ndim :], cells.strides, strict=True)
    kept = tuple(stride if old == new else stride * positive(old - 1) for old, new, stride in each)
    return Broadcast(y.shape, seen_as=Cells(y.shape, (0,) * (y.ndim - x.ndim) + kept, cells.offset))(x)


def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """Remove axes of length 1 from the shape: those given, else all that are known to be.

    >>> F.squeeze(np.ones((1, 3, 1)), 0).shape
    (3, 1)
    """
    x = as_tensor(x, "squeeze")
    axes = [a for a in some_axes("squeeze", axis, x.ndim) if axis is not None or x.shape[a] == 1]
    x = expect(x, tuple(1 if a in axes else size for a, size in enumerate(x.shape)), "squeeze: x")
    return Reshape(tuple(size for a, size in enumerate(x.shape) if a not in axes))(x)


def expand_dims(x: Operand, axis: int | Sequence[int]) -> Tensor:
    """Insert an axis of length 1 at each given place in the result's shape.

    >>> F.expand_dims(np.ones((2, 3)), -1).shape
    (2, 3, 1)
    """
    x = as_tensor(x, "expand_dims")
    shape, places = list(x.shape), listed(axis)
    for place in some_axes("expand_dims", places, x.ndim + len(places)):
        shape.insert(place, 1)
    return Reshape(tuple(shape))(x)


def flip(x: Operand, axis: Axes) -> Tensor:
    """Reverse the order along ``axis``, keeping the shape.

    >>> run(F.flip([[1, 2], [3, 4]], 1))
    [[2, 1], [4, 3]]
    """
    x = as_tensor(x, "flip")
    axes = some_axes("flip", axis, x.ndim)
    starts = tuple(size - 1 if a in axes else 0 for a, size in enumerate(x.shape))
    return Slice(starts, tuple(-1 if a in axes else 1 for a in range(x.ndim)), x.shape)(x)


def concat(xs: Iterable[Operand], axis: int = 1) -> Tensor:
    """Join tensors whose shapes differ only on ``axis``, along it.

    >>> run(F.concat([[[1, 2]], [[3]]]))
    [[1, 2, 3]]
    """
    tensors = several("concat", xs)
    return Concat(one_axis("concat", axis, tensors[0].ndim))(*tensors)


def stack(xs: Iterable[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis.

    >>> run(F.stack([[1, 2], [3, 4]], axis=1))
    [[1, 3], [2, 4]]
    """
    tensors = several("stack", xs)
    axis = one_axis("stack", axis, tensors[0].ndim + 1)
    alike = (expect(x, tensors[0].shape, f"stack: tensor {place}") for place, x in enumerate(tensors))
    return Concat(axis)(*(expand_dims(x, axis) for x in alike))


def split_axis(
    x: Operand, indices_or_sections: int | Iterable[int], axis: int, force_tuple: bool = True
) -> tuple[Tensor, ...] | Tensor:
    """``numpy.split``, as a tuple of parts that differ from x's shape only on ``axis``.

    With ``force_tuple=False`` a single part comes bare.

    >>> [part.shape for part in F.split_axis(np.ones((2, 5)), [1, 3], 1)]
    [(2, 1), (2, 2), (2, 2)]
    """
    x = as_tensor(x, "split_axis")
    axis = one_axis("split_axis", axis, x.ndim)
    size = x.shape[axis]
    if is_many(indices_or_sections):
        cuts = listed(indices_or_sections)
        ranges = (slice(start, stop) for start, stop in zip([None, *cuts], [*cuts, None], strict=True))
        parts = [narrow(x, axis, *slice_bounds("split_axis", span, size)[::2]) for span in ranges]
    else:
        sections = whole("split_axis", "indices_or_sections", indices_or_sections)
        if sections < 1 or differ(size % sections, 0):
            raise ShapeError(f"split_axis: got {sections} sections of size {size}, expected a number that divides it")
        even = expect(x, resized(x.shape, axis, size // sections * sections), f"split_axis: x, in {sections} sections,")
        parts = split(even, axis, [size // sections] * sections)
    return tuple(parts) if force_tuple or len(parts) > 1 else parts[0]


def pad(x: Operand, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Tensor:
    """``numpy.pad``: each axis of the shape grows by its ``(before, after)``.

    ``mode`` is "constant", with one value, "edge", "reflect" or "wrap".

    >>> run(F.pad([1, 2], (1, 2), "constant", constant_values=9))
    [9, 1, 2, 9, 9]
    """
    x = as_tensor(x, "pad")
    if np.ndim(constant_values) != 0:
        raise ArgumentError(f"pad: got constant_values={constant_values!r}, expected one scalar")
    problem = ShapeError(f"pad: got pad_width={pad_width!r} for shape {x.shape}, expected (before, after) ints >= 0")
    try:
        widths = np.broadcast_to(pad_width, (x.ndim, 2))
    except ValueError:
        raise problem from None
    if widths.size and (widths.dtype.kind not in "iu" or widths.min() < 0):
        raise problem
    before, after = (tuple(side) for side in widths.T.tolist())
    if choice("pad", "mode", mode, ("constant", "edge", "reflect", "wrap")) != "constant":
        return fresh(pad_with_elements(x, before, after, mode), x)
    return fresh(pad_with_value(x, before, after, constant(as_array(constant_values, "pad", x.dtype))), x)
