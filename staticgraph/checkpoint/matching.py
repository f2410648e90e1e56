"""Whether stored arrays fit the state that they are meant for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from staticgraph.errors import FormatError, ShapeError
from staticgraph.ir.dtypes import Array, is_float
from staticgraph.ir.tensor import Tensor

MOST_LISTED = 50  # Of each kind of difference.


class MismatchError(FormatError, ShapeError):
    """Stored arrays whose names, shapes or dtypes are not those of the state."""


class OrderError(FormatError):
    """Stored arrays that only the order of the saving program could assign."""

    def __init__(self, source: str, doubt: str) -> None:
        super().__init__(
            f"{source} does not say {doubt}, so nothing was loaded; give load_state same_order=True in a program that "
            "lists its parameters and optimizers in the order of the one that saved it"
        )


def _typed(value: Array | Tensor) -> str:
    return f"{value.dtype}{value.shape}"


def _fits(array: Array, variable: Tensor, exact: bool) -> bool:
    if array.shape != variable.shape:
        return False
    if exact or array.dtype == variable.dtype:
        return array.dtype == variable.dtype
    if is_float(variable.dtype):
        return is_float(array.dtype)
    return array.dtype.kind in "iub" and np.array_equal(array.astype(variable.dtype), array)


def check_match(
    variables: Mapping[str, Tensor],
    arrays: Mapping[str, Array],
    source: str,
    *,
    exact: bool,
    absent: Sequence[str] = (),
) -> None:
    """Unless ``exact``, floats and integers may have another width. ``absent`` is what the caller already misses."""
    differences = {
        "missing": [*absent, *(f"{name} {_typed(v)}" for name, v in variables.items() if name not in arrays)],
        "unexpected": [f"{name} {_typed(arrays[name])}" for name in sorted(arrays) if name not in variables],
        "different": [
            f"{name} is stored as {_typed(arrays[name])}, expected {_typed(variable)}"
            for name, variable in variables.items()
            if name in arrays and not _fits(arrays[name], variable, exact)
        ],
    }
    lines = []
    for kind, found in differences.items():
        lines += [f"  {kind}: {text}" for text in found[:MOST_LISTED]]
        if len(found) > MOST_LISTED:
            lines.append(f"  {kind}: {len(found) - MOST_LISTED} more")
    if lines:
        raise MismatchError("\n".join([f"{source} does not match, so nothing was loaded:", *lines]))
