"""The launch of filter_gradient.h."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from staticgraph.backends.native import contract
from staticgraph.backends.native.blocks import Epilogue, Tile, block_widths, load_part, totals_bytes
from staticgraph.backends.native.contract import Part, Parts
from staticgraph.backends.native.convolution import winograd
from staticgraph.backends.native.convolution.forward import pixel_tile
from staticgraph.backends.native.convolution.geometry import (
    Problem,
    Sweep,
    dense_strides,
    forward_sweep,
    rows_at,
    rows_of_grid,
    spans,
    tap_offsets,
)
from staticgraph.backends.native.convolution.gradient_design import (
    BLOCK_POSITIONS,
    choose,
    count_items,
    cycles,
    sizes,
)
from staticgraph.backends.native.cpu import LINE_BYTES, Machine, Scratch, ceil_div, round_up
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.unit import driver
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.extents import maximum, minimum, surely_at_most
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.convolution import FilterGradient

WINOGRAD_SHARE = 0.75  # Of its estimate, that it takes beside direct sums of pairs.


def _least_cycles(problem: Problem) -> float:
    problem, design = problem.usual, choose(problem.usual)
    estimate = cycles(problem, design, problem.box(design.positions, design.tile))
    return estimate * WINOGRAD_SHARE if design.winograd else estimate


class GradientKernel:
    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        op = cast(FilterGradient, node.op)
        self.kernel, self.node = kernel, node
        batch = node.inputs[0].dims[0]
        sweeps = (Sweep(batch, batch), *map(forward_sweep, op.window.axes))
        self.problem = Problem(sweeps, op.groups, int(node.dims[1]), int(node.dims[0]) // op.groups, machine)
        in_pairs = machine.for_product(node)
        if in_pairs and self.problem.in_channels * self.problem.taps >= machine.lanes:  # Images pair by whole vectors.
            paired = replace(self.problem, machine=in_pairs, units=(2, *[1] * len(op.window.axes)))
            self.problem = min(self.problem, paired, key=_least_cycles)
        self.design = choose(self.problem.usual)
        self.machine = self.problem.machine
        self.box = self.problem.box(self.design.positions, self.design.tile)
        self.splits = minimum(self.design.splits, self.box.count)
        self.held = sizes(self.problem, self.design, self.box)
        self._lay_out_memory()

    def _lay_out_memory(self) -> None:
        problem, design, held = self.problem, self.design, self.held
        item = problem.machine.itemsize
        self.sums_bytes = round_up(held.sums * item, LINE_BYTES)
        # The finished sums pass through the image's place, a strip at a time.
        own = Scratch(maximum(held.image, contract.GRADIENT_STRIP * held.sums // held.sums_pitch) * item)
        self.gradient_at = own.take(held.gradient * item)
        self.sums_at = own.take(0 if surely_at_most(2, self.splits) else self.sums_bytes)
        self.in_points_at = own.take(held.points * held.in_point_pitch * item)
        self.out_points_at = own.take(held.points * held.out_point_pitch * item)
        self.point_sums_at = own.take(held.points * held.sums_point_pitch * item)
        self.scratch_bytes = own.nbytes

        items = count_items(problem, design)
        slots = items // ceil_div(problem.in_channels, design.in_block)
        shared = Scratch(slots * totals_bytes(self.kernel))
        self.partials_at = shared.take(items * self.splits * self.sums_bytes if design.splits > 1 else 0)
        self.workspace_bytes = shared.nbytes

    def _direct(self) -> contract.DirectGradient:
        problem, design, held = self.problem, self.design, self.held
        sweeps = problem.sweeps
        ins = dense_strides(self.box.extent_in, held.in_pitch)
        taps = tap_offsets([[pixel for _, pixel in sweep.phases[0]] for sweep in sweeps], ins)
        # The rows of a register tile are neighbouring channels of one tap, which share a cache line.
        counts = block_widths(problem.in_channels, design.in_block)
        a_rows = [[tap + i * design.group_block for tap in taps for i in range(count)] for count in counts]
        c_rows = [rows_of_grid((problem.taps, n), (held.sums_pitch, problem.taps * held.sums_pitch)) for n in counts]
        return contract.DirectGradient(
            a_rows=rows_at(a_rows[0]),
            c_rows=c_rows[0],
            short_a_rows=rows_at(a_rows[-1]),
            short_c_rows=c_rows[-1],
            in_steps=[stride * sweep.stride for stride, sweep in zip(ins, sweeps, strict=True)],
            out_steps=dense_strides(self.box.extent_out, held.out_pitch),
            most_depth=BLOCK_POSITIONS,
        )

    def _winograd(self) -> contract.WinogradGradient:
        box, held = self.box, self.held
        return contract.WinogradGradient(
            points=held.points,
            points_pitch=held.sums_point_pitch,
            in_tiles=box.tiling(box.extent_in, held.in_pitch, held.in_tile_pitch, held.in_point_pitch),
            out_tiles=box.tiling(box.extent_out, held.out_pitch, held.out_tile_pitch, held.out_point_pitch),
            point_strides=dense_strides(spans(box.sweeps, box.tile), held.sums_point_pitch),
            tap_strides=dense_strides(self.problem.kernel, held.sums_pitch),
            in_points_at=self.in_points_at,
            out_points_at=self.out_points_at,
            point_sums_at=self.point_sums_at,
        )

    def _load(self, x: Tensor, channels: int, width: int, literal: bool) -> Part:
        groups, block = self.problem.groups, self.design.group_block
        if self.design.lanewise:
            tile = pixel_tile(x.ndim, block_widths(groups, block, channels), channels, block)
        else:
            tile = pixel_tile(x.ndim, block_widths(channels, width))
        return load_part(self.kernel, x, tile, value_type(x.dtype), literal)

    def _parts(self, literal: bool) -> Parts:
        problem, design, node = self.problem, self.design, self.node
        widths = block_widths(problem.in_channels, design.in_block, problem.taps)
        epilogue = Epilogue(self.kernel, Tile((0,), tuple(range(1, node.ndim)), widths), self.machine, literal)
        parts = Parts(
            entry=Part(function=driver("filter_gradient.h", "sg_run_filter_gradient", problem.machine.operand.c_type)),
            load=self._load(node.inputs[0], problem.in_channels, design.in_block, literal),
            second_load=self._load(node.inputs[1], problem.out_channels, design.out_block, literal),
            store=epilogue.store(),
            totals=epilogue.totals(),
        )
        if not design.winograd:
            return parts
        each = [winograd.matrices(m, r) for m, r in zip(design.tile[1:], problem.kernel, strict=True)]
        return replace(  # The forward algorithm, transposed.
            parts,
            in_transform=winograd.transform(tuple(m.input for m in each)),
            out_transform=winograd.transform(tuple(winograd.transposed(m.output) for m in each)),
            filter_transform=winograd.transform(tuple(winograd.transposed(m.filter) for m in each)),
        )

    def _params(self) -> contract.Gradient:
        problem, design = self.problem, self.design
        return contract.Gradient(
            input=self.box.region_in(self.held.in_pitch),
            output=self.box.region_out(self.held.out_pitch),
            boxes=self.box.count,
            positions=self.box.tiles,
            splits=self.splits,
            groups=problem.groups,
            group_block=design.group_block,
            group_blocks=ceil_div(problem.groups, design.group_block),
            in_channels=problem.in_channels,
            out_channels=problem.out_channels,
            taps=problem.taps,
            in_block=design.in_block,
            in_blocks=ceil_div(problem.in_channels, design.in_block),
            out_block=design.out_block,
            out_blocks=ceil_div(problem.out_channels, design.out_block),
            lanewise=design.lanewise,
            sums_pitch=self.held.sums_pitch,
            direct=self._direct(),
            winograd=self._winograd() if design.winograd else None,
            sums_bytes=self.sums_bytes,
            slot_bytes=totals_bytes(self.kernel),
            partials_at=self.partials_at,
            gradient_at=self.gradient_at,
            sums_at=self.sums_at,
        )

    def launch(self, literal: bool) -> Launch:
        return Launch(self._parts(literal), self._params(), self.problem.threads)
