"""Integer arithmetic that has no primitive. It keeps every bit, and wraps around as integers do."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np

from staticgraph.forms.arithmetic import floor_divide, quotient_and_remainder
from staticgraph.ir.dtypes import FLOAT64, INT64, is_float
from staticgraph.ir.sizes import larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full, sum_over
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import Take
from staticgraph.ops.leaves import Constant, constant
from staticgraph.ops.reductions import extent
from staticgraph.ops.shaping import Ints

PRODUCT_BITS = 28  # This leaves room in a float64 for a sum of 2**25 products.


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
            rest, digit = quotient_and_remainder(rest, 2**bits)
            found.append(digit)
        return [cast(digit, FLOAT64) for digit in (*found, rest)]

    operands, terms = list(map(digits, xs)), []
    for places in itertools.product(range(count), repeat=len(xs)):
        if sum(places) < count:  # The others lie beyond the dtype.
            term = function(*(operand[place] for operand, place in zip(operands, places, strict=True)))
            terms.append(cast(term, INT64) * ((2 ** (bits * sum(places)) + 2**63) % 2**64 - 2**63))
    total: Tensor = functools.reduce(Tensor.__add__, terms)
    return total


def mean(x: Tensor, axes: Ints) -> Tensor:
    """Rounded towards zero. It divides first, since the sum may overflow."""
    count = larger(extent(x, axes), 1)
    quotients, rests = (sum_over(part, axes) for part in quotient_and_remainder(cast(x, INT64), count))
    carry, rest = quotient_and_remainder(rests, count)
    floor = quotients + carry
    return where((floor < 0) & (rest > 0), floor + 1, floor)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """Of int64, by repeated squaring. A negative exponent gives 0, unless the base is 1 or -1."""
    bits = int(exponent.op.reference().max(initial=1)).bit_length() if isinstance(exponent.op, Constant) else 63
    rest, y, square = exponent, full((), 1, INT64), base
    for _ in range(bits):
        rest, bit = quotient_and_remainder(rest, 2)
        y = y * where(bit > 0, square, 1)
        square = square * square
    return where((exponent < 0) & apply("not_equal", abs(base), 1), 0, y)


def bitwise_and(a: Tensor, b: Tensor) -> Tensor:
    return apply("bitwise_and", a, b)


def bitwise_or(a: Tensor, b: Tensor) -> Tensor:
    return a + b - bitwise_and(a, b)


def bitwise_xor(a: Tensor, b: Tensor) -> Tensor:
    return a + b - 2 * bitwise_and(a, b)


def bitwise_not(x: Tensor) -> Tensor:
    return -1 - x


def _power_of_two(exponent: Tensor) -> Tensor:
    """From 0 to 64. The last two wrap around, to the least integer and to 0."""
    return Take()(constant(np.append(np.left_shift(1, np.arange(64, dtype=INT64)), 0)), exponent)


def _at_most_64(count: Tensor) -> Tensor:
    return where((count < 0) | (count > 64), 64, count)


def shift_left(x: Tensor, count: Tensor) -> Tensor:
    """Of int64. A count that is negative or beyond the width leaves no bits."""
    return x * _power_of_two(_at_most_64(count))


def shift_right(x: Tensor, count: Tensor) -> Tensor:
    """Of int64. A count that is negative or beyond the width leaves only the sign."""
    count = _at_most_64(count)
    first = apply("minimum", count, 32)  # 2**63 is no int64, so it takes two divisions.
    return floor_divide(floor_divide(x, _power_of_two(first)), _power_of_two(count - first))
