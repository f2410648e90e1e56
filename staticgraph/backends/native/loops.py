"""Kernels without a heavy operator: fused elementwise work, gathers, reductions and scans.

The kept loops are cut into units, which threads share. Within a unit the swept loops (reduced or
scanned) run in order. One loop is innermost, in chunks, and is left to the compiler to vectorize.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from staticgraph.backends.native.cpu import TASKS_PER_THREAD, Machine, ceil_div, even_block
from staticgraph.backends.native.launch import Launch, Part
from staticgraph.backends.native.source import generated
from staticgraph.codegen.body import Body, operand_strides
from staticgraph.codegen.gathers import footprint, gather
from staticgraph.codegen.nest import Loop, braces, memory_order, merge_axes, offset, split_index
from staticgraph.codegen.scalar import Reduction, value_type
from staticgraph.ir.dtypes import DType
from staticgraph.ir.program import Access, Kernel
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.broadcast import Reduce
from staticgraph.ops.elementwise import RULES, Elementwise
from staticgraph.ops.recurrence import Recurrence
from staticgraph.ops.shaping import Ints

RUN_STEPS = 256  # float32 is summed this many times at most before it joins a float64 total.
SUMMED_LANES = 32  # Where the innermost loop is itself reduced.
MOST_CHUNK = 512
PLAIN_CHUNK = 2048
SHORT, LONG = 8, 16  # A short innermost loop gives way to a long one, even if that is strided.


def vector_loop(count: object, lines: Sequence[str]) -> list[str]:
    return ["SG_VECTORIZE", *braces(f"for (long i = 0; i < {count}; i++)", lines)]


def declare_pointers(body: Body, args: str) -> list[str]:
    return [f"{kind}const {name} = {args}[{place}];" for place, (kind, name) in enumerate(body.pointers())]


def element_cycles(nodes: Sequence[Tensor], machine: Machine) -> float:
    """A rough cost of all the elements, which only decides how many threads are worth waking."""
    costly = sum(isinstance(node.op, Elementwise) and not RULES[node.op.function].cheap for node in nodes)
    elements = max((node.op.flops(node) for node in nodes), default=0)
    return elements * (2 + 0.5 * len(nodes) + 8 * costly) / machine.lanes


class LoopKernel:
    scratch_bytes = 0

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, nodes = kernel, kernel.body
        self.reductions = [Reduction(node) for node in nodes if node.op.kind is Kind.REDUCE]
        self.scans = [node.op for node in nodes if isinstance(node.op, Recurrence)]
        swept = {axis for node in nodes if isinstance(node.op, Reduce) for axis in node.op.axes}
        gathers = [node for node in nodes if node.op.kind is Kind.GATHER]
        pinned = {axis for node in gathers for axis in footprint(node, kernel.reads).pinned}
        pinned.update(scan.axis for scan in self.scans)
        swept.update(scan.axis for scan in self.scans)
        strides = operand_strides(nodes, kernel.reads, kernel.writes)
        self.loops = merge_axes(kernel.shape, memory_order(kernel.shape, strides), strides, swept, pinned)

        free = [loop for loop in self.loops if loop.axes[0] not in pinned]
        long = [loop for loop in free if loop.extent >= LONG]
        self.inner = long[-1] if long and free[-1].extent < SHORT else free[-1] if free else Loop((), 1)
        if self.inner not in self.loops or (gathers and self.loops[-1] not in free):
            self.inner = Loop((), 1)  # Memory runs along a pinned axis, so this kernel is scalar.
            self.loops.append(self.inner)
        self.swept = [loop for loop in self.loops if swept.intersection(loop.axes)]
        self.kept = [loop for loop in self.loops if loop not in self.swept]
        # With one loop, its length is an argument, and one function serves every size.
        self.free_length = len(self.loops) == 1 and bool(self.inner.axes)
        self.threads = machine.threads_for(max(element_cycles(nodes, machine), math.prod(kernel.shape) / 4))

        if self.inner in self.swept:
            self.chunk = SUMMED_LANES if self.free_length else min(SUMMED_LANES, self.inner.extent)
        elif self.free_length:
            self.chunk = MOST_CHUNK if gathers else PLAIN_CHUNK
        else:
            others = math.prod(loop.extent for loop in self.kept if loop is not self.inner)
            most = self.inner.extent // self.threads if self.scans and others < self.threads else MOST_CHUNK
            self.chunk = min(self.inner.extent, even_block(self.inner.extent, min(most, MOST_CHUNK), 16))
        self.units, self.steps = math.prod(self._extents(self.kept)), math.prod(self._extents(self.swept))
        self.tasks = self.threads * TASKS_PER_THREAD if self.threads > 1 else 1
        self.splits = min(self.steps, self.tasks // self.units) if self.reductions and self.units < self.tasks else 1
        self.width = 1 if self.inner in self.swept else self.chunk  # Of the totals of one unit.
        self.workspace_bytes = 8 * len(self.reductions) * self.units * self.splits * self.width * (self.splits > 1)

    def _extents(self, loops: Sequence[Loop]) -> list[int]:
        return [ceil_div(loop.extent, self.chunk) if loop is self.inner else loop.extent for loop in loops]

    def launch(self) -> Launch:
        printer = _Printer(self)
        unit = generated("loop", printer.text())
        params = [self.units, self.steps, self.splits, min(self.units, self.tasks), self.inner.extent]
        return Launch(
            {"entry": Part(unit, list(printer.body.pointer.names))}, params, self.threads, printer.body.checks
        )


class _Printer:
    def __init__(self, plan: LoopKernel) -> None:
        self.plan, self.kernel = plan, plan.kernel
        self.names = {loop: f"i{place}" for place, loop in enumerate(plan.loops)}
        self.body = Body(self.kernel.reads, self.place)
        self.temporaries = 0

    def place(self, strides: Ints) -> str:
        indices = {loop: f"({name} + i)" if loop is self.plan.inner else name for loop, name in self.names.items()}
        return offset((index, loop.stride(strides)) for loop, index in indices.items())

    # What gathers ask of their site.
    def index(self, axis: int) -> str:
        return next((name for loop, name in self.names.items() if axis in loop.axes), "0")

    def element(self, access: Access, strides: Ints, extra: str = "0") -> str:
        return self.body.element(access, strides, extra)

    def temporary(self, dtype: DType) -> tuple[str, str]:
        self.temporaries += 1
        return f"{value_type(dtype)} t{self.temporaries}[{self.plan.chunk}];", f"t{self.temporaries}[i]"

    def each(self, lines: Sequence[str]) -> list[str]:
        return vector_loop("n", lines)

    def _indices(self, loops: Sequence[Loop], flat: str) -> list[str]:
        plan = self.plan
        indices = split_index(f"(sg_u64){flat}", plan._extents(loops))
        scaled = (
            f"{index} * {plan.chunk}" if loop is plan.inner else index
            for loop, index in zip(loops, indices, strict=True)
        )
        return [
            f"const long {self.names[loop]} SG_UNUSED = {index};" for loop, index in zip(loops, scaled, strict=True)
        ]

    def _chunk(self, lines: Sequence[str]) -> list[str]:
        """``lines`` with ``n`` as the length of this chunk: a constant wherever it can be."""
        plan = self.plan
        start, (full, tail) = self.names[plan.inner], divmod(plan.inner.extent, plan.chunk)

        def of_length(length: object) -> list[str]:
            return [f"const long n = {length};", *lines]

        if plan.free_length and plan.inner in plan.kept:
            return braces("", of_length(f"SG_MIN({plan.chunk}, length - {start})"))
        if not plan.free_length and not tail:
            return braces("", of_length(plan.chunk))
        is_full = f"{start} + {plan.chunk} <= length" if plan.free_length else f"{start} < {full * plan.chunk}"
        rest = f"length - {start}" if plan.free_length else tail
        return [*braces(f"if ({is_full})", of_length(plan.chunk)), *braces("else", of_length(rest))]

    def _elements(self) -> tuple[list[str], list[str]]:
        """The carries of a unit, and the code for one chunk."""
        body, carries, staging = self.body, [], []
        for node in self.kernel.body:
            if node.op.kind is Kind.GATHER:
                lines, value = gather(node, self.kernel.reads, self)
                staging += lines
                body.define(node, value)
            elif node.op.kind is Kind.SCAN:
                declaration, carry = self.temporary(node.dtype)
                carries.append(declaration.replace(";", " = {0};"))
                body.scan(node, carry, "step == 0")
            elif node.op.kind is Kind.MAP:
                body.compute(node)
        for place, reduction in enumerate(self.plan.reductions):
            body.lines.append(reduction.fold(f"run{place}[i]", body.value(reduction.node.inputs[0])))
        for node, access in self.kernel.writes.items():
            if node.op.kind is not Kind.REDUCE:
                body.store(node, access)
        return carries, self._chunk([*staging, *self.each(body.statements())])

    def _totals(self) -> list[str]:
        width, lines = self.plan.width, []
        for place, r in enumerate(self.plan.reductions):
            lines += [
                f"{r.total_type} total{place}[{width}];",
                *vector_loop(width, [f"total{place}[i] = {r.identity};"]),
            ]
        return lines

    def _partial(self, place: int, split: str) -> str:
        plan = self.plan
        index = f"(({split} * units + unit) * {len(plan.reductions)} + {place}) * {plan.width} + i"
        return f"(({plan.reductions[place].total_type} *)k->workspace)[{index}]"

    def _results(self) -> list[str]:
        writes, reductions = self.kernel.writes, self.plan.reductions
        lines = [f"{self.body.target(writes[r.node])} = {r.result(f'total{k}[i]')};" for k, r in enumerate(reductions)]
        if self.plan.inner in self.plan.kept:
            return self._chunk(self.each(lines))
        return braces("", ["const long i = 0;", *lines])

    def _reduce(self, chunk: list[str]) -> list[str]:
        plan = self.plan
        begin, flush = [], []
        for place, r in enumerate(plan.reductions):
            begin += [
                f"{r.run_type} run{place}[{plan.chunk}];",
                *vector_loop(plan.chunk, [f"run{place}[i] = {r.identity};"]),
            ]
            lanes = plan.chunk
            while lanes > plan.width:
                lanes, pairs = lanes - lanes // 2, lanes // 2
                flush += vector_loop(pairs, [r.fold(f"run{place}[i]", f"run{place}[i + {lanes}]")])
            flush += vector_loop(plan.width, [r.fold(f"total{place}[i]", f"run{place}[i]", total=True)])
        run = braces(
            f"for (const long stop = SG_MIN(end, step + {RUN_STEPS}); step < stop; step++)",
            [*self._indices(plan.swept, "step"), *chunk],
        )
        head = "for (long step = steps * split / splits, end = steps * (split + 1) / splits; step < end;)"
        keep = vector_loop(
            plan.width, [f"{self._partial(k, 'split')} = total{k}[i];" for k in range(len(plan.reductions))]
        )
        return [*self._totals(), *braces(head, [*begin, *run, *flush]), *(keep if plan.splits > 1 else self._results())]

    def _combine(self) -> list[str]:
        plan = self.plan
        folds = [r.fold(f"total{k}[i]", self._partial(k, "split"), total=True) for k, r in enumerate(plan.reductions)]
        splits = braces("for (long split = 0; split < splits; split++)", vector_loop(plan.width, folds))
        unit = [*self._indices(plan.kept, "unit"), *self._totals(), *splits, *self._results()]
        return braces("for (long unit = 0; unit < units; unit++)", unit)

    def text(self) -> str:
        plan = self.plan
        carries, work = self._elements()
        if plan.reductions:
            work = self._reduce(work)
        elif plan.scans:
            indices = self._indices(plan.swept, "(steps - 1 - step)" if plan.scans[0].reverse else "step")
            work = [*carries, *braces("for (long step = 0; step < steps; step++)", [*indices, *work])]
        combine = self._combine() if plan.splits > 1 else []
        names = enumerate(("units", "steps", "splits", "tasks", "length"))
        params = [f"const long {', '.join(f'{name} SG_UNUSED = k->params[{place}]' for place, name in names)};"]
        pointers = [line.replace(" = ", " SG_UNUSED = ") for line in declare_pointers(self.body, "k->entry.args")]
        units = "for (long unit = units * share / tasks, last = units * (share + 1) / tasks; unit < last; unit++)"
        task = [*params, *pointers, *self.body.preamble(), "const long share = task % tasks;"]
        task += ["const long split = task / tasks;"] * bool(plan.reductions)
        task += ["sg_i64 *const fault = k->fault;"] * bool(self.body.checks)
        task += braces(units, [*self._indices(plan.kept, "unit"), *work])
        entry = [*params, "runner->parallel(k, @_task, tasks * splits);", *(pointers + combine if combine else ())]
        return "\n".join(
            [
                *braces("static void @_task(const sg_kernel *k, long task, long thread SG_UNUSED)", task),
                *braces("SG_EXPORT void @(const sg_kernel *k, const sg_runner *runner)", entry),
                "",
            ]
        )
