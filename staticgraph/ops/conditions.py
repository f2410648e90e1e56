"""Conditions on named sizes, for a graph that holds only for some."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from staticgraph.errors import ShapeError
from staticgraph.ir.sizes import Dim, below
from staticgraph.ir.tensor import Spec, Tensor
from staticgraph.ops.cast import Identity


@dataclass(frozen=True)
class Require(Identity):
    """Passes ``x`` on, and refuses the sizes for which ``truth`` is 0."""

    truth: Dim
    what: str

    def infer(self, x: Tensor) -> Spec:
        if below(self.truth, 1):
            raise ShapeError(f"the model was traced for {self.what}, which these sizes do not meet; trace it for them")
        return Spec(x.shape, x.dtype)


def required(x: Tensor, truths: Mapping[str, Dim]) -> Tensor:
    for what, truth in truths.items():
        x = x if truth == 1 else Require(truth, what)(x)
    return x
