"""Fourier transforms. The last axis of a signal holds its real part, and its imaginary part if it has one."""

from __future__ import annotations

import staticgraph.functions as F
from staticgraph.errors import FormatError, ShapeError
from staticgraph.functions.checks import one_axis
from staticgraph.importers.onnx.call import Call, Converter, counted
from staticgraph.ir.sizes import Dim, below, smaller
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import where
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import positions
from staticgraph.ops.shaping import move_axis, resized
from staticgraph.ops.slicing import narrow, pad


def _parts(x: Tensor) -> list[Tensor]:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"got shape {x.shape}, expected a signal with a last axis of 1 (real) or 2 (complex)")
    wide = widen(x)
    return [wide[..., 0], wide[..., 1] if x.shape[-1] == 2 else full(x.shape[:-1], 0, wide.dtype)]


def _with_length(x: Tensor, length: Dim) -> Tensor:
    """The last axis cut, or filled up with zeros."""
    last = x.ndim - 1
    return pad(narrow(x, last, 0, smaller(x.shape[last], length)), (0,) * x.ndim, resized(x.shape, last, length))


def _length(call: Call, name: str, given: Tensor | None, default: Dim) -> Dim:
    (length,) = counted(name, call.sizes(name, given) or [default], 1)
    if below(length, 1):
        raise ShapeError(f"got {name}={length}, expected at least 1")
    return length


def _forward(call: Call, x: Tensor, parts: list[Tensor]) -> Tensor:
    if call["onesided"] and x.shape[-1] == 2:
        raise FormatError("got a complex signal with onesided=1, expected a real one")
    y, length = F.stack(F.fft(parts), -1), parts[0].shape[-1]
    return narrow(y, y.ndim - 2, 0, length // 2 + 1) if call["onesided"] else y


def _real_inverse(parts: list[Tensor], length: Dim) -> Tensor:
    """The half of the spectrum that is left out is the conjugate of the other, so each inner bin counts twice."""
    twice = 2 * positions((length,), 0)
    inner, edge = (twice > 0) & (twice < length), twice <= length
    return F.ifft([where(inner, 2 * part, where(edge, part, 0)) for part in parts])[0][..., None]


def _dft(call: Call, x: Tensor, dft_length: Tensor | None = None, given: Tensor | None = None) -> Tensor:
    axis = one_axis("axis", counted("axis", call.ints("axis", given) or [-2], 1)[0], x.ndim)
    if axis == x.ndim - 1:
        raise ShapeError("got the last axis, which holds the real and imaginary parts; expected an axis of the signal")
    size, to_real = x.shape[axis], call["inverse"] and call["onesided"]
    if call["inverse"] and not to_real:  # The standard's example of it is further from exact than its own tolerance.
        raise FormatError("got inverse=1 with onesided=0, which is unsupported; F.ifft computes it")
    length = _length(call, "dft_length", dft_length, 2 * (size - 1) if to_real else size)
    parts = [_with_length(part, length) for part in _parts(move_axis(x, axis, x.ndim - 2))]
    y = _real_inverse(parts, length) if to_real else _forward(call, x, parts)
    return cast(move_axis(y, x.ndim - 2, axis), x.dtype)


def _stft(call: Call, x: Tensor, step: Tensor, window: Tensor | None = None, given: Tensor | None = None) -> Tensor:
    parts = _parts(x := x[..., None] if x.ndim == 2 else x)  # PyTorch leaves out the last axis of a real signal.
    size, hop = counted("sizes of the signal", x.shape, 3)[1], _length(call, "frame_step", step, 1)
    length = _length(call, "frame_length", given, size if window is None else window.size)
    if below(size - length, 0):
        raise ShapeError(f"got a signal of {size} samples, expected at least one frame of {length}")
    shape = ((size - length) // hop + 1, length)
    frames = [take(part, positions(shape, 0) * hop + positions(shape, 1), 1) for part in parts]
    if window is not None:
        frames = [part * widen(expect(window, (length,), "window")) for part in frames]
    return cast(_forward(call, x, frames), x.dtype)


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
