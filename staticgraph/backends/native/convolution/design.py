"""The cost model for the convolution and its data gradient. It looks only at the shape and the processor.

``candidates`` lists designs: direct, lanewise or by Winograd, each with boxes from large to small. ``sizes`` says what
a thread holds in its scratch for one of them. ``cycles`` adds up the loads, the products, the transforms and the cache
traffic of one box, and spreads the boxes over the threads. ``choose`` takes the design with the fewest.
"""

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
from staticgraph.backends.native.cpu import Machine, ceil_div, even_block
from staticgraph.backends.native.microkernels import BF16
from staticgraph.ops.shaping import Ints

GATHER_CYCLES = 0.6  # For each weight.
INTERLEAVE_CYCLES = 0.4  # For each element of a box of lanewise groups with several channels.
APART_CYCLES = 8  # For each pixel of which a lanewise box takes only some channels: it reads parts of lines.
LISTING_CYCLES = 100  # For each lanewise product of integers.
PAIR_CYCLES = 1  # To round a vector to bfloat16,
QUANTIZE_CYCLES = 7  # and to find its scale and round it to bytes.
MEMORY_BYTES_PER_CYCLE = 4  # For each core.
CACHE_BYTES_PER_CYCLE = 64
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
    machine = problem.machine
    in_pitch = machine.padded(problem.in_channels) if design.winograd else problem.in_channels * design.group_block
    if machine.operand == BF16:
        in_pitch = problem.packed_channels
    if machine.is_integer and not design.lanewise:
        in_pitch = machine.words(problem.packed_channels) + problem.runs * bool(problem.run)
    out_pitch = problem.out_channels * design.group_block if design.lanewise else design.column_block
    if in_pitch * machine.itemsize % 1024 == 0:  # The rows of a register tile would share a few sets of the cache.
        in_pitch = machine.odd_lines(in_pitch)
    plain = Sizes(in_pitch, out_pitch, box.pixels_in * in_pitch, box.pixels_out * out_pitch)
    if not design.winograd:
        return plain
    points = math.prod(spans(problem.sweeps, design.tile))
    filters = points * machine.odd_lines(design.filter_block * out_pitch) if design.filter_block else 0
    return plain._replace(
        points=points,
        in_tile_pitch=in_pitch,
        in_point_pitch=machine.odd_lines(box.tiles * in_pitch),
        out_point_pitch=machine.odd_lines(box.tiles * out_pitch),
        filters=filters,
    )


def packed_elements(problem: Problem, design: Design) -> int:
    machine = problem.machine
    if design.winograd:
        blocks = problem.groups * ceil_div(problem.out_channels, design.column_block)
        points = math.prod(spans(problem.sweeps, design.tile))
        gains = machine.padded(problem.in_channels)
        return blocks * (points * machine.odd_lines(problem.in_channels * design.column_block) + gains)
    planes = problem.out_channels if design.lanewise else problem.groups
    columns = problem.groups if design.lanewise else problem.out_channels
    return planes * machine.padded(columns) * machine.words(problem.in_channels) * problem.taps


def part_columns(problem: Problem, design: Design) -> int:
    """The output channels of one task, in whole blocks."""
    blocks = ceil_div(problem.out_channels, design.column_block)
    return design.column_block * ceil_div(blocks, design.column_parts)


def pairing_cycles(elements: int, machine: Machine) -> float:
    return PAIR_CYCLES * elements / machine.lanes if machine.operand == BF16 else 0


def _lanewise_cycles(problem: Problem, design: Design, box: Box, held: Sizes) -> float:
    machine = problem.machine
    vectors = machine.vectors(design.group_block) * problem.out_channels
    products = machine.lanewise_cycles(box.tiles, vectors, problem.in_channels * problem.taps, 30 * box.phases)
    products += machine.is_integer * LISTING_CYCLES * vectors
    if design.group_block < problem.groups and not machine.cpu.portable:
        products += APART_CYCLES * (box.pixels_in + box.pixels_out)
    # The channels of a group lie apart in the box, so moving them is slower.
    interleaved = held.image if problem.in_channels > 1 else 0
    interleaved += held.results if problem.out_channels > 1 else 0
    held_bytes = held.total * machine.itemsize
    return products + INTERLEAVE_CYCLES * interleaved + spill_cycles(2 * held_bytes, held_bytes, machine)


def _direct_cycles(problem: Problem, box: Box, held: Sizes, columns: int) -> float:
    machine, item = problem.machine, problem.machine.itemsize
    depth = problem.packed_channels * problem.taps
    weight_bytes = machine.padded(columns) * depth * machine.operand.itemsize
    held_bytes = held.total * item
    traffic = (held.image * ceil_div(columns, machine.panel) + 2 * held.results) * item
    total = box.phases * machine.product_cycles(box.tiles, columns, ceil_div(depth, box.phases))
    total += spill_cycles(weight_bytes, weight_bytes + held_bytes, machine) + weight_bytes / CACHE_BYTES_PER_CYCLE
    if problem.run:
        total += box.pixels_in * machine.vectors(problem.in_channels) * QUANTIZE_CYCLES
    return total + spill_cycles(traffic, held_bytes, machine) + pairing_cycles(held.image, machine)


def _winograd_cycles(problem: Problem, design: Design, box: Box, held: Sizes, columns: int) -> float:
    machine, item = problem.machine, problem.machine.itemsize
    depth = problem.in_channels
    span = spans(problem.sweeps, design.tile)
    blocks = ceil_div(columns, design.column_block)
    block_depth = design.filter_block or depth
    k_blocks = ceil_div(depth, block_depth)
    weight_bytes = held.points * machine.padded(columns) * depth * item
    held_bytes = held.total * item
    traffic = item * held.points * (held.in_point_pitch * (1 + blocks) + 2 * blocks * held.out_point_pitch * k_blocks)
    total = held.points * k_blocks * (machine.product_cycles(box.tiles, columns, block_depth) + 20 * blocks)
    total += box.tiles * machine.vectors(depth) * transform_cycles(span, span)
    total += box.tiles * machine.vectors(columns) * transform_cycles(span, design.tile[1:])
    total += (traffic + weight_bytes) / CACHE_BYTES_PER_CYCLE + spill_cycles(traffic, held_bytes, machine)
    if design.filter_block:
        return total + _filter_cycles(problem, design, depth * columns) + weight_bytes / CACHE_BYTES_PER_CYCLE
    total += spill_cycles(weight_bytes, weight_bytes + held_bytes, machine)
    if weight_bytes * design.column_parts > SHARED_CACHE_BYTES:
        total += weight_bytes / MEMORY_BYTES_PER_CYCLE / 2
    return total


def _box_cycles(problem: Problem, design: Design, box: Box, held: Sizes) -> float:
    machine = problem.machine
    columns = min(problem.out_channels, part_columns(problem, design))
    moving = 400 + box.move_cycles(box.extent_in, machine.vectors(problem.in_channels * design.group_block))
    moving += ceil_div(columns, design.column_block) * box.move_cycles(box.extent_out, machine.vectors(held.out_pitch))
    if design.lanewise:
        return moving + _lanewise_cycles(problem, design, box, held)
    if design.winograd:
        return moving + _winograd_cycles(problem, design, box, held, columns)
    return moving + _direct_cycles(problem, box, held, columns)


def _filter_cycles(problem: Problem, design: Design, pairs: int) -> float:
    transform = transform_cycles(problem.kernel, spans(problem.sweeps, design.tile)) if design.winograd else 0
    return pairs * (GATHER_CYCLES * problem.taps + transform / problem.machine.lanes)


def cycles(problem: Problem, design: Design, box: Box, hoisted: bool) -> float:
    units = box.count * ceil_div(problem.groups, design.group_block) * design.column_parts
    held = sizes(problem, design, box)
    total = balanced(units, _box_cycles(problem, design, box, held), problem.threads)
    total *= crowding(held.total * problem.machine.itemsize, problem.machine)
    if not design.filter_block and not hoisted:
        packing = _filter_cycles(problem, design, problem.groups * problem.in_channels * problem.out_channels)
        written = packed_elements(problem, design) * problem.machine.itemsize / MEMORY_BYTES_PER_CYCLE / 2
        total += (packing + written) / problem.threads
    return total


def winograd_tiles(problem: Problem) -> list[Ints]:
    spatial = problem.sweeps[1:]
    # With few channels there is too little to share between the transforms.
    has_channels = min(problem.in_channels, problem.out_channels) >= 4
    if not (problem.machine.winograd and has_channels and all(sweep.is_plain for sweep in spatial)):
        return []
    outputs = tuple(ceil_div(sweep.positions, sweep.dilation) for sweep in spatial)
    return [(1, *tile) for tile in tile_choices(problem.kernel, outputs)]


def group_blocks(problem: Problem) -> list[int]:
    """For narrow groups."""
    lanes = problem.machine.lanes
    is_narrow = problem.groups > 1 and problem.out_channels < 2 * lanes and problem.in_channels <= 64
    if not is_narrow or problem.run or not problem.machine.microkernel.lanewise_tiles:
        return []
    is_depthwise = problem.in_channels == problem.out_channels == 1
    limits = (4,) * problem.machine.is_integer + (16, 64, 128) + (240,) * is_depthwise
    return sorted({even_block(problem.groups, most, lanes) for most in limits})


def candidates(problem: Problem) -> Iterator[tuple[Design, Box]]:
    machine, threads = problem.machine, problem.threads
    outputs = problem.out_channels
    ones = (1,) * len(problem.sweeps)

    def column_splits(box: Box, most: int) -> Iterator[tuple[int, int]]:
        block = min(even_block(outputs, most, machine.panel), machine.padded(outputs))
        blocks = ceil_div(outputs, block)
        few = box.count * problem.groups < 4 * threads and threads > 1
        for parts in sorted({1, threads, 2 * threads} if few else {1}):
            yield block, ceil_div(blocks, ceil_div(blocks, parts))

    # A product of few rows divides only its columns, and blocks of 96 share out more widths evenly.
    widths = (64, 256, 96) if machine.is_integer and threads > 1 else (64, 256)
    for box in shrinking_boxes(problem, ones):
        is_depthwise = machine.is_integer and problem.in_channels == 1 and group_blocks(problem)  # Else it is padded.
        splits = dict.fromkeys(split for most in widths for split in column_splits(box, most))
        for block, parts in () if is_depthwise else splits:
            yield Design(box.positions, ones, block, parts), box
        for groups in group_blocks(problem):
            yield Design(box.positions, ones, outputs, lanewise=True, group_block=groups), box
    for tile in winograd_tiles(problem):
        for box in shrinking_boxes(problem, tile):
            if box.tiles > 256:
                continue
            for block, parts in dict.fromkeys([*column_splits(box, 32), *column_splits(box, 64)]):
                yield Design(box.positions, tile, block, parts), box
                if box.count <= 4 * threads:
                    channels = even_block(problem.in_channels, max(16, 2048 // block))
                    yield Design(box.positions, tile, block, parts, filter_block=channels), box


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem, hoisted: bool) -> Design:
    """``hoisted`` says that the weights are packed once, so that packing is free."""
    return min(candidates(problem), key=lambda pair: cycles(problem, pair[0], pair[1], hoisted))[0]
