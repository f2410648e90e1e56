"""Branches and loops. The graph is static, so they are decided or unrolled as it is built.

A Scan that is a linear recurrence is the exception: it stays one node, and its length may be a named size.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import FormatError, ShapeError
from staticgraph.functions.checks import one_axis
from staticgraph.importers.onnx.call import Call, Converter, counted, fixed, move_axis
from staticgraph.importers.onnx.structure import Body
from staticgraph.ir.dtypes import INT64, is_float
from staticgraph.ir.sizes import shapes_differ
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Broadcast, broadcast, full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import is_function
from staticgraph.ops.leaves import Input, constant
from staticgraph.ops.recurrence import Recurrence
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import narrow

MOST_STEPS = 10_000
# They do the same to a stack of steps as to each step.
ELEMENTWISE = ("Add", "Constant", "Div", "Exp", "Identity", "Mul", "Neg", "Relu", "Sigmoid", "Sub", "Tanh")

Affine = tuple[Tensor | None, Tensor | None]  # The factor of the state and the rest. None is zero.


def _if(call: Call, condition: Tensor) -> list[Tensor]:
    return call.run(call["then_branch" if call.array("condition", condition).item() else "else_branch"], [])


def _stacked(steps: Sequence[Sequence[Tensor]], count: int) -> list[Tensor]:
    if count and not steps:
        raise ShapeError("it runs no step, so the shape of what it collects is not known")
    return [F.stack(parts) for parts in zip(*steps, strict=True)]


def _check_steps(steps: int) -> None:
    if steps > MOST_STEPS:
        raise FormatError(f"it runs more than {MOST_STEPS} steps, which is too many to unroll")


def _loop(call: Call, trips: Tensor | None, condition: Tensor | None, *initial: Tensor) -> list[Tensor]:
    most = counted("trip count", call.ints("trip count", trips), 1)[0] if trips is not None else None
    going, carried = constant(np.array(True)) if condition is None else condition, list(initial)
    steps: list[list[Tensor]] = []
    while (most is None or len(steps) < most) and (condition is None or call.array("condition", going).item()):
        _check_steps(len(steps) + 1)
        going, *results = call.run(call["body"], [constant(np.array(len(steps), INT64)), going, *carried])
        carried = results[: len(initial)]
        steps.append(results[len(initial) :])
    return carried + _stacked(steps, len(call["body"].outputs) - 1 - len(initial))


def _scan(call: Call, *operands: Tensor) -> list[Tensor]:
    body, inputs = call["body"], call["num_scan_inputs"]
    states = len(operands) - inputs
    outputs = len(body.outputs) - states
    if inputs < 1 or states < 0 or outputs < 0:
        raise FormatError(f"got num_scan_inputs={inputs}, which does not fit its inputs and the outputs of its body")

    def each(name: str, count: int) -> Sequence[int]:
        return counted(name, call.get(name, (0,) * count), count)

    axes, directions = each("scan_input_axes", inputs), each("scan_input_directions", inputs)
    rows = [move_axis(x, one_axis("axis", axis, x.ndim), 0) for x, axis in zip(operands[states:], axes, strict=True)]
    rows = [expect(x, (rows[0].shape[0], *x.shape[1:]), "Scan: an input, with its steps first,") for x in rows]
    # If all run backwards, the recurrence does so itself and nothing is flipped.
    backward = all(directions)
    rows = [F.flip(x, 0) if bool(flag) != backward else x for x, flag in zip(rows, directions, strict=True)]
    initial = operands[:states]
    results = _recurrence(call, body, initial, rows, backward) or _unrolled(call, body, initial, rows, backward)
    axes, directions = each("scan_output_axes", outputs), each("scan_output_directions", outputs)
    return results[:states] + [
        move_axis(F.flip(y, 0) if bool(flag) != backward else y, 0, one_axis("axis", axis, y.ndim))
        for y, axis, flag in zip(results[states:], axes, directions, strict=True)
    ]


def _unrolled(call: Call, body: Body, initial: Sequence[Tensor], rows: list[Tensor], backward: bool) -> list[Tensor]:
    length, order = fixed("number of steps", rows[0].shape[0]), -1 if backward else 1
    _check_steps(length)
    carried, steps = list(initial), []
    for time in range(length)[::order]:
        results = call.run(body, [*carried, *(x[time] for x in rows)])
        carried = results[: len(initial)]
        steps.append(results[len(initial) :])
    return carried + _stacked(steps[::order], len(body.outputs) - len(initial))


def _recurrence(
    call: Call, body: Body, initial: Sequence[Tensor], rows: list[Tensor], backward: bool
) -> list[Tensor] | None:
    """All steps at once, if the body is elementwise and gives each state as ``a * state + b``."""
    length, ndim = rows[0].shape[0], rows[0].ndim
    if length == 0 or any(node.operator not in ELEMENTWISE for node in body.nodes):
        return None
    if any(x.ndim != ndim for x in rows) or any(x.ndim != ndim - 1 or not is_float(x.dtype) for x in initial):
        return None
    # One step shows whether a value from outside has more axes than a step, which would meet the axis of steps.
    one_step = call.run(body, [*initial, *(x[0] for x in rows)])
    if any(y.ndim != ndim - 1 for y in one_step):
        return None
    if any(shapes_differ(x.shape, y.shape) for x, y in zip(initial, one_step, strict=False)):
        return None
    unknowns = [Input("state", (length, *x.shape), x.dtype)() for x in initial]
    before = []
    for start, unknown, after in zip(initial, unknowns, call.run(body, [*unknowns, *rows]), strict=False):
        parts = _affine(after, unknown, unknowns)
        if parts is None:
            return None
        operands = (full((), 0, start.dtype) if x is None else x for x in (*parts, start))
        carries = Recurrence(0, backward)(*(broadcast(widen(x), unknown.shape) for x in operands))
        before.append(cast(carries, start.dtype))
    results = [
        broadcast(y, (length, *one.shape)) for y, one in zip(call.run(body, [*before, *rows]), one_step, strict=True)
    ]
    lasts = [reshape(narrow(y, 0, 0 if backward else length - 1, 1), y.shape[1:]) for y in results[: len(initial)]]
    return lasts + results[len(initial) :]


def _affine(result: Tensor, state: Tensor, unknowns: Sequence[Tensor]) -> Affine | None:
    """``result`` as ``a * state + b``, where neither depends on any state."""
    found: dict[Tensor, Affine | None] = dict.fromkeys(unknowns)
    found[state] = (full((), 1, state.dtype), None)

    def parts(node: Tensor) -> Affine | None:
        if node.id < unknowns[0].id:  # Older than the states, so it cannot depend on them.
            return None, node
        if node not in found:
            found[node] = _combine(node, [parts(x) for x in node.inputs])
        return found[node]

    return parts(result)


def _combine(node: Tensor, operands: Sequence[Affine | None]) -> Affine | None:
    known = [parts for parts in operands if parts is not None]
    if len(known) != len(operands):
        return None
    if all(factor is None for factor, _ in known):
        return None, node

    def scaled(parts: Affine, factor: Tensor | int) -> Affine:
        return None if parts[0] is None else parts[0] * factor, None if parts[1] is None else parts[1] * factor

    def plus(a: Tensor | None, b: Tensor | None) -> Tensor | None:
        return a if b is None else b if a is None else a + b

    first, last = known[0], known[-1]
    if isinstance(node.op, Broadcast):
        return first
    if is_function(node, "negative"):
        return scaled(first, -1)
    if is_function(node, "add", "subtract"):
        last = last if is_function(node, "add") else scaled(last, -1)
        return plus(first[0], last[0]), plus(first[1], last[1])
    if is_function(node, "multiply") and (first[0] is None or last[0] is None):
        return scaled(last, node.inputs[0]) if first[0] is None else scaled(first, node.inputs[1])
    return None


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": _loop, "Scan": _scan}
