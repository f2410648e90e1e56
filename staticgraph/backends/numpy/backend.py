"""Runs a planned program with NumPy and its BLAS."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.backends.numpy.loops import Loop, temporary_bytes
from staticgraph.backends.protocol import Executable, HostBackend, HostExecutable
from staticgraph.ir.dtypes import Array
from staticgraph.ir.program import Access, Kernel, Program
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.convolution import ConvolutionPass, Deconvolution
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.indexing import ScatterAdd
from staticgraph.ops.shaping import ints


def _is_dense(matrix: Access) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    by_rows = (rows == 1 or down == columns) and (columns == 1 or across == 1)
    return by_rows or ((rows == 1 or down == 1) and (columns == 1 or across == rows))


def _is_plain_matmul(kernel: Kernel, node: Tensor) -> bool:
    """BLAS can write it where it belongs."""
    op = node.op
    matrices = isinstance(op, Einsum) and len(op.a) == len(op.b) == len(op.out) == 2 and len(op.roles.rows) == 1
    return matrices and _is_dense(kernel.writes[node])


class NumpyBackend(HostBackend):
    name = "numpy"

    def transient_bytes(self, kernel: Kernel) -> int:
        node = kernel.anchor
        if node is None:
            return temporary_bytes(kernel)
        if _is_plain_matmul(kernel, node):
            return sum(x.nbytes for x in node.inputs if not _is_dense(kernel.reads[x]))
        op, operands = node.op, sum(x.nbytes for x in node.inputs)
        if isinstance(op, ScatterAdd):
            return 24 * node.inputs[0].count + 16 * node.count
        if isinstance(op, ConvolutionPass):
            images, channels = (node if isinstance(op, Deconvolution) else node.inputs[0]).dims[:2]
            cells = 2 * op.window.taps * math.prod(ints(op.window.out)) + math.prod(op.window.padded_size)
            operands += min(images, op.images_at_once(channels)) * channels * cells * node.dtype.itemsize
        return operands + 2 * node.nbytes

    def load(self, program: Program) -> Executable:
        return NumpyExecutable(program, self.arena)


class NumpyExecutable(HostExecutable):
    def __init__(self, program: Program, arena: Array) -> None:
        super().__init__(program, arena)
        self.steps = [
            Loop(kernel, self.inspect) if kernel.anchor is None else self._anchored(kernel, kernel.anchor)
            for kernel in program.kernels
        ]

    def _anchored(self, kernel: Kernel, node: Tensor) -> Callable[[], object]:
        operands, out = [self.inspect(kernel.reads[x]) for x in node.inputs], self.inspect(kernel.writes[node])
        op = node.op
        if isinstance(op, Einsum) and _is_plain_matmul(kernel, node):
            _, rows, depth, columns = op.roles
            wanted = (rows + depth, depth + columns, rows + columns)
            each = zip((*operands, out), (op.a, op.b, op.out), wanted, strict=True)
            a, b, c = (array if labels == order else array.T for array, labels, order in each)
            return lambda: np.matmul(a, b, out=c)
        return lambda: op.execute(operands, out)

    def run(self, inputs: Sequence[Any], setup: bool) -> list[Any]:
        self.feed(inputs)
        with np.errstate(all="ignore"):
            for step in self.steps[0 if setup else self.program.setup :]:
                step()
        return self.results()

    def run_kernel(self, index: int) -> None:
        with np.errstate(all="ignore"):
            self.steps[index]()
