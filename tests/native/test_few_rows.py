"""The kernels for decoding: products of one to four rows, and attention for one query."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose

import staticgraph as sg
import staticgraph.functions as F
from tests.operators.checks import normal, run


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_products(precision):
    weight, x = normal(333, 257), sg.input("x", ("rows", 257))
    y = F.linear(x, sg.parameter(weight))
    function = sg.compile([x], [y, F.sum(y, 0)], backend="native", precision=precision, threads=2)
    for rows in (3, 4, 2, 1):
        data = normal(rows, 257, seed=rows)
        wanted = data @ weight.astype(bfloat16 if precision == "bfloat16" else "f4").astype("f8").T
        assert_allclose(np.vstack(function(data)), [*wanted, wanted.sum(0)], atol=2e-4)
    assert "sg_run_few_rows" in function.source(rows=3)


@pytest.mark.parametrize("masking", ["none", "bool", "float"])
def test_attention(masking):
    rng = np.random.default_rng(0)
    q, k, v = normal(3, 2, 1, 32) * 3, normal(3, 2, 150, 32, seed=1), normal(3, 2, 150, 16, seed=2)
    seen = (rng.random((3, 1, 1, 150)) < 0.6) & (np.arange(150) >= np.reshape([0, 70, 149], (3, 1, 1, 1)))
    seen[..., -1] = True
    bias = {"none": 0, "bool": np.where(seen, 0, -np.inf), "float": np.where(seen, normal(150), -np.inf)}[masking]
    weights = np.exp(q.astype("f8") @ k.swapaxes(2, 3) / 32**0.5 + bias)
    wanted = weights / weights.sum(3, keepdims=True) @ v
    masks = {"none": [], "bool": [seen], "float": [np.float32(bias)]}[masking]
    if masks:
        k, v = (np.where(seen.swapaxes(2, 3), x, np.float32("nan")) for x in (k, v))
    got = run(
        "native", lambda q, k, v, mask=None: [F.scaled_dot_product_attention(q, k, v, mask=mask)], q, k, v, *masks
    )
    assert_allclose(got[0], wanted, atol=1e-5)
