"""Products that are moved from looked-up rows to their table."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.ops.einsum import einsum
from tests.passes.fusing_backend import compile_on


def viewed(x, rng):
    if rng.random() < 0.5:
        return F.transpose(x, tuple(map(int, rng.permutation(x.ndim))))
    if x.ndim > 1 and rng.random() < 0.6:
        axis = rng.integers(x.ndim - 1)
        return F.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))
    even = [axis for axis, size in enumerate(x.shape) if size % 2 == 0]
    axis = rng.choice(even)
    return F.reshape(x, (*x.shape[:axis], 2, x.shape[axis] // 2, *x.shape[axis + 1 :]))


def contracted(x, rng, weights):
    """Each axis is kept, summed over, or shared with the weights as a batch."""
    roles = rng.choice(["kept", "summed", "batch"], x.ndim, p=[0.55, 0.35, 0.1])
    shared = [int(axis) for axis in rng.permutation(x.ndim) if roles[axis] != "kept"]
    weights.append(sg.parameter(rng.normal(0, 0.2, (*(x.shape[axis] for axis in shared), 3))))
    out = [axis for axis in range(x.ndim) if roles[axis] != "summed"] + ["new"]
    operands = [(x, range(x.ndim)), (weights[-1], [*shared, "new"])][:: rng.choice([1, -1])]
    return einsum(*operands[0], *operands[1], [out[place] for place in rng.permutation(len(out))])


def check_random_lookup(seed, backend):
    rng = np.random.default_rng(seed)
    shape = [(12,), (4, 4), (2, 6), (3, 1, 4)][rng.integers(4)]
    ids, table = (
        sg.input("ids", shape, "int32"),
        sg.parameter(rng.normal(size=[(5, 32), (5, 4, 8), (4, 6, 6)][seed % 3])),
    )
    rows, weights = table[ids], [table]
    for _ in range(rng.integers(3)):
        rows = viewed(rows, rng)
    results = [contracted(rows, rng, weights) for _ in range(rng.integers(1, 3))] + [rows] * rng.integers(2)
    grads = sg.grad(sum(F.sum(F.tanh(y)) for y in results), weights)
    outputs = [*results, *grads]
    if rng.random() < 0.3:
        outputs += sg.grad(sum(F.sum(g * g) for g in grads), weights)
    values = rng.integers(-1, 3, shape)
    expected = sg.compile([ids], outputs, backend="numpy", optimize=False)(values)
    for got, wanted in zip(compile_on(backend, [ids], outputs)(values), expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-9, atol=1e-10 * np.abs(wanted).max())


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_any_layout_agrees_with_the_oracle(seed):
    check_random_lookup(seed, "fusing")


@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_any_layout_agrees_with_the_oracle_in_c(seed):
    check_random_lookup(seed, "native")


def embedding_step(table, weights, shape, layer):
    ids, parameters = sg.input("ids", shape, "int32"), [sg.parameter(table), sg.parameter(weights)]
    y = layer(F.embed_id(ids, parameters[0]), parameters[1])
    return sg.compile([ids], [y, *sg.grad(F.sum(y * y) / 2, parameters)], backend="native")


LAYERS = {
    "linear": lambda x, w: F.linear(x, w, n_batch_axes=2),
    "flattened": lambda x, w: F.linear(F.reshape(x, (-1, 64)), w),
    "matmul": lambda x, w: F.matmul(x, w, transb=True),
    "sru": lambda x, w: F.sru(F.transpose(x, (0, 2, 1)), w, np.zeros(128))[0],
}


@pytest.mark.parametrize("layer", LAYERS)
def test_all_three_products_shrink(layer):
    step = embedding_step(np.ones((10, 64)), np.ones((192, 64)), (20, 50), LAYERS[layer])
    assert step.plan().flops < 2 * math.prod((20, 50, 64, 192))  # One product, as it was written.


def test_a_large_table_is_left_alone():
    step = embedding_step(np.ones((1000, 64)), np.ones((192, 64)), (4, 5), LAYERS["linear"])
    assert step.plan().flops < 2 * math.prod((1000, 64, 192))


def test_rows_that_are_not_looked_up_take_no_part():
    rng = np.random.default_rng(0)
    table, weights, ids = rng.normal(size=(4, 64)), rng.normal(size=(7, 64)), rng.integers(3, size=(5, 6))
    table[3] = np.nan
    y, of_table, of_weights = embedding_step(table, weights, ids.shape, LAYERS["linear"])(ids)
    assert_allclose(y, table[ids] @ weights.T)
    assert_allclose(of_weights, np.einsum("bto,bti->oi", y, table[ids]))
    assert_allclose(of_table, [(y[ids == row] @ weights).sum(0) for row in range(4)])
    weights[0, 0] = np.inf
    assert_array_equal(embedding_step(table, weights, ids.shape, LAYERS["linear"])(ids)[1][3], 0)


def test_an_id_out_of_range_is_still_refused():
    step = embedding_step(np.ones((4, 64)), np.ones((7, 64)), (5, 6), LAYERS["linear"])
    with pytest.raises(sg.BoundsError, match="id 4"):
        step(np.full((5, 6), 4))
