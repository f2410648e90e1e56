"""The gradient of many slices costs about what the slices do."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import staticgraph as sg
import staticgraph.functions as F

STEPS = 200
SLICINGS = {
    "all but the last step": [np.s_[:, t : t + 1] for t in range(STEPS - 1)],
    "forwards and backwards": [np.s_[:, t : t + 1] for t in [*range(STEPS), *reversed(range(STEPS))]],
    "overlapping windows": [np.s_[:, t : t + 3] for t in range(STEPS - 2)],
    "every other step, from the end": [np.s_[:, -t] for t in range(1, STEPS, 2)],
    "interleaved": [np.s_[:, t::100] for t in range(100)],
    "tiles": [np.s_[i : i + 4, t : t + 10] for i in range(0, 32, 4) for t in range(0, STEPS, 10)],
}


def expected_slope(values, parts):
    slope = np.zeros_like(values)
    for part in parts:
        slope[part] += 1 - np.tanh(values[part]) ** 2
    return slope


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("slicing", SLICINGS)
def test_gradient_of_many_slices_costs_in_proportion_to_the_slices(slicing, named):
    values, parts = np.random.default_rng(0).normal(size=(32, STEPS, 32)).astype("f4"), SLICINGS[slicing]
    x, sizes = sg.input("x", (32, "time" if named else STEPS, 32)), {"time": STEPS} if named else {}
    slope = sg.compile([x], sg.grad(sum(F.sum(F.tanh(x[part])) for part in parts), x))
    assert slope.plan(**sizes).peak_bytes <= 16 * values.nbytes
    assert slope.plan(**sizes).flops <= 50 * values.size
    np.testing.assert_allclose(slope(values), expected_slope(values, parts), atol=1e-5)


def test_slices_of_a_view_that_each_step_builds_again():
    x = sg.input("x", (32, STEPS))
    slope = sg.compile([x], sg.grad(sum(F.sum(F.tanh(x.T[t])) for t in range(STEPS)), x), backend="numpy")
    assert slope.plan().flops <= 50 * x.size
    np.testing.assert_allclose(slope(np.ones(x.shape)), 1 - np.tanh(1) ** 2, rtol=1e-6)


def test_a_second_direction_of_an_unrolled_rnn_about_doubles_the_memory():
    def arena(orders):
        x, w, loss = sg.input("x", (16, 300, 32)), sg.parameter(np.eye(32, dtype="f4")), 0
        for order in orders:
            h = x[:, order[0]]
            for t in order[1:]:
                h = F.tanh(h @ w + x[:, t])
            loss += F.sum(h)
        return sg.compile([x], sg.grad(loss, [x, w])).plan().arena_bytes

    assert arena([range(300), range(299, -1, -1)]) < 2.5 * arena([range(300)])


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.slices(size) | st.integers(0, size - 1) for size in (7, 5)]), min_size=2, max_size=9))
def test_any_slices_to_second_order(parts):
    values = np.random.default_rng(0).normal(size=(7, 5))
    x = sg.input("x", values.shape, "float64")
    slope = sg.grad(sum(F.sum(F.tanh(x[part])) for part in parts), x)
    first, second = sg.compile([x], [slope, sg.grad(slope, x)], backend="numpy")(values)
    np.testing.assert_allclose(first, expected_slope(values, parts), atol=1e-12)
    np.testing.assert_allclose(second, -2 * np.tanh(values) * expected_slope(values, parts), atol=1e-12)
