"""Faults planted in a sound program."""

from dataclasses import replace

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.passes.verify import verify


@pytest.fixture
def program():
    x, w = sg.input("x", (8, 8)), sg.parameter(np.eye(8, dtype="float32"))
    rows = sg.input("rows", (4,), "int32")
    h = F.tanh(x @ w)
    y = (h @ w) @ h
    program = sg.compile([x, rows], [y, x[rows]], updates={w: w - y}, backend="numpy").plan().program
    verify(program)
    return program


def products(program):
    return [index for index, kernel in enumerate(program.kernels) if kernel.anchor is not None]


def test_an_overlap_is_caught(program):
    kernel = program.kernels[products(program)[-1]]
    (write,), read = kernel.writes.values(), next(iter(kernel.reads.values()))
    offsets = program.offsets | {write.buffer: program.offsets[read.buffer] + 64}
    with pytest.raises(sg.PlanError, match="overlap"):
        verify(replace(program, offsets=offsets, arena_bytes=program.arena_bytes + 4096))


def test_a_read_before_its_write_is_caught(program):
    kernels, (_, second, third) = list(program.kernels), products(program)
    kernels[second], kernels[third] = kernels[third], kernels[second]
    with pytest.raises(sg.PlanError, match="before it is written"):
        verify(replace(program, kernels=kernels))


def test_a_read_of_state_after_its_update_is_caught(program):
    late = replace(program.kernels[products(program)[1]])
    with pytest.raises(sg.PlanError, match="after it is overwritten"):
        verify(replace(program, kernels=[*program.kernels, late]))


def test_an_index_check_after_an_update_is_caught(program):
    check = next(k for k in program.kernels if any(node.op.name == "check_index" for node in k.nodes))
    check = replace(check, reads={}, writes={})
    with pytest.raises(sg.PlanError, match="refuse the call after state was written"):
        verify(replace(program, kernels=[*program.kernels, check]))


def test_a_product_written_over_its_operand_is_caught(program):
    kernel = program.kernels[products(program)[-1]]
    kernel.writes = {kernel.anchor: next(iter(kernel.reads.values()))}
    with pytest.raises(sg.PlanError, match="while it still needs it"):
        verify(program)


def test_an_access_outside_its_buffer_is_caught(program):
    kernel = program.kernels[products(program)[0]]
    kernel.reads = {node: replace(access, offset=1) for node, access in kernel.reads.items()}
    with pytest.raises(sg.PlanError, match="outside its buffer"):
        verify(program)


def test_a_buffer_outside_the_arena_is_caught(program):
    with pytest.raises(sg.PlanError, match="outside the arena"):
        verify(replace(program, arena_bytes=program.arena_bytes - 64))
