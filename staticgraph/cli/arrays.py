"""Arrays on their way into a compiled function, and out of it."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def on_host(result: Any) -> Array:
    """A function's result as a NumPy array, whichever backend made it."""
    return np.asarray(result.get() if hasattr(result, "get") else result)


def in_batches(rows: Array, size: int) -> Array:
    """The last batch is filled with repeats, so that all have one size."""
    return np.resize(rows, (math.ceil(len(rows) / size), size))
