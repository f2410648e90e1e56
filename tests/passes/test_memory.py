import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.passes.planning import memory
from tests.passes.graph_builder import LARGE_SIZES, Case
from tests.passes.models import batch, residual_network, training_step

PYTHON_OBJECTS = 50_000  # Array headers and the like, which peak_bytes leaves out.


def allocated_during(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_arena_is_close_to_the_live_bytes(backend):
    plan = training_step(residual_network(6), backend).plan(batch=64)
    assert plan.live_bytes <= plan.arena_bytes <= 1.05 * plan.live_bytes
    assert plan.arena_bytes < 30 * 64 * 16**3 * 4  # Four activations for each block, and a few in flight.


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 12), st.integers(0, 6)), min_size=1, max_size=25))
def test_both_placements_keep_live_blocks_apart(drawn):
    blocks = [memory.Block(size * 64, first, first + length) for size, first, length in drawn]
    for offsets in (memory._sweep(blocks), memory._search(blocks, memory.live_profile(blocks))):
        for time in range(20):
            alive = [(offset, b.size) for offset, b in zip(offsets, blocks) if b.first <= time <= b.last]
            cells = [cell for offset, size in alive for cell in range(offset, offset + size, 64)]
            assert len(cells) == len(set(cells))


@pytest.mark.parametrize("optimizer", [optim.Adam, lambda weights: optim.SGD(weights, 0.1, momentum=0.9)])
def test_gradients_are_freed_one_by_one(backend, optimizer):
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(256, 256), F.tanh)))
    x = sg.input("x", (2, 256))
    loss = F.sum(model(x))
    plan = sg.compile(
        [x], loss, updates=optimizer(model.parameters()).minimize(loss), backend=backend, threads=1
    ).plan()
    assert plan.arena_bytes < 4 * 256 * 256 * 4


@pytest.mark.parametrize("in_sequence", [True, False])
def test_the_gradients_of_a_shared_weight_are_added_as_they_come(backend, in_sequence):
    x, w = sg.input("x", (40, 2, 512)), sg.parameter(np.ones((512, 512), "float32"))
    h = x[0]
    for row in x:
        h = F.tanh(h @ w + row) if in_sequence else h + F.tanh(row @ w)
    plan = sg.compile([x], [], updates=optim.SGD([w], 0.1).minimize(F.sum(h)), backend=backend, threads=1).plan()
    assert plan.arena_bytes < 9 * w.nbytes


def test_a_call_on_numpy_allocates_no_more_than_the_plan_says():
    cases = [case for case in map(Case, range(100)) if case.sizes is LARGE_SIZES]
    calls = [(sg.compile(c.inputs, c.outputs, updates=c.updates, backend="numpy"), c.feed(), {}) for c in cases]
    calls.append((training_step(residual_network(1), "numpy"), batch(32), {"batch": 32}))
    for function, arrays, sizes in calls:
        function(*arrays)
        plan = function.plan(**sizes)
        held = plan.arena_bytes + plan.state_bytes + sum(array.nbytes for array in arrays)
        assert held + allocated_during(lambda f=function, a=arrays: f(*a)) <= plan.peak_bytes + PYTHON_OBJECTS


def test_half_the_memory_costs_little_more_work():
    plain = training_step(residual_network(9), "native", 32, threads=2).plan(batch=64)
    limit = plain.peak_bytes // 2
    lean = training_step(residual_network(9), "native", 32, threads=2, memory_limit=limit).plan(batch=64)
    assert lean.peak_bytes <= limit
    assert plain.flops < lean.flops < 1.25 * plain.flops


@pytest.mark.parametrize("target", ["numpy", "fusing"])
def test_recomputing_keeps_dropout_masks_and_updates_statistics_once(target):
    with pytest.raises(sg.MemoryLimitError) as refusal:
        training_step(residual_network(4, dropout=0.3), target, memory_limit=1).plan(batch=4)
    limit = refusal.value.required_bytes
    plain = training_step(residual_network(4, dropout=0.3), target)
    lean = training_step(residual_network(4, dropout=0.3), target, memory_limit=limit)
    plan = lean.plan(batch=4)
    assert plan.peak_bytes <= limit < plain.plan(batch=4).peak_bytes
    assert any(kernel.phase == "recompute" and "scramble" in kernel.ops for kernel in plan.kernels)
    for _ in range(3):
        assert lean(*batch(4)) == plain(*batch(4))
    for name, variable in plain.state.items():
        np.testing.assert_array_equal(lean.state[name].value, variable.value)


def test_every_limit_from_the_required_one_up_is_met(backend):
    model = residual_network(2)
    with pytest.raises(sg.MemoryLimitError, match="can be met") as refusal:
        training_step(model, backend, memory_limit=1000)(*batch(16))
    least, most = refusal.value.required_bytes, training_step(model, backend).plan(batch=16).peak_bytes
    assert least < most
    for limit in np.linspace(least, most, 4).astype(int):
        assert training_step(model, backend, memory_limit=limit).plan(batch=16).peak_bytes <= limit


def test_a_long_unrolled_recurrence_is_recomputed_in_pieces():
    x, w = sg.input("x", (64, 32)), sg.parameter(np.eye(32, dtype="float32"))
    h = x
    for _ in range(150):
        h = F.tanh(h @ w + x)
    gradient = sg.grad(F.sum(h), w)
    limit = sg.compile([x], gradient, backend="numpy").plan().peak_bytes // 2
    assert sg.compile([x], gradient, backend="numpy", memory_limit=limit).plan().peak_bytes <= limit


def test_a_plan_of_terabytes_is_reported_and_refused_without_allocating(backend):
    x = sg.input("x", ("n", 1))
    square = F.tanh(x @ x.T)
    function, column = sg.compile([x], F.sum(square @ square), backend=backend), np.ones((10**6, 1), "float32")

    def plan_and_call():
        plan = function.plan(n=10**6)
        assert plan.arena_bytes >= 4 * 10**12 and " TB" in str(plan) and " TB" in plan.to_html()
        with pytest.raises(sg.MemoryLimitError):
            function(column)

    assert allocated_during(plan_and_call) < 20 * 10**6
