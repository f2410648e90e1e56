"""Division that rounds down or towards zero, its remainders, and roots. For floats and signed integers."""

from __future__ import annotations

from staticgraph.ir.dtypes import is_float
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.formulas import with_gradient_of
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import Constant


def checked_divisor(b: Tensor) -> Tensor:
    """Integers have no infinity, so a call that divides one by zero is refused."""
    if is_float(b.dtype) or (isinstance(b.op, Constant) and b.op.reference().all()):
        return b
    return b * CheckIndex(1, 2, "integer division by zero: the divisor")(cast(apply("not_equal", b, 0), b.dtype))


def quotient_and_remainder(a: Tensor, b: Tensor | Dim) -> tuple[Tensor, Tensor]:
    """Python's ``divmod``, for integers."""
    quotient = apply("floor_divide", a, b)
    return quotient, a - quotient * b


def _has_other_sign(rest: Tensor, b: Tensor) -> Tensor:
    return apply("not_equal", rest, 0) & apply("not_equal", rest < 0, b < 0)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if not is_float(a.dtype):
        return apply("floor_divide", a, b)
    # floor(a / b) would give 10 for 1 // 0.1, since the quotient is rounded first. The remainder is exact.
    rest = apply("fmod", a, b)
    near = (a - rest) / b - cast(_has_other_sign(rest, b), a.dtype)
    low = apply("floor", near)
    whole = apply("copysign", where(near - low > 0.5, low + 1, low), a / b)
    flat = apply("floor", a + b)  # Its gradients are zeros, and never NaN.
    return with_gradient_of("floor_divide", where(apply("equal", b, 0), a / b, whole), flat)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """What ``floor_divide`` leaves. It has the sign of b, unless it is zero."""
    if not is_float(a.dtype):
        return quotient_and_remainder(a, b)[1]
    rest = apply("fmod", a, b)
    return where(_has_other_sign(rest, b), rest + b, rest)


def truncated_divide(a: Tensor, b: Tensor) -> Tensor:
    if is_float(a.dtype):
        return apply("copysign", apply("floor", abs(a / b)), a / b)
    quotient = floor_divide(a, b)
    is_rounded_away = apply("not_equal", a < 0, b < 0) & apply("not_equal", quotient * b, a)
    return where(is_rounded_away, quotient + 1, quotient)


def truncated_remainder(a: Tensor, b: Tensor) -> Tensor:
    """What ``truncated_divide`` leaves. It has the sign of a."""
    return apply("fmod", a, b) if is_float(a.dtype) else a - truncated_divide(a, b) * b


def root(x: Tensor, p: float) -> Tensor:
    """``x ** (1 / p)``, with a gradient of 0 at 0 as a norm has."""
    if p == 1:
        return x
    is_zero = apply("equal", x, 0)
    safe = where(is_zero, 1, x)
    return where(is_zero, 0, apply("sqrt", safe) if p == 2 else safe ** (1 / p))
