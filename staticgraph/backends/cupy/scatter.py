"""The launches of scatter.cuh."""

from __future__ import annotations

import math
from dataclasses import replace

from staticgraph.backends.cupy.commands import BLOCK, FLAG, Launch, ceil_div, kernel_file
from staticgraph.backends.cupy.script import Script
from staticgraph.backends.cupy.views import is_dense
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.program import Access
from staticgraph.ops.cast import Cast
from staticgraph.ops.indexing import FirstEqual, Put, ScatterAdd
from staticgraph.ops.ordering import Argsort


def _launch(script: Script, name: str, threads: int, *args: Access | int) -> None:
    script.steps.append(Launch(name, kernel_file("scatter.cuh"), ceil_div(threads, BLOCK), args))


def _sorted_keys(script: Script, index: Access) -> Access:
    entries = math.prod(index.shape)
    keys, spare = (script.take(index.shape, INT64) for _ in range(2))
    if index.dtype != INT64 or not is_dense(index):
        index = script.compute(Cast(INT64), spare, index)
    _launch(script, "sg_sort_runs", entries, index, keys, entries)
    length = BLOCK
    while length < entries:
        _launch(script, "sg_merge_runs", entries, keys, spare, entries, length)
        keys, spare, length = spare, keys, 2 * length
    return keys


def argsort(script: Script, op: Argsort, keys: Access, result: Access) -> None:
    places, spare = (script.take(keys.shape, INT64) for _ in range(2))
    count, length = math.prod(keys.shape), keys.shape[-1]
    for level in range(max(1, (length - 1).bit_length())):
        sizes = count, length, 1 << level, int(op.descending)
        _launch(script, f"sg_merge_{keys.dtype.name}", count, keys, places, spare, *sizes)
        places, spare = spare, places
    script.copy(result, replace(places, shape=result.shape))


def first_equal(script: Script, op: FirstEqual, index: Access, result: Access) -> None:
    _launch(script, "sg_first_equal", index.shape[0], _sorted_keys(script, index), result, index.shape[0])


def put(script: Script, op: Put, x: Access, index: Access, values: Access, result: Access) -> None:
    if x.buffer is not result.buffer:
        script.copy(result, x)
    outer, row_bytes = math.prod(x.shape[: op.axis]), math.prod(x.shape[op.axis + 1 :]) * x.dtype.itemsize
    sizes = outer, x.shape[op.axis], index.shape[0], row_bytes
    _launch(script, "sg_put", outer * index.shape[0] * row_bytes, FLAG, index, values, result, *sizes)


def scatter_add(script: Script, op: ScatterAdd, x: Access, index: Access, result: Access) -> None:
    entries, rows, columns = math.prod(index.shape), result.shape[0], math.prod(result.shape[1:])
    keys = _sorted_keys(script, index)
    x = x if is_dense(x) else script.copy(script.take(x.shape, x.dtype), x)
    # Only generated kernels hold back from state after a bad index.
    y = result if is_dense(result) and result.buffer.home is None else script.take(result.shape, result.dtype)
    _launch(script, f"sg_scatter_{x.dtype.name}", rows * columns, keys, x, y, entries, rows, columns)
    if y is not result:
        script.copy(result, y)
