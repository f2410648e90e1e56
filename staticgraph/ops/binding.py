"""A program that was planned for a range of sizes, with numbers for one size of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from staticgraph.ir.graph import nodes_behind
from staticgraph.ir.program import Access, Buffer, Kernel, PausePoint, Program
from staticgraph.ir.tensor import Kind, Op, Tensor
from staticgraph.ops.loop import Body, Loop
from staticgraph.ops.planned_loop import Partition, PlannedLoop


class Binder:
    """Rebuilds each part once. No pass runs again, so the kernels, their order and their placement stay the same."""

    def __init__(self, value_of: Callable[[int], int]) -> None:
        self._value_of = value_of
        self._nodes: dict[Tensor, Tensor] = {}
        self._ops: dict[int, Op] = {}  # By id, since equal operators may differ in what their messages say.
        self.buffer = functools.cache(self._buffer)
        self.program = functools.cache(self._program)
        self._body = functools.cache(self._bound_body)

    def _shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(self._value_of, shape))

    def _bound_body(self, body: Body) -> Body:
        return body.with_outputs(map(self.node, body.outputs))

    def _partition(self, partition: Partition) -> Partition:
        ports, collected = (tuple(map(self.node, nodes)) for nodes in (partition.ports, partition.collected))
        return Partition(self.program(partition.program), ports, collected, self._value_of(partition.first_row))

    def _op(self, op: Op) -> Op:
        if isinstance(op, PlannedLoop):
            loop = Loop(self._body(op.loop.body), self._value_of(op.loop.steps), op.loop.reverse, op.loop.limited)
            return replace(op, loop=loop, partitions=tuple(map(self._partition, op.partitions)))
        if isinstance(op, Loop):
            return replace(op, body=self._body(op.body), length=self._value_of(op.steps))
        if id(op) not in self._ops:
            self._ops[id(op)] = op if op.is_fixed else op.bind(self._value_of)
        return self._ops[id(op)]

    def node(self, last: Tensor) -> Tensor:
        for node in () if last in self._nodes else nodes_behind(last, known=self._nodes):
            if node.op.kind is Kind.LEAF and node.op.is_fixed:  # State is known by its identity.
                self._nodes[node] = node
                continue
            inputs = tuple(map(self._nodes.__getitem__, node.inputs))
            self._nodes[node] = Tensor(self._op(node.op), inputs, self._shape(node.dims), node.dtype, node.origin)
        return self._nodes[last]

    def _buffer(self, buffer: Buffer) -> Buffer:
        return Buffer(self._value_of(buffer.nbytes), None if buffer.home is None else self.node(buffer.home))

    def _access(self, access: Access) -> Access:
        shape, strides = self._shape(access.shape), self._shape(access.strides)
        # Code takes a stride of 0 on an axis of length 1 for granted.
        strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        return Access(self.buffer(access.buffer), access.dtype, shape, strides, self._value_of(access.offset))

    def _accesses(self, accesses: dict[Tensor, Access]) -> dict[Tensor, Access]:
        return {self.node(node): self._access(access) for node, access in accesses.items()}

    def kernel(self, kernel: Kernel) -> Kernel:
        return Kernel(
            shape=self._shape(kernel.shape),
            body=tuple(map(self.node, kernel.body)),
            reads=self._accesses(kernel.reads),
            writes=self._accesses(kernel.writes),
            anchor=None if kernel.anchor is None else self.node(kernel.anchor),
            loads=tuple(map(self.node, kernel.loads)),
            workspace=None if kernel.workspace is None else self.buffer(kernel.workspace),
            row_axis=kernel.row_axis,
            precision=kernel.precision,
        )

    def _pause(self, pause: PausePoint) -> PausePoint:
        outputs, kept = ([*map(self._access, accesses)] for accesses in (pause.outputs, pause.kept))
        answers = {number: self._access(access) for number, access in pause.answers.items()}
        return replace(pause, outputs=outputs, answers=answers, kept=kept)

    def _program(self, program: Program) -> Program:
        return Program(
            kernels=list(map(self.kernel, program.kernels)),
            inputs=self._accesses(program.inputs),
            outputs=[(self.node(node), self._access(access)) for node, access in program.outputs],
            updates={self.node(state): self.node(value) for state, value in program.updates.items()},
            setup=program.setup,
            hoisted={self.buffer(buffer): value for buffer, value in program.hoisted.items()},
            offsets={self.buffer(buffer): self._value_of(offset) for buffer, offset in program.offsets.items()},
            arena_bytes=self._value_of(program.arena_bytes),
            pause=program.pause and self._pause(program.pause),
        )
