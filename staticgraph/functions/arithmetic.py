"""Elementwise mathematics, with NumPy's broadcasting."""

from __future__ import annotations

from typing import Any

from staticgraph.errors import ArgumentError
from staticgraph.forms import arithmetic as forms
from staticgraph.functions.checks import Operand, floats, from_axis, number, widened
from staticgraph.ir.dtypes import FLOAT64, as_dtype, is_float
from staticgraph.ir.sizes import Size
from staticgraph.ir.tensor import Tensor
from staticgraph.ops import elementwise
from staticgraph.ops.cast import Cast, Identity, StopGradient, widen
from staticgraph.ops.cast import cast as convert
from staticgraph.ops.elementwise import apply
from staticgraph.ops.formulas import with_gradient_of
from staticgraph.ops.leaves import as_tensor, is_untyped

__all__ = [
    "absolute",
    "add",
    "bias",
    "cast",
    "clip",
    "cos",
    "divide",
    "equal",
    "erf",
    "exp",
    "floor_divide",
    "linear_interpolate",
    "log",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "pow",
    "power",
    "remainder",
    "rsqrt",
    "scale",
    "sin",
    "sqrt",
    "stop_gradient",
    "subtract",
    "where",
]


def add(a: Operand, b: Operand | None = None, *others: Operand) -> Tensor:
    """``a + b``, or the sum of any number of floats or integers. The operands broadcast.

    >>> run(F.add([[1], [2]], [10, 20]))
    [[11, 21], [12, 22]]
    """
    first, *rest = elementwise.same_dtype("add", (a,) if b is None else (a, b, *others), elementwise.NUMBERS)
    return sum(rest, first) if rest else Identity()(first)


def subtract(a: Operand, b: Operand) -> Tensor:
    """``a - b``, for floats or integers. The operands broadcast.

    >>> run(F.subtract([5, 7], 1))
    [4, 6]
    """
    return apply("subtract", a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    """``a * b``, for floats or integers. The operands broadcast.

    >>> run(F.multiply([[1], [2]], [3, 4]))
    [[3, 4], [6, 8]]
    """
    return apply("multiply", a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    """``a / b``, for floats. The operands broadcast.

    >>> run(F.divide([1.0, 3.0], 2))
    [0.5, 1.5]
    """
    return apply("divide", a, b)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """``a // b``, for floats or integers: the quotient rounded down, as in Python. The operands broadcast.

    An integer division by zero raises ``sg.BoundsError``. The gradient is 0.

    >>> run(F.floor_divide([7, -7], 2))
    [3, -4]
    """
    a, b = elementwise.same_dtype("floor_divide", (a, b), elementwise.NUMBERS)
    return convert(forms.floor_divide(widen(a), forms.checked_divisor(widen(b))), a.dtype)


def remainder(a: Operand, b: Operand) -> Tensor:
    """``a % b``, for floats or integers: what ``floor_divide`` leaves, with the sign of ``b``. The operands broadcast.

    >>> run(F.remainder([7, -7], 4))
    [3, 1]
    """
    a, b = elementwise.same_dtype("remainder", (a, b), elementwise.NUMBERS)
    rest = forms.remainder(widen(a), forms.checked_divisor(widen(b)))
    if is_float(a.dtype):  # In Python a zero has the sign of b too.
        rest = with_gradient_of("remainder", apply("copysign", rest, widen(b)), rest)
    return convert(rest, a.dtype)


def power(a: Operand, b: Operand) -> Tensor:
    """``a ** b``, for floats; also called ``pow``. The operands broadcast.

    The gradient of ``a`` is 0 where ``b = 0``, and that of ``b`` is 0 where ``a = 0`` and ``b >= 0``.

    >>> run(F.pow([-2.0, 3.0], 2))
    [4.0, 9.0]
    """
    return apply("power", a, b)


def negative(x: Operand) -> Tensor:
    """``-x``. Elementwise, in the shape of ``x``.

    >>> run(F.negative([1, -2]))
    [-1, 2]
    """
    return apply("negative", x)


def absolute(x: Operand) -> Tensor:
    """``abs(x)``. Elementwise, in the shape of ``x``. The gradient at 0 is 0.

    >>> run(F.absolute([-1.5, 2.0]))
    [1.5, 2.0]
    """
    return apply("absolute", x)


def exp(x: Operand) -> Tensor:
    """``e ** x``. Elementwise, in the shape of ``x``.

    >>> run(F.exp([0.0, 1.0]))
    [1.0, 2.718]
    """
    return apply("exp", x)


def log(x: Operand) -> Tensor:
    """The natural logarithm: -inf at 0, and NaN below. Elementwise, in the shape of ``x``.

    >>> run(F.log([1.0, 0.0, -1.0]))
    [0.0, -inf, nan]
    """
    return apply("log", x)


def sqrt(x: Operand) -> Tensor:
    """The square root. Elementwise, in the shape of ``x``.

    >>> run(F.sqrt([4.0, 9.0]))
    [2.0, 3.0]
    """
    return apply("sqrt", x)


def rsqrt(x: Operand) -> Tensor:
    """``1 / sqrt(x)``. Elementwise, in the shape of ``x``.

    >>> run(F.rsqrt([4.0, 16.0]))
    [0.5, 0.25]
    """
    x = floats("rsqrt", x)
    return convert(1 / apply("sqrt", widen(x)), x.dtype)


def sin(x: Operand) -> Tensor:
    """The sine of ``x`` radians. Elementwise, in the shape of ``x``.

    >>> run(F.sin([0.0, np.pi / 2]))
    [0.0, 1.0]
    """
    return apply("sin", x)


def cos(x: Operand) -> Tensor:
    """The cosine of ``x`` radians. Elementwise, in the shape of ``x``.

    >>> run(F.cos([0.0, np.pi]))
    [1.0, -1.0]
    """
    return apply("cos", x)


def erf(x: Operand) -> Tensor:
    """The error function. Elementwise, in the shape of ``x``.

    >>> run(F.erf([0.0, 1.0]))
    [0.0, 0.843]
    """
    return apply("erf", x)


def maximum(x1: Operand, x2: Operand) -> Tensor:
    """The larger of two values. The operands broadcast. At a tie the whole gradient goes to ``x1``.

    >>> run(F.maximum([1.0, 4.0], 2))
    [2.0, 4.0]
    """
    return apply("maximum", x1, x2)


def minimum(x1: Operand, x2: Operand) -> Tensor:
    """The smaller of two values. The operands broadcast. At a tie the whole gradient goes to ``x1``.

    >>> run(F.minimum([1.0, 4.0], 2))
    [1.0, 2.0]
    """
    return apply("minimum", x1, x2)


def equal(a: Operand, b: Operand) -> Tensor:
    """Where ``a`` equals ``b``, as bool. The operands broadcast.

    >>> run(F.equal([1, 2], 2))
    [False, True]
    """
    return apply("equal", a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    """Where ``a`` differs from ``b``, as bool. The operands broadcast.

    >>> run(F.not_equal([1, 2], 2))
    [True, False]
    """
    return apply("not_equal", a, b)


def clip(x: Operand, x_min: float | None, x_max: float | None) -> Tensor:
    """``x`` limited to ``[x_min, x_max]``, in its own shape. One bound may be ``None``.

    The gradient passes on the bounds too.

    >>> run(F.clip([-2.0, 0.5, 2.0], 0, 1))
    [0.0, 0.5, 1.0]
    """
    y = floats("clip", x)
    low = None if x_min is None else number("clip", "x_min", x_min)
    high = None if x_max is None else number("clip", "x_max", x_max)
    if (low is None and high is None) or (low is not None and high is not None and not low <= high):
        raise ArgumentError(f"clip: got x_min={x_min} and x_max={x_max}, expected one or both, with x_min <= x_max")
    y = y if low is None else apply("maximum", y, low)
    return y if high is None else apply("minimum", y, high)


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    """``x`` where the bool ``condition`` holds, else ``y``. All three broadcast.

    >>> run(F.where([True, False], [1.0, 2.0], 0))
    [1.0, 0.0]
    """
    return elementwise.where(condition, x, y)


def cast(x: Operand | Size, typ: Any) -> Tensor:
    """``x`` in its own shape and another dtype: rounded between floats, truncated to integers, ``x != 0`` for bool.

    Only a cast between floats has a gradient. A named size becomes a scalar tensor.

    >>> run(F.cast([1.9, -1.9], "int32"))
    [1, -1]
    """
    dtype = as_dtype(typ, "cast")
    # Python's own numbers must not pass through float32 on the way.
    plain = not isinstance(x, Size) and is_untyped(x)
    tensor = as_tensor(x, "cast", (FLOAT64 if is_float(dtype) else None) if plain else dtype)
    return Identity()(tensor) if tensor.dtype == dtype else Cast(dtype)(tensor)


def stop_gradient(x: Operand) -> Tensor:
    """``x``, in its own shape, as a constant to ``sg.grad``.

    >>> x = sg.constant([3.0])
    >>> run(sg.grad(x * F.stop_gradient(x), x))
    [3.0]
    """
    return StopGradient()(as_tensor(x, "stop_gradient"))


def bias(x: Operand, y: Operand, axis: int = 1) -> Tensor:
    """``x + y``, where y has the sizes of x from ``axis`` on.

    >>> run(F.bias([[[0.0], [0.0]]], [1.0, 2.0]))
    [[[1.0], [2.0]]]
    """
    return widened("bias", lambda x, y: x + from_axis("bias", x, y, axis), x, y)


def scale(x: Operand, y: Operand, axis: int = 1) -> Tensor:
    """``x * y``, where y has the sizes of x from ``axis`` on.

    >>> run(F.scale([[[3.0], [3.0]]], [1.0, 2.0]))
    [[[3.0], [6.0]]]
    """
    return widened("scale", lambda x, y: x * from_axis("scale", x, y, axis), x, y)


def linear_interpolate(p: Operand, x: Operand, y: Operand) -> Tensor:
    """``p * x + (1 - p) * y``. The operands broadcast.

    >>> run(F.linear_interpolate(0.25, [4.0], [8.0]))
    [7.0]
    """
    return widened("linear_interpolate", lambda p, x, y: p * x + (1 - p) * y, p, x, y)


pow = power
