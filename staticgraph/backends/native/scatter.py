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
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Tensor


class ScatterKernel:
    scratch_bytes = 0

    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        self.kernel, self.node, self.most_columns = kernel, node, machine.cpu.limits.scatter_columns
        rows, columns, entries = node.dims[0], math.prod(node.dims[1:]), node.inputs[1].count
        self.threads = machine.threads_for((rows + entries) * (20 + columns / 2))
        slots, slot_bytes = min(rows, self.threads * TASKS_PER_THREAD), totals_bytes(kernel)
        shared = Scratch(slots * slot_bytes)
        lists = shared.take(8 * (rows + 2 * entries))
        self.params = contract.Scatter(
            rows=rows, columns=columns, entries=entries, slots=slots, slot_bytes=slot_bytes, lists=lists
        )
        self.workspace_bytes = shared.nbytes

    def launch(self, literal: bool) -> Launch:
        (x, index), real = self.node.inputs, value_type(self.node.dtype)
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
