"""Fourier transforms. The last axis of a signal holds its real part, and its imaginary part if it has one."""

from __future__ import annotations

import staticgraph.functions as F
from staticgraph.errors import FormatError, ShapeError
from staticgraph.forms.spectra import frames_of
from staticgraph.functions.checks import one_axis
from staticgraph.importers.onnx.call import Call, Converter, counted
from staticgraph.ir.sizes import Dim, below
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.fourier import with_length
from staticgraph.ops.shaping import move_axis


def _parts(x: Tensor) -> list[Tensor]:
    """The real part, and the imaginary one if there is one."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"got shape {x.shape}, expected a signal with a last axis of 1 (real) or 2 (complex)")
    return [widen(x)[..., part] for part in range(x.dims[-1])]


def _complex(parts: list[Tensor]) -> list[Tensor]:
    return parts if len(parts) == 2 else [parts[0], full(parts[0].shape, 0, parts[0].dtype)]


def _length(call: Call, name: str, given: Tensor | None, default: Dim) -> Dim:
    (length,) = counted(name, call.sizes(name, given) or [default], 1)
    if below(length, 1):
        raise ShapeError(f"got {name}={length}, expected at least 1")
    return length


def _forward(call: Call, parts: list[Tensor]) -> Tensor:
    if call["onesided"] and len(parts) == 2:
        raise FormatError("got a complex signal with onesided=1, expected a real one")
    return F.stack(F.rfft(parts[0]) if call["onesided"] else F.fft(_complex(parts)), -1)


def _dft(call: Call, x: Tensor, dft_length: Tensor | None = None, given: Tensor | None = None) -> Tensor:
    axis = one_axis("axis", counted("axis", call.ints("axis", given) or [-2], 1)[0], x.ndim)
    if axis == x.ndim - 1:
        raise ShapeError("got the last axis, which holds the real and imaginary parts; expected an axis of the signal")
    size, to_real = x.shape[axis], call["inverse"] and call["onesided"]
    if call["inverse"] and not to_real:  # The standard's example of it is further from exact than its own tolerance.
        raise FormatError("got inverse=1 with onesided=0, which is unsupported; F.ifft computes it")
    length = _length(call, "dft_length", dft_length, 2 * (size - 1) if to_real else size)
    parts = _parts(move_axis(x, axis, x.ndim - 2))
    if to_real:
        y = F.irfft(_complex(parts), length)[..., None]
    else:
        y = _forward(call, [with_length(part, length) for part in parts])
    return cast(move_axis(y, x.ndim - 2, axis), x.dtype)


def _stft(call: Call, x: Tensor, step: Tensor, window: Tensor | None = None, given: Tensor | None = None) -> Tensor:
    parts = _parts(x := x[..., None] if x.ndim == 2 else x)  # PyTorch leaves out the last axis of a real signal.
    size, hop = counted("sizes of the signal", x.shape, 3)[1], _length(call, "frame_step", step, 1)
    length = _length(call, "frame_length", given, size if window is None else window.size)
    if below(size - length, 0):
        raise ShapeError(f"got a signal of {size} samples, expected at least one frame of {length}")
    frames = [frames_of(part, length, hop) for part in parts]
    if window is not None:
        frames = [part * widen(expect(window, (length,), "window")) for part in frames]
    return cast(_forward(call, frames), x.dtype)


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
