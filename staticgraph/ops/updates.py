"""Updates that a layer attaches to the graph, and that every function which holds them applies."""

from __future__ import annotations

from dataclasses import dataclass

from staticgraph.errors import ArgumentError
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.leaves import State
from staticgraph.ops.shaping import reshape


@dataclass(frozen=True)
class AttachedUpdate(Op):
    """Passes ``x`` on. ``sg.compile`` takes it out, and has the step fold ``observed`` into ``state``."""

    kind = Kind.COMPOSITE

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
    """A running statistic. A step that updates one trains."""

    decay: float

    @property
    def why_not_in_a_loop(self) -> str:
        return "batch normalization in training updates its running statistics"

    def next_value(self, old: Tensor, observed: Tensor) -> Tensor:
        wide = widen(old)
        return cast(wide * self.decay + cast(reshape(observed, old.shape), wide.dtype) * (1 - self.decay), old.dtype)


@dataclass(frozen=True)
class Replacement(AttachedUpdate):
    """``observed`` is the next value. It is computed from the state as the call found it, so a step takes only one."""

    @property
    def why_not_in_a_loop(self) -> str:
        return "attention appends to its KeyValueCache"

    def next_value(self, old: Tensor, observed: Tensor) -> Tensor:
        if not isinstance(old.op, State) and old is not observed:
            raise ArgumentError(
                f"compile: a KeyValueCache takes two different sequences in one call ({old.origin}, and "
                f"{observed.origin}); give each use of a layer a cache of its own, or compile a function for each"
            )
        return observed
