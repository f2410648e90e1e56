"""Operators on single elements. Their operands have one shape: ``apply`` adds the broadcasts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import DTypeError, ShapeError
from staticgraph.ir.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, Array, DType, finfo, is_float, kind_of
from staticgraph.ir.extents import Extent
from staticgraph.ir.sizes import Size, shapes_differ
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import broadcast, common_shape
from staticgraph.ops.cast import cast
from staticgraph.ops.leaves import as_tensor, is_untyped

FLOATS, NUMBERS, INTEGERS, BOOLS, ANY = "f", "fi", "i", "b", "fiub"
KIND_NAMES = {FLOATS: "floats", NUMBERS: "floats or signed integers", INTEGERS: "signed integers", BOOLS: "bool"}
SCRAMBLE_FACTORS = (0x7FEB352D, 0x846CA68B)  # Chris Wellons's "lowbias32" mixer, with shifts 16, 15, 16.


class Rule(NamedTuple):
    reference: Callable[..., Any]
    accepts: str
    gradient: Callable[..., Sequence[Tensor | None]] | None = None  # Of gy, y and the operands.
    compares: bool = False
    cheap: bool = True  # Costs less to compute again than to load.


@dataclass(frozen=True)
class Elementwise(Op):
    kind = Kind.MAP
    function: str

    @property
    def name(self) -> str:
        return self.function

    @property
    def cheap(self) -> bool:
        return RULES[self.function].cheap

    def infer(self, *xs: Tensor) -> Spec:
        if any(shapes_differ(x.shape, xs[0].shape) for x in xs):
            raise ShapeError(f"{self.name}: got {' and '.join(str(x.shape) for x in xs)}, expected equal shapes")
        return Spec(xs[0].shape, BOOL if RULES[self.function].compares else xs[-1].dtype)

    def reference(self, *xs: Array) -> Array:
        return np.asarray(RULES[self.function].reference(*xs))

    def gradient(self, gy: Tensor, y: Tensor, *xs: Tensor) -> Sequence[Tensor | None]:
        rule = RULES[self.function].gradient
        return rule(gy, y, *xs) if rule else [None] * len(xs)


def same_dtype(where: str, values: Sequence[Any], accepts: str = FLOATS) -> list[Tensor]:
    """The values as tensors of one dtype, which plain numbers take from the others."""
    typed = [value if is_untyped(value) else as_tensor(value, where) for value in values]
    dtype = next((value.dtype for value in typed if isinstance(value, Tensor)), None)
    if dtype is None:
        dtypes = [as_tensor(value, where).dtype for value in values]
        dtype = next((dtype for dtype in dtypes if is_float(dtype)), FLOAT32 if accepts == FLOATS else dtypes[0])
    if kind_of(dtype) not in accepts:
        raise DTypeError(f"{where}: got {dtype}, expected {KIND_NAMES[accepts]}; convert with F.cast")
    tensors = [as_tensor(value, where, dtype) for value in typed]
    if any(tensor.dtype != dtype for tensor in tensors):
        got = " and ".join(str(tensor.dtype) for tensor in tensors)
        raise DTypeError(f"{where}: got {got}, expected one dtype; convert with F.cast")
    return tensors


def _broadcasting(function: str, tensors: Sequence[Tensor]) -> Tensor:
    shape = common_shape(function, [tensor.shape for tensor in tensors])
    return Elementwise(function)(*(broadcast(tensor, shape, function) for tensor in tensors))


_NORMAL_RANGES = {dtype: (float(finfo(dtype).tiny), float(finfo(dtype).max)) for dtype in (*HALVES, FLOAT32)}


def _holds(dtype: DType, value: Any) -> bool:
    """Whether a plain number keeps its magnitude in a float dtype. A named size may be any number."""
    if isinstance(value, Size | Extent):
        return dtype not in HALVES
    limits = _NORMAL_RANGES[dtype]
    if isinstance(value, list | tuple):
        return all(_holds(dtype, item) for item in value)
    if not isinstance(value, int | float | np.integer | np.floating):
        return True
    return not (0 < abs(float(value)) < limits[0] or limits[1] < abs(float(value)) < math.inf)


def apply(function: str, *values: Any) -> Tensor:
    """Beside a number that their dtype cannot hold, floats are computed in a wider one and rounded once."""
    tensors = same_dtype(function, values, RULES[function].accepts)
    dtype = tensors[0].dtype
    plain = [value for value in values if is_untyped(value)]
    if dtype not in _NORMAL_RANGES or len(plain) == len(values) or all(_holds(dtype, value) for value in plain):
        return _broadcasting(function, tensors)
    wider = FLOAT32 if dtype in HALVES else FLOAT64
    operands = (value if is_untyped(value) else cast(x, wider) for value, x in zip(values, tensors, strict=True))
    result = apply(function, *operands)
    return result if RULES[function].compares else cast(result, dtype)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    condition = as_tensor(condition, "where")
    if condition.dtype != BOOL:
        raise DTypeError(f"where: got a condition of {condition.dtype}, expected bool")
    return _broadcasting("where", [condition, *same_dtype("where", (x, y), ANY)])


def _sigmoid(x: Array) -> Any:
    wide = x.astype(np.promote_types(x.dtype, FLOAT32), copy=False)
    return (1 / (1 + np.exp(-wide))).astype(x.dtype, copy=False)


@functools.cache
def _erf_over_x() -> np.polynomial.Chebyshev:
    ratio = np.vectorize(lambda square: math.erf(math.sqrt(square)) / math.sqrt(square))
    return np.polynomial.Chebyshev.interpolate(ratio, 17, domain=[0, 16])


def _erf(x: Array) -> Any:
    """NumPy has no erf. Below float64 a polynomial is right to the last place, and much faster."""
    if x.dtype == FLOAT64:
        return np.fromiter(map(math.erf, x.flat), FLOAT64, x.size).reshape(x.shape)
    clipped = np.clip(x, -4, 4).astype(FLOAT64)
    return (clipped * _erf_over_x()(clipped * clipped)).astype(x.dtype)


def _scramble(a: Array, b: Array) -> Any:
    bits = np.atleast_1d(a ^ b).view(np.uint32)
    for shift, factor in zip((16, 15), SCRAMBLE_FACTORS, strict=True):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return (bits ^ (bits >> 16)).view(np.int32).reshape(a.shape)


def _power(a: Array, b: Array) -> Any:
    """NumPy takes a square root for some layouts of an exponent of 0.5, which is not C's pow at -0.0 and -inf."""
    half = b == 0.5
    return np.power(np.where(half & ((a == 0) | (a == -np.inf)), np.abs(a), a) if half.any() else a, b)


def _power_gradient(gy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # The inner selections keep infinities out of the unused branch, where a second derivative would meet them.
    flat = apply("equal", b, 0)
    at_zero = apply("equal", a, 0)
    slope = gy * (b * a ** where(flat & at_zero, 1, b - 1))
    # With a finite slope, b = 0 already gives 0, and leaving it so keeps the mixed derivative.
    slope = where(flat & apply("not_equal", slope, slope), 0, slope)
    return slope, gy * (y * apply("log", where(at_zero & (b >= 0), 1, a)))


def _choose(gy: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    return where(first, gy, 0), where(first, 0, gy)


RULES: dict[str, Rule] = {
    "add": Rule(np.add, NUMBERS, lambda gy, y, a, b: (gy, gy)),
    "subtract": Rule(np.subtract, NUMBERS, lambda gy, y, a, b: (gy, -gy)),
    "multiply": Rule(np.multiply, NUMBERS, lambda gy, y, a, b: (gy * b, gy * a)),
    "divide": Rule(np.divide, FLOATS, lambda gy, y, a, b: (gy / b, -(gy / b) * y), cheap=False),
    "floor_divide": Rule(np.floor_divide, INTEGERS, cheap=False),
    "power": Rule(_power, FLOATS, _power_gradient, cheap=False),
    "maximum": Rule(np.maximum, NUMBERS, lambda gy, y, a, b: _choose(gy, a >= b)),
    "minimum": Rule(np.minimum, NUMBERS, lambda gy, y, a, b: _choose(gy, a <= b)),
    "fmod": Rule(np.fmod, FLOATS, lambda gy, y, a, b: (gy, gy * apply("rint", (y - a) / b)), cheap=False),
    "copysign": Rule(np.copysign, FLOATS, lambda gy, y, a, b: (gy * (apply("sign", a) * apply("sign", y)), None)),
    "where": Rule(np.where, ANY, lambda gy, y, condition, a, b: (None, *_choose(gy, condition))),
    "negative": Rule(np.negative, NUMBERS, lambda gy, y, x: (-gy,)),
    "absolute": Rule(np.absolute, NUMBERS, lambda gy, y, x: (gy * apply("sign", x),)),
    # The mask comes from y, so that x need not be kept.
    "relu": Rule(lambda x: np.maximum(x, x.dtype.type(0)), FLOATS, lambda gy, y, x: (where(y > 0, gy, 0),)),
    "sign": Rule(np.sign, NUMBERS, lambda gy, y, x: (where(False, gy, 0),)),
    "floor": Rule(np.floor, FLOATS, lambda gy, y, x: (where(False, gy, 0),)),
    "rint": Rule(np.rint, FLOATS, lambda gy, y, x: (where(False, gy, 0),)),
    "exp": Rule(np.exp, FLOATS, lambda gy, y, x: (gy * y,), cheap=False),
    "expm1": Rule(np.expm1, FLOATS, lambda gy, y, x: (gy * apply("exp", x),), cheap=False),
    "log": Rule(np.log, FLOATS, lambda gy, y, x: (gy / x,), cheap=False),
    "log1p": Rule(np.log1p, FLOATS, lambda gy, y, x: (gy / (1 + x),), cheap=False),
    "sqrt": Rule(np.sqrt, FLOATS, lambda gy, y, x: (gy / (y + y),), cheap=False),
    "sin": Rule(np.sin, FLOATS, lambda gy, y, x: (gy * apply("cos", x),), cheap=False),
    "cos": Rule(np.cos, FLOATS, lambda gy, y, x: (-gy * apply("sin", x),), cheap=False),
    "tanh": Rule(np.tanh, FLOATS, lambda gy, y, x: (gy * (1 - y * y),), cheap=False),
    "sigmoid": Rule(_sigmoid, FLOATS, lambda gy, y, x: (gy * (y * (1 - y)),), cheap=False),
    "erf": Rule(_erf, FLOATS, lambda gy, y, x: (gy * (apply("exp", -x * x) * (2 / math.sqrt(math.pi))),), cheap=False),
    "less": Rule(np.less, ANY, compares=True),
    "less_equal": Rule(np.less_equal, ANY, compares=True),
    "equal": Rule(np.equal, ANY, compares=True),
    "not_equal": Rule(np.not_equal, ANY, compares=True),
    "logical_and": Rule(np.logical_and, BOOLS),
    "logical_or": Rule(np.logical_or, BOOLS),
    "logical_not": Rule(np.logical_not, BOOLS),
    "bitwise_and": Rule(np.bitwise_and, INTEGERS),
    "scramble": Rule(_scramble, INTEGERS),  # A 32-bit hash of the exclusive or of two int32 values.
}


def is_function(node: Tensor, *functions: str) -> bool:
    return isinstance(node.op, Elementwise) and node.op.function in functions
