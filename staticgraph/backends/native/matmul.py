"""The launch of matmul.h, and weights that are packed for it once."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import cast

from staticgraph.backends.native import contract
from staticgraph.backends.native.blocks import Epilogue, Tile, block_widths, totals_bytes
from staticgraph.backends.native.contract import PIECES_PER_SUM, AxisGroup, BForm, Part, Parts
from staticgraph.backends.native.cpu import (
    LINE_BYTES,
    PANEL_BYTES,
    STREAMED_BYTES,
    TASKS_PER_THREAD,
    Machine,
    Scratch,
    ceil_div,
)
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.matmul_design import PACK_CYCLES, Product, best_block, count_bands
from staticgraph.backends.native.unit import driver
from staticgraph.codegen.nest import Loop, merge_axes
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.dtypes import Array
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Spec, Tensor
from staticgraph.ops.cast import Copy
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.shaping import Ints, reshape, transpose
from staticgraph.ops.slicing import pad

HELD_BYTES = 128  # At the start of the scratch, for the note of what a thread has packed.
MOST_PACKED_ROWS, LEAST_PACKED_COLUMNS = 256, 32
SMALL_WEIGHT_BYTES = 4 << 10  # It may be narrower, since the padding of its panel costs little.
MOST_ROWS_IN_PLACE, MOST_PANELS_IN_PLACE = 12, 4  # With no more of either, packing b does not pay.
MOST_SPREAD_ROWS = 112  # The same, where a panel takes a line for each step, and those use every set of the cache.
MOST_TURNED_COLUMNS, LEAST_TURNED_DEPTH = 12, 256
LARGE_WEIGHT_BYTES = 16 << 20  # A second copy of more has to save more.


def _is_better_turned(node: Tensor, rows: int, side: int, columns: int) -> bool:
    """As the gradient of a layer with few inputs: its long side fills the vectors, and lies along them."""
    op = cast(Einsum, node.op)
    depth = math.prod(node.inputs[0].dims[op.a.index(label)] for label in op.roles.depth)
    is_narrow = node.dims[columns] <= min(MOST_TURNED_COLUMNS, node.dims[rows] // 4)
    return is_narrow and depth >= LEAST_TURNED_DEPTH and (op.b if side else op.a)[-1] == op.out[rows]


def _vector_side(node: Tensor) -> tuple[int, Ints]:
    """The operand that vectors run along, and its axes of the result: the last ones that it has alone."""
    op = cast(Einsum, node.op)
    own = [(axis, int(label in op.b)) for axis, label in enumerate(op.out) if (label in op.a) != (label in op.b)]
    own = [(axis, side) for axis, side in own if node.shape[axis] != 1]
    if len(own) == 2 and own[0][1] != own[1][1] and _is_better_turned(node, *own[0], own[1][0]):
        return own[0][1], (own[0][0],)
    axes: list[int] = []
    for axis, side in reversed(own):
        if side != own[-1][1] or (axes and math.prod(node.dims[axis + 1 : axes[0]]) != 1):
            break
        axes.insert(0, axis)
    return (own[-1][1] if own else 1), tuple(axes)


def column_axes(node: Tensor) -> Ints:
    return _vector_side(node)[1]


@dataclass(frozen=True)
class PackedEinsum(Einsum):
    """b is ``(panels, depth, panel)``, as the microkernel reads it."""

    shape: Ints

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return Spec(self.shape, a.dtype)

    def reference(self, a: Array, b: Array) -> Array:
        raise NotImplementedError(self.name)


def _is_worth_packing(node: Tensor, op: Einsum) -> bool:
    """Weights that serve so few rows that packing them at each call would show."""
    side, axes = _vector_side(node)
    columns = math.prod(node.dims[axis] for axis in axes)
    plain = side == 1 and columns == math.prod(node.dims[op.out.index(label)] for label in op.roles.columns)
    most_rows = MOST_PACKED_ROWS // (4 if node.inputs[1].nbytes > LARGE_WEIGHT_BYTES else 1)
    is_wide = columns >= LEAST_PACKED_COLUMNS or node.inputs[1].nbytes <= SMALL_WEIGHT_BYTES
    return plain and is_wide and node.count // columns <= most_rows


def pack_steady_weights(node: Tensor, steady: Collection[int], machine: Machine) -> Tensor:
    op, (a, b) = cast(Einsum, node.op), node.inputs
    if machine.cpu.portable or set(steady) != {1} or op.roles.batch or not _is_worth_packing(node, op):
        return node
    depth = math.prod(b.dims[op.b.index(label)] for label in op.roles.depth)
    matrix = reshape(
        transpose(b, [op.b.index(label) for label in op.roles.depth + op.roles.columns]), (depth, b.count // depth)
    )
    panels = ceil_div(matrix.dims[1], machine.panel)
    cut = reshape(pad(matrix, (0, 0), (depth, panels * machine.panel)), (depth, panels, machine.panel))
    return PackedEinsum(op.a, op.b, op.out, node.dims)(a, Copy()(transpose(cut, (1, 0, 2))))


class MatmulKernel:
    """In the driver's terms, b is the operand that vectors run along, and a the other."""

    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        self.kernel, self.node, self.machine = kernel, node, machine
        op, (side, self.column_axes) = cast(Einsum, node.op), _vector_side(node)
        self.packed = isinstance(op, PackedEinsum)
        self.operands = [kernel.reads[node.inputs[1 - side]], kernel.reads[node.inputs[side]]]
        a_labels, b_labels = (op.a, op.b) if side else (op.b, op.a)
        rows = [axis for axis, label in enumerate(op.out) if label not in b_labels]
        batch = [axis for axis in range(node.ndim) if axis not in rows and axis not in self.column_axes]
        self.row_axes = (*batch, *rows)

        def by_label(labels: Ints, values: Ints, absent: int) -> Ints:
            known = dict(zip(labels, values, strict=False))
            return tuple(known.get(label, absent) for label in range(max(op.a + op.b, default=-1) + 1))

        sizes = by_label(op.a + op.out, node.inputs[0].dims + node.dims, 1)
        a_strides = by_label(a_labels, self.operands[0].strides, 0)
        b_strides = by_label(() if self.packed else b_labels, self.operands[1].strides, 0)

        def group(labels: Iterable[int]) -> AxisGroup:
            loops = merge_axes(sizes, labels, (a_strides, b_strides)) or [Loop((), 1)]
            extents = [loop.extent for loop in loops]
            a, b = ([loop.stride(strides) for loop in loops] for strides in (a_strides, b_strides))
            return AxisGroup(axes=len(loops), count=math.prod(extents), extent=extents, a_stride=a, b_stride=b)

        self.batch, self.rows, self.columns = (
            group(op.out[axis] for axis in axes) for axes in (batch, rows, self.column_axes)
        )
        depth = sorted(op.roles.depth, key=lambda label: 0 if self.packed else -abs(a_strides[label]))
        self.depth = group(depth)
        # Between the steps of a, if they are evenly spaced. Those of b need not be.
        self.a_step = self.depth.a_stride[-1] if len(merge_axes(sizes, depth, [a_strides])) <= 1 else None
        self.threads = machine.threads_for(self.batch.count * self._cycles())
        self.scratch, self.workspace = Scratch(HELD_BYTES), Scratch()
        self.params = self._params()
        self.workspace_bytes, self.scratch_bytes = self.workspace.nbytes, self.scratch.nbytes

    def _cycles(self) -> float:
        """Of one matrix."""
        rows, depth, columns = self.rows.count, self.depth.count, self.columns.count
        epilogue = rows * columns * (1 + len(self.kernel.body)) / 8
        return self.machine.product_cycles(rows, columns, depth) + PACK_CYCLES * depth * columns + epilogue

    def _packs_a(self, by_depth: bool) -> bool:
        """Strides that meet few sets of the cache, or many pages, make a copy pay if several panels read it."""
        if self.a_step is None or self.machine.cpu.portable:
            return self.a_step is None
        item, along = self.machine.itemsize, self.a_step
        # Rows that share a set evict the panel of b. A wide panel streams from the second level in any case.
        evicts_b = self.rows.a_stride[-1] * item % 4096 == 0 and self.machine.cpu.vector_bytes < 64
        is_awkward = along * item % 256 == 0 or along * item > 1024 if by_depth else along != 1 or evicts_b
        is_large = self.rows.count * self.depth.count * item > 2 * PANEL_BYTES
        return is_awkward and is_large and self.columns.count >= 2 * self.machine.panel

    def _b_form(self) -> BForm:
        if self.packed:
            return BForm.PACKED
        if self.machine.cpu.portable or not self.columns.axes == self.columns.b_stride[0] == 1:
            return BForm.GATHERED
        pitch, panel = self.depth.b_stride[0], self.machine.panel
        is_whole = self.depth.axes == 1 and pitch > 0 and self.columns.count % self.machine.lanes == 0
        is_narrow = pitch <= panel or (pitch <= MOST_PANELS_IN_PLACE * panel and pitch % panel == 0)
        item = self.machine.itemsize
        is_spread = panel * item <= LINE_BYTES and pitch * item % (2 * LINE_BYTES) > 0
        most_rows = MOST_SPREAD_ROWS if is_spread else MOST_ROWS_IN_PLACE
        return BForm.IN_PLACE if is_whole and (is_narrow or self.rows.count <= most_rows) else BForm.BY_DEPTH

    def _params(self) -> contract.Matmul:
        machine, item = self.machine, self.machine.itemsize
        batch, rows, depth, columns = self.batch.count, self.rows.count, self.depth.count, self.columns.count
        a_by_depth = self.rows.axes == self.rows.a_stride[0] == 1 and self.depth.a_stride[-1] != 1
        pack_a, b_form = self._packs_a(a_by_depth), self._b_form()
        streams = sum(
            access.buffer.nbytes > STREAMED_BYTES
            for x, access in (self.kernel.reads | self.kernel.writes).items()
            if x not in self.node.inputs
        )
        forms = pack_a, a_by_depth, b_form
        product = Product(machine, self.threads, batch, rows, depth, columns, *forms, streams)
        block = best_block(product)
        row_blocks, pieces = ceil_div(rows, block.rows), ceil_div(depth, block.depth)
        panel = machine.odd_lines(block.depth * machine.panel)
        panels = ceil_div(block.columns, machine.panel) if block.holds_b or b_form is BForm.BY_DEPTH else 1
        panels *= b_form in (BForm.BY_DEPTH, BForm.GATHERED)
        height = machine.tile_rows
        a_lines, a_width = (ceil_div(block.rows, height), block.depth * height + 8) if a_by_depth else block[:2]
        a_bytes = pack_a * a_lines * machine.odd_lines(a_width) * item
        cuts_ahead = pack_a and a_by_depth and self.a_step is not None and block.columns >= 2 * machine.panel
        tile_pitch = machine.pitch(min(block.columns, columns))
        slots = min(batch * row_blocks, self.threads * TASKS_PER_THREAD * 2 if self.threads > 1 else 1)
        self.workspace.take(slots * totals_bytes(self.kernel))
        tiles = (block.shares > 1) * block.shares * slots * ceil_div(columns, block.columns)
        a_size = min(batch * rows * depth * item, self.operands[0].buffer.nbytes)
        is_plain_b = self.packed or self.depth.axes == self.columns.axes == 1
        return contract.Matmul(
            batch=self.batch,
            rows=self.rows,
            depth=self.depth,
            columns=self.columns,
            row_block=block.rows,
            depth_block=block.depth,
            column_block=block.columns,
            row_blocks=row_blocks,
            column_blocks=ceil_div(columns, block.columns),
            pieces=pieces,
            shares=block.shares,
            b_form=int(b_form),
            holds_b=block.holds_b,
            pack_a=pack_a,
            a_by_depth=a_by_depth,
            expects_a=self.a_step is not None and self.rows.axes == 1 and a_size > STREAMED_BYTES,
            expects_b=is_plain_b and columns * depth * item > STREAMED_BYTES,
            expects_held=block.holds_b and 2 * depth * block.columns * item > machine.cpu.cache_bytes,
            a_step=self.a_step or 0,
            a_pitch=machine.odd_lines(a_width),
            tile_pitch=tile_pitch,
            panel_pitch=panel * (panels > 1),
            piece_pitch=panel * panels * block.holds_b,
            panels_at=self.scratch.take(panel * panels * (pieces if block.holds_b else 1) * item),
            a_at=self.scratch.take(a_bytes * (1 + cuts_ahead)),
            second_a=a_bytes * cuts_ahead,
            result_at=self.scratch.take(block.rows * tile_pitch * item),
            earlier_at=self.scratch.take((pieces > PIECES_PER_SUM) * block.rows * tile_pitch * item),
            partials_at=self.workspace.take(tiles * block.rows * tile_pitch * item),
            slots=slots,
            slot_bytes=totals_bytes(self.kernel),
            bands=count_bands(product, block),
        )

    def launch(self, literal: bool) -> Launch:
        widths = block_widths(self.columns.count, self.params.column_block) if literal else ()
        epilogue = Epilogue(self.kernel, Tile(self.row_axes, self.column_axes, widths), literal)
        entry = Part(function=driver("matmul.h", "sg_run_matmul", value_type(self.node.dtype)), args=self.operands)
        return Launch(Parts(entry=entry, store=epilogue.store(), totals=epilogue.totals()), self.params, self.threads)
