"""A function that is built again finds its plans in the cache."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from tests.sizes.graphs import SizedCase
from tests.sizes.models import count_work, encoder, words

pytestmark = pytest.mark.keeps_plans
SIZES = [(2, 9), (2, 10), (3, 30), (2, 9)]


def results(function):
    return [function(words(*size)).tobytes() for size in SIZES] + [x.value.tobytes() for x in function.state.values()]


@pytest.mark.parametrize("trains", [False, True])
def test_it_neither_plans_nor_prints_and_gives_the_same_bits(trains, monkeypatch):
    first = encoder(trains)
    wanted, work = results(first), count_work(monkeypatch)
    again = encoder(trains)
    assert results(again) == wanted and not work
    with pytest.raises(sg.BoundsError, match="50 is out of range"):
        again(np.full((2, 11), 50))
    assert str(again.plan(batch=2, time=10)) == str(first.plan(batch=2, time=10))
    assert len(again.profile(words(2, 10)).seconds) == len(first.plan(batch=2, time=10).kernels)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_graph_gives_the_same_bits(seed, monkeypatch):
    def run():
        case = SizedCase(seed)
        function = sg.compile(case.inputs, case.outputs, updates=case.updates, backend="native", threads=2)
        sizes = {name: case.highest[name] for name in function.step.size_names}
        return [y.tobytes() for _ in range(3) for y in function(*case.feed(case.sizes(sizes, sizes)))]

    wanted, work = run(), count_work(monkeypatch)
    assert run() == wanted and not work


def test_prepare_plans_only_what_it_reports(monkeypatch):
    peak = encoder().prepare(batch=(1, 2), time=(5, 20)).peak_bytes
    work = count_work(monkeypatch)
    assert encoder().prepare(batch=(1, 2), time=(5, 20)).peak_bytes == peak
    assert work == {"plans": 1}


def test_cached_plans_follow_new_weights():
    results(encoder())
    function, oracle = encoder(), encoder(backend="numpy", optimize=False)
    for scale, size in zip((0.5, -1, 3, 1), SIZES):
        for name, variable in function.state.items():
            variable.value = oracle.state[name].value = variable.value * scale
        np.testing.assert_allclose(function(words(*size)), oracle(words(*size)), atol=1e-4)


@pytest.mark.parametrize("change", [{"rate": 0.2}, {"threads": 1}, {"memory_limit": 10**9}, {"optimize": False}])
def test_another_constant_or_option_has_other_plans(change, monkeypatch):
    encoder(True)(words(2, 9))
    work = count_work(monkeypatch)
    encoder(True, **change)(words(2, 9))
    assert work["plans"] == 1


def test_large_constants_tell_graphs_apart_and_stay_out_of_the_cache(monkeypatch):
    x, table = sg.input("x", ("rows",), "int32"), np.zeros(600_000, "f4")
    work = count_work(monkeypatch)
    for last in (1, 2, 1):
        table[-1] = last
        assert sg.compile([x], F.identity(table)[x] + 1, backend="native")([599_999]) == last + 1
    assert work["plans"] == 2


def test_a_damaged_entry_is_planned_again(monkeypatch, tmp_path):
    monkeypatch.setenv("STATICGRAPH_CACHE", str(tmp_path))
    x = sg.input("x", ("rows",))
    sg.compile([x], x * 3, backend="native")(np.ones(5))
    (entry,) = (path for path in tmp_path.glob("*.bin") if b"RangePlan" in path.read_bytes())
    entry.write_bytes(entry.read_bytes()[:-20])
    assert sg.compile([x], x * 3, backend="native")(np.ones(5)).tolist() == [3] * 5
