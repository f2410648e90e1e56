"""The arrays of an imported model, and the loading of files that were saved when they had other roles."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from staticgraph.checkpoint.matching import MismatchError
from staticgraph.errors import ArgumentError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.leaves import constant
from staticgraph.runtime.state import Variable

Role = Literal["parameter", "state", "constant", "tied", "undecided"]


@dataclass(frozen=True)
class Decision:
    """What a float array of the file became, and why."""

    role: Role
    reason: str
    optional: bool = False  # Earlier versions did not save this array.
    revised: bool = False  # Earlier versions may have decided otherwise whether to train it.


@dataclass(frozen=True)
class Tie:
    """An array of the file that is another one, or its transpose."""

    source: str
    transposed: bool

    def of(self, source: Any) -> Any:
        return source.T if self.transposed else source


class Member(Variable):
    """A constant is copied into each graph, where it can be folded. Once trainable, it stays a variable."""

    __slots__ = ("copied", "decision", "imported", "key", "live", "origin_key", "twins")

    def __init__(self, array: Array, key: str, decision: Decision, origin_key: str | None = None) -> None:
        super().__init__(array, trainable=decision.role in ("parameter", "undecided"))
        self.key, self.decision = key, decision
        self.imported = array if decision.optional else None  # What earlier versions went on using.
        self.origin_key = origin_key  # The array that earlier versions kept in its place.
        self.live, self.copied = decision.role != "constant", False
        self.twins: dict[str, Tie] = {}

    @property
    def saved(self) -> bool:
        self.live |= self.trainable
        return self.live

    @property
    def doubt(self) -> str | None:
        return self.decision.reason if self.decision.role == "undecided" and self.trainable else None

    def operand(self) -> Tensor:
        self.copied |= not self.saved
        return self if self.saved else constant(self.value)

    def checked(self, value: Any) -> Array:
        array = super().checked(value)
        if self.copied and not self.saved and not self.holds(array):
            raise ArgumentError(
                f"{self.key!r} is a constant, and graphs hold copies of it; assign or load it before the model's first "
                "call, or name it in import_onnx(state=...)"
            )
        return array

    def holds(self, array: Array) -> bool:
        return np.array_equal(array, self.value, equal_nan=True)

    def differing_twins(self, prefix: str, arrays: Mapping[str, Array]) -> list[str]:
        own = arrays.get(prefix + self.key, None)
        stored = {key: tie for key, tie in self.twins.items() if prefix + key in arrays}
        return [
            key
            for key, tie in stored.items()
            if not np.array_equal(arrays[prefix + key], tie.of(self.value if own is None else own), equal_nan=True)
        ]

    def reconcile(self, name: str, arrays: dict[str, Array], variables: Mapping[str, Variable]) -> None:
        prefix = name.removesuffix(self.key)
        for twin in self.differing_twins(prefix, arrays):
            raise MismatchError(
                f"the file has different values for {self.key!r} and {twin!r}, which are tied in the graphs built so "
                "far, so nothing was loaded; load the model before its first call, or import it with tie=False"
            )
        earlier = self.imported if self.origin_key is None else arrays.get(prefix + self.origin_key)
        if earlier is not None:
            arrays.setdefault(name, earlier)
        # An optimizer's slots are named after their parameter.
        retired = [prefix + twin for twin in self.twins]
        if self.decision.revised:
            retired += [] if self.trainable else [name]
            new = {slot: v for slot, v in variables.items() if v.owner is self and slot not in arrays}
            arrays |= {slot: np.zeros(v.dims, v.dtype) for slot, v in new.items()}
        stems = tuple(f"{old}." for old in retired)
        for key in [key for key in arrays if key not in variables and f"{key}.".startswith(stems)] if stems else ():
            del arrays[key]

    def __deepcopy__(self, memo: object) -> Member:
        twin = Member(self.value, self.key, self.decision, self.origin_key)
        twin.trainable, twin.frozen, twin.live, twin.twins = (
            self.trainable,
            self.frozen,
            self.live,
            copy.copy(self.twins),
        )
        twin.imported = self.imported
        return twin
