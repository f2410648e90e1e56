"""Spectra of real signals, and the overlapping frames of a signal."""

from __future__ import annotations

from staticgraph.forms.windows import sliding
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.fourier import Complex, Irfft, Rfft, with_length
from staticgraph.ops.indexing import take
from staticgraph.ops.leaves import positions
from staticgraph.ops.patches import Unfold
from staticgraph.ops.shaping import move_axis, reshape


def real_spectrum(x: Tensor, divides: bool = False) -> Complex:
    return Complex.unstacked(Rfft(divides)(x))


def real_signal(spectrum: Complex, length: Dim, divides: bool = True) -> Tensor:
    """Bins are cut, or filled up with zeros, to those that ``length`` samples have."""
    return Irfft(divides, length)(*spectrum.each(lambda part: with_length(part, length // 2 + 1)))


def frames_of(x: Tensor, length: Dim, hop: Dim) -> Tensor:
    """From ``(..., samples)`` to ``(..., frames, length)``. There must be at least one frame."""
    stack = x.shape[:-1]
    count = (x.shape[-1] - length) // hop + 1
    if not isinstance(length, int) or not isinstance(hop, int):
        return take(x, positions((count, length), 0) * hop + positions((count, length), 1), len(stack))
    # A frame is a window over whole hops. So its gradient adds a few runs of samples, and tests no sample's place.
    hops_per_frame = -(-length // hop)
    hop_count = count + hops_per_frame - 1
    hops = reshape(with_length(x, hop_count * hop), (*stack, hop_count, hop))
    window = sliding((hop_count,), (hops_per_frame,), (1,), (0,), (0,), (1,))
    frames = move_axis(Unfold(window, len(stack))(hops), len(stack), len(stack) + 1)
    return with_length(reshape(frames, (*stack, count, hops_per_frame * hop)), length)
