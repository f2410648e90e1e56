"""Updates that only some calls take, and loops that work in the state's own memory."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim

SEEDS = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "12"))


def training(accumulate, clip_norm=None, **options):
    sg.seed(0)
    x, t = sg.input("x", (8, 200)), sg.input("t", (8,), "int32")
    model = nn.Sequential(nn.Linear(200), F.relu, nn.Linear(200), F.relu, nn.Linear(5))
    loss = F.softmax_cross_entropy(model(x), t)
    updates = optim.Adam(model.parameters()).minimize(loss, accumulate=accumulate, clip_norm=clip_norm)
    return sg.compile([x, t], loss, updates=updates, backend="native", threads=1, **options)


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_only_the_branch_touches_the_moments_and_writes_the_weights(clip_norm):
    *others, branch = training(4, clip_norm).plan().program.kernels
    assert branch.anchor.op.name == "cond"
    read = {access.buffer.home for kernel in others for access in kernel.reads.values()}
    written = {access.buffer.home for kernel in others for access in kernel.writes.values()}
    assert {state.role for state in written - {None}} <= {"adam.pending", "adam.calls"}
    assert not {"adam.m", "adam.v"} & {getattr(state, "role", None) for state in read}
    for value, write in branch.writes.items():  # So nothing is copied into the loop, or out of it.
        assert write.buffer.home is not None and branch.reads[branch.start_of(value)].buffer is write.buffer


def test_accumulation_stores_no_gradient_beside_its_sums():
    assert training(4).plan().arena_bytes < 200 * 200 * 4


@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_the_branch_gives_the_bits_of_a_selection(clip_norm):
    """Under check_numerics, no update is moved into a loop."""
    steps, rng = [training(3, clip_norm), training(3, clip_norm, check_numerics=True)], np.random.default_rng(0)
    for _ in range(7):
        x, t = rng.normal(size=(8, 200)), rng.integers(5, size=8)
        assert_array_equal(*(step(x, t) for step in steps))
        with pytest.raises(sg.Error, match="5"):
            steps[0](x, np.full(8, 5))
        for name, variable in steps[0].state.items():
            assert_array_equal(variable.value, steps[1].state[name].value, name)


def random_step(seed, **options):
    """Next values that a flag, a branch or a scan gives, which read each other and whose parts may be outputs."""
    rng = np.random.default_rng(seed)
    x, flags, row = sg.input("x", (5, 5)), sg.input("flags", (2,), "bool"), sg.input("row", (1,), "int32")
    states = [sg.state(rng.normal(size=(5, 5)).astype("f4")) for _ in range(4)]
    values, conditions, updates = list(states), [flags[0], flags[1]], {}

    def pick():
        return values[rng.integers(len(values))]

    for state in states:
        start = [state, state, state + F.tanh(x @ pick()), pick(), pick().T][rng.integers(5)]
        other, flag = [pick(), start, pick().T, F.sum(pick())][rng.integers(4)], conditions[int(rng.random() < 0.2)]

        def advance(h, other=other):
            return F.tanh(h * 0.5 + other)

        if (kind := rng.random()) < 0.7:
            updates[state] = F.where(flag, advance(start), start)
        elif kind < 0.85:
            updates[state] = sg.cond(flag, advance, F.negative, start)
        else:
            updates[state] = sg.scan(lambda h, _: (advance(h), None), start, length=3)[0]
        values += [start, updates[state]] if rng.random() < 0.3 else [start]
    outputs = [[pick(), F.sum(pick() @ pick()), pick()[row]][rng.integers(3)] for _ in range(rng.integers(3))]
    return sg.compile([x, flags, row], outputs, updates=updates, **options), states


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_choices_agree_with_the_oracle(seed):
    step, states = random_step(seed, backend="native")
    oracle, expected = random_step(seed, backend="numpy", optimize=False)
    x = np.random.default_rng(seed).normal(size=(5, 5)).astype("f4")
    for flags in ([False, True], [True, True], [False, False], [True, False]):
        got = [*step(x, flags, [2]), *(state.value for state in states)]
        wanted = [*oracle(x, flags, [2]), *(state.value for state in expected)]
        for own, right in zip(got, wanted, strict=True):
            assert_allclose(own, right, rtol=1e-4, atol=1e-4)
