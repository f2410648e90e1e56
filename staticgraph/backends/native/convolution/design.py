"""The cost model for the convolution and its data gradient. It looks only at the shape and the processor."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from staticgraph.backends.native.convolution.geometry import (
    Box,
    Problem,
    balanced,
    crowding,
    shrinking_boxes,
    spans,
    spill_cycles,
)
from staticgraph.backends.native.convolution.winograd import tile_choices, transform_cycles
from staticgraph.backends.native.cpu import ceil_div, even_block
from staticgraph.ops.shaping import Ints

GATHER_CYCLES = 0.6  # For each weight.
MEMORY_BYTES_PER_CYCLE = 4  # For each core.
SHARED_CACHE_BYTES = 8 << 20


@dataclass(frozen=True)
class Design:
    """A task takes some boxes, ``group_block`` groups, and one of ``column_parts`` of their output channels."""

    positions: Ints
    tile: Ints  # All ones without Winograd.
    column_block: int
    column_parts: int = 1
    lanewise: bool = False
    group_block: int = 1
    filter_block: int = 0  # If set, each task transforms the filters itself, this many input channels at a time.

    @property
    def winograd(self) -> bool:
        return max(self.tile) > 1


class Sizes(NamedTuple):
    """Of what one thread holds, in elements."""

    in_pitch: int
    out_pitch: int
    image: int
    results: int
    points: int = 0
    in_tile_pitch: int = 0
    in_point_pitch: int = 0
    out_point_pitch: int = 0
    filters: int = 0

    @property
    def total(self) -> int:
        return self.image + self.results + self.points * (self.in_point_pitch + self.out_point_pitch) + self.filters


def sizes(problem: Problem, design: Design, box: Box) -> Sizes:
    machine, channels = problem.machine, problem.in_channels
    in_pitch = channels * design.group_block
    out_pitch = problem.out_channels * design.group_block if design.lanewise else design.column_block
    if design.winograd:
        in_pitch = machine.padded(channels)
    if in_pitch * machine.itemsize % 1024 == 0:  # The rows of a register tile would share a few sets of the cache.
        in_pitch = machine.odd_lines(in_pitch)
    plain = Sizes(in_pitch, out_pitch, box.pixels_in * in_pitch, box.pixels_out * out_pitch)
    if not design.winograd:
        return plain
    points = math.prod(spans(problem.sweeps, design.tile))
    filters = points * machine.odd_lines(design.filter_block * out_pitch) if design.filter_block else 0
    in_points, out_points = machine.odd_lines(box.tiles * in_pitch), machine.odd_lines(box.tiles * out_pitch)
    return Sizes(*plain[:4], points, in_pitch, in_points, out_points, filters)


def packed_elements(problem: Problem, design: Design) -> int:
    machine = problem.machine
    if design.winograd:
        blocks = problem.groups * ceil_div(problem.out_channels, design.column_block)
        points = math.prod(spans(problem.sweeps, design.tile))
        gains = machine.padded(problem.in_channels)
        return blocks * (points * machine.odd_lines(problem.in_channels * design.column_block) + gains)
    planes, columns = (
        (problem.out_channels, problem.groups) if design.lanewise else (problem.groups, problem.out_channels)
    )
    return planes * machine.padded(columns) * problem.in_channels * problem.taps


def _box_cycles(problem: Problem, design: Design, box: Box) -> float:
    machine, item = problem.machine, problem.machine.itemsize
    held, depth = sizes(problem, design, box), problem.in_channels
    columns = min(
        problem.out_channels,
        design.column_block * ceil_div(ceil_div(problem.out_channels, design.column_block), design.column_parts),
    )
    blocks, phases = ceil_div(columns, design.column_block), box.pixels_out // math.prod(box.positions)
    cycles = 400 + box.move_cycles(box.extent_in, machine.vectors(depth * design.group_block))
    cycles += blocks * box.move_cycles(box.extent_out, machine.vectors(held.out_pitch))
    if design.lanewise:
        vectors = machine.vectors(design.group_block) * problem.out_channels
        cycles += machine.lanewise_cycles(box.tiles, vectors, depth * problem.taps, 30 * phases)
        cycles += 0.4 * (held.image * (depth > 1) + held.results * (problem.out_channels > 1))
        return cycles + spill_cycles(2 * held.total * item, held.total * item, machine)
    if not design.winograd:
        weights = machine.padded(columns) * depth * problem.taps * item
        cycles += phases * machine.product_cycles(box.tiles, columns, ceil_div(depth * problem.taps, phases))
        rereads = held.image * item * ceil_div(columns, machine.panel)
        cycles += spill_cycles(weights, weights + held.total * item, machine) + weights / 64
        return cycles + spill_cycles(rereads + 2 * held.results * item, held.total * item, machine)
    span, weights = spans(problem.sweeps, design.tile), held.points * machine.padded(columns) * depth * item
    piece = design.filter_block or depth
    cycles += held.points * ceil_div(depth, piece) * (machine.product_cycles(box.tiles, columns, piece) + 20 * blocks)
    cycles += box.tiles * machine.vectors(depth) * transform_cycles(span, span)
    cycles += box.tiles * machine.vectors(columns) * transform_cycles(span, design.tile[1:])
    traffic = (
        item
        * held.points
        * (held.in_point_pitch * (1 + blocks) + 2 * blocks * held.out_point_pitch * ceil_div(depth, piece))
    )
    cycles += (traffic + weights) / 64 + spill_cycles(traffic, held.total * item, machine)
    if design.filter_block:
        return cycles + _filter_cycles(problem, design, depth * columns) + weights / 64
    streamed = weights / MEMORY_BYTES_PER_CYCLE / 2 if weights * design.column_parts > SHARED_CACHE_BYTES else 0
    return cycles + spill_cycles(weights, weights + held.total * item, machine) + streamed


def _filter_cycles(problem: Problem, design: Design, pairs: int) -> float:
    transform = transform_cycles(problem.kernel, spans(problem.sweeps, design.tile)) if design.winograd else 0
    return pairs * (GATHER_CYCLES * problem.taps + transform / problem.machine.lanes)


def cycles(problem: Problem, design: Design, box: Box, hoisted: bool) -> float:
    units = box.count * ceil_div(problem.groups, design.group_block) * design.column_parts
    total = balanced(units, _box_cycles(problem, design, box), problem.threads)
    total *= crowding(sizes(problem, design, box).total * problem.machine.itemsize, problem.machine)
    if not design.filter_block and not hoisted:
        packing = _filter_cycles(problem, design, problem.groups * problem.in_channels * problem.out_channels)
        written = packed_elements(problem, design) * problem.machine.itemsize / MEMORY_BYTES_PER_CYCLE / 2
        total += (packing + written) / problem.threads
    return total


def winograd_tiles(problem: Problem) -> list[Ints]:
    spatial = problem.sweeps[1:]
    # With few channels there is too little to share between the transforms.
    if (
        not problem.machine.winograd
        or min(problem.in_channels, problem.out_channels) < 4
        or not all(s.is_plain for s in spatial)
    ):
        return []
    outputs = tuple(ceil_div(sweep.positions, sweep.dilation) for sweep in spatial)
    return [(1, *tile) for tile in tile_choices(problem.kernel, outputs)]


def group_blocks(problem: Problem) -> list[int]:
    """For narrow groups."""
    lanes = problem.machine.lanes
    is_narrow = problem.groups > 1 and problem.out_channels < 2 * lanes and problem.in_channels <= 64
    if not is_narrow or not problem.machine.microkernel.lanewise_tiles:
        return []
    return sorted({even_block(problem.groups, most, lanes) for most in (16, 64, 128)})


def candidates(problem: Problem) -> Iterator[tuple[Design, Box]]:
    machine, outputs, threads = problem.machine, problem.out_channels, problem.threads
    ones = (1,) * len(problem.sweeps)

    def column_splits(box: Box, most: int) -> Iterator[tuple[int, int]]:
        block = min(even_block(outputs, most, machine.panel), machine.padded(outputs))
        blocks = ceil_div(outputs, block)
        few = box.count * problem.groups < 4 * threads and threads > 1
        for parts in sorted({1, threads, 2 * threads} if few else {1}):
            yield block, ceil_div(blocks, ceil_div(blocks, parts))

    for box in shrinking_boxes(problem.sweeps, ones):
        for block, parts in dict.fromkeys([*column_splits(box, 64), *column_splits(box, 256)]):
            yield Design(box.positions, ones, block, parts), box
        for groups in group_blocks(problem):
            yield Design(box.positions, ones, outputs, 1, True, groups), box
    for tile in winograd_tiles(problem):
        for box in shrinking_boxes(problem.sweeps, tile):
            for block, parts in (
                dict.fromkeys([*column_splits(box, 32), *column_splits(box, 64)]) if box.tiles <= 256 else ()
            ):
                yield Design(box.positions, tile, block, parts), box
                if box.count <= 4 * threads:
                    piece = even_block(problem.in_channels, max(16, 2048 // block))
                    yield Design(box.positions, tile, block, parts, filter_block=piece), box


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem, hoisted: bool) -> Design:
    """``hoisted`` says that the weights are packed once, so that packing is free."""
    return min(candidates(problem), key=lambda pair: cycles(problem, pair[0], pair[1], hoisted))[0]
