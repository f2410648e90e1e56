"""The figures of a plan, which its table and its pictures show."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from staticgraph.backends.storage import Stored
from staticgraph.ir.program import Program
from staticgraph.passes.planning.memory import blocks_of, live_bytes, live_profile
from staticgraph.reports.kernels import KernelInfo, describe


class PlanFacts:
    def __init__(self, program: Program, sizes: Mapping[str, int], backend: str, outside: Mapping[str, int]) -> None:
        self.program, self.sizes, self.backend = program, dict(sizes), backend
        self.memory = {"arena": program.arena_bytes, **outside}
        self.peak_bytes = sum(self.memory.values())
        self.state_bytes = outside["state"]
        self.arena_bytes = program.arena_bytes

    @cached_property
    def live_bytes(self) -> int:
        return live_bytes(self.program)

    @cached_property
    def live_profile(self) -> list[int]:
        """The bytes of the arena that are in use during each kernel."""
        profile = live_profile(blocks_of(self.program))
        return profile + [0] * (len(self.kernels) - len(profile))

    @property
    def fullest_kernel(self) -> int:
        return self.live_profile.index(max(self.live_profile))

    @property
    def trains(self) -> bool:
        """Whether a call updates parameters."""
        return any(isinstance(variable, Stored) and variable.trainable for variable in self.program.updates)

    @cached_property
    def kernels(self) -> list[KernelInfo]:
        return describe(self.program)

    @property
    def flops(self) -> int:
        """Of one call, counting convolutions by the direct algorithm."""
        return sum(kernel.flops for kernel in self.kernels if kernel.phase != "setup")

    @cached_property
    def sent_bytes(self) -> int:
        """What one call hands to other processes."""
        return sum(node.op.sent_bytes(node) for kernel in self.program.kernels for node in kernel.nodes)
