"""Arithmetic, comparisons and activations, with PyTorch's type promotion and its gradients at kinks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

import staticgraph.functions as F
from staticgraph.forms import arithmetic, integers
from staticgraph.importers.torch.operators.table import Call, add_rows, converts, in_dtype, require, working
from staticgraph.importers.torch.tape import Layout
from staticgraph.importers.torch.tensors import dtype_of
from staticgraph.ir.dtypes import BOOL, FLOAT64, INT64, finfo, is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply

_Formula = Callable[..., Tensor]


def _promoting(count: int) -> Callable[[_Formula], _Formula]:
    """The first ``count`` arguments come in the result's dtype."""
    return lambda formula: (
        lambda call, *args: formula(*(x if x is None else call.promoted(x) for x in args[:count]), *args[count:])
    )


def _like(operand: Any) -> Any:
    """As far as PyTorch's type promotion looks."""
    if isinstance(operand, Layout):
        return torch.empty((1,) * bool(operand.shape), dtype=operand.dtype)
    return 0.0 if isinstance(operand, float | torch.SymFloat) else operand if isinstance(operand, bool) else 0


def _comparing(formula: _Formula) -> _Formula:
    def convert(call: Call, a: Any, b: Any) -> Tensor:
        dtype = dtype_of(torch.result_type(*map(_like, call.layouts)))
        return formula(*(in_dtype(x, dtype if is_float(dtype) else working(dtype)) for x in (a, b)))

    return convert


def _bitwise(on_bools: _Formula, on_integers: _Formula) -> _Formula:
    def convert(call: Call, *xs: Any) -> Tensor:
        if call.dtype == BOOL:
            return on_bools(*(in_dtype(x, BOOL) for x in xs))
        return on_integers(*map(call.promoted, xs))

    return convert


def _shifted(shift: _Formula, call: Call, x: Any, count: Any) -> Tensor:
    return shift(in_dtype(x, INT64), in_dtype(count, INT64))


def _rounding(formula: _Formula) -> _Formula:
    return lambda x: formula(x) if is_float(x.dtype) else x


@functools.cache
def _share_at_a_tie(name: str, with_tensor: bool = True) -> float:
    """Of the gradient, for the first operand. It differs between releases of PyTorch, so we ask the installed one."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), requires_grad=True)
        return float(torch.autograd.grad(getattr(torch, name)(x, torch.zeros(()) if with_tensor else 0), x)[0])


def _extreme(pick: _Formula, share: float, a: Tensor, b: Tensor) -> Tensor:
    """``pick`` itself gives all of a tie's gradient to its first operand."""
    if share == 1 or not is_float(a.dtype):
        return pick(a, b)
    return pick(b, a) if share == 0 else F.where(F.equal(a, b), a / 2 + b / 2, pick(a, b))


def _ignoring_nan(name: str, pick: _Formula, a: Tensor, b: Tensor) -> Tensor:
    best = _extreme(pick, _share_at_a_tie(name), a, b)
    return F.where(F.not_equal(b, b), a, F.where(F.not_equal(a, a), b, best))


def _clamp(with_tensors: bool, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    share = _share_at_a_tie("clamp", with_tensors)
    x = x if low is None else _extreme(F.maximum, share, x, low)
    return x if high is None else _extreme(F.minimum, share, x, high)


def _dividing(form: _Formula) -> _Formula:
    return lambda a, b: form(a, arithmetic.checked_divisor(b))


def _divide(a: Tensor, b: Tensor, rounding: str | None = None) -> Tensor:
    if rounding is None:
        return a / b
    return _dividing(arithmetic.floor_divide if rounding == "floor" else arithmetic.truncated_divide)(a, b)


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(call: Call, base: Any, exponent: Any) -> Tensor:
    if is_float(call.dtype):
        return call.promoted(base) ** call.promoted(exponent)
    return integers.power(in_dtype(base, INT64), in_dtype(exponent, INT64))


@converts("add.Tensor add.Scalar")
def _add(call: Call, a: Any, b: Any, alpha: Any) -> Tensor:
    return call.promoted(a) + (call.promoted(b) if alpha == 1 else call.promoted(b) * alpha)


@converts("sub.Tensor sub.Scalar")
def _subtract(call: Call, a: Any, b: Any, alpha: Any) -> Tensor:
    return call.promoted(a) - (call.promoted(b) if alpha == 1 else call.promoted(b) * alpha)


@converts("nan_to_num")
def _nan_to_num(call: Call, x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if not is_float(x.dtype):
        return x
    most = float(finfo(x.dtype).max)
    ends = F.where(x > 0, in_dtype(most if high is None else high, x.dtype), -most if low is None else low)
    return F.where(F.isfinite(x), x, F.where(F.isnan(x), nan or 0, ends))


def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return F.where(x * beta > threshold, x, F.softplus(x * beta) / beta)


def _hardswish(x: Tensor) -> Tensor:
    return F.where(x <= -3, 0, F.where(x >= 3, x, x * (x + 3) / 6))


# Where PyTorch's derivative is finite, that of its decomposition may not be. So these keep clear of their bad points.
def _sinc(x: Tensor) -> Tensor:
    angle = math.pi * F.where(F.equal(x, 0), 1, x)
    return F.where(F.equal(x, 0), 1, F.sin(angle) / angle)


def _angle(y: Tensor, x: Tensor) -> Tensor:
    is_origin = F.equal(y, 0) & F.equal(x, 0)
    return F.where(is_origin, F.stop_gradient(F.arctan2(y, x)), F.arctan2(y, F.where(is_origin, 1, x)))


def _times_log(log: _Formula, pole: int, x: Tensor, y: Tensor) -> Tensor:
    is_zero = F.equal(x, 0) & ((y <= pole) | F.isinf(y))
    return x * log(F.where(is_zero, pole + 1, y))


_SAME_NAMES = "cos cosh digamma erf erfc erfinv exp expm1 gelu lgamma log log10 log1p log2 rsqrt sigmoid silu sin sinh"
add_rows(
    {
        **{name: getattr(F, name) for name in f"{_SAME_NAMES} sqrt tan tanh".split()},
        **{name: getattr(F, f"arc{name[1:]}") for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
        **{f"special_{name}": getattr(F, name) for name in ("erfcx", "log_ndtr", "ndtri")},
        "abs": abs,
        "neg": operator.neg,
        "reciprocal": lambda x: 1 / x,
        "sign": lambda x: F.where(F.not_equal(x, x), 0, F.sign(x)),
        "sgn": lambda x: require(False, "sgn, which is for complex numbers (use sign),"),
        "ceil": _rounding(F.ceil),
        "floor": _rounding(F.floor),
        "round": _rounding(F.rint),
        "trunc": _rounding(F.fix),
        "round.decimals": lambda x, digits: F.rint(x * 10.0**digits) / 10.0**digits,
        "exp2": lambda x: F.exp(x * math.log(2)),
        "relu": lambda x: F.relu(x) if is_float(x.dtype) else F.maximum(x, 0),
        "leaky_relu": lambda x, k: F.where(x > 0, x, x * k) if isinstance(k, Tensor) else F.leaky_relu(x, k),
        "elu": lambda x, alpha, scale, inner: scale * F.where(x > 0, x, alpha * F.expm1(F.minimum(x, 0) * inner)),
        "celu": lambda x, alpha: F.where(x > 0, x, alpha * F.expm1(F.minimum(x, 0) / alpha)),
        "sinc": _sinc,
        "hardtanh": lambda x, low, high: F.where(x <= low, low, F.where(x >= high, high, x)),
        "hardsigmoid": lambda x: F.relu6(x + 3) / 6,
        "hardswish": _hardswish,
        "softplus": _softplus,
        "log_sigmoid": lambda x: -F.softplus(-x),
        "mish": lambda x: x * F.tanh(F.softplus(x)),
    },
    _promoting(1),
)
add_rows(
    {
        "mul.Tensor mul.Scalar": operator.mul,
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
        "floor_divide floor_divide.Scalar": _dividing(arithmetic.floor_divide),
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _dividing(arithmetic.remainder),
        "fmod.Tensor fmod.Scalar": _dividing(arithmetic.truncated_remainder),
        "maximum": functools.partial(_extreme, F.maximum, 0.5),
        "minimum": functools.partial(_extreme, F.minimum, 0.5),
        "fmax": functools.partial(_ignoring_nan, "fmax", F.maximum),
        "fmin": functools.partial(_ignoring_nan, "fmin", F.minimum),
        "atan2": _angle,
        "xlogy.Tensor": functools.partial(_times_log, F.log, 0),
        "special_xlog1py": functools.partial(_times_log, F.log1p, -1),
        "hypot": lambda a, b: F.sqrt(F.square(cast(a, FLOAT64)) + F.square(cast(b, FLOAT64))),
        "copysign.Tensor copysign.Scalar": functools.partial(apply, "copysign"),
        "special_zeta": F.zeta,
    },
    _promoting(2),
)
add_rows({"clamp": functools.partial(_clamp, False), "clamp.Tensor": functools.partial(_clamp, True)}, _promoting(3))
add_rows(
    {f"{name}.Tensor {name}.Scalar": getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
    | {"eq.Tensor eq.Scalar": F.equal, "ne.Tensor ne.Scalar": F.not_equal},
    _comparing,
)
converts("logical_not bitwise_not")(_bitwise(F.logical_not, integers.bitwise_not))
for _name in ("and", "or", "xor"):
    converts(f"logical_{_name} bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor")(
        _bitwise(getattr(F, f"logical_{_name}"), getattr(integers, f"bitwise_{_name}"))
    )
for _name, _short, _shift in (
    ("left", "__lshift__", integers.shift_left),
    ("right", "__rshift__", integers.shift_right),
):
    converts(
        f"bitwise_{_name}_shift.Tensor bitwise_{_name}_shift.Tensor_Scalar bitwise_{_name}_shift.Scalar_Tensor "
        f"{_short}.Tensor {_short}.Scalar"
    )(functools.partial(_shifted, _shift))
add_rows(
    {
        "where.self": lambda call, mask, a, b: F.where(
            cast(mask, BOOL), in_dtype(a, call.dtype), in_dtype(b, call.dtype)
        ),
        "isnan": lambda call, x: F.not_equal(x, x),
        "isinf": lambda call, x: F.isinf(x) if is_float(x.dtype) else F.not_equal(x, x),
        "signbit": lambda call, x: (
            apply("copysign", 1, x) < 0 if is_float(x.dtype) else in_dtype(x, working(x.dtype)) < 0
        ),
        "polygamma": lambda call, n, x: F.polygamma(n, call.promoted(x)),
    }
)
