"""The launches of linalg.cuh. They work in the workspace, since only generated kernels may write state."""

from __future__ import annotations

import math
from dataclasses import replace

from staticgraph.backends.cupy.commands import BLOCK, Launch, ceil_div, kernel_file
from staticgraph.backends.cupy.script import Script
from staticgraph.backends.cupy.views import is_dense
from staticgraph.ir.program import Access
from staticgraph.ops.linalg import Cholesky, Lu, LuSolve, TriangularSolve


def _dense(script: Script, x: Access) -> Access:
    return x if is_dense(x) else script.copy(script.take(x.shape, x.dtype), x)


def factor(script: Script, op: Cholesky | Lu, a: Access, result: Access) -> None:
    factors = script.take(result.shape, result.dtype)
    script.copy(replace(factors, shape=a.shape), a)
    name = f"sg_{op.name}_{a.dtype.name}"
    script.steps.append(Launch(name, kernel_file("linalg.cuh"), math.prod(a.shape[:-2]), (factors, a.shape[-1])))
    script.copy(result, factors)


def solve(script: Script, op: LuSolve | TriangularSolve, a: Access, b: Access, result: Access) -> None:
    count, (size, columns) = math.prod(b.shape[:-2]), b.shape[-2:]
    work, solution = (script.take(b.shape, b.dtype) for _ in range(2))
    flags = (1, int(op.transposed)) if isinstance(op, LuSolve) else (0, int(op.upper))
    args = (_dense(script, a), _dense(script, b), work, solution, count, size, columns, *flags)
    blocks = ceil_div(count * columns, BLOCK)
    script.steps.append(Launch(f"sg_solve_{b.dtype.name}", kernel_file("linalg.cuh"), blocks, args))
    script.copy(result, solution)
