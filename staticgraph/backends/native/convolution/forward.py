"""The launches of convolution.h and filters.h, and the operators that stand for them in a graph.

``lower`` chooses a design, and replaces a convolution by two nodes that carry it: one packs the weights, and one
convolves. So the packing of weights that never change can leave the step like any other node. The builders below choose
nothing more. They lay out the scratch for the design, and fill the drivers' records.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from staticgraph.backends.native import contract
from staticgraph.backends.native.blocks import Epilogue, Tile, block_widths, load_part, totals_bytes
from staticgraph.backends.native.contract import Part, Parts
from staticgraph.backends.native.convolution import winograd
from staticgraph.backends.native.convolution.borders import border_tables, bordered_axes
from staticgraph.backends.native.convolution.design import (
    GATHER_CYCLES,
    Design,
    choose,
    cycles,
    packed_elements,
    part_columns,
    sizes,
)
from staticgraph.backends.native.convolution.geometry import (
    Problem,
    Sweep,
    backward_sweep,
    dense_strides,
    forward_sweep,
    grid,
    offset_table,
    rows_of_grid,
    spans,
    tap_offsets,
)
from staticgraph.backends.native.cpu import TASKS_PER_THREAD, Machine, Scratch, ceil_div, round_up
from staticgraph.backends.native.image import WORD_BYTES, Launch
from staticgraph.backends.native.microkernels import BF16
from staticgraph.backends.native.record import Grid
from staticgraph.backends.native.unit import driver
from staticgraph.backends.native.vector_loops import loop_for
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.dtypes import FLOAT32, Array, extremes
from staticgraph.ir.extents import maximum, minimum
from staticgraph.ir.program import Access, Buffer, Kernel
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.convolution import Convolution, ConvolutionPass, Deconvolution
from staticgraph.ops.quantized import BYTES
from staticgraph.ops.shaping import Ints

STAGED_VALUES = 2048
WINOGRAD_SHARE = 0.87  # Of its estimate, that it takes beside a direct convolution in a narrower type.
GUARD_WEIGHTS = 8192  # That the guard packs at once. A panel of one channel always fits.


@dataclass(frozen=True)
class Planned(Op):
    kind = Kind.HEAVY
    problem: Problem
    design: Design
    backward: bool  # A data gradient or deconvolution, which sums over the first axis of the weights.

    def tile(self, x: Tensor, is_result: bool) -> Tile:
        """Which axes of the input or of the result are its pixels, and which its channels."""
        return pixel_tile(x.ndim, ())


@dataclass(frozen=True)
class PackFilters(Planned):
    def infer(self, w: Tensor) -> Spec:
        return Spec((packed_elements(self.problem, self.design),), w.dtype)


@dataclass(frozen=True, kw_only=True)
class PlannedConvolution(Convolution, Planned):
    """Of an image and its weights: packed, unless the design transforms them on the way, and for Winograd's guard also
    as they are."""

    direct_flops: int

    @property
    def name(self) -> str:
        return "deconvolution" if self.backward else "convolution"

    def infer(self, x: Tensor, *weights: Tensor) -> Spec:
        batch, *size = (sweep.size_out for sweep in self.problem.sweeps)
        return Spec(
            (batch, self.problem.groups * self.problem.out_channels, *size), FLOAT32 if x.dtype in BYTES else x.dtype
        )

    def reference(self, *operands: Array) -> Array:
        raise NotImplementedError(self.name)

    def flops(self, node: Tensor) -> int:
        return self.direct_flops


def _packing(problem: Problem, design: Design, backward: bool) -> PackFilters:
    """Without what the layout does not depend on, so that the plans for other sizes share the packed filters."""
    sweeps = tuple(Sweep(1, 1, phases=sweep.phases) for sweep in problem.sweeps)
    layout = Design((), design.tile, design.column_block if design.winograd else 0, lanewise=design.lanewise)
    return PackFilters(replace(problem, sweeps=sweeps), layout, backward)


def least_cycles(problem: Problem, hoisted: bool) -> float:
    problem, design = problem.usual, choose(problem.usual, hoisted)
    estimate = cycles(problem, design, problem.box(design.positions, design.tile), hoisted)
    return estimate * WINOGRAD_SHARE if design.winograd else estimate


def problem_of(node: Tensor, machine: Machine) -> Problem:
    op, x = cast(ConvolutionPass, node.op), node.inputs[0]
    sweep = backward_sweep if isinstance(op, Deconvolution) else forward_sweep
    sweeps = (Sweep(x.dims[0], x.dims[0]), *map(sweep, op.window.axes))
    return Problem(sweeps, op.groups, int(x.dims[1]) // op.groups, int(node.dims[1]) // op.groups, machine)


def lower(node: Tensor, invariant: Collection[int], machine: Machine) -> Tensor:
    op = cast(ConvolutionPass, node.op)
    x, w = node.inputs
    backward, problem = isinstance(op, Deconvolution), problem_of(node, machine)
    in_pairs = machine.for_product(node)
    problems = [problem] if in_pairs is None else [problem, replace(problem, machine=in_pairs)]
    problem = min(problems, key=lambda own: least_cycles(own, 1 in invariant)) if in_pairs else problem
    design = choose(problem.usual, 1 in invariant)
    packed = [] if design.filter_block else [_packing(problem, design, backward)(w)]
    weights = [*packed, w] if design.winograd else packed
    return PlannedConvolution(problem, design, backward, op.window, op.groups, direct_flops=op.flops(node))(x, *weights)


def pixel_tile(ndim: int, widths: Ints, interleave: int = 1, plane: int = 0) -> Tile:
    return Tile((0, *range(2, ndim)), (1,), widths, interleave, plane, in_lines=True)


def _matrices(op: Planned) -> list[winograd.Matrices]:
    return [winograd.matrices(m, r) for m, r in zip(op.design.tile[1:], op.problem.kernel, strict=True)]


def _filter_transform(op: Planned) -> Part | None:
    return winograd.transform(tuple(m.filter for m in _matrices(op))) if op.design.winograd else None


def taps_in_use(problem: Problem) -> Array:
    """Their row-major numbers, in the order in which the phases read them."""
    taps, phases = dense_strides(problem.kernel, 1), itertools.product(*(sweep.phases for sweep in problem.sweeps[1:]))
    return np.concatenate([grid([[j for j, _ in axis] for axis in phase], taps) for phase in phases])


def _filter_layout(op: Planned, weights: Access | None) -> contract.FilterLayout:
    problem, design = op.problem, op.design
    spatial = problem.sweeps[1:]
    planes, columns = problem.groups, problem.out_channels
    strides = (0,) * (2 + len(spatial)) if weights is None else weights.strides
    depth_stride, column_stride = strides[:2] if op.backward else strides[1::-1]
    plane_stride = strides[0] * (problem.in_channels if op.backward else problem.out_channels)
    if design.lanewise:
        planes, columns = columns, planes
        plane_stride, column_stride = column_stride, plane_stride
    elif problem.machine.is_integer:
        columns = round_up(columns, problem.machine.panel)
    span = spans(problem.sweeps, design.tile) if design.winograd else ()
    return contract.FilterLayout(
        planes=planes,
        depth=problem.packed_channels if problem.machine.is_integer and not design.lanewise else problem.in_channels,
        columns=columns,
        taps=problem.taps,
        panel=problem.machine.lanes if design.lanewise else problem.machine.panel,
        plane_stride=plane_stride,
        depth_stride=depth_stride,
        column_stride=column_stride,
        tap_offsets=grid(list(map(range, problem.kernel)), strides[2:]),
        tap_places=np.argsort(taps_in_use(problem)),
        points=math.prod(span) if span else 0,
        column_block=design.column_block,
        axes=len(span),
        kernel=problem.kernel,
        spans=span,
    )


def packed_filters(op: PackFilters, w: Array) -> Array:
    """What filters.h makes of the weights, with one lane and without Winograd. Portable C keeps that in flash."""
    assert op.problem.machine.lanes == 1 and not op.design.winograd
    f = _filter_layout(op, Access(Buffer(w.nbytes), w.dtype, w.shape, dense_strides(w.shape, 1)))
    taps = np.asarray(f.tap_offsets)[np.argsort(np.asarray(f.tap_places))].tolist()
    panels = (range(first, min(first + f.panel, f.columns)) for first in range(0, f.columns, f.panel))
    plane = np.concatenate([grid([taps, range(f.depth), c], (1, f.depth_stride, f.column_stride)) for c in panels])
    return w.reshape(-1)[grid([range(f.planes), plane.tolist()], (f.plane_stride, 1))]


class PackKernel:
    workspace_bytes = 0

    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        self.node = node
        self.op = cast(PackFilters, node.op)
        self.threads = machine.threads_for(node.count * GATHER_CYCLES)
        own = self.op.problem.machine
        staged = self.op.problem.taps * contract.PAIRED_CHANNELS * own.panel if own.operand == BF16 else 0
        self.scratch_bytes = staged * own.itemsize
        self.arrays = [kernel.reads[node.inputs[0]], kernel.writes[node]]

    def launch(self, literal: bool) -> Launch:
        entry = Part(
            function=driver("filters.h", "sg_pack_filters", self.op.problem.machine.operand.c_type), args=self.arrays
        )
        parts = Parts(entry=entry, filter_transform=_filter_transform(self.op))
        return Launch(parts, _filter_layout(self.op, self.arrays[0]), self.threads)


class ConvolutionKernel:
    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        op = cast(Planned, node.op)
        self.kernel, self.node, self.op = kernel, node, op
        problem, design = op.problem, op.design
        self.machine = problem.machine
        self.box = problem.box(design.positions, design.tile)
        self.held = sizes(problem, design, self.box)
        self.slots = minimum(self.box.count, 2 * problem.threads * TASKS_PER_THREAD if problem.threads > 1 else 1)
        self.workspace_bytes = self.slots * totals_bytes(kernel)
        self._lay_out_scratch()

    def _lay_out_scratch(self) -> None:
        problem, design, held = self.op.problem, self.op.design, self.held
        item = problem.machine.itemsize
        pixels = problem.machine.padded(self.box.pixels_in) if design.winograd else 0  # The guard reads whole vectors.
        own = Scratch(maximum(held.image, pixels * held.in_pitch) * item)
        self.magnitudes_at = own.take(pixels * item)
        per_channel = problem.taps * min(problem.machine.panel, design.column_block)
        self.guard_depth = min(problem.in_channels, GUARD_WEIGHTS // per_channel) if design.winograd else 0
        self.guard_filters_at = own.take(self.guard_depth * per_channel * item)
        self.packed_block_at = own.take(WORD_BYTES if design.winograd else 0)
        self.gains_at = own.take(held.in_pitch * item if design.filter_block else 0)
        self.results_at = own.take(held.results * item)
        self.in_points_at = own.take(held.points * held.in_point_pitch * item)
        self.out_points_at = own.take(held.points * held.out_point_pitch * item)
        self.filters_at = own.take(held.filters * item)
        self.sorted_at = own.take(2 * WORD_BYTES * self.box.tiles if bordered_axes(problem) else 0)
        self.quantizing = None
        if problem.run:
            staged = max(1, min(STAGED_VALUES, problem.machine.cpu.limits.roomy_bytes // 32) // problem.in_channels)
            staged_at = own.take(staged * problem.in_channels * item)
            self.quantizing = contract.Quantizing(run=problem.run, staged_pixels=staged, staged_at=staged_at)
        elif (dtype := self.node.inputs[0].dtype) in BYTES:
            self.quantizing = contract.Quantizing(run=0, least_byte=int(extremes(dtype)[0]))
        self.scratch_bytes = own.nbytes

    def _direct(self) -> contract.DirectConvolution:
        problem, box = self.op.problem, self.box
        sweeps = problem.sweeps
        machine, lanewise = problem.machine, self.op.design.lanewise
        pitch = self.held.in_pitch if machine.is_integer else machine.words(self.held.in_pitch)
        ins = dense_strides(box.extent_in, pitch)
        outs = dense_strides(box.extent_out, self.held.out_pitch)
        phases = list(itertools.product(*(sweep.phases for sweep in sweeps)))
        taps = [tap_offsets([[pixel for _, pixel in axis] for axis in phase], ins) for phase in phases]
        depth = problem.in_channels if lanewise else machine.words(problem.run or problem.in_channels)
        most_depth = machine.words(machine.most_depth(1 if lanewise else problem.out_channels))
        if problem.run:
            taps = [[tap + run * (depth + 1) for tap in phase for run in range(problem.runs)] for phase in taps]
            most_depth = max(most_depth, depth)
        if machine.is_integer and not machine.cpu.portable:
            most_depth = depth * sum(map(len, taps))
        last = sweeps[-1]
        # Taps along a row are one run of memory, which matters most where there are few channels.
        merges = len(phases) == 1 and last.reach == last.taps and pitch == depth * self.op.design.group_block
        borders = border_tables(problem, ins, depth, merges)
        if merges:
            taps = [taps[0][:: last.taps]]
            depth *= last.taps
        counts = [len(phase) for phase in taps]
        starts = itertools.accumulate([0, *counts])
        places = tap_offsets([range(len(sweep.phases)) for sweep in sweeps], outs)
        return contract.DirectConvolution(
            a_rows=rows_of_grid(box.positions, [step * sweep.stride for step, sweep in zip(ins, sweeps, strict=True)]),
            c_rows=rows_of_grid(
                box.positions, [step * len(axis.phases) for step, axis in zip(outs, sweeps, strict=True)]
            ),
            a_taps=[offset for phase in taps for offset in phase],
            phases=len(phases),
            phase_table=[word for phase in zip(starts, counts, places, strict=False) for word in phase],
            depth=depth,
            most_depth=most_depth,
            sorted_at=self.sorted_at,
            **borders,
        )

    def _guard(self) -> contract.WinogradGuard:
        box, problem, tile = self.box, self.op.problem, self.op.design.tile

        def places(counts: Ints, extent: Ints = box.extent_in, pitch: int = 1) -> Array | Grid:
            return offset_table(counts, box.tile_strides(extent, pitch))

        return contract.WinogradGuard(
            pixels=box.pixels_in,
            ratio=winograd.safe_ratio(tile[1:], problem.kernel, problem.in_channels),
            has_thin_windows=math.prod(sweep.fewest_pixels for sweep in problem.sweeps) < 2,
            tiles=box.tile_starts(box.extent_in, 1),
            tile_pixels=places(spans(problem.sweeps, tile)),
            windows=places(tile[1:]),
            results=places(tile[1:], box.extent_out, self.held.out_pitch),
            outputs=math.prod(tile),
            taps=places(problem.kernel),
            tap_offsets=places(problem.kernel, pitch=self.held.in_pitch),
            most_depth=self.guard_depth,
            magnitudes_at=self.magnitudes_at,
            filters_at=self.guard_filters_at,
            packed_block_at=self.packed_block_at,
        )

    def _winograd(self) -> contract.WinogradConvolution:
        box, held, design = self.box, self.held, self.op.design
        return contract.WinogradConvolution(
            in_tiles=box.tiling(box.extent_in, held.in_pitch, held.in_tile_pitch, held.in_point_pitch),
            out_tiles=box.tiling(box.extent_out, held.out_pitch, held.out_pitch, held.out_point_pitch),
            depth=design.filter_block or self.op.problem.in_channels,
            transforms_filters=design.filter_block > 0,
            in_points_at=self.in_points_at,
            out_points_at=self.out_points_at,
            filters_at=self.filters_at,
            gains_at=self.gains_at,
            guard=self._guard(),
        )

    @property
    def _weights(self) -> list[Access]:
        return [self.kernel.reads[w] for w in self.node.inputs[1:]]

    def _parts(self, literal: bool) -> Parts:
        problem, design = self.op.problem, self.op.design
        x = self.node.inputs[0]
        word_part = f"sg_u{32 // problem.machine.microkernel.depth_interleave}"
        kind = word_part if x.dtype in BYTES else value_type(x.dtype)
        inputs, outputs = problem.in_channels, problem.out_channels
        in_tile, out_tile = self.op.tile(x, is_result=False), self.op.tile(self.node, is_result=True)
        if design.lanewise:
            block = design.group_block
            in_tile = pixel_tile(x.ndim, block_widths(problem.groups, block, inputs), inputs, block)
            out_tile = pixel_tile(x.ndim, block_widths(problem.groups, block, outputs), outputs, block)
        else:
            in_tile = replace(in_tile, widths=(inputs,))
            out_tile = replace(out_tile, widths=block_widths(outputs, design.column_block))
        epilogue = Epilogue(self.kernel, out_tile, self.machine, literal)
        return Parts(
            entry=Part(
                function=driver("convolution.h", "sg_run_convolution", problem.machine.operand.c_type),
                args=self._weights,
            ),
            load=load_part(self.kernel, x, in_tile, kind, literal, loop_for(max(in_tile.widths), self.machine)),
            store=epilogue.store(),
            totals=epilogue.totals(),
            in_transform=winograd.transform(tuple(m.input for m in _matrices(self.op))) if design.winograd else None,
            out_transform=winograd.transform(tuple(m.output for m in _matrices(self.op))) if design.winograd else None,
            filter_transform=_filter_transform(self.op) if design.filter_block else None,
        )

    def _params(self) -> contract.Convolution:
        problem, design = self.op.problem, self.op.design
        return contract.Convolution(
            filters=_filter_layout(self.op, self._weights[-1] if design.winograd else None),
            input=self.box.region_in(self.held.in_pitch),
            output=self.box.region_out(self.held.out_pitch),
            boxes=self.box.count,
            rows=self.box.tiles,
            groups=problem.groups,
            group_block=design.group_block,
            group_blocks=ceil_div(problem.groups, design.group_block),
            in_channels=problem.in_channels,
            out_channels=problem.out_channels,
            column_block=design.column_block,
            column_parts=design.column_parts,
            part_columns=part_columns(problem, design),
            lanewise=design.lanewise,
            direct=None if design.winograd else self._direct(),
            winograd=self._winograd() if design.winograd else None,
            quantizing=self.quantizing,
            slots=self.slots,
            slot_bytes=totals_bytes(self.kernel),
            results_at=self.results_at,
        )

    def launch(self, literal: bool) -> Launch:
        return Launch(self._parts(literal), self._params(), self.op.problem.threads)
