"""Cutting arrays into batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.ir.dtypes import Array, refuse_masked


def batches(
    *arrays: Any, size: int, shuffle: bool = True, seed: Any = None, drop_last: bool = False
) -> Iterator[tuple[Array, ...]]:
    """One pass over arrays of equal length, as tuples that hold the same rows of each.

    Args:
        size: The rows in a batch.
        shuffle: False keeps the order.
        seed: Fixes the order; anything that ``numpy.random.default_rng`` takes. Give each epoch its own.
        drop_last: Leave out a last, smaller batch, so that a step is planned for one size only.
    """
    refuse_masked(arrays, "batches")
    columns = [np.asarray(array) for array in arrays]
    if not isinstance(size, int | np.integer) or size < 1:
        raise ArgumentError(f"batches: got size={size!r}, expected an int of at least 1")
    if len({column.shape[:1] for column in columns}) != 1 or not columns[0].ndim:
        raise ShapeError(f"batches: got shapes {[column.shape for column in columns]}, expected arrays of one length")
    count = len(columns[0])
    try:
        order = np.random.default_rng(seed).permutation(count) if shuffle else np.arange(count)
    except (TypeError, ValueError):
        raise ArgumentError(f"batches: got seed={seed!r}, expected an int of at least 0, or a list of them") from None
    starts = range(0, count - size + 1 if drop_last else count, size)
    return (tuple(column[order[start : start + size]] for column in columns) for start in starts)
