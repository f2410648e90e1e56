"""The error function's family, and the gamma function's. They are formulas, so every backend and export has them."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from statistics import NormalDist

import numpy as np
from numpy.polynomial import Polynomial

from staticgraph.errors import ArgumentError
from staticgraph.functions.checks import Operand, floats, integers, widened
from staticgraph.ir.dtypes import FLOAT64, finfo
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import sum_over
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.formulas import WithGradient, fitted, polynomial
from staticgraph.ops.leaves import positions
from staticgraph.ops.shaping import reshape

__all__ = ["digamma", "erfc", "erfcinv", "erfcx", "erfinv", "lgamma", "log_ndtr", "ndtr", "ndtri", "polygamma", "zeta"]

ERF_SLOPE = 2 / math.sqrt(math.pi)  # At zero.
ROOT_HALF = math.sqrt(0.5)
TAIL_SCALE = 4  # x / (x + TAIL_SCALE) brings all of the positive x into a range that one polynomial covers.
MOST_ORDER = 8  # Of a polygamma function with a formula of its own.


def _tail_ratio(nearness: float) -> float:
    """``erfcx(x) / nearness``, where ``nearness`` is ``TAIL_SCALE / (x + TAIL_SCALE)``."""
    x = TAIL_SCALE / nearness - TAIL_SCALE
    if x < 1:
        return math.erfc(x) * math.exp(x * x) / nearness
    continued_fraction = functools.reduce(lambda rest, term: x + term / 2 / rest, range(400, 0, -1), x)
    return ERF_SLOPE / 2 / continued_fraction / nearness


def _scaled_tail(size: Tensor) -> Tensor:
    """``erfcx`` of what is not negative."""
    nearness = TAIL_SCALE / (size + TAIL_SCALE)
    return nearness * fitted(_tail_ratio, nearness, 0, 1)


def _bell(x: Tensor) -> Tensor:
    return apply("exp", -x * x)


def erfc(x: Operand) -> Tensor:
    """``1 - erf(x)``, with all its digits far from zero.

    >>> run(F.erfc([5.0]) * 1e12)
    [1.537]
    """

    def formula(x: Tensor) -> Tensor:
        tail = _bell(x) * _scaled_tail(abs(x))
        return WithGradient("erfc", lambda gy, y, x: gy * (_bell(x) * -ERF_SLOPE))(where(x < 0, 2 - tail, tail), x)

    return widened("erfc", formula, x)


def erfcx(x: Operand) -> Tensor:
    """``exp(x * x) * erfc(x)``, without overflow for large x.

    >>> run(F.erfcx([100.0]) * 100)
    [0.564]
    """

    def slope(gy: Tensor, y: Tensor, x: Tensor) -> Tensor:
        edge, terms = (8, 20) if x.dtype == FLOAT64 else (4, 12)
        inverse = -0.5 / apply("maximum", x, edge) ** 2  # From the edge on the difference cancels, so it is a series.
        series = polynomial(inverse, [0, *np.cumprod(np.arange(1.0, 2 * terms, 2))])
        return gy * where(x > edge, series * ERF_SLOPE, 2 * x * y - ERF_SLOPE)

    def formula(x: Tensor) -> Tensor:
        tail, negative = _scaled_tail(abs(x)), apply("minimum", x, 0)
        return WithGradient("erfcx", slope)(where(x < 0, 2 * apply("exp", negative * negative) - tail, tail), x)

    return widened("erfcx", formula, x)


def ndtr(x: Operand) -> Tensor:
    """The distribution function of the standard normal distribution.

    >>> run(F.ndtr([0.0, 1.96]))
    [0.5, 0.975]
    """
    return widened("ndtr", lambda x: 0.5 * erfc(x * -ROOT_HALF), x)


def log_ndtr(x: Operand) -> Tensor:
    """``log(ndtr(x))``, without underflow.

    >>> run(F.log_ndtr([-40.0]))
    [-804.608]
    """

    def slope(gy: Tensor, y: Tensor, x: Tensor) -> Tensor:
        left, right = where(x < 0, x, 0) * -ROOT_HALF, where(x < 0, 0, x) * -ROOT_HALF
        return gy * (ERF_SLOPE * ROOT_HALF) * where(x < 0, 1 / erfcx(left), _bell(right) / erfc(right))

    def formula(x: Tensor) -> Tensor:
        half, exponent = 0.5 * _scaled_tail(abs(x) * ROOT_HALF), x * (x * -0.5)
        value = where(x < 0, apply("log", half) + exponent, apply("log1p", -half * apply("exp", exponent)))
        return WithGradient("log_ndtr", slope)(value, x)

    return widened("log_ndtr", formula, x)


def _inverse_ratio(depth: float) -> float:
    """``erfinv(x) / x``, where ``depth`` is ``sqrt(-log(1 - x * x))``."""
    rest = math.exp(-depth * depth) / (1 + math.sqrt(-math.expm1(-depth * depth)))
    return -NormalDist().inv_cdf(rest / 2) * ROOT_HALF / (1 - rest)


def _inverse_erf(x: Tensor, gap: Tensor, least_gap: float) -> Tensor:
    """``gap`` is ``1 - x * x``, which the caller knows more exactly."""
    edges = (0, 2.2, 4.1, 10.2, 26.6)
    needed = 1 + sum(edge < math.sqrt(-math.log(least_gap)) for edge in edges)
    depth = apply("sqrt", apply("relu", -apply("log", gap)))
    return x * where(apply("equal", gap, 0), math.inf, fitted(_inverse_ratio, depth, *edges[:needed]))


def erfinv(x: Operand) -> Tensor:
    """The inverse of ``erf``.

    >>> run(F.erfinv([-0.5, 1.0]))
    [-0.477, inf]
    """
    rule = WithGradient("erfinv", lambda gy, y, x: gy * (apply("exp", y * y) / ERF_SLOPE))
    return widened("erfinv", lambda x: rule(_inverse_erf(x, (1 - x) * (1 + x), float(finfo(x.dtype).eps)), x), x)


def erfcinv(x: Operand) -> Tensor:
    """The inverse of ``erfc``.

    >>> run(F.erfcinv([1e-20]))
    [6.602]
    """
    rule = WithGradient("erfcinv", lambda gy, y, x: gy * (apply("exp", y * y) / -ERF_SLOPE))
    return widened("erfcinv", lambda x: rule(_inverse_erf(1 - x, x * (2 - x), float(finfo(x.dtype).tiny)), x), x)


def ndtri(x: Operand) -> Tensor:
    """The inverse of ``ndtr``.

    >>> run(F.ndtri([0.975]))
    [1.96]
    """
    return widened("ndtri", lambda x: erfcinv(2 * x) * -math.sqrt(2), x)


@functools.cache
def _bernoulli(n: int) -> Fraction:
    return Fraction(1) if n == 0 else -sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n)) / Fraction(n + 1)


def _stirling(x: Tensor, order: int) -> Tensor:
    """The asymptotic series of ``lgamma`` at order -1, and of its derivatives, less a power of x."""
    evens = range(2, 20 if x.dtype == FLOAT64 else 12, 2)
    terms = (float(_bernoulli(k) * math.factorial(k + order - 1) / math.factorial(k)) for k in evens)
    return polynomial(1 / x / x, terms)


def _offset(x: Tensor) -> Tensor:
    """From the nearest whole number, where x needs the reflection formula."""
    return where(x > 0, 0.25, x - apply("rint", x))


def _lgamma_ratio(x: float) -> float:
    return math.lgamma(x) / ((x - 1) * (x - 2))


def _sine_ratio(square: float) -> float:
    return math.sin(math.pi * math.sqrt(square)) / (math.pi * math.sqrt(square))


def _cotangent_ratio(square: float) -> float:
    return math.sqrt(square) / math.tan(math.pi * math.sqrt(square))


def lgamma(x: Operand) -> Tensor:
    """The logarithm of the size of the gamma function.

    >>> run(F.exp(F.lgamma([5.0, -0.5])))
    [24.0, 3.545]
    """

    def formula(x: Tensor) -> Tensor:
        edges = (1, 3, 8) if x.dtype == FLOAT64 else (1, 3)
        # Below 1 it follows from the value at 1 + |x|: by the recurrence, or at and below 0 by the reflection.
        z = where(x < 1, 1 + abs(x), x)
        offset = _offset(x)
        divisor = where(x > 0, apply("minimum", x, 1), abs(offset) * fitted(_sine_ratio, offset * offset, 0, 0.25))
        near = apply("minimum", z, edges[-1])
        small = (near - 1) * (near - 2) * fitted(_lgamma_ratio, near, *edges)
        large = (z - 0.5) * (apply("log", z) - 1) + (0.5 * math.log(2 * math.pi) - 0.5) + _stirling(z, -1) / z
        shifted = where(z < edges[-1], small, large)
        value = where(x > 0, shifted, -shifted) - apply("log", divisor)
        return WithGradient("lgamma", lambda gy, y, x: gy * digamma(x))(value, x)

    return widened("lgamma", formula, x)


def digamma(x: Operand) -> Tensor:
    """The derivative of ``lgamma``.

    >>> run(F.digamma([1.0]))
    [-0.577]
    """
    return widened("digamma", functools.partial(_polygamma, 0), x)


def _polygamma(n: int, x: Tensor) -> Tensor:
    """The recurrence takes the argument up to where the series holds."""
    if n > MOST_ORDER:
        return zeta(n + 1, x) * float(math.factorial(n) if n % 2 else -math.factorial(n))

    def raised(value: Tensor, exponent: int) -> Tensor:
        return functools.reduce(Tensor.__mul__, [value] * exponent)

    z, steps = where(x > 0, x, 1 - x), n + (8 if x.dtype == FLOAT64 else 3)
    passed = functools.reduce(Tensor.__add__, (raised(1 / (z + step), n + 1) for step in range(steps)))
    far = z + steps
    first = raised(1 / far, n) * math.factorial(n - 1) if n else -apply("log", far)
    size = (
        first + raised(1 / far, n + 1) * (math.factorial(n) / 2 + _stirling(far, n) / far) + passed * math.factorial(n)
    )
    of_cotangent = Polynomial([0, math.pi])  # The n-th derivative of pi * cot(pi * x).
    for _ in range(n):
        of_cotangent = of_cotangent.deriv() * Polynomial([-math.pi, 0, -math.pi])
    offset = _offset(x)
    reflection = polynomial(fitted(_cotangent_ratio, offset * offset, 0, 0.25) / offset, of_cotangent.coef)
    value = where(x > 0, size if n % 2 else -size, -size - reflection)
    value = where(apply("equal", offset, 0), math.inf if n % 2 else -math.inf, value)
    return WithGradient("polygamma" if n else "digamma", lambda gy, y, x: gy * _polygamma(n + 1, x))(value, x)


def polygamma(n: Operand, x: Operand) -> Tensor:
    """The n-th derivative of ``digamma``. ``n`` is an int, or integers that broadcast with x.

    >>> run(F.polygamma(1, [1.0]))
    [1.645]
    """
    if isinstance(n, int | np.integer):
        if not 0 <= n <= 170:
            raise ArgumentError(f"polygamma: got n={n}, expected 0 to 170")
        return widened("polygamma", functools.partial(_polygamma, int(n)), x)
    x = floats("polygamma", x)
    wide = widen(x)
    order = cast(integers("polygamma", n, "n"), wide.dtype)
    is_first = apply("equal", order, 0)
    exponent = where(is_first, 2, order + 1)
    size = apply("rint", apply("exp", lgamma(cast(exponent, FLOAT64))))
    others = cast(size, wide.dtype) * (1 - 2 * apply("fmod", exponent, 2)) * zeta(exponent, wide)
    return cast(where(is_first, digamma(wide), others), x.dtype)


def _hurwitz(s: Tensor, q: Tensor) -> Tensor:
    """For q above 0: the first terms, and the rest by the Euler-Maclaurin formula."""
    steps, corrections = (9, 12) if q.dtype == FLOAT64 else (4, 5)
    shape = (steps, *(s + q).shape)
    passed = reshape(sum_over(apply("exp", -s * apply("log", q + positions(shape, 0, q.dtype))), (0,)), shape[1:])
    far = q + steps
    term = last = apply("exp", -s * apply("log", far))
    total = passed + last * (far / (s - 1) + 0.5)
    for k in range(2, 2 * corrections + 2, 2):
        term = term * (s / far) if k == 2 else term * ((s + (k - 3)) / far) * ((s + (k - 2)) / far)
        total = total + term * float(_bernoulli(k) / math.factorial(k))
    return total


def zeta(x: Operand, q: Operand) -> Tensor:
    """The Hurwitz zeta function: the sum of ``(q + k) ** -x`` over all k from 0, for x above 1. The operands broadcast.

    >>> run(F.zeta(2.0, [1.0]))
    [1.645]
    """

    def formula(s: Tensor, q: Tensor) -> Tensor:
        fraction = where(q > 0, 0.5, q - apply("floor", q))
        at_pole = apply("equal", fraction, 0) | apply("equal", s, 1)
        fraction, parity = where(at_pole, 0.5, fraction), apply("fmod", s, 2)
        # Below zero, the terms up to the first positive one are those of a positive q, with a sign.
        negative_terms = _hurwitz(s, 1 - fraction) - _hurwitz(s, where(q > 0, 0.5, 1 - q))
        value = _hurwitz(s, where(q > 0, q, fraction)) + where(
            q > 0, 0, where(parity > 0, -negative_terms, negative_terms)
        )
        is_defined = (s > 1) & ((q > 0) | ((q <= 0) & apply("equal", s, apply("floor", s))))
        return where(at_pole & (s >= 1), math.inf, where(is_defined, value, math.nan))

    return widened("zeta", formula, x, q)
