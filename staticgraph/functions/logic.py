"""Logic on bool tensors, and tests of floats."""

from __future__ import annotations

import math

from staticgraph.functions import reduction
from staticgraph.functions.checks import Axes, Operand, floats
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import BOOLS, apply, same_dtype

__all__ = ["all", "any", "isfinite", "isinf", "isnan", "logical_and", "logical_not", "logical_or", "logical_xor"]


def logical_and(a: Operand, b: Operand) -> Tensor:
    """``a & b``. The operands broadcast.

    >>> run(F.logical_and([True, False], True))
    [True, False]
    """
    return apply("logical_and", a, b)


def logical_or(a: Operand, b: Operand) -> Tensor:
    """``a | b``. The operands broadcast.

    >>> run(F.logical_or([True, False], False))
    [True, False]
    """
    return apply("logical_or", a, b)


def logical_xor(a: Operand, b: Operand) -> Tensor:
    """Where just one of the two holds. The operands broadcast.

    >>> run(F.logical_xor([True, False], True))
    [False, True]
    """
    return apply("not_equal", *same_dtype("logical_xor", (a, b), BOOLS))


def logical_not(x: Operand) -> Tensor:
    """``~x``, in its own shape.

    >>> run(F.logical_not([True, False]))
    [False, True]
    """
    return apply("logical_not", x)


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is true, with shapes as in ``sum``.

    >>> run(F.any([[True, False], [False, False]], 1))
    [True, False]
    """
    return reduction.sum(cast(same_dtype("any", [x], BOOLS)[0], INT64), axis, keepdims) > 0


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is true, with shapes as in ``sum``.

    >>> run(F.all([[True, False], [True, True]], 1))
    [False, True]
    """
    return ~any(~same_dtype("all", [x], BOOLS)[0], axis, keepdims)


def isnan(x: Operand) -> Tensor:
    """Where x is NaN, in its own shape.

    >>> run(F.isnan([np.nan, np.inf]))
    [True, False]
    """
    x = floats("isnan", x)
    return apply("not_equal", x, x)


def isinf(x: Operand) -> Tensor:
    """Where x is infinite, in its own shape.

    >>> run(F.isinf([np.nan, -np.inf]))
    [False, True]
    """
    return apply("equal", abs(floats("isinf", x)), math.inf)


def isfinite(x: Operand) -> Tensor:
    """Where x is neither NaN nor infinite, in its own shape.

    >>> run(F.isfinite([np.nan, 1.0]))
    [False, True]
    """
    return abs(floats("isfinite", x)) < math.inf
