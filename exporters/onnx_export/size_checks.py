"""Making the runtime fail on the sizes that a call would refuse.

A runtime holds an input only to its fixed sizes. It lets two axes of one name differ, and broadcasts or pools what it
gets. So each check that waits for a named size becomes a *margin*: a formula of sizes that must not be negative. The
results are multiplied by a 1 that a Gather reads, and the Gather reads past its end if a margin is negative.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from staticgraph.exporters.onnx_export.builder import axis_name
from staticgraph.ir.dtypes import INT32, INT64, is_below_int32
from staticgraph.ir.graph import StepGraph
from staticgraph.ir.origin import NO_LAYER, current_origin, inheriting
from staticgraph.ir.sizes import Dim, Size, at_most, named, open_checks, plain_name
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply
from staticgraph.ops.indexing import Take
from staticgraph.ops.leaves import as_tensor, constant
from staticgraph.ops.loop import all_nodes


def size_margins(graph: StepGraph, inputs: Mapping[Tensor, str], nonempty: Iterable[str]) -> list[Dim]:
    """Those of the operators, of the named ``inputs``, and of the sizes that must be at least 1."""
    with open_checks() as margins:
        for node in all_nodes(graph):
            if node.op.kind is not Kind.LEAF:
                node.op.infer(*node.inputs)
    margins += [named(name) - 1 for name in nonempty]
    measured: set[str] = set()  # A name has the size of the first axis that bears it.
    for x, label in inputs.items():
        for axis, size in enumerate(x.shape):
            if (name := plain_name(size)) is not None and name not in measured:
                measured.add(name)
            elif isinstance(size, Size):
                gap = named(axis_name(label, axis)) - size
                margins += [gap, -gap]
    return margins


def _without_quotients(margin: Dim) -> Dim:
    """``a // b + c >= 0`` says that ``a + b * c >= 0``. So a stack of strided windows asks only for a least size."""
    while isinstance(margin, Size):
        (atoms, factor), *others = (term for term in margin.terms.items() if term[0])
        if others or factor != 1 or len(atoms) != 1 or atoms[0].name != "floordiv" or not atoms[0].operands:
            break
        dividend, divisor = atoms[0].operands
        if not isinstance(divisor, int) or divisor < 1:
            break
        margin = dividend + divisor * margin.terms.get((), 0)
    return margin


def _strictest(margins: Iterable[Dim]) -> list[Dim]:
    kept: list[Dim] = []
    for margin in dict.fromkeys(margins):
        if not any(at_most(other, margin) for other in [0, *kept]):
            kept = [other for other in kept if not at_most(margin, other)] + [margin]
    return kept


def with_size_checks(graph: StepGraph, margins: list[Dim]) -> StepGraph:
    margins = _strictest(map(_without_quotients, margins))
    if not margins:
        return graph
    origin = current_origin()
    with inheriting(origin._replace(layer=NO_LAYER._replace(path="sizes"))):
        least = functools.reduce(
            functools.partial(apply, "minimum"), (as_tensor(margin, "export_onnx", INT64) for margin in margins)
        )
        fails = cast(least < 0, INT32)
    # The runtime's error shows the name of the node.
    expected = " and ".join(f"{margin} >= 0" for margin in margins)
    with inheriting(origin._replace(layer=NO_LAYER._replace(path=f"expected {expected}"))):
        one = Take()(constant(np.ones(1, INT32)), fails)

    def checked(y: Tensor) -> Tensor:
        return cast(cast(y, INT32) * one, y.dtype) if is_below_int32(y.dtype) else y * cast(one, y.dtype)

    if graph.results:
        return StepGraph(map(checked, graph.results), graph.updates)
    return graph.with_outputs(map(checked, graph.outputs))
