"""Loops that Python steps through: on backends that have no loops of their own, and around a CustomOp."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from staticgraph.backends.protocol import Compiler, Executable
from staticgraph.ir.dtypes import UINT8, Array
from staticgraph.ir.extents import Values
from staticgraph.ir.program import Access, Buffer, Kernel, Program
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.loop import Loop, Role, role_of
from staticgraph.ops.planned_loop import SteppedLoop, Window, loop_of, partition_memories


@dataclass
class _Script:
    """The steps of a program, each the index of a kernel in the flat program, or a loop."""

    steps: list[int | _Loop] = field(default_factory=list)
    setup: int = 0


@dataclass
class _Loop:
    op: Loop
    script: _Script
    # Each port's slot as bytes, and its window, by its role.
    operands: dict[Role | None, list[tuple[Access, Window]]]
    results: dict[Role | None, list[tuple[Access, Window]]]
    limit: Access | None


def _bytes_at(window: Window, row: int, count: int) -> Access:
    start = window.access.offset * window.access.dtype.itemsize + window.offset + row * window.stride
    return Access(window.access.buffer, UINT8, (count,), (1,), start)


class _Flat:
    """One program with the kernels of all the bodies in its arena, which a backend runs like any other."""

    def __init__(self, program: Program) -> None:
        self.kernels: list[Kernel] = []
        self.offsets = dict(program.offsets)
        self.script = self._add(program, {}, {})
        self.program = replace(program, kernels=self.kernels, offsets=self.offsets, setup=0)

    def _add(self, program: Program, ports: dict[Tensor, Access], buffers: dict[Buffer, Buffer]) -> _Script:
        """``buffers`` are those of this use of a body, which several loops may share."""

        def bound(access: Access) -> Access:
            port = None if access.buffer.home is None else ports.get(access.buffer.home)
            if port is None:
                return replace(access, buffer=buffers.get(access.buffer, access.buffer))
            return replace(access, buffer=port.buffer, offset=port.offset + access.offset)

        script = _Script(setup=program.setup)
        for kernel in program.kernels:
            reads, writes = ({x: bound(access) for x, access in side.items()} for side in (kernel.reads, kernel.writes))
            workspace = kernel.workspace and buffers.get(kernel.workspace, kernel.workspace)
            kernel = replace(kernel, reads=reads, writes=writes, workspace=workspace)
            if isinstance(op := loop_of(kernel), SteppedLoop):
                script.steps.append(self._add_loop(kernel, op))
            else:
                script.steps.append(len(self.kernels))
                self.kernels.append(kernel)
        return script

    def _add_loop(self, kernel: Kernel, op: SteppedLoop) -> _Loop:
        (partition,), (memory,) = op.partitions, partition_memories(kernel, op)
        start = 0 if kernel.workspace is None else self.offsets[kernel.workspace]
        buffers = {buffer: replace(buffer) for buffer in partition.program.offsets}
        self.offsets |= {buffers[buffer]: start + offset for buffer, offset in partition.program.offsets.items()}
        ports = {port: window.access for port, window in memory.operands.items()}
        ports |= {port: _bytes_at(Window(access, 0, 0), 0, port.nbytes) for port, access in memory.in_results.items()}
        for port, offset in memory.slots.items():
            self.offsets[buffer := Buffer(port.nbytes)] = start + offset
            ports[port] = Access(buffer, UINT8, (port.nbytes,), (1,))

        def by_role(windows: dict[Tensor, Window]) -> dict[Role | None, list[tuple[Access, Window]]]:
            return {
                role: [(ports[p], w) for p, w in windows.items() if role_of(p) is role and p.nbytes] for role in Role
            }

        limit = Access(ports[partition.ports[0]].buffer, partition.ports[0].dtype, (), ()) if op.loop.limited else None
        return _Loop(
            op.loop,
            self._add(partition.program, ports, buffers),
            by_role(memory.operands),
            by_role(memory.results),
            limit,
        )


class Stepper(Executable):
    """All updates come after the last stepped loop, so the inner executable applies them in one go."""

    def __init__(self, program: Program, flat: _Flat, inner: Executable) -> None:
        self.program, self.inner, self._flat = program, inner, flat
        self.after_kernel: Callable[[Kernel], None] | None = None  # With it, kernels run one at a time.
        steps = flat.script.steps
        self._tail = 1 + max((place for place, step in enumerate(steps) if isinstance(step, _Loop)), default=-1)

    def feed(self, inputs: Sequence[Any]) -> None:
        self.inner.feed(inputs)

    def inspect(self, access: Access) -> Array:
        return self.inner.inspect(access)

    def write(self, access: Access, values: Array) -> None:
        self.inner.write(access, values)

    def run_kernels(self, first: int, end: int) -> None:
        self._run(self._flat.script.steps[first:end])

    def finish(self, first: int) -> list[Any]:
        self.run_kernels(first, self._tail)
        return self.inner.finish(len(self._flat.kernels) - len(self.program.kernels) + max(first, self._tail))

    def _run(self, steps: Sequence[int | _Loop]) -> None:
        waiting: list[int] = []  # Neighbours in the flat program.
        for step in steps:
            if isinstance(step, _Loop):
                self._run_together(waiting)
                self._run_loop(step)
                continue
            waiting.append(step)
            if self.after_kernel is not None:
                self._run_together(waiting)
                self.after_kernel(self._flat.kernels[step])
        self._run_together(waiting)

    def _run_together(self, kernels: list[int]) -> None:
        if kernels:
            self.inner.run_kernels(kernels[0], kernels[-1] + 1)
            kernels.clear()

    def _run_loop(self, loop: _Loop) -> None:
        def copy_in(role: Role, row: int) -> None:
            for slot, window in loop.operands[role]:
                if (source := _bytes_at(window, row, slot.shape[0])) != slot:
                    self.inner.copy(slot, source)

        def copy_out(role: Role, row: int) -> None:
            for slot, window in loop.results[role]:
                self.inner.copy(_bytes_at(window, row, slot.shape[0]), slot)

        copy_in(Role.CARRY, 0)
        if loop.limit is not None and self.after_kernel is not None:  # Rows that are left as they were may hold NaN.
            for slot, window in loop.results[Role.COLLECT]:
                self.inner.clear(_bytes_at(window, 0, slot.shape[0] * int(loop.op.length)))
        step = 0
        while step < (steps := int(loop.op.length if loop.limit is None else self.inner.inspect(loop.limit))):
            row = steps - 1 - step if loop.op.reverse else step
            copy_in(Role.SLICE, row)
            self._run(loop.script.steps[loop.script.setup if step else 0 :])
            copy_out(Role.COLLECT, row)
            step += 1
        copy_out(Role.CARRY, 0)


def compile_stepper(compiler: Compiler, program: Program, literal: bool) -> Callable[[Any, Values], Stepper]:
    flat = _Flat(program)
    load = compiler.compile(flat.program, literal).load
    return lambda executor, values: Stepper(program, flat, load(executor, values))


def has_stepped_loops(program: Program) -> bool:
    return any(isinstance(loop_of(kernel), SteppedLoop) for kernel in program.kernels)


def flattened(program: Program) -> Program:
    """With the kernels of each stepped loop in its place."""
    return _Flat(program).program
