"""The launches of put.h."""

from __future__ import annotations

import math
from typing import cast

from staticgraph.backends.native import contract
from staticgraph.backends.native.contract import Part, Parts
from staticgraph.backends.native.cpu import Machine
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.record import Record
from staticgraph.backends.native.unit import Unit
from staticgraph.ir.extents import highest, typical
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.indexing import Put


class _Kernel:
    scratch_bytes = workspace_bytes = 0
    threads = 1
    params: Record

    def __init__(self, kernel: Kernel, node: Tensor) -> None:
        args = [*(kernel.reads[x] for x in node.inputs), kernel.writes[node]]
        self.entry = Part(function=Unit(f"sg_run_{node.op.name}", "put.h"), args=args)

    def launch(self, literal: bool) -> Launch:
        return Launch(Parts(entry=self.entry), self.params, self.threads)


class PutKernel(_Kernel):
    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        super().__init__(kernel, node)
        axis = cast(Put, node.op).axis
        self.threads = machine.threads_for(typical(node.nbytes) / 16)
        self.params = contract.Put(
            tasks=self.threads,
            outer=math.prod(node.dims[:axis]),
            rows=node.dims[axis],
            entries=node.inputs[1].count,
            row_bytes=math.prod(node.dims[axis + 1 :]) * node.dtype.itemsize,
        )


class FirstEqualKernel(_Kernel):
    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        super().__init__(kernel, node)
        bits = highest(node.count).bit_length() + 1
        self.params = contract.FirstEqual(entries=node.count, bits=bits)
        self.workspace_bytes = 8 << bits
