"""Putting stored arrays into state: all of them, or none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from staticgraph.errors import FormatError, ShapeError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.variable import Variable, turn

MOST_LISTED = 50  # Of each kind of difference.


class MismatchError(FormatError, ShapeError):
    """Stored arrays whose names, shapes or dtypes are not those of the state."""


def _typed(value: Array | Variable) -> str:
    return f"{value.dtype}{value.shape}"


def _fits(array: Array, variable: Variable, exact: bool) -> bool:
    if array.shape != variable.shape:
        return False
    if exact or array.dtype == variable.dtype:
        return array.dtype == variable.dtype
    if variable.dtype.kind == "f":
        return array.dtype.kind == "f"
    return array.dtype.kind in "iub" and np.array_equal(array.astype(variable.dtype), array)


def assign(
    variables: Mapping[str, Variable],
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
    with turn:
        for name, variable in variables.items():
            variable.value = arrays[name]
