"""Fused elementwise work and reductions on NumPy, in blocks whose temporaries stay in cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from staticgraph.ir.dtypes import FLOAT64, TRAITS, Array, is_float
from staticgraph.ir.program import Access, Kernel
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.broadcast import Reduce, Reduction
from staticgraph.ops.cast import Copy
from staticgraph.ops.elementwise import RULES, Elementwise, is_function

BLOCK_ELEMENTS = 1 << 15
Block = tuple[slice, ...]


def _whole(node: Tensor) -> bool:
    """Gathers and positions are computed for the whole tensor, before the blocks."""
    return node.op.kind is Kind.GATHER or not node.inputs


def _block_shape(kernel: Kernel) -> tuple[int, ...]:
    if any(node.op.kind is Kind.SCAN for node in kernel.body):
        return kernel.shape
    extents, room = [], BLOCK_ELEMENTS
    for size in reversed(kernel.shape):
        extents.append(min(size, max(1, room)))
        room //= size
    return tuple(reversed(extents))


def temporary_bytes(kernel: Kernel) -> int:
    block = math.prod(_block_shape(kernel))
    inside_one_call = 10 if any(is_function(node, "erf") for node in kernel.body) else 4
    total = inside_one_call * block * FLOAT64.itemsize
    for node in kernel.body:
        if _whole(node):
            total += 4 * (node.nbytes + (node.inputs[0].nbytes if node.inputs and node.op.name != "take" else 0))
        total += node.count * FLOAT64.itemsize if isinstance(node.op, Reduce) else block * node.dtype.itemsize
    return total


def _select(condition: Array, x: Array, y: Array) -> Array:
    """``np.where`` branches on each element, which is slow for a mask like ReLU's. Bit masks do not."""
    if not is_float(x.dtype) or x.size < 256:
        return np.where(condition, x, y)
    bits = np.dtype(f"i{x.dtype.itemsize}")
    chosen = x.view(bits) ^ y.view(bits)
    chosen *= condition
    chosen ^= y.view(bits)
    return chosen.view(x.dtype)  # type: ignore[no-any-return]


def _function(node: Tensor) -> Callable[..., Array]:
    if isinstance(node.op, Elementwise):
        return _select if node.op.function == "where" else RULES[node.op.function].reference
    return node.op.reference


class Loop:
    def __init__(self, kernel: Kernel, view: Callable[[Access], Array]) -> None:
        self.shape, self.block = kernel.shape, _block_shape(kernel)
        self.reads = {node: view(access) for node, access in kernel.reads.items()}
        self.writes = {node: view(access) for node, access in kernel.writes.items()}
        self.wholes = [node for node in kernel.body if _whole(node)]
        self.reductions = [(node, node.op) for node in kernel.body if isinstance(node.op, Reduction)]
        maps = [node for node in kernel.body if not _whole(node) and not isinstance(node.op, Reduce)]
        self.maps = [(node, _function(node)) for node in maps]
        used = {x for node in kernel.body if not _whole(node) for x in node.inputs}
        self.pointwise = {node: array for node, array in self.reads.items() if node in used}
        self.stores = {node: array for node, array in self.writes.items() if not isinstance(node.op, Reduce)}
        # Every store comes after every load, since they may share memory. So only a last, lone one can be direct.
        self.direct = self.maps[-1][0] if maps and list(self.writes) == maps[-1:] else None

    def _blocks(self) -> Iterator[Block]:
        spans = (
            [slice(at, at + step) for at in range(0, size, step)]
            for size, step in zip(self.shape, self.block, strict=True)
        )
        return itertools.product(*spans)

    def __call__(self) -> None:
        arrays = self.pointwise | {
            node: node.op.reference(*(self.reads[x] for x in node.inputs)) for node in self.wholes
        }
        totals: dict[Tensor, Array] = {}
        for block in self._blocks():
            at: Any = (*block, ...)
            values = {node: array[at] for node, array in arrays.items()}
            for node, function in self.maps:
                operands = [values[x] for x in node.inputs]
                if node is self.direct and isinstance(function, np.ufunc):
                    function(*operands, out=self.stores[node][at])
                    break
                direct_copy = node is self.direct and isinstance(node.op, Copy)
                values[node] = operands[0] if direct_copy else np.asarray(function(*operands))
            for node, op in self.reductions:
                _accumulate(totals, node, op, block, values[node.inputs[0]])
            for node, array in self.stores.items():
                if node in values:
                    array[at] = values[node]
        for node, total in totals.items():
            self.writes[node][...] = total


def _accumulate(totals: dict[Tensor, Array], node: Tensor, op: Reduction, block: Block, values: Array) -> None:
    combine = cast(np.ufunc, RULES[op.function].reference)
    if node not in totals:
        totals[node] = np.empty(node.dims, TRAITS[node.dtype].total)
    total = totals[node][tuple(slice(None) if axis in op.axes else span for axis, span in enumerate(block))]
    # NumPy adds one by one across outer axes, so many rows need the wider type.
    rows = math.prod(values.shape[axis] for axis in op.axes if abs(values.strides[axis]) != values.itemsize)
    part = combine.reduce(values, op.axes, total.dtype if rows > 256 else values.dtype, keepdims=True)
    if any(block[axis].start for axis in op.axes):
        combine(total, part, out=total)
    else:
        total[...] = part
