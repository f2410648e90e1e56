"""Work that no result depends on reaches no gradient, even where its slope is infinite."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import staticgraph as sg
import staticgraph.functions as F
from tests.transformers.test_masking import on_host


@pytest.mark.parametrize("reverse", [False, True])
def test_a_last_carry(backend, reverse):
    x, order = sg.input("x", ("time",)), slice(None, None, -1 if reverse else 1)
    _, ys = sg.scan(lambda before, now: (F.sqrt(now), 2 * before), 1.0, x, reverse=reverse)
    slope = sg.compile([x], sg.grad(F.sum(ys), x), backend=backend)
    assert_allclose(on_host(slope([4, 1, 0][order])), [0.5, 1, 0][order])


def test_a_carry_that_is_used_two_steps_later(backend):
    x = sg.input("x", (4,))
    _, ys = sg.scan(lambda line, now: ((F.log(now), line[0]), line[1]), (0.0, 0.0), x)
    slope = sg.compile([x], sg.grad(F.sum(ys), x), backend=backend)
    assert_allclose(on_host(slope([2, 4, 0, np.nan])), [0.5, 0.25, 0, 0])


def test_one_of_the_carries_of_a_while_loop(backend):
    x = sg.input("x", ())
    carry = sg.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, F.sqrt(c[0] - 1), c[1]), (x, x, x), max_steps=9)
    assert on_host(sg.compile([x], sg.grad(carry[2], x), backend=backend)(3.0)) == 0.5


def test_a_weight_that_the_last_step_multiplies_by_a_nan(backend):
    """Its gradient is still one product after the loop."""
    x, w = sg.input("x", (3, 1, 2)), sg.parameter(np.eye(2, dtype="f4"))
    _, ys = sg.scan(lambda h, row: ((h + row) @ w, h), np.zeros((1, 2), "f4"), x)
    slope = sg.compile([x], sg.grad(F.sum(ys), w), backend=backend)
    assert_allclose(on_host(slope([[[1, 2]], [[10, 20]], [[np.nan, np.nan]]])), [[13, 13], [26, 26]])
    assert "matmul" in slope.plan().kernels[-1].ops


def test_a_scan_of_no_steps(backend):
    xs, w = sg.input("xs", ("time",)), sg.input("w", ())
    total, _ = sg.scan(lambda total, x: (total + x * F.log(w), None), 0.0, xs)
    slope = sg.compile([xs, w], sg.grad(total, w), backend=backend)
    assert [on_host(slope([], 0.0)), on_host(slope([1, 2], 2.0))] == [0, 1.5]


@pytest.mark.parametrize("forbidden", [np.s_[:, 0], np.s_[1, :]], ids=["no way in", "no way out"])
def test_a_forbidden_tag_of_a_crf(backend, forbidden):
    rng = np.random.default_rng(0)
    cost, scores, labels = rng.normal(size=(3, 3)), rng.normal(size=(3, 1, 3)), (0, 2, 1)
    cost[forbidden] = -np.inf
    paths = list(itertools.product(range(3), repeat=3))
    weights = np.exp([scores[range(3), 0, path].sum() + cost[path[:-1], path[1:]].sum() for path in paths])
    of_scores, of_cost = np.zeros((3, 3)), np.zeros((3, 3))
    for path, weight in [*zip(paths, weights / weights.sum()), (labels, -1)]:
        of_scores[range(3), path] += weight
        np.add.at(of_cost, (path[:-1], path[1:]), weight)
    inputs = [sg.input("cost", cost.shape, "f8"), sg.input("scores", scores.shape, "f8")]
    loss = F.crf1d(*inputs, np.int32(labels)[:, None])
    got = sg.compile(inputs, sg.grad(loss, inputs), backend=backend)(cost, scores)
    assert_allclose(on_host(got[0]), of_cost, atol=1e-9)
    assert_allclose(on_host(got[1])[:, 0], of_scores, atol=1e-9)
