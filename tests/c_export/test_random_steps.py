"""Random graphs, loops and the wider library as portable C on a Cortex-M4: values, and the header's bounds.

STATICGRAPH_TEST_EXAMPLES sets the number of seeds for a longer run.
"""

import os

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.ir.tensor import Kind
from tests.c_export.machines import MACHINES, check_footprint, defined, on_the_board, trace
from tests.library.cases import CASES
from tests.library.test_functions import assert_alike, with_derivatives
from tests.loops.bodies import InGraph, RandomLoop, assert_agree, expected
from tests.passes.graph_builder import Case
from tests.random_graphs import _compare, _noisy_results

SEEDS = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "2"))
PARTS = 18
BOARD_BYTES = 3 << 20  # It has 4 MB for code and data together.

pytestmark = on_the_board


def run(function, arrays, folder):
    sg.export_c(function, folder, processor="portable")
    on_board = defined(folder, "RAM_BYTES") + defined(folder, "FLASH_BYTES") + defined(folder, "SAVED_BYTES")
    got = trace(MACHINES["cortex-m4" if on_board < BOARD_BYTES else "portable"], folder, [arrays])
    if on_board < BOARD_BYTES:
        check_footprint(folder, got.stack_bytes)
    assert got.stack_bytes <= defined(folder, "STACK_BYTES")
    function.load_state(got.checkpoint)
    return got.outputs[0]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_graph(seed, tmp_path):
    case, twin = Case(seed), Case(seed)
    function = sg.compile(case.inputs, case.outputs, updates=case.updates, backend="numpy")
    oracle = sg.compile(twin.inputs, twin.outputs, updates=twin.updates, backend="numpy", optimize=False)
    arrays, before = case.feed(), {variable: variable.value for variable in oracle.state.values()}
    try:
        got = [*run(function, arrays, tmp_path), *(variable.value for variable in function.step.updates)]
    except sg.ArgumentError:
        assert any(node.op.kind is Kind.HOST for node in function.step.graph.nodes)
        return
    wanted = [*oracle(*arrays), *(variable.value for variable in oracle.step.updates)]
    _compare(got, wanted, case.dtype, lambda turn: _noisy_results(oracle, before, arrays, case.dtype, turn))


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_loop(seed, tmp_path):
    case = RandomLoop(seed, InGraph)
    assert_agree(run(sg.compile(case.inputs, case.outputs, backend="numpy"), case.arrays, tmp_path), expected(seed))


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_functions(seed, tmp_path):
    """Three rounds of ``PARTS`` seeds meet every function in each dtype."""
    inputs, arrays, outputs = [], [], []
    for label in list(CASES)[seed % PARTS :: PARTS]:
        more = with_derivatives(label, ("float32", "float64", "float16")[(seed + seed // PARTS) % 3], label)
        inputs, arrays, outputs = inputs + more[0], arrays + more[1], outputs + more[2]
    function, oracle = (sg.compile(inputs, outputs, backend="numpy", optimize=flag) for flag in (True, False))
    assert_alike(run(function, arrays, tmp_path), oracle(*arrays))


def test_narrow_operands(tmp_path):
    """Products and attention convert them block by block, with small blocks here."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((2, 19, 41)).astype("f2"), rng.integers(-9, 9, (37, 41)).astype("i1")]
    x, w = (sg.input(name, array.shape, array.dtype) for name, array in zip("xw", arrays))
    h = F.linear(x, F.cast(w, "float32") * np.full((37, 1), 0.02, "f4"), n_batch_axes=2)
    y = F.scaled_dot_product_attention(h, h[:, ::-1], x, causal=True)
    outputs = [y, F.matmul(y, h, transa=True)]
    function, oracle = (sg.compile([x, w], outputs, backend="numpy", optimize=flag) for flag in (True, False))
    assert_alike(run(function, arrays, tmp_path), oracle(*arrays))
