"""The launches of linalg.h."""

from __future__ import annotations

import math

from staticgraph.backends.native import contract
from staticgraph.backends.native.contract import LinalgJob, Part, Parts, Stack, Stacked
from staticgraph.backends.native.cpu import TASKS_PER_THREAD, Machine, Scratch, ceil_div, round_up
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.unit import driver
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.extents import minimum, typical
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Op, Tensor
from staticgraph.ops.linalg import Cholesky, Lu, LuSolve, TriangularSolve

BLOCK = 48  # Rows of a step: whole tiles, and a long enough depth for the products of LU.
PORTABLE_BLOCK = 8
MOST_STRIPS = 8  # In a task of a solver. Each block of the triangle serves them all from the cache.
LEAST_SHARED_SIZE = 160  # The steps of a smaller matrix are too short to divide among threads.
MOST_LANEWISE_SIZE = 16
CYCLES_PER_ROW = 40  # Of a strip, beside the products.
INDEX_BYTES = 8

JOBS: dict[Op, LinalgJob] = {
    Cholesky(): LinalgJob.CHOLESKY,
    Lu(): LinalgJob.LU,
    TriangularSolve(upper=False): LinalgJob.SOLVE_LOWER,
    TriangularSolve(upper=True): LinalgJob.SOLVE_UPPER,
    LuSolve(transposed=False): LinalgJob.SOLVE_LU,
    LuSolve(transposed=True): LinalgJob.SOLVE_LU_TRANSPOSED,
}


def _column_block(size: int, columns: int, matrices: int, threads: int, machine: Machine) -> int:
    """As many strips as stay in the cache, but enough blocks for all threads."""
    fitting = machine.cpu.cache_bytes // (size * machine.panel * machine.itemsize)
    most = 1 if machine.cpu.portable else max(2, min(fitting, MOST_STRIPS))
    strips = ceil_div(columns, machine.panel)
    blocks = ceil_div(strips, most)
    if matrices < 2 * threads:
        blocks = round_up(blocks, threads)
    return ceil_div(strips, blocks) * machine.panel


class LinalgKernel:
    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        job = JOBS[node.op]
        stack = node.dims[:-2]
        count = math.prod(stack)
        size = node.inputs[0].dims[-1]
        columns = node.dims[-1]
        block = round_up(PORTABLE_BLOCK if machine.cpu.portable else BLOCK, machine.panel)
        depth_block = block if machine.cpu.portable else machine.most_depth(machine.panel)
        rows_of_strips = typical(count) * typical(size) * machine.vectors(typical(columns))
        cycles = typical(node.op.flops(node)) / (4 * machine.lanes) + CYCLES_PER_ROW * rows_of_strips
        self.threads = machine.threads_for(cycles / 2)

        is_solver = len(node.inputs) == 2
        shares_matrices = not is_solver and typical(size) >= LEAST_SHARED_SIZE and typical(count) < 2 * self.threads
        column_block = _column_block(typical(size), typical(columns), typical(count), self.threads, machine)
        is_small = max(typical(size), typical(columns)) <= MOST_LANEWISE_SIZE
        is_lanewise = is_small and machine.lanes > 1 and 2 * typical(count) > machine.lanes
        memory = Scratch()
        memory.take(size * (column_block if is_solver else round_up(size, machine.panel)) * machine.itemsize)
        packed = block * depth_block if is_solver else 2 * size * block if job is LinalgJob.LU else 0
        packed_at = memory.take(packed * machine.itemsize)
        exchanges_at = memory.take(size * INDEX_BYTES if job is LinalgJob.LU else 0)
        self.workspace_bytes = memory.nbytes if shares_matrices else 0
        self.scratch_bytes = 0 if shares_matrices else memory.nbytes
        pieces = count * ceil_div(columns, column_block) if is_solver else count
        if is_lanewise:  # The factors with their two more rows, and the right-hand side twice.
            self.scratch_bytes = Scratch(size * (size + 2 + 2 * columns) * machine.lanes * machine.itemsize).nbytes
            pieces = ceil_div(count, machine.lanes)

        accesses = [*(kernel.reads[x] for x in node.inputs), kernel.writes[node]]
        operands = [
            Stacked(arg=arg, down=access.strides[-2], across=access.strides[-1], stride=access.strides[:-2])
            for arg, access in enumerate(accesses)
        ]
        self.params = contract.Linalg(
            job=int(job),
            stack=Stack(axes=len(stack), extent=stack, count=count),
            size=size,
            columns=columns,
            a=operands[0],
            b=operands[1] if is_solver else None,
            result=operands[-1],
            is_lanewise=is_lanewise,
            block=block,
            depth_block=depth_block,
            column_block=column_block,
            shares_matrices=shares_matrices,
            tasks=minimum(pieces, self.threads * TASKS_PER_THREAD),
            packed_at=packed_at,
            exchanges_at=exchanges_at,
        )
        self.entry = Part(function=driver("linalg.h", "sg_run_linalg", value_type(node.dtype)), args=accesses)

    def launch(self, literal: bool) -> Launch:
        return Launch(Parts(entry=self.entry), self.params, self.threads)
