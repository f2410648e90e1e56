"""What the passes ask of the native backend."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from dataclasses import replace

from staticgraph.backends.native.as_reductions import pooling_by_axes, wide_pooling
from staticgraph.backends.native.cpu import Cpu, Machine
from staticgraph.backends.native.integers import pooling_bytes, saturating
from staticgraph.backends.native.lowerings import HEAVY, Lowering, builder_of, machine_for, precision_of
from staticgraph.backends.native.microkernels import F32
from staticgraph.backends.options import CompileOptions
from staticgraph.backends.storage import Stored
from staticgraph.ir.extents import largest
from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.program import Kernel, Program
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.planned_loop import SteppedLoop, loop_of

LEAST_PARTITION_ROWS, AMPLE_PARTITION_ROWS = 2, 32


def _lowering(anchor: Tensor) -> Lowering:
    return Lowering() if anchor.op.kind is Kind.HOST else HEAVY[anchor.op]


class NativeTarget(Target):
    channels_last = True
    recomputes = True
    scatters_fast = True
    runs_loops = True
    takes_extents = True
    fuses_rows = True

    def __init__(self, options: CompileOptions, cpu: Cpu) -> None:
        super().__init__(options.threads, options.precision)
        self.cpu = cpu
        self._winograd = options.winograd
        self._pitches: weakref.WeakKeyDictionary[Program, int] = weakref.WeakKeyDictionary()

    @property
    def machine(self) -> Machine:
        return Machine(self.cpu, F32, self.threads, self._winograd, precision=self.lowest_precision)

    @property
    def multiplies_pairs(self) -> bool:
        return self.machine.in_pairs is not None

    @property
    def cache_bytes(self) -> int:
        return self.cpu.cache_bytes

    def partitions(self, rows: int, shared_bytes: int, flops: int) -> int:
        """Weights that do not fit a core's cache are better divided by columns, unless partitions have many rows."""
        least_rows = LEAST_PARTITION_ROWS if shared_bytes <= self.cpu.cache_bytes * 3 // 4 else AMPLE_PARTITION_ROWS
        return max(1, min(rows // least_rows, self.machine.threads_for(flops / self.machine.lanes)))

    def keeps(self, composite: Tensor) -> bool:
        return composite.op in HEAVY and HEAVY[composite.op].keeps(composite)

    def lower(self, graph: StepGraph, invariant: Collection[Tensor]) -> StepGraph:
        changed = False
        serves = all(isinstance(state, Stored) and not state.trainable for state in graph.updates)
        machine = replace(self.machine, serves=serves)

        def rewritten(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
            nonlocal changed
            node = moved(old, inputs)
            result = pooling_bytes(pooling_by_axes(wide_pooling(saturating(node))))
            if node.op.kind in (Kind.HEAVY, Kind.COMPOSITE) and (rewrite := HEAVY[node.op].rewrite) is not None:
                places = [place for place, x in enumerate(old.inputs) if x in invariant]
                result = rewrite(node, places, machine_for(node, machine))
            changed |= result is not node
            return result

        lowered = graph.rebuild(rewritten)
        return lowered if changed else graph

    def epilogue_columns(self, anchor: Tensor) -> tuple[int, ...] | None:
        columns = _lowering(anchor).epilogue_columns
        return None if columns is None else columns(anchor)

    def fuses_load(self, anchor: Tensor, operand: int) -> bool:
        return _lowering(anchor).fuses_load(anchor, operand)

    def looks_up(self, anchor: Tensor) -> bool:
        return _lowering(anchor).looks_up

    def takes_narrow(self, anchor: Tensor | None, x: Tensor) -> bool:
        return anchor is None or _lowering(anchor).takes_narrow(anchor, x)

    def precision(self, kernel: Kernel) -> str | None:
        return precision_of(kernel, self.machine)

    def workspace_bytes(self, kernel: Kernel) -> int:
        if kernel.on_host or (kernel.anchor is None and not any(node.op.kind is Kind.REDUCE for node in kernel.body)):
            return 0
        return builder_of(kernel, self.machine).workspace_bytes

    def scratch_pitch(self, program: Program) -> int:
        if program not in self._pitches:
            pitches: list[int] = []
            for kernel in program.kernels:
                if isinstance(loop := loop_of(kernel), SteppedLoop):
                    pitches += map(self.scratch_pitch, loop.programs)
                elif not kernel.is_plain and not kernel.on_host:
                    pitches.append(builder_of(kernel, self.machine).scratch_bytes)
            self._pitches[program] = largest(pitches)
        return self._pitches[program]

    def scratch_bytes(self, program: Program) -> int:
        return self.threads * self.scratch_pitch(program)

    def transient_bytes(self, kernel: Kernel) -> int:
        copied = (*kernel.reads, *kernel.writes, *kernel.writes) if kernel.on_host else ()
        return sum(x.nbytes for x in copied)
