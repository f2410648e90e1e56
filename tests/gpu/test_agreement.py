"""The vectors, the random graphs and the workloads."""

import os

import pytest
from numpy.testing import assert_allclose

from tests import small_workloads
from tests.random_graphs import check_graph
from tests.test_vectors import cases
from tests.vectors.run import check_values


@pytest.mark.parametrize("case", cases(refused=False))
def test_vector(backend, case):
    check_values(case, backend, onnx=False)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STATICGRAPH_TEST_GRAPHS", "20"))))
def test_random_graph(backend, seed):
    check_graph(seed, backend, threads=1)


@pytest.mark.parametrize("name", small_workloads.NAMES)
def test_workload_has_the_losses_of_numpy(backend, name):
    losses = {}
    for each in ("numpy", backend):
        work = small_workloads.build(name)
        step = work.step(backend=each)
        losses[each] = [float(step(*work.batch(4, seed))) for seed in range(4)]
    assert_allclose(losses[backend], losses["numpy"], rtol=1e-4)
