"""What the passes ask of the native backend, and which kernel serves each operator."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection

import numpy as np

from staticgraph.backends.native.convolution import forward
from staticgraph.backends.native.convolution.gradient import GradientKernel
from staticgraph.backends.native.cpu import Cpu, Machine
from staticgraph.backends.native.executable import RUNTIME, NativeExecutable, runner
from staticgraph.backends.native.launch import Builder, Launch
from staticgraph.backends.native.loops import LoopKernel
from staticgraph.backends.native.matmul import MatmulKernel, column_axes, is_worth_packing, with_packed_weights
from staticgraph.backends.native.scatter import ScatterKernel
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.toolchain import find_toolchain
from staticgraph.backends.protocol import Executable, HostBackend
from staticgraph.errors import BackendError
from staticgraph.ir.dtypes import FLOAT32
from staticgraph.ir.graph import Graph, moved
from staticgraph.ir.program import Kernel, Program
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ir.variable import aligned_empty
from staticgraph.ops.convolution import Convolution, Deconvolution, FilterGradient
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.indexing import ScatterAdd


class NativeBackend(HostBackend):
    name = "native"
    channels_last = True
    recomputes = True
    scatters_fast = True

    def __init__(self, threads: int, cpu: Cpu | None = None) -> None:
        """``cpu`` plans for another processor than the compiler's, to print source for it."""
        super().__init__(threads)
        self._chosen_cpu = cpu
        self._scratch = np.empty((threads, 0), np.uint8)
        self.winograd = os.environ.get("STATICGRAPH_WINOGRAD", "1").strip().lower() not in ("0", "false", "no", "off")

    @functools.cached_property
    def cpu(self) -> Cpu:
        try:
            return self._chosen_cpu or find_toolchain().cpu
        except BackendError:  # Printing source needs no compiler.
            return Cpu()

    def check(self) -> None:
        self.toolchain = find_toolchain()
        runner(self.toolchain)

    def _machine(self, node: Tensor) -> Machine:
        return Machine(self.cpu, max(4, node.dtype.itemsize), self.threads)

    def _may_use_winograd(self, node: Tensor) -> bool:
        return self.winograd and node.dtype == FLOAT32  # Whoever asks for float64 wants its accuracy.

    def lower(self, graph: Graph, steady: Collection[Tensor]) -> Graph:
        def has_packed_weights(node: Tensor) -> bool:
            return isinstance(node.op, Convolution | Deconvolution) or is_worth_packing(node, steady)

        def plan(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
            node = moved(old, inputs)
            if isinstance(node.op, Convolution | Deconvolution):
                hoisted = old.inputs[1] in steady
                return forward.lower(node, node.op, self._machine(node), self._may_use_winograd(node), hoisted)
            return with_packed_weights(node, self._machine(node)) if has_packed_weights(old) else node

        return graph.rebuild(plan) if any(map(has_packed_weights, graph.nodes)) else graph

    def epilogue_columns(self, anchor: Tensor) -> tuple[int, ...] | None:
        if isinstance(anchor.op, Einsum):
            return column_axes(anchor, anchor.op)
        if isinstance(anchor.op, FilterGradient | ScatterAdd):
            return tuple(range(1, anchor.ndim))
        return (1,) if isinstance(anchor.op, forward.PlannedConvolution) else None

    def fuses_load(self, anchor: Tensor, operand: int) -> bool:
        return isinstance(anchor.op, FilterGradient) or (
            isinstance(anchor.op, forward.PlannedConvolution) and not operand
        )

    def _builder(self, kernel: Kernel) -> Builder | None:
        """None for a kernel that runs in Python."""
        node = kernel.anchor
        if node is None:
            return LoopKernel(kernel, self._machine(kernel.body[-1]))
        op = node.op
        if isinstance(op, Einsum):
            return MatmulKernel(kernel, node, op, self._machine(node))
        if isinstance(op, forward.PlannedConvolution):
            return forward.ConvolutionKernel(kernel, node, op)
        if isinstance(op, forward.PackFilters):
            return forward.PackKernel(kernel, node, op)
        if isinstance(op, FilterGradient):
            return GradientKernel(kernel, node, op, self._machine(node), self._may_use_winograd(node))
        if isinstance(op, ScatterAdd):
            return ScatterKernel(kernel, node, self._machine(node))
        assert op.kind is Kind.HOST, op
        return None

    def workspace_bytes(self, kernel: Kernel) -> int:
        if kernel.anchor is None and not any(node.op.kind is Kind.REDUCE for node in kernel.body):
            return 0
        builder = self._builder(kernel)
        return 0 if builder is None else builder.workspace_bytes

    def _scratch_bytes(self, kernel: Kernel) -> int:
        builder = None if kernel.anchor is None else self._builder(kernel)
        return 0 if builder is None else builder.scratch_bytes

    def scratch_pitch(self, program: Program) -> int:
        return max(map(self._scratch_bytes, program.kernels), default=0)

    def scratch_bytes(self, program: Program) -> int:
        return self.threads * self.scratch_pitch(program)

    def transient_bytes(self, kernel: Kernel) -> int:
        node = kernel.anchor
        on_host = node is not None and node.op.kind is Kind.HOST
        return sum(x.nbytes for x in (node, node, *node.inputs)) if node is not None and on_host else 0

    def launches(self, program: Program) -> list[Launch | None]:
        return [None if builder is None else builder.launch() for builder in map(self._builder, program.kernels)]

    def load(self, program: Program) -> Executable:
        if (pitch := self.scratch_pitch(program)) > self._scratch.shape[1]:
            self._scratch = aligned_empty((self.threads, pitch), self._scratch.dtype)
        return NativeExecutable(program, self.arena, self._scratch, self.launches(program), self.toolchain)

    def source(self, program: Program) -> str:
        launches, lines = self.launches(program), ["/* The kernels, in order, and the functions of each:"]
        for index, (kernel, launch) in enumerate(zip(program.kernels, launches, strict=True)):
            # No name from the user gets here: that of a CustomOp could end the comment.
            symbols = (
                "runs in Python" if launch is None else ", ".join(part.unit.symbol for part in launch.parts.values())
            )
            lines.append(f" * {index} {kernel.shape}: {symbols}")
        units = [part.unit for launch in launches if launch is not None for part in launch.parts.values()]
        return "\n".join([*lines, " */", compose([RUNTIME, *units], self.cpu, pragmas=True)])
