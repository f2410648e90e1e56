"""A function's plans: one for each set of sizes, kept for as long as their memory allows."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from staticgraph.backends import backend_module
from staticgraph.backends.options import CompileOptions
from staticgraph.backends.protocol import Backend, Executable, Loader
from staticgraph.ir.program import Program
from staticgraph.ir.sizes import Binding, product
from staticgraph.ir.target import Target
from staticgraph.ops.leaves import Constant
from staticgraph.ops.planned_loop import all_kernels, loop_of
from staticgraph.passes.pipeline import Limit, Options, Pipeline
from staticgraph.reports.plan import Plan
from staticgraph.runtime.arguments import check_sizes
from staticgraph.runtime.state import Variable
from staticgraph.runtime.step import Step

KEPT_BYTES = 256 << 20  # For the plans of one function. They share one arena, which is not counted here.
NODE_BYTES = 2000  # About what a node takes in a plan, with its accesses and its part of the loaded code.


def memory_outside(step: Step, sizes: Mapping[str, int], target: Target, program: Program) -> dict[str, int]:
    """The parts of the peak that are not in the arena."""
    kernels = [kernel for kernel in all_kernels(program) if loop_of(kernel) is None]
    homes = {buffer.home for kernel in all_kernels(program) for buffer in kernel.buffers() if buffer.home is not None}
    value_of = Binding(sizes)
    return {
        "state": sum(variable.nbytes for variable in step.state.values()),
        "constants": sum(home.nbytes for home in homes if isinstance(home.op, Constant)),
        "inputs": sum(value_of(product(x.shape)) * x.dtype.itemsize for x in step.inputs),
        "outputs": sum(node.nbytes for node, _ in program.outputs),
        "scratch": target.scratch_bytes(program),
        "temporaries": max(map(target.transient_bytes, kernels), default=0),
    }


def pass_options(target: Target, given: CompileOptions, stepped: bool = False) -> Options:
    """Fusion would hide the value that ``check_numerics`` has to name."""
    return Options(target, optimize=given.optimize and not given.check_numerics, reuse=given.optimize, stepped=stepped)


@dataclass(eq=False)
class Entry:
    """A plan, and what a call needs once it has been compiled."""

    plan: Plan
    backend: Backend
    load: Loader | None = None
    executable: Executable | None = None  # It is loaded again when the arena has moved.
    general: bool = False  # Its code serves other sizes too, and is a little slower for it.
    used: list[int] | None = None  # The arguments that the program takes, unless that is all of them in order.
    watched: list[Variable] = field(default_factory=list)  # What its setup kernels read.

    @functools.cached_property
    def nbytes(self) -> int:
        nodes = sum(len(kernel.nodes) + len(kernel.reads) for kernel in all_kernels(self.plan.program))
        return NODE_BYTES * (1 + nodes) + self.plan.memory["constants"]


class Plans:
    """It takes no lock, so planning blocks nobody. Two threads that ask for one new size may both plan it."""

    def __init__(self, step: Step, backend: Backend) -> None:
        self.step, self.backend = step, backend
        self.pipeline = Pipeline(
            step.graph, pass_options(backend.target, backend.options, backend.options.check_numerics)
        )
        self.by_sizes: dict[tuple[int, ...], Entry] = {}  # The one asked for longest ago comes first.
        self.by_arguments: dict[Hashable, Entry] = {}  # The compiled ones, by the shapes and dtypes of a call.

    @functools.cached_property
    def on_numpy(self) -> Plans:
        """For the sizes that have no code, when there is no compiler."""
        return Plans(self.step, backend_module("numpy").open_backend(self.backend.options))

    def program(self, sizes: Mapping[str, int], target: Target | None = None) -> Program:
        """For the function's own backend, or for another ``target``."""
        options = self.backend.options
        pipeline = self.pipeline if target is None else Pipeline(self.step.graph, pass_options(target, options))
        outside = functools.partial(memory_outside, self.step, sizes, target or self.backend.target)
        if options.memory_limit is None:
            return pipeline.program(sizes)
        return pipeline.program(sizes, Limit(options.memory_limit, lambda program: sum(outside(program).values())))

    def entry(self, given: Mapping[str, Any]) -> Entry:
        sizes = check_sizes(self.step.size_names, given)
        key = tuple(sizes.values())
        if (entry := self.by_sizes.pop(key, None)) is not None:
            return self.by_sizes.setdefault(key, entry)
        program = self.program(sizes)
        plan = Plan(program, sizes, self.backend.name, memory_outside(self.step, sizes, self.backend.target, program))
        entry = Entry(plan, self.backend)
        self._make_room(entry.nbytes)
        return self.by_sizes.setdefault(key, entry)

    def _make_room(self, nbytes: int) -> None:
        room = KEPT_BYTES - nbytes
        for key, entry in reversed(self.by_sizes.copy().items()):
            room -= entry.nbytes
            if room < 0:
                self.by_sizes.pop(key, None)
        if room < 0:
            kept = set(self.by_sizes.values())
            self.by_arguments = {key: entry for key, entry in self.by_arguments.copy().items() if entry in kept}

    def unload(self) -> None:
        for entry in [*self.by_sizes.values(), *self.by_arguments.values()]:
            entry.executable = None
        if "on_numpy" in vars(self):
            self.on_numpy.unload()
