"""Collects the commands of one kernel of the plan, and lays out its workspace."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from staticgraph.backends.cupy.commands import FLAG, SCRATCH, Command, ceil_div
from staticgraph.backends.cupy.loops import LoopKernel
from staticgraph.backends.cupy.views import row_major
from staticgraph.ir.dtypes import DType
from staticgraph.ir.program import ALIGNMENT, Access, Kernel
from staticgraph.ir.tensor import Kind, Op
from staticgraph.ops.cast import Copy
from staticgraph.ops.elementwise import Elementwise
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import Input
from staticgraph.ops.shaping import Ints


class Script:
    def __init__(self) -> None:
        self.steps: list[Command | LoopKernel] = []
        self.workspace_bytes = self._top = 0

    def take(self, shape: Ints, dtype: DType) -> Access:
        """A dense part of the workspace, until the enclosing ``scope`` ends."""
        start = ceil_div(self._top, ALIGNMENT) * ALIGNMENT
        self._top = start + math.prod(shape) * dtype.itemsize
        self.workspace_bytes = max(self.workspace_bytes, self._top)
        return Access(SCRATCH, dtype, shape, row_major(shape), start // dtype.itemsize)

    @contextmanager
    def scope(self) -> Iterator[None]:
        top = self._top
        yield
        self._top = top

    def loop(self, kernel: Kernel) -> None:
        # Taking from an empty table is refused, but the GPU goes on to the end, and so needs something to read.
        empty = {x: Access(FLAG.buffer, x.dtype, x.dims, (0,) * x.ndim) for x in kernel.reads if not x.count}
        with self.scope():
            self.steps.append(LoopKernel(replace(kernel, reads=kernel.reads | empty), self.take))

    def compute(self, op: Op, result: Access, *operands: Access) -> Access:
        """One operator that is not heavy, as a kernel of its own."""
        reads = {Input("", access.shape, access.dtype)(): access for access in operands}
        node = op(*reads)
        self.loop(Kernel(operands[0].shape if op.kind is Kind.REDUCE else result.shape, (node,), reads, {node: result}))
        return result

    def copy(self, result: Access, source: Access, accumulate: bool = False) -> Access:
        if accumulate:
            return self.compute(Elementwise("add"), result, result, source)
        return self.compute(Copy(), result, source)

    def commands(self, checks: list[CheckIndex], literal: bool) -> list[Command]:
        """The index checks among them join ``checks``."""
        commands: list[Command] = []
        for step in self.steps:
            commands += step.launches(checks, literal) if isinstance(step, LoopKernel) else [step]
        return commands
