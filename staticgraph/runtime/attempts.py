"""What planning a range of sizes gives."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from staticgraph.backends.protocol import Loader
from staticgraph.ir.extents import SizeRange
from staticgraph.ir.formulas import Formulas
from staticgraph.ir.program import Program
from staticgraph.ir.tensor import Tensor


@dataclass(eq=False)
class Attempt:
    """The outcome for all sizes that pass its guards. If it is no ``RangePlan``, they need narrower ranges."""

    formulas: Formulas
    was_refused: bool = False  # By the graph's own checks.


@dataclass(eq=False, kw_only=True)
class RangePlan(Attempt):
    """One from the cache has no ``range``, and only an outline of its program: enough to run it."""

    range: SizeRange | None
    program: Program
    used_inputs: list[int] | None  # The places of those that the program takes, unless that is all of them in order.
    is_exact: bool  # It has no extents.
    may_have_gate: bool  # No other plan serves sizes that pass its guards, and its backend has not declined.
    outside: dict[str, int]  # Formulas, if the target takes extents. Otherwise it is empty.
    nbytes: int  # About what it takes to keep.
    code: Loader | None = None  # For all its sizes.

    @functools.cached_property
    def hoisted_from(self) -> set[Tensor]:
        return {variable for value in self.program.hoisted.values() for variable in value.state}
