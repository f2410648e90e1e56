"""Lookups that a scatter makes itself. STATICGRAPH_TEST_EXAMPLES sets the number of shapes for a longer run."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.forms.scatter import scatter_rows
from tests.native.test_algorithms import EXAMPLES, seeds, thread_counts
from tests.operators.checks import normal


def added(rows, target, messages):
    sums = np.zeros((rows, *messages.shape[1:]))
    np.add.at(sums, target, messages)
    return sums


@settings(max_examples=EXAMPLES, deadline=None, derandomize=True, database=None)
@example(2, 2, False, 0, 2)
@given(st.sampled_from([1, 3, 40]), st.sampled_from([1, 2, 7, 64, 300]), st.booleans(), seeds, thread_counts)
def test_weighted_messages_and_their_gradients(heads, width, transposed, seed, threads):
    rng, nodes = np.random.default_rng(seed), 23
    given = sg.input("x", (width, heads, nodes) if transposed else (nodes, heads, width))
    edges, weights = sg.input("edges", (2, "count"), "int32"), sg.input("weights", ("count", heads, 1))
    x = F.transpose(given) if transposed else given
    y = F.scatter_add(np.zeros(x.shape, "f4"), edges[1], x[edges[0]] * weights)
    outputs = [y, *sg.grad(y, [x, weights], x)]
    function = sg.compile([given, edges, weights], outputs, backend="native", threads=threads)
    for count in (50, 61, 1, 0):
        data, (source, target) = rng.standard_normal(x.shape, "f4"), rng.integers(nodes, size=(2, count))
        factors = rng.standard_normal((count, heads, 1), "f4")
        wanted = [
            added(nodes, target, data[source] * factors),
            added(nodes, source, data[target] * factors),
            np.sum(data[source] * data[target], 2, keepdims=True),
        ]
        for got, each in zip(function(data.T if transposed else data, [source, target], factors), wanted):
            assert_allclose(got, each, rtol=1e-5, atol=1e-4)


def test_messages_take_no_memory_in_either_pass():
    x, edges, weights = sg.input("x", (100, 256)), sg.input("edges", (2, 10_000), "int32"), sg.input("w", (10_000, 1))
    loss = F.sum(F.tanh(F.scatter_add(x, edges[1], x[edges[0]] * weights)))
    plan = sg.compile([x, edges, weights], sg.grad(loss, [x, weights]), backend="native").plan()
    assert plan.arena_bytes < 10_000 * 256 * 4 / 5


def test_a_table_that_sends_to_itself_is_read_before_it_is_written():
    data, (source, target) = normal(300, 300), np.random.default_rng(0).integers(300, size=(2, 300))
    x = sg.state(data)
    sg.compile([], [], updates={x: F.scatter_add(x, target, x[source] * x)}, backend="native")()
    assert_allclose(x.value, data + added(300, target, data[source] * data), atol=1e-5)


@pytest.mark.parametrize(("function", "width"), [("maximum", 5), ("minimum", 20)])
def test_extremes(function, width, backend):
    data, (source, target) = normal(9, width), np.random.default_rng(0).integers(8, size=(2, 30))
    data[2, :3] = np.nan, np.inf, -np.inf
    x, rows = sg.input("x", data.shape), sg.input("rows", ("count",), "int64")
    y, wanted = scatter_rows(x, rows, x[source][: rows.shape[0]], function), data.copy()
    with np.errstate(invalid="ignore"):
        getattr(np, function).at(wanted, target, data[source])
    compiled = sg.compile([x, rows], y, backend=backend)
    assert_array_equal(compiled(data, target), wanted)
    assert_array_equal(compiled(data, target[:0]), data)
