"""The values that follow from constants and shapes alone.

Shape arithmetic becomes graph like everything else. Where an operator needs a number (the sizes of a Reshape, say),
that part of the graph is evaluated here, with named sizes left as symbols.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, cast

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import Array, is_float, kind_of
from staticgraph.ir.graph import nodes_behind
from staticgraph.ir.sizes import Binding, Dim, Size, at_most, is_static, larger, positive
from staticgraph.ir.tensor import Kind, Result, Tensor
from staticgraph.ops.broadcast import Reduction
from staticgraph.ops.cast import Cast
from staticgraph.ops.elementwise import Elementwise
from staticgraph.ops.indexing import Take
from staticgraph.ops.leaves import Constant, Input, SizeValue
from staticgraph.ops.loop import Loop, Port, with_bodies
from staticgraph.ops.slicing import Concat, Pad
from staticgraph.passes.rewrites.specialize import expand

MOST_ELEMENTS = 1 << 24
FREE_SIZE = "it depends on a named size; call the module on inputs whose sizes are fixed"


class NotKnown(ShapeError):
    """A number that the graph's shape needs, and that other operands of the module might supply."""


@dataclass(frozen=True)
class Ratio:
    """``top / bottom``, where ``bottom`` is positive. Models scale sizes by floats; a bool is 0 or 1."""

    top: Dim
    bottom: Dim = 1

    @staticmethod
    def of(value: Any) -> Ratio:
        """A float counts as the simplest fraction that rounds to it, so ten times 0.7 is 7, as it is in float32."""
        if isinstance(value, Ratio):
            return value
        if not (isinstance(value, np.generic) and is_float(value.dtype)):
            return Ratio(int(value))
        if not np.isfinite(value):
            raise NotKnown(f"it is computed from {value}")
        exact = Fraction(float(value))
        tries = (exact.limit_denominator(10**digits) for digits in range(7))
        return Ratio(*next((near for near in tries if type(value)(float(near)) == value), exact).as_integer_ratio())

    def __add__(self, other: Ratio) -> Ratio:
        if self.bottom == other.bottom:
            return Ratio(self.top + other.top, self.bottom)
        return Ratio(self.top * other.bottom + other.top * self.bottom, self.bottom * other.bottom)

    def __neg__(self) -> Ratio:
        return Ratio(-self.top, self.bottom)

    def __sub__(self, other: Ratio) -> Ratio:
        return self + -other

    def __mul__(self, other: Ratio) -> Ratio:
        return Ratio(self.top * other.top, self.bottom * other.bottom)

    def floor(self) -> Dim:
        return self.top // self.bottom


ZERO, ONE = Ratio(0), Ratio(1)


class Knowledge:
    """What is known while one call of a module is traced."""

    def __init__(self) -> None:
        self._values: dict[Tensor, Array] = {}  # Of dtype object where they hold a named size.
        self._obstacles: dict[Tensor, str] = {}
        self.unit_draws: set[Tensor] = set()  # Uniform from 0 to 1.
        self._follows: dict[Tensor, bool] = {}
        self._lengths: dict[Size, None] = {}  # Of real axes, so never negative, whatever their formula.
        self._rules: dict[str, Callable[..., Ratio]] = {
            "add": Ratio.__add__,
            "subtract": Ratio.__sub__,
            "multiply": Ratio.__mul__,
            "negative": Ratio.__neg__,
            "divide": self.divide,
            "floor_divide": lambda a, b: Ratio(a.top // b.top),
            "bitwise_and": _common_bits,
            "floor": lambda x: Ratio(x.floor()),
            "maximum": self._maximum,
            "minimum": lambda a, b: -self._maximum(-a, -b),
            "absolute": lambda x: self._maximum(x, -x),
            "relu": lambda x: self._maximum(x, ZERO),
            "less": self._less,
            "less_equal": lambda a, b: ONE - self._less(b, a),
            "equal": lambda a, b: ONE - self._unequal(a, b),
            "not_equal": self._unequal,
            "logical_and": Ratio.__mul__,
            "logical_or": lambda a, b: a + b - a * b,
            "logical_not": lambda x: ONE - x,
            "where": lambda chosen, a, b: b + chosen * (a - b),
        }

    def ratios(self, x: Tensor) -> list[Ratio]:
        return [Ratio.of(item) for item in self._value(x).flat]

    def array(self, x: Tensor) -> Array:
        value = self._value(x)
        if value.dtype == object:
            raise NotKnown(FREE_SIZE)
        return value

    def follows_data(self, x: Tensor) -> bool:
        """Whether x depends on the values of an input, and not just on weights, constants and sizes."""
        for node in nodes_behind(x, known=self._follows):
            is_source = isinstance(node.op, Input | Port | Loop)
            self._follows[node] = is_source or any(self._follows[operand] for operand in node.inputs)
        return self._follows[x]

    def divide(self, a: Ratio, b: Ratio) -> Ratio:
        if b.top != 0 and self._never_negative(b.top):
            return Ratio(a.top * b.bottom, a.bottom * b.top)
        if b.top != 0 and self._never_negative(-b.top):
            return self.divide(-a, -b)
        raise NotKnown(f"it is a quotient by {b.top}")

    def _value(self, x: Tensor) -> Array:
        nodes = nodes_behind(x, known=ChainMap[Tensor, object](self._values, self._obstacles))  # type: ignore[arg-type]
        for node in nodes:
            inherited = (self._obstacles[operand] for operand in node.inputs if operand in self._obstacles)
            if obstacle := next(inherited, None) or _obstacle(node):
                self._obstacles[node] = obstacle
        if x in self._obstacles:
            raise NotKnown(self._obstacles[x])
        with np.errstate(all="ignore"):
            for node in nodes:
                self._values[node] = self._evaluate(node)
        return self._values[x]

    def _evaluate(self, node: Tensor) -> Array:
        op, operands = node.op, [self._values[x] for x in node.inputs]
        if isinstance(op, SizeValue) and isinstance(op.size, Size):
            self._lengths[op.size] = None
            return np.asarray(Ratio(op.size), object)
        if op.kind is Kind.COMPOSITE:
            return self._value(op.expand(*node.inputs))
        if isinstance(op, Result):
            return np.asarray(operands[0][op.index])
        if isinstance(op, Loop) and all(operand.dtype != object for operand in operands):
            return cast(Array, cast(Loop, with_bodies(node, expand)).reference(*operands))
        if all(operand.dtype != object for operand in operands):
            return np.asarray(op.reference(*operands))
        value = np.asarray(self._symbolic(node, operands), object)
        if not all(is_static((item.top, item.bottom)) for item in value.flat):
            return value
        numbers = [item.top if item.bottom == 1 else item.top / item.bottom for item in value.flat]
        return np.array(numbers).astype(node.dtype).reshape(value.shape)

    def _symbolic(self, node: Tensor, operands: list[Array]) -> Any:
        op = node.op
        if isinstance(op, Take) and operands[1].dtype != object:
            return op.reference(*operands)
        exact = [np.array([Ratio.of(item) for item in x.flat], object).reshape(x.shape) for x in operands]
        if op.kind is Kind.VIEW or isinstance(op, Concat | Pad):
            return op.reference(*exact)
        if isinstance(op, Elementwise) and op.function in self._rules:
            return np.frompyfunc(self._rules[op.function], len(exact), 1)(*exact)
        if isinstance(op, Cast):
            return np.frompyfunc(functools.partial(self._cast, kind_of(op.dtype)), 1, 1)(*exact)
        if isinstance(op, Reduction):
            fold = np.frompyfunc(self._rules[op.function], 2, 1)
            return functools.reduce(lambda x, axis: fold.reduce(x, axis, keepdims=True), op.axes, exact[0])
        raise NotKnown(FREE_SIZE)

    def _never_negative(self, size: Dim) -> bool:
        return at_most(0, size) or any(at_most(length, size) for length in self._lengths)

    def _less(self, a: Ratio, b: Ratio) -> Ratio:
        gap = (b - a).top
        if self._never_negative(-gap):
            return ZERO
        return ONE if self._never_negative(gap - 1) else Ratio(positive(gap))

    def _unequal(self, a: Ratio, b: Ratio) -> Ratio:
        return self._less(a, b) + self._less(b, a)

    def _maximum(self, a: Ratio, b: Ratio) -> Ratio:
        gap = (a - b).top
        if self._never_negative(gap):
            return a
        if self._never_negative(-gap):
            return b
        return Ratio(larger(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)

    def _cast(self, kind: str, x: Ratio) -> Ratio:
        if kind == "b":
            return self._unequal(x, ZERO)
        if kind == "f" or x.bottom == 1:
            return x
        return Ratio(self._maximum(x, ZERO).floor() - self._maximum(-x, ZERO).floor())


def _common_bits(a: Ratio, b: Ratio) -> Ratio:
    """Of a size and a fixed mask, as in rounding a size down to a multiple of 8."""
    size, mask = (a.top, b.top) if isinstance(b.top, int) else (b.top, a.top)
    if isinstance(mask, Size):
        raise NotKnown(FREE_SIZE)
    if mask < 0:
        return Ratio(size) - _common_bits(Ratio(size), Ratio(~mask))
    return Ratio(sum(size // 2**bit % 2 * 2**bit for bit in range(mask.bit_length()) if mask >> bit & 1))


def _obstacle(node: Tensor) -> str | None:
    if isinstance(node.op, Port):
        return "it changes from step to step of a loop"
    if isinstance(node.op, Loop):
        inside = (inner for inner in node.op.body.nodes if not isinstance(inner.op, Port))
        if any(isinstance(inner.op, SizeValue) or _obstacle(inner) for inner in inside):
            return FREE_SIZE
    if node.op.kind in (Kind.LEAF, Kind.HOST) and not isinstance(node.op, Constant):
        source = "a weight" if node.name is None else f"the input {node.name!r}"
        return f"it depends on the values of {source}; pass a constant in its place, or make it an initializer"
    if not is_static(node.shape):
        return FREE_SIZE
    if node.count > MOST_ELEMENTS:
        return f"it is computed from a tensor of shape {node.shape}, which is too large"
    try:
        if not isinstance(node.op, SizeValue | Constant):
            node.op.bind(Binding({}))
    except ShapeError:
        return FREE_SIZE
    return None
