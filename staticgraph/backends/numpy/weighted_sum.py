"""``WeightedSum`` at the cost of one product, since NumPy can look at the result before it does more."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from staticgraph.ir.dtypes import Array
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.einsum import Einsum, WeightedSum


@dataclass(frozen=True)
class CheckedWeightedSum(Einsum):
    def reference(self, a: Array, b: Array) -> Array:
        y = super().reference(a, b)
        if np.isfinite(y).all():
            return y
        y[...] = super().reference(a, np.where(np.isfinite(b), b, 0))
        for value, is_value in ((np.inf, np.isposinf), (-np.inf, np.isneginf), (np.nan, np.isnan)):
            weight = super().reference(a, is_value(b).astype(b.dtype))
            np.add(y, weight * value, out=y, where=weight != 0)
        return y


def checked(node: Tensor) -> Tensor:
    op = node.op
    return CheckedWeightedSum(op.a, op.b, op.out)(*node.inputs) if isinstance(op, WeightedSum) else node
