"""Runs a planned program with NumPy and its BLAS."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from staticgraph.backends.host import HostExecutable, HostExecutor
from staticgraph.backends.numpy.loops import Loop, temporary_bytes
from staticgraph.backends.numpy.weighted_sum import CheckedWeightedSum, checked
from staticgraph.backends.options import CompileOptions
from staticgraph.backends.protocol import Backend, Code, Compiler, SavedCode
from staticgraph.backends.signals import interrupts_held_back
from staticgraph.backends.storage import refused_memory
from staticgraph.errors import BackendError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.extents import Values
from staticgraph.ir.graph import StepGraph
from staticgraph.ir.program import Access, Kernel, Program
from staticgraph.ir.table import Table
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.convolution import Convolution, ConvolutionPass, Deconvolution, FilterGradient
from staticgraph.ops.einsum import LONGEST_SUM, Einsum, WeightedSum, matmul_in_pieces
from staticgraph.ops.indexing import FirstEqual, Put, ScatterAdd
from staticgraph.ops.linalg import Cholesky, Lu, LuSolve, TriangularSolve
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.precision import int8_weight, is_product, is_rounded, may_quantize, may_round, round_operands
from staticgraph.ops.shaping import ints

View = Callable[[Access], Array]
Step = Callable[[], object]


def _is_dense(matrix: Access) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    by_rows = (rows == 1 or down == columns) and (columns == 1 or across == 1)
    return by_rows or ((rows == 1 or down == 1) and (columns == 1 or across == rows))


def _is_plain_matmul(kernel: Kernel, node: Tensor) -> bool:
    """BLAS can write it where it belongs."""
    op = node.op
    matrices = isinstance(op, Einsum) and len(op.a) == len(op.b) == len(op.out) == 2 and len(op.roles.rows) == 1
    return matrices and _is_dense(kernel.writes[node])


def _copies(kernel: Kernel, node: Tensor) -> int:
    """What a reference holds at most: its operands in another order, and its results twice."""
    return sum(x.nbytes for x in node.inputs) + 2 * sum(result.nbytes for result in kernel.writes)


def _totals(node: Tensor) -> int:
    """The float64 totals of a long sum."""
    return 8 * node.count * (node.op.flops(node) > 2 * node.count * LONGEST_SUM)


def _matmul_bytes(kernel: Kernel, node: Tensor) -> int:
    if _is_plain_matmul(kernel, node):
        return _totals(node) + sum(x.nbytes for x in node.inputs if not _is_dense(kernel.reads[x]))
    return _totals(node) + _copies(kernel, node)


def _weighted_sum_bytes(kernel: Kernel, node: Tensor) -> int:
    return _totals(node) + _copies(kernel, node) + 2 * (node.inputs[1].nbytes + node.nbytes)


def _convolution_bytes(kernel: Kernel, node: Tensor) -> int:
    op = node.op
    assert isinstance(op, ConvolutionPass)
    images, channels = (node if isinstance(op, Deconvolution) else node.inputs[0]).dims[:2]
    cells = 2 * op.window.taps * math.prod(ints(op.window.out)) + math.prod(op.window.padded_size)
    patches = min(images, op.images_at_once(channels)) * channels * cells * node.dtype.itemsize
    return _copies(kernel, node) + _totals(node) + patches + 8 * node.count * isinstance(op, FilterGradient)


def _linalg_bytes(kernel: Kernel, node: Tensor) -> int:
    return _copies(kernel, node) + 2 * node.nbytes


def _by_reference(kernel: Kernel, node: Tensor, view: View) -> Step:
    operands = [view(kernel.reads[x]) for x in node.inputs]
    return functools.partial(node.op.execute, operands, {index: view(write) for index, write in kernel.results.items()})


def _matmul(kernel: Kernel, node: Tensor, view: View) -> Step:
    op = node.op
    if not isinstance(op, Einsum) or not _is_plain_matmul(kernel, node):
        return _by_reference(kernel, node, view)
    _, rows, depth, columns = op.roles
    arrays = map(view, (*(kernel.reads[x] for x in node.inputs), kernel.writes[node]))
    each = zip(arrays, (op.a, op.b, op.out), (rows + depth, depth + columns, rows + columns), strict=True)
    a, b, c = (array if labels == order else array.T for array, labels, order in each)
    return functools.partial(matmul_in_pieces, a, b, out=c)


class Lowering(NamedTuple):
    transient_bytes: Callable[[Kernel, Tensor], int]
    step: Callable[[Kernel, Tensor, View], Step] = _by_reference


HEAVY = Table[Lowering](
    "the numpy backend",
    {
        Einsum: Lowering(_matmul_bytes, _matmul),
        CheckedWeightedSum: Lowering(_weighted_sum_bytes),
        Convolution: Lowering(_convolution_bytes),
        Deconvolution: Lowering(_convolution_bytes),
        FilterGradient: Lowering(_convolution_bytes),
        Put: Lowering(lambda kernel, node: node.inputs[1].nbytes + node.inputs[2].nbytes),
        **dict.fromkeys((Cholesky, Lu, LuSolve, TriangularSolve), Lowering(_linalg_bytes)),
        Argsort: Lowering(lambda kernel, node: 32 * node.inputs[0].count),
        FirstEqual: Lowering(lambda kernel, node: 8 * node.nbytes),
        ScatterAdd: Lowering(lambda kernel, node: 24 * node.inputs[0].count + 16 * node.count),
    },
)


def _lowering(node: Tensor) -> Lowering:
    return Lowering(_copies) if node.op.kind is Kind.HOST else HEAVY[node.op]


class NumpyTarget(Target):
    def keeps(self, composite: Tensor) -> bool:
        return isinstance(composite.op, WeightedSum)

    def lower(self, graph: StepGraph, invariant: Collection[Tensor]) -> StepGraph:
        graph = round_operands(graph, self.lowest_precision) if self.rounds else graph
        return graph.rewrite(checked) if any(map(self.keeps, graph.nodes)) else graph

    def precision(self, kernel: Kernel) -> str | None:
        if (node := kernel.anchor) is None or not is_product(node):
            return None
        if self.lowest_precision == "int8" and may_quantize(node) and int8_weight(node) is not None:
            return "int8"
        return "bfloat16" if all(map(is_rounded, node.inputs)) or (self.rounds and may_round(node)) else node.dtype.name

    def transient_bytes(self, kernel: Kernel) -> int:
        return _transient_bytes(kernel)


def _transient_bytes(kernel: Kernel) -> int:
    node = kernel.anchor
    return temporary_bytes(kernel) if node is None else _lowering(node).transient_bytes(kernel, node)


class NumpyCompiler(Compiler):
    def compile(self, program: Program, literal: bool) -> Code:
        updating = max(map(_transient_bytes, program.kernels[program.first_update :]), default=0)
        return Code(lambda executor, values: NumpyExecutable(program, executor, updating))


class NumpyExecutable(HostExecutable):
    def __init__(self, program: Program, executor: HostExecutor, updating_bytes: int) -> None:
        """``updating_bytes`` is the most that a kernel allocates once the state has begun to change."""
        super().__init__(program, executor, Values())
        self.steps = list(map(self._step, program.kernels))
        self.first_update, self.updating_bytes = program.first_update, updating_bytes

    def _step(self, kernel: Kernel) -> Step:
        node = kernel.anchor
        return Loop(kernel, self.inspect) if node is None else _lowering(node).step(kernel, node, self.inspect)

    def run_kernels(self, first: int, end: int) -> None:
        with np.errstate(all="ignore"):
            for step in self.steps[first : min(end, self.first_update)]:
                step()
            if end <= self.first_update:
                return
            try:  # Kernels allocate as they go. If the system has no room for that, find out while the state is whole.
                np.empty(self.updating_bytes, np.uint8)
            except MemoryError:
                raise refused_memory("temporaries", self.updating_bytes) from None
            with interrupts_held_back():
                for step in self.steps[max(first, self.first_update) : end]:
                    step()


def make_target(options: CompileOptions) -> NumpyTarget:
    return NumpyTarget(options.threads, options.precision)


def source(program: Program, target: NumpyTarget) -> str:
    raise BackendError("the numpy backend generates no source; ask for 'native' or 'cupy'")


def open_backend(options: CompileOptions, saved_code: SavedCode = (), workers: int | None = None) -> Backend:
    return Backend("numpy", options, make_target(options), NumpyCompiler(saved_code), HostExecutor())
