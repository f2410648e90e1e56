"""What the passes need to know about a backend."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Self

from staticgraph.ir.graph import StepGraph
from staticgraph.ir.program import Kernel, Program
from staticgraph.ir.tensor import Tensor


class Target:
    """The defaults suit a backend that runs each heavy operator alone, on row-major arrays."""

    channels_last = False  # Convolutions write their channels innermost.
    recomputes = False  # Cheap values are computed again in each kernel that needs them, not kept.
    scatters_fast = False  # Adding rows up by index costs much less than multiplying each by a matrix.
    fuses_rows = False  # A kernel can go on from the reductions of a row to the work that waits for them.
    takes_extents = False  # It builds one code for a range of sizes. Others get the program with numbers for each size.
    runs_loops = False  # It steps through a loop without Python.

    def __init__(self, threads: int, precision: str = "float32") -> None:
        self.threads = threads
        self.lowest_precision = precision
        self.rounds = precision != "float32"  # Products may use bfloat16.

    @property
    def cache_bytes(self) -> int:
        """Of one core, if it pays to cut work into blocks that stay there."""
        return 0

    @property
    def multiplies_pairs(self) -> bool:
        """Whether it has faster products for operands of bfloat16."""
        return False

    def partitions(self, rows: int, shared_bytes: int, flops: int) -> int:
        """Into how many parts to cut the independent rows of a loop. Each reads all ``shared_bytes`` in each step."""
        return 1

    def on_one_thread(self) -> Self:
        """What the partitions of a loop are planned for."""
        single = copy.copy(self)
        single.threads = 1
        return single

    def keeps(self, composite: Tensor) -> bool:
        """Whether ``lower`` takes it whole, so that it is not expanded."""
        return False

    def lower(self, graph: StepGraph, invariant: Collection[Tensor]) -> StepGraph:
        """Replace primitives by the backend's own operators. Work on ``invariant`` nodes is hoisted out of the call."""
        return graph

    def epilogue_columns(self, anchor: Tensor) -> tuple[int, ...] | None:
        """If elementwise work can run on blocks of this heavy result, the axes that sums in it must keep."""
        return None

    def fuses_load(self, anchor: Tensor, operand: int) -> bool:
        """Whether this heavy operator can evaluate elementwise work while it reads that operand."""
        return False

    def looks_up(self, anchor: Tensor) -> bool:
        """Whether that work may include a ``Take``, and is done only once for each element."""
        return False

    def takes_narrow(self, anchor: Tensor | None, x: Tensor) -> bool:
        """Whether a kernel can read or write a float32 value that is stored as bfloat16. Without an anchor, ``x`` is
        one that its elementwise code reads or writes."""
        return False

    def precision(self, kernel: Kernel) -> str | None:
        """That of a product's operands."""
        return None

    def workspace_bytes(self, kernel: Kernel) -> int:
        """Scratch memory to plan in the arena."""
        return 0

    def scratch_bytes(self, program: Program) -> int:
        """Memory outside the arena that the backend keeps for the kernels."""
        return 0

    def transient_bytes(self, kernel: Kernel) -> int:
        """A bound on what the kernel allocates outside the arena while it runs."""
        return 0
