"""Values and two derivatives of random loops, against the same computation unrolled.

STATICGRAPH_TEST_EXAMPLES sets the number of seeds for a longer run.
"""

import os

import pytest

import staticgraph as sg
from staticgraph.backends.native import cpu
from staticgraph.passes.pipeline import Pipeline
from tests.loops.bodies import InGraph, RandomLoop, assert_agree, expected
from tests.onnx_export.runtime import session

SEEDS = int(os.environ.get("STATICGRAPH_TEST_EXAMPLES", "8"))


def check(seed, **options):
    case = RandomLoop(seed, InGraph, named=seed % 2)
    assert_agree(sg.compile(case.inputs, case.outputs, **options)(*case.arrays), expected(seed))


@pytest.mark.parametrize("seed", [*range(3 * SEEDS), 155, 385])  # Those two add to a gradient that starts elsewhere.
def test_on_numpy(seed):
    check(seed, backend="numpy", **[{}, {}, {"optimize": False}, {"check_numerics": True}][seed // 2 % 4])


@pytest.mark.parametrize("seed", range(100, 100 + SEEDS))
def test_on_native(seed, monkeypatch):
    monkeypatch.setattr(cpu, "PARALLEL_CYCLES", 1)  # So that small batches get partitions too.
    check(seed, backend="native", threads=1 + seed % 3)


@pytest.mark.parametrize("seed", range(200, 200 + SEEDS))
def test_in_segments(seed, monkeypatch):
    forms = Pipeline._forms
    monkeypatch.setattr(Pipeline, "_forms", lambda *args: list(forms(*args))[-1:])
    check(seed, backend="numpy")


@pytest.mark.parametrize("seed", range(300, 300 + 2 * SEEDS))
def test_through_onnxruntime(seed, tmp_path):
    case = RandomLoop(seed, InGraph, named=seed % 2)
    sg.export_onnx(sg.compile(case.inputs, case.outputs, backend="numpy"), tmp_path / "loop.onnx")
    feed = {x.name: array for x, array in zip(case.inputs, case.arrays)}
    assert_agree(session(tmp_path / "loop.onnx").run(None, feed), expected(seed))
