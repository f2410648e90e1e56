"""Operators on single elements. ONNX broadcasts their operands by itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from staticgraph.errors import ArgumentError
from staticgraph.exporters.onnx_export.builder import Value
from staticgraph.exporters.onnx_export.idioms import IDIOMS
from staticgraph.exporters.onnx_export.translator import Rules, Translator
from staticgraph.functions.special import erfc
from staticgraph.ir.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, INT32, INT64, is_below_int32
from staticgraph.ir.sizes import Dim, Shape, larger
from staticgraph.ir.tensor import Op, Tensor
from staticgraph.ops.broadcast import Broadcast, full
from staticgraph.ops.cast import Cast, Copy, cast, widen
from staticgraph.ops.elementwise import SCRAMBLE_FACTORS, Elementwise, apply, where
from staticgraph.ops.formulas import Polynomial, polynomial
from staticgraph.ops.indexing import CheckIndex, Take
from staticgraph.ops.leaves import constant
from staticgraph.ops.softmax import Softplus

UINT32 = np.dtype("uint32")


def _scramble(onnx: Translator, a: Value, b: Value) -> Value:
    def mixed(bits: Value, shift: int) -> Value:
        return onnx.op("BitwiseXor", bits, onnx.op("BitShift", bits, onnx.constant(shift, UINT32), direction="RIGHT"))

    bits = onnx.cast(onnx.op("BitwiseXor", a, b), UINT32)
    for shift, factor in zip((16, 15), SCRAMBLE_FACTORS, strict=True):
        bits = onnx.op("Mul", mixed(bits, shift), onnx.constant(factor, UINT32))
    return mixed(bits, 16)


def _small_sigmoid(onnx: Translator, x: Value) -> Value:
    """onnxruntime's Sigmoid has an absolute error, so it is 0 far below zero. This form keeps the digits there."""
    below_zero = onnx.op("Exp", onnx.op("Min", x, onnx.constant(0, x.dtype)))
    return onnx.guard("Mul", onnx.op("Sigmoid", onnx.guard("Abs", x)), below_zero)


def _log1p(x: Tensor) -> Tensor:
    """The ratio makes up for what rounding ``1 + x`` loses."""
    wide = widen(x)
    rounded = wide + 1
    log = apply("log", rounded)
    return cast(
        where(apply("equal", rounded, 1), wide, where(log < np.inf, log * (wide / (rounded - 1)), log)), x.dtype
    )


def _expm1(x: Tensor) -> Tensor:
    wide = widen(x)
    small = where(abs(wide) < 1, wide, 0)
    near = apply("tanh", small * 0.5) * (apply("exp", small) + 1)
    return cast(where(abs(wide) < 1, near, apply("exp", wide) - 1), x.dtype)


def _polynomial(onnx: Translator, node: Tensor, op: Polynomial, x: Tensor) -> Tensor:
    *rest, highest = op.coefficients
    return functools.reduce(lambda total, term: total * x + term, reversed(rest), full(x.shape, highest, x.dtype))


def _double_erf(x: Tensor) -> Tensor:
    """onnxruntime has no float64 Erf: the Taylor series below 1, and the complement from there."""
    series = (2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18))
    return where(abs(x) >= 1, apply("sign", x) * (1 - erfc(abs(x))), x * polynomial(x * x, series))


class InTensors(NamedTuple):
    """A function that is written with others, unless ONNX has it for float32 and below."""

    formula: Callable[..., Tensor]
    float32: str | None = None


# An operator of ONNX, or a function that spells it out.
FUNCTIONS: dict[str, str | Callable[..., Value] | InTensors] = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "negative": "Neg",
    "absolute": "Abs",
    "relu": "Relu",
    "sign": "Sign",
    "floor": "Floor",
    "rint": "Round",
    "exp": "Exp",
    "log": "Log",
    "sqrt": "Sqrt",
    "sin": "Sin",
    "cos": "Cos",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "erf": InTensors(_double_erf, float32="Erf"),
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
    "bitwise_and": "BitwiseAnd",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
    "floor_divide": Translator.floor_divide,
    "expm1": InTensors(_expm1),
    "fmod": lambda onnx, a, b: onnx.op("Mod", a, b, fmod=1),
    "copysign": InTensors(lambda a, b: abs(a) * where((b < 0) | (1 / b < 0), full((), -1, a.dtype), 1)),
    "log1p": InTensors(_log1p),
    "not_equal": lambda onnx, a, b: onnx.op("Not", onnx.op("Equal", a, b, dtype=BOOL)),
    "scramble": _scramble,
    "where": lambda onnx, condition, a, b: onnx.op("Where", condition, a, b, dtype=a.dtype),
}


def _joint_shape(shapes: Sequence[Shape], whole: Shape) -> Shape:
    """What broadcasting gives, for shapes that each broadcast to ``whole``."""
    joint: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        joint.append(whole[axis] if whole[axis] in sizes else functools.reduce(larger, sizes) if sizes else 1)
    return tuple(joint)


def _elementwise(onnx: Translator, node: Tensor, op: Elementwise, *xs: Tensor) -> Value | Tensor:
    function, dtype = op.function, xs[-1].dtype
    if function in IDIOMS and (idiom := IDIOMS[function](onnx, *xs)) is not None:
        return idiom
    if function not in FUNCTIONS:
        raise ArgumentError(f"export_onnx: standard ONNX has no form of {function!r} ({node.origin})")
    if function == "sigmoid" and dtype not in HALVES and node not in onnx.before_products:
        return _small_sigmoid(onnx, onnx.value(xs[0]))
    form = FUNCTIONS[function]
    if isinstance(form, InTensors):
        if form.float32 is None or dtype == FLOAT64:
            return form.formula(*xs)
        form = form.float32
    operands = [onnx.compact(x) for x in xs]
    shape = _joint_shape([x.shape or () for x in operands], node.shape)
    if is_below_int32(dtype) and not function.startswith("logical"):
        first = int(function == "where")
        operands[first:] = [onnx.cast(x, INT32) for x in operands[first:]]
    if isinstance(form, str):
        result = onnx.op(form, *operands, dtype=BOOL if node.dtype == BOOL else None)
    else:
        result = form(onnx, *operands)
    return onnx.cast(result, node.dtype)._replace(shape=shape)


def _unchanged(onnx: Translator, node: Tensor, op: Op, x: Tensor) -> Value:
    return onnx.compact(x)


def _check_index(onnx: Translator, node: Tensor, op: CheckIndex, x: Tensor) -> Tensor:
    """ONNX has no assertion, but a Gather past the end must fail."""
    wide = cast(x, INT64)
    return x + Take()(constant(np.zeros(1, x.dtype)), cast((wide < op.low) | (wide >= op.high), INT32))


def _softplus(onnx: Translator, node: Tensor, op: Softplus, x: Tensor) -> Value | Tensor:
    return onnx.op("Softplus", onnx.value(x)) if x.dtype == FLOAT32 else op.expand(x)


RULES: Rules = {
    Elementwise: _elementwise,
    Polynomial: _polynomial,
    Softplus: _softplus,
    Cast: lambda onnx, node, op, x: onnx.cast(onnx.compact(x), op.dtype),
    Broadcast: _unchanged,
    Copy: _unchanged,
    CheckIndex: _check_index,
}
