"""Sorting."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import INT64, Array
from staticgraph.ir.extents import highest
from staticgraph.ir.sizes import Dim, below
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor


@dataclass(frozen=True)
class Argsort(Op):
    """The places of the first ``count`` elements in sorted order, along the last axis.

    The keys are float32, float64 or int64. A NaN is the largest, and equal keys keep their order.
    """

    kind = Kind.HEAVY
    reads_dense = True
    count: Dim
    descending: bool

    def infer(self, x: Tensor) -> Spec:
        if below(self.count, 0) or below(x.shape[-1], self.count):
            raise ShapeError(f"top_k: got k={self.count} for an axis of size {x.shape[-1]}, expected 0 to that size")
        return Spec((*x.shape[:-1], self.count), INT64)

    def reference(self, x: Array) -> Array:
        if not self.descending:
            return np.argsort(x, kind="stable")[..., : self.count]
        return np.asarray(x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., : self.count])

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return node

    def flops(self, node: Tensor) -> int:
        return node.inputs[0].count * highest(node.dims[-1]).bit_length()
