"""Discrete Fourier transforms along the last axis, of float32 or float64.

A long one expands into shorter ones, and a short one into matrix products, unless a backend has a kernel for it.
A complex operand is two operands. A complex result is ``(..., 2, n)``, with its real part first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import FLOAT64, INT64, DType
from staticgraph.ir.extents import highest, varies
from staticgraph.ir.sizes import Dim, Shape, Size, below, differ, smaller
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.leaves import as_tensor, positions
from staticgraph.ops.linalg import transposed
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import Concat, narrow, pad, split

MOST_RADIX = 64
MOST_DIRECT = 512  # A prime length, or one that varies, is one product up to here.


class Complex(NamedTuple):
    real: Tensor
    imag: Tensor

    @staticmethod
    def unstacked(x: Tensor) -> Complex:
        return Complex(*(reshape(part, (*x.shape[:-2], x.shape[-1])) for part in split(x, x.ndim - 2, (1, 1))))

    def stacked(self) -> Tensor:
        return Concat(self.real.ndim - 1)(*(reshape(x, (*x.shape[:-1], 1, x.shape[-1])) for x in self))

    def each(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def times(self, other: Complex) -> Complex:
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def swapped(self) -> Complex:
        return Complex(self.imag, self.real)

    def transformed(self, divides: bool = False) -> Complex:
        return Complex.unstacked(Fft(divides)(*self))

    def transformed_back(self, divides: bool = False) -> Complex:
        """With the parts exchanged before and after, the transform runs backwards."""
        return self.swapped().transformed(divides).swapped()


def with_length(x: Tensor, length: Dim) -> Tensor:
    """The last axis cut, or filled up with zeros."""
    kept = smaller(x.shape[-1], length)
    x = x if kept == x.shape[-1] else narrow(x, x.ndim - 1, 0, kept)
    return pad(x, (0,) * x.ndim, (*x.shape[:-1], length))


def fixed_length(length: Dim) -> int | None:
    """The number to plan for. None if one product is to serve all lengths."""
    if isinstance(length, Size) or (varies(length) and highest(length) <= MOST_DIRECT):
        return None
    return int(length)


def _roots(powers: Tensor, order: Dim, dtype: DType) -> Complex:
    """``exp(-2 pi i * powers / order)``."""
    period = as_tensor(order, "fft", FLOAT64)
    angles = apply("fmod", cast(powers, FLOAT64), period) * (-2 * math.pi) / period
    return Complex(cast(apply("cos", angles), dtype), cast(apply("sin", angles), dtype))


def _table(rows: Dim, columns: Dim, order: Dim, dtype: DType) -> Complex:
    return _roots(positions((rows, columns), 0) * positions((rows, columns), 1), order, dtype)


def _by_products(x: Complex) -> Complex:
    size = x.real.shape[-1]
    cos, sin = _table(size, size, size, x.real.dtype)
    return Complex(x.real @ cos - x.imag @ sin, x.real @ sin + x.imag @ cos)


def _by_factors(x: Complex, first: int, second: int) -> Complex:
    """Cooley and Tukey's algorithm."""
    stack: Shape = x.real.shape[:-1]
    columns = x.each(lambda part: transposed(reshape(part, (*stack, first, second)))).transformed()
    rows = columns.times(_table(second, first, first * second, x.real.dtype)).each(transposed).transformed()
    return rows.each(lambda part: reshape(transposed(part), x.real.shape))


def _by_convolution(x: Complex, size: int) -> Complex:
    """Bluestein's algorithm, for a prime length."""
    length = min(odd << ((2 * size - 2) // odd).bit_length() for odd in (1, 3, 5, 9, 15))
    places = positions((length,), 0)
    distances = where(places < size, places, length - places)
    chirp = _roots(places[:size] * places[:size], 2 * size, x.real.dtype)
    response = _roots(-distances * distances, 2 * size, x.real.dtype).transformed(divides=True)
    spectrum = x.times(chirp).each(lambda part: with_length(part, length)).transformed()
    return spectrum.times(response).transformed_back().each(lambda part: with_length(part, size)).times(chirp)


def _mirrored(length: Dim) -> Tensor:
    """For each bin of a real signal's spectrum, whether it also stands for one in the half that is left out."""
    twice = 2 * positions((length // 2 + 1,), 0)
    return (twice > 0) & (twice < as_tensor(length, "rfft", INT64))


@dataclass(frozen=True)
class Fourier(Op):
    kind = Kind.COMPOSITE
    divides: bool  # By the length.

    def length_of(self, x: Tensor) -> Dim:
        return x.shape[-1]


@dataclass(frozen=True)
class Fft(Fourier):
    def infer(self, real: Tensor, imag: Tensor) -> Spec:
        return Spec((*real.shape[:-1], 2, real.shape[-1]), real.dtype)

    def expand(self, real: Tensor, imag: Tensor) -> Tensor:
        x = Complex(real, imag)
        size = fixed_length(real.shape[-1])
        if size is None or size <= MOST_RADIX:
            y = _by_products(x)
        elif (factor := max(own for own in range(1, math.isqrt(size) + 1) if size % own == 0)) > 1:
            y = _by_factors(x, factor, size // factor)
        else:
            y = _by_products(x) if size <= MOST_DIRECT else _by_convolution(x, size)
        return (y.each(lambda part: part / real.shape[-1]) if self.divides else y).stacked()

    def gradient(self, gy: Tensor, y: Tensor, real: Tensor, imag: Tensor) -> Complex:
        return Complex.unstacked(gy).transformed_back(self.divides)


@dataclass(frozen=True)
class Rfft(Fourier):
    """The first ``n // 2 + 1`` bins of a real signal."""

    def infer(self, x: Tensor) -> Spec:
        if below(x.shape[-1], 1):
            raise ShapeError(f"rfft: got shape {x.shape}, expected at least one sample on the last axis")
        return Spec((*x.shape[:-1], 2, x.shape[-1] // 2 + 1), x.dtype)

    def expand(self, x: Tensor) -> Tensor:
        length = x.shape[-1]
        whole = Complex(x, full(x.shape, 0, x.dtype)).transformed(self.divides)
        real, imag = whole.each(lambda part: narrow(part, x.ndim - 1, 0, length // 2 + 1))
        return Complex(real, where(_mirrored(length), imag, 0)).stacked()

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        length = x.shape[-1]
        weights = where(_mirrored(length), full((), 0.5, x.dtype), 1)
        return (Irfft(self.divides, length)(*Complex.unstacked(gy).each(lambda part: part * weights)),)


@dataclass(frozen=True)
class Irfft(Fourier):
    """The real signal of ``length`` samples with those bins. It ignores the imaginary parts that must be zero."""

    length: Dim

    def length_of(self, x: Tensor) -> Dim:
        return self.length

    def infer(self, real: Tensor, imag: Tensor) -> Spec:
        if below(self.length, 1):
            raise ShapeError(f"irfft: got n={self.length}, expected at least 1")
        if differ(real.shape[-1], self.length // 2 + 1):
            raise ShapeError(f"irfft: got shape {real.shape} for n={self.length}, expected n // 2 + 1 bins")
        return Spec((*real.shape[:-1], self.length), real.dtype)

    def expand(self, real: Tensor, imag: Tensor) -> Tensor:
        mirrored = _mirrored(self.length)
        half = Complex(where(mirrored, 2 * real, real), where(mirrored, 2 * imag, 0))
        return half.each(lambda part: with_length(part, self.length)).transformed_back(self.divides).real

    def gradient(self, gy: Tensor, y: Tensor, real: Tensor, imag: Tensor) -> Complex:
        weights = where(_mirrored(self.length), full((), 2, y.dtype), 1)
        return Complex.unstacked(Rfft(self.divides)(gy)).each(lambda part: part * weights)
