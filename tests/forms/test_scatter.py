"""Scatters with each reduction, against a loop over the updates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
from staticgraph.forms.scatter import scatter_rows
from tests.onnx_export.runtime import assert_exports

FOLDS = {
    "add": np.sum,
    "mean": np.mean,
    "multiply": np.prod,
    "maximum": np.max,
    "minimum": np.min,
    "last": lambda values, axis: values[-1],
}
every_reduction = pytest.mark.parametrize("reduction", FOLDS)


def by_loop(x, rows, updates, reduction, with_old):
    y = x.copy()
    for row in set(rows):
        y[row] = FOLDS[reduction](np.array([x[row]] * with_old + list(updates[rows == row])), axis=0)
    return y


def placeholders(count="n"):
    return sg.input("x", (5, 2), "float64"), sg.input("rows", (count,), "int64"), sg.input("u", (count, 2), "float64")


def drawn(count, seed=0):
    rng = np.random.default_rng([seed, count])
    return rng.normal(size=(5, 2)), rng.choice([0, 2, 2, 2, 3], count), rng.normal(size=(count, 2))


@every_reduction
def test_any_number_of_updates(reduction, backend):
    inputs = placeholders()
    function = sg.compile(inputs, [scatter_rows(*inputs, reduction, old) for old in (False, True)], backend=backend)
    for count in (0, 1, 2, 3, 17, 70) if backend == "numpy" else (0, 17):
        for with_old, got in enumerate(function(*drawn(count))):
            assert_allclose(got, by_loop(*drawn(count), reduction, with_old))


@every_reduction
def test_two_derivatives(reduction):
    x, rows, updates = drawn(9)

    def both(x, updates):
        return [scatter_rows(x, sg.constant(rows), updates, reduction, with_old) for with_old in (False, True)]

    sg.check_gradients(both, [x, updates], order=2, backend="numpy")


@every_reduction
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_value_reaches_no_other_row(reduction, bad):
    inputs, (x, rows, updates) = placeholders(9), drawn(9)
    y = scatter_rows(*inputs, reduction)
    function = sg.compile(inputs, [y, sg.grad(y, inputs[2])], backend="numpy")
    spoiled = np.where(rows[:, None] == 2, bad, updates)
    with np.errstate(all="ignore"):
        got, gradient = function(x, rows, spoiled)
        assert_allclose(got, by_loop(x, rows, spoiled, reduction, True))
    assert_array_equal(gradient[rows != 2], function(x, rows, updates)[1][rows != 2])


def test_ties_share_the_gradient_also_under_vmap():
    x, updates = sg.constant([[1.0, 0.0], [0.0, 7.0]]), sg.constant([[1.0, 1.0, 5.0], [2.0, 2.0, 5.0]])
    rows = sg.constant(np.int64([0, 0, 1]))
    y = sg.vmap(lambda x, updates: scatter_rows(x, rows, updates, "maximum"))(x, updates)
    of_x, of_updates = sg.compile([], sg.grad(6 * y, [x, updates]))()
    assert (of_x.tolist(), of_updates.tolist()) == ([[2, 0], [0, 6]], [[2, 2, 6], [3, 3, 0]])


@every_reduction
def test_memory_grows_with_the_updates_and_not_with_their_product_with_the_rows(reduction):
    inputs = sg.input("x", (1000, 8)), sg.input("rows", ("n",), "int64"), sg.input("u", ("n", 8))
    assert sg.compile(inputs, scatter_rows(*inputs, reduction)).plan(n=1000).peak_bytes < 12 * 1000 * 8 * 4


@every_reduction
def test_through_onnxruntime(reduction, tmp_path):
    inputs = placeholders()
    y = scatter_rows(*inputs, reduction)
    assert_exports(tmp_path / "scatter.onnx", list(inputs), [y, sg.grad(y * y, inputs[2])], list(drawn(9)))
