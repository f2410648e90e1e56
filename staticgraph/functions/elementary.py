"""Rounding, logarithms, and trigonometric and hyperbolic functions. All work element by element."""

from __future__ import annotations

import math

from staticgraph.functions.checks import Operand, widened
from staticgraph.ir.dtypes import finfo
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, common_shape
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.formulas import WithGradient, fitted

__all__ = [
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "ceil",
    "cosh",
    "expm1",
    "fix",
    "floor",
    "fmod",
    "log1p",
    "log2",
    "log10",
    "rint",
    "sign",
    "sinh",
    "square",
    "tan",
]


def floor(x: Operand) -> Tensor:
    """The largest whole number that is at most x.

    >>> run(F.floor([-1.5, 1.5]))
    [-2.0, 1.0]
    """
    return apply("floor", x)


def ceil(x: Operand) -> Tensor:
    """The least whole number that is at least x.

    >>> run(F.ceil([-1.5, 1.5]))
    [-1.0, 2.0]
    """
    return widened("ceil", lambda x: -floor(-x), x)


def fix(x: Operand) -> Tensor:
    """x rounded towards zero.

    >>> run(F.fix([-1.5, 1.5]))
    [-1.0, 1.0]
    """
    return widened("fix", lambda x: apply("copysign", floor(abs(x)), x), x)


def rint(x: Operand) -> Tensor:
    """The nearest whole number; at a tie, the even one.

    >>> run(F.rint([0.5, 1.5, 1.7]))
    [0.0, 2.0, 2.0]
    """
    return apply("rint", x)


def sign(x: Operand) -> Tensor:
    """-1, 0 or 1, for floats or integers.

    >>> run(F.sign([-3, 0, 2]))
    [-1, 0, 1]
    """
    return apply("sign", x)


def fmod(x: Operand, divisor: Operand) -> Tensor:
    """The exact remainder, with the sign of x. The operands broadcast.

    >>> run(F.fmod([-5.0, 5.0], 3))
    [-2.0, 2.0]
    """
    return apply("fmod", x, divisor)


def square(x: Operand) -> Tensor:
    """``x * x``.

    >>> run(F.square([-3.0]))
    [9.0]
    """
    return widened("square", lambda x: x * x, x)


def expm1(x: Operand) -> Tensor:
    """``exp(x) - 1``, with all its digits near zero.

    >>> run(F.expm1([1e-10]) * 1e10)
    [1.0]
    """
    return apply("expm1", x)


def log1p(x: Operand) -> Tensor:
    """``log(1 + x)``, with all its digits near zero.

    >>> run(F.log1p([1e-10]) * 1e10)
    [1.0]
    """
    return apply("log1p", x)


def log2(x: Operand) -> Tensor:
    """The logarithm to base 2.

    >>> run(F.log2([8.0]))
    [3.0]
    """
    return widened("log2", lambda x: _logarithm(x, 2), x)


def log10(x: Operand) -> Tensor:
    """The logarithm to base 10.

    >>> run(F.log10([1000.0]))
    [3.0]
    """
    return widened("log10", lambda x: _logarithm(x, 10), x)


def _logarithm(x: Tensor, base: int) -> Tensor:
    """What is within rounding of a whole number is that number, so that ``floor(log2(8))`` is 3."""
    y = apply("log", x) * (1 / math.log(base))
    value = where(abs(y - rint(y)) <= abs(y) * float(finfo(x.dtype).eps), rint(y), y)
    return WithGradient(f"log{base}", lambda gy, y, x: gy / (x * math.log(base)))(value, x)


def tan(x: Operand) -> Tensor:
    """The tangent of x radians.

    >>> run(F.tan([np.pi / 4]))
    [1.0]
    """
    rule = WithGradient("tan", lambda gy, y, x: gy * (1 + y * y))
    return widened("tan", lambda x: rule(apply("sin", x) / apply("cos", x), x), x)


def _arctan_over_x(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _angle(rise: Tensor, run: Tensor | float) -> Tensor:
    """From 0 to pi / 2, for sides of at least zero."""
    long, short = apply("maximum", rise, run), apply("minimum", rise, run)
    is_even = apply("equal", long, short)  # Two zeros give 0, and two infinities pi / 4.
    ratio = where(is_even, sign(long), short) / where(is_even, 1, long)
    angle = ratio * fitted(_arctan_over_x, ratio * ratio, 0, 1)
    return where(rise > run, math.pi / 2 - angle, angle)


def _other_side(x: Tensor) -> Tensor:
    return apply("sqrt", (1 - x) * (1 + x))


def arctan(x: Operand) -> Tensor:
    """The inverse of the tangent.

    >>> run(F.arctan([1.0, -np.inf]))
    [0.785, -1.571]
    """
    rule = WithGradient("arctan", lambda gy, y, x: gy / (1 + x * x))
    return widened("arctan", lambda x: rule(apply("copysign", _angle(abs(x), 1), x), x), x)


def arctan2(x1: Operand, x2: Operand) -> Tensor:
    """The angle of the point ``(x2, x1)``, from -pi to pi. The operands broadcast.

    >>> run(F.arctan2([1.0, -1.0], -1))
    [2.356, -2.356]
    """

    def gradients(gy: Tensor, y: Tensor, rise: Tensor, run: Tensor) -> tuple[Tensor, Tensor]:
        share = gy / (rise * rise + run * run)
        return share * run, -share * rise

    def formula(*sides: Tensor) -> Tensor:
        rise, run = (broadcast(x, common_shape("arctan2", [x.shape for x in sides]), "arctan2") for x in sides)
        angle = _angle(abs(rise), abs(run))
        angle = where(apply("copysign", 1, run) < 0, math.pi - angle, angle)
        return WithGradient("arctan2", gradients)(apply("copysign", angle, rise), rise, run)

    return widened("arctan2", formula, x1, x2)


def arcsin(x: Operand) -> Tensor:
    """The inverse of the sine.

    >>> run(F.arcsin([-1.0, 0.5]))
    [-1.571, 0.524]
    """
    rule = WithGradient("arcsin", lambda gy, y, x: gy / _other_side(x))
    return widened("arcsin", lambda x: rule(apply("copysign", _angle(abs(x), _other_side(x)), x), x), x)


def arccos(x: Operand) -> Tensor:
    """The inverse of the cosine.

    >>> run(F.arccos([-1.0, 0.5]))
    [3.142, 1.047]
    """

    def formula(x: Tensor) -> Tensor:
        angle = _angle(_other_side(x), abs(x))
        return WithGradient("arccos", lambda gy, y, x: -gy / _other_side(x))(where(x < 0, math.pi - angle, angle), x)

    return widened("arccos", formula, x)


def _half_size(x: Tensor) -> Tensor:
    """Half, since ``exp(x)`` overflows before ``cosh(x)`` does."""
    return apply("minimum", abs(x), math.log(finfo(x.dtype).max) + 2) * 0.5


def sinh(x: Operand) -> Tensor:
    """The hyperbolic sine.

    >>> run(F.sinh([-1.0]))
    [-1.175]
    """

    def formula(x: Tensor) -> Tensor:
        grown = expm1(_half_size(x))
        inverse = 1 / (grown + 1)
        value = apply("copysign", (grown + grown * inverse) * 0.5 * (grown + 1 + inverse), x)
        return WithGradient("sinh", lambda gy, y, x: gy * cosh(x))(value, x)

    return widened("sinh", formula, x)


def cosh(x: Operand) -> Tensor:
    """The hyperbolic cosine.

    >>> run(F.cosh([-1.0]))
    [1.543]
    """

    def formula(x: Tensor) -> Tensor:
        root = apply("exp", _half_size(x))
        half = root * 0.5 * root
        return WithGradient("cosh", lambda gy, y, x: gy * sinh(x))(half + 0.25 / half, x)

    return widened("cosh", formula, x)


def arctanh(x: Operand) -> Tensor:
    """The inverse of the hyperbolic tangent.

    >>> run(F.arctanh([-0.5]))
    [-0.549]
    """
    rule = WithGradient("arctanh", lambda gy, y, x: gy / ((1 - x) * (1 + x)))
    return widened("arctanh", lambda x: rule(apply("copysign", log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x), x), x)


FAR = 1e18  # From here on, x + 1 is x.


def arcsinh(x: Operand) -> Tensor:
    """The inverse of the hyperbolic sine.

    >>> run(F.arcsinh([-1.0]))
    [-0.881]
    """

    def formula(x: Tensor) -> Tensor:
        near = apply("minimum", abs(x), FAR)
        excess = near * near / (1 + apply("sqrt", 1 + near * near))
        value = log1p(abs(x) + where(near < FAR, excess, 0)) + where(near < FAR, near * 0, math.log(2))
        return WithGradient("arcsinh", lambda gy, y, x: gy / cosh(y))(apply("copysign", value, x), x)

    return widened("arcsinh", formula, x)


def arccosh(x: Operand) -> Tensor:
    """The inverse of the hyperbolic cosine.

    >>> run(F.arccosh([2.0]))
    [1.317]
    """
    return widened("arccosh", lambda x: 2 * arcsinh(apply("sqrt", (x - 1) * 0.5)), x)
