"""Discrete Fourier transforms along the last axis, of float32 or float64.

A long one expands into shorter ones, and a short one into matrix products, unless a backend has a kernel for it.
A complex operand is two operands. A complex result is ``(..., 2, n)``, with its real part first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import FLOAT64, INT64, Array, DType
from staticgraph.ir.extents import highest, varies
from staticgraph.ir.sizes import Dim, Size, below, differ, smaller
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import as_tensor, constant, positions
from staticgraph.ops.linalg import transposed
from staticgraph.ops.shaping import reshape, resized
from staticgraph.ops.slicing import Concat, Slice, narrow, pad, split

MOST_RADIX = 64
MOST_DIRECT = 512  # A prime length is one product up to here.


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


def is_fixed(length: Dim) -> bool:
    return not isinstance(length, Size) and not varies(length)


def roots(powers: Array, order: int) -> Array:
    """``exp(-2 pi i * powers / order)``."""
    return np.asarray(np.exp(-2j * np.pi * (powers % order) / order))


def convolution_lengths(size: int) -> list[int]:
    """Some with only small factors, that are long enough for Bluestein's algorithm."""
    return [odd << ((2 * size - 2) // odd).bit_length() for odd in (1, 3, 5, 9, 15, 25)]


def chirp_and_response(size: int, length: int) -> tuple[Array, Array]:
    """For Bluestein's algorithm, which has a cyclic convolution of ``length`` between two products with the chirp."""
    places = np.arange(length)
    distances = np.minimum(places, length - places)
    return roots(places[:size] ** 2, 2 * size), np.fft.fft(roots(-(distances**2), 2 * size)) / length


def _as_constant(values: Array, dtype: DType) -> Complex:
    return Complex(constant(values.real.astype(dtype)), constant(values.imag.astype(dtype)))


def _twiddles(rows: int, columns: int, order: int, dtype: DType) -> Complex:
    return _as_constant(roots(np.outer(np.arange(rows), np.arange(columns)), order), dtype)


def _computed_roots(powers: Tensor, order: Dim, dtype: DType) -> Complex:
    """``roots`` in the graph, for an order that may vary. The powers are whole numbers in float64."""
    period = as_tensor(order, "fft", FLOAT64)
    angles = cast((powers - apply("rint", powers / period) * period) * (-2 * math.pi) / period, dtype)
    return Complex(apply("cos", angles), apply("sin", angles))


def _by_products(x: Complex) -> Complex:
    size = x.real.shape[-1]
    powers = positions((size, size), 0, FLOAT64) * positions((size, size), 1, FLOAT64)
    cos, sin = _computed_roots(powers, size, FLOAT64).each(lambda part: cast(part, x.real.dtype))
    return Complex(x.real @ cos - x.imag @ sin, x.real @ sin + x.imag @ cos)


def _factors(length: Dim) -> tuple[int, int] | None:
    """The most equal two, unless the length is short, prime or not fixed."""
    if not is_fixed(length) or (size := int(length)) <= MOST_RADIX:
        return None
    factor = max(own for own in range(1, math.isqrt(size) + 1) if size % own == 0)
    return None if factor == 1 else (size // factor, factor)


def _as_rows(x: Tensor, rows: int, columns: int) -> Tensor:
    """The last axis as a matrix, and that transposed."""
    return transposed(reshape(x, (*x.shape[:-1], rows, columns)))


def _as_vector(x: Tensor) -> Tensor:
    """The inverse of ``_as_rows``."""
    return reshape(transposed(x), (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _backwards(x: Tensor, axis: int, start: int, count: int) -> Tensor:
    axis %= x.ndim
    steps = tuple(-1 if other == axis else 1 for other in range(x.ndim))
    return Slice(resized((0,) * x.ndim, axis, start), steps, resized(x.shape, axis, count))(x)


def _with_mirror_images(x: Complex, images: Complex, axis: int) -> Complex:
    join = Concat(axis % x.real.ndim)
    return Complex(join(x.real, images.real), join(x.imag, -images.imag))


def _second_stage(columns: Complex, length: int, divides: bool) -> Complex:
    """Of Cooley and Tukey's algorithm. Element ``[i, j]`` is then bin ``i + j * first``, for the first factor."""
    second, bins = columns.real.dims[-2:]
    rows = columns.times(_twiddles(second, bins, length, columns.real.dtype)).each(transposed)
    return rows.transformed(divides)


def _by_factors(x: Complex, first: int, second: int, divides: bool) -> Complex:
    columns = x.each(lambda part: _as_rows(part, first, second)).transformed(divides)
    return _second_stage(columns, first * second, divides).each(_as_vector)


def _from_real_by_factors(x: Tensor, first: int, second: int, divides: bool) -> Complex:
    """The first stage is real, so it gives half the rows. The others are their conjugates, with both axes backwards."""
    columns = Complex.unstacked(Rfft(divides)(_as_rows(x, first, second)))
    rows = _second_stage(columns, first * second, divides).each(transposed)
    kept, missing = second // 2 + 1, (first - 1) // 2
    low = rows.each(lambda part: narrow(part, part.ndim - 2, 0, kept))
    images = rows.each(lambda part: _backwards(_backwards(part, -2, second - 1, kept), -1, missing, missing))
    flat = _with_mirror_images(low, images, -1).each(lambda part: reshape(part, (*x.shape[:-1], kept * first)))
    return flat.each(lambda part: with_length(part, first * second // 2 + 1))


def _to_real_by_factors(half: Complex, first: int, second: int, divides: bool) -> Tensor:
    """The same steps in reverse."""
    length, bins = first * second, first // 2 + 1
    missing = (length - 1) // 2
    whole = _with_mirror_images(half, half.each(lambda part: _backwards(part, -1, missing, missing)), -1)
    rows = whole.each(lambda part: narrow(_as_rows(part, second, first), part.ndim - 1, 0, bins))
    columns = rows.transformed_back(divides).each(transposed).times(_twiddles(second, bins, -length, half.real.dtype))
    return _as_vector(Irfft(divides, first)(*columns))


def _computed_chirp_and_response(size: int, length: int, dtype: DType) -> tuple[Complex, Complex]:
    """``chirp_and_response`` in the graph."""
    samples = positions((size,), 0, FLOAT64)
    chirp = _computed_roots(samples * samples, 2 * size, dtype)
    places = positions((length,), 0)
    # No result depends on the greater distances.
    distances = apply("minimum", apply("minimum", places, length - places), as_tensor(size - 1, "fft", INT64))
    real, imag = chirp.each(lambda part: take(part, distances, 0))
    return chirp, Complex(real, -imag).transformed(divides=True)


def _by_convolution(x: Complex) -> Complex:
    """For a prime length, and for a range of lengths, which then share one plan."""
    size, dtype = x.real.dims[-1], x.real.dtype
    length = min(convolution_lengths(highest(size)))
    if varies(size):
        chirp, response = _computed_chirp_and_response(size, length, dtype)
    else:
        chirp, response = (_as_constant(values, dtype) for values in chirp_and_response(size, length))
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
        if factors := _factors(real.shape[-1]):
            return _by_factors(x, *factors, self.divides).stacked()
        size = real.shape[-1]
        is_direct = isinstance(size, Size) or highest(size) <= (MOST_RADIX if varies(size) else MOST_DIRECT)
        y = _by_products(x) if is_direct else _by_convolution(x)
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
        if factors := _factors(length):
            real, imag = _from_real_by_factors(x, *factors, self.divides)
        else:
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
        if factors := _factors(self.length):
            return _to_real_by_factors(Complex(real, where(mirrored, imag, 0)), *factors, self.divides)
        half = Complex(where(mirrored, 2 * real, real), where(mirrored, 2 * imag, 0))
        return half.each(lambda part: with_length(part, self.length)).transformed_back(self.divides).real

    def gradient(self, gy: Tensor, y: Tensor, real: Tensor, imag: Tensor) -> Complex:
        weights = where(_mirrored(self.length), full((), 2, y.dtype), 1)
        return Complex.unstacked(Rfft(self.divides)(gy)).each(lambda part: part * weights)
