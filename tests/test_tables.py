"""Every operator has a row wherever it needs one, and one without is refused by name."""

import importlib
import pkgutil
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import ops
from staticgraph.backends.cupy import backend as cupy_backend
from staticgraph.backends.native import lowerings as native_backend
from staticgraph.backends.numpy import backend as numpy_backend
from staticgraph.codegen import body, gathers, scalar
from staticgraph.exporters.onnx_export import elementwise as onnx_elementwise
from staticgraph.exporters.onnx_export.model import RULES as ONNX
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.tensor import Kind, Op, Result, Several, Spec
from staticgraph.ops import broadcast, convolution, elementwise, fourier, linalg, pooling, reductions, shaping, updates
from staticgraph.ops.cast import Saturate
from staticgraph.ops.indexing import FirstEqual, Take
from staticgraph.ops.loop import Loop
from staticgraph.ops.planned_loop import PlannedLoop

MODULES = [importlib.import_module(f"{ops.__name__}.{module.name}") for module in pkgutil.iter_modules(ops.__path__)]
BASES = {  # They only share code between operators.
    *(broadcast.Reduce, broadcast.Reduction, reductions.Extremum, shaping.View),
    *(convolution.ConvolutionPass, fourier.Fourier, linalg.MatrixOp, pooling.Pooling, updates.AttachedUpdate),
}
OPERATORS = [
    value
    for module in MODULES
    for value in vars(module).values()
    if isinstance(value, type) and issubclass(value, Op) and value.__module__ == module.__name__ and value not in BASES
]
TABLES = {
    Kind.MAP: [body.ELEMENTS, ONNX],
    Kind.GATHER: [gathers.GATHERS, ONNX],
    Kind.SCAN: [scalar.SCANS, ONNX],
    Kind.HEAVY: [numpy_backend.HEAVY, native_backend.HEAVY, cupy_backend.HEAVY, ONNX],
    Kind.REDUCE: [ONNX],
    Kind.VIEW: [ONNX],
    Kind.CONCAT: [ONNX],
}
METHODS = {
    Kind.COMPOSITE: ["expand"],
    Kind.MAP: ["reference"],
    Kind.SCAN: ["reference"],
    Kind.VIEW: ["reference", "restride"],
    Kind.REDUCE: ["reference", "identity", "without_empty_operands"],
    **{kind: ["reference", "without_empty_operands"] for kind in (Kind.GATHER, Kind.HEAVY, Kind.CONCAT)},
}


# Every backend gets a loop with its body planned, and those without a row for that have Python step through it.
APART = {Loop: ([ONNX], ["reference"]), PlannedLoop: ([native_backend.HEAVY], [])}
# Passes make these, and none of them runs before ONNX export.
APART |= {op: (TABLES[op.kind][:-1], METHODS[op.kind]) for op in (FirstEqual, Saturate)}


def gaps(operator):
    tables, methods = APART.get(operator, (TABLES.get(operator.kind, ()), METHODS.get(operator.kind, ())))
    missing = [table.owner for table in tables if operator not in table.rows]
    for name in methods:
        placeholders = [None, getattr(Op, name, None), shaping.View.restride, broadcast.Reduction.identity]
        missing += [name] * (getattr(operator, name, None) in placeholders)
    return missing


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.__name__)
def test_each_operator_has_its_rows(operator):
    assert gaps(operator) == []


def test_each_elementwise_function_has_its_rows():
    assert elementwise.RULES.keys() == scalar.FUNCTIONS.keys() == onnx_elementwise.FUNCTIONS.keys()


@dataclass(frozen=True)
class Novel(Op):
    def infer(self, x, *others):
        return Spec(x.shape, x.dtype)


@pytest.mark.parametrize("kind", [Kind.MAP, Kind.GATHER, Kind.SCAN, Kind.REDUCE, Kind.HEAVY])
def test_an_operator_without_a_row_is_refused_by_name(kind, tmp_path):
    operator, x = type("Novel", (Novel,), {"kind": kind, "axes": (0,), "axis": 0}), sg.input("x", (1, 4))
    assert gaps(operator)
    function = sg.compile([x], operator()(x), backend="numpy")
    for lower in (function.source, lambda: function.source("cupy"), lambda: sg.export_onnx(function, tmp_path / "m")):
        with pytest.raises(sg.Error, match="'novel'"):
            lower()


def test_a_subclass_does_not_inherit_a_row():
    x, rows = sg.input("x", (3, 4)), sg.input("rows", (2,), "int32")
    with pytest.raises(sg.BackendError, match="'take_backwards'"):
        sg.compile([x, rows], type("TakeBackwards", (Take,), {})()(x, rows), backend="numpy").source()


@dataclass(frozen=True)
class Sort(Several):
    kind = Kind.HOST

    def result(self, index, node):
        return Spec(node.inputs[0].shape, INT64 if index else node.inputs[0].dtype)

    def reference(self, x):
        return np.sort(x), np.argsort(x)

    def gradients(self, gys, node, wanted, pull_back):
        return [gys[0][Result(1)(Sort()(Result(1)(node)))]]


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"check_numerics": True}])
def test_a_node_with_several_results(backend, options):
    x, last = sg.input("x", ("n",)), sg.state(np.zeros(4, "f4"))
    node = Sort()(x * 2)
    values, order, again = Result(0)(node), Result(1)(node), Result(0)(node)
    slope = sg.grad(F.sum(values * np.float32([1, 2, 3, 4])) + F.sum(again), x)
    outputs = [F.concat([values, again + 1], 0), order, slope]
    got = sg.compile([x], outputs, updates={last: values}, backend=backend, **options)([3, 0, 2, 1])
    for result, expected in zip(
        [*got, last.value], [[0, 2, 4, 6, 1, 3, 5, 7], [1, 3, 2, 0], [10, 4, 8, 6], [0, 2, 4, 6]]
    ):
        assert_array_equal(result, expected)
