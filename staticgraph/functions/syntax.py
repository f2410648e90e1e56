"""What the operators and methods of a tensor build."""

from __future__ import annotations

import functools
from collections.abc import Callable

from staticgraph.functions import reduction
from staticgraph.functions.arithmetic import cast, floor_divide, remainder
from staticgraph.functions.indexing import get_item
from staticgraph.functions.products import matmul
from staticgraph.functions.shapes import reshape, transpose
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.elementwise import RULES, apply

SYNTAX: dict[str, Callable[..., Tensor]] = {
    **{name: functools.partial(apply, name) for name in RULES},
    **{function.__name__: function for function in (reduction.sum, reduction.mean, reduction.max, reduction.min)},
    "cast": cast,
    "floor_divide": floor_divide,
    "get_item": get_item,
    "matmul": matmul,
    "remainder": remainder,
    "reshape": reshape,
    "transpose": transpose,
}
