"""Updates that a layer attaches to the graph, and that every function which holds them applies."""

from __future__ import annotations

from dataclasses import dataclass

from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.shaping import reshape


@dataclass(frozen=True)
class AttachedUpdate(Op):
    """Passes ``x`` on. ``sg.compile`` takes it out, and has the step fold ``observed`` into ``state``."""

    kind = Kind.COMPOSITE

    @property
    def why_not_in_a_loop(self) -> str:
        return "batch normalization in training updates its running statistics"

    def infer(self, x: Tensor, state: Tensor, observed: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Tensor, state: Tensor, observed: Tensor) -> Tensor:
        return x

    def gradient(self, gy: Tensor, y: Tensor, *operands: Tensor) -> tuple[Tensor, None, None]:
        return gy, None, None

    def next_value(self, old: Tensor, observed: Tensor) -> Tensor:
        raise NotImplementedError(self.name)


@dataclass(frozen=True)
class MovingAverage(AttachedUpdate):
    decay: float

    def next_value(self, old: Tensor, observed: Tensor) -> Tensor:
        wide = widen(old)
        return cast(wide * self.decay + cast(reshape(observed, old.shape), wide.dtype) * (1 - self.decay), old.dtype)
