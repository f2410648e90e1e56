"""The cost model for the gradient of a convolution's weights.

It works as design.py does, but threads divide the weights, not the pixels. A block of the weights is an item, and each
item reads all boxes. So small items give more tasks and smaller sums, but load the operands more often.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from staticgraph.backends.native.convolution.design import (
    CACHE_BYTES_PER_CYCLE,
    GATHER_CYCLES,
    INTERLEAVE_CYCLES,
    group_blocks,
    pairing_cycles,
    winograd_tiles,
)
from staticgraph.backends.native.convolution.geometry import (
    Box,
    Problem,
    balanced,
    crowding,
    shrinking_boxes,
    spans,
    spill_cycles,
)
from staticgraph.backends.native.convolution.winograd import transform_cycles
from staticgraph.backends.native.cpu import ceil_div, even_block, round_up
from staticgraph.ops.shaping import Ints

BLOCK_POSITIONS = 128  # The steps of a k block of the direct sums.
MOST_ADDITIONS = 1024  # Into one float32 sum, for the bound on the error of long sums.
MOST_PLANE_TAPS = 35  # For Winograd. At 7x7 the error of this pass reaches half of the operators' tolerance.


@dataclass(frozen=True)
class GradientDesign:
    """An item is ``group_block`` groups, ``in_block`` by ``out_block`` channels. ``splits`` tasks divide its boxes."""

    positions: Ints
    tile: Ints
    in_block: int
    out_block: int
    splits: int
    lanewise: bool = False
    group_block: int = 1

    @property
    def winograd(self) -> bool:
        return max(self.tile) > 1


class Sizes(NamedTuple):
    """Of what one thread holds, in elements."""

    in_pitch: int
    out_pitch: int
    sums_pitch: int
    image: int
    gradient: int
    sums: int
    points: int = 0
    in_tile_pitch: int = 0
    out_tile_pitch: int = 0
    in_point_pitch: int = 0
    out_point_pitch: int = 0
    sums_point_pitch: int = 0

    @property
    def boxes(self) -> int:
        return self.image + self.gradient

    @property
    def all_points(self) -> int:
        return self.points * (self.in_point_pitch + self.out_point_pitch + self.sums_point_pitch)


def sizes(problem: Problem, design: GradientDesign, box: Box) -> Sizes:
    machine = problem.machine
    inputs, outputs = design.in_block, design.out_block
    rows = inputs * problem.taps
    if design.lanewise:
        in_pitch, out_pitch = (machine.pitch(count * design.group_block) for count in (inputs, outputs))
        sums_pitch = design.group_block
        rows *= outputs
    elif design.winograd:
        in_pitch = machine.padded(inputs)
        out_pitch = sums_pitch = machine.padded(outputs)
    else:
        in_pitch = inputs if inputs < 2 * machine.lanes else machine.pitch(inputs)
        out_pitch = sums_pitch = machine.pitch(outputs)
    image, gradient = box.pixels_in * in_pitch, box.pixels_out * out_pitch
    plain = Sizes(in_pitch, out_pitch, sums_pitch, image, gradient, sums=rows * sums_pitch)
    if not design.winograd:
        return plain
    return plain._replace(
        points=math.prod(spans(problem.sweeps, design.tile)),
        in_tile_pitch=machine.pitch(inputs),
        out_tile_pitch=machine.pitch(outputs),
        in_point_pitch=machine.odd_lines(box.tiles * machine.pitch(inputs)),
        out_point_pitch=machine.odd_lines(box.tiles * machine.pitch(outputs)),
        sums_point_pitch=machine.odd_lines(inputs * sums_pitch),
    )


def count_items(problem: Problem, design: GradientDesign) -> int:
    blocks = ceil_div(problem.in_channels, design.in_block) * ceil_div(problem.out_channels, design.out_block)
    return blocks * ceil_div(problem.groups, design.group_block)


def _loading_cycles(problem: Problem, design: GradientDesign, box: Box) -> float:
    machine = problem.machine
    total = 500 + box.move_cycles(box.extent_in, machine.vectors(design.in_block * design.group_block))
    total += box.move_cycles(box.extent_out, machine.vectors(design.out_block * design.group_block))
    # Blocks of channels read the tensors in short runs, which prefetchers follow less well.
    short_runs = box.pixels_in if design.in_block < problem.in_channels else 0
    short_runs += box.pixels_out if design.out_block < problem.out_channels else 0
    return total + 3 * short_runs


def _direct_cycles(problem: Problem, design: GradientDesign, box: Box, held: Sizes) -> float:
    machine = problem.machine
    rows, outputs = design.in_block * problem.taps, design.out_block
    batch, *image = (sweep.positions for sweep in problem.sweeps)
    mean_positions = round_up(batch, machine.microkernel.depth_interleave) * math.prod(image) / box.count
    if design.lanewise:
        interleaved = held.image if design.in_block > 1 else 0
        interleaved += held.gradient if outputs > 1 else 0
        total = machine.lanewise_cycles(rows, machine.vectors(design.group_block) * outputs, mean_positions, 40)
        total += INTERLEAVE_CYCLES * interleaved
    else:
        total = machine.product_cycles(rows, outputs, round(mean_positions)) * (1 + 0.5 / box.positions[-1])
        total += pairing_cycles(held.boxes, machine)
    k_blocks = ceil_div(box.tiles, machine.most_depth(outputs))
    traffic = (2 * held.sums * k_blocks + held.boxes) * machine.itemsize
    held_bytes = (held.sums + held.boxes) * machine.itemsize
    return total + traffic / CACHE_BYTES_PER_CYCLE + spill_cycles(traffic, held_bytes, machine)


def _winograd_cycles(problem: Problem, design: GradientDesign, box: Box, held: Sizes) -> float:
    machine = problem.machine
    span = spans(problem.sweeps, design.tile)
    total = held.points * (machine.product_cycles(design.in_block, design.out_block, box.tiles) + 20)
    total += box.tiles * machine.vectors(design.in_block) * transform_cycles(span, span)
    total += box.tiles * machine.vectors(design.out_block) * transform_cycles(design.tile[1:], span)
    traffic = 2 * held.all_points * machine.itemsize
    held_bytes = (held.all_points + held.boxes) * machine.itemsize
    return total + traffic / CACHE_BYTES_PER_CYCLE + spill_cycles(traffic, held_bytes, machine)


def cycles(problem: Problem, design: GradientDesign, box: Box) -> float:
    machine, threads = problem.machine, problem.threads
    held = sizes(problem, design, box)
    per_box = _loading_cycles(problem, design, box)
    per_task = 0.5 * held.sums
    if design.winograd:
        per_box += _winograd_cycles(problem, design, box, held)
        to_taps = transform_cycles(spans(problem.sweeps, design.tile), problem.kernel)
        per_task += design.in_block * machine.vectors(design.out_block) * to_taps
    else:
        per_box += _direct_cycles(problem, design, box, held)
    items = count_items(problem, design)
    tasks = items * design.splits
    summing = balanced(tasks, per_box * ceil_div(box.count, design.splits) + per_task, threads)
    per_sum = GATHER_CYCLES + (0.25 * design.splits if design.splits > 1 else 0)
    finishing = balanced(items, held.sums * per_sum, threads)
    kept_sums = held.sums * (ceil_div(tasks, threads) if design.splits > 1 else 1)
    return (summing + finishing) * crowding((held.boxes + held.all_points + kept_sums) * machine.itemsize, machine)


def candidates(problem: Problem) -> Iterator[tuple[GradientDesign, Box]]:
    machine, threads = problem.machine, problem.threads
    ones = (1,) * len(problem.sweeps)

    def blocks(total: int, unit: int, limits: Ints) -> list[int]:
        return sorted({min(total, even_block(total, most, unit)) for most in limits})

    def with_splits(
        box: Box, ins: int, outs: int, lanewise: bool = False, groups: int = 1
    ) -> Iterator[tuple[GradientDesign, Box]]:
        items = count_items(problem, GradientDesign(box.positions, box.tile, ins, outs, 1, lanewise, groups))
        least = ceil_div(box.count * ceil_div(box.tiles, BLOCK_POSITIONS), MOST_ADDITIONS)
        wanted = {ceil_div(tasks_each * threads, items) for tasks_each in (1, 3)} if threads > 1 else {1}
        for splits in sorted({min(box.count, max(least, count)) for count in wanted}):
            yield GradientDesign(box.positions, box.tile, ins, outs, splits, lanewise, groups), box

    limits: Ints = (32, 64, 128) if problem.taps > 1 else (64, 128, 256)
    if machine.cpu.portable:
        limits = (2, 4, 8, 16, 32)
    in_blocks = blocks(problem.in_channels, machine.lanes, limits)
    out_blocks = blocks(problem.out_channels, machine.panel, limits)
    accurate = math.prod(sorted(problem.kernel)[-2:]) <= MOST_PLANE_TAPS
    for tile in (ones, *(winograd_tiles(problem) if accurate else ())):
        least, most = (48, 2048) if tile is ones else (12, 192)
        boxes = [box for box in shrinking_boxes(problem, tile) if box.tiles <= most]
        for box in [box for box in boxes if box.tiles >= least] or boxes[:1]:
            for in_block in in_blocks:
                for out_block in out_blocks:
                    yield from with_splits(box, in_block, out_block)
            for groups in group_blocks(problem) if tile is ones else ():
                yield from with_splits(box, problem.in_channels, problem.out_channels, lanewise=True, groups=groups)


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem) -> GradientDesign:
    return min(candidates(problem), key=lambda pair: cycles(problem, *pair))[0]
