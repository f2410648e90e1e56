"""What the passes ask of the cupy backend, and which commands serve each operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np

from staticgraph.backends.cupy.commands import Command, Launch, compose
from staticgraph.backends.cupy.convolution import convolve
from staticgraph.backends.cupy.device import Device, open_device
from staticgraph.backends.cupy.executable import CupyExecutable
from staticgraph.backends.cupy.linalg import factor, solve
from staticgraph.backends.cupy.products import Labelled, contract
from staticgraph.backends.cupy.scatter import argsort, first_equal, put, scatter_add
from staticgraph.backends.cupy.script import Script
from staticgraph.backends.cupy.state import device_copy
from staticgraph.backends.cupy.views import span
from staticgraph.backends.options import CompileOptions
from staticgraph.backends.protocol import Backend, Code, Compiler, Executable, Executor, Room, SavedCode
from staticgraph.backends.stepper import flattened
from staticgraph.backends.storage import Stored
from staticgraph.ir.dtypes import FLOAT32
from staticgraph.ir.extents import Values, typical, varies
from staticgraph.ir.program import Access, Kernel, Program
from staticgraph.ir.table import Table
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind
from staticgraph.ops.binding import Binder
from staticgraph.ops.convolution import Convolution, Deconvolution, FilterGradient
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.indexing import CheckIndex, FirstEqual, Put, ScatterAdd
from staticgraph.ops.linalg import Cholesky, Lu, LuSolve, TriangularSolve
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.precision import is_product, is_rounded, may_round


def _matmul(script: Script, op: Einsum, a: Access, b: Access, result: Access) -> None:
    contract(script, Labelled(a, op.a), Labelled(b, op.b), Labelled(result, op.out))


# Each takes the script, the operator, its operands and its result.
HEAVY = Table[Callable[..., None]](
    "the cupy backend",
    {
        Einsum: _matmul,
        Convolution: convolve,
        Deconvolution: convolve,
        FilterGradient: convolve,
        ScatterAdd: scatter_add,
        Cholesky: factor,
        Lu: factor,
        LuSolve: solve,
        TriangularSolve: solve,
        Argsort: argsort,
        Put: put,
        FirstEqual: first_equal,
    },
)


def _script(kernel: Kernel) -> Script:
    """Empty for a kernel that runs in Python."""
    script, node = Script(), kernel.anchor
    if not math.prod(kernel.shape) or kernel.on_host:
        return script
    if node is None:
        script.loop(kernel)
    else:
        HEAVY[node.op](script, node.op, *(kernel.reads[x] for x in node.inputs), kernel.writes[node])
    return script


def _launches(commands: Sequence[Sequence[Command]]) -> list[Launch]:
    return [command for own in commands for command in own if isinstance(command, Launch)]


class CupyTarget(Target):
    recomputes = True

    def precision(self, kernel: Kernel) -> str | None:
        if (node := kernel.anchor) is None or not is_product(node):
            return None
        is_lowered = self.rounds and may_round(node)
        return (
            "bfloat16"
            if is_lowered or (node.dtype == FLOAT32 and all(map(is_rounded, node.inputs)))
            else node.dtype.name
        )

    def workspace_bytes(self, kernel: Kernel) -> int:
        if kernel.anchor is None and all(node.op.kind is not Kind.REDUCE for node in kernel.body):
            return 0
        if varies(*(size for node in (*kernel.nodes, *kernel.reads) for size in node.shape)):
            kernel = Binder(typical).kernel(kernel)  # The runtime checks that this is enough for each size.
        return _script(kernel).workspace_bytes

    def transient_bytes(self, kernel: Kernel) -> int:
        """The host's copies for an operator in Python: ours, and those that a CustomOp makes."""
        node = kernel.anchor
        if node is None or node.op.kind is not Kind.HOST:
            return 0
        accesses = (*kernel.reads.values(), *kernel.writes.values())
        fetched = sum(len(span(access)) * access.dtype.itemsize for access in accesses)
        return fetched + sum(x.nbytes for x in (*kernel.writes, *kernel.writes, *node.inputs))


class CupyExecutor(Executor):
    runs_alone = True  # All functions share one stream.

    def __init__(self, device: Device) -> None:
        self.device = device
        with device.active():
            self.arena = device.empty((0,))

    def device_array(self, value: Any) -> Any | None:
        if isinstance(value, np.ndarray):
            return None
        with self.device.active():
            return self.device.adopt(value)

    def acquire(self, variables: Sequence[Stored]) -> None:
        with self.device.active():
            copies = [device_copy(variable, self.device) for variable in variables]
            self.device.follow_caller()
            for copy in copies:
                copy.refresh()
            self.device.synchronize()

    def has_room(self, room: Room) -> bool:
        return bool(room.arena <= self.arena.nbytes)

    def reserve(self, room: Room) -> Collection[Hashable]:
        if not self.has_room(room):
            with self.device.active():
                outgrown, self.arena = self.arena.nbytes, self.device.empty((0,))
                if outgrown:  # So that the old arena and the new one are never held together.
                    self.device.release_unused()
                self.arena = self.device.empty((room.arena,))
        return room.hoisted.keys()


class CupyCompiler(Compiler):
    def __init__(self, device: Device, options: CompileOptions, saved_code: SavedCode) -> None:
        super().__init__(saved_code)
        self.device, self.options = device, options

    def compile(self, program: Program, literal: bool) -> Code:
        checks: list[CheckIndex] = []
        commands = [_script(kernel).commands(checks, literal) for kernel in program.kernels]
        self.compilations += not self.device.has_all(_launches(commands))
        self.device.compile(_launches(commands), self.options.threads)

        def load(executor: CupyExecutor, values: Values) -> Executable:
            with self.device.active():
                return CupyExecutable(program, commands, checks, self.device, executor.arena, self.options.tf32)

        return Code(load)


def make_target(options: CompileOptions) -> CupyTarget:
    return CupyTarget(options.threads, options.precision)


def source(program: Program, target: CupyTarget) -> str:
    program = flattened(program)
    commands = [_script(kernel).commands([], literal=True) for kernel in program.kernels]
    lines = ["/* The kernels of the plan, in order, and what each launches:"]
    for index, (kernel, own) in enumerate(zip(program.kernels, commands, strict=True)):
        # No name from the user gets here: that of a CustomOp could end the comment.
        names = dict.fromkeys(command.name if isinstance(command, Launch) else "cuBLAS" for command in own)
        lines.append(f" * {index} {kernel.shape}: {', '.join(names) or 'nothing; it runs in Python'}")
    return "\n".join([*lines, " */", compose(launch.text for launch in _launches(commands))])


def open_backend(options: CompileOptions, saved_code: SavedCode = (), workers: int | None = None) -> Backend:
    device = open_device()
    compiler = CupyCompiler(device, options, saved_code)
    return Backend("cupy", options, make_target(options), compiler, CupyExecutor(device))
