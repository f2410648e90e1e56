"""Picking and adding elements by their index or their place."""

from __future__ import annotations

from typing import Any

from staticgraph.errors import ShapeError
from staticgraph.forms.indexing import from_either_end
from staticgraph.functions.checks import Operand, integers, one_axis, whole
from staticgraph.functions.indexing import get_item
from staticgraph.ir.dtypes import INT64, as_dtype
from staticgraph.ir.sizes import Dim, as_dim, larger, smaller
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, common_shape
from staticgraph.ops.cast import Identity, cast, expect
from staticgraph.ops.elementwise import apply, same_dtype, where
from staticgraph.ops.indexing import CheckIndex, take, take_each
from staticgraph.ops.leaves import as_tensor, positions
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.shaping import placed_back, reshape, resized, transpose
from staticgraph.ops.slicing import Slice

__all__ = ["diagonal", "one_hot", "permutate", "scatter_add", "select_item", "take_along_axis", "tril", "triu"]


def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1) -> Tensor:
    """``numpy.take_along_axis``: for each place in ``indices``, the element that it names along ``axis``.

    The other axes broadcast. ``None`` flattens x first.

    >>> run(F.take_along_axis([[1, 2], [3, 4]], [[1], [0]], 1))
    [[2], [3]]
    """
    name = "take_along_axis"
    x, index = as_tensor(x, name), integers(name, indices, "indices")
    x = reshape(x, (x.size,)) if axis is None else x
    axis = one_axis(name, axis or 0, x.ndim)
    if index.ndim != x.ndim:
        raise ShapeError(f"{name}: got indices of shape {index.shape} for x of {x.shape}, expected as many axes")
    shape = common_shape(name, [resized(x.shape, axis, 1), index.shape])
    x = broadcast(
        x,
        tuple(1 if own == 1 else size for own, size in zip(x.shape, resized(shape, axis, x.shape[axis]), strict=True)),
        name,
    )
    return take_each(x, broadcast(from_either_end(index, x.shape[axis], f"{name}: index"), shape, name), axis)


def select_item(x: Operand, t: Operand) -> Tensor:
    """``x[i, t[i]]`` for x of ``(n, classes)`` and t of ``(n,)``.

    >>> run(F.select_item([[1, 2], [3, 4]], [1, 0]))
    [2, 3]
    """
    x = as_tensor(x, "select_item")
    if x.ndim != 2:
        raise ShapeError(f"select_item: got x of shape {x.shape}, expected (n, classes)")
    t = expect(integers("select_item", t, "t"), x.shape[:1], f"select_item: for x of shape {x.shape}, t")
    return take_each(x, cast(CheckIndex(0, x.shape[1], "select_item: index")(t), INT64)[:, None], 1)[:, 0]


def permutate(x: Operand, indices: Operand, axis: int = 0, inv: bool = False) -> Tensor:
    """``y[i] = x[indices[i]]`` along ``axis``, or with ``inv`` ``y[indices[i]] = x[i]``, for a permutation.

    >>> run(F.permutate([10, 20, 30], [2, 0, 1], inv=True))
    [20, 30, 10]
    """
    x = as_tensor(x, "permutate")
    axis = one_axis("permutate", axis, x.ndim)
    size = x.shape[axis]
    index = expect(integers("permutate", indices, "indices"), (size,), "permutate: indices")
    index = cast(CheckIndex(0, size, "permutate: index")(index), INT64)
    return take(x, Argsort(size, False)(index) if inv else index, axis)


def scatter_add(a: Operand, slices: Any, b: Operand) -> Tensor:
    """``a`` with ``b`` added to ``a[slices]``, for floats. An index that repeats adds each time.

    >>> run(F.scatter_add([0.0, 0.0, 0.0], [0, 2, 2], 1.0))
    [1.0, 0.0, 2.0]
    """
    a, b = same_dtype("scatter_add", (a, b))
    part = get_item(whole_of_a := Identity()(a), slices)
    return a + placed_back(broadcast(b, part.shape, "scatter_add: b"), part, whole_of_a)


def one_hot(x: Operand, n: Dim, dtype: Any = "float32") -> Tensor:
    """Integers as ``(*x.shape, n)``, with a one at each one's place. A label outside 0 to ``n - 1`` is refused.

    -1, which the losses ignore, gives zeros.

    >>> run(F.one_hot([2, 0], 3))
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    n = as_dim(n, "one_hot")
    labels = CheckIndex(-1, n, "one_hot: label")(integers("one_hot", x, "labels"))
    return cast(apply("equal", labels[..., None], positions((n,), 0, labels.dtype)), as_dtype(dtype, "one_hot"))


def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """``numpy.diagonal``: the elements ``[i, i + offset]`` of two axes, as a new last axis.

    >>> run(F.diagonal([[1, 2], [3, 4]]))
    [1, 4]
    """
    x, offset = as_tensor(x, "diagonal"), whole("diagonal", "offset", offset)
    pair = [one_axis("diagonal", axis, x.ndim) for axis in (axis1, axis2)]
    if pair[0] == pair[1]:
        raise ShapeError(f"diagonal: got axis1={axis1} and axis2={axis2}, expected two different axes")
    x = transpose(x, [*(axis for axis in range(x.ndim) if axis not in pair), *pair])
    (*lead, rows, columns), down, across = x.shape, max(-offset, 0), max(offset, 0)
    count, flat = larger(smaller(rows - down, columns - across), 0), reshape(x, (*lead, rows * columns))
    if isinstance(columns, int):
        return Slice((*(0 for _ in lead), down * columns + across), (*(1 for _ in lead), columns + 1), (*lead, count))(
            flat
        )
    return take(flat, positions((count,), 0) * (columns + 1) + (down * columns + across), len(lead))


def _diagonals(name: str, given: Operand, k: Any) -> tuple[Tensor, Tensor]:
    """x, and how far each element is above diagonal k."""
    x = as_tensor(given, name)
    if x.ndim < 2:
        raise ShapeError(f"{name}: got shape {x.shape}, expected at least two axes")
    first = cast(integers(name, as_tensor(k, name, INT64), "k"), INT64)
    return x, positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0) - first


def tril(x: Operand, k: Any = 0) -> Tensor:
    """x in its own shape, with zeros above diagonal ``k`` of its last two axes.

    >>> run(F.tril([[1, 2], [3, 4]]))
    [[1, 0], [3, 4]]
    """
    x, above = _diagonals("tril", x, k)
    return where(above <= 0, x, 0)


def triu(x: Operand, k: Any = 0) -> Tensor:
    """x in its own shape, with zeros below diagonal ``k`` of its last two axes.

    >>> run(F.triu([[1, 2], [3, 4]]))
    [[1, 2], [0, 4]]
    """
    x, above = _diagonals("triu", x, k)
    return where(above >= 0, x, 0)
