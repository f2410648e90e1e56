"""The convolution and its two gradients, as products with patches that are made a part at a time."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np

from staticgraph.backends.cupy.products import Labelled, contract
from staticgraph.backends.cupy.script import Script
from staticgraph.backends.cupy.views import narrow, permute, reshape
from staticgraph.ir.program import Access, Buffer
from staticgraph.ops.convolution import Convolution, ConvolutionPass, Deconvolution
from staticgraph.ops.leaves import constant
from staticgraph.ops.patches import Fold, Unfold
from staticgraph.ops.shaping import Ints, ints
from staticgraph.ops.slicing import Pad
from staticgraph.ops.window import Window

PATCH_BYTES = 64 << 20  # Exceeded only if the patches of one channel of one image are larger.
IMAGE, GROUP, CHANNEL, FILTER = range(4)  # Labels. The first three are also the leading axes of x.
LEAD = 3


def _patch_labels(window: Window) -> tuple[Ints, Ints]:
    """Those of the kernel's offsets, and those of the positions."""
    first = FILTER + 1
    return tuple(range(first, first + window.ndim)), tuple(range(first + window.ndim, first + 2 * window.ndim))


def _unfolded(script: Script, x: Access, window: Window) -> Access:
    """A view of the patches of ``x``, or of a padded copy."""
    if window.padded_size != x.shape[LEAD:]:
        shape, zero = x.shape[:LEAD] + window.padded_size, constant(np.zeros((), x.dtype))
        fill = Access(Buffer(zero.nbytes, zero), x.dtype, (), ())
        x = script.compute(
            Pad((0,) * LEAD + window.pad, (1,) * len(shape), shape), script.take(shape, x.dtype), x, fill
        )
    strides, _ = Unfold(window, LEAD).restride(x.shape, x.strides)
    return replace(x, shape=x.shape[:LEAD] + window.kernel + ints(window.out), strides=strides)


def _deconvolve(script: Script, x: Access, w: Labelled, y: Labelled, window: Window) -> None:
    taps, positions = _patch_labels(window)
    labels = (IMAGE, GROUP, CHANNEL, *taps, *positions)
    tiles = all(a.kernel * a.out == a.size == a.reach and a.stride == a.kernel and not a.pad for a in window.axes)
    if tiles:  # Each element is in exactly one patch, so there is nothing to add up.
        contract(script, w, y, Labelled(_unfolded(script, x, window), labels))
        return
    sizes = dict(zip(labels, x.shape[:LEAD] + window.kernel + ints(window.out), strict=True))
    order = (GROUP, CHANNEL, *taps, IMAGE, *positions)
    patches = script.take(tuple(sizes[label] for label in order), x.dtype)
    contract(script, w, y, Labelled(patches, order))
    script.compute(Fold(window, LEAD), x, permute(patches, tuple(map(order.index, labels))))


def _part(whole: Labelled, starts: Ints, counts: Ints) -> Labelled:
    access = whole.access
    for label in (IMAGE, GROUP, CHANNEL):
        if label in whole.labels:
            access = narrow(access, whole.labels.index(label), starts[label], counts[label])
    return Labelled(access, whole.labels)


def convolve(script: Script, op: ConvolutionPass, first: Access, second: Access, result: Access) -> None:
    """``first`` and ``second`` are the operands of ``op``."""

    def grouped(access: Access, axis: int, labels: Ints) -> Labelled:
        before, (channels, *after) = access.shape[:axis], access.shape[axis:]
        return Labelled(reshape(access, (*before, op.groups, channels // op.groups, *after)), labels)

    window, forward, backward = op.window, isinstance(op, Convolution), isinstance(op, Deconvolution)
    roles = (first, second, result) if forward else (result, second, first) if backward else (first, result, second)
    taps, positions = _patch_labels(window)
    images = grouped(roles[0], 1, (IMAGE, GROUP, CHANNEL))
    filters = grouped(roles[1], 0, (GROUP, FILTER, CHANNEL, *taps))
    maps = grouped(roles[2], 1, (IMAGE, GROUP, FILTER, *positions))

    extents = images.access.shape[:LEAD]
    plane_bytes = (window.taps * math.prod(ints(window.out)) + math.prod(window.padded_size)) * result.dtype.itemsize
    planes = PATCH_BYTES // plane_bytes
    counts = tuple(max(1, min(extents[axis], planes // math.prod(extents[axis + 1 :]))) for axis in range(LEAD))
    for starts in itertools.product(*(range(0, extent, count) for extent, count in zip(extents, counts, strict=True))):
        x, w, y = (_part(whole, starts, counts) for whole in (images, filters, maps))
        with script.scope():
            if backward:
                _deconvolve(script, x.access, w, y, window)
                continue
            patches = Labelled(_unfolded(script, x.access, window), x.labels + taps + positions)
            if forward:
                contract(script, w, patches, y, accumulate=starts[CHANNEL] > 0)
            else:
                contract(script, y, patches, w, accumulate=starts[IMAGE] > 0)
