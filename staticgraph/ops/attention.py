"""Attention and its gradient. They expand into the plain formulas, unless a backend has a kernel for them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from staticgraph.ir.dtypes import BOOL, finfo
from staticgraph.ir.sizes import Shape
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import broadcast, full, sum_over
from staticgraph.ops.einsum import Einsum, WeightedSum, einsum
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.leaves import positions
from staticgraph.ops.reductions import Max


class Guard(enum.IntEnum):
    """Which rows of the softmax are zeros in place of NaN."""

    NONE = 0
    EMPTY_ROWS = 1  # Those with nothing to attend to.
    NAN_ROWS = 2  # Those too whose scores hold a NaN.


class Terms(NamedTuple):
    """What else decides the weights. Each has the shape of the scores, ``(..., queries, keys)``."""

    visible: Tensor | None = None  # Where it is false the score is the bias alone, or minus infinity without one.
    bias: Tensor | None = None
    factor: Tensor | None = None  # Of the weights, as dropout's.


def _product(a: Tensor, a_axes: str, b: Tensor, b_axes: str, out: str, op: type[Einsum] = Einsum) -> Tensor:
    batch = range(a.ndim - 2)
    return einsum(a, [*batch, *a_axes], b, [*batch, *b_axes], [*batch, *out], op)


def _is_nan(x: Tensor) -> Tensor:
    return apply("not_equal", x, x)


def _finite_part(x: Tensor) -> Tensor:
    return where(abs(x) < np.inf, x, 0)


def score_shape(q: Tensor, k: Tensor) -> Shape:
    return (*q.shape[:-1], k.shape[-2])


@dataclass(frozen=True)
class VisibleSoftmax(Op):
    """Over the last axis, and only where ``visible``. It makes no infinity, which ``check_numerics`` would report."""

    kind = Kind.COMPOSITE
    guard: Guard

    def infer(self, x: Tensor, visible: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Tensor, visible: Tensor) -> Tensor:
        if x.size == 0:
            return x
        last, lowest = (x.ndim - 1,), float(finfo(x.dtype).min)
        low = where(visible, x, lowest)
        weights = where(visible, apply("exp", low - apply("maximum", Max(last)(low), lowest)), 0)
        total = sum_over(weights, last)  # At least 1, unless the row is empty.
        # A total of NaN would spread to the hidden weights.
        p = weights / where(_is_nan(total) if self.guard is Guard.NONE else ~(total > 1), 1, total)
        return where(total > 0, p, 0) if self.guard is Guard.NAN_ROWS else p

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor, visible: Tensor) -> tuple[Tensor, None]:
        return where(visible, y * (gy - sum_over(gy * y, (x.ndim - 1,))), 0), None


@dataclass(frozen=True)
class Attention(Op):
    """``softmax(scale * q @ k.T + bias) * factor @ v``. The leading axes of all operands are the same.

    After q, k and v come the ``Terms`` that it ``has``. With ``causal``, query i sees no key after i.
    A bias of minus infinity hides its key too. What a hidden key or its value holds reaches nothing.
    """

    kind = Kind.COMPOSITE
    scale: float
    causal: bool
    guard: Guard
    has: tuple[str, ...]

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *terms: Tensor) -> Spec:
        return Spec((*q.shape[:-1], v.shape[-1]), q.dtype)

    @property
    def masks(self) -> bool:
        return self.causal or bool(self.has)

    def terms(self, given: Sequence[Tensor]) -> Terms:
        return Terms(**dict(zip(self.has, given, strict=True)))

    def softmax(self, q: Tensor, k: Tensor, terms: Terms) -> Tensor:
        scores = _product(q, "qd", k, "kd", "qk") * self.scale
        shape, visible = scores.shape, terms.visible
        if terms.bias is not None:
            scores = (scores if visible is None else where(visible, scores, 0)) + terms.bias
            visible = apply("not_equal", terms.bias, -np.inf)
        if self.causal:
            earlier = positions(shape, len(shape) - 1) <= positions(shape, len(shape) - 2)
            visible = broadcast(earlier, shape) if visible is None else visible & earlier
        return VisibleSoftmax(self.guard)(scores, full(shape, True, BOOL) if visible is None else visible)

    def expand(self, q: Tensor, k: Tensor, v: Tensor, *given: Tensor) -> Tensor:
        terms = self.terms(given)
        p = self.softmax(q, k, terms)
        used = p if terms.factor is None else p * terms.factor
        return _product(used, "qk", v, "ke", "qe", WeightedSum if self.masks else Einsum)

    def gradient(self, gy: Tensor, y: Tensor, *operands: Tensor) -> list[Tensor | None]:
        names = ("q", "k", "v", *self.has)
        return [None if name == "visible" else AttentionGradient(self, name)(gy, *operands) for name in names]


@dataclass(frozen=True)
class AttentionGradient(Op):
    """That of one operand, from ``gy`` and all the operands. It keeps nothing of the forward pass."""

    kind = Kind.COMPOSITE
    has_own_gradient = False
    attention: Attention
    of: str

    def infer(self, gy: Tensor, *operands: Tensor) -> Spec:
        return Spec(operands[("q", "k", "v", *self.attention.has).index(self.of)].shape, gy.dtype)

    def expand(self, gy: Tensor, q: Tensor, k: Tensor, v: Tensor, *given: Tensor) -> Tensor:
        op, terms = self.attention, self.attention.terms(given)
        p, gp = op.softmax(q, k, terms), _product(gy, "qe", v, "ke", "qk")
        last = (p.ndim - 1,)
        if self.of == "factor":
            return gp * p

        def is_used(row_sums: Tensor) -> Tensor:
            """A later query that sees a NaN passes nothing back to the earlier keys, unless the loss uses it."""
            return apply("not_equal", sum_over(abs(gy), last), 0) | ~_is_nan(row_sums)

        if self.of == "v":
            used = p if terms.factor is None else p * terms.factor
            if not op.masks:
                return _product(used, "qk", gy, "qe", "ke")
            return _product(where(is_used(sum_over(p, last)), used, 0), "qk", gy, "qe", "ke", WeightedSum)
        if terms.factor is not None:
            gp = where(apply("equal", terms.factor, 0), _finite_part(gp), gp) * terms.factor
        if op.masks:
            counts = apply("not_equal", p, 0)
            mean = sum_over(where(counts, gp, 0) * p, last)
            gs = where(counts & is_used(mean), p * (gp - mean), 0)
            # A query or key that is not finite has made its visible scores so, and they pass that on.
            q, k = _finite_part(q), _finite_part(k)
        else:
            gs = p * (gp - sum_over(gp * p, last))
        if self.of == "bias":
            return gs
        if terms.visible is not None and terms.bias is not None:
            gs = where(terms.visible, gs, 0)
        return op.scale * (_product(gs, "qk", k, "kd", "qd") if self.of == "q" else _product(gs, "qk", q, "qd", "kd"))


def attend(q: Tensor, k: Tensor, v: Tensor, terms: Terms, scale: float, causal: bool, guard: Guard) -> Tensor:
    """Each term may have any shape that broadcasts to that of the scores."""
    shape = score_shape(q, k)
    given = {name: broadcast(x, shape, "attention: a mask") for name, x in terms._asdict().items() if x is not None}
    return Attention(scale, causal, guard, tuple(given))(q, k, v, *given.values())
