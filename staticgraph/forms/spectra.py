"""Spectra of real signals, and the overlapping frames of a signal."""

from __future__ import annotations

from staticgraph.forms.windows import sliding
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.formulas import with_gradient_of
from staticgraph.ops.fourier import Complex, Irfft, Rfft, with_length
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import positions
from staticgraph.ops.patches import Unfold
from staticgraph.ops.shaping import move_axis, reshape
from staticgraph.ops.slicing import pad


def real_spectrum(x: Tensor, divides: bool = False) -> Complex:
    return Complex.unstacked(Rfft(divides)(x))


def real_signal(spectrum: Complex, length: Dim, divides: bool = True) -> Tensor:
    """Bins are cut, or filled up with zeros, to those that ``length`` samples have."""
    return Irfft(divides, length)(*spectrum.each(lambda part: with_length(part, length // 2 + 1)))


def _windows(x: Tensor, axis: int, length: int, step: int) -> Tensor:
    """A view that has ``(windows, length)`` in place of the axis."""
    window = sliding((x.shape[axis],), (length,), (step,), (0,), (0,), (1,))
    return move_axis(Unfold(window, axis)(x), axis, axis + 1)


def frames_of(x: Tensor, length: Dim, hop: Dim) -> Tensor:
    """From ``(..., samples)`` to ``(..., frames, length)``. There must be at least one frame."""
    stack = x.shape[:-1]
    if not isinstance(length, int) or not isinstance(hop, int):
        shape = ((x.shape[-1] - length) // hop + 1, length)
        return take(x, positions(shape, 0) * hop + positions(shape, 1), len(stack))
    frames = _windows(x, len(stack), length, hop)
    # As windows over whole hops, they have a gradient that adds a few runs of samples, and tests no sample's place.
    count, hops_per_frame = frames.shape[-2], -(-length // hop)
    hop_count = count + hops_per_frame - 1
    hops = reshape(with_length(x, hop_count * hop), (*stack, hop_count, hop))
    joined = reshape(_windows(hops, len(stack), hops_per_frame, 1), (*stack, count, hops_per_frame * hop))
    return with_gradient_of("stft", frames, with_length(joined, length))


def stft_frames(x: Tensor, length: int, hop: int, window: Tensor | None) -> Tensor:
    """A shorter window lies in the middle of each frame."""
    frames = frames_of(x, length, hop)
    return frames if window is None else frames * pad(window, ((length - window.shape[0]) // 2,), (length,))
