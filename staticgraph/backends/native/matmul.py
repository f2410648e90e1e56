"""Blocking for matmul.h."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from staticgraph.backends.native.blocks import Tile, block_widths, store_parts, totals_bytes
from staticgraph.backends.native.cpu import (
    PANEL_BYTES,
    STREAMED_BYTES,
    TASKS_PER_THREAD,
    Machine,
    Scratch,
    ceil_div,
    even_block,
)
from staticgraph.backends.native.launch import Launch, Part, pack
from staticgraph.backends.native.source import driver
from staticgraph.codegen.nest import merge_axes
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.dtypes import Array
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Spec, Tensor
from staticgraph.ops.cast import Copy
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.shaping import Ints, pad, reshape, transpose

MOST_SIDE = 512
PIECES_PER_SUM = 256
MOST_ROWS = 384
CUTS = (1, 2, 3, 4, 6, 8, 16)  # Of the largest block, to give the candidates.
LATE = 0.2  # The share of a task by which the last thread finishes after the others.
MOST_PACKED_ROWS, LEAST_PACKED_COLUMNS = 256, 32
PACK_CYCLES = 0.7  # For each element.


def _vector_side(node: Tensor, op: Einsum) -> tuple[int, Ints]:
    """The operand that vectors run along, and its axes of the result: the last ones that it has alone."""
    own = [(axis, int(label in op.b)) for axis, label in enumerate(op.out) if (label in op.a) != (label in op.b)]
    own = [(axis, side) for axis, side in own if node.shape[axis] != 1]
    axes: list[int] = []
    for axis, side in reversed(own):
        if side != own[-1][1] or (axes and math.prod(node.dims[axis + 1 : axes[0]]) != 1):
            break
        axes.insert(0, axis)
    return (own[-1][1] if own else 1), tuple(axes)


def column_axes(node: Tensor, op: Einsum) -> Ints:
    return _vector_side(node, op)[1]


@dataclass(frozen=True)
class PackedEinsum(Einsum):
    """b is ``(panels, depth, panel)``, as the microkernel reads it."""

    shape: Ints

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return Spec(self.shape, a.dtype)

    def reference(self, a: Array, b: Array) -> Array:
        raise NotImplementedError(self.name)


def is_worth_packing(node: Tensor, steady: Collection[Tensor]) -> bool:
    """Weights that stand still, and that serve so few rows that packing them at each call would show."""
    op = node.op
    if not isinstance(op, Einsum) or node in steady or node.inputs[1] not in steady or op.roles.batch:
        return False
    side, axes = _vector_side(node, op)
    columns = math.prod(node.dims[axis] for axis in axes)
    plain = side == 1 and columns == math.prod(node.dims[op.out.index(label)] for label in op.roles.columns)
    return plain and columns >= LEAST_PACKED_COLUMNS and node.count // columns <= MOST_PACKED_ROWS


def with_packed_weights(node: Tensor, machine: Machine) -> Tensor:
    op, (a, b) = node.op, node.inputs
    assert isinstance(op, Einsum)
    depth = math.prod(b.dims[op.b.index(label)] for label in op.roles.depth)
    matrix = reshape(
        transpose(b, [op.b.index(label) for label in op.roles.depth + op.roles.columns]), (depth, b.count // depth)
    )
    panels = ceil_div(matrix.dims[1], machine.panel)
    cut = reshape(pad(matrix, (0, 0), (depth, panels * machine.panel)), (depth, panels, machine.panel))
    return PackedEinsum(op.a, op.b, op.out, node.dims)(a, Copy()(transpose(cut, (1, 0, 2))))


class MatmulKernel:
    def __init__(self, kernel: Kernel, node: Tensor, op: Einsum, machine: Machine) -> None:
        self.kernel, self.node = kernel, node
        side, columns = _vector_side(node, op)
        self.operands = [kernel.reads[node.inputs[1 - side]], kernel.reads[node.inputs[side]]]
        labels = (op.a, op.b) if side else (op.b, op.a)
        every = range(max(op.a + op.b, default=-1) + 1)
        packed = isinstance(op, PackedEinsum)
        sizes = dict(zip(op.a + op.out, node.inputs[0].dims + node.dims, strict=True))
        shape = tuple(sizes.get(label, 1) for label in every)
        strides = [
            tuple(access.strides[own.index(label)] if label in own else 0 for label in every)
            for access, own in zip(self.operands, (labels[0], ()) if packed else labels, strict=True)
        ]
        rows = [axis for axis, label in enumerate(op.out) if label not in labels[1]]
        batch = [axis for axis in range(node.ndim) if axis not in rows and axis not in columns]
        self.axes = (*batch, *rows), columns

        def group(chosen: list[int]) -> dict[str, Any]:
            loops = merge_axes(shape, chosen, strides)
            a, b = ([loop.stride(each) for loop in loops] or [0] for each in strides)
            extents = [loop.extent for loop in loops] or [1]
            return {"axes": len(extents), "count": math.prod(extents), "extent": extents, "a_stride": a, "b_stride": b}

        self.params: dict[str, Any] = {
            "batch": group([op.out[axis] for axis in batch]),
            "rows": group([op.out[axis] for axis in rows]),
            "columns": group([op.out[axis] for axis in columns]),
            "depth": group(sorted(op.roles.depth, key=lambda label: 0 if packed else -abs(strides[0][label]))),
            "packed_b": packed,
        }
        self._block(machine)

    def _block(self, machine: Machine) -> None:
        p, item = self.params, machine.itemsize
        batch, rows, depth, columns = (int(p[name]["count"]) for name in ("batch", "rows", "depth", "columns"))
        cycles = machine.product_cycles(rows, columns, depth) + PACK_CYCLES * depth * columns
        cycles += rows * columns * (1 + len(self.kernel.body)) / 8
        self.threads = threads = machine.threads_for(batch * cycles)
        # Packing pays once a is read for several panels, and is too large for the nearest cache.
        pack_a = p["depth"]["axes"] > 1 or (columns > 2 * machine.panel and rows * depth * item > 2 * PANEL_BYTES)
        depth_block = even_block(depth, min(MOST_SIDE, machine.most_depth(columns)), 4)

        def cost(blocks: tuple[int, int]) -> float:
            height, width = blocks
            tasks = batch * ceil_div(rows, height) * ceil_div(columns, width)
            held = (height * width + depth_block * (height + width)) * item
            each = machine.product_cycles(height, width, depth) + depth * PACK_CYCLES * (width + height) + 300
            spilled = 1 + 0.05 * max(0, held / machine.cpu.cache_bytes - 0.8)
            return (ceil_div(tasks, threads) + LATE * (threads > 1)) * each * spilled

        heights = {min(rows, even_block(rows, MOST_ROWS // cut, machine.cpu.tile_rows)) for cut in CUTS}
        units = (machine.panel,) if p["packed_b"] else (machine.panel, machine.lanes)  # Finer cuts share out evenly.
        widths = {even_block(columns, MOST_SIDE // cut, unit) for cut in CUTS for unit in units}
        height, width = min(((h, w) for h in sorted(heights) for w in sorted(widths)), key=cost)
        row_blocks, column_blocks = ceil_div(rows, height), ceil_div(columns, width)
        slots = min(batch * row_blocks, threads * TASKS_PER_THREAD * 2 if threads > 1 else 1)
        tile_pitch, a_pitch = machine.pitch(min(width, columns)), machine.odd_lines(depth_block)
        plain_b = p["depth"]["axes"] == p["columns"]["axes"] == 1 and not p["packed_b"]
        p["expects_b"] = plain_b and columns * depth * item > STREAMED_BYTES
        tiles = 2 if depth > PIECES_PER_SUM * depth_block else 1
        own = Scratch((depth_block * machine.panel + height * (tiles * tile_pitch + pack_a * a_pitch)) * item)
        p |= {"row_block": height, "depth_block": depth_block, "column_block": width, "row_blocks": row_blocks}
        p |= {"column_blocks": column_blocks, "tile_pitch": tile_pitch}
        p |= {"pack_a": pack_a, "a_pitch": a_pitch}
        p |= {"slots": slots, "slot_bytes": totals_bytes(self.kernel)}
        self.workspace_bytes, self.scratch_bytes = slots * totals_bytes(self.kernel), own.nbytes

    def launch(self) -> Launch:
        tile = Tile(*self.axes, block_widths(self.params["columns"]["count"], self.params["column_block"]))
        entry = Part(driver("matmul.h", "sg_matmul", value_type(self.node.dtype)), self.operands)
        parts = {"entry": entry, **store_parts(self.kernel, tile)}
        return Launch(parts, pack("matmul.h", "matmul_params", self.params), self.threads)
