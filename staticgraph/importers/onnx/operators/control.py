"""Branches and loops.

They stay in the graph wherever their shapes allow. A branch whose condition is known is chosen at once, a loop whose
shapes change is unrolled, and a Scan that is a linear recurrence becomes that one operator.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import FormatError, ShapeError
from staticgraph.functions.checks import one_axis
from staticgraph.functions.control import cond, scan, while_loop
from staticgraph.importers.onnx.call import Call, Converter, counted
from staticgraph.importers.onnx.operators.sequences import TensorList
from staticgraph.importers.onnx.structure import Body
from staticgraph.ir.dtypes import INT64, is_float
from staticgraph.ir.sizes import larger, shapes_differ
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Broadcast, broadcast, full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import is_function
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import Input, constant
from staticgraph.ops.recurrence import Recurrence
from staticgraph.ops.shaping import move_axis, reshape
from staticgraph.ops.slicing import narrow

MOST_STEPS = 10_000
# They do the same to a stack of steps as to each step.
ELEMENTWISE = ("Add", "Constant", "Div", "Exp", "Identity", "Mul", "Neg", "Relu", "Sigmoid", "Sub", "Tanh")

Affine = tuple[Tensor | None, Tensor | None]  # The factor of the state and the rest. None is zero.


def _if(call: Call, condition: Tensor) -> list[Tensor]:
    branches = [functools.partial(call.run, call[name], []) for name in ("then_branch", "else_branch")]
    if call.if_known(condition) is None:
        with contextlib.suppress(ShapeError):  # The branches differ in shape, so the condition must be known.
            return list(cond(condition, *branches))
    return branches[0 if call.array("condition", condition).item() else 1]()


def _stacked(steps: Sequence[Sequence[Tensor]], count: int) -> list[Tensor]:
    if count and not steps:
        raise ShapeError("it runs no step, so the shape of what it collects is not known")
    return [F.stack(parts) for parts in zip(*steps, strict=True)]


def _check_steps(steps: int) -> None:
    if steps > MOST_STEPS:
        raise FormatError(f"it runs more than {MOST_STEPS} steps, which is too many to unroll")


def _loop(call: Call, trips: Tensor | None, condition: Tensor | None, *initial: Tensor) -> list[Tensor]:
    carries_sequence = any(isinstance(x, TensorList) for x in initial)
    for form in () if carries_sequence else (_counted_loop, _conditional_loop):
        with contextlib.suppress(ShapeError):
            return form(call, trips, condition, initial)
    return _unrolled_loop(call, trips, condition, initial)


def _counted_loop(
    call: Call, trips: Tensor | None, condition: Tensor | None, initial: Sequence[Tensor]
) -> list[Tensor]:
    """One whose condition always holds."""
    (length,), true = counted("trip count", call.sizes("trip count", trips), 1), constant(np.array(True))

    def check(going: Tensor) -> None:
        if condition is not None and not call.array("condition", going).item():
            raise ShapeError("the loop ends early")

    def step(carry: list[Tensor], _: None) -> tuple[list[Tensor], list[Tensor]]:
        going, *results = call.run(call["body"], [carry[0], true, *carry[1:]])
        check(going)
        return [carry[0] + 1, *results[: len(initial)]], results[len(initial) :]

    check(true if condition is None else condition)
    last, stacks = scan(step, [constant(np.array(0, INT64)), *initial], length=larger(length, 0))
    return [*last[1:], *stacks]


def _conditional_loop(
    call: Call, trips: Tensor | None, condition: Tensor | None, initial: Sequence[Tensor]
) -> list[Tensor]:
    if len(call["body"].outputs) != 1 + len(initial) or (trips is None and condition is None):
        raise ShapeError("what it collects has a length that depends on data")
    known = None if trips is None else call.if_known(trips)
    # Exporters write a huge trip count for none. A gradient needs a bound, and a call that would pass it is refused.
    most = max(0, int(known.item())) if known is not None and known.item() < 2**31 - 1 else MOST_STEPS
    within_bound = CheckIndex(0, most + 1, "Loop: the number of steps")

    def goes_on(carry: list[Tensor]) -> Tensor:
        has_trips = carry[0] >= 0 if trips is None else carry[0] < reshape(trips, ())
        return has_trips if condition is None else has_trips & carry[1]

    def step(carry: list[Tensor]) -> list[Tensor]:
        going, *results = call.run(call["body"], carry)
        return [within_bound(carry[0] + 1), reshape(going, ()), *results]

    first = [constant(np.array(0, INT64)), constant(np.array(True)) if condition is None else reshape(condition, ())]
    return list(while_loop(goes_on, step, [*first, *initial], max_steps=most + 1)[2:])


def _unrolled_loop(
    call: Call, trips: Tensor | None, condition: Tensor | None, initial: Sequence[Tensor]
) -> list[Tensor]:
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
    results = _recurrence(call, body, initial, rows, backward) or _any_scan(call, body, initial, rows, backward)
    axes, directions = each("scan_output_axes", outputs), each("scan_output_directions", outputs)
    return results[:states] + [
        move_axis(F.flip(y, 0) if bool(flag) != backward else y, 0, one_axis("axis", axis, y.ndim))
        for y, axis, flag in zip(results[states:], axes, directions, strict=True)
    ]


def _any_scan(call: Call, body: Body, initial: Sequence[Tensor], rows: list[Tensor], backward: bool) -> list[Tensor]:
    def step(carried: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = call.run(body, [*carried, *row])
        return results[: len(initial)], results[len(initial) :]

    last, stacks = scan(step, list(initial), rows, reverse=backward)
    return [*last, *stacks]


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
