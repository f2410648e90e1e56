"""Whole training steps, run by onnxruntime alone."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests import small_workloads
from tests.onnx_export.runtime import assert_close, session, train


@pytest.mark.parametrize("name", small_workloads.NAMES)
def test_workloads_train_to_the_same_losses(backend, tmp_path, name):
    work = small_workloads.build(name)
    step, batches = work.step(backend=backend), [work.batch(4, seed) for seed in range(3)]
    sg.export_onnx(step, tmp_path / "step.onnx", state="io")
    losses, state = train(session(tmp_path / "step.onnx"), [{"x": x, "t": t} for x, t in batches])
    assert_allclose(np.ravel(losses), [step(*batch) for batch in batches], rtol=1e-4)
    assert {step.state[name] for name in state} == set(step.step.updates)
    for name, value in state.items():
        assert_close(value, step.state[name].value, 1e-3)


@pytest.mark.parametrize("name", small_workloads.NAMES)
def test_workloads_survive_export_and_import(tmp_path, name):
    work = small_workloads.build(name)
    work.step(backend="numpy")(*work.batch())  # So that biases and statistics are not their initial values.
    original = work.inference(backend="numpy")
    sg.export_onnx(original, tmp_path / "model.onnx")
    runtime, module = session(tmp_path / "model.onnx"), sg.import_onnx(tmp_path / "model.onnx")
    imported = sg.compile(module.inputs, module(*module.inputs), backend="numpy")
    for size in (3, 1, 0):
        x, _ = work.batch(size)
        assert_close(runtime.run(None, {"x": x})[0], original(x))
        assert_close(imported(x), original(x))


@pytest.mark.parametrize("rule", [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-2), ("float32", 5e-5), ("float64", 1e-11)])
def test_optimizers_resume_from_the_present_state(tmp_path, rule, dtype, tolerance):
    sg.seed(0)
    model = nn.Sequential(
        *(nn.Linear(6, nobias=True, dtype=dtype), nn.BatchNormalization(6, dtype=dtype), F.tanh),
        *(nn.Dropout(0.3), nn.Linear(2, dtype=dtype)),
    )
    x = sg.input("x", ("batch", 5), dtype)
    loss, opt = F.mean(model(x, train=True) ** 2), rule(model.parameters(), lr=0.01, weight_decay=0.1)
    updates = opt.apply(optim.clip_by_global_norm(sg.grad(loss, model.parameters()), 0.5))
    step = sg.compile([x], loss, updates=updates, backend="numpy")
    first, *batches = (np.random.default_rng(size).normal(size=(size, 5)).astype(dtype) for size in (8, 5, 9, 7))
    step(first)
    sg.export_onnx(step, tmp_path / "step.onnx", state="io")
    losses, state = train(session(tmp_path / "step.onnx"), [{"x": batch} for batch in batches])
    for (got,), batch in zip(losses, batches):
        assert_close(got, step(batch), tolerance)
    assert {"0.W", "1.avg_var", "random"} <= state.keys()
    for name, value in state.items():
        assert_close(value, step.state[name].value, tolerance)


def test_dropout_draws_the_same_masks(backend, tmp_path):
    x = sg.input("x", ("batch", 301))
    y = F.dropout(x, 0.5)
    step = sg.compile([x], [y, sg.grad(y, x), F.dropout(x, 0.75)], backend=backend)
    sg.export_onnx(step, tmp_path / "io.onnx", state="io")
    sg.export_onnx(step, tmp_path / "frozen.onnx", state="frozen")
    ones = np.ones((7, 301), "float32")
    expected = [step(ones) for _ in range(3)]
    assert_array_equal(train(session(tmp_path / "io.onnx"), [{"x": ones}] * 3)[0], expected)
    assert_array_equal(train(session(tmp_path / "frozen.onnx"), [{"x": ones}] * 2)[0], [expected[0]] * 2)


def test_frozen_drops_updates_and_the_state_that_only_they_need(tmp_path):
    work = small_workloads.build("tiny")
    step, (x, t) = work.step(backend="numpy"), work.batch()
    model = sg.export_onnx(step, tmp_path / "step.onnx", state="frozen")
    assert [x.name for x in model.graph.input] == ["x", "t"]
    assert not [tensor.name for tensor in model.graph.initializer if "adam" in tensor.name]
    (loss,) = session(tmp_path / "step.onnx").run(None, {"x": x, "t": t})
    assert_close(loss, step(x, t))


def test_next_values_see_old_values_and_may_be_anything(tmp_path):
    a, b, unread, same = (sg.state(np.float32(value), name) for value, name in enumerate(["a", "b", "unread", "same"]))
    step = sg.compile([], a, updates={a: b, b: a, unread: 7, same: same}, backend="numpy")
    sg.export_onnx(step, tmp_path / "swap.onnx", state="io")
    results, state = train(session(tmp_path / "swap.onnx"), [{}] * 3)
    assert results == [[0], [1], [0]]
    assert state == {"a": 1, "b": 0, "unread": 7, "same": 3}


def test_the_example_learns_the_digits(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["example", "--epochs", "3", "--out", str(tmp_path / "step.onnx")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_on_onnxruntime.py"), run_name="__main__")
    assert float(re.search(r"test accuracy (\S+)", capsys.readouterr().out)[1]) > 0.9
