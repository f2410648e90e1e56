"""Which sizes share a plan."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.extents import Bounds

STEPS_GROWTH = 16
PARTS = 8  # Of a range, where a memory limit needs recomputation. That is planned for the largest size of each part.


def range_of(size: int, parts: int = 1, counts_steps: bool = False) -> tuple[int, int]:
    """Up to the next power of two: 1, 2, 3 to 4, 5 to 8 and so on. Or the one of its ``parts`` that has the size.

    The plan of a loop's body costs most, and does not depend on the number of steps. Those have wider ranges.
    """
    if size <= 2:
        return size, size
    if counts_steps and parts == 1:
        low, high = 3, 2 * STEPS_GROWTH
        while high < size:
            low, high = high + 1, high * STEPS_GROWTH
        return low, high
    width = max(1, (1 << (size - 1).bit_length() - 1) // parts)
    high = -(-size // width) * width
    return high - width + 1, high


def is_one_size(bounds: Bounds) -> bool:
    return all(low == high for low, high in bounds)


def ranges_over(wanted: Bounds, count_steps: Sequence[bool]) -> Iterator[Bounds]:
    """``wanted``, cut wherever the range of a name ends."""

    def pieces(low: int, high: int, counts_steps: bool) -> Iterator[tuple[int, int]]:
        while low <= high:
            end = min(high, range_of(low, 1, counts_steps)[1])
            yield low, end
            low = end + 1

    return itertools.product(*(pieces(*ends, own) for ends, own in zip(wanted, count_steps, strict=True)))


def check_ranges(names: Sequence[str], given: Mapping[str, Any], where: str) -> Bounds:
    """Each is a size, or a pair of the lowest and the highest."""
    if set(given) != set(names):
        raise ShapeError(f"{where}: got the sizes {sorted(given)}, expected a value for each of {list(names)}")
    bounds = []
    for name in names:
        ends = tuple(given[name]) if isinstance(given[name], tuple | list) else (given[name], given[name])
        if len(ends) != 2 or not all(isinstance(end, int | np.integer) for end in ends) or not 0 <= ends[0] <= ends[1]:
            expected = "an int of at least 0, or a pair (lowest, highest) of them"
            raise ShapeError(f"{where}: got {name}={given[name]!r}, expected {expected}")
        bounds.append((int(ends[0]), int(ends[1])))
    return tuple(bounds)
