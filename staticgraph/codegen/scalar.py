"""The code for one element. Each language defines the types and the ``sg_`` and ``SG_`` names that it uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from staticgraph.errors import BackendError
from staticgraph.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, HALVES, INT64, TRAITS, DType, is_float, kind_of
from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Reduction
from staticgraph.ops.quantized import BYTES
from staticgraph.ops.recurrence import Accumulate, Recurrence


class Formula(NamedTuple):
    """An elementwise function of ``{0}``, ``{1}``... Both sides of a selection are computed, so there is no branch."""

    text: str
    float32: str | None = None  # Where it differs.
    signed: str | None = None  # Signed overflow is undefined in C, and must wrap as in NumPy. ``{u}`` is unsigned.
    exact: bool = False  # Of float16 values it gives a float16 value, with no rounding.


def _libm(name: str, operands: str = "{0}", vectorized: int = 0, exact: bool = False) -> Formula:
    """A function of C's library. For floats of up to ``vectorized`` bits, the headers have a form without branches."""
    float32 = f"SG_VECTORIZED({name})" if vectorized else f"SG_LIBM({name}f)"
    float64 = f"SG_VECTORIZED_F64({name})" if vectorized == 64 else f"SG_LIBM({name})"
    return Formula(f"{float64}({operands})", f"{float32}({operands})", exact=exact)


FUNCTIONS = {
    "add": Formula("{0} + {1}", signed="({u}){0} + ({u}){1}"),
    "subtract": Formula("{0} - {1}", signed="({u}){0} - ({u}){1}"),
    "multiply": Formula("{0} * {1}", signed="({u}){0} * ({u}){1}"),
    "divide": Formula("{0} / {1}"),
    "floor_divide": Formula("sg_floor_divide({0}, {1})"),
    "power": _libm("pow", "{0}, {1}", vectorized=32),
    "maximum": Formula("sg_choose(({0} > {1}) | sg_is_nan({0}), {0}, {1})", exact=True),
    "minimum": Formula("sg_choose(({0} < {1}) | sg_is_nan({0}), {0}, {1})", exact=True),
    "fmod": _libm("fmod", "{0}, {1}", vectorized=32, exact=True),
    "copysign": _libm("copysign", "{0}, {1}", exact=True),
    "where": Formula("{0} ? {1} : {2}", exact=True),
    "negative": Formula("-{0}", signed="0 - ({u}){0}", exact=True),
    "absolute": _libm("fabs", exact=True)._replace(signed="{0} < 0 ? 0 - ({u}){0} : ({u}){0}"),
    "relu": Formula("{0} <= 0 ? 0 : {0}", exact=True),
    "sign": Formula("{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}", exact=True),
    "floor": _libm("floor", exact=True),
    "rint": _libm("rint", exact=True),
    "exp": _libm("exp", vectorized=64),
    "expm1": _libm("expm1", vectorized=64),
    "log": _libm("log", vectorized=64),
    "log1p": _libm("log1p", vectorized=64),
    "sqrt": _libm("sqrt"),
    "sin": _libm("sin", vectorized=32),
    "cos": _libm("cos", vectorized=32),
    "tanh": _libm("tanh", vectorized=64),
    "sigmoid": Formula("1 / (1 + SG_VECTORIZED_F64(exp)(-{0}))", "SG_VECTORIZED(sigmoid)({0})"),
    "erf": _libm("erf", vectorized=32),
    "less": Formula("{0} < {1}"),
    "less_equal": Formula("{0} <= {1}"),
    "equal": Formula("{0} == {1}"),
    "not_equal": Formula("{0} != {1}"),
    "logical_and": Formula("{0} & {1}"),
    "logical_or": Formula("{0} | {1}"),
    "logical_not": Formula("!{0}"),
    "bitwise_and": Formula("{0} & {1}"),
    "scramble": Formula("sg_scramble({0}, {1})"),
}


HALF_NAMES = {FLOAT16: "half", BFLOAT16: "bfloat"}


def stored_type(dtype: DType) -> str:
    return TRAITS[dtype].c_type


def value_type(dtype: DType) -> str:
    """Floats of 16 bits are computed in float32 and rounded after each operator, as NumPy does."""
    return "sg_i32" if dtype == BOOL else stored_type(TRAITS[dtype].accumulator)


def loaded(dtype: DType, place: str) -> str:
    return f"sg_from_{HALF_NAMES[dtype]}({place})" if dtype in HALVES else f"({place} != 0)" if dtype == BOOL else place


def stored(dtype: DType, value: str) -> str:
    if dtype in BYTES:  # By this cast, the printer of a loop sees that it stores bytes.
        return f"({stored_type(dtype)}){value}"
    return f"sg_to_{HALF_NAMES[dtype]}({value})" if dtype in HALVES else value


def rounded(dtype: DType, value: str) -> str:
    return f"sg_round_{HALF_NAMES[dtype]}({value})" if dtype in HALVES else value


def converted(value: str, source: DType, target: DType) -> str:
    if target == BOOL:
        return f"{value} != 0"
    if target in HALVES:
        return rounded(target, value if source == FLOAT32 else f"sg_narrow_to_odd((double){value})")
    if is_float(source) and not is_float(target):
        return f"({value_type(target)})sg_truncate_{'i64' if target == INT64 else 'i32'}({value})"
    return f"({value_type(target)}){value}"


def apply(function: str, dtype: DType, operands: Sequence[str]) -> str:
    """An elementwise function whose result has ``dtype``."""
    if function not in FUNCTIONS:
        raise BackendError(f"generated code has no formula for the function {function!r}")
    formula = FUNCTIONS[function]
    if kind_of(dtype) == "i" and formula.signed is not None:
        unsigned = "sg_u64" if dtype == INT64 else "sg_u32"
        return f"({value_type(dtype)})({formula.signed.format(*operands, u=unsigned)})"
    narrow = TRAITS[dtype].accumulator == FLOAT32
    text = (formula.float32 if narrow and formula.float32 is not None else formula.text).format(*operands)
    return text if formula.exact else rounded(dtype, text)


def horner(coefficients: Sequence[float], dtype: DType, x: str) -> str:
    *rest, text = (f"({value_type(dtype)}){coefficient!r}" for coefficient in coefficients)
    for coefficient in reversed(rest):
        text = f"sg_fma({text}, {x}, {coefficient})" if dtype == FLOAT32 else f"({text}) * {x} + {coefficient}"
    return text


def _literal(value: float) -> str:
    if math.isinf(value):
        return "SG_INFINITY" if value > 0 else "(-SG_INFINITY)"
    return str(value) if value >= 0 else f"({value + 1} - 1)"  # C has no literal for the least integer.


class Accumulator:
    """For a reduction. Short runs are folded in the node's own type, and the runs in a 64-bit ``total_type``."""

    def __init__(self, node: Tensor) -> None:
        if not isinstance(node.op, Reduction):
            raise BackendError(f"the operator {node.op.name!r} names no function to fold with")
        self.node, self.op, self.total_dtype = node, node.op, TRAITS[node.dtype].total
        self.run_type, self.total_type = value_type(node.dtype), value_type(self.total_dtype)

    @property
    def identity(self) -> str:
        return _literal(self.op.identity(self.node.dtype))

    def fold(self, into: str, value: str, total: bool = False) -> str:
        dtype = self.total_dtype if total else self.node.dtype
        return f"{into} = {apply(self.op.function, dtype, [into, value])};"

    def result(self, total: str) -> str:
        return stored(self.node.dtype, f"({self.run_type}){total}")


class Direction(NamedTuple):
    axis: int
    reverse: bool


class Scan(NamedTuple):
    """Given the texts of the operands and of the carry, the result at a step; and given that, the next carry."""

    direction: Callable[[Any], Direction]
    result: Callable[[Any, DType, Sequence[str], str], str]
    next_carry: Callable[[DType, Sequence[str], str], str]


SCANS = Table[Scan](
    "generated code",
    {
        Recurrence: Scan(
            lambda op: Direction(op.axis, op.reverse),
            lambda op, dtype, operands, carry: f"step == 0 ? {operands[2]} : {carry}",
            lambda dtype, operands, result: apply(
                "add", dtype, [apply("multiply", dtype, [operands[0], result]), operands[1]]
            ),
        ),
        Accumulate: Scan(
            lambda op: Direction(op.axis, op.reverse),
            lambda op, dtype, operands, carry: (
                f"step == 0 ? {operands[0]} : {apply(op.function, dtype, [carry, *operands])}"
            ),
            lambda dtype, operands, result: result,
        ),
    },
)
