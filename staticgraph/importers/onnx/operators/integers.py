"""Integer arithmetic that has no primitive. It keeps every bit, and wraps around as integers do."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import staticgraph.functions as F
from staticgraph.ir.dtypes import FLOAT64, INT64, is_float
from staticgraph.ir.sizes import Dim, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full, sum_over
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.reductions import extent
from staticgraph.ops.shaping import Ints

PRODUCT_BITS = 28  # This leaves room in a float64 for a sum of 2**25 products.


def divided(x: Tensor, divisor: Tensor | Dim) -> tuple[Tensor, Tensor]:
    """As Python's ``divmod``."""
    quotient = apply("floor_divide", x, divisor)
    return quotient, x - quotient * divisor


def multilinear(function: Callable[..., Tensor], *xs: Tensor) -> Tensor:
    """A sum of products that takes only floats. Integers go through it in digits, which are too short to round.

    The result is int64 for integers, and at least float32 for floats.
    """
    if is_float(xs[0].dtype):
        return function(*map(widen, xs))
    bits = max(1, min(16, PRODUCT_BITS // len(xs)))
    count = -(-8 * xs[0].dtype.itemsize // bits)

    def digits(x: Tensor) -> list[Tensor]:
        rest, found = cast(x, INT64), []
        for _ in range(count - 1):
            rest, digit = divided(rest, 2**bits)
            found.append(digit)
        return [cast(digit, FLOAT64) for digit in (*found, rest)]

    operands, terms = list(map(digits, xs)), []
    for places in itertools.product(range(count), repeat=len(xs)):
        if sum(places) < count:  # The others lie beyond the dtype.
            term = function(*(operand[place] for operand, place in zip(operands, places, strict=True)))
            terms.append(cast(term, INT64) * ((2 ** (bits * sum(places)) + 2**63) % 2**64 - 2**63))
    total: Tensor = functools.reduce(F.add, terms)
    return total


def mean(x: Tensor, axes: Ints) -> Tensor:
    """Rounded towards zero. It divides first, since the sum may overflow."""
    count = larger(extent(x, axes), 1)
    quotients, rests = (sum_over(part, axes) for part in divided(cast(x, INT64), count))
    carry, rest = divided(rests, count)
    floor = quotients + carry
    return where((floor < 0) & (rest > 0), floor + 1, floor)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """Of int64, by repeated squaring. Beyond an exponent of 63 only the powers of 0, 1 and -1 fit."""
    odd = divided(exponent, 2)[1]
    rest, y, square = where((exponent < 0) | (exponent > 63), 62 + odd, exponent), full((), 1, INT64), base
    for _ in range(6):
        rest, bit = divided(rest, 2)
        y, square = y * where(bit > 0, square, 1), square * square
    return where((exponent < 0) & F.not_equal(abs(base), 1), 0, y)
