"""Calls of every function, with their gradients, as inputs, outputs and arrays."""

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from tests.library.cases import CASES as LIBRARY
from tests.loops.bodies import InGraph, RandomLoop
from tests.onnx_export.cases import CASES as DRAWN
from tests.onnx_export.cases import Draw
from tests.operators.cases import listed


def with_gradients(inputs, outputs):
    floats, reached = ([x for x in side if x.dtype.kind == "f"] for side in (inputs, outputs))
    gradients = sg.grad([F.sum(y * y) for y in reached], floats) if floats and reached else []
    return [*outputs, *(g for g in gradients if g is not None)]


def of_library(label):
    case = LIBRARY[label]
    inputs = case.placeholders(label)
    return inputs, with_gradients(inputs, case.build(*inputs)), case.arrays


def drawn(name):
    draw = Draw(0, "float64")
    draw.free = 1  # Every size has a name.
    outputs = with_gradients(draw.inputs, listed(DRAWN[name](draw)))
    return draw.inputs, outputs, draw.arrays()


def of_loops(seed):
    case = RandomLoop(seed, InGraph, named=True)
    return case.inputs, case.outputs, case.arrays


def every_graph():
    """Pairs of a label and a function that builds the graph."""
    yield from ((label, lambda label=label: of_library(label)) for label in LIBRARY)
    yield from ((name, lambda name=name: drawn(name)) for name in DRAWN)
    yield from ((f"loops {seed}", lambda seed=seed: of_loops(seed)) for seed in range(2))


def as_bits(arrays):
    return [(array.dtype, array.shape, np.asarray(array).tobytes()) for array in arrays]
