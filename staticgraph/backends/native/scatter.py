"""The launch of scatter.h."""

from __future__ import annotations

import math

from staticgraph.backends.native import contract
from staticgraph.backends.native.blocks import Epilogue, Tile, block_widths, load_part, totals_bytes
from staticgraph.backends.native.contract import Part, Parts
from staticgraph.backends.native.cpu import TASKS_PER_THREAD, Machine, Scratch
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.unit import driver
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.extents import minimum, typical
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Tensor


class ScatterKernel:
    scratch_bytes = 0

    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        self.kernel, self.node = kernel, node
        self.most_columns = machine.cpu.limits.scatter_columns
        rows, columns = node.dims[0], math.prod(node.dims[1:])
        entries = node.inputs[1].count
        self.threads = machine.threads_for(typical(rows + entries) * (20 + typical(columns) / 2))
        slots = minimum(rows, self.threads * TASKS_PER_THREAD)
        slot_bytes = totals_bytes(kernel)
        shared = Scratch(slots * slot_bytes)
        lists_at = shared.take(8 * (rows + 2 * entries))
        self.params = contract.Scatter(
            rows=rows, columns=columns, entries=entries, slots=slots, slot_bytes=slot_bytes, lists_at=lists_at
        )
        self.workspace_bytes = shared.nbytes

    def launch(self, literal: bool) -> Launch:
        x, index = self.node.inputs
        real = value_type(self.node.dtype)
        entries = tuple(range(index.ndim))
        widths = block_widths(self.params.columns, self.most_columns) if literal else ()
        epilogue = Epilogue(self.kernel, Tile((0,), tuple(range(1, self.node.ndim)), widths), literal)
        parts = Parts(
            entry=Part(function=driver("scatter.h", "sg_run_scatter", real)),
            load=load_part(self.kernel, x, Tile(entries, tuple(range(index.ndim, x.ndim)), widths), real, literal),
            second_load=load_part(self.kernel, index, Tile(entries, (), (1,)), "sg_int", literal),
            store=epilogue.store(),
            totals=epilogue.totals(),
        )
        return Launch(parts, self.params, self.threads)
