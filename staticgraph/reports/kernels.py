"""Kernels in the user's terms: the operators, layers and source lines behind them."""

from __future__ import annotations

from dataclasses import dataclass

from staticgraph.ir.program import Kernel, Program
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.planned_loop import all_kernels, loop_of

MOST_NAMED = 3  # Operators in a kernel's name.
PHASE_COLOURS = {
    "setup": "#b9a3dc",
    "forward": "#7db4e6",
    "recompute": "#7fcfa8",
    "backward": "#f5b36b",
    "update": "#e58f9e",
}


@dataclass(frozen=True)
class KernelInfo:
    name: str
    ops: tuple[str, ...]  # The primitives that are fused into it.
    flops: int
    shape: tuple[int, ...]
    layers: tuple[str, ...]
    sources: tuple[str, ...]  # As "file.py:12".
    phase: str  # A key of PHASE_COLOURS. Setup runs only when the state that it reads has changed.
    precision: str | None  # Of the operands, if it multiplies matrices.
    body: tuple[KernelInfo, ...]  # Of a loop: the kernels of one step, on the rows of one thread.


def written_as(node: Tensor) -> str:
    """The operator that the user wrote, and that this node is a part of, or a part of the gradient of."""
    if node.op.kind is Kind.RESULT:
        return node.inputs[0].op.name
    plain = node.op.kind is Kind.HEAVY or node.origin.composite == "broadcast"  # Whose gradient is a sum.
    return node.op.name if plain else node.origin.composite or node.op.name


def _main(kernel: Kernel) -> Tensor:
    if kernel.anchor is not None:
        return kernel.anchor
    return next((node for node in kernel.body if node.op.kind is not Kind.MAP), kernel.body[-1])


def _name(kernel: Kernel) -> str:
    if (loop := loop_of(kernel)) is not None:
        return loop.name
    names = list(
        dict.fromkeys(
            map(written_as, (*([] if kernel.anchor is None else [kernel.anchor]), *kernel.body, *kernel.loads))
        )
    )
    return "+".join(names[:MOST_NAMED]) + (f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else "")


def _shape(kernel: Kernel) -> tuple[int, ...]:
    if (loop := loop_of(kernel)) is not None:
        return (int(loop.loop.length),)
    return kernel.body[0].dims if kernel.body and kernel.body[0].op.kind is Kind.RESULT else kernel.shape


def _phase(kernel: Kernel, main: Tensor, written: set[Tensor]) -> str:
    if written.issuperset(kernel.writes):
        return "recompute"
    only_writes = main.op.kind is Kind.MAP or kernel.start_of(main) is not None
    if only_writes and all(access.buffer.home is not None for access in kernel.writes.values()):
        return "update"
    return "backward" if main.origin.backward else "forward"


def describe(program: Program) -> list[KernelInfo]:
    written: set[Tensor] = set()
    described = []
    for index, kernel in enumerate(program.kernels):
        main = _main(kernel)
        loop, nodes = loop_of(kernel), [node for node in kernel.nodes if node.op.kind is not Kind.RESULT]
        inside = [node for inner in all_kernels(loop.partitions[0].program) for node in inner.nodes] if loop else []
        origins = [node.origin for node in (main, *nodes, *inside)]
        described.append(
            KernelInfo(
                name=_name(kernel),
                ops=tuple(node.op.name for node in nodes),
                flops=sum(node.op.flops(node) for node in kernel.nodes),
                shape=_shape(kernel),
                precision=kernel.precision,
                body=() if loop is None else tuple(describe(loop.partitions[0].program)),
                layers=tuple(dict.fromkeys(origin.layer.path for origin in origins if origin.layer.path)),
                sources=tuple(dict.fromkeys(origin.source for origin in origins)),
                phase="setup" if index < program.setup else _phase(kernel, main, written),
            )
        )
        written.update(kernel.writes)
    return described
