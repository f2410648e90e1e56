"""Elementwise mathematics, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import DTypeError
from staticgraph.forms import arithmetic, integers
from staticgraph.importers.onnx.call import Call, Converter, numeric, plain
from staticgraph.importers.onnx.files import element_type
from staticgraph.importers.onnx.hashes import HASH
from staticgraph.importers.onnx.operators.draws import is_dropout_mask
from staticgraph.importers.onnx.operators.gradients import bare, guarded
from staticgraph.ir.dtypes import FLOAT64, INT32, INT64, Array, is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Broadcast, Sum, full, sum_over
from staticgraph.ops.cast import Cast, WithFloatForm, cast, widen
from staticgraph.ops.elementwise import ANY, apply, is_function, same_dtype, where
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.leaves import constant
from staticgraph.ops.reductions import Max
from staticgraph.ops.shaping import Ints, reshape
from staticgraph.ops.softmax import Softmax


def _arithmetic(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For operands and a result of one dtype."""

    def convert(call: Call, *xs: Tensor) -> Tensor:
        return cast(function(*map(numeric, same_dtype(call.node.operator, xs, ANY))), xs[0].dtype)

    return convert


def _primitive(name: str) -> Converter:
    return _arithmetic(functools.partial(apply, name))


def _fold(name: str) -> Converter:
    return _arithmetic(lambda *xs: functools.reduce(functools.partial(apply, name), xs))


def _comparison(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    return lambda call, a, b: function(numeric(bare(a)), numeric(bare(b)))


def _divisor(call: Call, b: Tensor) -> Tensor:
    """One that may be an integer zero is checked. Arithmetic on shapes stays bare, so that it stays known."""
    if is_float(b.dtype):
        return b
    may_be_zero = call.known.follows_data(b) if (values := call.if_known(b)) is None else not values.all()
    return cast(arithmetic.checked_divisor(numeric(b)), b.dtype) if may_be_zero else b


def _quotient(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if not call.train and is_dropout_mask(call, a, b):
        return full(a.shape, 1, a.dtype)
    if is_float(b.dtype) and call.known.follows_data(b):  # A plain scale stays bare, so that attention is recognized.
        a, b = guarded(a, b), guarded(b, b)
    divide = F.divide if is_float(a.dtype) else arithmetic.truncated_divide
    return _arithmetic(divide)(call, a, _divisor(call, b))


def _mod(call: Call, dividend: Tensor, divisor: Tensor) -> Tensor:
    remainder = arithmetic.truncated_remainder if call["fmod"] else arithmetic.remainder
    return cast(remainder(widen(numeric(dividend)), widen(numeric(_divisor(call, divisor)))), dividend.dtype)


def _power(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    known = call.if_known(exponent)
    if not is_float(x.dtype):
        return cast(_power_of_integers(cast(x, INT64), exponent, known), x.dtype)
    if is_float(exponent.dtype) and (known is None or ((known < 1) & (known != 0)).any()):
        x = guarded(x, where(exponent < 1, x, 1))
    with np.errstate(all="ignore"):
        fits = known is not None and known.astype(x.dtype).tolist() == known.tolist()
    if fits or (is_float(exponent.dtype) and exponent.dtype.itemsize <= x.dtype.itemsize):
        return x ** cast(exponent, x.dtype)
    wide = cast(x, FLOAT64)
    if is_float(exponent.dtype):
        return cast(wide ** cast(exponent, FLOAT64), x.dtype)
    # An odd exponent may round to an even float, so its last unit is a factor of its own.
    whole = cast(exponent, INT64)
    unit = whole % 2 * apply("sign", whole)
    return cast(wide ** cast(whole - unit, FLOAT64) * wide ** cast(unit, FLOAT64), x.dtype)


def _power_of_integers(x: Tensor, exponent: Tensor, known: Array | None) -> Tensor:
    with np.errstate(all="ignore"):
        whole = cast(exponent, INT64) if known is None else constant(known.astype(INT64))
    if not is_float(exponent.dtype):
        return integers.power(x, whole)
    y = cast(x, FLOAT64) ** cast(exponent, FLOAT64)
    # A whole root must not be truncated from just below its value.
    nearest = apply("rint", y)
    root = cast(where(abs(y - nearest) <= abs(y) * 1e-14, nearest, y), INT64)
    return where(F.equal(cast(whole, exponent.dtype), exponent), integers.power(x, whole), root)


def _cast(call: Call, x: Tensor) -> Tensor:
    dtype = element_type(call["to"])
    return x.inputs[1] if isinstance(x.op, WithFloatForm) and dtype == x.inputs[1].dtype else cast(x, dtype)


def _clip(call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    y = numeric(x)
    for name, given, function in (("min", low, "maximum"), ("max", high, "minimum")):
        if (bound := call.operand(name, given)) is not None:
            y = apply(function, y, cast(reshape(bound, ()), y.dtype))
    return cast(y, x.dtype)


def _is_inf(call: Call, x: Tensor) -> Tensor:
    above, below = F.equal(x, math.inf), F.equal(x, -math.inf)
    return (above & bool(call["detect_positive"])) | (below & bool(call["detect_negative"]))


def _bit_shift(call: Call, x: Tensor, count: Tensor) -> Tensor:
    if x.dtype.kind not in "iu":
        raise DTypeError(f"got {x.dtype}, expected integers")
    shift = integers.shift_left if call.choice("direction", ("LEFT", "RIGHT")) == "LEFT" else integers.shift_right
    return cast(shift(cast(x, INT64), cast(count, INT64)), x.dtype)


def log_of_sum(weights: Tensor, axes: Ints) -> Tensor:
    """``log(sum(weights))`` where the largest weight is 1. That is kept apart, or it would round tiny ones away."""
    ones = cast(F.equal(weights, 1), weights.dtype)
    return apply("log1p", sum_over(weights - ones, axes) + (sum_over(ones, axes) - 1))


def _log(x: Tensor) -> Tensor:
    """The standard asks a log-softmax that is spelled out to be as exact as the operator."""
    total = x
    while isinstance(total.op, Cast) and is_float(total.inputs[0].dtype):
        total = total.inputs[0]
    if isinstance(total.op, Sum):
        weights = total.inputs[0].inputs[0] if isinstance(total.inputs[0].op, Cast) else total.inputs[0]
        if is_function(weights, "exp") and _is_shifted(weights.inputs[0], total.op.axes):
            return cast(log_of_sum(F.exp(widen(weights.inputs[0])), total.op.axes), x.dtype)
    return F.log(guarded(x, x))


def _is_shifted(x: Tensor, axes: Ints) -> bool:
    """Whether x is something less its own maximum over ``axes``."""

    def source(node: Tensor) -> Tensor:
        return source(node.inputs[0]) if isinstance(node.op, Broadcast | Cast | WithGradient) else node

    if not is_function(x, "subtract"):
        return False
    scores, top = x.inputs[0], source(x.inputs[1])
    return top.op == Max(axes) and source(top.inputs[0]) is source(scores)


def _where(call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Attention replaces the NaN that softmax gives for a fully masked row. It must not return in the gradient."""
    if type(b.op) is Softmax and b.size != 0:
        (scores,) = b.inputs
        masked = F.equal(Max(b.op.axes)(scores), -math.inf)
        guarded = b.op(where(masked, F.stop_gradient(scores), scores))
        if is_function(condition, "not_equal") and condition.inputs == (b, b):
            condition = F.not_equal(guarded, guarded)
        b = guarded
    return where(condition, a, b)


def _hash(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return apply("scramble", cast(a, INT32), cast(b, INT32))


CONVERTERS: dict[str, Converter] = {
    HASH: _hash,
    "Abs": _primitive("absolute"),
    "Acos": plain(F.arccos),
    "Acosh": plain(F.arccosh),
    "Add": _primitive("add"),
    "And": lambda call, a, b: a & b,
    "Asin": plain(F.arcsin),
    "Asinh": plain(F.arcsinh),
    "Atan": plain(F.arctan),
    "Atanh": plain(F.arctanh),
    "BitShift": _bit_shift,
    "BitwiseAnd": _arithmetic(integers.bitwise_and),
    "BitwiseNot": _arithmetic(integers.bitwise_not),
    "BitwiseOr": _arithmetic(integers.bitwise_or),
    "BitwiseXor": _arithmetic(integers.bitwise_xor),
    "Cast": _cast,
    "CastLike": lambda call, x, like: cast(x, like.dtype),
    "Ceil": plain(F.ceil),
    "Clip": _clip,
    "Cos": _primitive("cos"),
    "Cosh": plain(F.cosh),
    "Div": _quotient,
    "Equal": _comparison(F.equal),
    "Erf": _primitive("erf"),
    "Exp": _primitive("exp"),
    "Expm1": plain(F.expm1),
    "Floor": _primitive("floor"),
    "Greater": _comparison(Tensor.__gt__),
    "GreaterOrEqual": _comparison(Tensor.__ge__),
    "IsInf": _is_inf,
    "IsNaN": plain(F.isnan),
    "Less": _comparison(Tensor.__lt__),
    "LessOrEqual": _comparison(Tensor.__le__),
    "Log": lambda call, x: cast(_log(widen(x)), x.dtype),
    "Log1p": _primitive("log1p"),
    "Max": _fold("maximum"),
    "Mean": _arithmetic(lambda *xs: functools.reduce(F.add, map(widen, xs)) / len(xs)),
    "Min": _fold("minimum"),
    "Mod": _mod,
    "Mul": _primitive("multiply"),
    "Neg": _primitive("negative"),
    "Not": lambda call, x: ~x,
    "Or": lambda call, a, b: a | b,
    "Pow": _power,
    "Reciprocal": lambda call, x: 1 / guarded(x, x),
    "Round": _primitive("rint"),
    "Sign": _primitive("sign"),
    "Sin": _primitive("sin"),
    "Sinh": plain(F.sinh),
    "Sqrt": lambda call, x: F.sqrt(guarded(x, x)),
    "Sub": _primitive("subtract"),
    "Sum": _fold("add"),
    "Tan": plain(F.tan),
    "Where": _where,
    "Xor": _comparison(F.not_equal),
}
