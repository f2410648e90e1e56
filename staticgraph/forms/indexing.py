"""Indices that a call brings. Each is checked against its axis when the call runs."""

from __future__ import annotations

from staticgraph.ir.dtypes import INT64
from staticgraph.ir.sizes import Dim, is_static
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import where
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import Constant, constant


def in_range(index: Tensor, low: Dim, high: Dim, what: str) -> Tensor:
    """A constant is checked at once."""
    check = CheckIndex(low, high, what)
    if isinstance(index.op, Constant) and is_static((low, high)):
        return constant(check.reference(index.op.reference()))
    return check(index)


def from_either_end(index: Tensor, size: Dim, what: str) -> Tensor:
    """Checked, and counted from the front, as int64."""
    index = cast(in_range(index, -size, size, what), INT64)
    return where(index < 0, index + size, index)
