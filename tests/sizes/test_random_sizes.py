"""STATICGRAPH_TEST_EXAMPLES sets the number of seeds for a longer run."""

import os

import pytest

from tests.sizes.graphs import check_sized_graph

SEEDS = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "6"))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("backend", ["native", "numpy", "fusing"])
def test_a_random_graph_matches_the_oracle_at_a_random_sequence_of_sizes(backend, seed):
    check_sized_graph(seed, backend)
