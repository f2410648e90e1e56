"""The geometry that convolutions, patches and pooling share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.extents import surely_at_most
from staticgraph.ir.sizes import Dim, Shape, below, differ
from staticgraph.ops.shaping import Ints, ints


def output_size(size: Dim, kernel: int, stride: int, padding: int, dilate: int, cover_all: bool) -> Dim:
    """``padding`` counts both ends."""
    return (size + padding - dilate * (kernel - 1) - 1 + (stride - 1) * cover_all) // (stride or 1) + 1


class Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    pad: int
    dilate: int
    out: int

    @property
    def reach(self) -> int:
        """How many elements, padding included, the windows span together."""
        return (self.out - 1) * self.stride + (self.kernel - 1) * self.dilate + 1

    @property
    def has_no_empty_window(self) -> bool:
        """As far as that is plain from the ends."""
        overhangs = (self.pad, self.reach - self.pad - self.size)
        return self.dilate == 1 and all(surely_at_most(overhang, self.kernel - 1) for overhang in overhangs)


@dataclass(frozen=True)
class Window:
    """On each axis, position ``o < out`` and offset ``j < kernel`` read index ``o*stride - pad + j*dilate``.

    Anything outside ``[0, size)`` is padding. ``pad_end`` serves only to check ``out``, which may
    count a last partial window. Until sizes are bound, ``kernel`` and ``stride`` may hold named sizes too.
    """

    size: Shape
    kernel: Ints
    stride: Ints
    pad: Ints
    pad_end: Ints
    dilate: Ints
    out: Shape

    @property
    def ndim(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def axes(self) -> list[Axis]:
        """For code that runs after sizes are bound."""
        return list(map(Axis, ints(self.size), self.kernel, self.stride, self.pad, self.dilate, ints(self.out)))

    def check(self, where: str) -> None:
        for axis, (size, out) in enumerate(zip(self.size, self.out, strict=True)):
            options = (self.kernel[axis], self.stride[axis], self.pad[axis] + self.pad_end[axis], self.dilate[axis])
            allowed = list(dict.fromkeys(output_size(size, *options, cover_all) for cover_all in (False, True)))
            if below(options[0], 1) or below(options[1], 1):
                problem = "has no window, expected a ksize and stride of at least 1"
            elif below(out, 1) or below(size, 0):
                problem = f"gives {out} positions, expected at least 1"
            elif out not in allowed and differ(math.prod(out - count for count in allowed), 0):
                problem = f"gives {' or '.join(map(str, allowed))} positions, expected {out}"
            else:
                continue
            raise ShapeError(
                f"{where}: size {size} of {self.size} with ksize {self.kernel}, stride {self.stride}, "
                f"pad {self.pad} and dilate {self.dilate} {problem}"
            )

    def padded(self, x: Array, fill: float = 0) -> Array:
        """``x``, whose last axes are spatial, with all the padding that the windows reach."""
        widths = [(axis.pad, max(0, axis.reach - axis.pad - axis.size)) for axis in self.axes]
        if not any(map(any, widths)):
            return x
        y = np.full(x.shape[: -self.ndim] + self.padded_size, fill, x.dtype)
        self.cropped(y)[...] = x
        return y

    @property
    def padded_size(self) -> Ints:
        return tuple(max(axis.reach, axis.pad + axis.size) for axis in self.axes)

    def cropped(self, padded: Array) -> Array:
        inside: Any = (..., *(slice(axis.pad, axis.pad + axis.size) for axis in self.axes))
        return np.asarray(padded[inside])

    def each_tap(self, padded: Array) -> Iterator[Array]:
        """For each kernel offset in row-major order, the view of what every position reads."""
        axes = self.axes
        for offsets in np.ndindex(*self.kernel):
            starts = (j * axis.dilate for j, axis in zip(offsets, axes, strict=True))
            spans = (slice(s, s + (a.out - 1) * a.stride + 1, a.stride) for s, a in zip(starts, axes, strict=True))
            tap: Any = (..., *spans)
            yield padded[tap]
