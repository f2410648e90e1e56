"""CUDA for kernels without a heavy operator: fused elementwise work, gathers, reductions and scans.

A unit is one index of the kept loops, and a step one of the swept loops. Elementwise work and scans give each
unit a thread. A reduction gives it several lanes of a block, and several blocks if there are few units.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from staticgraph.backends.cupy.commands import BLOCK, FLAG, Launch, ceil_div
from staticgraph.backends.cupy.views import span
from staticgraph.codegen.body import Body
from staticgraph.codegen.nest import Loop, Numbers, braces, offset, split_index
from staticgraph.codegen.scalar import apply, value_type
from staticgraph.codegen.sweep import Sweep
from staticgraph.files.cache import digest
from staticgraph.ir.dtypes import DType
from staticgraph.ir.program import Access, Kernel
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.shaping import Ints

WARP = 32
RUN_STEPS = 64  # float32 is summed this many times at most before it joins a float64 total.
LANE_STEPS = 4  # A lane is worth having for this many steps,
SPLIT_STEPS = 16  # and a further block for this many in each lane.
# Enough to fill a large GPU. They are no property of the device, so that a sum has the same bits on all.
WANTED_BLOCKS, MOST_SPLITS = 512, 128
NARROW_LIMIT = 2**30  # Below it, indices are 32 bits wide, which a GPU divides much faster.


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class LoopKernel(Sweep):
    """``take`` gives workspace. Nothing is printed before ``launches``, so planning stays cheap."""

    def __init__(self, kernel: Kernel, take: Callable[[Ints, DType], Access]) -> None:
        super().__init__(kernel)
        self.kernel = kernel
        self.units, self.steps = (math.prod(loop.extent for loop in loops) for loops in (self.kept, self.swept))

        # Neighbouring threads take whichever of units and steps are neighbours in memory.
        self.lanes_adjoin = bool(self.swept) and self.loops[-1] is self.swept[-1]
        self.lanes = self.splits = 1
        if self.reductions:
            room = BLOCK if self.lanes_adjoin else BLOCK // min(WARP, _power_of_two(self.units))
            self.lanes = min(room, _power_of_two(ceil_div(self.steps, LANE_STEPS)))
        self.blocks = ceil_div(self.units, BLOCK // self.lanes)
        if self.reductions:
            worthwhile = self.steps // (self.lanes * SPLIT_STEPS)
            self.splits = max(1, min(MOST_SPLITS, WANTED_BLOCKS // self.blocks, worthwhile))
        self.partials = [take((self.splits, self.units), r.total_dtype) for r in self.reductions if self.splits > 1]

    def launches(self, checks: list[CheckIndex], literal: bool) -> list[Launch]:
        """Its index checks join ``checks``, those of the program."""
        launches = [_Printer(self, literal).sweep(checks)]
        return [*launches, _Printer(self, literal).combine()] if self.partials else launches


class _Printer:
    """Prints one CUDA kernel. It is also the site that gathers ask for."""

    def __init__(self, plan: LoopKernel, literal: bool) -> None:
        self.plan, self.kernel = plan, plan.kernel
        self.names = {loop: f"i{place}" for place, loop in enumerate(plan.loops)}
        self.number = Numbers(literal)
        self.body = Body(self.kernel.reads, self.place, self.number)
        self.element = self.body.element
        self.temporaries = 0
        reaches = [len(span(access)) for access in (*self.kernel.reads.values(), *self.kernel.writes.values())]
        narrow = max(math.prod(self.kernel.shape), *reaches) < NARROW_LIMIT
        self.signed, self.unsigned = ("sg_i32", "sg_u32") if narrow else ("sg_i64", "sg_u64")

    def place(self, strides: Ints) -> str:
        return offset(((name, loop.stride(strides)) for loop, name in self.names.items()), self.number)

    def index(self, axis: int) -> str:
        return next((name for loop, name in self.names.items() if axis in loop.axes), "0")

    def run_along(self, axis: int) -> None:
        return None

    def temporary(self, dtype: DType) -> tuple[str, str]:
        self.temporaries += 1
        return f"{value_type(dtype)} t{self.temporaries} = 0;", f"t{self.temporaries}"

    def each(self, lines: Sequence[str]) -> list[str]:
        return list(lines)

    def row(self, index: str, strides: Ints) -> tuple[list[str], str]:
        return [], index

    def look_up(self, table: Access, index: str) -> None:
        return None

    def _indices(self, loops: Sequence[Loop], flat: str) -> list[str]:
        indices = split_index(f"({self.unsigned}){flat}", [loop.extent for loop in loops], self.number)
        return [f"const {self.signed} {self.names[loop]} = {i};" for loop, i in zip(loops, indices, strict=True)]

    def _totals(self) -> list[str]:
        return [f"{r.total_type} total{k} = {r.identity};" for k, r in enumerate(self.plan.reductions)]

    def _results(self) -> list[str]:
        targets = (self.body.target(self.kernel.writes[r.node]) for r in self.plan.reductions)
        pairs = enumerate(zip(targets, self.plan.reductions, strict=True))
        return [f"{target} = {r.result(f'total{k}')};" for k, (target, r) in pairs]

    def _reduce(self, element: list[str]) -> list[str]:
        plan, lanes, width = self.plan, self.plan.lanes, BLOCK // self.plan.lanes
        numbered = list(enumerate(plan.reductions))
        lane, unit, pitch = (
            (f"% {lanes}", f"/ {lanes}", 1) if plan.lanes_adjoin else (f"/ {width}", f"% {width}", width)
        )
        head = f"for (int taken = 0; taken < {RUN_STEPS} && step < steps; taken++, step += {lanes} * splits)"
        runs = [
            *(f"{r.run_type} run{k} = {r.identity};" for k, r in numbered),
            *braces(head, [*self._indices(plan.swept, "step"), *element]),
            *(r.fold(f"total{k}", f"run{k}", total=True) for k, r in numbered),
        ]
        sweep = [*self.body.preamble(), *braces(f"for (sg_i64 step = split * {lanes} + lane; step < steps;)", runs)]
        lines = [
            f"const int lane = threadIdx.x {lane};",
            "const sg_i64 split = blockIdx.x % (sg_u32)splits;",
            f"const sg_i64 unit = (sg_i64)(blockIdx.x / (sg_u32)splits) * {width} + threadIdx.x {unit};",
            *self._indices(plan.kept, "unit"),
            *self._totals(),
            *braces("if (unit < units)", sweep),
        ]
        if lanes > 1:
            types = dict.fromkeys(r.total_type for r in plan.reductions)
            lines += [f"__shared__ {kind} held_{kind}[SG_BLOCK];" for kind in types]
            for k, r in numbered:
                kind = r.total_type
                fold = f"[]({kind} a, {kind} b) {{ return {apply(r.op.function, r.total_dtype, ['a', 'b'])}; }}"
                lines.append(f"total{k} = sg_fold_lanes<{lanes}, {pitch}>(total{k}, held_{kind}, lane, {fold});")
        kept = [f"partial{k}[split * units + unit] = total{k};" for k in range(len(plan.partials))]
        return lines + braces("if (lane == 0 && unit < units)", kept or self._results())

    def _each_unit(self, lines: list[str]) -> list[str]:
        start = ["const sg_i64 unit = SG_THREAD;", "if (unit >= units) return;"]
        return [*start, *self._indices(self.plan.kept, "unit"), *self.body.preamble(), *lines]

    def sweep(self, checks: list[CheckIndex]) -> Launch:
        plan = self.plan
        carries, gathering = self.body.compute_all(self.kernel, self, run="run{}")
        lines = gathering + self.body.statements()
        if plan.scan is not None:
            indices = self._indices(plan.swept, "(steps - 1 - step)" if plan.scan.reverse else "step")
            lines = [*carries, *braces("for (sg_i64 step = 0; step < steps; step++)", [*indices, *lines])]
        lines = self._reduce(lines) if plan.reductions else self._each_unit(lines)
        launch = self._launch(lines, plan.blocks * plan.splits, len(checks))
        checks += self.body.checks
        return launch

    def combine(self) -> Launch:
        """Folds the totals of the splits, in order."""
        plan = self.plan
        folds = [r.fold(f"total{k}", f"partial{k}[split * units + unit]", True) for k, r in enumerate(plan.reductions)]
        lines = [*self._totals(), *braces("for (sg_i64 split = 0; split < splits; split++)", folds), *self._results()]
        return self._launch(self._each_unit(lines), ceil_div(plan.units, BLOCK))

    def _launch(self, lines: list[str], blocks: int, checks_before: int = 0) -> Launch:
        plan = self.plan
        # A result that overwrites an operand has the same access, and so the same pointer.
        pointers = (f"{kind}__restrict__ {name}" for kind, name in self.body.pointers())
        params: dict[str, Access | int] = dict(zip(pointers, self.body.pointer.names, strict=True))
        params |= {f"{value_type(access.dtype)} *partial{k}": access for k, access in enumerate(plan.partials)}
        params |= {"sg_i64 units": plan.units, "sg_i64 steps": plan.steps, "sg_i64 splits": plan.splits}
        params |= {f"sg_i64 {name}": value for name, value in self.number.arguments.items()}
        if self.body.checks:
            params |= {"sg_u64 *flag": FLAG, "sg_i64 checks_before": checks_before}
        elif self.kernel.writes_state:
            # The plan puts every check before the first write to state, so a refused call changes none.
            params["const sg_u64 *flag"] = FLAG
            lines = ["if (*flag) return;", *lines]
        signature = ", ".join(params)
        name = f"sg_loop_{digest(signature, *lines)[:16]}"
        return Launch(
            name, "\n".join([*braces(f"SG_KERNEL {name}({signature})", lines), ""]), blocks, (*params.values(),)
        )
