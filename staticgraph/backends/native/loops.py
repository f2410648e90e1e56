"""The C of a kernel without a heavy operator: fused elementwise work, gathers, reductions and scans.

It is scalar C whose innermost loop the compiler vectorizes. Sums run in short float32 pieces that are added in float64,
in a fixed order. Fused multiply-adds are allowed only in drivers, since here they would make ``a*b - max(a*b)`` nonzero
at the maximum.
"""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph.backends.native.contract import Part, Parts
from staticgraph.backends.native.cpu import LINE_BYTES, round_up
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.loop_plan import NO_LOOP, LoopPlan
from staticgraph.backends.native.runs import Chunk
from staticgraph.backends.native.unit import generated
from staticgraph.backends.native.vector_loops import loop_for, vector_loop
from staticgraph.codegen.body import Body, checked_at_once
from staticgraph.codegen.nest import Loop, Numbers, braces, offset, split_index
from staticgraph.codegen.scalar import Accumulator, value_type
from staticgraph.ir.dtypes import FLOAT32, INT64, DType
from staticgraph.ir.extents import known, minimum
from staticgraph.ir.program import Access
from staticgraph.ops.shaping import Ints

RUN_STEPS = 256  # float32 is summed this many times at most before it joins a float64 total.
MOST_UNROLLED_LINES = 12


def summing_loop(count: object, lines: Sequence[str]) -> list[str]:
    """Folds into ``SUMMED_LANES`` lanes at most. With few ``lines``, each step would wait for the last one's stores."""
    _, *loop = vector_loop(count, lines)
    return ["SG_VECTORIZE_SUMS" if len(lines) <= MOST_UNROLLED_LINES else "SG_VECTORIZE", *loop]


def fold_lanes(reduction: Accumulator, run: str, lanes: int) -> list[str]:
    """Into lane 0, by the tree of a full chunk, less the lanes that a shorter one does not have."""
    lines = []
    while lanes > 1:
        half = 1 << ((lanes - 1).bit_length() - 1)
        lines += vector_loop(lanes - half, [reduction.fold(f"{run}[i]", f"{run}[i + {half}]")])
        lanes = half
    return lines


def declare_arguments(body: Body, part: str) -> list[str]:
    """The pointers and the numbers of ``body``, from the ``sg_part`` that ``part`` points to."""
    lines = [
        f"{kind}const {name} SG_UNUSED = {part}->args[{place}];" for place, (kind, name) in enumerate(body.pointers())
    ]
    return lines + [
        f"const sg_int {name} SG_UNUSED = {part}->numbers[{place}];" for place, name in enumerate(body.number.arguments)
    ]


def as_part(stem: str, lines: Sequence[str], body: Body, streams: Sequence[int] = (-1,)) -> Part:
    unit = generated(stem, "\n".join([*lines, ""]))
    return Part(
        function=unit, args=list(body.pointer.names), numbers=list(body.number.arguments.values()), streams=streams
    )


class LoopKernel(LoopPlan):
    scratch_bytes = 0

    def launch(self, literal: bool) -> Launch:
        printer = _Printer(self, Numbers(literal))
        entry = as_part("loop", printer.functions(), printer.body)
        return Launch(Parts(entry=entry), None, self.threads, printer.body.checks)


class _Printer:
    """It is also the site that gathers ask for. Literal or not, the code adds in the same order."""

    def __init__(self, plan: LoopPlan, number: Numbers) -> None:
        self.plan, self.kernel, self.number = plan, plan.kernel, number
        self.names = {loop: f"i{place}" for place, loop in enumerate(plan.loops)}
        self.body = Body(self.kernel.reads, self.place, number)
        self.temporaries = 0
        self.before: list[str] = []  # These two stand around the innermost loop.
        self.after: list[str] = []
        self.deferred_checks: list[str] = []
        if plan.defers_checks:
            self.body.checked = self._checked_later
        if plan.narrows_rows:
            self.body.store_half = self._store_half_later
        counts = {"units": plan.units, "steps": plan.steps, "splits": plan.splits, "length": plan.inner.extent}
        number.arguments |= counts | {"tasks": minimum(plan.units, plan.tasks)}
        self.fixed_length = plan.inner is NO_LOOP or (number.literal and not plan.free_length)
        # The elements of a full chunk, and of an array that holds any chunk.
        self.chunk: object
        if self.fixed_length or plan.free_length:
            self.chunk = self.capacity = known(plan.chunk)
        elif plan.reduces_inner:
            self.chunk = self.capacity = plan.lanes
        else:
            self.chunk, self.capacity = number(plan.chunk), plan.most_chunk
        self.width = 1 if plan.reduces_inner else self.chunk
        self.may_split = bool(plan.reductions) and (not number.literal or known(plan.splits) > 1)

    def _index_in(self, loop: Loop) -> str:
        return f"({self.names[loop]} + i)" if loop is self.plan.inner else self.names[loop]

    def place(self, strides: Ints) -> str:
        return offset(((self._index_in(loop), loop.stride(strides)) for loop in self.names), self.number)

    def index(self, axis: int) -> str:
        return next((self._index_in(loop) for loop in self.names if axis in loop.axes), "0")

    def run_along(self, axis: int) -> Chunk | None:
        return Chunk(self.names[self.plan.inner]) if axis in self.plan.inner.axes else None

    def element(self, access: Access, strides: Ints, extra: str = "0") -> str:
        return self.body.element(access, strides, extra)

    def temporary(self, dtype: DType) -> tuple[str, str]:
        self.temporaries += 1
        return f"{value_type(dtype)} t{self.temporaries}[{self.capacity}];", f"t{self.temporaries}[i]"

    def each(self, lines: Sequence[str]) -> list[str]:
        return vector_loop("n", lines)

    def row(self, index: str, strides: Ints) -> tuple[list[str], str]:
        if self.plan.inner is NO_LOOP or self.plan.inner.stride(strides):
            return [], index
        self.temporaries += 1
        return [f"const sg_i64 t{self.temporaries} = {index};"], f"t{self.temporaries}"

    def look_up(self, table: Access, index: str) -> tuple[list[str], str] | None:
        if not self.plan.is_vectorized:
            return None
        self.temporaries += 1
        name = f"t{self.temporaries}"
        lines = [f"sg_u8 {name}[{round_up(self.capacity, LINE_BYTES)}];", *self.each([f"{name}[i] = {index};"])]
        return [*lines, f"sg_look_up({name}, {self.body.pointer(table)}, n);"], f"({value_type(table.dtype)}){name}[i]"

    def _checked_later(self, index: str, low: str, high: str, number: int) -> str:
        """A check that can report does not vectorize. So the loop only notes that some index is out of range."""
        declaration, held = self.temporary(INT64)
        if not self.deferred_checks:
            self.before.append("sg_i32 refuses = 0;")
        self.before.append(declaration)
        self.deferred_checks.append(f"{checked_at_once(held, low, high, number)};")
        is_outside = f"({index} < {low}) | ({index} >= {high})"
        self.body.lines += [f"{held} = {index};", f"refuses |= {is_outside};"]
        return f"({is_outside}) ? 0 : {index}"

    def _refusals(self) -> list[str]:
        return braces("for (sg_int i = 0; refuses && i < n; i++)", self.deferred_checks) if self.deferred_checks else []

    def _store_half_later(self, access: Access, value: str) -> str:
        """Compilers do not vectorize the processor's own conversion. So a whole chunk is converted after the loop."""
        declaration, wide = self.temporary(FLOAT32)
        self.before.append(declaration)
        self.after += braces("", ["const sg_int i = 0;", f"sg_to_halves(&{self.body.target(access)}, &{wide}, n);"])
        return f"{wide} = {value};"

    def _named(self, loops: Sequence[Loop], counts: Sequence[str]) -> list[str]:
        lines = []
        for loop, index in zip(loops, counts, strict=True):
            scale = f" * {self.chunk}" if loop is self.plan.inner else ""
            lines.append(f"const sg_int {self.names[loop]} SG_UNUSED = {index}{scale};")
        return lines

    def _indices(self, loops: Sequence[Loop], flat: str) -> list[str]:
        return self._named(loops, split_index(f"(sg_uint){flat}", self.plan.extents(loops), self.number))

    def _share_of_units(self, lines: Sequence[str]) -> list[str]:
        """The indices are counted up, since dividing takes longer than a short unit."""
        kept, extents = self.plan.kept, self.plan.extents(self.plan.kept)
        counts, carry = [f"count{place}" for place in range(len(kept))], list[str]()
        for count, extent in zip(counts, extents, strict=True):
            carry = (
                braces(f"if (++{count} == {self.number(extent)})", [f"{count} = 0;", *carry])
                if carry
                else [f"{count}++;"]
            )
        starts = zip(counts, split_index("(sg_uint)unit", extents, self.number), strict=True)
        return [
            "sg_int unit = units * share / tasks;",
            *(f"sg_int {count} = {start};" for count, start in starts),
            *braces(
                "for (const sg_int last = units * (share + 1) / tasks; unit < last; unit++)",
                [*self._named(kept, counts), *carry, *lines],
            ),
        ]

    def _one_chunk(self, lines: Sequence[str], if_full: Sequence[str] = ()) -> list[str]:
        """``lines``, or ``if_full``, with ``n`` as the length of this chunk: a constant wherever it can be."""
        plan, start = self.plan, self.names[self.plan.inner]

        def of_length(length: object) -> list[str]:
            return [f"const sg_int n = {length};", *(if_full if if_full and length == self.chunk else lines)]

        if self.fixed_length:
            chunk = known(plan.chunk)
            whole_chunks, tail = divmod(known(plan.inner.extent), chunk)
            if not tail:
                return braces("", of_length(chunk))
            is_full, rest = f"{start} < {whole_chunks * chunk}", str(tail)
        elif plan.reduces_inner:
            is_full, rest = f"{start} + {self.chunk} <= length", f"length - {start}"
        else:
            return braces("", of_length(f"SG_MIN({self.chunk}, length - {start})"))
        return [*braces(f"if ({is_full})", of_length(self.chunk)), *braces("else", of_length(rest))]

    def _full_chunks(self, lines: Sequence[str]) -> list[str]:
        """This step and the next ones, for as long as they go on along the innermost loop with full chunks."""
        start = self.names[self.plan.inner]
        return [
            f"const sg_int first = {start};",
            "const sg_int chunks = SG_MIN(stop - step, (length - first) / n);",
            *braces(f"for (sg_int {start} = first; {start} < first + chunks * n; {start} += n)", lines),
            "step += chunks - 1;",
        ]

    def _totals(self) -> list[str]:
        lines = []
        for k, r in enumerate(self.plan.reductions):
            lines.append(f"{r.total_type} total{k}[{1 if self.plan.reduces_inner else self.capacity}];")
            lines += vector_loop(self.width, [f"total{k}[i] = {r.identity};"])
        return lines

    def _partial(self, k: int) -> str:
        reductions = self.plan.reductions
        index = f"((split * units + unit) * {len(reductions)} + {k}) * {self.width} + i"
        return f"(({reductions[k].total_type} *)k->workspace)[{index}]"

    def _results(self) -> list[str]:
        writes, reductions = self.kernel.writes, self.plan.reductions
        lines = [f"{self.body.target(writes[r.node])} = {r.result(f'total{k}[i]')};" for k, r in enumerate(reductions)]
        return (
            braces("", ["const sg_int i = 0;", *lines])
            if self.plan.reduces_inner
            else self._one_chunk(self.each(lines))
        )

    def _one_run(self, chunk: list[str]) -> list[str]:
        """Up to ``RUN_STEPS`` steps, which are then added to the totals."""
        begin, finish = [], []
        for k, r in enumerate(self.plan.reductions):
            begin += [
                f"{r.run_type} run{k}[{self.capacity}];",
                *vector_loop(self.chunk, [f"run{k}[i] = {r.identity};"]),
            ]
            finish += fold_lanes(r, f"run{k}", self.capacity if self.plan.reduces_inner else 1)
            finish += vector_loop(self.width, [r.fold(f"total{k}[i]", f"run{k}[i]", total=True)])
        head = f"for (const sg_int stop = SG_MIN(end, step + {RUN_STEPS}); step < stop; step++)"
        return [*begin, *braces(head, [*self._indices(self.plan.swept, "step"), *chunk]), *finish]

    def _reduce(self, chunk: list[str]) -> list[str]:
        head = "for (sg_int step = steps * split / splits, end = steps * (split + 1) / splits; step < end;)"
        lines = [*self._totals(), *braces(head, self._one_run(chunk))]
        if not self.may_split:
            return lines + self._results()
        keep = vector_loop(self.width, [f"{self._partial(k)} = total{k}[i];" for k in range(len(self.plan.reductions))])
        return [*lines, *braces("if (splits > 1)", keep), *braces("else", self._results())]

    def _combine(self) -> list[str]:
        """Fold the totals of the splits, in order."""
        folds = [r.fold(f"total{k}[i]", self._partial(k), total=True) for k, r in enumerate(self.plan.reductions)]
        splits = braces("for (sg_int split = 0; split < splits; split++)", vector_loop(self.width, folds))
        unit = [*self._indices(self.plan.kept, "unit"), *self._totals(), *splits, *self._results()]
        return braces("if (splits > 1) for (sg_int unit = 0; unit < units; unit++)", unit)

    def _one_unit(self) -> list[str]:
        plan, body = self.plan, self.body
        carries, gathering = body.compute_all(self.kernel, self, run="run{}[i]")
        before, statements = [*gathering, *self.before], body.statements()
        is_summing = plan.is_light and plan.swept[-1:] == [plan.inner]
        after = self.after + self._refusals()
        if_full = self._full_chunks([*before, *summing_loop("n", statements), *after]) if is_summing else []
        chunk = self._one_chunk([*before, *loop_for(plan.chunk, plan.machine)("n", statements), *after], if_full)
        if plan.reductions:
            return self._reduce(chunk)
        if plan.scan is None:
            return chunk
        indices = self._indices(plan.swept, "(steps - 1 - step)" if plan.scan.reverse else "step")
        cleared = [declaration.replace(";", " = {0};") for declaration in carries]
        return [*cleared, *braces("for (sg_int step = 0; step < steps; step++)", [*indices, *chunk])]

    def functions(self) -> list[str]:
        """One that runs a share of the units, and the entry, which hands those out."""
        units = self._share_of_units(self._one_unit())
        combine = self._combine() if self.may_split else []
        arguments = declare_arguments(self.body, "(&k->parts.entry)")
        task = [*arguments, *self.body.preamble(), "const sg_int share = task % tasks, split SG_UNUSED = task / tasks;"]
        task += units
        entry = [*arguments, "runner->parallel(k, @_task, tasks * splits);", *combine]
        return [
            *braces("static void @_task(const sg_kernel *k, sg_int task, sg_int thread SG_UNUSED)", task),
            *braces("SG_EXPORT void @(const sg_kernel *k, const sg_runner *runner)", entry),
        ]
