"""The launch of scatter.h, and the generated function that folds the entries of each row.

That function computes its operand as it goes, lookups included. So the messages of a graph network are never stored.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

from staticgraph.backends.native import contract
from staticgraph.backends.native.blocks import (
    Epilogue,
    Tile,
    block_widths,
    for_each_width,
    load_part,
    loaded_nodes,
    placer,
    totals_bytes,
)
from staticgraph.backends.native.contract import Part, Parts
from staticgraph.backends.native.cpu import TASKS_PER_THREAD, Machine, Scratch, ceil_div
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.loops import RUN_STEPS, as_part, declare_arguments
from staticgraph.backends.native.unit import driver
from staticgraph.backends.native.vector_loops import vector_loop
from staticgraph.codegen.body import Body, operand_strides
from staticgraph.codegen.gathers import footprint
from staticgraph.codegen.nest import Numbers, braces, merge_axes, offset
from staticgraph.codegen.scalar import apply, loaded, value_type
from staticgraph.ir.dtypes import FLOAT64
from staticgraph.ir.extents import minimum, surely_at_most, typical, varies
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.indexing import Take
from staticgraph.ops.row_folds import ScatterExtreme
from staticgraph.ops.shaping import Ints

MOST_UNSORTED_COLUMNS = 16
STRIDED_COLUMNS = 32  # Each takes a line of its own, and they must stay in the nearest cache for the next entry.
BATCH_ENTRIES = 8192
STARTS = {"add": "0", "maximum": "-SG_INFINITY", "minimum": "SG_INFINITY"}


@dataclass(frozen=True)
class SortedExtreme(ScatterExtreme):
    kind = Kind.HEAVY


def lower(node: Tensor, invariant: Collection[int], machine: Machine) -> Tensor:
    op = cast(ScatterExtreme, node.op)
    return SortedExtreme(op.rows, op.function)(*node.inputs)


class ScatterKernel:
    scratch_bytes = 0

    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        self.machine = machine
        self.kernel, self.node = kernel, node
        x, index = node.inputs
        self.nodes = loaded_nodes(kernel, x)[0]
        self.strides = operand_strides(self.nodes, kernel.reads, {}) if self.nodes else [kernel.reads[x].strides]
        rows, columns, entries = node.dims[0], math.prod(node.dims[1:]), index.count
        most = machine.cpu.limits.scatter_columns

        # Columns that are no single run in memory, as when each head has a weight, are walked one band at a time.
        self.column_axes, self.band_axes, self.band = tuple(range(index.ndim, x.ndim)), tuple[int, ...](), 1
        loops = merge_axes(x.dims, self.column_axes, self.strides)
        if len(loops) > 1 and not varies(loops[-1].extent) and loops[-1].extent <= most:
            self.band_axes = tuple(axis for loop in loops[:-1] for axis in loop.axes)
            self.column_axes, self.band = loops[-1].axes, loops[-1].extent
        is_strided = any(loop.stride(own) not in (0, 1, -1) for loop in loops[-1:] for own in self.strides)
        width = max(1, (min(most, STRIDED_COLUMNS) if is_strided else most) // self.band) * self.band

        self.threads = machine.threads_for(typical(rows + entries) * (8 + typical(columns) / 2))
        slots = minimum(rows, self.threads * (1 if is_strided else TASKS_PER_THREAD))
        slot_bytes = totals_bytes(kernel)
        shared = Scratch(slots * slot_bytes)
        self.capacity = most
        list_words = rows + 1 + entries
        is_narrow = surely_at_most(columns, MOST_UNSORTED_COLUMNS)
        self.is_sorted = not is_narrow or typical(rows * columns) > 2 * typical(list_words)
        samples = index.dims[0] if index.ndim > 1 and not self.is_sorted and surely_at_most(rows, (1 << 31) - 1) else 1
        batches = minimum(samples, ceil_div(entries, BATCH_ENTRIES))
        self.params = contract.Scatter(
            rows=rows,
            columns=columns,
            width=minimum(columns, width),
            entries=entries,
            slots=slots,
            slot_bytes=slot_bytes,
            is_sorted=self.is_sorted,
            is_strided=is_strided,
            samples=samples,
            batches=batches,
            spans_at=shared.take(16 * batches),
            lists_at=shared.take(8 * (list_words if self.is_sorted else rows * columns)),
            index_at=shared.take(8 * entries),
        )
        self.workspace_bytes = shared.nbytes

    def _operand(self, body: Body) -> list[str]:
        """Computes it in ``body``. Gives the reads of the indices that are the same along the columns, which come
        before that loop. Inside it, a compiler would gather each element."""
        reads, before = self.kernel.reads, list[str]()
        for node in self.nodes:
            if not isinstance(node.op, Take):
                body.compute(node)
                continue
            (table, index), (along_table, along_index) = map(reads.get, node.inputs), footprint(node, reads).strides
            assert table is not None and index is not None
            row = f"(sg_i64){body.element(index, along_index)}"
            if all(node.shape[axis] == 1 or not along_index[axis] for axis in self.column_axes):
                before.append(f"const sg_i64 t{len(before)} = {row};")
                row = f"t{len(before) - 1}"
            start = offset([(row, table.strides[0])], body.number)
            body.define(node, loaded(table.dtype, body.element(table, along_table, start)))
        return before

    def _folding(self, widths: Ints, literal: bool) -> Part:
        (x, index), number = self.node.inputs, Numbers(literal)
        function = self.node.op.function if isinstance(self.node.op, ScatterExtreme) else "add"
        dtype = x.dtype if self.is_sorted else FLOAT64
        run = number(self.band)
        walks = [(tuple(range(index.ndim)), "row")]
        if self.band_axes:
            walks += [(self.band_axes, f"(b.column / {run} + band)"), (self.column_axes, "i")]
        else:
            walks += [(self.column_axes, "(b.column + i)")]
        body = Body(self.kernel.reads, placer(x.dims, walks, self.strides, number), number)
        before, real = self._operand(body), value_type(x.dtype)
        total, value = f"totals[band * {run} + i]" if self.band_axes else "totals[i]", body.value(x)
        fold = [*body.lines, f"{total} = {apply(function, dtype, [total, value])};"]

        def one_entry(width: object) -> list[str]:
            entry = [*before, *vector_loop(run if self.band_axes else width, fold)]
            return braces(f"for (sg_int band = 0; band * {run} < {width}; band++)", entry) if self.band_axes else entry

        def all_entries(width: object) -> list[str]:
            clear = vector_loop(f"(b.lines - b.line_step) * {width}", [f"((double *)b.tile)[i] = {STARTS[function]};"])
            entry = [
                f"double *const totals = (double *)b.tile + (lists[row] - b.line_step) * {width};",
                *one_entry(width),
            ]
            return [*clear, *braces("for (sg_int row = b.row; row < b.row + b.rows; row++)", entry)]

        def rows(width: object) -> list[str]:
            """A long list is folded in runs, which join totals in float64."""
            room, result = width if widths else self.capacity, f"(({real} *)b.tile)[r * b.pitch + i]"
            joined = apply(function, FLOAT64, ["earlier[i]", "totals[i]"])
            join = f"earlier[i] = place > first + {RUN_STEPS} ? {joined} : totals[i];"
            entries = f"for (const sg_int stop = SG_MIN(end, place + {RUN_STEPS}); place < stop; place++)"
            one_run = [
                f"{real} totals[{room}];",
                *vector_loop(width, [f"totals[i] = {STARTS[function]};"]),
                *braces(entries, ["const sg_int row SG_UNUSED = lists[place];", *one_entry(width)]),
                *braces(f"if (end - first <= {RUN_STEPS})", vector_loop(width, [f"{result} = totals[i];"])),
                *braces("else", vector_loop(width, [join, f"{result} = ({real})earlier[i];"])),
            ]
            row = ["const sg_int first = lists[b.row + r], end = lists[b.row + r + 1];", "sg_int place = first;"]
            row += [f"double earlier[{room}];", *braces("do", one_run), "while (place < end);"]
            return braces("for (sg_int r = 0; r < b.rows; r++)", row)

        lines = [*declare_arguments(body, "part"), *body.preamble(), "const sg_block b = *block;"]
        lines += ["const sg_int *const lists = (const sg_int *)b.totals;"]
        lines += for_each_width(widths, rows if self.is_sorted else all_entries)
        return as_part("fold", braces("SG_EXPORT void @(const sg_part *part, const sg_block *block)", lines), body)

    def launch(self, literal: bool) -> Launch:
        index = self.node.inputs[1]
        widths = block_widths(self.params.columns, self.params.width) if literal else ()
        epilogue = Epilogue(self.kernel, Tile((0,), tuple(range(1, self.node.ndim)), widths), self.machine, literal)
        parts = Parts(
            entry=Part(function=driver("scatter.h", "sg_run_scatter", value_type(self.node.dtype))),
            load=self._folding(widths, literal),
            second_load=load_part(self.kernel, index, Tile(tuple(range(index.ndim)), (), (1,)), "sg_int", literal),
            store=epilogue.store(),
            totals=epilogue.totals(),
        )
        return Launch(parts, self.params, self.threads)
