"""New sizes share general code, which gives the bits of code that was compiled for them."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.backends.native import library
from tests import small_workloads
from tests.passes.graph_builder import Case


def tagger():
    sg.seed(0)
    words, tags = (sg.input(name, ("batch", "time"), "int32") for name in ("words", "tags"))
    lengths = sg.input("lengths", ("batch",), "int32")
    layers = nn.Sequential(nn.EmbedID(5000, 24), nn.LSTM(24, 40, bidirectional=True), nn.Linear(9))
    h = layers[1](layers[0](words), lengths=lengths)[0]
    loss = F.softmax_cross_entropy(layers[2](h.reshape(-1, 80)), tags.reshape(-1))
    updates = optim.Adam(layers.parameters()).minimize(loss)
    return sg.compile([words, tags, lengths], loss, updates=updates, backend="native", threads=2)


def sentences(rng, batch, time):
    return rng.integers(0, 5000, (batch, time)), rng.integers(0, 9, (batch, time)), rng.integers(1, time + 1, batch)


def bits(function):
    return [variable.value.tobytes() for variable in function.state.values()]


def test_new_batches_and_lengths_seldom_need_new_code(monkeypatch):
    """It counts what is new to this function, so what other tests have cached does not matter."""
    step, rng, seen, new = tagger(), np.random.default_rng(0), set(), []
    load = library.load

    def counting(units, toolchain):
        new.append(not seen.issuperset(units))
        seen.update(units)
        return load(units, toolchain)

    monkeypatch.setattr(library, "load", counting)
    for _ in range(43):
        step(*sentences(rng, rng.integers(2, 33), rng.integers(5, 126)))
    assert len(new) > 5 and sum(new[3:]) <= 3


def test_the_second_size_is_the_last_that_needs_the_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("STATICGRAPH_CACHE", str(tmp_path))
    x = sg.input("x", ("rows", "columns"))
    function = sg.compile([x], F.arange(x.shape[1], dtype="f4") + F.log(abs(x) + 1), backend="native", threads=1)

    def call(columns):
        np.testing.assert_allclose(function(np.ones((9, columns))), np.log(2) + np.zeros((9, 1)) + range(columns), 1e-6)
        return function._backend.compiler.compilations

    assert [call(columns) for columns in (1001, 1002, 1003, 2004, 1001)] == [1, 2, 2, 2, 2]


def test_a_recurrent_step_has_the_same_bits_in_general_code():
    steps, rng = [tagger(), tagger()], np.random.default_rng(0)
    steps[1]._plans.sizes_vary = True
    batch = sentences(rng, 7, 33)
    assert steps[0](*batch) == steps[1](*batch) and bits(steps[0]) == bits(steps[1])


@pytest.mark.parametrize("name", ["lenet", "resnet20", "grouped", "sru"])
def test_a_workload_has_the_same_bits_in_general_code(name):
    results = []
    for general in (False, True):
        work = small_workloads.build(name)
        step = work.step(backend="native")
        step._plans.sizes_vary = general
        results.append([step(*work.batch(5)), *bits(step)])
    assert results[0] == results[1]


@pytest.mark.parametrize("seed", range(10))
def test_a_random_graph_has_the_same_bits_in_general_code(seed):
    results = []
    for general in (False, True):
        case = Case(seed)
        function = sg.compile(case.inputs, case.outputs, updates=case.updates, backend="native", threads=1 + seed % 3)
        function._plans.sizes_vary = general
        results.append([*(y.tobytes() for y in function(*case.feed())), *bits(function)])
    assert results[0] == results[1]
