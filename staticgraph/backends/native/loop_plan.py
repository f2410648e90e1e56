"""How a kernel without a heavy operator is cut up.

The kept loops are cut into units, which threads share. Within a unit the swept loops (reduced or
scanned) run in order. One loop is innermost, in chunks, and is left to the compiler to vectorize.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from staticgraph.backends.native.cpu import STRIP, TASKS_PER_THREAD, Machine, ceil_div, even_block
from staticgraph.backends.native.vector_loops import STAGED_ELEMENTS
from staticgraph.codegen.nest import Loop
from staticgraph.codegen.sweep import Sweep
from staticgraph.ir.dtypes import FLOAT16
from staticgraph.ir.extents import maximum, minimum, typical, varies
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.elementwise import Elementwise

SUMMED_LANES = 32  # Where the innermost loop is itself reduced.
PLAIN_CHUNK = 2048
WIDE_STRIP, CROWDED_BYTES = 64, 1024  # Lines that are a multiple of the second apart share few sets of the cache.
SHORT, LONG = 8, 16  # A short innermost loop gives way to a long one, even if that is strided.
NO_LOOP = Loop((), 1)  # The innermost loop of a scalar kernel.


def estimated_cycles(nodes: Sequence[Tensor], machine: Machine) -> float:
    """A rough cost of all the elements, which only decides how many threads are worth waking."""
    costly = sum(isinstance(node.op, Elementwise) and not node.op.cheap for node in nodes)
    elements = max((typical(node.op.flops(node)) for node in nodes), default=0)
    return elements * (2 + 0.5 * len(nodes) + 8 * costly) / machine.lanes


def is_light(nodes: Sequence[Tensor]) -> bool:
    return not any(isinstance(node.op, Elementwise) and not node.op.cheap for node in nodes)


class LoopPlan(Sweep):
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel)
        self.kernel, self.machine, self.most_chunk = kernel, machine, machine.cpu.limits.most_chunk
        self.threads = machine.threads_for(
            max(estimated_cycles(kernel.body, machine), typical(math.prod(kernel.shape)) / 4)
        )
        self.is_light = is_light(kernel.body)
        self.inner = self._innermost()
        if self.inner is NO_LOOP:
            self.loops.append(NO_LOOP)
            self.kept.append(NO_LOOP)
        self.reduces_inner = self.inner in self.swept
        # With one loop, its length is always an argument, and one function serves every size.
        self.free_length = len(self.loops) == 1 and self.inner is not NO_LOOP
        self.is_vectorized = typical(self.inner.extent) >= LONG and not machine.cpu.portable
        self.defers_checks = self.is_vectorized and any(node.op.may_refuse for node in kernel.body)
        halves = [self.inner.stride(write.strides) for write in kernel.writes.values() if write.dtype == FLOAT16]
        self.narrows_rows = self.is_vectorized and set(halves) == {1}
        is_staged = not self.is_light and typical(self.inner.extent) >= 2 * STAGED_ELEMENTS
        self.lanes = min(STAGED_ELEMENTS, self.most_chunk) if is_staged else SUMMED_LANES
        self.chunk = self._chunk()
        if not self.swept and not self.gathers:
            self._walk_in_strips(machine.itemsize)
        self.units, self.steps = math.prod(self.extents(self.kept)), math.prod(self.extents(self.swept))
        self.tasks = self.threads * TASKS_PER_THREAD if self.threads > 1 else 1
        # With too few units for the threads, the steps of a reduction are shared too.
        self.splits = maximum(1, minimum(self.steps, self.tasks // self.units)) if self.reductions else 1
        self.width = 1 if self.reduces_inner else self.chunk  # Of the totals of one unit.

    def _innermost(self) -> Loop:
        free = [loop for loop in self.loops if loop.axes[0] not in self.pinned]
        if self.loops and (last := self.loops[-1]) not in free:  # Memory runs along a pinned axis.
            if last not in self.swept or self.scan is None:
                return last  # Only gathers have pinned it, and they can run along it.
            if self.gathers or (self.is_light and typical(last.extent) >= LONG):
                return NO_LOOP
        if not free:
            return NO_LOOP
        long = [loop for loop in free if typical(loop.extent) >= LONG]
        short = LONG if self.reductions and free[-1] in self.swept else SHORT  # Folding a few lanes is slow too.
        return long[-1] if long and typical(free[-1].extent) < short else free[-1]

    def _chunk(self) -> int:
        extent = self.inner.extent
        if self.reduces_inner:
            return self.lanes if self.free_length or varies(extent) else min(self.lanes, extent)
        if self.free_length:
            return self.most_chunk if self.gathers or self.defers_checks or self.narrows_rows else PLAIN_CHUNK
        most = self.most_chunk
        others = math.prod(loop.extent for loop in self.kept if loop is not self.inner)
        if self.scan is not None and typical(others) < self.threads:  # Only the chunks can keep the threads busy.
            most = minimum(most, extent // self.threads)
        return minimum(extent, even_block(extent, most, 16))

    def _walk_in_strips(self, itemsize: int) -> None:
        """A transposed operand gives a chunk one element of each of its lines. The next units take the others."""
        for strides in (read.strides for read in self.kernel.reads.values()):
            along = [loop for loop in self.kept if loop.stride(strides) == 1]
            if along and (step := abs(typical(self.inner.stride(strides)))) > 1:
                self.kept.sort(key=lambda loop: (loop is along[0], loop is self.inner))
                self.chunk = minimum(self.chunk, STRIP if step * itemsize % CROWDED_BYTES == 0 else WIDE_STRIP)
                return

    def extents(self, loops: Sequence[Loop]) -> list[int]:
        """The innermost loop counts its chunks."""
        return [ceil_div(loop.extent, self.chunk) if loop is self.inner else loop.extent for loop in loops]

    @property
    def workspace_bytes(self) -> int:
        """For the totals of the splits."""
        splits = self.splits * minimum(1, self.splits - 1)  # A single one needs none.
        return 8 * len(self.reductions) * self.units * splits * self.width
