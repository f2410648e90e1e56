"""The launches of scatter.cuh."""

from __future__ import annotations

import math

from staticgraph.backends.cupy.commands import BLOCK, Launch, ceil_div, kernel_file
from staticgraph.backends.cupy.script import Script
from staticgraph.backends.cupy.views import is_dense
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.program import Access
from staticgraph.ops.cast import Cast


def scatter_add(script: Script, x: Access, index: Access, result: Access) -> None:
    def launch(name: str, threads: int, *args: Access | int) -> None:
        script.steps.append(Launch(name, kernel_file("scatter.cuh"), ceil_div(threads, BLOCK), args))

    entries, rows, columns = math.prod(index.shape), result.shape[0], math.prod(result.shape[1:])
    keys, spare = (script.take(index.shape, INT64) for _ in range(2))
    if index.dtype != INT64 or not is_dense(index):
        index = script.compute(Cast(INT64), spare, index)
    launch("sg_sort_runs", entries, index, keys, entries)
    length = BLOCK
    while length < entries:
        launch("sg_merge_runs", entries, keys, spare, entries, length)
        keys, spare, length = spare, keys, 2 * length

    x = x if is_dense(x) else script.copy(script.take(x.shape, x.dtype), x)
    # Only generated kernels hold back from state after a bad index.
    y = result if is_dense(result) and result.buffer.home is None else script.take(result.shape, result.dtype)
    launch(f"sg_scatter_{x.dtype.name}", rows * columns, keys, x, y, entries, rows, columns)
    if y is not result:
        script.copy(result, y)
