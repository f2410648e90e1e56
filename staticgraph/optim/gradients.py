"""What is done to gradients before a step."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.functions.checks import floats, within
from staticgraph.ir.dtypes import FLOAT32, FLOAT64, DType
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import Again, cast
from staticgraph.runtime.state import Variable


def working_dtype(parameters: Iterable[Tensor]) -> DType:
    """float16 weights are updated in float32, where small moments do not vanish."""
    return FLOAT64 if any(parameter.dtype == FLOAT64 for parameter in parameters) else FLOAT32


def listed(where: str, values: Any, expected: str) -> list[Any]:
    if isinstance(values, Tensor | np.ndarray) or not isinstance(values, Iterable):
        raise DTypeError(f"{where}: got {type(values).__name__}, expected a list {expected}")
    return list(values)


@overload
def clip_by_global_norm(  # type: ignore[overload-overlap]
    grads: Mapping[Variable, Tensor | None], limit: float
) -> dict[Variable, Tensor | None]: ...
@overload
def clip_by_global_norm(grads: Iterable[Tensor | None], limit: float) -> list[Tensor | None]: ...
def clip_by_global_norm(grads: Any, limit: float) -> Any:
    """The gradients, a list or a dict, scaled together so that their joint L2 norm is at most ``limit``.

    That of a weight which ``sg.grad`` was given twice counts once.
    """
    if isinstance(grads, Mapping):
        return dict(zip(grads, clip_by_global_norm(grads.values(), limit), strict=True))
    where = "clip_by_global_norm"
    given = [None if g is None else floats(where, g) for g in listed(where, grads, "of gradients")]
    present = [g for g in given if g is not None]
    if within(where, "limit", limit, 0) == 0:
        raise ArgumentError(f"{where}: got limit=0, expected more than 0")
    if not present:
        return given
    known = set(present)
    distinct = (g for g in present if not (isinstance(g.op, Again) and g.inputs[0] in known))
    # The squares of an exploding gradient would overflow float32.
    squares = (F.sum(wide * wide) for wide in (cast(g, FLOAT64) for g in distinct))
    dtype = working_dtype(present)
    scale = cast(1 / F.maximum(F.sqrt(functools.reduce(F.add, squares)) / limit, 1), dtype)
    return [None if g is None else cast(cast(g, dtype) * scale, g.dtype) for g in given]
