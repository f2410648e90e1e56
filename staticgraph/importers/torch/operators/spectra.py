"""Fourier transforms. PyTorch writes all of ``torch.fft`` with the three here."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import staticgraph.functions as F
from staticgraph.forms.spectra import real_signal, real_spectrum, stft_frames
from staticgraph.importers.torch.operators.table import COMPLEX_CONVERTERS, Call, add_rows, converts, in_dtype, require
from staticgraph.ir.dtypes import FLOAT64
from staticgraph.ir.sizes import Dim, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast
from staticgraph.ops.fourier import Complex
from staticgraph.ops.leaves import positions
from staticgraph.ops.linalg import transposed
from staticgraph.ops.shaping import move_axis

BY_ROOT, BY_COUNT = 1, 2  # ATen's codes for what a transform is divided by.


def _to_the_end(x: Tensor, dim: int) -> Tensor:
    return move_axis(x, dim % x.ndim, x.ndim - 1)


def _back(x: Tensor, dim: int) -> Tensor:
    return move_axis(x, x.ndim - 1, dim % x.ndim)


def _normalized(x: Tensor, normalization: int, shape: Sequence[Dim], dims: Sequence[int]) -> Tensor:
    """The transforms themselves divide by the count."""
    if normalization != BY_ROOT:
        return x
    return x * cast(1 / F.sqrt(in_dtype(product(shape[dim] for dim in dims), FLOAT64)), x.dtype)


def _along(z: Complex, dims: Sequence[int], divides: bool, forward: bool) -> Complex:
    transform = Complex.transformed if forward else Complex.transformed_back
    for dim in dims:
        moved = Complex(*(_to_the_end(part, dim) for part in z))
        z = Complex(*(_back(part, dim) for part in transform(moved, divides)))
    return z


def _complex(call: Call, z: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    y = _along(z, dims, normalization == BY_COUNT, forward)
    return y.each(lambda part: _normalized(part, normalization, call.shape, dims))


def _from_real(call: Call, x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    if not onesided:
        return _complex(call, Complex(x, full(x.shape, 0, x.dtype)), dims, normalization, True)
    divides = normalization == BY_COUNT
    half = real_spectrum(_to_the_end(x, dims[-1]), divides).each(lambda part: _back(part, dims[-1]))
    return _along(half, dims[:-1], divides, True).each(lambda part: _normalized(part, normalization, x.shape, dims))


def _to_real(call: Call, z: Complex, dims: Sequence[int], normalization: int, length: Dim) -> Tensor:
    divides = normalization == BY_COUNT
    half = _along(z, dims[:-1], divides, False).each(lambda part: _to_the_end(part, dims[-1]))
    return _normalized(_back(real_signal(half, length, divides), dims[-1]), normalization, call.shape, dims)


def _frequencies(is_whole: bool, call: Call, length: Dim, spacing: Any, *rest: Any) -> Tensor:
    bins, count = positions(call.shape, 0, FLOAT64), in_dtype(length, FLOAT64)
    if is_whole:
        bins = F.where(2 * bins < count, bins, bins - count)
    return bins / (count * in_dtype(spacing, FLOAT64))


@converts("stft")
def _stft(
    call: Call,
    x: Any,
    n_fft: int,
    hop: int | None,
    window_length: int | None,
    window: Any,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None = None,
) -> Complex | Tensor:
    """``torch.stft`` has padded the signal already."""
    require(isinstance(x, Tensor) and not isinstance(window, Complex), "a complex signal or window")
    require(not align_to_window, "align_to_window")
    if window is None and window_length not in (None, n_fft):
        window = full((window_length or n_fft,), 1, x.dtype)
    frames = stft_frames(
        call.promoted(x), n_fft, hop or n_fft // 4, window if window is None else call.promoted(window)
    )
    y = _from_real(call, frames, [-1], 0, onesided is not False).each(transposed)
    if normalized:
        y = y.each(lambda part: part * (1 / math.sqrt(n_fft)))
    return y if return_complex else F.stack(list(y), -1)


COMPLEX_CONVERTERS.update({"_fft_c2c": _complex, "_fft_r2c": _from_real, "_fft_c2r": _to_real, "stft": _stft})
add_rows({"fft_fftfreq": functools.partial(_frequencies, True), "fft_rfftfreq": functools.partial(_frequencies, False)})
