"""What the passes ask of the native backend, and the way from a program to loaded code."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from staticgraph.backends.native.cpu import Cpu, Machine
from staticgraph.backends.native.executable import NativeExecutable
from staticgraph.backends.native.image import Image, make_image
from staticgraph.backends.native.lending import lendable, with_inputs_apart
from staticgraph.backends.native.lowerings import HEAVY, Lowering, builder_of, machine_for
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.supply import Supply, runner
from staticgraph.backends.native.toolchain import find_toolchain
from staticgraph.backends.native.unit import RUNTIME, Unit
from staticgraph.backends.options import CompileOptions
from staticgraph.backends.protocol import Executable, HostBackend
from staticgraph.backends.stepper import flattened
from staticgraph.backends.storage import aligned_empty
from staticgraph.errors import BackendError
from staticgraph.ir.dtypes import UINT8
from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.program import Kernel, Program
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.planned_loop import SteppedLoop, loop_of

LEAST_LANE_ROWS, AMPLE_LANE_ROWS = 2, 32


def _lowering(anchor: Tensor) -> Lowering:
    return Lowering() if anchor.op.kind is Kind.HOST else HEAVY[anchor.op]


class NativeBackend(HostBackend):
    name = "native"
    channels_last = True
    recomputes = True
    scatters_fast = True
    runs_loops = True
    fuses_rows = True

    def __init__(self, options: CompileOptions, cpu: Cpu | None = None) -> None:
        """``cpu`` plans for another processor than the compiler's, to print source for it."""
        super().__init__(options)
        self._chosen_cpu = cpu
        self._scratch = np.empty(0, UINT8)
        self._pitches: weakref.WeakKeyDictionary[Program, int] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def cpu(self) -> Cpu:
        try:
            return self._chosen_cpu or find_toolchain().cpu
        except BackendError:  # Printing source needs no compiler.
            return Cpu()

    def check(self) -> None:
        self._supply = Supply(self.saved_code, find_toolchain)
        self.cpu = self._chosen_cpu or self._supply.cpu

    @property
    def _machine(self) -> Machine:
        return Machine(self.cpu, 4, self.threads, self.options.winograd)

    @property
    def cache_bytes(self) -> int:
        return self.cpu.cache_bytes

    def lanes(self, rows: int, shared_bytes: int, flops: int) -> int:
        """Weights that do not fit a core's cache are better shared out by columns, unless each lane has many rows."""
        least_rows = LEAST_LANE_ROWS if shared_bytes <= self.cpu.cache_bytes * 3 // 4 else AMPLE_LANE_ROWS
        return max(1, min(rows // least_rows, self._machine.threads_for(flops / self._machine.lanes)))

    def keeps(self, composite: Tensor) -> bool:
        return composite.op in HEAVY and HEAVY[composite.op].keeps(composite)

    def lower(self, graph: StepGraph, steady: Collection[Tensor]) -> StepGraph:
        changed = False

        def rewritten(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
            nonlocal changed
            result = node = moved(old, inputs)
            if node.op.kind in (Kind.HEAVY, Kind.COMPOSITE) and (rewrite := HEAVY[node.op].rewrite) is not None:
                result = rewrite(
                    node, [place for place, x in enumerate(old.inputs) if x in steady], machine_for(node, self._machine)
                )
                changed |= result is not node
            return result

        lowered = graph.rebuild(rewritten)
        return lowered if changed else graph

    def epilogue_columns(self, anchor: Tensor) -> tuple[int, ...] | None:
        columns = _lowering(anchor).epilogue_columns
        return None if columns is None else columns(anchor)

    def fuses_load(self, anchor: Tensor, operand: int) -> bool:
        return operand in _lowering(anchor).fused_loads

    def workspace_bytes(self, kernel: Kernel) -> int:
        if kernel.on_host or (kernel.anchor is None and not any(node.op.kind is Kind.REDUCE for node in kernel.body)):
            return 0
        return builder_of(kernel, self._machine).workspace_bytes

    def _scratch_pitch(self, program: Program) -> int:
        if program not in self._pitches:
            pitches = [0]
            for kernel in program.kernels:
                if isinstance(loop := loop_of(kernel), SteppedLoop):
                    pitches += map(self._scratch_pitch, loop.programs)
                elif not kernel.is_plain and not kernel.on_host:
                    pitches.append(builder_of(kernel, self._machine).scratch_bytes)
            self._pitches[program] = max(pitches)
        return self._pitches[program]

    def scratch_bytes(self, program: Program) -> int:
        return self.threads * self._scratch_pitch(program)

    def transient_bytes(self, kernel: Kernel) -> int:
        copied = (*kernel.reads, *kernel.writes, *kernel.writes) if kernel.on_host else ()
        return sum(x.nbytes for x in copied)

    def image(self, program: Program, literal: bool = True, lends: bool = False) -> Image:
        pitch, program = self._scratch_pitch(program), with_inputs_apart(program) if lends else program
        launches = [None if k.on_host else builder_of(k, self._machine).launch(literal) for k in program.kernels]
        return make_image(program, launches, pitch, lendable(program) if lends else {}, self.workers)

    def has_room(self, program: Program) -> bool:
        return super().has_room(program) and self.scratch_bytes(program) <= self._scratch.nbytes

    def reserve(self, program: Program) -> None:
        super().reserve(program)
        if (nbytes := self.scratch_bytes(program)) > self._scratch.nbytes:
            self._scratch = aligned_empty((nbytes,), UINT8, "scratch")

    def compile(self, program: Program, settled: bool = False) -> Callable[[], Executable]:
        supply, printed = self._supply, functools.cache(functools.partial(self.image, program, lends=True))
        image = self._at_hand(printed, settled) or self.choose_code(printed, lambda x: supply.has(x.units), settled)
        libraries = supply.load(image.units)
        run = runner(libraries[RUNTIME])
        return lambda: NativeExecutable(program, image, libraries, self.arena, self._scratch, run)

    def _at_hand(self, printed: Callable[[bool], Image], settled: bool) -> Image | None:
        """Either form of the code, if it was saved or nothing can be compiled. They give the same bits."""
        supply = self._supply

        def either(saved_only: bool) -> Image | None:
            for literal in (True, False):
                if supply.has(printed(literal).units, saved_only):
                    self.sizes_vary |= not literal
                    return printed(literal)
            return None

        saved = either(saved_only=True) if supply.has_saved_code and not settled else None
        return saved or (None if supply.can_compile else either(saved_only=False))

    @property
    def can_compile_ahead(self) -> bool:
        return self._supply.can_compile

    def units(self, program: Program, literal: bool) -> list[Unit]:
        return self.image(program, literal, lends=True).units

    def compile_ahead(self, units: Sequence[Unit]) -> None:
        self._supply.load(units)

    def code(self) -> list[dict[str, Any]]:
        return self._supply.rows()

    def source(self, program: Program) -> str:
        program = flattened(program)
        image, lines = self.image(program), ["/* The kernels, in order, and the functions of each:"]
        for index, (kernel, units) in enumerate(
            zip(program.kernels, image.units_by_kernel(len(program.kernels)), strict=True)
        ):
            # No name from the user gets here: that of a CustomOp could end the comment.
            lines.append(f" * {index} {kernel.shape}: {', '.join(unit.symbol for unit in units) or 'runs in Python'}")
        return "\n".join([*lines, " */", compose([RUNTIME, *image.units], self.cpu, pragmas=True)])
