"""Discrete Fourier transforms. A complex value is the pair ``(real, imaginary)``."""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.forms.padding import pad_with_elements
from staticgraph.forms.spectra import real_signal, real_spectrum, stft_frames
from staticgraph.functions.checks import Operand, floats, whole
from staticgraph.functions.products import weight
from staticgraph.ir.dtypes import DType
from staticgraph.ir.sizes import Dim, Size, as_dim, below, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import same_dtype
from staticgraph.ops.fourier import Complex
from staticgraph.ops.linalg import transposed
from staticgraph.ops.precision import in_full_precision

__all__ = ["fft", "ifft", "irfft", "rfft", "stft"]


def _signal(name: str, given: Operand) -> Tensor:
    x = floats(name, given)
    if not x.ndim:
        raise ShapeError(f"{name}: got a scalar, expected at least one axis")
    return x


def _parts(name: str, x: Sequence[Operand]) -> tuple[Complex, DType]:
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise DTypeError(f"{name}: got {type(x).__name__}, expected the pair (real, imaginary)")
    real, imag = same_dtype(name, x)
    imag = expect(imag, _signal(name, real).shape, f"{name}: the imaginary part")
    return Complex(widen(real), widen(imag)), real.dtype


def _pair(x: Complex, dtype: DType) -> tuple[Tensor, Tensor]:
    return cast(x.real, dtype), cast(x.imag, dtype)


@in_full_precision
def fft(x: Sequence[Operand]) -> tuple[Tensor, Tensor]:
    """The Fourier transform along the last axis, of and as the pair ``(real, imaginary)``.

    It takes n log n for any length. A length that is a named size takes several times as long as a fixed one, and in
    an ONNX file its square.

    >>> [run(part) for part in F.fft(([1.0, 2.0], [0.0, 1.0]))]
    [[3.0, -1.0], [1.0, -1.0]]
    """
    parts, dtype = _parts("fft", x)
    return _pair(parts.transformed(), dtype)


@in_full_precision
def ifft(x: Sequence[Operand]) -> tuple[Tensor, Tensor]:
    """The inverse of ``fft``.

    >>> [run(part) for part in F.ifft(([3.0, -1.0], [3.0, -1.0]))]
    [[1.0, 2.0], [1.0, 2.0]]
    """
    parts, dtype = _parts("ifft", x)
    return _pair(parts.transformed_back(divides=True), dtype)


@in_full_precision
def rfft(x: Operand) -> tuple[Tensor, Tensor]:
    """The first ``n // 2 + 1`` bins of the ``fft`` of a real ``(..., n)``, as the pair ``(real, imaginary)``.

    >>> [run(part) for part in F.rfft([1.0, 2.0, 3.0, 5.0])]
    [[11.0, -2.0, -3.0], [0.0, 3.0, 0.0]]
    """
    x = _signal("rfft", x)
    return _pair(real_spectrum(widen(x)), x.dtype)


@in_full_precision
def irfft(pair: Sequence[Operand], n: Dim | None = None) -> Tensor:
    """The inverse of ``rfft``: the real ``(..., n)`` with these bins. By default n is ``2 * (bins - 1)``.

    As in PyTorch, the bins are first cut or filled up with zeros to ``n // 2 + 1``.

    >>> run(F.irfft(([11.0, -2.0, -3.0], [0.0, 3.0, 0.0]), 4))
    [1.0, 2.0, 3.0, 5.0]
    """
    parts, dtype = _parts("irfft", pair)
    length = 2 * (parts.real.shape[-1] - 1) if n is None else as_dim(n, "irfft: n")
    if below(length, 1):
        raise ShapeError(f"irfft: got n={length}, expected at least 1")
    return cast(real_signal(parts, length), dtype)


def _window(given: Operand, x: Tensor, n_fft: int) -> Tensor:
    window = weight("stft", given, x)
    if window.ndim != 1 or below(n_fft, window.shape[0]):
        raise ShapeError(f"stft: got a window of shape {window.shape}, expected a vector of at most n_fft={n_fft}")
    return window


@in_full_precision
def stft(
    x: Operand, n_fft: int, hop: int, *, window: Operand | None = None, center: bool = True
) -> tuple[Tensor, Tensor]:
    """The ``rfft`` of frames of ``n_fft`` samples, ``hop`` apart, from ``(..., samples)`` to a pair of spectrograms.

    Each is ``(..., n_fft // 2 + 1, frames)``, as in ``torch.stft``. The samples may be a named size.
    A ``window`` multiplies each frame, and a shorter one lies in its middle. With ``center``, ``n_fft // 2`` samples
    are first reflected at each end, so that frame t is centred on sample ``t * hop``.

    >>> real, imaginary = F.stft(sg.input("x", ("batch", 16000)), 400, 160, window=np.hanning(400))
    >>> real.shape
    ('batch', 201, 101)
    """
    x = _signal("stft", x)
    n_fft, hop = whole("stft", "n_fft", n_fft), whole("stft", "hop", hop)
    if n_fft < 1 or hop < 1:
        raise ArgumentError(f"stft: got n_fft={n_fft} and hop={hop}, expected at least 1")
    least = n_fft // 2 + 1 if center else n_fft
    if below(x.shape[-1], least):
        raise ShapeError(f"stft: got {x.shape[-1]} samples for n_fft={n_fft}, expected at least {least}")
    if isinstance(x.shape[-1], Size):  # The same check, once the size is bound.
        enough = expect(
            x, (*x.shape[:-1], larger(x.shape[-1], least)), f"stft: with too few samples for n_fft={n_fft}, x"
        )
        x = expect(enough, x.shape, "stft: x")
    widths = (*(0,) * (x.ndim - 1), n_fft // 2 if center else 0)
    padded = pad_with_elements(widen(x), widths, widths, "reflect")
    frames = stft_frames(padded, n_fft, hop, None if window is None else _window(window, x, n_fft))
    return _pair(real_spectrum(frames).each(transposed), x.dtype)
