"""A convolution or its data gradient as sums over taps, and the boxes into which its pixels are divided.

A pixel is one place of an image, with all its channels. A tap is one offset of the kernel, and a position is one place
of the window. A ``Sweep`` says for one axis which pixels each position reads, in a form that fits the convolution and
its data gradient alike. The batch is an axis with one tap. A ``Box`` is a block of positions, with the pixels that it
reads and writes.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from staticgraph.backends.native.contract import Region, Rows, Tiling
from staticgraph.backends.native.cpu import Machine, ceil_div, even_block, fitted_block, round_up
from staticgraph.backends.native.record import Grid, grid_offsets
from staticgraph.codegen.nest import merge_axes
from staticgraph.ir.dtypes import Array
from staticgraph.ir.extents import highest, lowest, typical, varies
from staticgraph.ir.tensor import bound_to
from staticgraph.ops.shaping import Ints
from staticgraph.ops.window import Axis

MOST_BOX_PIXELS = 8192


@dataclass(frozen=True)
class Sweep:
    """One axis. For each phase, position ``q`` gives output ``q * len(phases) + phase``.

    Its taps are pairs of a kernel offset and a pixel ``t``, and read input ``(q * stride + t) * sample + start``.
    """

    size_in: int
    size_out: int
    stride: int = 1
    sample: int = 1
    start: int = 0
    phases: tuple[tuple[tuple[int, int], ...], ...] = (((0, 0),),)

    @functools.cached_property
    def positions(self) -> int:
        return ceil_div(self.size_out, len(self.phases))

    @functools.cached_property
    def taps(self) -> int:
        return sum(map(len, self.phases))

    @functools.cached_property
    def reach(self) -> int:
        return 1 + max(pixel for phase in self.phases for _, pixel in phase)

    @property
    def is_plain(self) -> bool:
        """Evenly spaced taps, and adjacent outputs from adjacent inputs, as Winograd needs."""
        return len(self.phases) == 1 and self.stride == 1

    @functools.cached_property
    def dilation(self) -> int:
        """Of a plain sweep. The pixels of a Winograd tile lie this far apart, so that many tiles are interleaved."""
        return (self.reach - 1) // (self.taps - 1) if self.taps > 1 else 1

    @property
    def fewest_pixels(self) -> int:
        """That a window of a plain sweep holds. Only those near the ends meet the padding."""
        positions, size = lowest(self.positions), lowest(self.size_in)  # The smallest image has the fewest.
        edge = min(positions, self.reach)
        windows = (*range(edge), *range(positions - edge, positions))
        return min(sum(0 <= q + t + self.start < size for _, t in self.phases[0]) for q in windows)

    def period(self, tile: int) -> int:
        """The fewest positions that whole tiles cover."""
        return tile * self.dilation if tile > 1 else 1

    def extent_in(self, positions: int) -> int:
        return (positions - 1) * self.stride + self.reach


def forward_sweep(axis: Axis) -> Sweep:
    # Pixels that no tap reads are not loaded.
    sample = axis.stride if axis.kernel == 1 else math.gcd(axis.stride, axis.dilate)
    taps = tuple((j, j * axis.dilate // sample) for j in range(axis.kernel))
    return Sweep(axis.size, axis.out, axis.stride // sample, sample, -axis.pad, (taps,))


def backward_sweep(axis: Axis) -> Sweep:
    """An output whose remainder by the stride is ``phase`` gets only the taps that land on a whole input."""
    gaps = [
        [(j, phase + axis.pad - j * axis.dilate) for j in reversed(range(axis.kernel))] for phase in range(axis.stride)
    ]
    phases = [[(j, gap // axis.stride) for j, gap in phase if gap % axis.stride == 0] for phase in gaps]
    start = min(pixel for phase in phases for _, pixel in phase)
    return Sweep(axis.out, axis.size, 1, 1, start, tuple(tuple((j, t - start) for j, t in phase) for phase in phases))


@dataclass(frozen=True)
class Problem:
    """``sweeps`` begin with the batch. Channels count one group."""

    sweeps: tuple[Sweep, ...]
    groups: int
    in_channels: int
    out_channels: int
    machine: Machine
    run: int = 0  # For a microkernel of integers, the channels that share a scale, unless the input needs none.
    units: Ints = ()  # If given, a box has a multiple of these positions.

    @property
    def runs(self) -> int:
        return ceil_div(self.in_channels, self.run) if self.run else 1

    @property
    def packed_channels(self) -> int:
        """Those of packed weights."""
        return round_up(self.in_channels, self.run or self.machine.microkernel.depth_interleave)

    @functools.cached_property
    def kernel(self) -> Ints:
        return tuple(sweep.taps for sweep in self.sweeps[1:])

    @functools.cached_property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def usual(self) -> Problem:
        """With the typical sizes of a range. A design is chosen for those."""
        return cast(Problem, bound_to(self, typical))

    def box(self, positions: Ints, tile: Ints) -> Box:
        """That of a design. On an axis whose size varies, it shrinks with the size."""
        each = zip(self.sweeps, positions, self.periods(tile), strict=True)
        return Box(self.sweeps, tuple(fitted_block(sweep.positions, q, period) for sweep, q, period in each), tile)

    def periods(self, tile: Ints) -> Ints:
        return self.units or tuple(sweep.period(m) for sweep, m in zip(self.sweeps, tile, strict=True))

    @property
    def threads(self) -> int:
        work = math.prod(typical(sweep.positions) for sweep in self.sweeps) * self.groups
        per_position = (self.taps * self.out_channels / 2 + 2) * self.in_channels + 2 * self.out_channels
        reading = self.machine.is_integer * self.groups * self.taps * self.in_channels * self.out_channels / 4
        return self.machine.threads_for(reading + work * per_position / self.machine.lanes)


class Box:
    """A block of ``positions`` on each axis, in whole tiles of ``tile``."""

    def __init__(self, sweeps: Sequence[Sweep], positions: Ints, tile: Ints) -> None:
        self.sweeps, self.positions, self.tile = sweeps, positions, tile
        self.counts = tuple(ceil_div(sweep.positions, q) for sweep, q in zip(sweeps, positions, strict=True))
        self.extent_in = tuple(sweep.extent_in(q) for sweep, q in zip(sweeps, positions, strict=True))
        self.extent_out = tuple(q * len(sweep.phases) for sweep, q in zip(sweeps, positions, strict=True))
        self.count = math.prod(self.counts)
        self.tiles = math.prod(positions) // math.prod(tile)
        self.pixels_in, self.pixels_out = math.prod(self.extent_in), math.prod(self.extent_out)
        self.phases = self.pixels_out // math.prod(positions)

    def region_in(self, pitch: int) -> Region:
        sweeps = self.sweeps
        return Region(
            axes=len(sweeps),
            pitch=pitch,
            boxes=self.counts,
            size=[sweep.size_in for sweep in sweeps],
            extent=self.extent_in,
            step=[q * sweep.stride * sweep.sample for sweep, q in zip(sweeps, self.positions, strict=True)],
            start=[sweep.start for sweep in sweeps],
            sample=[sweep.sample for sweep in sweeps],
        )

    def region_out(self, pitch: int) -> Region:
        axes = len(self.sweeps)
        return Region(
            axes=axes,
            pitch=pitch,
            boxes=self.counts,
            size=[sweep.size_out for sweep in self.sweeps],
            extent=self.extent_out,
            step=self.extent_out,
            start=[0] * axes,
            sample=[1] * axes,
        )

    def tile_starts(self, extent: Ints, pixel_pitch: int) -> Array | Grid:
        """On each axis, a period holds as many interleaved tiles as the dilation says."""
        counts: list[int] = []
        strides: list[int] = []
        for sweep, q, m, step in zip(
            self.sweeps, self.positions, self.tile, dense_strides(extent, pixel_pitch), strict=True
        ):
            period = sweep.period(m)
            counts += [q // period, period // m]
            strides += [period * step, step]
        return offset_table(counts, strides)

    def tile_strides(self, extent: Ints, pixel_pitch: int) -> list[int]:
        """Between the pixels of a tile, on each spatial axis."""
        pixels = dense_strides(extent, pixel_pitch)
        return [step * sweep.dilation for step, sweep in zip(pixels, self.sweeps, strict=True)][1:]

    def tiling(self, extent: Ints, pixel_pitch: int, pitch: int, point_pitch: int) -> Tiling:
        """For the pixels of the input or of the result."""
        return Tiling(
            pitch=pitch,
            point_pitch=point_pitch,
            offsets=self.tile_starts(extent, pixel_pitch),
            pixel_strides=self.tile_strides(extent, pixel_pitch),
            point_strides=dense_strides(spans(self.sweeps, self.tile), point_pitch),
        )

    def move_cycles(self, extent: Ints, vectors: int) -> float:
        """To load or store a box of pixels of this many vectors."""
        return math.prod(extent[:-1]) * (extent[-1] * (1.5 * vectors + 1) + 15) + 120 * math.prod(extent[:-2])


def spans(sweeps: Sequence[Sweep], tile: Ints) -> Ints:
    """The points of a Winograd tile on each spatial axis."""
    return tuple(m + sweep.taps - 1 for sweep, m in zip(sweeps[1:], tile[1:], strict=True))


def shrinking_boxes(problem: Problem, tile: Ints) -> Iterator[Box]:
    """From large to small: fewer images first, then towards a cube that is twice as long along its rows."""
    sweeps, periods = problem.sweeps, problem.periods(tile)
    totals = [ceil_div(sweep.positions, m) for sweep, m in zip(sweeps, periods, strict=True)]
    tiles = list(totals)
    while True:
        positions = tuple(count * m for count, m in zip(tiles, periods, strict=True))
        if math.prod(positions) <= MOST_BOX_PIXELS:
            yield Box(sweeps, positions, tile)
        if max(tiles) == 1:
            return
        # An axis with little overlap between its boxes is the cheapest to divide.
        ease = [
            q / (sweep.reach / sweep.stride - 0.99) if count > 1 else 0
            for sweep, q, count in zip(sweeps, positions, tiles, strict=True)
        ]
        ease[-1] /= 2.1
        axis = 0 if tiles[0] > 1 else max(range(len(tiles)), key=lambda axis: abs(ease[axis]))
        tiles[axis] = even_block(totals[axis], min(tiles[axis] - 1, ceil_div(tiles[axis] * 2, 3)))


def dense_strides(extent: Sequence[int], pitch: int) -> Ints:
    return tuple(pitch * math.prod(extent[axis + 1 :]) for axis in range(len(extent)))


def grid(indices: Sequence[Sequence[int]], strides: Sequence[int]) -> Array:
    """The offset of each combination of indices, in row-major order."""
    offsets = np.zeros(1, np.int64)
    for along, stride in zip(indices, strides, strict=True):
        offsets = np.add.outer(offsets, np.array(along, np.int64) * stride).ravel()
    return offsets


def tap_offsets(indices: Sequence[Sequence[int]], strides: Sequence[int]) -> list[int]:
    """As ``grid``, for a few indices and strides that may vary."""
    return [sum(map(operator.mul, index, strides)) for index in itertools.product(*indices)]


def offset_table(counts: Sequence[int], strides: Sequence[int]) -> Array | Grid:
    """The offset of each index below ``counts``, in row-major order."""
    loops = merge_axes(tuple(counts), range(len(counts)), [tuple(strides)])
    counts = tuple(loop.extent for loop in loops)
    strides = tuple(loop.stride(tuple(strides)) for loop in loops)
    if varies(*counts[1:], *strides):
        return Grid(counts, strides, capacity=math.prod(map(highest, counts)))
    return grid_offsets(tuple(map(highest, counts)), strides)  # With fewer on the first axis, it ends earlier.


def rows_at(offsets: Sequence[int]) -> Rows:
    pitch = offsets[1] if len(offsets) > 1 else 0
    is_even = all(offset == place * pitch for place, offset in enumerate(offsets))
    return Rows(table=None if is_even else offsets, pitch=pitch)


def rows_of_grid(counts: Sequence[int], strides: Sequence[int]) -> Rows:
    loops = merge_axes(tuple(counts), range(len(counts)), [tuple(strides)])
    pitch = loops[-1].stride(tuple(strides)) if loops else 0
    return Rows(table=offset_table(counts, strides) if len(loops) > 1 else None, pitch=pitch)


def spill_cycles(nbytes: float, working_set: float, machine: Machine) -> float:
    """The extra cost of passing over ``nbytes``, when they compete with ``working_set`` for the core's own cache."""
    missed = min(1.0, max(0.0, working_set / machine.cpu.cache_bytes - 0.6))
    return nbytes * missed / 20


def crowding(scratch_bytes: int, machine: Machine) -> float:
    """A factor on the time. Large scratch adds to the peak memory, and crowds the cache that cores share."""
    return 1 + 0.15 * max(0.0, scratch_bytes / machine.cpu.limits.roomy_bytes - 1)


def balanced(units: int, cycles_each: float, threads: int) -> float:
    """The time of equal units of work. The last one to finish is, on average, somewhat late."""
    lateness = 0.15 if threads > 1 else 0
    return (ceil_div(units, threads) + lateness) * cycles_each
