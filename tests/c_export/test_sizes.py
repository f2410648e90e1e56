"""Exported C that takes its named sizes at the call.

STATICGRAPH_TEST_EXAMPLES sets the number of seeds for a longer run.
"""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from tests.c_export.machines import MACHINES, call, check_footprint, defined, on_the_board, trace
from tests.random_graphs import _compare, _noisy_results
from tests.sizes.graphs import SizedCase

SEEDS = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "3"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_graph_matches_the_oracle_at_each_size(seed, tmp_path):
    case, twin = SizedCase(seed), SizedCase(seed)
    machine = replace(MACHINES["x86-64-v3"], processor="host") if seed % 2 else MACHINES["portable"]
    function = sg.compile(case.inputs, case.outputs, backend="numpy", threads=2)
    oracle = sg.compile(twin.inputs, twin.outputs, backend="numpy", optimize=False)
    names = function.step.size_names
    sg.export_c(function, tmp_path, processor=machine.processor, **{name: (1, case.highest[name]) for name in names})
    calls, ends = [], [{name: case.highest[name] for name in names}, dict.fromkeys(names, 1), dict.fromkeys(names, 2)]
    for sizes in [case.sizes(names), *ends, *(case.sizes(names) for _ in range(4))]:
        arrays, before = case.feed(sizes), {variable: variable.value for variable in oracle.state.values()}
        try:
            calls.append((list(sizes.values()), arrays, oracle(*arrays), before))
        except (sg.ShapeError, sg.BoundsError):
            continue
    sizes, batches, wanted, _ = zip(*calls)
    got = trace(machine, tmp_path, batches, list(sizes), [[y.shape for y in ys] for ys in wanted])
    for ours, (_, arrays, theirs, before) in zip(got.outputs, calls):
        _compare(ours, theirs, case.dtype, partial(_noisy_results, oracle, before, arrays, case.dtype))


def tagger():
    sg.seed(0)
    x, t = sg.input("x", ("batch", "time", 6)), sg.input("t", ("batch", "time"), "int32")
    layers = nn.Sequential(nn.LSTM(6, 8), nn.Linear(8, 3))
    scores = layers[1](layers[0](x)[0].reshape(-1, 8))
    loss = F.softmax_cross_entropy(scores, t.reshape(-1))
    updates = optim.SGD(layers.parameters(), 0.1).minimize(loss)
    return sg.compile([x, t], [loss, scores], updates=updates, backend="numpy")


@on_the_board
def test_a_microcontroller_trains_within_the_stated_memory(tmp_path):
    step, ranges = tagger(), {"batch": (1, 4), "time": (1, 20)}
    with pytest.raises(sg.MemoryLimitError) as refusal:
        sg.export_c(step, tmp_path, processor="portable", memory_limit=1000, **ranges)
    sg.export_c(step, tmp_path, processor="portable", memory_limit=refusal.value.required_bytes, **ranges)
    assert defined(tmp_path, "RAM_BYTES") <= refusal.value.required_bytes

    rng, sizes = np.random.default_rng(0), [[4, 20], [1, 1], [3, 7], [3, 7], [1, 19], [4, 2]]
    batches = [[rng.normal(size=(*size, 6)), rng.integers(3, size=size)] for size in sizes]
    wanted = [step(*batch) for batch in batches]
    got = trace(MACHINES["cortex-m4"], tmp_path, batches, sizes, [[y.shape for y in ys] for ys in wanted])
    for ours, theirs in zip(got.outputs, wanted):
        for a, b in zip(ours, theirs):
            np.testing.assert_allclose(a, b, atol=1e-5)
    check_footprint(tmp_path, got.stack_bytes)


CALLER = """
#include <stdio.h>
#include "model.h"
int main(void) {
    static float x[MODEL_IN0_X_COUNT], y[MODEL_OUT0_COUNT];
    for (int i = 0; i < MODEL_IN0_X_COUNT; i++) x[i] = i;
    for (long rows = MODEL_SIZE0_ROWS_MIN - 1; rows <= MODEL_SIZE0_ROWS_MAX + 1; rows++) {
        const int status = model_step(rows, x, y);
        printf("%g ", status == MODEL_BAD_SIZE ? -1 : y[rows / 2 - 1]);
    }
}
"""


def test_a_size_that_is_out_of_bounds_or_that_the_graph_refuses_is_an_error(tmp_path):
    x = sg.input("x", ("rows", "width"))
    pairs = sg.compile([x], F.sum(x.reshape(x.shape[0] // 2, 2 * x.shape[1]), 1), backend="numpy")
    exported = sg.export_c(pairs, tmp_path, processor="portable", rows=(3, 8), width=1)
    call(tmp_path, "sh", "-c", f"{exported.command} && ./a.out")
    (tmp_path / "caller.c").write_text(CALLER)
    MACHINES["portable"].compile(tmp_path)
    assert list(map(int, MACHINES["portable"].run(tmp_path, "caller.c").split())) == [-1, -1, 5, -1, 9, -1, 13, -1]


def test_a_size_as_an_int64_compiles_without_warnings(tmp_path):
    x = sg.input("x", ("rows",), "int64")
    function = sg.compile([x], [x + x.shape[0]], backend="numpy")
    sg.export_c(function, tmp_path, processor="portable", rows=(1, 900))
    batches = [[np.arange(rows)] for rows in (3, 500)]
    got = trace(MACHINES["portable"], tmp_path, batches, [[3], [500]], [[(3,)], [(500,)]])
    for (y,), (data,) in zip(got.outputs, batches, strict=True):
        np.testing.assert_array_equal(y, data + len(data))
