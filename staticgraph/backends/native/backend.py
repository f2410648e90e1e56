"""The native backend: generated C, run on a pool of threads."""

from __future__ import annotations

from staticgraph.backends.native.code_loader import CodeLoader
from staticgraph.backends.native.compiler import NativeCompiler, image_of
from staticgraph.backends.native.cpu import Cpu
from staticgraph.backends.native.executable import NativeExecutor
from staticgraph.backends.native.source import compose
from staticgraph.backends.native.target import NativeTarget
from staticgraph.backends.native.toolchain import find_toolchain
from staticgraph.backends.native.unit import RUNTIME
from staticgraph.backends.options import CompileOptions
from staticgraph.backends.protocol import Backend, SavedCode
from staticgraph.backends.stepper import flattened
from staticgraph.errors import BackendError
from staticgraph.ir.extents import known
from staticgraph.ir.program import Program


def host_cpu() -> Cpu:
    try:
        return find_toolchain().cpu
    except BackendError:  # Printing source needs no compiler.
        return Cpu()


def make_target(options: CompileOptions) -> NativeTarget:
    return NativeTarget(options, host_cpu())


def source(program: Program, target: NativeTarget) -> str:
    program = flattened(program)
    image = image_of(program, target)
    lines = ["/* The kernels, in order, and the functions of each:"]
    for index, units in enumerate(image.units_by_kernel(len(program.kernels))):
        # No name from the user gets here: that of a CustomOp could end the comment.
        symbols = ", ".join(unit.symbol for unit in units)
        lines.append(f" * {index} {tuple(map(known, program.kernels[index].shape))}: {symbols or 'runs in Python'}")
    return "\n".join([*lines, " */", compose([RUNTIME, *image.units], target.cpu, pragmas=True)])


def open_backend(options: CompileOptions, saved_code: SavedCode = (), workers: int | None = None) -> Backend:
    compiler = NativeCompiler(options, CodeLoader(saved_code, find_toolchain), workers)
    return Backend("native", options, compiler.target, compiler, NativeExecutor())
