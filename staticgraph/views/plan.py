"""A plan: the kernels of one call, and all the memory that it holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from staticgraph.ir.program import Kernel, Program
from staticgraph.ir.sizes import evaluate, product
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind
from staticgraph.ops.leaves import Constant
from staticgraph.step import Step


@dataclass(frozen=True)
class KernelInfo:
    name: str
    ops: tuple[str, ...]
    flops: int
    shape: tuple[int, ...]
    layers: tuple[str, ...]
    sources: tuple[str, ...]  # As "file.py:12".
    backward: bool
    hoisted: bool  # Runs only when the state that it reads has changed.


def describe(kernel: Kernel, hoisted: bool) -> KernelInfo:
    nodes = kernel.nodes
    main = kernel.anchor or next((node for node in nodes if node.op.kind is not Kind.MAP), nodes[-1])
    origins = [node.origin for node in (main, *nodes)]
    return KernelInfo(
        name=main.op.name + (f"+{len(nodes) - 1}" if len(nodes) > 1 else ""),
        ops=tuple(node.op.name for node in nodes),
        flops=sum(node.op.flops(node) for node in nodes),
        shape=kernel.shape,
        layers=tuple(dict.fromkeys(origin.layer.path for origin in origins if origin.layer.path)),
        sources=tuple(dict.fromkeys(origin.source for origin in origins)),
        backward=main.origin.backward,
        hoisted=hoisted,
    )


def memory_outside(step: Step, sizes: Mapping[str, int], target: Target, program: Program) -> dict[str, int]:
    """The parts of the peak that are not in the arena."""
    homes = {buffer.home for kernel in program.kernels for buffer in kernel.buffers() if buffer.home is not None}
    return {
        "state": sum(variable.nbytes for variable in step.state.values()),
        "constants": sum(home.nbytes for home in homes if isinstance(home.op, Constant)),
        "inputs": sum(evaluate(product(x.shape), sizes) * x.dtype.itemsize for x in step.inputs),
        "outputs": sum(node.nbytes for node, _ in program.outputs),
        "temporaries": max(map(target.transient_bytes, program.kernels), default=0),
    }


def format_bytes(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def format_table(rows: Sequence[Sequence[str]], right: Sequence[int]) -> str:
    """Columns whose index is in ``right`` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def cell(index: int, text: str) -> str:
        return text.rjust(widths[index]) if index in right else text.ljust(widths[index])

    return "\n".join("  ".join(cell(index, text) for index, text in enumerate(row)).rstrip() for row in rows)


class Plan:
    """Made by ``function.plan(**sizes)``, without allocating its memory or compiling anything."""

    def __init__(self, program: Program, sizes: Mapping[str, int], backend: str, outside: Mapping[str, int]) -> None:
        self.program, self.sizes, self.backend = program, dict(sizes), backend
        self.memory = {"arena": program.arena_bytes, **outside}
        self.peak_bytes = sum(self.memory.values())
        self.state_bytes = outside["state"]
        self.arena_bytes = program.arena_bytes
        self.live_bytes = program.live_bytes

    @cached_property
    def kernels(self) -> list[KernelInfo]:
        return [describe(kernel, index < self.program.setup) for index, kernel in enumerate(self.program.kernels)]

    @property
    def flops(self) -> int:
        """Of one call, counting convolutions by the direct algorithm."""
        return sum(kernel.flops for kernel in self.kernels if not kernel.hoisted)

    def __str__(self) -> str:
        rows = [("#", "kernel", "shape", "MFLOP", "layer", "source")]
        for index, k in enumerate(self.kernels):
            shape = "x".join(map(str, k.shape))
            rows.append((str(index), k.name, shape, f"{k.flops / 1e6:.2f}", ", ".join(k.layers), k.sources[0]))
        parts = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in self.memory.items() if nbytes)
        return f"{format_table(rows, (0, 3))}\n{self!r}\npeak memory {format_bytes(self.peak_bytes)}: {parts}"

    def __repr__(self) -> str:
        return f"<Plan: {len(self.kernels)} kernels on {self.backend}, {self.flops / 1e9:.3g} GFLOP>"
