"""Loops as ONNX's ``Scan``, ``Loop`` and ``If``."""

from __future__ import annotations

from staticgraph.exporters.onnx_export.builder import END, Value
from staticgraph.exporters.onnx_export.reductions import summand
from staticgraph.exporters.onnx_export.translator import Rules, Translator
from staticgraph.ir.dtypes import BOOL, INT64
from staticgraph.ir.sizes import Shape, at_most, positive
from staticgraph.ir.tensor import Result, Tensor
from staticgraph.ops.loop import Loop, Role
from staticgraph.ops.recurrence import Accumulate, Recurrence


def _one_step(onnx: Translator, op: Loop, ports: dict[Tensor, Value]) -> list[Value]:
    """The next carries and the collected values, in the subgraph that is being built."""
    onnx.bind(ports)
    return [onnx.value(value) for value in op.body.next_carries + op.body.collected]


def _scan(onnx: Translator, op: Loop, operands: list[Value]) -> list[Value]:
    body, slices = op.body, op.body.of_role(Role.SLICE, operands)
    with onnx.subgraph() as step:
        ports = {port: step.input(port.dtype, port.shape) for port in (*body.carries, *slices)}
        step.outputs = _one_step(onnx, op, ports | body.of_role(Role.CAPTURE, operands))
    attributes = {
        "body": step,
        "num_scan_inputs": len(slices),
        "scan_input_directions": [int(op.reverse)] * len(slices),
    }
    if body.collected:
        attributes["scan_output_directions"] = [int(op.reverse)] * len(body.collected)
    starts, rows = operands[: len(body.carries)], list(slices.values())
    if at_most(1, op.length):
        return onnx.several("Scan", [*starts, *rows], step.outputs, **attributes)
    # onnxruntime fails on a Scan of no steps. It then takes one on a row of zeros, whose results are left out.
    has_steps, first_axis = positive(op.length), onnx.constant([0])
    rows = [onnx.op("Pad", x, onnx.sizes([0, 1 - has_steps]), onnx.constant(0, x.dtype), first_axis) for x in rows]
    results = onnx.several("Scan", [*starts, *rows], step.outputs, **attributes)
    both = [[onnx.op("Unsqueeze", x, first_axis) for x in pair] for pair in zip(starts, results, strict=False)]
    lasts = [onnx.op("Gather", onnx.op("Concat", *pair, axis=0), onnx.scalar(has_steps, INT64)) for pair in both]
    return lasts + [onnx.slice(stack, {0: (0, op.length, 1)}) for stack in results[len(starts) :]]


def _counted(onnx: Translator, op: Loop, operands: list[Value]) -> list[Value]:
    body, count = op.body, len(op.body.carries)
    steps, zero, one = operands[0] if op.limited else onnx.scalar(op.length, INT64), onnx.constant(0), onnx.constant(1)
    with onnx.subgraph() as step:
        index, goes_on = step.input(INT64, ()), step.input(BOOL, ())
        ports = {port: step.input(port.dtype, port.shape) for port in body.carries}
        row = onnx.op("Sub", onnx.op("Sub", steps, one), index) if op.reverse else index
        for port, rows in body.of_role(Role.SLICE, operands).items():
            ports[port] = onnx.op("Gather", rows, row)
        values = _one_step(onnx, op, ports | body.of_role(Role.CAPTURE, operands))
        if op.limited:
            goes_on = onnx.op("Less", onnx.op("Add", index, one), values[0], dtype=BOOL)._replace(shape=())
        step.outputs = [goes_on, *values]
    starts = onnx.op("Less", zero, steps, dtype=BOOL) if op.limited else onnx.constant(True, BOOL)
    results = onnx.several("Loop", [onnx.scalar(op.length, INT64), starts, *operands[:count]], values, body=step)

    def stack(rows: Value, shape: Shape) -> Value:
        taken = onnx.reshape(results[0], (1,)) if op.limited else onnx.size(op.length)
        # After no step at all, a runtime cannot know the shape of the rows.
        rows = onnx.op("Reshape", rows, onnx.op("Concat", taken, onnx.sizes(shape), axis=0), allowzero=1)
        rows = onnx.slice(rows, {0: (-1, -END, -1)}) if op.reverse else rows
        if not op.limited:
            return rows
        widths = onnx.op("Concat", onnx.constant([0]), onnx.op("Sub", onnx.size(op.length), taken), axis=0)
        return onnx.op("Pad", rows, widths, onnx.constant(0, rows.dtype), onnx.constant([0]))

    return results[:count] + [
        stack(rows, value.shape) for rows, value in zip(results[count:], body.collected, strict=True)
    ]


def _branch(onnx: Translator, op: Loop, operands: list[Value]) -> list[Value]:
    body, count = op.body, len(op.body.carries)
    shapes = [port.shape for port in body.carries] + [(1, *value.shape) for value in body.collected]
    with onnx.subgraph() as taken:
        ports = dict(zip(body.ports, operands, strict=True))
        ports |= {port: onnx.reshape(rows, port.shape) for port, rows in body.of_role(Role.SLICE, operands).items()}
        taken.outputs = list(map(onnx.reshape, _one_step(onnx, op, ports), shapes))
    with onnx.subgraph() as skipped:
        zeros = (onnx.expand(onnx.constant(0, value.dtype), (1, *value.shape)) for value in body.collected)
        skipped.outputs = [*operands[:count], *zeros]
    runs = onnx.op("Less", onnx.constant(0), operands[0], dtype=BOOL)
    return onnx.several("If", [runs], taken.outputs, then_branch=taken, else_branch=skipped)


def _loop(onnx: Translator, node: Tensor, op: Loop, *operands: Tensor) -> list[Value]:
    values = [onnx.value(x) for x in operands]
    if op.length == 0:
        return values  # Its stacks are empty, so only carries are asked for.
    if op.limited:
        return (_branch if op.length == 1 else _counted)(onnx, op, values)
    return (_scan if op.body.of_role(Role.SLICE, operands) else _counted)(onnx, op, values)


def _recurrence(onnx: Translator, node: Tensor, op: Recurrence, a: Tensor, b: Tensor, start: Tensor) -> Value:
    # The start is nearly always a broadcast along the axis, which need not be carried out.
    source = onnx.compact(start)
    source = onnx.reshape(source, (1,) * (node.ndim - len(source.shape or ())) + (source.shape or ()))
    order = [op.axis, *(axis for axis in range(node.ndim) if axis != op.axis)]
    shape = tuple(node.shape[axis] for axis in order[1:])
    first = onnx.expand(onnx.op("Gather", source, onnx.constant(-1 if op.reverse else 0), axis=op.axis), shape)
    with onnx.subgraph() as step:
        carry, factor, term = (step.input(node.dtype, shape) for _ in range(3))
        step.outputs = [onnx.op("Add", onnx.op("Mul", factor, carry), term)._replace(shape=shape), carry]
    directions = {"scan_input_directions": [int(op.reverse)] * 2, "scan_output_directions": [int(op.reverse)]}
    rows = [onnx.transpose(onnx.value(x), order) for x in (a, b)]
    steps = onnx.several("Scan", [first, *rows], step.outputs, body=step, num_scan_inputs=2, **directions)[1]
    return onnx.transpose(steps, [order.index(axis) for axis in range(node.ndim)])


def _accumulate(onnx: Translator, node: Tensor, op: Accumulate, x: Tensor) -> Value | Tensor:
    if op.function == "add":
        terms = summand(onnx, x, x.shape[op.axis])
        return onnx.cast(onnx.op("CumSum", terms, onnx.constant(op.axis), reverse=int(op.reverse)), x.dtype)
    return op.product_before(x) * x


RULES: Rules = {
    Loop: _loop,
    Result: lambda onnx, node, op, several: onnx.results[several][op.index]._replace(shape=None),
    Accumulate: _accumulate,
    Recurrence: _recurrence,
}
