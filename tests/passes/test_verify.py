"""Faults planted in a sound program."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.passes.planning import memory
from staticgraph.passes.verify import verify
from tests.passes.fusing_backend import compile_on
from tests.passes.graph_builder import Case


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


def test_state_that_is_left_with_another_value_is_caught(program):
    with pytest.raises(sg.PlanError, match="another value than its next one"):
        verify(replace(program, updates=dict.fromkeys(program.updates, program.outputs[0][0])))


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


def random_program(seed):
    case = Case(seed)
    return compile_on("fusing", case.inputs, case.outputs, updates=case.updates).plan().program


def clashes(program, ranges):
    """Whether two buffers that are really alive together share a byte."""
    spans = [(program.offsets[b], program.offsets[b] + b.nbytes, *ranges[b]) for b in ranges if b.nbytes]
    return [
        (a, b)
        for a, b in itertools.combinations(spans, 2)
        if a[0] < b[1] and b[0] < a[1] and a[2] < b[3] and b[2] < a[3]
    ]


def test_plans_from_live_ranges_that_end_too_early_are_rejected(monkeypatch):
    rejected = 0
    for program, true_ranges in [(program, memory.live_ranges(program)) for program in map(random_program, range(12))]:
        for buffer, (first, _) in true_ranges.items():
            monkeypatch.setattr(memory, "live_ranges", lambda _, short=true_ranges | {buffer: (first, first)}: short)
            if clashes(placed := memory.plan_memory(program, reuse=True), true_ranges):
                with pytest.raises(sg.PlanError):
                    verify(placed)
                rejected += 1
    assert rejected > 50


@pytest.mark.parametrize("seed", range(12))
def test_a_buffer_moved_onto_a_live_one_is_rejected(seed):
    program, rejected = random_program(seed), 0
    ranges = memory.live_ranges(program)
    for moved, other in itertools.islice(itertools.permutations(ranges, 2), 0, None, 1 + len(ranges) // 4):
        offsets = program.offsets | {moved: program.offsets[other]}
        if clashes(placed := replace(program, offsets=offsets, arena_bytes=2 * program.arena_bytes), ranges):
            with pytest.raises(sg.PlanError):
                verify(placed)
            rejected += 1
    assert rejected


def test_a_hoisted_value_that_only_the_next_call_would_miss_is_caught():
    x, w = sg.input("x", (8, 8)), sg.parameter(np.eye(8, dtype="float32"))
    program = sg.compile([x], (x @ F.exp(w)) @ x, backend="numpy").plan().program
    (hoisted,), (_, result) = program.kernels[0].writes.values(), program.outputs[0]
    with pytest.raises(sg.PlanError, match="after it is overwritten"):
        verify(replace(program, offsets=program.offsets | {result.buffer: program.offsets[hoisted.buffer]}))


def test_a_read_with_other_strides_than_the_write_is_caught(program):
    kernel = program.kernels[products(program)[1]]
    kernel.reads = {node: replace(access, strides=access.strides[::-1]) for node, access in kernel.reads.items()}
    with pytest.raises(sg.PlanError, match="at other places"):
        verify(program)


def test_parts_of_a_concatenation_that_overlap_are_caught():
    x = sg.input("x", (4, 4))
    program = sg.compile([x], F.concat([x @ x, F.exp(x), x.T @ x], 1), backend="numpy").plan().program
    last = program.kernels[-1]
    last.writes = {node: replace(access, offset=access.offset - 1) for node, access in last.writes.items()}
    with pytest.raises(sg.PlanError, match="side by side"):
        verify(program)
