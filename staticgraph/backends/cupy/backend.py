"""What the passes ask of the cupy backend, and which commands serve each operator."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.backends.cupy.commands import Command, Launch, compose
from staticgraph.backends.cupy.convolution import convolve
from staticgraph.backends.cupy.device import open_device
from staticgraph.backends.cupy.executable import CupyExecutable
from staticgraph.backends.cupy.products import Labelled, contract
from staticgraph.backends.cupy.scatter import scatter_add
from staticgraph.backends.cupy.script import Script
from staticgraph.backends.cupy.state import device_copy
from staticgraph.backends.cupy.views import span
from staticgraph.backends.protocol import Backend, Executable
from staticgraph.ir.program import Kernel, Program
from staticgraph.ir.tensor import Kind
from staticgraph.ir.variable import Variable
from staticgraph.ops.convolution import ConvolutionPass
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.indexing import CheckIndex, ScatterAdd


def _script(kernel: Kernel) -> Script:
    """Empty for a kernel that runs in Python."""
    script, node = Script(), kernel.anchor
    if not math.prod(kernel.shape):
        return script
    if node is None:
        script.loop(kernel)
    elif node.op.kind is not Kind.HOST:
        op, result, (first, second) = node.op, kernel.writes[node], (kernel.reads[x] for x in node.inputs)
        if isinstance(op, Einsum):
            contract(script, Labelled(first, op.a), Labelled(second, op.b), Labelled(result, op.out))
        elif isinstance(op, ConvolutionPass):
            convolve(script, op, first, second, result)
        else:
            assert isinstance(op, ScatterAdd), op
            scatter_add(script, first, second, result)
    return script


def _launches(commands: Sequence[Sequence[Command]]) -> list[Launch]:
    return [command for own in commands for command in own if isinstance(command, Launch)]


class CupyBackend(Backend):
    name = "cupy"
    recomputes = True

    def __init__(self, threads: int) -> None:
        """The threads only compile."""
        super().__init__(threads)
        self.tf32 = os.environ.get("STATICGRAPH_TF32", "").strip().lower() in ("1", "true", "yes", "on")

    def check(self) -> None:
        self.device = open_device()
        with self.device.active():
            self.arena = self.device.empty((0,))

    def workspace_bytes(self, kernel: Kernel) -> int:
        if kernel.anchor is None and all(node.op.kind is not Kind.REDUCE for node in kernel.body):
            return 0
        return _script(kernel).workspace_bytes

    def transient_bytes(self, kernel: Kernel) -> int:
        """The host's copies for an operator in Python: ours, and those that a CustomOp makes."""
        node = kernel.anchor
        if node is None or node.op.kind is not Kind.HOST:
            return 0
        accesses = (*kernel.reads.values(), *kernel.writes.values())
        fetched = sum(len(span(access)) * access.dtype.itemsize for access in accesses)
        return fetched + sum(x.nbytes for x in (node, node, *node.inputs))

    def device_array(self, value: Any) -> Any | None:
        if isinstance(value, np.ndarray):
            return None
        with self.device.active():
            return self.device.adopt(value)

    def acquire(self, variables: Sequence[Variable]) -> None:
        with self.device.active():
            copies = [device_copy(variable, self.device) for variable in variables]
            self.device.follow_caller()
            for copy in copies:
                copy.refresh()
            self.device.synchronize()

    def reserve(self, nbytes: int) -> bool:
        if nbytes <= self.arena.nbytes:
            return False
        with self.device.active():
            self.arena = self.device.empty((nbytes,))
        return True

    def load(self, program: Program) -> Executable:
        checks: list[CheckIndex] = []
        commands = [_script(kernel).commands(checks) for kernel in program.kernels]
        with self.device.active():
            self.device.compile(_launches(commands), self.threads)
            return CupyExecutable(program, commands, checks, self.device, self.arena, self.tf32)

    def source(self, program: Program) -> str:
        commands = [_script(kernel).commands([]) for kernel in program.kernels]
        lines = ["/* The kernels of the plan, in order, and what each launches:"]
        for index, (kernel, own) in enumerate(zip(program.kernels, commands, strict=True)):
            # No name from the user gets here: that of a CustomOp could end the comment.
            names = dict.fromkeys(command.name if isinstance(command, Launch) else "cuBLAS" for command in own)
            lines.append(f" * {index} {kernel.shape}: {', '.join(names) or 'nothing; it runs in Python'}")
        return "\n".join([*lines, " */", compose(launch.text for launch in _launches(commands))])
