"""The launch of scatter.h."""

from __future__ import annotations

import math

from staticgraph.backends.native.blocks import Tile, block_widths, load_part, store_parts, totals_bytes
from staticgraph.backends.native.cpu import TASKS_PER_THREAD, Machine, Scratch
from staticgraph.backends.native.launch import Launch, Part, pack
from staticgraph.backends.native.source import driver
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Tensor

MOST_COLUMNS = 256


class ScatterKernel:
    scratch_bytes = 0

    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        self.kernel, self.node = kernel, node
        rows, columns, entries = node.dims[0], math.prod(node.dims[1:]), node.inputs[1].count
        self.threads = machine.threads_for((rows + entries) * (20 + columns / 2))
        slots = min(rows, self.threads * TASKS_PER_THREAD)
        shared = Scratch(slots * totals_bytes(kernel))
        self.params = {
            "rows": rows,
            "columns": columns,
            "column_block": MOST_COLUMNS,
            "entries": entries,
            "slots": slots,
        }
        self.params |= {"slot_bytes": totals_bytes(kernel), "lists": shared.take(8 * (rows + entries))}
        self.workspace_bytes = shared.nbytes

    def launch(self) -> Launch:
        (x, index), real = self.node.inputs, value_type(self.node.dtype)
        entries, widths = tuple(range(index.ndim)), block_widths(self.params["columns"], MOST_COLUMNS)
        parts = {
            "entry": Part(driver("scatter.h", "sg_scatter", real)),
            "load[0]": load_part(self.kernel, x, Tile(entries, tuple(range(index.ndim, x.ndim)), widths), real),
            "load[1]": load_part(self.kernel, index, Tile(entries, (), (1,)), "long"),
            **store_parts(self.kernel, Tile((0,), tuple(range(1, self.node.ndim)), widths)),
        }
        return Launch(parts, pack("scatter.h", "scatter_params", self.params), self.threads)
