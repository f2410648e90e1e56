"""Large inputs are read where the caller has them, and large results are written where the caller gets them.

Their places in the arena stay planned, for an array that is not dense and for a profile, and are otherwise untouched.
"""

from __future__ import annotations

import math
from dataclasses import replace

from staticgraph.ir.extents import typical
from staticgraph.ir.program import Buffer, Program
from staticgraph.ir.tensor import Several
from staticgraph.ops.pause import Pause

LEAST_BYTES = 16 << 10  # Below it, a copy costs less than an array that starts on a cache line.


def with_inputs_apart(program: Program) -> Program:
    """What a kernel with a single result writes over an input gets a buffer of its own, at the same offset."""
    inputs, offsets = {access.buffer for access in program.inputs.values()}, dict(program.offsets)
    later: dict[Buffer, Buffer] = {}
    kernels = []
    for kernel in program.kernels:
        reads = {
            x: replace(read, buffer=later[read.buffer]) for x, read in kernel.reads.items() if read.buffer in later
        }
        for old in inputs.intersection(write.buffer for write in kernel.writes.values()):
            inputs.remove(old)
            if kernel.anchor is None or not isinstance(kernel.anchor.op, Several):
                later[old] = Buffer(old.nbytes)
                offsets[later[old]] = offsets[old]
        writes = {x: replace(own, buffer=later[own.buffer]) for x, own in kernel.writes.items() if own.buffer in later}
        kernels.append(
            replace(kernel, reads=kernel.reads | reads, writes=kernel.writes | writes) if reads or writes else kernel
        )
    outputs = [(x, replace(access, buffer=later.get(access.buffer, access.buffer))) for x, access in program.outputs]
    return replace(program, kernels=kernels, outputs=outputs, offsets=offsets) if later else program


def _held_by_pause(program: Program) -> set[Buffer]:
    """What is handed over, the results that exist by then, and the inputs that may change before they are read."""
    if program.pause is None:
        return set()
    *earlier, pause = program.kernels[: program.pause.kernel + 1]
    assert pause.anchor is not None and isinstance(pause.anchor.op, Pause)
    unchanging, later = pause.anchor.op.unchanging, program.pause.read_later
    changing = [access for x, access in program.inputs.items() if x.name not in unchanging and x in later]
    written = [write for kernel in earlier for write in kernel.writes.values()]
    return {*pause.buffers(), *(access.buffer for access in (*changing, *written))}


def lendable(program: Program) -> dict[Buffer, int]:
    """The buffers that the caller's arrays can stand in for, each with its place among the inputs and then outputs."""
    accesses = [*program.inputs.values(), *(access for _, access in program.outputs)]
    large = {
        access.buffer: place
        for place, access in reversed(list(enumerate(accesses)))
        if typical(access.buffer.nbytes) >= LEAST_BYTES
        and access.buffer.nbytes == math.prod(access.shape) * access.dtype.itemsize
    }
    if not large or sum(kernel.on_host for kernel in program.kernels) > (program.pause is not None):
        return {}
    written = {write.buffer for kernel in program.kernels for write in kernel.writes.values()}
    in_arena = {buffer for kernel in program.kernels[: program.setup] for buffer in kernel.buffers()}
    in_arena |= _held_by_pause(program)
    returned = [access.buffer for _, access in program.outputs]
    return {
        buffer: place
        for buffer, place in large.items()
        if buffer.home is None
        and buffer not in in_arena
        and (
            buffer not in written and buffer not in returned
            if place < len(program.inputs)
            else returned.count(buffer) == 1
        )
    }
