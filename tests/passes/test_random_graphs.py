import numpy as np
import pytest

from staticgraph.ops.elementwise import RULES
from tests.passes.fusing_backend import FusingExecutable
from tests.random_graphs import check_graph


@pytest.mark.parametrize("first", range(0, 40, 20))
@pytest.mark.parametrize("target", ["numpy", "fusing"])
def test_random_graphs_agree_with_the_oracle(target, first):
    for seed in range(first, first + 20):
        check_graph(seed, target)


@pytest.mark.parametrize("seed", range(36))
def test_random_graphs_agree_with_the_oracle_on_native(seed):
    check_graph(seed, "native")


def test_a_wrong_kernel_is_noticed(monkeypatch):
    run_kernel = FusingExecutable.run_kernel

    def with_leaky_relu(self, index):
        with monkeypatch.context() as patch:
            patch.setitem(RULES, "relu", RULES["relu"]._replace(reference=lambda x: np.maximum(x, x / 100)))
            run_kernel(self, index)

    monkeypatch.setattr(FusingExecutable, "run_kernel", with_leaky_relu)
    with pytest.raises(AssertionError, match="is off by"):
        for seed in range(20):
            check_graph(seed, "fusing")
