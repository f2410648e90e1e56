"""An independent check of a finished program. It always runs."""

from __future__ import annotations

import bisect
from collections import defaultdict

from staticgraph.errors import PlanError
from staticgraph.ir.program import Access, Buffer, Kernel, Program, sources
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ir.variable import ALIGNMENT
from staticgraph.ops.indexing import CheckIndex


def verify(program: Program) -> None:
    """Every access stays in its buffer and finds the value that it expects, and no live buffers overlap."""
    _check_values(program)
    _check_overlaps(program)


def _check_bounds(node: Tensor, access: Access) -> None:
    reach = [stride * (size - 1) for size, stride in zip(access.shape, access.strides, strict=True)]
    low, high = access.offset + sum(min(0, r) for r in reach), access.offset + sum(max(0, r) for r in reach)
    if 0 not in access.shape and (low < 0 or (high + 1) * access.dtype.itemsize > access.buffer.nbytes):
        raise PlanError(f"{node!r} reaches outside its buffer of {access.buffer.nbytes} bytes")


def _may_refuse(kernel: Kernel) -> bool:
    return any(node.op.kind is Kind.HOST or isinstance(node.op, CheckIndex) for node in kernel.nodes)


def _check_in_place(index: int, kernel: Kernel, write: Access) -> None:
    """A kernel may overwrite what it reads only element for element."""
    for x, read in kernel.reads.items():
        if read.buffer is write.buffer:
            gathers = (node for node in kernel.nodes if node not in kernel.body or node.op.kind is Kind.GATHER)
            if read != write or write.shape != kernel.shape or any(x in node.inputs for node in gathers):
                raise PlanError(f"kernel {index} overwrites {x!r} while it still needs it")


def _check_values(program: Program) -> None:
    held: dict[Buffer, set[Tensor]] = {access.buffer: {node} for node, access in program.inputs.items()}
    filled: dict[Buffer, int] = {}  # Bytes. A write to a full buffer replaces what it held.
    state_written = False

    def check(node: Tensor, access: Access, reader: str) -> None:
        _check_bounds(node, access)
        if not held.get(access.buffer, {access.buffer.home}).issuperset(sources(node)):
            raise PlanError(f"{reader} reads {node!r} before it is written, or after it is overwritten")

    for index, kernel in enumerate(program.kernels):
        for node, access in kernel.reads.items():
            check(node, access, f"kernel {index}")
        for node, access in kernel.writes.items():
            _check_bounds(node, access)
            buffer = access.buffer
            if filled.get(buffer, buffer.nbytes) >= buffer.nbytes:
                held[buffer], filled[buffer] = set(), 0
                _check_in_place(index, kernel, access)
            held[buffer].add(node)
            filled[buffer] += node.nbytes
            if buffer.home is not None:
                state_written = True
                if program.updates.get(buffer.home) is not node:
                    raise PlanError(f"kernel {index} writes {node!r} over {buffer.home!r}, which is not its next value")
        if state_written and _may_refuse(kernel):
            raise PlanError(f"kernel {index} can refuse the call after state was written")
    for node, access in program.outputs:
        check(node, access, "the caller")
    if missed := program.updates.keys() - {buffer.home for buffer in held}:
        raise PlanError(f"{len(missed)} of the updates are never written")


def _check_overlaps(program: Program) -> None:
    events: dict[tuple[int, bool], list[tuple[int, int]]] = defaultdict(list)
    for buffer, (first, last) in program.lifetimes.items():
        start = program.offsets[buffer]
        if start < 0 or start % ALIGNMENT or start + buffer.nbytes > program.arena_bytes:
            raise PlanError(f"a buffer at offset {start} is misaligned, or outside the arena")
        if buffer.nbytes:
            events[first, False].append((start, start + buffer.nbytes))
            events[last, True].append((start, start + buffer.nbytes))
    live: list[tuple[int, int]] = []
    for (index, ends), spans in sorted(events.items()):
        for span in spans:
            place = bisect.bisect_left(live, span)
            if ends:
                del live[place]
                continue
            for other in live[max(0, place - 1) : place + 1]:
                if other[0] < span[1] and span[0] < other[1]:
                    raise PlanError(f"bytes {span} and {other} of the arena overlap during kernel {index}")
            live.insert(place, span)
