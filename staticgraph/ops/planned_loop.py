"""A loop whose body has been planned. The body's arena is the workspace of the loop's kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from staticgraph.ir.extents import typical
from staticgraph.ir.program import Access, Kernel, Program, aligned
from staticgraph.ir.tensor import Kind, Several, Spec, Tensor
from staticgraph.ops.loop import Loop, Port, Role, role_of

# Work is counted in the FLOPs of a product.
KERNEL_WORK = 1000  # To start one.
ELEMENT_WORK = 20  # For each operation outside a product.
LONG_WORK = 5 * 10**10  # About a second of one core.


def _work(node: Tensor) -> int:
    return typical(node.op.flops(node)) * (1 if node.op.kind is Kind.HEAVY else ELEMENT_WORK)


@dataclass(frozen=True, eq=False)
class Partition:
    """All the steps on some rows of the batch, or without carries some steps. Ports are the state of its program."""

    program: Program
    ports: tuple[Tensor, ...]  # One for each operand.
    collected: tuple[Tensor, ...]  # One for each stacked result.
    first_row: int = 0


@dataclass(frozen=True)
class PlannedLoop(Several):
    """One thread runs each partition, and a single partition may use them all."""

    kind = Kind.HEAVY
    reads_dense = True
    loop: Loop
    partitions: tuple[Partition, ...]

    @property
    def name(self) -> str:
        return self.loop.name

    @property
    def may_refuse(self) -> bool:
        inside = (node for kernel in self.partitions[0].program.kernels for node in kernel.nodes)
        return self.kind is Kind.HOST or any(node.op.may_refuse for node in inside)

    @property
    def work(self) -> int:
        """Of one partition, with every step taken."""
        step = KERNEL_WORK
        for kernel in self.partitions[0].program.kernels:
            if (inner := loop_of(kernel)) is not None:
                step += inner.work
            else:
                step += KERNEL_WORK + sum(map(_work, kernel.nodes))
        return typical(self.loop.steps) * step

    @property
    def is_long(self) -> bool:
        """Ctrl-C ends a long loop between its steps. Any other is waited for, so updates need not wait for it."""
        has_steps = self.loop.name != "cond" or any(map(loop_of, self.partitions[0].program.kernels))
        return has_steps and self.work > LONG_WORK

    @property
    def precedes_updates(self) -> bool:
        return self.may_refuse or self.is_long

    @property
    def shares_steps(self) -> bool:
        return not self.loop.body.carries

    @property
    def programs(self) -> list[Program]:
        return [partition.program for partition in self.partitions]

    def result(self, index: int, node: Tensor) -> Spec:
        return self.loop.result(index, node)

    def starts_from(self, result: int) -> int | None:
        """One partition could end before another has read a carry that they share."""
        return result if result < len(self.loop.body.carries) and len(self.partitions) == 1 else None

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return node

    def flops(self, node: Tensor) -> int:
        """With every step taken."""
        programs = self.programs[:1] if self.shares_steps else self.programs
        kernels = (kernel for program in programs for kernel in program.kernels[program.setup :])
        return self.loop.steps * sum(node.op.flops(node) for kernel in kernels for node in kernel.nodes)


@dataclass(frozen=True)
class SteppedLoop(PlannedLoop):
    """One that Python steps through, on one partition."""

    kind = Kind.HOST


class Window(NamedTuple):
    """The bytes of an operand or a result that a port stands for: ``offset + row * stride`` into ``access``."""

    access: Access
    offset: int
    stride: int


def _is_fixed(access: Access) -> bool:
    """The port of an outer loop may move from step to step."""
    home = access.buffer.home
    return home is None or not isinstance(home.op, Port)


class PartitionMemory:
    """Where a partition's arena and ports lie. The carries, and ports that need a place, have slots in the workspace.

    A lone partition works on its carries where their last values belong, if that is a fixed place.
    """

    def __init__(self, kernel: Kernel, op: PlannedLoop, partition: Partition, start: int, slots_for_rows: bool) -> None:
        assert kernel.anchor is not None
        body, results = op.loop.body, kernel.results
        self.start, self.end = start, start + aligned(partition.program.arena_bytes)
        self.operands: dict[Tensor, Window] = {}
        self.results: dict[Tensor, Window] = {}
        self.slots: dict[Tensor, int] = {}
        self.in_results: dict[Tensor, Access] = {}

        def window(port: Tensor, whole: Tensor, access: Access) -> Window:
            offset = partition.first_row * port.nbytes // port.dims[0] if port.shape != whole.shape else 0
            return Window(access, offset, whole.nbytes if role_of(port) in (Role.SLICE, Role.COLLECT) else 0)

        for port, whole, x in zip(partition.ports, body.ports, kernel.anchor.inputs, strict=True):
            self.operands[port] = window(port, whole, kernel.reads[x])
        carries = partition.ports[: len(body.carries)]
        produced = zip(carries + partition.collected, body.carries + body.collected, strict=True)
        for index, (port, whole) in enumerate(produced):
            # The first partition writes what all share.
            if index in results and (port.shape != whole.shape or not partition.first_row):
                self.results[port] = window(port, whole, results[index])
        for port in carries if len(op.partitions) == 1 else ():
            if port in self.results and _is_fixed(self.results[port].access) and port.nbytes:
                self.in_results[port] = self.results.pop(port).access
        for port in partition.ports + partition.collected:
            if port in self.in_results:
                continue
            bound = port in self.operands or port in self.results
            if role_of(port) is Role.CARRY or not bound or (slots_for_rows and role_of(port) is not Role.CAPTURE):
                self.slots[port] = self.end
                self.end += aligned(port.nbytes)


def partition_memories(kernel: Kernel, op: PlannedLoop) -> list[PartitionMemory]:
    """Python copies each row through a slot. Compiled code points the port at the row itself."""
    memories: list[PartitionMemory] = []
    for partition in op.partitions:
        start = memories[-1].end if memories else 0
        memories.append(PartitionMemory(kernel, op, partition, start, isinstance(op, SteppedLoop)))
    return memories


def loop_of(kernel: Kernel) -> PlannedLoop | None:
    return kernel.anchor.op if kernel.anchor is not None and isinstance(kernel.anchor.op, PlannedLoop) else None


def all_kernels(program: Program) -> Iterator[Kernel]:
    """Those of the bodies of its loops too."""
    for kernel in program.kernels:
        yield kernel
        if (loop := loop_of(kernel)) is not None:
            for inner in dict.fromkeys(loop.programs):
                yield from all_kernels(inner)
