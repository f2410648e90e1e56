"""The two halves of summing one bucket over the ranks. The backward pass goes on between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from staticgraph.distributed import nccl
from staticgraph.distributed.startup import joined
from staticgraph.ir.dtypes import Array
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor


@dataclass(frozen=True)
class _Half(Op):
    """Further operands are the halves that must come before it, whatever the schedule."""

    kind: ClassVar[Kind] = Kind.HOST

    def infer(self, bucket: Tensor, *previous: Tensor) -> Spec:
        return Spec(bucket.shape, bucket.dtype)

    def reference(self, *arrays: Array) -> Array:
        out = np.empty(arrays[0].shape, arrays[0].dtype)
        self.execute(arrays, {0: out})
        return out

    def flops(self, node: Tensor) -> int:
        return 0


@dataclass(frozen=True)
class AllReduceStart(_Half):
    """Its result is the memory that MPI sums in. So the bucket is free at once, and only the finish reads the sum."""

    def execute(self, operands: Sequence[Array], results: Mapping[int, Array]) -> None:
        results[0][...] = operands[0]
        joined().start_sum(results[0])

    def execute_on_device(self, operands: Sequence[Any], out: Any) -> None:
        out[...] = operands[0]
        nccl.channel().start_sum(out)

    def sent_bytes(self, node: Tensor) -> int:
        return node.nbytes


@dataclass(frozen=True)
class AllReduceFinish(_Half):
    def execute(self, operands: Sequence[Array], results: Mapping[int, Array]) -> None:
        results[0][...] = joined().finish_sum()

    def execute_on_device(self, operands: Sequence[Any], out: Any) -> None:
        nccl.channel().finish_sum()
        out[...] = operands[0]
