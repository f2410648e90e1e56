"""The C of a kernel that takes one row at a time through reductions and what follows them, as a norm or a softmax.

Each round of reductions is a loop along the row, which by then is in the nearest cache. A last loop does the stores.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import cast

from staticgraph.backends.native.contract import Parts
from staticgraph.backends.native.cpu import LINE_BYTES, TASKS_PER_THREAD, Machine, round_up
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.loop_plan import SUMMED_LANES, estimated_cycles, is_light
from staticgraph.backends.native.loops import as_part, declare_arguments, fold_lanes, summing_loop
from staticgraph.backends.native.vector_loops import loop_for, vector_loop
from staticgraph.codegen.body import Body, operand_strides
from staticgraph.codegen.gathers import Site, gather
from staticgraph.codegen.nest import Numbers, braces, memory_order, merge_axes, offset, split_index
from staticgraph.codegen.scalar import Accumulator, value_type
from staticgraph.ir.extents import maximum, minimum
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.broadcast import Reduce
from staticgraph.ops.shaping import Ints

LEAST_ROWS_PER_TOTAL = 16  # Each task has its own totals of the columns, which one thread adds up.


class RowKernel:
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        assert kernel.row_axis is not None
        self.kernel, self.axis, self.length = kernel, kernel.row_axis, kernel.shape[kernel.row_axis]
        self.last_loop = loop_for(self.length, machine)
        self.rows = math.prod(kernel.shape) // self.length
        self.threads = machine.threads_for(estimated_cycles(kernel.body, machine))
        reductions = [node for node in kernel.body if isinstance(node.op, Reduce)]
        self.of_columns = [node for node in reductions if node.shape[self.axis] != 1]
        self.rounds: dict[Tensor, int] = {}  # How many loops a node waits for.
        for node in kernel.body:
            waits = max((self.rounds.get(x, 0) for x in node.inputs), default=0)
            self.rounds[node] = waits + (node in reductions and node not in self.of_columns)
        self.ends: list[list[Tensor]] = [[] for _ in range(max(self.rounds.values()))]  # What each loop is run for.
        for node in reductions:
            if node not in self.of_columns:
                self.ends[self.rounds[node] - 1].append(node)
        self.ends.append([node for node in kernel.writes if node.shape[self.axis] != 1])
        self.loops, self.kept = self._loops()
        most = maximum(self.threads, self.rows // LEAST_ROWS_PER_TOTAL) if self.of_columns else self.rows
        self.tasks = minimum(minimum(self.rows, most), self.threads * TASKS_PER_THREAD if self.threads > 1 else 1)
        self.kept_bytes = round_up(8 * self.length, LINE_BYTES)
        self.scratch_bytes = len(self.kept) * self.kept_bytes
        self.workspace_bytes = 8 * len(self.of_columns) * self.length * self.tasks

    def _loops(self) -> tuple[list[list[Tensor]], list[Tensor]]:
        """The nodes of each loop, and the costly ones that a later loop takes from the scratch."""
        loops, uses = [], Counter[Tensor]()
        for ends in self.ends:
            needed, nodes = set(ends), []
            for node in reversed(self.kernel.body):
                if node in needed and (node in ends or node.shape[self.axis] != 1):
                    nodes.append(node)
                    is_costly = node.op.kind in (Kind.MAP, Kind.GATHER) and not node.op.cheap and bool(node.inputs)
                    uses[node] += is_costly
                    needed.update(() if uses[node] > 1 or node.op.kind is Kind.GATHER else node.inputs)
            loops.append(nodes[::-1])
        return loops, [node for node, count in uses.items() if count > 1]

    def launch(self, literal: bool) -> Launch:
        printer = _Printer(self, Numbers(literal))
        return Launch(Parts(entry=as_part("rows", printer.functions(), printer.body)), None, self.threads)


class _Printer:
    def __init__(self, plan: RowKernel, number: Numbers) -> None:
        self.plan, self.kernel, self.number = plan, plan.kernel, number
        kernel = plan.kernel
        strides = operand_strides(kernel.body, kernel.reads, kernel.writes)
        others = (axis for axis in memory_order(kernel.shape, strides) if axis != plan.axis)
        self.outer = merge_axes(kernel.shape, others, strides)
        self.body = Body(kernel.reads, self.place, number)
        self.length, self.in_loop = number(plan.length), False
        self.element, self.filled = self.body.element, set[Tensor]()
        self.looked_up: dict[str, str] = {}
        number.arguments |= {"rows": plan.rows, "tasks": plan.tasks}

    def place(self, strides: Ints) -> str:
        terms = [(f"i{place}", loop.stride(strides)) for place, loop in enumerate(self.outer)]
        return offset([*terms, ("(at + i)", strides[self.plan.axis] * self.in_loop)], self.number)

    def row(self, index: str, strides: Ints) -> tuple[list[str], str]:
        return [], index if strides[self.plan.axis] else self.looked_up.setdefault(index, f"row{len(self.looked_up)}")

    def _compute(self, node: Tensor) -> None:
        body = self.body
        kept = f"kept{self.plan.kept.index(node)}[at + i]" if node in self.plan.kept else ""
        if node in self.filled:
            body.define(node, kept)
            return
        if node.op.kind is Kind.VIEW:
            body.values[node] = body.value(node.inputs[0])
        elif node.op.kind is Kind.GATHER:  # A lookup, which asks its site only for elements and rows.
            body.define(node, gather(node, self.kernel.reads, cast(Site, self))[1])
        else:
            body.compute(node)
        if kept:
            self.filled.add(node)
            body.lines.append(f"{kept} = {body.values[node]};")

    def _total(self, node: Tensor, task: str) -> str:
        columns = self.plan.of_columns
        index = f"({task} * {len(columns)} + {columns.index(node)}) * {self.length} + at + i"
        return f"(({Accumulator(node).total_type} *)totals)[{index}]"

    def _loop(self, nodes: Sequence[Tensor], is_last: bool) -> list[str]:
        body, self.in_loop = self.body, True
        runs = {node: f"run{self.kernel.body.index(node)}" for node in nodes if isinstance(node.op, Reduce)}
        with body.scope() as lines:
            for node in nodes:
                if node not in runs:
                    self._compute(node)
                else:
                    into = self._total(node, "task") if is_last else f"{runs[node]}[i]"
                    body.lines.append(Accumulator(node).fold(into, body.value(node.inputs[0]), total=is_last))
            for node in self.plan.ends[-1] if is_last else ():
                if node not in runs:
                    body.store(node, self.kernel.writes[node])
        self.in_loop = False
        if is_last:
            return braces("", ["const sg_int at = 0;", *self.plan.last_loop(self.length, lines)])
        full = (summing_loop if is_light(nodes) else vector_loop)(SUMMED_LANES, lines)
        whole = braces(f"for (; at + {SUMMED_LANES} <= {self.length}; at += {SUMMED_LANES})", full)
        code = braces("", ["sg_int at = 0;", *whole, *vector_loop(f"{self.length} % {SUMMED_LANES}", lines)])
        for node, run in runs.items():
            folder = Accumulator(node)
            start = [
                f"{folder.run_type} {run}[{SUMMED_LANES}];",
                *vector_loop(SUMMED_LANES, [f"{run}[i] = {folder.identity};"]),
            ]
            code = [*start, *code, *fold_lanes(folder, run, SUMMED_LANES)]
            body.define(node, f"{run}[0]", code)
        return code

    def _one_row(self) -> list[str]:
        plan, body = self.plan, self.body
        indices = split_index("(sg_uint)row", [loop.extent for loop in self.outer], self.number)
        start = [f"const sg_int i{place} SG_UNUSED = {index};" for place, index in enumerate(indices)]
        for round_, nodes in enumerate(plan.loops):
            for node in self.kernel.body:
                if plan.rounds[node] == round_ and node.shape[plan.axis] == 1 and not isinstance(node.op, Reduce):
                    self._compute(node)
            for x in (x for node in nodes if node.op.kind is not Kind.GATHER for x in node.inputs):
                if x not in plan.rounds and not self.kernel.reads[x].strides[plan.axis]:
                    body.value(x)  # What is the same along the row is loaded before the loop.
            code = self._loop(nodes, round_ == len(plan.loops) - 1) if nodes else []
            body.lines += code
        for node, access in self.kernel.writes.items():
            if node.shape[plan.axis] == 1:
                body.store(node, access)
        return [
            *start,
            *(f"const sg_i64 {row} = {index};" for index, row in self.looked_up.items()),
            *body.statements(),
        ]

    def _column_results(self) -> list[str]:
        lines, self.in_loop = [], True
        for node in self.plan.of_columns:
            folder, first = Accumulator(node), self._total(node, "0")
            others = vector_loop(self.length, [folder.fold(first, self._total(node, "task"), total=True)])
            lines += braces("for (sg_int task = 1; task < tasks; task++)", others)
            lines += vector_loop(
                self.length, [f"{self.body.target(self.kernel.writes[node])} = {folder.result(first)};"]
            )
        return ["const sg_int at = 0;", *lines] if lines else []

    def functions(self) -> list[str]:
        plan, own = self.plan, "k->scratch + thread * k->scratch_pitch"
        start = [
            f"{value_type(node.dtype)} *const kept{place} = (void *)({own} + {self.number(place * plan.kept_bytes)});"
            for place, node in enumerate(plan.kept)
        ]
        for node in plan.of_columns:
            clear = vector_loop(self.length, [f"{self._total(node, 'task')} = {Accumulator(node).identity};"])
            start += braces("", ["const sg_int at = 0;", *clear])
        rows = braces(
            "for (sg_int row = rows * task / tasks, last = rows * (task + 1) / tasks; row < last; row++)",
            self._one_row(),
        )
        results, arguments = self._column_results(), declare_arguments(self.body, "(&k->parts.entry)")
        # In a local, or the compiler loads the address again after every store.
        arguments += ["char *const totals SG_UNUSED = k->workspace;"]
        task = [*arguments, *self.body.preamble(), *start, *rows]
        entry = [*arguments, "runner->parallel(k, @_task, tasks);", *results]
        return [
            *braces("static void @_task(const sg_kernel *k, sg_int task, sg_int thread SG_UNUSED)", task),
            *braces("SG_EXPORT void @(const sg_kernel *k, const sg_runner *runner)", entry),
        ]
