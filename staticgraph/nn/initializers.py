"""Chainer's initializers. Each fills an array in place, and serves as a layer's ``initialW``.

``sg.seed`` fixes what they draw, unless they are given an ``rng``. Weights have the shape ``(out, in, ...)``.
"""

from __future__ import annotations

import functools
import math
from typing import Any, ClassVar

import numpy as np

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.functions.checks import choice, number
from staticgraph.ir.dtypes import Array, as_dtype
from staticgraph.ops.random import generator

__all__ = [
    "Constant",
    "DownsamplingConvFilter",
    "GlorotNormal",
    "GlorotUniform",
    "HeNormal",
    "HeUniform",
    "Identity",
    "Initializer",
    "LeCunNormal",
    "LeCunUniform",
    "NaN",
    "Normal",
    "One",
    "Orthogonal",
    "Uniform",
    "UpsamplingDeconvFilter",
    "Zero",
    "generate_array",
]


class Initializer:
    """Subclasses write ``values``. ``dtype`` is what ``generate_array`` makes."""

    def __init__(self, dtype: Any = None) -> None:
        self.dtype = dtype

    def values(self, shape: tuple[int, ...]) -> Any:
        raise NotImplementedError

    def __call__(self, array: Array) -> None:
        values = self.values(array.shape)
        try:
            array[...] = values
        except ValueError:
            raise ShapeError(
                f"{type(self).__name__}: got values of {np.shape(values)}, expected {array.shape}"
            ) from None

    def _at_least(self, axes: int, shape: tuple[int, ...]) -> None:
        if len(shape) < axes:
            raise ShapeError(f"{type(self).__name__}: got weights of shape {shape}, expected at least {axes} axes")


def generate_array(initializer: Any, shape: Any, xp: Any = None, dtype: Any = None) -> Array:
    """A new array that ``initializer`` has filled. ``xp`` has no effect."""
    chosen = next(own for own in (getattr(initializer, "dtype", None), dtype, "float32") if own is not None)
    initializer(array := np.zeros(shape, as_dtype(chosen, "generate_array")))
    return array


class Constant(Initializer):
    """A number, or an array that broadcasts."""

    def __init__(self, fill_value: Any, dtype: Any = None) -> None:
        self.fill_value, self.dtype = fill_value, dtype

    def values(self, shape: tuple[int, ...]) -> Any:
        return self.fill_value


Zero = functools.partial(Constant, 0.0)
"""A ``Constant`` of zeros."""
One = functools.partial(Constant, 1.0)
"""A ``Constant`` of ones."""
NaN = functools.partial(Constant, math.nan)
"""A ``Constant`` of NaN, which shows where a weight is used before it is loaded."""


class _Scaled(Initializer):
    usual_scale: ClassVar[float] = 1.0

    def __init__(self, scale: float | None = None, dtype: Any = None, *, rng: Any = None) -> None:
        self.scale = self.usual_scale if scale is None else number(type(self).__name__, "scale", scale)
        self.dtype, self._rng = dtype, rng

    @property
    def rng(self) -> Any:
        return generator() if self._rng is None else self._rng


class Identity(_Scaled):
    """``scale`` times the identity matrix."""

    def values(self, shape: tuple[int, ...]) -> Any:
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ShapeError(f"Identity: got weights of shape {shape}, expected a square matrix")
        return self.scale * np.eye(shape[0])


class Normal(_Scaled):
    """With ``scale`` as the standard deviation."""

    usual_scale = 0.05

    def values(self, shape: tuple[int, ...]) -> Any:
        return self.scale * self.rng.standard_normal(shape)


class Uniform(_Scaled):
    """From ``-scale`` to ``scale``."""

    usual_scale = 0.05

    def values(self, shape: tuple[int, ...]) -> Any:
        return self.scale * self.rng.uniform(-1, 1, shape)


class _ByFan(_Scaled):
    """With a variance of ``scale ** 2`` over a weighted sum of the fan-in and the fan-out."""

    shares: tuple[float, float]
    is_uniform: ClassVar[bool] = False

    def values(self, shape: tuple[int, ...]) -> Any:
        self._at_least(2, shape)
        fan = math.prod(shape[2:]) * (self.shares[0] * shape[1] + self.shares[1] * shape[0])
        draws = self.rng.uniform(-(3**0.5), 3**0.5, shape) if self.is_uniform else self.rng.standard_normal(shape)
        return draws * (self.scale / math.sqrt(fan or 1))


class LeCunNormal(_ByFan):
    """A variance of ``scale ** 2 / fan_in``."""

    shares = (1, 0)


class GlorotNormal(_ByFan):
    """A variance of ``2 * scale ** 2 / (fan_in + fan_out)``."""

    shares = (0.5, 0.5)


class HeNormal(_ByFan):
    """A variance of ``2 * scale ** 2`` over the fan-in or the fan-out."""

    def __init__(self, scale: float = 1.0, dtype: Any = None, fan_option: str = "fan_in", *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)
        is_in = choice(type(self).__name__, "fan_option", fan_option, ("fan_in", "fan_out")) == "fan_in"
        self.shares = (0.5, 0) if is_in else (0, 0.5)


class LeCunUniform(LeCunNormal):
    """Uniform, with the variance of ``LeCunNormal``."""

    is_uniform = True


class GlorotUniform(GlorotNormal):
    """Uniform, with the variance of ``GlorotNormal``."""

    is_uniform = True


class HeUniform(HeNormal):
    """Uniform, with the variance of ``HeNormal``."""

    is_uniform = True


class Orthogonal(_Scaled):
    """Orthogonal rows of length ``scale``, with all axes but the first as one; or columns, if those are fewer.

    ``mode`` can require that the rows are at most (projection), at least (embedding) or just as many (basis).
    """

    def __init__(self, scale: float = 1.1, dtype: Any = None, mode: str = "auto", *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)
        self.mode = choice("Orthogonal", "mode", mode, ("auto", "projection", "embedding", "basis"))

    def values(self, shape: tuple[int, ...]) -> Any:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        if not {"projection": rows <= columns, "embedding": rows >= columns, "basis": rows == columns}.get(
            self.mode, True
        ):
            raise ShapeError(f"Orthogonal: got weights of shape {shape}, which mode={self.mode!r} rules out")
        q, r = np.linalg.qr(self.rng.standard_normal((max(rows, columns), min(rows, columns))))
        q = q * np.copysign(self.scale, np.diagonal(r))  # Or it would not be uniform over the rotations.
        return np.reshape(q if rows >= columns else q.T, shape)


class UpsamplingDeconvFilter(Initializer):
    """A deconvolution that interpolates each channel linearly, for a stride of half its size, rounded up."""

    def __init__(self, interpolation: str = "linear", dtype: Any = None) -> None:
        if interpolation != "linear":
            raise ArgumentError(f"{type(self).__name__}: got interpolation={interpolation!r}, expected 'linear'")
        self.dtype = dtype

    def _triangle(self, size: int) -> Array:
        return np.asarray(1 - abs(np.arange(size) - (size - 1) / 2) / ((size + 1) // 2))

    def values(self, shape: tuple[int, ...]) -> Any:
        self._at_least(3, shape)
        if shape[1] not in (1, shape[0]):
            raise ShapeError(f"{type(self).__name__}: got weights of shape {shape}, expected 1 or {shape[0]} on axis 1")
        channels = np.ones(shape[:2]) if shape[1] == 1 else np.eye(shape[0])
        return functools.reduce(np.multiply.outer, map(self._triangle, shape[2:]), channels)


class DownsamplingConvFilter(UpsamplingDeconvFilter):
    """The same filter with a sum of one, for a convolution."""

    def _triangle(self, size: int) -> Array:
        triangle = super()._triangle(size)
        return np.asarray(triangle / triangle.sum())
