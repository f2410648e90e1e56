"""From groups in order to kernels on buffers, writing in place wherever the old value is dead.

Each value first gets a buffer of its own. A write is then merged into a buffer that its kernel reads for the last time,
element for element. A next value that cannot go straight over its state is copied there by a last kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from staticgraph.ir.dtypes import BFLOAT16, DType
from staticgraph.ir.extents import maximum, varies
from staticgraph.ir.graph import StepGraph
from staticgraph.ir.origin import inheriting
from staticgraph.ir.program import Access, Buffer, Kernel, Program
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.cast import Copy
from staticgraph.ops.leaves import Input
from staticgraph.ops.planned_loop import loop_of, partition_memories
from staticgraph.passes.planning.groups import Group
from staticgraph.passes.planning.layout import Places, in_state
from staticgraph.passes.planning.narrow import narrow_values


class _Buffers:
    """Gives each base its own buffer when it is first named."""

    def __init__(self, places: Places, narrow: Collection[Tensor]) -> None:
        self.places, self.narrow = places, narrow
        self.of_base: dict[Tensor, Buffer] = {}

    def dtype(self, base: Tensor) -> DType:
        return BFLOAT16 if base in self.narrow else base.dtype

    def buffer(self, base: Tensor) -> Buffer:
        if base not in self.of_base:
            outside_arena = base.op.kind is Kind.LEAF and not isinstance(base.op, Input)
            self.of_base[base] = Buffer(base.count * self.dtype(base).itemsize, base if outside_arena else None)
        return self.of_base[base]

    def access(self, node: Tensor) -> Access:
        base, strides, offset = self.places[node]
        return Access(self.buffer(base), self.dtype(base), node.dims, strides, offset)

    def kernel(self, group: Group) -> Kernel:
        reads = {x: self.access(x) for x, _ in group.operands()}
        for base in group.renews:
            self.of_base.pop(base, None)
        writes = {value: self.access(value) for value in group.outputs}
        return Kernel(
            group.shape, tuple(group.body), reads, writes, group.anchor, tuple(group.loads), None, group.row_axis
        )


class _InPlace:
    """Decides which writes go over an older buffer."""

    def __init__(self, groups: Sequence[Group], kernels: Sequence[Kernel], kept: Collection[Buffer]) -> None:
        self.groups, self.kernels, self.kept = groups, kernels, set(kept)
        self.last_use = {buffer: index for index, kernel in enumerate(kernels) for buffer in kernel.buffers()}
        self.last_check = max((index for index, group in enumerate(groups) if group.precedes_updates), default=-1)
        self.merged: dict[Buffer, Buffer] = {}  # The buffer that takes the place of each that is no longer needed.
        self.overwritten: set[Buffer] = set()
        self.latest: dict[Buffer, Buffer] = {}  # For a state, the buffer that was last merged into it.

    def why_not_over(self, old: Buffer, value: Tensor, index: int) -> str | None:
        kernel = self.kernels[index]
        write = kernel.writes[value]
        if old.nbytes != write.buffer.nbytes:
            return "the sizes differ"
        if self.last_use.get(old, -1) > index:
            return "a later kernel reads it"
        if old in self.overwritten:
            return "another result goes there"
        for x, pointwise in self.groups[index].operands():
            read = kernel.reads[x]
            if read.buffer is not old:
                continue
            if x is not kernel.start_of(value) and (not pointwise or write.shape != kernel.shape):
                return "an element is read after its place is written"
            if (read.dtype, read.shape, read.strides, read.offset) != (
                write.dtype,
                write.shape,
                write.strides,
                write.offset,
            ):
                return "it is read in another order than it is written"
        return None

    def update(self, state: Buffer, value: Tensor, index: int) -> bool:
        """Write a next value straight over its state, unless the call can still be refused."""
        written = self.kernels[index].writes[value].buffer
        possible = index > self.last_check and self.why_not_over(self.latest.get(state, state), value, index) is None
        if possible:
            self.merged[written] = state
            self.latest[state] = written
            self.kept.add(written)
        return possible

    def reuse_an_operand(self, value: Tensor, index: int) -> None:
        for read in self.kernels[index].reads.values():
            old = read.buffer
            if old.home is None and old not in self.kept and self.why_not_over(old, value, index) is None:
                self.merged[self.kernels[index].writes[value].buffer] = self.merged.get(old, old)
                self.overwritten.add(old)
                return

    def final(self, access: Access) -> Access:
        if access.buffer not in self.merged:
            return access
        return Access(self.merged[access.buffer], access.dtype, access.shape, access.strides, access.offset)


def bufferize(
    setup: Sequence[Group], step: Sequence[Group], graph: StepGraph, places: Places, target: Target, in_place: bool
) -> Program:
    """Without ``in_place``, every value has its own buffer, and state changes only in the last kernels."""
    buffers, groups = _Buffers(places, narrow_values(step, graph, places, target)), [*setup, *step]
    kernels = [buffers.kernel(group) for group in groups]
    outputs = [(node, buffers.access(node)) for node in graph.results]
    inputs = {base: buffers.access(base) for base in list(buffers.of_base) if isinstance(base.op, Input)}

    kept = {buffers.access(node).buffer for node in graph.outputs}
    kept.update(buffer for kernel in kernels[: len(setup)] for buffer in kernel.buffers())
    choices = _InPlace(groups, kernels, kept)
    state_of = in_state(graph)
    updates, copies = dict(graph.updates), []
    for index, kernel in enumerate(kernels):
        for value, write in kernel.writes.items():
            if value in state_of and graph.updates[state_of[value]] is value:
                home = buffers.buffer(state_of[value])
                if not (in_place and choices.update(home, value, index)):
                    with inheriting(value.origin):
                        updates[state_of[value]] = copy = Copy()(value)
                    copies.append(Kernel(value.dims, (copy,), {value: write}, {copy: replace(write, buffer=home)}))
            elif in_place and places[value].base is value and index >= len(setup):
                starts_an_update = value in state_of and write.buffer not in kept
                if not (starts_an_update and choices.update(buffers.buffer(state_of[value]), value, index)):
                    choices.reuse_an_operand(value, index)

    kernels += copies
    for kernel in kernels:
        kernel.reads = {x: choices.final(read) for x, read in kernel.reads.items()}
        kernel.writes = {x: choices.final(write) for x, write in kernel.writes.items()}
        kernel.precision = target.precision(kernel)
        loop = loop_of(kernel)
        nbytes = target.workspace_bytes(kernel) if loop is None else partition_memories(kernel, loop)[-1].end
        if varies(nbytes) or nbytes:
            kernel.workspace = Buffer(maximum(nbytes, 1))  # It keeps its place at sizes that need none.
    return Program(kernels, inputs, [(node, choices.final(access)) for node, access in outputs], updates, len(setup))
