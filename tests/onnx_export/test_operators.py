"""Every function, with its first and second derivatives, against the graph as written."""

import re
from pathlib import Path

import pytest
from onnx.reference import ReferenceEvaluator

import staticgraph as sg
import staticgraph.functions as F
from tests.library.cases import TESTED
from tests.onnx_export import cases
from tests.onnx_export.runtime import assert_exports, session

# float16 is loose since runtimes skip the rounding between operators.
TOLERANCES = {"float32": 5e-5, "float64": 1e-11, "float16": 1e-2}


def derivatives(draw, outputs, operands):
    floats = [y for y in outputs if y.dtype.kind == "f"]
    seeds = [draw.input(y.shape, dtype=y.dtype) for y in floats]
    return [g for g in sg.grad(floats, operands, seeds) if g is not None], seeds


def check(path, name, dtype, seed):
    draw = cases.Draw(seed, dtype)
    outputs = list(cases.CASES[name](draw))
    operands = [x for x in draw.inputs if x.dtype.kind == "f"]
    first, seeds = derivatives(draw, outputs, operands)
    second, _ = derivatives(draw, first, operands + seeds)
    feeds = [draw.arrays() for _ in range(3 if draw.sizes else 1)]
    # Unrounded, a float16 value can land on the other side of the next layer's kink. ONNX's own evaluator rounds.
    load = ReferenceEvaluator if (name, dtype) == ("stacked_layers", "float16") else session
    assert_exports(path, draw.inputs, outputs + first + second, *feeds, tolerance=TOLERANCES[dtype], load=load)


@pytest.mark.parametrize("name", cases.CASES)
@pytest.mark.parametrize(("dtype", "seeds"), [("float32", range(5)), ("float64", (8, 9)), ("float16", (10, 11))])
def test_random_calls(tmp_path, name, dtype, seeds):
    for seed in seeds:
        check(tmp_path / "case.onnx", name, dtype, seed)


def test_the_cases_call_every_function():
    spelled_as_operators = {"add", "subtract", "multiply", "divide", "matmul", "pow", "power", "get_item"}
    called = set(re.findall(r"\bF\.(\w+)", Path(cases.__file__).read_text("utf-8")))
    assert set(F.__all__) - called - TESTED - spelled_as_operators == {"dropout"}  # It has state: see test_steps.py.


def check_inference(path, name, dtype, seed):
    """With one user for each value, the runtime's own rewrites apply."""
    draw = cases.Draw(seed, dtype)
    outputs = cases.CASES[name](draw)
    assert_exports(path, draw.inputs, [draw.pick(*outputs)], draw.arrays(), tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("name", cases.CASES)
def test_random_calls_without_gradients(tmp_path, name):
    for seed, dtype in enumerate(["float32"] * 8 + ["float64", "float16"], 20):
        check_inference(tmp_path / "case.onnx", name, dtype, seed)
