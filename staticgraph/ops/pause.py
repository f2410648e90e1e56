"""The point at which a call hands values to its caller, and waits for others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph.ir.dtypes import BOOL
from staticgraph.ir.tensor import Kind, Several, Spec, Tensor


@dataclass(frozen=True)
class Pause(Several):
    """Its operands are the outputs of a forward pass, and its results are the gradients of those that are ``answered``.

    One more result, the last, means nothing. A step returns it, so that it pauses even if it uses no answer. A function
    that does not pause, as for a profile, gets ones.
    """

    kind = Kind.HOST
    reads_dense = True
    answered: tuple[int, ...]
    unchanging: tuple[str, ...]  # The inputs that the caller leaves as they are until the call has ended.

    @property
    def result_count(self) -> int:
        return len(self.answered) + 1

    def result(self, index: int, node: Tensor) -> Spec:
        if index == len(self.answered):
            return Spec((), BOOL)
        operand = node.inputs[self.answered[index]]
        return Spec(operand.shape, operand.dtype)

    def reference(self, *outputs: Any, **unused: Any) -> Any:
        return [*(np.ones_like(outputs[place]) for place in self.answered), np.ones((), BOOL)]
