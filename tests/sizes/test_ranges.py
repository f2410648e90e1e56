"""What a function does for new sizes, and what ``prepare`` does ahead."""

import itertools
import tracemalloc

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.backends.native.executable import NativeExecutable
from tests.sizes.models import count_work, encoder, words


@pytest.mark.parametrize("trains", [False, True])
def test_no_call_within_prepared_ranges_plans_compiles_or_allocates(backend, trains, monkeypatch):
    function, oracle = encoder(trains, backend=backend), encoder(trains, backend="numpy", optimize=False)
    plan = function.prepare(batch=(1, 3), time=(3, 11))
    sizes = list(itertools.product(range(1, 4), range(3, 12)))
    wanted = [oracle(words(*size)) for size in sizes]
    work, arena = count_work(monkeypatch), function._backend.executor.arena
    for size, y in zip(sizes, wanted):
        np.testing.assert_allclose(function(words(*size)), y, atol=1e-4)
        assert function.plan(batch=size[0], time=size[1]).peak_bytes <= plan.peak_bytes
    assert not work and function._backend.executor.arena is arena


def test_many_calls_with_one_size_never_wait_for_the_compiler(monkeypatch):
    function = encoder()
    function(words(2, 9)), function(words(2, 10))
    work = count_work(monkeypatch)
    for _ in range(300):
        function(words(2, 11))
    assert not work


def test_a_convolutional_step_with_free_height_and_width_has_one_plan_for_a_range(backend, monkeypatch):
    x = sg.input("x", ("batch", 3, "height", "width"))
    model = nn.Sequential(nn.Convolution2D(3, 8, 3, 2, 1), nn.BatchNormalization(8), nn.Convolution2D(8, 8, 3, 1, 1))
    loss = F.mean(F.max_pooling_2d(model(x), 2))
    step = sg.compile([x], loss, updates=optim.Adam(model.parameters()).minimize(loss), backend=backend)
    work = count_work(monkeypatch)
    for batch, height, width in ((5, 17, 32), (8, 32, 17), (6, 23, 24)):
        assert step.plan(batch=batch, height=height, width=width).sizes["height"] == height
    assert work["plans"] == 1


def test_weights_are_packed_once_for_all_sizes_and_again_when_they_change(monkeypatch):
    function, oracle, setups = encoder(), encoder(backend="numpy", optimize=False), []
    function.prepare(batch=(1, 2), time=(5, 40))
    run_kernels = NativeExecutable.run_kernels
    monkeypatch.setattr(NativeExecutable, "run_kernels", lambda *args: setups.append(run_kernels(*args)))
    sizes = [(1, 5), (2, 40), (1, 6), (2, 17), (1, 5)]
    for size in sizes:
        function(words(*size))
    assert not setups
    for name, variable in function.state.items():
        variable.value = oracle.state[name].value = variable.value * 0.5
    for size in sizes:
        np.testing.assert_allclose(function(words(*size)), oracle(words(*size)), atol=1e-5)
    assert 0 < len(setups) <= 2 * function.plan(batch=1, time=5).program.setup


def test_the_bits_of_a_size_do_not_depend_on_the_sizes_before():
    alone, later = encoder(), encoder()
    for size in ((4, 32), (3, 17), (1, 2)):
        later(words(*size))
    assert alone(words(3, 21)).tobytes() == later(words(3, 21)).tobytes()


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_thousands_of_sizes_leave_the_memory_flat(backend):
    x = sg.input("x", ("rows", "columns"))
    function = sg.compile([x], F.sum(x), backend=backend)
    function.prepare(rows=(33, 128), columns=(33, 128))
    ones, held = np.ones((128, 128), "f4"), np.zeros(40)
    tracemalloc.start()
    try:
        for rows in range(33, 73):
            for columns in range(33, 129):
                assert function(ones[:rows, :columns]) == rows * columns
            held[rows - 33] = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert max(held[20:]) < 1.1 * max(held[:20])


def test_prepare_passes_over_sizes_that_the_graph_refuses(backend):
    x = sg.input("x", ("rows",))
    function = sg.compile([x], F.sum(x.reshape(-1, 4), 0), backend=backend)
    assert function.prepare(rows=(3, 18)).sizes == {"rows": 16}
    with pytest.raises(sg.ShapeError):
        function(np.ones(6))
    with pytest.raises(sg.ShapeError):
        function.prepare(rows=(5, 7))


@pytest.mark.parametrize("given", [{}, {"time": (4, 3)}, {"time": -1}, {"time": (1, 2, 3)}, {"time": 2.0}, {"t": 2}])
def test_prepare_refuses_what_is_no_range(given):
    with pytest.raises(sg.ShapeError, match="prepare: got"):
        encoder().prepare(batch=1, **given)


def test_ranges_that_need_too_many_plans_are_refused_at_once(monkeypatch):
    work = count_work(monkeypatch)
    with pytest.raises(sg.ArgumentError, match="more than 2000 plans"):
        encoder().prepare(batch=(1, 2**50), time=(1, 2**50))
    assert not work


def test_the_lengths_of_a_loop_share_wide_ranges(monkeypatch):
    x = sg.input("x", ("time", 4))
    total, _ = sg.scan(lambda carry, row: (F.tanh(carry) + row, None), F.zeros((4,)), x)
    function, work = sg.compile([x], total, backend="native"), count_work(monkeypatch)
    for time in 3, 32, 33, 100, 512:
        array, expected = np.random.default_rng(time).normal(size=(time, 4)).astype("f4"), 0
        for row in array:
            expected = np.tanh(expected) + row
        np.testing.assert_allclose(function(array), expected, atol=1e-5)
    assert work["plans"] == 2
