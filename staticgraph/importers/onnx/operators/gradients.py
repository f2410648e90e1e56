"""ONNX defines no gradients. Where the plain formula would ruin a model that trained well elsewhere, these stand in."""

from __future__ import annotations

import staticgraph.functions as F
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, common_shape
from staticgraph.ops.elementwise import where
from staticgraph.ops.formulas import WithGradient

_GUARD = WithGradient("guard", lambda gy, y, x, pole: (where(F.equal(pole, 0), 0, gy), None))


def bare(x: Tensor) -> Tensor:
    """Without a gradient of its own, for a reader that passes none."""
    return x.inputs[0] if isinstance(x.op, WithGradient) else x


def guarded(x: Tensor, pole: Tensor) -> Tensor:
    """x, which takes no gradient where ``pole`` is 0: the infinite slope of a root or a quotient there gives NaN."""
    if not is_float(x.dtype):
        return x
    shape = common_shape("guard", [x.shape, pole.shape])
    spread = broadcast(x, shape)
    return _GUARD(spread, spread, broadcast(pole, shape))
