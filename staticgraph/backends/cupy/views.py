"""Other ways to see the memory of an access."""

from __future__ import annotations

from dataclasses import replace

from staticgraph.ir.program import Access
from staticgraph.ops.shaping import Ints, Reshape, ints, resized

MOST_INT = 2**31 - 1  # cuBLAS takes its sizes as int.


def row_major(shape: Ints) -> Ints:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step if size != 1 else 0)
        step *= size
    return tuple(reversed(strides))


def is_dense(access: Access) -> bool:
    pairs = zip(access.shape, access.strides, row_major(access.shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in pairs)


def span(access: Access) -> range:
    """The elements of the buffer from the first that it touches to the last."""
    ends = [(size - 1) * stride for size, stride in zip(access.shape, access.strides, strict=True)]
    return range(access.offset + sum(min(0, end) for end in ends), access.offset + sum(max(0, end) for end in ends) + 1)


def try_reshape(access: Access, shape: Ints) -> Access | None:
    moved = Reshape(shape).restride(access.shape, access.strides)
    return None if moved is None else replace(access, shape=shape, strides=moved[0])


def reshape(access: Access, shape: Ints) -> Access:
    """For shapes that need no copy."""
    result = try_reshape(access, shape)
    assert result is not None, (access, shape)
    return result


def permute(access: Access, axes: Ints) -> Access:
    return replace(access, shape=tuple(access.shape[a] for a in axes), strides=tuple(access.strides[a] for a in axes))


def narrow(access: Access, axis: int, start: int, count: int) -> Access:
    """At most ``count`` elements from ``start`` on."""
    shape = ints(resized(access.shape, axis, min(count, access.shape[axis] - start)))
    return replace(access, shape=shape, offset=access.offset + start * access.strides[axis])


def transposed(stack: Access) -> Access:
    return permute(stack, (0, 2, 1))


def column_pitch(stack: Access) -> int | None:
    """BLAS's leading dimension, if the matrices of this stack lie by columns."""
    (_, rows, columns), (step, down, across) = stack.shape, stack.strides
    pitch = across if columns > 1 else rows
    return pitch if (rows == 1 or down == 1) and rows <= pitch <= MOST_INT and step >= 0 else None
