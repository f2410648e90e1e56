"""Parameter groups, averages, freezing, accumulation, master weights and partial files."""

from collections import defaultdict

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.operators.test_optimizers import adam, adamw

ROWS = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)


def network():
    sg.seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(3, 4), nn.BatchNormalization(4)), F.tanh, nn.Linear(4, 2))


def moved_by_a_step(model):
    before, x = model.state_dict(), sg.input("x", ROWS.shape)
    loss = F.sum(F.exp(model(x, train=True)))
    sg.compile([x], [], updates=optim.SGD(model.parameters(), 0.1, weight_decay=0.1).minimize(loss))(ROWS)
    return [name for name, value in model.state_dict().items() if not np.array_equal(value, before[name])]


def test_groups_have_their_own_options_and_follow_the_rate(backend):
    a, b = sg.parameter(np.ones(1)), sg.parameter(np.ones(1))
    opt = optim.AdamW([{"params": [a]}, {"params": b, "lr": 0.02, "weight_decay": 0.5, "betas": (0.1, 0.2)}], 0.1)
    step = sg.compile([], [], updates=opt.minimize(F.sum(a * a + b * b)), backend=backend)
    expected, states = [1.0, 1.0], [defaultdict(int), defaultdict(int)]

    def check(first, second):
        step()
        expected[0] = adamw(expected[0], 2 * expected[0], states[0], first)
        expected[1] = adamw(expected[1], 2 * expected[1], states[1], second, 0.5, betas=(0.1, 0.2))
        assert_allclose([a.value[0], b.value[0]], expected, rtol=1e-12)
        assert_allclose([group["lr"] for group in opt.param_groups], [first, second])

    check(0.1, 0.02)
    opt.lr = 0.05
    check(0.05, 0.01)
    opt.param_groups[1]["lr"] = 0.3
    check(0.05, 0.3)


def test_groups_that_make_no_sense_are_refused():
    a = sg.parameter([1.0])
    with pytest.raises(sg.ArgumentError, match="two groups"):
        optim.SGD([{"params": [a]}, {"params": [a]}], 0.1)
    with pytest.raises(sg.ArgumentError, match="betas"):
        optim.SGD([{"params": [a], "betas": (0, 0)}], 0.1)
    with pytest.raises(sg.ArgumentError, match="only 'lr'"):
        optim.SGD([a], 0.1).param_groups[0]["momentum"] = 0.9


def test_moving_average_is_applied_saved_and_undone(backend, tmp_path):
    def built():
        w = sg.parameter([8.0], "w")
        average = optim.MovingAverage([w], 0.75)
        return w, average, sg.compile([], [], updates=average.after({w: w / 2}), backend=backend)

    _, _, first = built()
    first(), first()
    first.save_state(tmp_path / "state")
    w, average, resumed = built()
    resumed.load_state(tmp_path / "state")
    resumed()
    with average.applied():
        assert sg.compile([], w + 0, backend=backend)() == 0.75 * (0.75 * 4 + 0.25 * 2) + 0.25 * 1
    assert w.value == 1


def test_freezing_by_name():
    head, statistics = ["2.W", "2.b"], ["0.1.avg_mean", "0.1.avg_var"]
    assert moved_by_a_step(network().freeze("0")) == statistics + head
    assert moved_by_a_step(network().freeze("0", statistics=True)) == head
    assert moved_by_a_step(network().freeze(statistics=True).unfreeze("*.W")) == ["0.0.W", "2.W"]
    with pytest.raises(sg.ArgumentError, match="'encoder' matches nothing"):
        network().freeze("encoder")


def test_frozen_statistics_are_the_ones_used():
    norm, x = nn.BatchNormalization(3, eps=0).freeze(statistics=True), sg.input("x", ROWS.shape)
    norm.avg_mean.value, norm.avg_var.value = [1, 2, 3], [4, 4, 4]
    assert_allclose(sg.compile([x], norm(x, train=True))(ROWS), (ROWS - [1, 2, 3]) / 2, rtol=1e-6)


def test_saving_only_what_trains(tmp_path):
    tuned, other = network().freeze("0", statistics=True), network()
    moved_by_a_step(tuned)
    tuned.save(tmp_path / "head", trainable_only=True)
    assert sorted(load_file(tmp_path / "head")) == ["2.W", "2.b"]
    with pytest.raises(sg.FormatError, match="missing"):
        other.load(tmp_path / "head")
    other.load(tmp_path / "head", partial=True)
    np.testing.assert_equal(other.state_dict(), tuned.state_dict())


def test_accumulation_takes_the_steps_of_the_whole_batch(backend):
    w, x = sg.parameter(np.ones(3)), sg.input("x", (4, 3), "float64")
    updates = optim.Adam([w], 0.1).minimize(F.mean((x @ w) ** 2), accumulate=3, clip_norm=0.5)
    step, expected, state = sg.compile([x], [], updates=updates, backend=backend), np.ones(3), defaultdict(int)
    rows = ROWS.astype(float)
    for _ in range(3):
        for part in np.split(rows, 3):
            assert_allclose(w.value, expected, rtol=1e-12)
            step(part)
        g = 2 * rows.T @ (rows @ expected) / len(rows)
        expected = adam(expected, g * min(1, 0.5 / np.linalg.norm(g)), state, 0.1)
    assert_allclose(w.value, expected, rtol=1e-12)


def half_precision_step(backend):
    w = sg.parameter(np.ones(2, np.float16), "w")
    return w, sg.compile([], [], updates=optim.Adam([w], 1e-4).minimize(F.sum(w)), backend=backend)


def test_float16_weights_keep_small_steps_and_obey_an_assignment(backend):
    w, step = half_precision_step(backend)
    for _ in range(500):
        step()
    assert_array_equal(w.value, np.float16([0.95, 0.95]))
    w.value = [2, 0.95]
    for _ in range(100):
        step()
    assert_array_equal(w.value, np.float16([1.99, 0.94]))


def test_a_checkpoint_without_master_weights_loads(backend, tmp_path):
    arrays = {"w": np.float16([3, 3]), "adam.lr": np.array(0.5, "float32"), "adam.t": np.array([0])}
    arrays |= {f"w.adam.{slot}": np.zeros(2, "float32") for slot in "mv"}
    save_file(arrays, tmp_path / "old", {"staticgraph.format_version": "1"})
    w, step = half_precision_step(backend)
    step()
    step.load_state(tmp_path / "old")
    step()
    assert_array_equal(w.value, [2.5, 2.5])
