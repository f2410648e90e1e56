"""Einstein sums, and the products that are one."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.functions import reduction
from staticgraph.functions.checks import Operand, listed, some_axes, whole
from staticgraph.functions.products import matmul
from staticgraph.ir.sizes import Dim, differ, is_many, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops import einsum as primitive
from staticgraph.ops.broadcast import broadcast, common_shape
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import apply, same_dtype, where
from staticgraph.ops.leaves import positions
from staticgraph.ops.shaping import reshape, resized, transpose

__all__ = ["batch_matmul", "bilinear", "einsum", "tensordot"]

TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Labelled(NamedTuple):
    x: Tensor
    labels: list[Hashable]

    def diagonal(self) -> _Labelled:
        """With each label once."""
        x = self.x
        for axis in reversed(range(x.ndim)):
            if (first := self.labels.index(self.labels[axis])) != axis:
                x = reduction.sum(
                    where(apply("equal", positions(x.shape, first), positions(x.shape, axis)), x, 0), axis
                )
        return _Labelled(x, list(dict.fromkeys(self.labels)))

    def keeping(self, needed: Collection[Hashable]) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return (
            _Labelled(reduction.sum(self.x, axes), [label for label in self.labels if label in needed])
            if axes
            else self
        )

    def times(self, other: _Labelled, later: list[Hashable]) -> _Labelled:
        a, b = self.keeping(later + other.labels), other.keeping(later + self.labels)
        kept = [label for label in dict.fromkeys(later) if label in a.labels + b.labels]
        if a.labels and b.labels:
            return _Labelled(primitive.einsum(*a, *b, kept), kept)
        return _Labelled(a.x * b.x, a.labels or b.labels)


def _spelled(term: str) -> list[Any]:
    front, dots, back = term.partition("...")
    return [*front, *[...] * bool(dots), *back]


def _terms(arguments: Sequence[Any]) -> tuple[Sequence[Any], list[list[Any]], list[Any] | None]:
    """The operands, their labels and those of the result, from either of NumPy's two forms."""
    if not arguments:
        raise ArgumentError("einsum: got nothing, expected an equation and its operands")
    if not isinstance(arguments[0], str):
        pairs = len(arguments) // 2 * 2
        if not all(map(is_many, [*arguments[1:pairs:2], *arguments[pairs:]])):
            raise ArgumentError("einsum: expected an equation first, or a list of labels after each operand")
        return arguments[:pairs:2], list(map(list, arguments[1:pairs:2])), next(map(list, arguments[pairs:]), None)
    left, arrow, right = arguments[0].replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(arguments) - 1 or not all(re.fullmatch(TERM, term) for term in (*terms, right)):
        raise ArgumentError(
            f"einsum: got the equation {arguments[0]!r}, expected one with {len(arguments) - 1} operands"
        )
    return arguments[1:], list(map(_spelled, terms)), _spelled(right) if arrow else None


def _without_ellipsis(term: Sequence[Any], count: int) -> list[Hashable]:
    """Its axes are numbered from the last, so that they broadcast."""
    return [
        part for label in term for part in ([(..., axis) for axis in range(-count, 0)] if label is ... else [label])
    ]


def einsum(*operands: Any) -> Tensor:
    """``numpy.einsum`` of floats. It multiplies the operands in the order given.

    >>> run(F.einsum("ij,j->i", [[1.0, 2.0]], [10.0, 1.0]))
    [12.0]
    """
    given, terms, result = _terms(operands)
    xs = same_dtype("einsum", given)
    hidden = [x.ndim - len(term) + 1 if ... in term else 0 for term, x in zip(terms, xs, strict=True)]
    inputs, written = list(map(_without_ellipsis, terms, hidden)), [x for term in terms for x in term if x is not ...]
    output = _without_ellipsis(
        [..., *sorted(x for x in written if written.count(x) == 1)] if result is None else result, max(hidden)
    )
    fits = all(len(labels) == x.ndim for labels, x in zip(inputs, xs, strict=True))
    if not fits or len(set(output)) != len(output) or not set(output) <= set().union(*inputs):
        equation = repr(operands[0]) if isinstance(operands[0], str) else f"{terms} to {result}"
        raise ShapeError(f"einsum: got the equation {equation}, expected one that fits {[x.shape for x in xs]}")
    sizes: dict[Hashable, Dim] = {}
    for x, labels in zip(xs, inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = common_shape(f"einsum: label {label}", [(sizes.get(label, 1),), (size,)])
    factors = []
    for x, labels in zip(xs, inputs, strict=True):
        x = expect(
            x, tuple(x.shape[labels.index(label)] for label in labels), "einsum: an operand with a repeated label"
        )
        # Without its axes of length 1, an operand broadcasts along them at no cost.
        own = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
        squeezed = reshape(widen(x), [size for size in x.shape if size != 1])
        factors.append(_Labelled(broadcast(squeezed, tuple(map(sizes.__getitem__, own)), "einsum"), own).diagonal())
    total = factors.pop(0)
    while factors:
        total = total.times(factors.pop(0), output + [label for factor in factors for label in factor.labels])
    y, labels = total.keeping(output)
    y = transpose(y, [labels.index(label) for label in output if label in labels])
    return cast(reshape(y, [sizes[label] for label in output]), xs[0].dtype)


def tensordot(a: Operand, b: Operand, axes: Any = 2) -> Tensor:
    """``numpy.tensordot``: the sum of products over a's last ``axes`` and b's first, or over a pair of lists of axes.

    >>> F.tensordot(np.ones((2, 3, 4)), np.ones((3, 5)), (1, 0)).shape
    (2, 4, 5)
    """
    a, b = same_dtype("tensordot", (a, b))
    pair = tuple(map(listed, axes)) if is_many(axes) else (range(-whole("tensordot", "axes", axes), 0), range(axes))
    if len(pair) != 2 or len(some_axes("tensordot", pair[0], a.ndim)) != len(some_axes("tensordot", pair[1], b.ndim)):
        raise ShapeError(f"tensordot: got axes={axes!r}, expected a count, or as many axes of a as of b")
    partners = {second % b.ndim: first % a.ndim for first, second in zip(*pair, strict=True)}
    for second, first in partners.items():
        b = expect(b, resized(b.shape, second, a.shape[first]), f"tensordot: for a of shape {a.shape}, b")
    labels = [partners.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    return einsum(a, range(a.ndim), b, labels)


def batch_matmul(a: Operand, b: Operand, transa: bool = False, transb: bool = False) -> Tensor:
    """``matmul`` of two stacks of matrices. An operand of ``(n, k)`` counts as ``(n, k, 1)``.

    >>> F.batch_matmul(np.ones((5, 3)), np.ones((5, 3)), transa=True).shape
    (5, 1, 1)
    """
    a, b = same_dtype("batch_matmul", (a, b))
    if min(a.ndim, b.ndim) < 2 or differ(a.shape[0], b.shape[0]):
        raise ShapeError(f"batch_matmul: got {a.shape} and {b.shape}, expected two stacks of as many matrices")
    a, b = (reshape(x, (*x.shape[:2], product(x.shape[2:]))) for x in (a, b))
    return matmul(a, b, transa, transb)


def bilinear(
    e1: Operand, e2: Operand, W: Operand, V1: Operand | None = None, V2: Operand | None = None, b: Operand | None = None
) -> Tensor:
    """``e1 @ W[:, :, l] @ e2 + e1 @ V1 + e2 @ V2 + b`` for each row, as ``(n, l)``. The last three come together.

    >>> run(F.bilinear([[1.0, 2.0]], [[3.0]], [[[1.0]], [[10.0]]]))
    [[63.0]]
    """
    linear = [x for x in (V1, V2, b) if x is not None]
    if len(linear) not in (0, 3):
        raise ArgumentError("bilinear: got some of V1, V2 and b, expected all or none")
    e1, e2, W, *terms = same_dtype("bilinear", (e1, e2, W, *linear))
    if W.ndim != 3 or not e1.ndim or not e2.ndim:
        raise ShapeError(
            f"bilinear: got {e1.shape}, {e2.shape} and W of {W.shape}, expected (n, j), (n, k) and (j, k, l)"
        )
    first, second = (
        expect(
            reshape(x, (x.shape[0], product(x.shape[1:]))), (e1.shape[0], size), f"bilinear: for W of {W.shape}, {name}"
        )
        for name, x, size in (("e1", e1, W.shape[0]), ("e2", e2, W.shape[1]))
    )
    y = einsum("nj,nk,jkl->nl", first, second, W)
    if not terms:
        return y
    shapes = {"V1": W.shape[::2], "V2": W.shape[1:], "b": W.shape[2:]}
    v1, v2, bias = (
        expect(x, shape, f"bilinear: {name}") for x, (name, shape) in zip(terms, shapes.items(), strict=True)
    )
    return y + first @ v1 + second @ v2 + bias
