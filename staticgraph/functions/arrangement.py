"""More ways to rearrange elements of any dtype, all built on those of shapes.py."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.forms.resizing import repeat_each
from staticgraph.functions import shapes
from staticgraph.functions.checks import (
    Operand,
    at_least,
    check_image,
    choice,
    fresh,
    listed,
    one_axis,
    several,
    some_axes,
    whole,
)
from staticgraph.ir.sizes import Dim, as_dim, as_shape, below, is_many, larger, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops import broadcast as broadcasting
from staticgraph.ops.cast import Identity, expect
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import as_tensor, constant
from staticgraph.ops.shaping import reshape, resized, transpose
from staticgraph.ops.slicing import narrow, pad

__all__ = [
    "broadcast",
    "copy",
    "depth2space",
    "dstack",
    "flatten",
    "fliplr",
    "flipud",
    "forget",
    "hstack",
    "identity",
    "moveaxis",
    "pad_sequence",
    "repeat",
    "rollaxis",
    "separate",
    "space2depth",
    "swapaxes",
    "tile",
    "transpose_sequence",
    "vstack",
]


def _one_or_all(tensors: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def identity(*inputs: Operand) -> Tensor | tuple[Tensor, ...]:
    """New tensors with the same values: one, or a tuple of several.

    >>> run(F.identity([1, 2]))
    [1, 2]
    """
    return _one_or_all([Identity()(as_tensor(x, "identity")) for x in inputs])


def copy(x: Operand, dst: Any = None) -> Tensor:
    """The same value. ``dst`` has no effect, since a whole function runs on one backend.

    >>> run(F.copy([1, 2], -1))
    [1, 2]
    """
    return Identity()(as_tensor(x, "copy"))


def forget(func: Any, *xs: Operand) -> Any:
    """``func(*xs)``. What is computed again in place of being kept is up to ``memory_limit``.

    >>> run(F.forget(F.square, [3.0]))
    [9.0]
    """
    return func(*(as_tensor(x, "forget") for x in xs))


def broadcast(*args: Operand) -> Tensor | tuple[Tensor, ...]:
    """The operands in their common shape: one, or a tuple of several.

    >>> [x.shape for x in F.broadcast(np.ones((2, 1)), np.ones(3))]
    [(2, 3), (2, 3)]
    """
    tensors = [as_tensor(x, "broadcast") for x in args]
    shape = broadcasting.common_shape("broadcast", [(), *(x.shape for x in tensors)])
    return _one_or_all([shapes.broadcast_to(x, shape) for x in tensors])


def flatten(x: Operand) -> Tensor:
    """All elements as a vector, in row-major order.

    >>> F.flatten(np.ones((2, 3))).shape
    (6,)
    """
    x = as_tensor(x, "flatten")
    return shapes.reshape(x, (x.size,))


def fliplr(a: Operand) -> Tensor:
    """Axis 1 reversed.

    >>> run(F.fliplr([[1, 2]]))
    [[2, 1]]
    """
    return shapes.flip(a, 1)


def flipud(a: Operand) -> Tensor:
    """Axis 0 reversed.

    >>> run(F.flipud([1, 2]))
    [2, 1]
    """
    return shapes.flip(a, 0)


def moveaxis(x: Operand, source: int | Iterable[int], destination: int | Iterable[int]) -> Tensor:
    """``numpy.moveaxis``: some axes go to new places, and the others keep their order.

    >>> F.moveaxis(np.ones((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    x, old, new = as_tensor(x, "moveaxis"), listed(source), listed(destination)
    if len(some_axes("moveaxis", old, x.ndim)) != len(some_axes("moveaxis", new, x.ndim)):
        raise ShapeError(f"moveaxis: got source={source} and destination={destination}, expected as many of each")
    moved = {place % x.ndim: axis % x.ndim for axis, place in zip(old, new, strict=True)}
    others = (axis for axis in range(x.ndim) if axis not in moved.values())
    return shapes.transpose(x, [moved[place] if place in moved else next(others) for place in range(x.ndim)])


def rollaxis(x: Operand, axis: int, start: int = 0) -> Tensor:
    """``numpy.rollaxis``: ``axis`` goes before the one that is now at ``start``.

    >>> F.rollaxis(np.ones((2, 3, 4)), 2).shape
    (4, 2, 3)
    """
    x = as_tensor(x, "rollaxis")
    axis, start = one_axis("rollaxis", axis, x.ndim), start if start == x.ndim else one_axis("rollaxis", start, x.ndim)
    return moveaxis(x, axis, start - (axis < start))


def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """Two axes exchanged.

    >>> F.swapaxes(np.ones((2, 3, 4)), 0, -1).shape
    (4, 3, 2)
    """
    x = as_tensor(x, "swapaxes")
    first, second = (one_axis("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    return shapes.transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def hstack(xs: Iterable[Operand]) -> Tensor:
    """``numpy.hstack``: joined along axis 1, or vectors end to end.

    >>> run(F.hstack([[1], [2, 3]]))
    [1, 2, 3]
    """
    tensors = [reshape(x, x.shape or (1,)) for x in several("hstack", xs)]
    return shapes.concat(tensors, min(1, tensors[0].ndim - 1))


def vstack(xs: Iterable[Operand]) -> Tensor:
    """``numpy.vstack``: joined along axis 0, with vectors as rows.

    >>> run(F.vstack([[1, 2], [3, 4]]))
    [[1, 2], [3, 4]]
    """
    return shapes.concat([reshape(x, (1,) * (2 - x.ndim) + x.shape) for x in several("vstack", xs)], 0)


def dstack(xs: Iterable[Operand]) -> Tensor:
    """``numpy.dstack``: joined along axis 2.

    >>> run(F.dstack([[1, 2], [3, 4]]))
    [[[1, 3], [2, 4]]]
    """
    tensors = several("dstack", xs)
    return shapes.concat([reshape(x, (1,) * (2 - x.ndim) + x.shape + (1,) * (x.ndim < 3)) for x in tensors], 2)


def separate(x: Operand, axis: int = 0) -> tuple[Tensor, ...]:
    """The parts along ``axis``, which needs a fixed size and leaves the shape.

    >>> [part.shape for part in F.separate(np.ones((3, 2)), 1)]
    [(3,), (3,)]
    """
    return tuple(moveaxis(x, axis, 0))


def tile(x: Operand, reps: Any) -> Tensor:
    """``numpy.tile``: the whole of x repeated, so often along each axis.

    >>> run(F.tile([1, 2], 2))
    [1, 2, 1, 2]
    """
    x, counts = as_tensor(x, "tile"), as_shape(listed(reps), "tile")
    rank = max(x.ndim, len(counts))
    pairs = list(zip(*((1,) * (rank - len(sizes)) + sizes for sizes in (counts, x.shape)), strict=True))
    spaced = reshape(x, [size for _, length in pairs for size in (1, length)])
    repeated = broadcasting.broadcast(spaced, tuple(size for pair in pairs for size in pair), "tile")
    return fresh(reshape(repeated, list(map(product, pairs))), x)


def repeat(x: Operand, repeats: Any, axis: int | None = None) -> Tensor:
    """``numpy.repeat``: each element repeated, by one count or by an int for each. ``None`` flattens x first.

    >>> run(F.repeat([1, 2], (1, 3)))
    [1, 2, 2, 2]
    """
    x = flatten(x) if axis is None else as_tensor(x, "repeat")
    x = reshape(x, x.shape or (1,))
    axis, counts = one_axis("repeat", axis or 0, x.ndim), listed(repeats)
    if len(counts) != 1:
        x = expect(x, resized(x.shape, axis, len(counts)), f"repeat: for {len(counts)} counts, x")
        places = np.repeat(np.arange(len(counts)), [at_least("repeat", "repeats", count, 0) for count in counts])
        return take(x, constant(places), axis)
    return repeat_each(x, axis, as_dim(counts[0], "repeat"))


def depth2space(X: Operand, r: int, *, mode: str = "DCR") -> Tensor:
    """``(n, c * r * r, h, w)`` to ``(n, c, h * r, w * r)``. The channels are outermost with ``mode="CRD"``.

    That mode is PyTorch's ``pixel_shuffle``.

    >>> run(F.depth2space([[[[1]], [[2]], [[3]], [[4]]]], 2))
    [[[[1, 2], [3, 4]]]]
    """
    x, r = as_tensor(X, "depth2space"), at_least("depth2space", "r", r, 1)
    check_image("depth2space", x, 2)
    n, depth, h, w = x.shape
    c = depth // (r * r)
    x = expect(x, (n, c * r * r, h, w), f"depth2space: for r={r}, X")
    if choice("depth2space", "mode", mode, ("DCR", "CRD")) == "DCR":
        return reshape(transpose(reshape(x, (n, r, r, c, h, w)), (0, 3, 4, 1, 5, 2)), (n, c, h * r, w * r))
    return reshape(transpose(reshape(x, (n, c, r, r, h, w)), (0, 1, 4, 2, 5, 3)), (n, c, h * r, w * r))


def space2depth(X: Operand, r: int, *, mode: str = "DCR") -> Tensor:
    """The inverse of ``depth2space``.

    >>> F.space2depth(np.ones((1, 3, 4, 6)), 2).shape
    (1, 12, 2, 3)
    """
    x, r = as_tensor(X, "space2depth"), at_least("space2depth", "r", r, 1)
    check_image("space2depth", x, 2)
    n, c, h, w = *x.shape[:2], x.shape[2] // r, x.shape[3] // r
    x = expect(x, (n, c, h * r, w * r), f"space2depth: for r={r}, X")
    order = (0, 3, 5, 1, 2, 4) if choice("space2depth", "mode", mode, ("DCR", "CRD")) == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(transpose(reshape(x, (n, c, h, r, w, r)), order), (n, c * r * r, h, w))


def pad_sequence(xs: Iterable[Operand], length: Dim | None = None, padding: float = 0) -> Tensor:
    """Sequences of different lengths as ``(sequences, length, ...)``, filled at their ends.

    >>> run(F.pad_sequence([[1, 2], [3]], padding=-1))
    [[1, 2], [3, -1]]
    """
    tensors = several("pad_sequence", xs)
    if not all(x.ndim for x in tensors):
        raise ShapeError("pad_sequence: got a scalar, expected sequences along axis 0")
    longest: Dim = 0
    for x in tensors:
        longest = larger(longest, x.shape[0])
    length = longest if length is None else as_dim(length, "pad_sequence")
    if below(length, longest):
        raise ShapeError(f"pad_sequence: got length={length}, expected at least the {longest} of the longest")
    return shapes.stack([pad(x, (0,) * x.ndim, (length, *x.shape[1:]), padding) for x in tensors])


def shrinking_lengths(where: str, xs: Sequence[Tensor]) -> list[int]:
    """For tensors whose fixed first axes never grow: how many of them have each row."""
    rows = [whole(where, "a first axis of size", x.shape[0] if x.ndim else None) for x in xs]
    if rows != sorted(rows, reverse=True):
        raise ShapeError(f"{where}: got first axes of {rows}, expected the longest first")
    return [sum(count > row for count in rows) for row in range(max(rows, default=0))]


def transpose_sequence(xs: Iterable[Operand]) -> tuple[Tensor, ...]:
    """From sequences, the longest first, to a tensor for each step that holds those that still run; or back.

    >>> [run(step) for step in F.transpose_sequence([[1, 2], [3]])]
    [[1, 3], [2]]
    """
    given = list(xs) if is_many(xs) else xs
    if not given and isinstance(given, list):
        return ()
    tensors = several("transpose_sequence", given)
    lengths, padded = shrinking_lengths("transpose_sequence", tensors), pad_sequence(tensors)
    return tuple(narrow(padded[:, step], 0, 0, count) for step, count in enumerate(lengths))
