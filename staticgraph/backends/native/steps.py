"""The launch of loop.h."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from staticgraph.backends.native import contract
from staticgraph.backends.native.contract import Address, Memory, Part, Parts
from staticgraph.backends.native.cpu import TASKS_PER_THREAD, Machine
from staticgraph.backends.native.image import Builder, Launch, Writer
from staticgraph.backends.native.unit import Unit
from staticgraph.ir.extents import largest, minimum
from staticgraph.ir.program import Kernel
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.planned_loop import Partition, PartitionMemory, PlannedLoop, Window, partition_memories

BuilderOf = Callable[[Kernel, Machine], Builder]


class StepsKernel:
    def __init__(self, builder_of: BuilderOf, kernel: Kernel, node: Tensor, machine: Machine) -> None:
        self.kernel, self.op, self.builder_of = kernel, cast(PlannedLoop, node.op), builder_of
        self.machine = machine if len(self.op.partitions) == 1 else replace(machine, threads=1)
        self.memories = partition_memories(kernel, self.op)
        self.workspace_bytes = self.memories[-1].end
        self.args = list(dict.fromkeys([*kernel.reads.values(), *kernel.writes.values()]))

    @property
    def scratch_bytes(self) -> int:
        kernels = (kernel for program in self.op.programs for kernel in program.kernels if not kernel.is_plain)
        return largest(self.builder_of(kernel, self.machine).scratch_bytes for kernel in dict.fromkeys(kernels))

    def launch(self, literal: bool) -> Launch:
        launches = {
            program: [self.builder_of(kernel, self.machine).launch(literal) for kernel in program.kernels]
            for program in dict.fromkeys(self.op.programs)
        }
        each = enumerate(zip(self.op.partitions, self.memories, strict=True))
        partitions = [
            functools.partial(self._write, place, partition, memory, launches[partition.program])
            for place, (partition, memory) in each
        ]
        length = self.op.loop.steps
        divides_steps = self.op.shares_steps and len(partitions) > 1
        step_tasks = minimum(length, 4 * TASKS_PER_THREAD * len(partitions)) if divides_steps else 0
        params = contract.Loop(
            length=length,
            reverse=self.op.loop.reverse,
            is_long=self.op.is_long,
            partition_count=len(partitions),
            step_tasks=step_tasks,
            partitions=partitions,
        )
        entry = Part(function=Unit("sg_run_loop", "loop.h"), args=self.args)
        return Launch(Parts(entry=entry), params, len(partitions))

    def _write(
        self, place: int, partition: Partition, memory: PartitionMemory, launches: list[Launch], outer: Writer
    ) -> contract.Partition:
        """Add a partition's kernels to the image. A port without a slot is left as an offset, which each step moves."""
        workspace = outer.address(self.kernel.workspace or Memory.ARENA)
        slots = {port: workspace.plus(offset) for port, offset in memory.slots.items()}
        slots |= {port: outer.address(access) for port, access in memory.in_results.items()}
        scratch = outer.scratch.plus(place * outer.image.scratch_pitch)
        writer = Writer(outer.image, partition.program, workspace.plus(memory.start), slots, scratch, outer.flush)
        kernels = writer.kernels(launches)

        def window(target: Address, source: Window, nbytes: int, extra: int = 0) -> list[Any]:
            arg, offset = self.args.index(source.access), source.offset + extra
            return contract.Window(place=target, arg=arg, offset=offset, stride=source.stride, bytes=nbytes).words()

        def carries(windows: dict[Tensor, Window]) -> list[Any]:
            return [
                word
                for port, w in windows.items()
                if port in slots and port.nbytes
                for word in window(slots[port], w, port.nbytes)
            ]

        ports = []
        for port, source in (memory.operands | memory.results).items():
            for at in outer.image.relocations.pop(port, ()):
                ports += window(Address(Memory.IMAGE, at), source, 1, outer.image.words[at])
                outer.image.rewritten.append(at)
        end = [0] * contract.Window.word_count()
        return contract.Partition(
            kernels=kernels,
            setup=partition.program.setup,
            count=len(launches),
            limit=slots[partition.ports[0]] if self.op.loop.limited else None,
            starts=carries(memory.operands) + end,
            ports=ports + end,
            ends=carries(memory.results) + end,
        )
