"""The launch of filter_gradient.h."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.backends.native.blocks import Tile, block_widths, load_part, store_parts, totals_bytes
from staticgraph.backends.native.convolution import winograd
from staticgraph.backends.native.convolution.forward import pixel_tile
from staticgraph.backends.native.convolution.geometry import (
    Box,
    Problem,
    Sweep,
    dense_strides,
    forward_sweep,
    grid,
    spans,
)
from staticgraph.backends.native.convolution.gradient_design import STRIP, choose, count_items, sizes
from staticgraph.backends.native.cpu import LINE_BYTES, Machine, Scratch, ceil_div, round_up
from staticgraph.backends.native.launch import Launch, Part, pack
from staticgraph.backends.native.source import driver
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.convolution import FilterGradient


class GradientKernel:
    def __init__(
        self, kernel: Kernel, node: Tensor, op: FilterGradient, machine: Machine, allow_winograd: bool
    ) -> None:
        self.kernel, self.node, batch = kernel, node, node.inputs[0].dims[0]
        sweeps = (Sweep(batch, batch), *map(forward_sweep, op.window.axes))
        self.problem = problem = Problem(
            sweeps, op.groups, node.dims[1], node.dims[0] // op.groups, machine, allow_winograd
        )
        self.design = design = choose(problem)
        self.box = Box(sweeps, design.positions, design.tile)
        self.held = held = sizes(problem, design, self.box)
        item, items = machine.itemsize, count_items(problem, design)
        sums_bytes = round_up(held.sums * item, LINE_BYTES)
        # The finished sums pass through the image's place, a strip at a time.
        own = Scratch(max(held.image, STRIP * held.sums // held.sums_pitch) * item)
        shared = Scratch(items // ceil_div(problem.in_channels, design.in_block) * totals_bytes(kernel))
        self.memory = {
            "slot_bytes": totals_bytes(kernel),
            "sums_bytes": sums_bytes,
            "gradient_at": own.take(held.gradient * item),
            "sums_at": own.take(sums_bytes if design.splits == 1 else 0),
            "in_points_at": own.take(held.points * held.in_point_pitch * item),
            "out_points_at": own.take(held.points * held.out_point_pitch * item),
            "point_sums_at": own.take(held.points * held.sums_point_pitch * item),
            "partials": shared.take(items * design.splits * sums_bytes if design.splits > 1 else 0),
        }
        self.workspace_bytes, self.scratch_bytes = shared.nbytes, own.nbytes

    def _direct_tables(self) -> dict[str, Any]:
        problem, design, held, sweeps = self.problem, self.design, self.held, self.problem.sweeps
        ins = dense_strides(self.box.extent_in, held.in_pitch)
        taps = grid([[pixel for _, pixel in sweep.phases[0]] for sweep in sweeps], ins)
        # The rows of a register tile are neighbouring channels of one tap, which share a cache line.
        counts = block_widths(problem.in_channels, design.in_block)
        a_rows = [np.add.outer(taps, np.arange(count) * design.group_block).ravel() for count in counts]
        c_rows = [grid([range(problem.taps), range(count)], (1, problem.taps)) * held.sums_pitch for count in counts]
        return {
            "a_rows": np.concatenate(a_rows),
            "c_rows": np.concatenate(c_rows),
            "in_steps": [stride * sweep.stride for stride, sweep in zip(ins, sweeps, strict=True)],
            "out_steps": dense_strides(self.box.extent_out, held.out_pitch),
            "most_depth": 128,
        }

    def _winograd_tables(self) -> dict[str, Any]:
        box, held = self.box, self.held
        return {
            "points": held.points,
            "tiles": box.tiles,
            "points_pitch": held.sums_point_pitch,
            "in_tiles": box.tiling(box.extent_in, held.in_pitch, held.in_tile_pitch, held.in_point_pitch),
            "out_tiles": box.tiling(box.extent_out, held.out_pitch, held.out_tile_pitch, held.out_point_pitch),
            "point_strides": dense_strides(spans(box.sweeps, box.tile), held.sums_point_pitch),
            "tap_strides": dense_strides(self.problem.kernel, held.sums_pitch),
        }

    def launch(self) -> Launch:
        problem, design, node = self.problem, self.design, self.node
        real, block = value_type(node.dtype), design.group_block
        parts = {"entry": Part(driver("filter_gradient.h", "sg_filter_gradient", real))}
        blocking = ((problem.in_channels, design.in_block), (problem.out_channels, design.out_block))
        for place, (x, (total, width)) in enumerate(zip(node.inputs, blocking, strict=True)):
            lanewise = pixel_tile(x.ndim, block_widths(problem.groups, block, total), total, block)
            tile = lanewise if design.lanewise else pixel_tile(x.ndim, block_widths(total, width))
            parts[f"load[{place}]"] = load_part(self.kernel, x, tile, real)
        parts |= store_parts(
            self.kernel, Tile((0,), tuple(range(1, node.ndim)), block_widths(*blocking[0], problem.taps))
        )
        if design.winograd:  # The forward algorithm, transposed.
            each = [winograd.matrices(m, r) for m, r in zip(design.tile[1:], problem.kernel, strict=True)]
            parts["transform[0]"] = winograd.transform(tuple(m.input for m in each))
            parts["transform[1]"] = winograd.transform(tuple(winograd.transposed(m.output) for m in each))
            parts["transform[2]"] = winograd.transform(tuple(winograd.transposed(m.filter) for m in each))
        params = {
            "in": self.box.region_in(self.held.in_pitch),
            "out": self.box.region_out(self.held.out_pitch),
            "boxes": self.box.count,
            "splits": design.splits,
            "groups": problem.groups,
            "group_block": block,
            "group_blocks": ceil_div(problem.groups, block),
            "in_channels": problem.in_channels,
            "out_channels": problem.out_channels,
            "taps": problem.taps,
            "in_block": design.in_block,
            "in_blocks": ceil_div(*blocking[0]),
            "out_block": design.out_block,
            "out_blocks": ceil_div(*blocking[1]),
            "lanewise": design.lanewise,
            "sums_pitch": self.held.sums_pitch,
            **(self._winograd_tables() if design.winograd else self._direct_tables()),
            **self.memory,
        }
        return Launch(parts, pack("filter_gradient.h", "gradient_params", params), problem.threads)
