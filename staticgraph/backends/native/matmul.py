"""The launch of matmul.h, and weights that are packed for it once.

The driver multiplies stacks of matrices, with its vectors along the columns. So an ``Einsum`` first gives each of its
axes one of four roles: batch, rows, depth or columns. In the driver's terms, b is the operand that has the columns, and
a is the other. ``matmul_design.choose`` then picks a design, and ``parameters`` fills the driver's record from that
design and the extents, with no choice of its own.

An operand that is widened from a narrow value is packed by a generated load, and never stored wide.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

from staticgraph.backends.native import contract
from staticgraph.backends.native.blocks import (
    Epilogue,
    Tile,
    block_widths,
    largest_read,
    load_part,
    needs_load,
    totals_bytes,
)
from staticgraph.backends.native.contract import K_BLOCKS_PER_SUM, STAGED_COLUMNS, AForm, AxisGroup, BForm, Part, Parts
from staticgraph.backends.native.cpu import STREAMED_BYTES, TASKS_PER_THREAD, Machine, Scratch, ceil_div, round_up
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.matmul_design import LEAST_PAIRED_SIDE, Design, Problem, choose, gains_from_pairs
from staticgraph.backends.native.microkernels import BF16, F32
from staticgraph.backends.native.unit import driver
from staticgraph.codegen.nest import Loop, merge_axes
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.dtypes import BFLOAT16, FLOAT32, Array
from staticgraph.ir.extents import largest, minimum, surely_at_most, surely_divides, typical, varies
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Kind, Spec, Tensor
from staticgraph.ops.broadcast import Broadcast, broadcast
from staticgraph.ops.cast import Cast, Copy
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.precision import int8_weight, may_round
from staticgraph.ops.shaping import Ints, reshape, transpose
from staticgraph.ops.slicing import narrow, pad
from staticgraph.ops.widening import is_widened, scales_of, view_strides, views_first

PACKING_STATE_BYTES = 128  # At the start of each thread's scratch.
MOST_PACKED_ROWS, LEAST_PACKED_COLUMNS = 256, 32
SMALL_WEIGHT_BYTES = 4 << 10  # It may be narrower, since the padding of its panel costs little.
MOST_TRANSPOSED_COLUMNS, LEAST_TRANSPOSED_DEPTH = 12, 256
FEW_ROWS, LEAST_STREAMED_BYTES = 4, 128 << 10  # For matmul_few_rows.h,
MOST_STREAMED_DEPTH = 16384  # which adds term by term.
LARGE_WEIGHT_BYTES = 16 << 20  # A second copy of more has to save more, as has one of a narrow weight.


def _is_better_transposed(node: Tensor, rows: int, side: int, columns: int) -> bool:
    """As the gradient of a layer with few inputs: its long side fills the vectors, and lies along them."""
    op = cast(Einsum, node.op)
    depth = math.prod(node.inputs[0].dims[op.a.index(label)] for label in op.roles.depth)
    is_narrow = typical(node.dims[columns]) <= min(MOST_TRANSPOSED_COLUMNS, typical(node.dims[rows]) // 4)
    return is_narrow and typical(depth) >= LEAST_TRANSPOSED_DEPTH and (op.b if side else op.a)[-1] == op.out[rows]


def _vector_side(node: Tensor) -> tuple[int, Ints]:
    """The operand that vectors run along, and its axes of the result: the last ones that it has alone."""
    op = cast(Einsum, node.op)
    own = [(axis, int(label in op.b)) for axis, label in enumerate(op.out) if (label in op.a) != (label in op.b)]
    own = [(axis, side) for axis, side in own if node.shape[axis] != 1]
    if len(own) == 2 and own[0][1] != own[1][1] and _is_better_transposed(node, *own[0], own[1][0]):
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
    """b is ``(panels, depth, panel)``, as the microkernel reads it, or in pairs ``(panels, depth / 2, panel, 2)``."""

    shape: Ints

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return Spec(self.shape, a.dtype)

    def reference(self, a: Array, b: Array) -> Array:
        raise NotImplementedError(self.name)


def _is_worth_packing(node: Tensor, op: Einsum, serves: bool) -> bool:
    """Weights that serve so few rows that packing them at each call would show."""
    if varies(*node.inputs[1].shape):
        return False
    side, axes = _vector_side(node)
    columns = math.prod(node.dims[axis] for axis in axes)
    plain = side == 1 and columns == math.prod(node.dims[op.out.index(label)] for label in op.roles.columns)
    is_dear = node.inputs[1].nbytes > LARGE_WEIGHT_BYTES or is_widened(node.inputs[1])
    most_rows = MOST_PACKED_ROWS // 4 if is_dear else MOST_PACKED_ROWS
    is_wide = typical(columns) >= LEAST_PACKED_COLUMNS or node.inputs[1].nbytes <= SMALL_WEIGHT_BYTES
    rows = node.count // columns
    # A function that serves many sizes would otherwise pack again each time that a small one follows a large one.
    return plain and is_wide and (typical(rows) <= most_rows or (serves and varies(rows) and not is_dear))


def _in_panels(matrix: Tensor, panel: int) -> Tensor:
    """``(depth, columns)`` as a dense ``(panels, depth, panel)``. A widened one is packed narrow."""
    if matrix.op.kind is Kind.MAP and is_widened(matrix):
        scales = scales_of(matrix)
        return matrix.op(*(_scale_in_panels(x, panel) if x in scales else _in_panels(x, panel) for x in matrix.inputs))
    depth, columns = matrix.dims
    panels = ceil_div(columns, panel)
    by_panels = reshape(pad(matrix, (0, 0), (depth, panels * panel)), (depth, panels, panel))
    return Copy()(transpose(by_panels, (1, 0, 2)))


def _scale_in_panels(x: Tensor, panel: int) -> Tensor:
    """It stays broadcast, since a generated load takes any strides."""
    depth, columns = x.dims
    shape, strides = (ceil_div(columns, panel), depth, panel), view_strides(x)
    if strides is not None and strides[1] == 0:
        return broadcast(narrow(x, 1, 0, 1), shape)
    if strides is not None and strides[0] == 0:
        return broadcast(_in_panels(narrow(x, 0, 0, 1), panel), shape)
    return _in_panels(x, panel)


def _in_pairs(matrix: Tensor, panel: int) -> Tensor:
    depth, columns = matrix.dims
    words, panels = ceil_div(depth, 2), ceil_div(columns, panel)
    whole = pad(Cast(BFLOAT16)(matrix), (0, 0), (2 * words, panels * panel))
    return Copy()(transpose(reshape(whole, (words, 2, panels, panel)), (2, 0, 3, 1)))


def _has_packed_pairs(node: Tensor) -> bool:
    return isinstance(node.op, PackedEinsum) and node.inputs[1].ndim == 4


def pack_invariant_weights(node: Tensor, invariant: Collection[int], machine: Machine) -> Tensor:
    op, (a, b) = cast(Einsum, node.op), node.inputs
    if (
        machine.cpu.portable
        or set(invariant) != {1}
        or op.roles.batch
        or not _is_worth_packing(node, op, machine.serves)
    ):
        return node
    depth = math.prod(b.dims[op.b.index(label)] for label in op.roles.depth)
    matrix = reshape(
        transpose(b, [op.b.index(label) for label in op.roles.depth + op.roles.columns]), (depth, b.count // depth)
    )
    is_streamed = surely_at_most(a.count // depth, FEW_ROWS) and b.nbytes >= 2 * LEAST_STREAMED_BYTES
    if (
        not is_streamed
        and machine.for_product(node)
        and min(matrix.dims) >= LEAST_PAIRED_SIDE
        and int8_weight(node) is None
    ):
        return PackedEinsum(op.a, op.b, op.out, node.dims)(a, _in_pairs(matrix, machine.panel))
    if is_streamed and machine.precision != "float32" and may_round(node) and not is_widened(b):
        matrix = Cast(FLOAT32)(Cast(BFLOAT16)(matrix))
    return PackedEinsum(op.a, op.b, op.out, node.dims)(a, _in_panels(views_first(matrix), machine.panel))


class Roles(NamedTuple):
    """The operands in the driver's order, and the labels of each role, outermost first."""

    a: Tensor
    b: Tensor
    a_labels: Ints
    b_labels: Ints
    batch: Ints
    rows: Ints
    depth: Ints
    columns: Ints


def _roles(kernel: Kernel, node: Tensor) -> Roles:
    op = cast(Einsum, node.op)
    side, axes = _vector_side(node)
    a_labels, b_labels = (op.a, op.b) if side else (op.b, op.a)
    columns = tuple(op.out[axis] for axis in axes)
    rows = tuple(label for label in op.out if label not in b_labels)
    batch = tuple(label for label in op.out if label not in rows + columns)
    a, b, depth = node.inputs[1 - side], node.inputs[side], op.roles.depth
    if not isinstance(op, PackedEinsum):
        strides = largest_read(kernel, a).strides
        depth = tuple(sorted(depth, key=lambda label: -abs(typical(strides[a_labels.index(label)]))))
    return Roles(a, b, a_labels, b_labels, batch, rows, depth, columns)


def _axes(labels: Ints, role: Ints) -> Ints:
    """Those of a tensor with ``labels`` that have a role."""
    return tuple(labels.index(label) for label in role if label in labels)


def _is_plainly_narrow(kernel: Kernel, x: Tensor) -> bool:
    """Whether it is just what lies in memory as bfloat16."""
    is_cast = x not in kernel.loads or (
        isinstance(x.op, Cast) and x.inputs[0].dtype == BFLOAT16 and x.inputs[0] in kernel.reads
    )
    return is_cast and largest_read(kernel, x).dtype == BFLOAT16


def _lies_in_pairs(kernel: Kernel, x: Tensor, labels: Ints, depth: Ints) -> bool:
    """Then the driver reads it as a matrix of words."""
    if len(depth) != 1 or not labels or not _is_plainly_narrow(kernel, x):
        return False
    access, axis = largest_read(kernel, x), labels.index(depth[0])
    evens = (x.dims[axis], access.offset, *access.strides[:axis], *access.strides[axis + 1 :])
    return not varies(access.strides[axis]) and access.strides[axis] == 1 and all(surely_divides(2, n) for n in evens)


def _problem(kernel: Kernel, node: Tensor, roles: Roles, in_pairs: bool = False) -> Problem:
    op = cast(Einsum, node.op)
    is_prepacked = isinstance(op, PackedEinsum)
    assert not (is_prepacked and isinstance(roles.b.op, Broadcast)), "the driver reads prepacked panels as dense"

    def by_label(labels: Ints, values: Ints, absent: int) -> Ints:
        known = dict(zip(labels, values, strict=False))
        return tuple(known.get(label, absent) for label in range(max(op.a + op.b, default=-1) + 1))

    sizes = by_label(op.a + op.out, node.inputs[0].dims + node.dims, 1)

    b_labels = () if is_prepacked else roles.b_labels
    loads_a, loads_b = needs_load(kernel, roles.a), needs_load(kernel, roles.b)
    if in_pairs:
        loads_a = not _lies_in_pairs(kernel, roles.a, roles.a_labels, roles.depth)
        loads_b = not _lies_in_pairs(kernel, roles.b, b_labels, roles.depth) and not _has_packed_pairs(node)

    def strides_of(operand: Tensor, labels: Ints, is_loaded: bool) -> Ints:
        strides = list(by_label(labels, largest_read(kernel, operand).strides, 0))
        if is_loaded:  # Its load is given the number of a matrix.
            stack = [label for label in roles.batch if label in labels]
            for place, label in enumerate(stack):
                strides[label] = math.prod(sizes[inner] for inner in stack[place + 1 :])
        elif in_pairs:
            strides = [ceil_div(stride, 2) for stride in strides]
        return tuple(strides)

    a_strides = strides_of(roles.a, roles.a_labels, loads_a)
    b_strides = strides_of(roles.b, b_labels, loads_b)

    def group(labels: Iterable[int]) -> AxisGroup:
        loops = merge_axes(sizes, labels, (a_strides, b_strides)) or [Loop((), 1)]
        extents = tuple(loop.extent for loop in loops)
        a, b = (tuple(loop.stride(strides) for loop in loops) for strides in (a_strides, b_strides))
        return AxisGroup(axes=len(loops), count=math.prod(extents), extent=extents, a_stride=a, b_stride=b)

    depth = group(roles.depth)
    has_even_steps = len(merge_axes(sizes, roles.depth, [a_strides])) <= 1
    operands = {x for reader in (node, *kernel.loads) for x in reader.inputs}
    epilogue_arrays = [access for x, access in (kernel.reads | kernel.writes).items() if x not in operands]
    return Problem(
        batch=group(roles.batch),
        rows=group(roles.rows),
        depth=depth,
        columns=group(roles.columns),
        a_step=depth.a_stride[-1] if has_even_steps else None,
        a_buffer_bytes=largest_read(kernel, roles.a).buffer.nbytes,
        loads_a=loads_a,
        loads_b=loads_b,
        b_is_prepacked=is_prepacked,
        epilogue_nodes=len(kernel.body),
        streams=sum(typical(access.buffer.nbytes) > STREAMED_BYTES for access in epilogue_arrays),
    )


def _packed_a(design: Design, machine: Machine) -> tuple[int, int]:
    """The number of lines that a k block of a is packed into, and their pitch."""
    block = design.block
    if design.a_form is AForm.IN_PLACE:
        return 0, 0
    if design.a_form is AForm.TILES:
        return ceil_div(block.rows, machine.tile_rows), machine.odd_lines(block.depth * machine.tile_rows + 8)
    if design.a_form is AForm.LOADED_TRANSPOSED:
        return machine.words(block.depth), machine.odd_lines(block.rows)
    return block.rows, machine.odd_lines(machine.words(block.depth))


def _packed_panels(design: Design, machine: Machine) -> int:
    """How many panels of one k block of b are in the scratch at once."""
    if not design.b_form.is_packed_in_scratch:
        return 0
    if design.block.holds_b or design.b_form is BForm.BY_ROWS:
        return ceil_div(design.block.columns, machine.panel)
    return 1


def parameters(
    problem: Problem, design: Design, machine: Machine, slot_bytes: int, scratch: Scratch, workspace: Scratch
) -> contract.Matmul:
    """Takes the memory that the design needs from ``scratch`` and ``workspace``."""
    block, item = design.block, machine.itemsize
    row_blocks = ceil_div(problem.rows.count, block.rows)
    k_blocks = ceil_div(problem.depth.count, block.depth)
    column_blocks = ceil_div(problem.columns.count, block.columns)
    most_slots = 2 * TASKS_PER_THREAD * design.threads if design.threads > 1 else 1
    slots = minimum(problem.batch.count * row_blocks, most_slots)

    a_lines, a_pitch = _packed_a(design, machine)
    a_bytes = a_lines * a_pitch * item
    panels = _packed_panels(design, machine)
    is_paired = machine.operand == BF16
    panel_size = machine.odd_lines(
        (round_up(machine.words(block.depth), 4) if is_paired else block.depth) * machine.panel
    )
    packed_k_blocks = k_blocks if block.holds_b else 1
    staged_pitch = machine.odd_lines(block.depth) if design.b_form is BForm.LOADED_TRANSPOSED else 0
    if is_paired:
        staged_pitch = machine.odd_lines(largest((block.rows, block.depth, machine.panel)))
    tile_pitch = machine.pitch(minimum(block.columns, problem.columns.count))
    tile_bytes = block.rows * tile_pitch * item
    partial_tiles = block.splits * slots * column_blocks if block.splits != 1 else 0
    workspace.take(slots * slot_bytes)
    return contract.Matmul(
        batch=problem.batch,
        rows=problem.rows,
        depth=problem.depth,
        columns=problem.columns,
        row_block=block.rows,
        depth_block=block.depth,
        column_block=block.columns,
        row_blocks=row_blocks,
        k_blocks=k_blocks,
        column_blocks=column_blocks,
        splits=block.splits,
        a_form=int(design.a_form),
        b_form=int(design.b_form),
        holds_b=block.holds_b,
        prefetches_a=design.prefetches_a,
        prefetches_b=design.prefetches_b,
        prefetches_held=design.prefetches_held,
        a_step=problem.a_step or 0,
        a_pitch=a_pitch,
        tile_pitch=tile_pitch,
        panel_pitch=panel_size * minimum(1, panels - 1) if panels else 0,
        k_block_pitch=panels * panel_size if block.holds_b else 0,
        staged_pitch=staged_pitch,
        panels_at=scratch.take(packed_k_blocks * panels * panel_size * item),
        staged_at=scratch.take(min(machine.panel, STAGED_COLUMNS) * staged_pitch * item),
        a_at=scratch.take(2 * a_bytes if design.packs_a_ahead else a_bytes),
        second_a=a_bytes if design.packs_a_ahead else 0,
        result_at=scratch.take(tile_bytes),
        earlier_at=scratch.take(tile_bytes * minimum(1, (k_blocks - 1) // K_BLOCKS_PER_SUM)),
        partials_at=workspace.take(partial_tiles * tile_bytes),
        slots=slots,
        slot_bytes=slot_bytes,
        bands=design.bands,
    )


class MatmulKernel:
    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        self.roles = _roles(kernel, node)
        problem = _problem(kernel, node, self.roles)
        if machine.in_pairs and (_has_packed_pairs(node) or (machine.for_product(node) and gains_from_pairs(problem))):
            machine, problem = machine.in_pairs, _problem(kernel, node, self.roles, in_pairs=True)
        self.kernel, self.node, self.machine = kernel, node, machine
        self.design = choose(problem, machine)
        scratch, workspace = Scratch(PACKING_STATE_BYTES), Scratch()
        self.params = parameters(problem, self.design, machine, totals_bytes(kernel), scratch, workspace)
        self.scratch_bytes = scratch.nbytes
        self.workspace_bytes = workspace.nbytes

    @property
    def _has_few_rows(self) -> bool:
        """Whether matmul_few_rows.h can run it, on weights that are large enough."""
        b, params = self.roles.b, self.params
        if (
            not isinstance(self.node.op, PackedEinsum)
            or self.machine.operand != F32
            or needs_load(self.kernel, self.roles.a)
        ):
            return False
        stored = largest_read(self.kernel, b)
        is_plain = b not in self.kernel.loads or _is_plainly_narrow(self.kernel, b)
        is_large = stored.buffer.nbytes >= LEAST_STREAMED_BYTES and params.depth.count <= MOST_STREAMED_DEPTH
        is_even = params.rows.axes == 1 and self.design.a_form is AForm.IN_PLACE
        return is_plain and is_large and is_even and surely_at_most(params.rows.count, FEW_ROWS)

    def _load(self, operand: Tensor, row_axes: Ints, column_axes: Ints, widths: Ints, literal: bool) -> Part:
        tile = Tile(row_axes, column_axes, widths if literal else ())
        return load_part(self.kernel, operand, tile, value_type(self.node.dtype), literal)

    def _load_a(self, literal: bool) -> Part | None:
        roles, form = self.roles, self.design.a_form
        batch, rows, depth = (_axes(roles.a_labels, role) for role in (roles.batch, roles.rows, roles.depth))
        if form is AForm.LOADED:
            steps = block_widths(self.params.depth.count, self.params.depth_block)
            return self._load(roles.a, batch + rows, depth, steps, literal)
        if form is AForm.LOADED_TRANSPOSED:
            return self._load(roles.a, batch + depth, rows, (), literal)  # Blocks of rows vary in their height.
        return None

    def _load_b(self, literal: bool) -> Part | None:
        roles, form = self.roles, self.design.b_form
        batch, depth, columns = (_axes(roles.b_labels, role) for role in (roles.batch, roles.depth, roles.columns))
        blocks = block_widths(self.params.columns.count, self.params.column_block)
        widths = tuple(dict.fromkeys(width for block in blocks for width in block_widths(block, self.machine.panel)))
        if form is BForm.LOADED:
            return self._load(roles.b, batch + depth, columns, widths, literal)
        if form is BForm.LOADED_PREPACKED:
            return self._load(roles.b, (0, 1), (2,), widths, literal)
        if form is BForm.LOADED_TRANSPOSED:
            steps = block_widths(self.params.depth.count, self.params.depth_block)
            return self._load(roles.b, batch + columns, depth, steps, literal)
        return None

    def launch(self, literal: bool) -> Launch:
        roles, labels = self.roles, cast(Einsum, self.node.op).out
        few = self._has_few_rows
        block = self.machine.panel if few else self.params.column_block
        widths = block_widths(self.params.columns.count, block) if literal else ()
        tile = Tile(_axes(labels, roles.batch + roles.rows), _axes(labels, roles.columns), widths)
        epilogue = Epilogue(self.kernel, tile, self.machine, literal)
        function = driver(
            *(("matmul_few_rows.h", "sg_run_few_rows") if few else ("matmul.h", "sg_run_matmul")),
            self.machine.operand.c_type,
        )
        entry = Part(function=function, args=[largest_read(self.kernel, x) for x in (roles.a, roles.b)])
        parts = Parts(
            entry=entry,
            load=self._load_a(literal),
            second_load=None if few else self._load_b(literal),
            store=epilogue.store(),
            totals=epilogue.totals(),
        )
        return Launch(parts, self.params, self.design.threads)
