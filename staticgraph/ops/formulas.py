"""What functions that are written as formulas need: fitted polynomials, and a gradient of their own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.polynomial import chebyshev

from staticgraph.ir.dtypes import Array, DType, finfo
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.elementwise import where

TERMS = 36  # With more, the coefficients of the powers grow, and cancel.


@dataclass(frozen=True)
class WithGradient(Op):
    """Passes on a value, whose own steps get no gradient. ``rule`` takes ``gy``, y and the operands, and gives theirs.

    The rule must also hold with more leading axes on all of them, as under ``sg.vmap``.
    """

    kind = Kind.COMPOSITE
    label: str
    rule: Callable[..., Tensor | Sequence[Tensor | None]]

    @property
    def name(self) -> str:
        return self.label

    @property
    def cheap(self) -> bool:
        return True

    def infer(self, value: Tensor, *operands: Tensor) -> Spec:
        return Spec(value.shape, value.dtype)

    def expand(self, value: Tensor, *operands: Tensor) -> Tensor:
        return value

    def gradient(self, gy: Tensor, y: Tensor, value: Tensor, *operands: Tensor) -> list[Tensor | None]:
        gradients = self.rule(gy, y, *operands)
        return [None, gradients] if isinstance(gradients, Tensor) else [None, *gradients]


def _passed_on(gy: Tensor, y: Tensor, surrogate: Tensor) -> Tensor:
    return gy


def with_gradient_of(label: str, value: Tensor, surrogate: Tensor) -> Tensor:
    """``value``, whose gradient goes to a ``surrogate`` of the same shape. Only gradients need that computed."""
    return WithGradient(label, _passed_on)(value, surrogate)


@dataclass(frozen=True)
class Polynomial(Op):
    """Of float32 or float64, by Horner's rule. The constant term is first."""

    kind = Kind.MAP
    coefficients: tuple[float, ...]

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return np.asarray(np.polynomial.polynomial.polyval(x, np.array(self.coefficients, x.dtype)))

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (gy * polynomial(x, np.polynomial.polynomial.polyder(self.coefficients)),)


def polynomial(x: Tensor, coefficients: Iterable[float]) -> Tensor:
    return Polynomial(tuple(map(float, coefficients)))(x)


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, dtype: DType) -> Array:
    """In a variable that runs from -1 to 1, with as many terms as the dtype can tell."""
    # Chebyshev interpolation. NumPy's own, by a recurrence, loses the last two digits.
    odd = 2 * np.arange(TERMS) + 1
    cosines = np.cos(np.outer(np.arange(TERMS), odd) % (4 * TERMS) * (np.pi / (2 * TERMS)))
    values = np.array([function((low + high + (high - low) * node) / 2) for node in cosines[1].tolist()])
    series: Array = cosines @ (values - values.mean()) * (2 / TERMS)
    series[0] = math.fsum(values) / TERMS
    negligible = abs(series) < abs(series).max() * max(float(finfo(dtype).eps) / 4, 1e-16)
    count = next((place for place, pair in enumerate(pairwise(negligible)) if all(pair)), len(series))
    return np.asarray(chebyshev.cheb2poly(series[:count]))


def fitted(function: Callable[[float], float], x: Tensor, *edges: float) -> Tensor:
    """A smooth function of Python's floats, as one polynomial between each pair of edges."""
    pieces = [
        polynomial((x - (low + high) / 2) * (2 / (high - low)), _fit(function, low, high, x.dtype))
        for low, high in pairwise(edges)
    ]
    y = pieces[0]
    for low, piece in zip(edges[1:-1], pieces[1:], strict=True):
        y = where(x > low, piece, y)
    return y
