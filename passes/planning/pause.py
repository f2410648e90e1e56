"""Noting what a program hands over at its ``Pause``, and what it needs again afterwards."""

from __future__ import annotations

from dataclasses import replace

from staticgraph.ir.dtypes import UINT8
from staticgraph.ir.program import Access, PausePoint, Program
from staticgraph.ops.leaves import State
from staticgraph.ops.pause import Pause


def with_pause(program: Program) -> Program:
    for index, kernel in enumerate(program.kernels):
        if kernel.anchor is not None and isinstance(kernel.anchor.op, Pause):
            outputs = [kernel.reads[x] for x in kernel.anchor.inputs]
            return replace(program, pause=_point(program, index, outputs))
    return program


def _point(program: Program, index: int, outputs: list[Access]) -> PausePoint:
    inputs = {access.buffer: x for x, access in program.inputs.items()}
    written = [write.buffer for kernel in program.kernels[program.setup : index] for write in kernel.writes.values()]
    reads = [read for kernel in program.kernels[index + 1 :] for read in kernel.reads.values()]
    needed = dict.fromkeys(access.buffer for access in (*reads, *(access for _, access in program.outputs)))
    held = {*inputs, *written}
    kept = [Access(buffer, UINT8, (buffer.nbytes,), (1,)) for buffer in needed if buffer in held]
    # The buffer of an input may go on to hold other values.
    later = [x for buffer, x in inputs.items() if buffer in needed and buffer not in written]
    later += [buffer.home for buffer in needed if buffer.home is not None and isinstance(buffer.home.op, State)]
    later += [variable for buffer, value in program.hoisted.items() if buffer in needed for variable in value.state]
    return PausePoint(index, outputs, program.kernels[index].results, kept, list(dict.fromkeys(later)))
