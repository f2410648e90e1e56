"""The loops of a kernel without a heavy operator: those that it keeps, and those that it reduces or scans."""

from __future__ import annotations

from staticgraph.codegen.body import operand_strides
from staticgraph.codegen.gathers import footprint
from staticgraph.codegen.nest import memory_order, merge_axes
from staticgraph.codegen.scalar import SCANS, Accumulator
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Kind


class Sweep:
    def __init__(self, kernel: Kernel) -> None:
        nodes = kernel.body
        self.reductions = [Accumulator(node) for node in nodes if node.op.kind is Kind.REDUCE]
        self.gathers = [node for node in nodes if node.op.kind is Kind.GATHER]
        # All the scans of a kernel run along one axis, in one direction.
        self.scan = next((SCANS[node.op].direction(node.op) for node in nodes if node.op.kind is Kind.SCAN), None)
        scanned = set() if self.scan is None else {self.scan.axis}
        swept = scanned.union(*(reduction.op.axes for reduction in self.reductions))
        self.pinned = scanned.union(*(footprint(node, kernel.reads).pinned for node in self.gathers))
        strides = operand_strides(nodes, kernel.reads, kernel.writes)
        self.loops = merge_axes(kernel.shape, memory_order(kernel.shape, strides), strides, swept, self.pinned)
        self.swept = [loop for loop in self.loops if loop.axes[0] in swept]
        self.kept = [loop for loop in self.loops if loop.axes[0] not in swept]
