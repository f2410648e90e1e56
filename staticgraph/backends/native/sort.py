"""The launch of sort.h."""

from __future__ import annotations

from typing import cast

from staticgraph.backends.native import contract
from staticgraph.backends.native.contract import Part, Parts
from staticgraph.backends.native.cpu import TASKS_PER_THREAD, Machine, Scratch
from staticgraph.backends.native.image import Launch
from staticgraph.backends.native.unit import driver
from staticgraph.codegen.scalar import value_type
from staticgraph.ir.extents import minimum, typical
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.ordering import Argsort

ITEM_BYTES = 16


class SortKernel:
    workspace_bytes = 0

    def __init__(self, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        (keys,) = node.inputs
        count = node.dims[-1]
        rows = node.count // count
        length = keys.dims[-1]
        self.threads = min(typical(rows), machine.threads_for(4 * typical(node.op.flops(node))))
        self.params = contract.Sort(
            rows=rows,
            length=length,
            count=count,
            capacity=minimum(length, 2 * count + 8),
            descending=cast(Argsort, node.op).descending,
            tasks=minimum(rows, self.threads * TASKS_PER_THREAD),
        )
        self.scratch_bytes = Scratch(2 * self.params.capacity * ITEM_BYTES).nbytes
        function = driver("sort.h", "sg_run_sort", value_type(keys.dtype))
        self.entry = Part(function=function, args=[kernel.reads[keys], kernel.writes[node]])

    def launch(self, literal: bool) -> Launch:
        return Launch(Parts(entry=self.entry), self.params, self.threads)
