"""From groups in order to kernels on buffers, writing in place wherever the old value is dead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from staticgraph.ir.origin import inheriting
from staticgraph.ir.program import Access, Buffer, Kernel, Program
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.cast import Copy
from staticgraph.ops.leaves import Input
from staticgraph.passes.groups import Group
from staticgraph.passes.layout import Places


def bufferize(
    setup: Sequence[Group],
    step: Sequence[Group],
    places: Places,
    results: Sequence[Tensor],
    updates: Mapping[Tensor, Tensor],
    target: Target,
    in_place: bool,
) -> Program:
    """Without ``in_place``, every value has its own buffer, and state changes only in the last kernels."""
    current: dict[Tensor, Buffer] = {}

    def access(node: Tensor) -> Access:
        base, strides, offset = places[node]
        if base not in current:
            outside = base.op.kind is Kind.LEAF and not isinstance(base.op, Input)
            current[base] = Buffer(base.nbytes, base if outside else None)
        return Access(current[base], node.dtype, node.dims, strides, offset)

    groups, kernels = [*setup, *step], []
    for group in groups:
        reads = {x: access(x) for x, _ in group.operands()}
        for base in group.renews:
            current.pop(base, None)
        writes = {value: access(value) for value in group.outputs}
        kernels.append(Kernel(group.shape, tuple(group.body), reads, writes, group.anchor, tuple(group.loads)))
    outputs = [(node, access(node)) for node in results]
    inputs = {
        base: Access(buffer, base.dtype, base.dims, places[base].strides)
        for base, buffer in current.items()
        if isinstance(base.op, Input)
    }

    last_use = {buffer: index for index, kernel in enumerate(kernels) for buffer in kernel.buffers()}
    last_check = max((index for index, group in enumerate(groups) if group.may_refuse), default=-1)
    variable_of = {value: variable for variable, value in updates.items()}
    kept = {access.buffer for _, access in outputs} | {current[value] for value in variable_of}
    kept.update(buffer for kernel in kernels[: len(setup)] for buffer in kernel.buffers())
    merged: dict[Buffer, Buffer] = {}
    final, staged = dict(updates), []
    for index, (group, kernel) in enumerate(zip(groups, kernels, strict=True)):
        scattered = {kernel.reads[x].buffer for x, pointwise in group.operands() if not pointwise}
        spent: set[Buffer] = set()
        for value, write in kernel.writes.items():

            def can_take(buffer: Buffer, kernel: Kernel = kernel, write: Access = write, now: int = index) -> bool:
                """Each element is read, if at all, only just before the same place is written."""
                reads = [read for read in kernel.reads.values() if read.buffer is buffer]
                alike = all(replace(read, buffer=write.buffer) == write for read in reads)
                return alike and last_use.get(buffer, -1) <= now and (not reads or write.shape == kernel.shape)

            if value in variable_of:
                variable = variable_of[value]
                home = current.setdefault(variable, Buffer(variable.nbytes, variable))
                if in_place and index > last_check and home not in scattered and can_take(home):
                    merged[write.buffer] = home
                else:
                    staged.append((variable, value, write, replace(write, buffer=home)))
            elif in_place and places[value].base is value and index >= len(setup):
                for buffer in (read.buffer for read in kernel.reads.values()):
                    free = (
                        buffer.home is None and buffer not in kept and buffer not in scattered and buffer not in spent
                    )
                    if free and buffer.nbytes == write.buffer.nbytes and can_take(buffer):
                        merged[write.buffer] = merged.get(buffer, buffer)
                        spent.add(buffer)
                        break

    for variable, value, source, destination in staged:
        with inheriting(value.origin):
            final[variable] = copy = Copy()(value)
        kernels.append(Kernel(value.dims, (copy,), {value: source}, {copy: destination}))

    def renamed(access: Access) -> Access:
        return replace(access, buffer=merged[access.buffer]) if access.buffer in merged else access

    for kernel in kernels:
        kernel.reads = {x: renamed(read) for x, read in kernel.reads.items()}
        kernel.writes = {x: renamed(write) for x, write in kernel.writes.items()}
        if nbytes := target.workspace_bytes(kernel):
            kernel.workspace = Buffer(nbytes)
    return Program(kernels, inputs, [(node, renamed(access)) for node, access in outputs], final, len(setup))
