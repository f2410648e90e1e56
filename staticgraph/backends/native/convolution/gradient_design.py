"""The cost model for the gradient of a convolution's weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from staticgraph.backends.native.convolution.design import GATHER_CYCLES, group_blocks, winograd_tiles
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
from staticgraph.backends.native.cpu import ceil_div, even_block
from staticgraph.ops.shaping import Ints

MOST_ADDITIONS = 1024  # Into one float32 sum, for the bound on the error of long sums.
MOST_PLANE_TAPS = 35  # For Winograd. At 7x7 the error of this pass reaches half of the operators' tolerance.


@dataclass(frozen=True)
class GradientDesign:
    """An item is ``group_block`` groups, ``in_block`` by ``out_block`` channels. ``splits`` tasks share its boxes."""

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


def sizes(problem: Problem, design: GradientDesign, box: Box) -> Sizes:
    machine, inputs, outputs = problem.machine, design.in_block, design.out_block
    rows = inputs * problem.taps
    if design.lanewise:
        in_pitch, out_pitch = (machine.pitch(count * design.group_block) for count in (inputs, outputs))
        sums_pitch, rows = design.group_block, rows * outputs
    elif design.winograd:
        in_pitch, out_pitch, sums_pitch = machine.padded(inputs), machine.padded(outputs), machine.padded(outputs)
    else:
        in_pitch = inputs if inputs < 2 * machine.lanes else machine.pitch(inputs)
        out_pitch, sums_pitch = machine.pitch(outputs), machine.pitch(outputs)
    plain = Sizes(
        in_pitch, out_pitch, sums_pitch, box.pixels_in * in_pitch, box.pixels_out * out_pitch, rows * sums_pitch
    )
    if not design.winograd:
        return plain
    pitches = machine.pitch(inputs), machine.pitch(outputs)
    per_point = (box.tiles * pitches[0], box.tiles * pitches[1], inputs * sums_pitch)
    return Sizes(
        *plain[:6], math.prod(spans(problem.sweeps, design.tile)), *pitches, *map(machine.odd_lines, per_point)
    )


def count_items(problem: Problem, design: GradientDesign) -> int:
    blocks = ceil_div(problem.in_channels, design.in_block) * ceil_div(problem.out_channels, design.out_block)
    return blocks * ceil_div(problem.groups, design.group_block)


def cycles(problem: Problem, design: GradientDesign, box: Box) -> float:
    machine, item, held = problem.machine, problem.machine.itemsize, sizes(problem, design, box)
    inputs, outputs, rows = design.in_block, design.out_block, design.in_block * problem.taps
    each = 500 + box.move_cycles(box.extent_in, machine.vectors(inputs * design.group_block))
    each += box.move_cycles(box.extent_out, machine.vectors(outputs * design.group_block))
    # Blocks of channels read the tensors in short pieces, which prefetchers follow less well.
    each += 3 * (box.pixels_in * (inputs < problem.in_channels) + box.pixels_out * (outputs < problem.out_channels))
    boxes, once = held.image + held.gradient, 0.5 * held.sums
    if design.winograd:
        span = spans(problem.sweeps, design.tile)
        each += held.points * (machine.product_cycles(inputs, outputs, box.tiles) + 20)
        each += box.tiles * machine.vectors(inputs) * transform_cycles(span, span)
        each += box.tiles * machine.vectors(outputs) * transform_cycles(design.tile[1:], span)
        traffic = item * held.points * (held.in_point_pitch + held.out_point_pitch + held.sums_point_pitch)
        each += 2 * traffic / 64 + spill_cycles(2 * traffic, traffic + boxes * item, machine)
        once += inputs * machine.vectors(outputs) * transform_cycles(span, problem.kernel)
    else:
        filled = math.prod(sweep.positions for sweep in problem.sweeps) / box.count
        if design.lanewise:
            each += machine.lanewise_cycles(rows, machine.vectors(design.group_block) * outputs, filled, 40)
            each += 0.4 * (held.image * (inputs > 1) + held.gradient * (outputs > 1))
        else:
            each += machine.product_cycles(rows, outputs, round(filled)) * (1 + 0.5 / box.positions[-1])
        traffic = item * (2 * held.sums * ceil_div(box.tiles, machine.most_depth(outputs)) + boxes)
        each += traffic / 64 + spill_cycles(traffic, item * (held.sums + boxes), machine)
    items, threads = count_items(problem, design), problem.threads
    finish = held.sums * (GATHER_CYCLES + (0.25 * design.splits if design.splits > 1 else 0))
    summing = balanced(items * design.splits, each * ceil_div(box.count, design.splits) + once, threads)
    scratch = boxes + held.points * (held.in_point_pitch + held.out_point_pitch + held.sums_point_pitch)
    scratch += held.sums * (ceil_div(items * design.splits, threads) if design.splits > 1 else 1)
    return (summing + balanced(items, finish, threads)) * crowding(scratch * item, machine)


def candidates(problem: Problem) -> Iterator[tuple[GradientDesign, Box]]:
    machine, threads, ones = problem.machine, problem.threads, (1,) * len(problem.sweeps)

    def blocks(total: int, unit: int, limits: Ints) -> list[int]:
        return sorted({min(total, even_block(total, most, unit)) for most in limits})

    def with_splits(
        box: Box, ins: int, outs: int, lanewise: bool = False, groups: int = 1
    ) -> Iterator[tuple[GradientDesign, Box]]:
        items = count_items(problem, GradientDesign(box.positions, box.tile, ins, outs, 1, lanewise, groups))
        least = ceil_div(box.count * ceil_div(box.tiles, 128), MOST_ADDITIONS)
        wanted = {ceil_div(share * threads, items) for share in (1, 3)} if threads > 1 else {1}
        for splits in sorted({min(box.count, max(least, count)) for count in wanted}):
            yield GradientDesign(box.positions, box.tile, ins, outs, splits, lanewise, groups), box

    limits: Ints = (32, 64, 128) if problem.taps > 1 else (64, 128, 256)
    if machine.cpu.portable:
        limits = (2, 4, 8, 16, 32)
    inputs, outputs = (
        blocks(problem.in_channels, machine.lanes, limits),
        blocks(problem.out_channels, machine.panel, limits),
    )
    accurate = math.prod(sorted(problem.kernel)[-2:]) <= MOST_PLANE_TAPS
    for tile in (ones, *(winograd_tiles(problem) if accurate else ())):
        least, most = (48, 2048) if tile is ones else (12, 192)
        boxes = [box for box in shrinking_boxes(problem.sweeps, tile) if box.tiles <= most]
        for box in [box for box in boxes if box.tiles >= least] or boxes[:1]:
            for in_block in inputs:
                for out_block in outputs:
                    yield from with_splits(box, in_block, out_block)
            for groups in group_blocks(problem) if tile is ones else ():
                yield from with_splits(box, problem.in_channels, problem.out_channels, lanewise=True, groups=groups)


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem) -> GradientDesign:
    return min(candidates(problem), key=lambda pair: cycles(problem, *pair))[0]
