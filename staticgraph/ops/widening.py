"""Values that follow from a narrow one: a cast of float16 or of bytes, and perhaps a scale and a zero point.

A kernel that computes such a value while it reads it keeps only the narrow one in memory. The fuser finds it only
if no view stands between the cast and the kernel, which ``views_first`` sees to.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from staticgraph.ir.dtypes import BOOL
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.broadcast import Broadcast
from staticgraph.ops.cast import Cast, Saturate
from staticgraph.ops.shaping import Ints, View

MOST_STEPS = 8  # Of arithmetic, with the cast.


def _is_narrower(x: Tensor, other: Tensor) -> bool:
    return x.dtype != BOOL and x.dtype.itemsize < min(4, other.dtype.itemsize)


def widens(node: Tensor) -> bool:
    return isinstance(node.op, Cast) and _is_narrower(node.inputs[0], node)


def narrows(node: Tensor) -> bool:
    return isinstance(node.op, Cast | Saturate) and _is_narrower(node, node.inputs[0])


def _is_repeated(x: Tensor) -> bool:
    while x.op.kind is Kind.VIEW and not isinstance(x.op, Broadcast):
        (x,) = x.inputs
    return isinstance(x.op, Broadcast)


def scales_of(node: Tensor) -> list[Tensor]:
    """The broadcast operands of a step of arithmetic."""
    return [] if widens(node) else list(filter(_is_repeated, node.inputs))


def widening_of(x: Tensor) -> Tensor | None:
    """The widening cast that it follows from only by views and by cheap arithmetic with broadcast operands."""
    for _ in range(MOST_STEPS):
        while x.op.kind is Kind.VIEW:
            (x,) = x.inputs
        if widens(x):
            return x
        whole = [operand for operand in x.inputs if not _is_repeated(operand)]
        if x.op.kind is not Kind.MAP or not x.op.cheap or len(whole) != 1:
            break
        (x,) = whole
    return None


def is_widened(x: Tensor) -> bool:
    return widening_of(x) is not None


def _viewed(x: Tensor, views: Sequence[View]) -> Tensor:
    return functools.reduce(lambda value, view: view(value), views, x)


def view_strides(x: Tensor) -> Ints | None:
    """Its strides, if what lies behind its views is row-major. None if one of them takes a copy."""
    views: list[tuple[View, Ints]] = []
    while isinstance(x.op, View):
        views.append((x.op, x.inputs[0].dims))
        (x,) = x.inputs
    strides = tuple(math.prod(x.dims[axis + 1 :]) for axis in range(x.ndim))
    for view, shape in reversed(views):
        restrided = view.restride(shape, strides)
        if restrided is None:
            return None
        strides = restrided[0]
    return strides


def views_first(x: Tensor, views: Sequence[View] = (), steps: int = MOST_STEPS) -> Tensor:
    """``x`` under ``views``. If it is widened, the views come before the cast, unless a scale would need a copy."""
    if not steps or not is_widened(x):
        return _viewed(x, views)
    while isinstance(x.op, View):
        views = (x.op, *views)
        (x,) = x.inputs
    scales = {y: _viewed(y, views) for y in scales_of(x)}
    if None in map(view_strides, scales.values()):
        return _viewed(x, views)
    inputs = tuple(scales[y] if y in scales else views_first(y, views, steps - 1) for y in x.inputs)
    return x if inputs == x.inputs else x.op(*inputs)
