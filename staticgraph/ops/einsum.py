"""The one matrix product: a contraction of two tensors over labelled axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import FLOAT64, Array, finfo
from staticgraph.ir.sizes import Dim, differ
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.shaping import Ints

LONGEST_SUM = 2048


def matmul_in_pieces(a: Array, b: Array, out: Array | None = None) -> Array:
    """BLAS may add term by term, which drifts in float32. So the pieces of a long sum are added in float64."""
    if a.shape[-1] <= LONGEST_SUM or a.dtype == FLOAT64:
        return np.asarray(np.matmul(a, b, out=out))
    out = np.matmul(a[..., :LONGEST_SUM], b[..., :LONGEST_SUM, :], out=out)
    total = out.astype(FLOAT64)
    for start in range(LONGEST_SUM, a.shape[-1], LONGEST_SUM):
        total += np.matmul(a[..., start : start + LONGEST_SUM], b[..., start : start + LONGEST_SUM, :], out=out)
    out[...] = total
    return out


class Roles(NamedTuple):
    """Labels of a stack of matrix products: ``a[batch, rows, depth] @ b[batch, depth, columns]``."""

    batch: Ints
    rows: Ints
    depth: Ints
    columns: Ints


@dataclass(frozen=True)
class Einsum(Op):
    """The axes of both operands and of the result carry labels. Each label is on two of the three, or on all."""

    kind = Kind.HEAVY
    a: Ints
    b: Ints
    out: Ints

    @property
    def name(self) -> str:
        return "matmul"

    @property
    def roles(self) -> Roles:
        return Roles(
            tuple(label for label in self.out if label in self.a and label in self.b),
            tuple(label for label in self.out if label not in self.b),
            tuple(label for label in self.a if label not in self.out),
            tuple(label for label in self.out if label not in self.a),
        )

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        sizes: dict[int, Dim] = dict(zip(self.a, a.shape, strict=True))
        for label, size in zip(self.b, b.shape, strict=True):
            if differ(sizes.setdefault(label, size), size):
                axis = self.b.index(label)
                raise ShapeError(
                    f"matmul: got {a.shape} and {b.shape}, expected size {sizes[label]} on axis {axis} of the second"
                )
        return Spec(tuple(sizes[label] for label in self.out), a.dtype)

    def reference(self, a: Array, b: Array) -> Array:
        sizes = dict(zip(self.a + self.b, a.shape + b.shape, strict=True))

        def stacked(x: Array, labels: Ints, *groups: Ints) -> Array:
            moved = x.transpose([labels.index(label) for group in groups for label in group])
            return moved.reshape([math.prod(sizes[label] for label in group) for group in groups])

        batch, rows, depth, columns = self.roles
        y = matmul_in_pieces(stacked(a, self.a, batch, rows, depth), stacked(b, self.b, batch, depth, columns))
        labels = batch + rows + columns
        return np.transpose(y.reshape([sizes[label] for label in labels]), [labels.index(label) for label in self.out])

    def gradient(self, gy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return Einsum(self.out, self.b, self.a)(gy, b), Einsum(self.a, self.out, self.b)(a, gy)

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return full(node.shape, 0, node.dtype)

    def flops(self, node: Tensor) -> int:
        return 2 * node.count * math.prod(node.inputs[0].dims[self.a.index(label)] for label in self.roles.depth)


@dataclass(frozen=True)
class WeightedSum(Einsum):
    """A contraction in which a zero in ``a`` takes nothing from ``b``, not even from a NaN or an infinity."""

    kind = Kind.COMPOSITE

    def expand(self, a: Tensor, b: Tensor) -> Tensor:
        """The largest number stands in for an infinity. A second product finds how much weight each sum gives to what
        is not finite, and the sum is infinite if all of that lies on one sign."""
        product, largest = Einsum(self.a, self.b, self.out), float(finfo(b.dtype).max)
        bounded = where(apply("equal", b, b), apply("maximum", apply("minimum", b, largest), -largest), 0)
        y, weight = product(a, bounded), abs(product(a, cast(apply("not_equal", b, bounded), b.dtype)))
        is_infinite = abs(y) > apply("minimum", weight, 1) * (0.999 * largest)
        return y * where(apply("equal", weight, 0), 1, where(is_infinite, full((), np.inf, b.dtype), np.nan))


def einsum(
    a: Tensor,
    a_labels: Sequence[object],
    b: Tensor,
    b_labels: Sequence[object],
    out: Sequence[object],
    op: type[Einsum] = Einsum,
) -> Tensor:
    """For float32 and float64. Labels are any values, such as the letters of a string."""
    known = list(dict.fromkeys([*a_labels, *b_labels]))
    return op(*(tuple(map(known.index, labels)) for labels in (a_labels, b_labels, out)))(a, b)
