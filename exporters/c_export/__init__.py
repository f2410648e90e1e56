"""The planned step as C that needs only libc, libm and pthreads."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from staticgraph.backends.native.backend import NativeBackend
from staticgraph.checkpoint.files import PathLike, accessing, replace_file
from staticgraph.errors import ArgumentError, DTypeError, MemoryLimitError
from staticgraph.exporters.c_export.interface import Interface
from staticgraph.exporters.c_export.step import step_source
from staticgraph.ir.tensor import Kind
from staticgraph.ops.planned_loop import all_kernels, loop_of
from staticgraph.runtime.function import Function

MOST_STATIC_BYTES = 2**31 - 2**26  # What a linker can address in the usual code model, less room for the code.

__all__ = ["export_c"]


def export_c(function: Function, directory: PathLike, *, name: str = "model", **sizes: int) -> None:
    """Write ``name.h``, ``name.c``, the state as ``name.safetensors``, and a small ``main.c`` that runs the step.

    The kernels are those of the native backend, for this processor and the function's number of threads.
    Every named size needs a value. See docs/c-export.md.
    """
    if not isinstance(function, Function):
        raise DTypeError(f"export_c: got {type(function).__name__}, expected a function from sg.compile")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name.lower() in ("main", "sg"):
        raise ArgumentError(f"export_c: got name={name!r}, expected a C identifier other than 'main' and 'sg'")
    if function.step.trains and 0 in sizes.values():
        raise ArgumentError(f"export_c: got {sizes} for a training step, expected at least one sample")
    backend = function.another_backend("native")
    assert isinstance(backend, NativeBackend)
    program = function.program_for(backend, sizes)
    nodes = (node for kernel in all_kernels(program) if loop_of(kernel) is None for node in kernel.nodes)
    if in_python := sorted({f"{node.op.name} ({node.origin})" for node in nodes if node.op.kind is Kind.HOST}):
        raise ArgumentError(f"export_c: these operators run in Python, so they have no C: {', '.join(in_python)}")
    needed = program.arena_bytes + sum(variable.nbytes for variable in function.step.state.values())
    if needed > MOST_STATIC_BYTES:
        advice = f"expected at most {MOST_STATIC_BYTES}; use smaller sizes, or set memory_limit"
        raise MemoryLimitError(f"export_c: got {needed} bytes of static memory, {advice}", needed)

    with tempfile.TemporaryDirectory() as scratch:
        function.save_state(Path(scratch, "state"))
        weights = Path(scratch, "state").read_bytes()
    interface = Interface(name, function.step, program, sizes)
    files = {
        f"{name}.h": interface.header().encode(),
        f"{name}.c": step_source(interface, program, backend, weights).encode(),
        f"{name}.safetensors": weights,
        "main.c": interface.main().encode(),
    }
    with accessing(directory, "write") as folder:
        folder.mkdir(parents=True, exist_ok=True)
    for filename, content in files.items():
        replace_file(folder / filename, content)
