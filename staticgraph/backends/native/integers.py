"""Products with a weight of bytes, as sums of integers.

The other operand is either quantized too, and the sums are then exact, or under ``precision="int8"`` it is quantized by
the driver as it is read. A matmul runs on the convolution's driver, with its rows as the pixels of one line. The
weights are packed by plain operators, which are hoisted. Scales end up in the epilogue, or in the load if they vary
along the depth, as they do in a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from staticgraph.backends.native.blocks import Tile
from staticgraph.backends.native.convolution.design import Design, choose, winograd_tiles
from staticgraph.backends.native.convolution.forward import (
    Planned,
    PlannedConvolution,
    least_cycles,
    problem_of,
    taps_in_use,
)
from staticgraph.backends.native.convolution.geometry import Problem, Sweep
from staticgraph.backends.native.cpu import Machine, ceil_div
from staticgraph.backends.native.microkernels import I8
from staticgraph.ir.dtypes import FLOAT32, INT8, INT32, UINT8, Array, extremes
from staticgraph.ir.extents import typical, varies
from staticgraph.ir.graph import Graph, evaluate
from staticgraph.ir.tensor import Kind, Spec, Tensor
from staticgraph.ops.broadcast import Broadcast, Sum, broadcast, full
from staticgraph.ops.cast import Cast, Copy, Saturate
from staticgraph.ops.cast import cast as converted
from staticgraph.ops.convolution import ConvolutionPass, Deconvolution
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.elementwise import is_function
from staticgraph.ops.indexing import Take
from staticgraph.ops.leaves import Constant, constant
from staticgraph.ops.pooling import MaxPooling
from staticgraph.ops.precision import int8_weight, may_quantize, output_axes
from staticgraph.ops.quantized import BYTES, Quantized, as_quantized, run_length, varying_axes
from staticgraph.ops.shaping import Ints, reshape, transpose
from staticgraph.ops.slicing import pad

LEAST_SCALED_CHANNELS = 16  # With fewer to a scale, floats are faster.
LEAST_GROUP_CHANNELS = 8
MOST_TERMS = 1 << 16  # Of a sum that fits 32 bits.


@dataclass(frozen=True)
class IntegerEinsum(Einsum, Planned):
    """Of the activation, the packed weights, the activation's least value, and perhaps the weights' sums."""

    shape: Ints

    def infer(self, a: Tensor, *weights: Tensor) -> Spec:
        return Spec(self.shape, FLOAT32)

    def reference(self, *operands: Array) -> Array:
        raise NotImplementedError(self.name)

    def tile(self, x: Tensor, is_result: bool) -> Tile:
        labels, roles = self.out if is_result else self.a, self.roles
        channels = roles.columns if is_result else roles.depth
        return Tile(tuple(map(labels.index, roles.rows)), tuple(map(labels.index, channels)), ())


def column_axes(node: Tensor) -> Ints:
    return cast(IntegerEinsum, node.op).tile(node, is_result=True).column_axes


class _Layer(NamedTuple):
    """A matmul or a convolution, in the same terms."""

    problem: Problem
    # Each takes a tensor like the weight, or one that is repeated along some of its axes.
    as_filters: Callable[[Tensor], Tensor]  # To (groups, outputs, channels, taps).
    on_result: Callable[[Tensor], Tensor | None]  # None if it varies along an axis that the result lacks.
    on_input: Callable[[Tensor], Tensor | None]
    through: Callable[[Tensor], Tensor | None]  # The same, from the input to the result.
    planned: Callable[[Problem, Design], Planned]


def _relabelled(x: Tensor, labels: Ints, wanted: Ints) -> Tensor | None:
    own = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    if not set(own) <= set(wanted):
        return None
    squeezed = reshape(x, [size for size in x.shape if size != 1])
    ordered = transpose(squeezed, [own.index(label) for label in wanted if label in own])
    return reshape(ordered, [x.shape[labels.index(label)] if label in own else 1 for label in wanted])


def _matmul(node: Tensor, place: int, machine: Machine) -> _Layer:
    given, w = cast(Einsum, node.op), node.inputs[place]
    op = given if place else Einsum(given.b, given.a, given.out)
    _, row_labels, depth_labels, column_labels = op.roles
    depth, columns = (math.prod(w.dims[op.b.index(x)] for x in role) for role in (depth_labels, column_labels))
    rows = math.prod(node.dims[op.out.index(label)] for label in row_labels)
    order = [op.b.index(label) for label in column_labels + depth_labels]
    units = () if machine.cpu.portable else (1, min(typical(rows), 2))  # Tiles of six and four cover any even number.
    return _Layer(
        Problem((Sweep(1, 1), Sweep(rows, rows)), 1, depth, columns, machine, units=units),
        lambda x: reshape(transpose(x, order), (1, columns, depth, 1)),
        lambda x: _relabelled(x, op.b, op.out),
        lambda x: _relabelled(x, op.b, op.a),
        lambda x: _relabelled(x, op.a, op.out),
        lambda problem, design: IntegerEinsum(problem, design, False, op.a, op.b, op.out, node.dims),
    )


def _convolution(node: Tensor, machine: Machine) -> _Layer:
    op, problem = cast(ConvolutionPass, node.op), problem_of(node, machine)
    backward, w, flops = isinstance(op, Deconvolution), node.inputs[1], op.flops(node)

    def as_filters(x: Tensor) -> Tensor:
        filters = reshape(x, (op.groups, w.dims[0] // op.groups, w.dims[1], problem.taps))
        return transpose(filters, (0, 2, 1, 3)) if backward else filters

    def on_channels(axis: int) -> Callable[[Tensor], Tensor | None]:
        def moved(x: Tensor) -> Tensor | None:
            fits = varying_axes(x) <= ({axis} if axis == 0 or op.groups == 1 else set())
            return reshape(x, (1, x.count, *[1] * (x.ndim - 2))) if fits else None

        return moved

    return _Layer(
        problem,
        as_filters,
        on_channels(int(backward)),
        on_channels(int(not backward)),
        lambda x: x if varying_axes(x) <= {0} else None,
        lambda own, design: PlannedConvolution(own, design, backward, op.window, op.groups, direct_flops=flops),
    )


def _layer(node: Tensor, place: int, machine: Machine) -> _Layer:
    return _matmul(node, place, machine) if isinstance(node.op, Einsum) else _convolution(node, machine)


def _with_one_output(node: Tensor, place: int) -> Tensor:
    """The product with weights of ones, which would give all outputs of a group the same sum."""
    w, operands = node.inputs[place], list(node.inputs)
    axes = () if isinstance(node.op, ConvolutionPass) and node.op.groups > 1 else output_axes(node, place) or ()
    operands[place] = full(tuple(1 if axis in axes else size for axis, size in enumerate(w.shape)), 1, FLOAT32)
    return node.op(*operands)


def _known(x: Tensor) -> Array | None:
    """The value of a few operators on constants."""
    pending = [x]
    while pending:
        node = pending.pop()
        if not (isinstance(node.op, Constant | Cast) or node.op.kind is Kind.VIEW):
            return None
        pending += node.inputs
    while not isinstance(x.op, Constant | Cast):  # Views may have sizes that vary, and change no value.
        (x,) = x.inputs
    return None if varies(*x.shape) else np.asarray(evaluate(Graph([x]), {})[x])


def _is_whole(x: Quantized) -> bool:
    """Whether its zero point is one number that its bytes can hold."""
    if (zero := x.zero) is None:
        return True
    if zero.count != 1:
        return False
    if (value := _known(zero)) is not None:
        low, high = extremes(x.values.dtype)
        return bool(np.isin(value, np.arange(low, high + 1)).all())
    while zero.op.kind is Kind.VIEW:
        (zero,) = zero.inputs
    return isinstance(zero.op, Cast) and zero.inputs[0].dtype == x.values.dtype


def saturating(node: Tensor) -> Tensor:
    """Quantizing as one operator, which needs a tenth of the instructions on a small processor."""
    if not isinstance(node.op, Cast) or node.dtype not in BYTES or node.inputs[0].dtype != FLOAT32:
        return node
    (x,), zero = node.inputs, None
    for function, end in zip(("minimum", "maximum"), extremes(node.dtype)[::-1], strict=True):
        if not is_function(x, function) or not isinstance(x.inputs[1].op, Broadcast):
            return node
        if (value := _known(x.inputs[1])) is None or (value != end).any():
            return node
        x = x.inputs[0]
    if is_function(x, "add") and isinstance(x.inputs[1].op, Broadcast):
        x, zero = x.inputs[0], x.inputs[1].inputs[0]
    if not is_function(x, "rint") or not _is_whole(Quantized(node, zero=zero)):
        return node
    whole = full((), 0, INT32) if zero is None else converted(zero, INT32)
    return Saturate(node.dtype)(x.inputs[0], broadcast(whole, x.shape))


def pooling_bytes(node: Tensor) -> Tensor:
    """The largest byte gives the largest value, so the values are never stored."""
    x = as_quantized(node.inputs[0]) if isinstance(node.op, MaxPooling) else None
    if x is None or not (varying_axes(x.scale) | varying_axes(x.zero)) <= {0, 1}:
        return node
    if x.scale is not None and ((scale := _known(x.scale)) is None or not (scale > 0).all()):
        return node
    is_filled = all(axis.has_no_empty_window for axis in cast(MaxPooling, node.op).window.axes)
    return x._replace(values=node.op(x.values)).dequantized() if is_filled else node


def _signed(w: Quantized) -> Quantized:
    """With no zero point if that is known to be the middle."""
    middle = 128 * (w.values.dtype == UINT8)
    values = converted(converted(w.values, INT32) - middle, INT8) if middle else w.values
    zero = full((1,) * values.ndim, 0, FLOAT32) if w.zero is None else w.zero
    known = _known(zero)
    return Quantized(values, w.scale, None if known is not None and (known == middle).all() else zero - middle)


def _packed(filters: Tensor, problem: Problem, design: Design) -> list[Tensor]:
    """As convolution.h and gemm_integer.h read them, and for words of bytes their sums over each tap or run."""
    groups, outputs, channels, taps = filters.dims
    by_taps, order = transpose(filters, (3, 0, 1, 2)), taps_in_use(problem)
    if not np.array_equal(order, np.arange(taps)):
        by_taps = Take()(by_taps, constant(order))
    if design.lanewise:
        return [Copy()(transpose(by_taps, (2, 1, 0, 3)))]
    machine = problem.machine
    panel, word = machine.panel, 1 if machine.cpu.portable else machine.microkernel.depth_interleave
    panels, channels = ceil_div(outputs, panel), problem.packed_channels
    whole = pad(by_taps, (0,) * 4, (taps, groups, panels * panel, channels))
    words = reshape(whole, (taps, groups, panels, panel, channels // word, word))
    runs = reshape(whole, (taps, groups, panels, panel, problem.runs, channels // problem.runs))
    parts = [words, Sum((5,))(converted(runs, INT32))] if word == 4 else [words]
    return [Copy()(transpose(part, (1, 2, 0, 4, 3, 5))) for part in parts]


def _gains(problem: Problem, in_floats: Machine) -> bool:
    """On a small processor the flash counts most. Elsewhere, narrow groups are faster as lanes of floats."""
    if problem.machine.cpu.portable:
        return not problem.run or problem.groups == 1
    if not problem.run and problem.in_channels * problem.taps > MOST_TERMS:
        return False
    is_narrow = problem.groups > 1 and min(problem.in_channels, problem.out_channels) < LEAST_GROUP_CHANNELS
    if is_narrow or problem.in_channels < (LEAST_SCALED_CHANNELS if problem.run else 2):
        return False
    plain = replace(problem, machine=in_floats, run=0)
    return not (problem.run and winograd_tiles(plain)) or least_cycles(problem, True) < least_cycles(plain, True)


def lower(node: Tensor, invariant: Collection[int], machine: Machine) -> Tensor:
    place = int8_weight(node) if may_quantize(node) else None
    if place is None or place not in invariant or varies(*node.inputs[place].shape):
        return node
    in_floats, machine = machine, replace(machine, operand=I8, winograd=False)
    layer = _layer(node, place, machine)
    x, w = node.inputs[1 - place], _signed(cast(Quantized, as_quantized(node.inputs[place])))
    scale = full((1,) * w.values.ndim, 1, FLOAT32) if w.scale is None else w.scale
    after, given = layer.on_result(scale), as_quantized(x)
    zero = None if w.zero is None else layer.on_result(w.zero)
    if zero is None and w.zero is not None:
        return node

    step = (
        None
        if given is None
        else layer.through(full((1,) * x.ndim, 1, FLOAT32) if given.scale is None else given.scale)
    )
    if given is not None and after is not None and step is not None and _is_whole(given):
        after, problem = after * step, layer.problem
        is_lanewise = choose(problem.usual, True).lanewise
        x = given._replace(scale=None).dequantized() if is_lanewise else given.values
        least = extremes(given.values.dtype)[0] - (
            full((), 0, FLOAT32) if given.zero is None else reshape(given.zero, ())
        )
    elif machine.precision != "int8":
        return node
    else:
        if after is None:
            if (before := layer.on_input(scale)) is None:
                return node
            x = x * before
        problem, least = replace(layer.problem, run=run_length(layer.problem.in_channels)), full((), -128, FLOAT32)
    if not _gains(problem, in_floats):
        return node

    def product(layer: _Layer, weights: Tensor) -> Tensor:
        own = replace(layer.problem, run=problem.run)
        design = choose(own.usual, True)
        packed, *sums = _packed(layer.as_filters(weights), own, design)
        return layer.planned(own, design)(x, packed, least, *sums)

    y = product(layer, w.values)
    if zero is not None:
        thin = _with_one_output(node, place)
        y = y - product(_layer(thin, place, machine), full(thin.inputs[place].shape, 1, INT8)) * zero
    return y if after is None else y * after
