"""``sg.compile``: binds sizes, checks arguments and keeps plans."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph import checkpoint
from staticgraph.arguments import bind_sizes, check_sizes, convert, in_order
from staticgraph.backends import choose_backend, make_backend, thread_count
from staticgraph.backends.numpy.interpreter import Interpreter
from staticgraph.backends.protocol import Backend, Executable
from staticgraph.checkpoint.files import PathLike
from staticgraph.errors import ArgumentError, BackendError, ShapeError
from staticgraph.ir.program import Program
from staticgraph.ir.tensor import Tensor
from staticgraph.ir.variable import Clock, Variable, any_write, turn
from staticgraph.passes.pipeline import Limit, make_program
from staticgraph.passes.specialize import expand, specialize
from staticgraph.step import Step, make_step
from staticgraph.stepping import CheckedExecutable, time_kernels
from staticgraph.views.plan import Plan, memory_outside
from staticgraph.views.profile import Profile

MOST_PLANS = 16  # Kept for each function. The one asked for longest ago goes first.
PLANS_BEFORE_WARNING = 24


@dataclass(eq=False)
class _Loaded:
    plan: Plan
    executable: Executable
    used: list[int] | None  # The arguments that the program takes, unless that is all of them in order.
    watched: list[Variable]  # What its setup kernels read.


class Function:
    """A compiled step. Call it with arrays, by position or by input name."""

    def __init__(
        self, step: Step, backend: Backend, memory_limit: int | None, optimize: bool, check_numerics: bool
    ) -> None:
        self.step, self.memory_limit, self.optimize, self.check_numerics = step, memory_limit, optimize, check_numerics
        self._backend = backend
        self._graph = step.graph
        self._variables = list(step.state.values())
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._loaded: dict[tuple[Any, ...], _Loaded] = {}  # By the shapes and dtypes of the arguments.
        self._compiled: weakref.WeakSet[Plan] = weakref.WeakSet()
        self._compilations = 0
        self._clock = Clock()
        for variable in step.updates:
            variable.clocks.append(self._clock)
        self._last: _Loaded | None = None  # Whose hoisted values the arena holds.
        self._seen_write = -1
        self._seen_versions: list[int] = []
        self._running = False

    @property
    def backend(self) -> str:
        return self._backend.name

    @property
    def threads(self) -> int:
        return self._backend.threads

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.step.inputs

    @property
    def state(self) -> dict[str, Variable]:
        """Everything that the function reads and updates, by name."""
        return dict(self.step.state)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with turn:
            # Arrays like those of an earlier call need no checks.
            loaded = self._loaded.get(tuple([(a.shape, a.dtype) if type(a) is np.ndarray else None for a in args]))
            arrays: Sequence[Any] = args
            if loaded is None or kwargs or self._running:
                loaded, arrays = self._prepare(args, kwargs)
            setup = (loaded is not self._last or any_write.ticks != self._seen_write) and self._refresh(loaded)
            self._running = True
            try:
                results = loaded.executable.run(
                    arrays if loaded.used is None else [arrays[i] for i in loaded.used], setup
                )
            except BaseException:
                self._last = None
                raise
            finally:
                self._running = False
                if self.step.updates:
                    self._clock.ticks += 1
                    any_write.ticks += 1
                    self._seen_write += 1
        return self.step.arrange(results)

    def _refresh(self, loaded: _Loaded) -> bool:
        """Catch up with what others wrote. True if the hoisted values are out of date."""
        self._backend.acquire(self._variables)
        versions = [variable.version for variable in loaded.watched]
        stale = loaded is not self._last or versions != self._seen_versions
        self._last, self._seen_versions, self._seen_write = loaded, versions, any_write.ticks
        return stale

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[_Loaded, list[Any]]:
        if self._running:
            raise BackendError("a compiled function cannot be called from inside one of its own CustomOps")
        inputs = self.step.inputs
        arrays = [
            convert(x, value, self._backend) for x, value in zip(inputs, in_order(inputs, args, kwargs), strict=True)
        ]
        key = tuple((array.shape, array.dtype) for array in arrays)
        if key not in self._loaded:
            loaded = self._load(self.plan(**bind_sizes(inputs, arrays)))
            self._loaded = {k: v for k, v in self._loaded.items() if v.plan in self._plans.values()} | {key: loaded}
        return self._loaded[key], arrays

    def _load(self, plan: Plan) -> _Loaded:
        step, program = self.step, plan.program
        if step.trains and step.escort is None and self._is_empty(plan):
            raise ShapeError(f"a training step got an empty batch ({plan.sizes}), expected at least one sample")
        self._count_compilation(plan)
        if self._backend.reserve(program.arena_bytes):
            self._loaded, self._last = {}, None
        names = [str(x.name) for x in step.inputs]
        if self._interprets:
            graph = expand(specialize(self._graph, plan.sizes))
            return _Loaded(plan, self._escorted(Interpreter(graph, names, list(step.updates)), plan), None, [])
        executable = self._backend.load(program)
        used = [names.index(str(x.name)) for x in program.inputs]
        homes = (buffer.home for kernel in program.kernels[: program.setup] for buffer in kernel.buffers())
        return _Loaded(
            plan,
            self._escorted(CheckedExecutable(executable, program) if self.check_numerics else executable, plan),
            None if used == list(range(len(names))) else used,
            [home for home in homes if isinstance(home, Variable)],
        )

    def _count_compilation(self, plan: Plan) -> None:
        if plan in self._compiled:  # It is loaded again only because the arena has grown.
            return
        self._compiled.add(plan)
        self._compilations += 1
        if self._compilations == PLANS_BEFORE_WARNING:
            warnings.warn(
                f"this function has compiled {PLANS_BEFORE_WARNING} times for new sizes (the latest: {plan.sizes}); "
                "pad the inputs to a few fixed sizes to save that time",
                RuntimeWarning,
                stacklevel=5,
            )

    def _is_empty(self, plan: Plan) -> bool:
        return 0 in plan.sizes.values() or any(x.shape[:1] == (0,) for x in self.step.inputs)

    def _escorted(self, executable: Executable, plan: Plan) -> Executable:
        escort = self.step.escort
        return executable if escort is None else escort(executable, plan.program, self._is_empty(plan))

    @property
    def _interprets(self) -> bool:
        return self.backend == "numpy" and not self.optimize and not self.check_numerics

    def program_for(self, backend: Backend, sizes: Mapping[str, Any]) -> Program:
        """This function's program for any backend, such as the one that exported C is planned for."""
        sizes = check_sizes(self.step.size_names, sizes)
        outside = functools.partial(memory_outside, self.step, sizes, backend)
        limit = None if self.memory_limit is None else Limit(self.memory_limit, lambda p: sum(outside(p).values()))
        optimize, updated = self.optimize and not self.check_numerics, list(self.step.updates)
        return make_program(self._graph, updated, sizes, backend, optimize=optimize, reuse=self.optimize, limit=limit)

    def plan(self, /, **sizes: int) -> Plan:
        """The kernels and the memory of a call with these named sizes. Nothing is allocated or compiled."""
        sizes = check_sizes(self.step.size_names, sizes)
        key = tuple(sizes.values())
        with turn:
            plan = self._plans.pop(key, None)
            if plan is None:
                program = self.program_for(self._backend, sizes)
                plan = Plan(program, sizes, self.backend, memory_outside(self.step, sizes, self._backend, program))
            self._plans[key] = plan
            if len(self._plans) > MOST_PLANS:
                del self._plans[next(iter(self._plans))]
        return plan

    def source(self, backend: str = "native", /, **sizes: int) -> str:
        """The generated C (``"native"``) or CUDA (``"cupy"``) as one text that compiles. It needs no device."""
        if "backend" in sizes and "backend" not in self.step.size_names:
            backend = str(sizes.pop("backend"))
        printer = make_backend(backend, self.threads)
        return printer.source(self.program_for(printer, sizes))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel on these arguments. The state is left as it was."""
        with turn:
            loaded, arrays = self._prepare(args, kwargs)
            program, names = loaded.plan.program, [x.name for x in self.step.inputs]
            before = {variable: variable.value for variable in self.step.updates}
            self._backend.acquire(self._variables)
            self._last = None
            try:
                fed = [arrays[names.index(x.name)] for x in program.inputs]
                executable = self._escorted(self._backend.load(program), loaded.plan)
                return Profile(loaded.plan, time_kernels(executable, program, fed, repeats=5))
            finally:
                self._clock.ticks += 1
                for variable, value in before.items():
                    variable.value = value

    def save_state(self, path: PathLike, metadata: Mapping[str, str] | None = None) -> None:
        """Write all of ``state``, and notes such as the epoch, to one safetensors file, replaced atomically."""
        checkpoint.write(path, self.step.state, metadata)

    def load_state(self, path: PathLike) -> dict[str, str]:
        """Read what ``save_state`` wrote, and return its metadata. A load that fails changes nothing."""
        stored = checkpoint.read(path)
        checkpoint.assign(self.step.state, stored.arrays, str(path), exact=True)
        return stored.metadata

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name}: {x.dtype}{x.shape}" for x in self.step.inputs)
        return f"<Function({inputs}) on {self.backend}: {len(self.step.updates)} updates>"


def compile(
    inputs: Iterable[Tensor],
    outputs: Any,
    *,
    updates: Mapping[Variable, Any] | None = None,
    backend: str | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    optimize: bool = True,
    check_numerics: bool = False,
) -> Function:
    """Turn a graph into a function of arrays. It is planned and compiled at the first call with each set of sizes.

    Args:
        inputs: Placeholders from ``sg.input``.
        outputs: A tensor, or a list, tuple or dict of them. Results mirror it.
        updates: The next value of parameters and state. Outputs and next values all see the old values.
        backend: ``"native"``, ``"numpy"`` or ``"cupy"``. By default ``STATICGRAPH_BACKEND``, else native.
        threads: By default ``STATICGRAPH_THREADS``, else the cores that the process may use.
        memory_limit: Bytes for ``plan.peak_bytes``, met by recomputing activations.
        optimize: False runs the graph as written, with one array for each node.
        check_numerics: Raise ``NumericsError`` at the first NaN or infinity, leaving the state as it was.
    """
    if memory_limit is not None and not (
        isinstance(memory_limit, int | float | np.number) and 0 <= memory_limit < np.inf
    ):
        raise ArgumentError(f"compile: got memory_limit={memory_limit!r}, expected a number of bytes")
    step, limit = make_step(inputs, outputs, updates), None if memory_limit is None else int(memory_limit)
    return Function(step, choose_backend(backend, thread_count(threads)), limit, bool(optimize), bool(check_numerics))
