"""Telling from its values that an array was computed, and not learned.

Random initial values and gradient steps leave no exact pattern in an array. So one that has such a pattern is either a
fixed table, or a weight that starts from a formula and has never been trained.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from staticgraph.ir.dtypes import Array

LINES, SHORTEST_LINE, LONGEST_LINE = 16, 7, 64  # The sample along each axis.
LONGEST_RECURRENCE = 12  # A sine under a Blackman window needs 11 terms.
EXACT = 1e-3  # Well above the rounding of float16, and far below the noise of learned weights.


def _lines(array: Array, axis: int) -> Array:
    """Evenly spread lines along an axis. Long ones start late, where slow waves have left their flat beginning."""
    moved = np.moveaxis(array[None], axis + 1, -1)
    count = math.prod(moved.shape[:-1])
    # Odd and even ones, since a table may alternate sines with cosines.
    places = np.unique((np.arange(LINES) * count // LINES + np.arange(LINES) % 2) % count)
    start = min(max(moved.shape[-1] - LONGEST_LINE, 0), 256)
    return np.asarray(moved[np.unravel_index(places, moved.shape[:-1])][:, start : start + LONGEST_LINE], np.float64)


def _predictable_lines(array: Array, axis: int) -> Array:
    """Sines, powers and polynomials obey a short linear recurrence, so the windows of such a line lack full rank."""
    lines = _lines(array, axis)
    steps = np.diff(lines)
    windows = sliding_window_view(steps, min(LONGEST_RECURRENCE, steps.shape[1] // 3 + 1), 1)
    strengths = np.linalg.svd(windows, compute_uv=False)
    is_predictable = (strengths[:, -1] < EXACT * strengths[:, 0]) & ((steps != 0).mean(1) > 0.75)
    return np.asarray(lines[is_predictable & (is_predictable.mean() >= 0.25)])


def _predictable_by_axis(array: Array) -> list[Array]:
    return [_predictable_lines(array, axis) for axis, size in enumerate(array.shape) if size >= SHORTEST_LINE]


def _pairs_sines_with_cosines(array: Array) -> bool:
    """Then the squares in each row add up to half its length, whatever the angles. A row for padding is zero."""
    rows = array.reshape(-1, array.shape[-1])[:LONGEST_LINE].astype(np.float64)
    rows = rows[rows.any(1)]
    is_exact = np.abs(rows).max(initial=0) <= 1 and np.allclose((rows**2).mean(1), 0.5, rtol=0, atol=EXACT)
    return bool(is_exact and len(rows) > 2 and len(np.unique(np.abs(rows))) > 3)


def is_table_of_waves(array: Array) -> bool:
    """Sines of several frequencies: a position table, a Fourier or cosine basis, or the table of a rotary embedding."""
    if array.ndim < 2 or not np.isfinite(array).all():
        return False
    for lines in _predictable_by_axis(array):
        turns = (np.diff(np.sign(np.diff(lines))) != 0).sum(1)
        if turns.max(initial=0) >= 2 and np.linalg.matrix_rank(lines, EXACT * np.linalg.norm(lines)) > 3:
            return True
    return _pairs_sines_with_cosines(array)


def follows_a_formula(array: Array) -> bool:
    """A ramp, a window, a geometric series or their like."""
    return bool(np.isfinite(array).all()) and any(map(len, _predictable_by_axis(array)))


def is_sparse_table(array: Array) -> bool:
    """A filter bank, or the edges of a graph. Pruned weights have both signs."""
    is_matrix = sum(size >= 4 for size in array.shape) >= 2 and array.size >= 64
    return bool(is_matrix and array.min() == 0 and 0 < np.count_nonzero(array) <= array.size / 4)


def are_designed_filters(weight: Array) -> bool:
    """Each kernel of a convolution is its own mirror image, up to the sign: a blur, an edge filter or an upsampler."""
    kernels = weight.reshape(-1, math.prod(weight.shape[2:]))
    kernels = kernels[kernels.any(1)]
    taps, mirrored = kernels.shape[1], kernels[:, ::-1]
    is_pruned = np.count_nonzero(kernels) <= kernels.size / 2  # Zeros are symmetric by chance.
    if taps < 3 or is_pruned or not ((kernels == mirrored).all(1) | (kernels == -mirrored).all(1)).all():
        return False
    return bool(weight.min() < weight.max() or np.isclose(weight.max() * taps, 1))  # Equal values are a usual start.
