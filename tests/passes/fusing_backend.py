"""A backend that accepts every fusion and evaluates kernels by the references, so fusion is tested without C."""

import numpy as np

import staticgraph as sg
from staticgraph.backends.host import HostExecutable, HostExecutor
from staticgraph.backends.protocol import Backend, Code, Compiler
from staticgraph.ir.extents import minimum
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind
from staticgraph.ops.convolution import Convolution, ConvolutionPass, Deconvolution, FilterGradient
from staticgraph.ops.einsum import Einsum


class FusingTarget(Target):
    channels_last = recomputes = scatters_fast = True

    def epilogue_columns(self, anchor):
        if isinstance(anchor.op, Convolution | Deconvolution):
            return (1,)
        return (anchor.ndim - 1,) if isinstance(anchor.op, Einsum) and anchor.ndim else None

    def fuses_load(self, anchor, operand):
        return isinstance(anchor.op, ConvolutionPass) and (operand == 0 or isinstance(anchor.op, FilterGradient))

    def workspace_bytes(self, kernel):
        return 0 if kernel.anchor is None else minimum(kernel.anchor.nbytes, 1 << 18)


class FusingCompiler(Compiler):
    def compile(self, program, literal):
        return Code(lambda executor, values: FusingExecutable(program, executor, values), literal)


class FusingExecutable(HostExecutable):
    def run_kernel(self, index):
        kernel = self.program.kernels[index]
        if kernel.workspace is not None:
            self.memory(kernel.workspace)[...] = 0xFF
        memory = {node: self.inspect(access).copy() for node, access in kernel.reads.items()}
        loaded, values = dict(memory), dict(memory)
        for node in kernel.loads:
            loaded[node] = node.op.reference(*(loaded[x] for x in node.inputs))
        if kernel.anchor is not None:
            values[kernel.anchor] = kernel.anchor.op.reference(*(loaded[x] for x in kernel.anchor.inputs))
        for node in kernel.body:
            known = memory if node.op.kind is Kind.GATHER else values
            values[node] = np.asarray(node.op.reference(*(known[x] for x in node.inputs)))
        for node, access in kernel.writes.items():
            self.inspect(access)[...] = values[node]

    def run_kernels(self, first, end):
        with np.errstate(all="ignore"):
            for index in range(first, end):
                self.run_kernel(index)


def compile_on(backend, *args, **options):
    """``sg.compile``, which also knows the name "fusing"."""
    function = sg.compile(*args, backend="numpy" if backend == "fusing" else backend, **options)
    if backend == "fusing":
        parts = FusingTarget(function.threads), FusingCompiler(), HostExecutor()
        return sg.Function(function.step, Backend("fusing", function.options, *parts))
    return function
