"""What a call promises on every backend, by the tests of the other backends, with results brought to the host."""

# ruff: noqa: F401  pytest collects the imported tests.

import pytest

from staticgraph.backends.cupy.executable import CupyExecutable
from tests.onnx_export.test_values import test_exported_pooling_keeps_its_edge_windows
from tests.operators.test_indexing import test_repeated_indices_add_their_gradients
from tests.operators.test_layers import test_dropout_masks
from tests.operators.test_numerics import (
    test_adding_zero_follows_the_sign_rules,
    test_batch_normalization_far_from_zero,
    test_cross_entropy_with_masked_classes,
    test_long_float32_sum_does_not_drift,
    test_times_zero_keeps_nan_and_infinity,
)
from tests.operators.test_optimizers import test_layer_used_twice_is_updated_once
from tests.passes.test_scaling import test_graph_deeper_than_the_recursion_limit
from tests.runtime.test_calls import (
    test_inputs_in_any_memory_order,
    test_results_survive_later_calls,
    test_updates_all_read_the_old_values,
)
from tests.runtime.test_names import test_names_are_only_labels


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    run = CupyExecutable.run
    monkeypatch.setattr(CupyExecutable, "run", lambda *args: [result.get() for result in run(*args)])
