"""The discrete Fourier transform, as small matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from staticgraph.errors import DTypeError, ShapeError
from staticgraph.forms.arithmetic import quotient_and_remainder
from staticgraph.functions.checks import Operand
from staticgraph.ir.dtypes import FLOAT64, DType
from staticgraph.ir.sizes import Dim, Shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import apply, same_dtype, where
from staticgraph.ops.leaves import positions
from staticgraph.ops.precision import in_full_precision
from staticgraph.ops.shaping import move_axis, reshape, resized
from staticgraph.ops.slicing import pad

__all__ = ["fft", "ifft"]

MOST_RADIX = 64
MOST_DIRECT = 512  # A length with no small factor is one product up to here.


class _Complex(NamedTuple):
    real: Tensor
    imag: Tensor

    def times(self, other: _Complex) -> _Complex:
        return _Complex(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )

    def swapped(self) -> _Complex:
        """With the parts exchanged before and after, the transform runs backwards."""
        return _Complex(self.imag, self.real)

    def regrouped(self, count: int, sizes: Shape) -> _Complex:
        """The last ``count`` axes as ``sizes``."""
        return _Complex(*(reshape(x, (*x.shape[:-count], *sizes)) for x in self))

    def turned(self) -> _Complex:
        return _Complex(*(move_axis(x, x.ndim - 2, x.ndim - 1) for x in self))


def _roots(powers: Tensor, order: Dim, dtype: DType) -> _Complex:
    """``exp(-2 pi i * powers / order)``."""
    angles = cast(quotient_and_remainder(powers, order)[1], FLOAT64) * (-2 * math.pi) / order
    return _Complex(cast(apply("cos", angles), dtype), cast(apply("sin", angles), dtype))


def _table(rows: Dim, columns: Dim, order: Dim, dtype: DType) -> _Complex:
    return _roots(positions((rows, columns), 0) * positions((rows, columns), 1), order, dtype)


def _by_convolution(x: _Complex, size: int) -> _Complex:
    """Bluestein's algorithm, for a length with no small factor."""
    length, dtype, rank = 1 << (2 * size - 2).bit_length(), x.real.dtype, x.real.ndim
    places = positions((length,), 0)
    distances = where(places < size, places, length - places)
    chirp, kernel = (
        _roots(places[:size] * places[:size], 2 * size, dtype),
        _roots(-distances * distances, 2 * size, dtype),
    )
    padded = _Complex(*(pad(part, (0,) * rank, resized(part.shape, rank - 1, length)) for part in x.times(chirp)))
    convolved = _transform(_transform(padded).times(_transform(kernel)).swapped()).swapped()
    return _Complex(*(part[..., :size] / length for part in convolved)).times(chirp)


def _transform(x: _Complex) -> _Complex:
    size, dtype = x.real.shape[-1], x.real.dtype
    if isinstance(size, int) and size > MOST_RADIX:
        radix = max(factor for factor in range(1, min(MOST_RADIX, math.isqrt(size)) + 1) if size % factor == 0)
        if radix > 1:  # Cooley-Tukey.
            rest = size // radix
            columns = _transform(x.regrouped(1, (radix, rest)).turned()).times(_table(rest, radix, size, dtype))
            return _transform(columns.turned()).turned().regrouped(2, (size,))
        if size > MOST_DIRECT:
            return _by_convolution(x, size)
    cos, sin = _table(size, size, size, dtype)
    return _Complex(x.real @ cos - x.imag @ sin, x.real @ sin + x.imag @ cos)


def _parts(name: str, x: Sequence[Operand]) -> tuple[_Complex, DType]:
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise DTypeError(f"{name}: got {type(x).__name__}, expected the pair (real, imaginary)")
    real, imag = same_dtype(name, x)
    if not real.ndim:
        raise ShapeError(f"{name}: got scalars, expected at least one axis")
    return _Complex(widen(real), widen(expect(imag, real.shape, f"{name}: the imaginary part"))), real.dtype


@in_full_precision
def fft(x: Sequence[Operand]) -> tuple[Tensor, Tensor]:
    """The Fourier transform along the last axis, of and as the pair ``(real, imaginary)``.

    A length that is a named size costs its square.

    >>> [run(part) for part in F.fft(([1.0, 2.0], [0.0, 1.0]))]
    [[3.0, -1.0], [1.0, -1.0]]
    """
    parts, dtype = _parts("fft", x)
    real, imag = _transform(parts)
    return cast(real, dtype), cast(imag, dtype)


@in_full_precision
def ifft(x: Sequence[Operand]) -> tuple[Tensor, Tensor]:
    """The inverse of ``fft``.

    >>> [run(part) for part in F.ifft(([3.0, -1.0], [3.0, -1.0]))]
    [[1.0, 2.0], [1.0, 2.0]]
    """
    parts, dtype = _parts("ifft", x)
    imag, real = _transform(parts.swapped())
    return cast(real / real.shape[-1], dtype), cast(imag / real.shape[-1], dtype)
