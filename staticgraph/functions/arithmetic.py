"""Elementwise mathematics, with NumPy's broadcasting."""

from __future__ import annotations

from typing import Any

from staticgraph.errors import ArgumentError
from staticgraph.functions.arguments import Operand, floats, number
from staticgraph.ir.dtypes import FLOAT64, as_dtype
from staticgraph.ir.sizes import Size
from staticgraph.ir.tensor import Tensor
from staticgraph.ops import elementwise
from staticgraph.ops.cast import Cast, Identity, StopGradient, widen
from staticgraph.ops.cast import cast as convert
from staticgraph.ops.elementwise import apply
from staticgraph.ops.leaves import as_tensor, is_untyped


def add(a: Operand, b: Operand) -> Tensor:
    """``a + b``."""
    return apply("add", a, b)


def subtract(a: Operand, b: Operand) -> Tensor:
    """``a - b``."""
    return apply("subtract", a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    """``a * b``."""
    return apply("multiply", a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    """``a / b``, for floats."""
    return apply("divide", a, b)


def power(a: Operand, b: Operand) -> Tensor:
    """``a ** b``, for floats."""
    return apply("power", a, b)


def negative(x: Operand) -> Tensor:
    """``-x``."""
    return apply("negative", x)


def absolute(x: Operand) -> Tensor:
    """``abs(x)``. The gradient at 0 is 0."""
    return apply("absolute", x)


def exp(x: Operand) -> Tensor:
    """``e ** x``."""
    return apply("exp", x)


def log(x: Operand) -> Tensor:
    """The natural logarithm."""
    return apply("log", x)


def sqrt(x: Operand) -> Tensor:
    """The square root."""
    return apply("sqrt", x)


def rsqrt(x: Operand) -> Tensor:
    """``1 / sqrt(x)``."""
    x = floats("rsqrt", x)
    return convert(1 / apply("sqrt", widen(x)), x.dtype)


def sin(x: Operand) -> Tensor:
    """The sine of ``x`` radians."""
    return apply("sin", x)


def cos(x: Operand) -> Tensor:
    """The cosine of ``x`` radians."""
    return apply("cos", x)


def erf(x: Operand) -> Tensor:
    """The error function."""
    return apply("erf", x)


def maximum(x1: Operand, x2: Operand) -> Tensor:
    """The larger of two values. At a tie the whole gradient goes to ``x1``."""
    return apply("maximum", x1, x2)


def minimum(x1: Operand, x2: Operand) -> Tensor:
    """The smaller of two values. At a tie the whole gradient goes to ``x1``."""
    return apply("minimum", x1, x2)


def equal(a: Operand, b: Operand) -> Tensor:
    """Where ``a`` equals ``b``, as bool. ``==`` compares tensors by identity instead."""
    return apply("equal", a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    """Where ``a`` differs from ``b``, as bool."""
    return apply("not_equal", a, b)


def clip(x: Operand, x_min: float | None, x_max: float | None) -> Tensor:
    """``x`` limited to ``[x_min, x_max]``. The gradient passes on the bounds too."""
    y = floats("clip", x)
    low = None if x_min is None else number("clip", "x_min", x_min)
    high = None if x_max is None else number("clip", "x_max", x_max)
    if (low is None and high is None) or (low is not None and high is not None and not low <= high):
        raise ArgumentError(f"clip: got x_min={x_min} and x_max={x_max}, expected one or both, with x_min <= x_max")
    y = y if low is None else apply("maximum", y, low)
    return y if high is None else apply("minimum", y, high)


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    """``x`` where the bool ``condition`` holds, else ``y``."""
    return elementwise.where(condition, x, y)


def cast(x: Operand | Size, typ: Any) -> Tensor:
    """``x`` in another dtype: rounded between floats, truncated to integers, and ``x != 0`` for bool."""
    dtype = as_dtype(typ, "cast")
    # Python's own numbers must not pass through float32 on the way.
    plain = not isinstance(x, Size) and is_untyped(x)
    tensor = as_tensor(x, "cast", (FLOAT64 if dtype.kind == "f" else None) if plain else dtype)
    return Identity()(tensor) if tensor.dtype == dtype else Cast(dtype)(tensor)


def stop_gradient(x: Operand) -> Tensor:
    """``x``, as a constant to ``sg.grad``."""
    return StopGradient()(as_tensor(x, "stop_gradient"))
