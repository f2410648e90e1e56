"""``sg.compile``, and the function that it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from staticgraph import checkpoint
from staticgraph.backends import backend_module, choose_backend
from staticgraph.backends.numpy.interpreter import Interpreter
from staticgraph.backends.options import CompileOptions
from staticgraph.backends.protocol import Backend, Executable, Loader, MissingCodeError
from staticgraph.backends.stepper import compile_stepper, has_stepped_loops
from staticgraph.backends.storage import Clock
from staticgraph.checkpoint.frozen import FROZEN_KEY, with_frozen
from staticgraph.errors import ArgumentError, BackendError, DTypeError, ShapeError
from staticgraph.files.writing import PathLike
from staticgraph.ir.origin import warn_user
from staticgraph.ir.program import Program
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Op, Tensor
from staticgraph.passes.rewrites.specialize import expand, specialize
from staticgraph.reports.plan import Plan
from staticgraph.reports.profile import Profile
from staticgraph.runtime.admission import Claim
from staticgraph.runtime.arguments import bind_sizes, check_sizes, convert, in_order
from staticgraph.runtime.diagnosis import CheckedExecutable, time_kernels
from staticgraph.runtime.plans import Entry, Plans
from staticgraph.runtime.saved.coverage import Coverage
from staticgraph.runtime.saved.encoding import encode_step
from staticgraph.runtime.shared_slots import arrays_for
from staticgraph.runtime.state import Variable, last_write, load_variables, overwrite, read_variables, save_variables
from staticgraph.runtime.step import Step, make_step

COMPILATIONS_BEFORE_WARNING = 24
SETTLED_CALLS = 100


class Function:
    """A compiled step. Call it with arrays, by position or by input name."""

    def __init__(self, step: Step, backend: Backend) -> None:
        self.step, self.options = step, backend.options
        self._backend = self._latest_backend = backend
        self._plans = Plans(step, backend)
        self._variables = list(step.state.values())
        # The backend stands for the arena, so calls of one function take turns.
        self._claim = Claim(self._variables, [backend, *step.updates], alone=backend.executor.runs_alone)
        self._clock = Clock()
        for variable in step.updates:
            variable.clocks.append(self._clock)
        self._updates_state = bool(step.updates)
        self._hoisted: Executable | None = None  # Whose hoisted values the arena holds,
        self._hoisted_from: list[int] = []  # and the versions of the state that they came from.
        self._seen_write: object = None
        self._compilations = 0
        self._streak: tuple[Entry | None, int] = (None, 0)  # The latest plan, and its calls in a row.
        self._coverage = Coverage(self._plans)
        # If another library owns the state, this runs before each call, with the state that setup kernels read.
        self.lender: Callable[[Sequence[Variable]], None] | None = None

    @property
    def backend(self) -> str:
        """Without a compiler, sizes that have no code yet run on NumPy. This tells of the latest call."""
        return self._latest_backend.name

    @property
    def threads(self) -> int:
        return self.options.threads

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.step.inputs

    @property
    def state(self) -> dict[str, Variable]:
        """Everything that the function reads and updates, by name."""
        return dict(self.step.state)

    @property
    def updated(self) -> dict[str, Variable]:
        """The part of ``state`` that a call writes."""
        return {name: variable for name, variable in self.step.state.items() if variable in self.step.updates}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Arrays like those of an earlier call need no checks.
        entry = self._plans.by_arguments.get(
            tuple([(a.shape, a.dtype) if type(a) is np.ndarray else None for a in args])
        )
        arrays: Sequence[Any] = args
        if entry is None or kwargs:
            entry, arrays = self._prepare(args, kwargs)
        if self._backend.compiler.sizes_vary:
            self._watch_sizes(entry)
        if self.lender is not None:
            self.lender(entry.watched)
        if entry.used is not None:
            arrays = [arrays[place] for place in entry.used]
        return self.step.arrange(self._claim.run(self._run, entry, arrays))

    def _watch_sizes(self, entry: Entry) -> None:
        """Sizes that have stopped changing get code of their own."""
        self._streak = (entry, self._streak[1] + 1 if self._streak[0] is entry else 1)
        if entry.general and self._streak[1] == SETTLED_CALLS:
            self._compile(entry, settled=True)

    def _run(self, entry: Entry, arrays: Sequence[Any]) -> list[Any]:
        executable = entry.executable or self._load(entry)
        setup = (executable is not self._hoisted or last_write.mark is not self._seen_write) and self._catch_up(
            entry, executable
        )
        self._hoisted, mark = None, object()
        try:
            results = executable.run(arrays, setup)
        finally:  # Nothing is called here, so Ctrl-C cannot come between the updates and their record.
            if self._updates_state:
                self._clock.ticks += 1
                self._seen_write = mark if last_write.mark is self._seen_write else None
                last_write.mark = mark
        self._hoisted = executable
        return results

    def _catch_up(self, entry: Entry, executable: Executable) -> bool:
        """See what others wrote. True if the hoisted values are out of date."""
        held, self._hoisted, mark = self._hoisted, None, last_write.mark
        self._latest_backend = entry.backend
        entry.backend.executor.acquire(self._variables)
        versions = [variable.version for variable in entry.watched]
        stale = executable is not held or versions != self._hoisted_from
        self._hoisted_from, self._seen_write = versions, mark
        return stale

    def _load(self, entry: Entry) -> Executable:
        assert entry.load is not None
        self._make_room(entry)  # The arena is gone if a larger one was refused.
        entry.executable = executable = entry.load(entry.backend.executor)
        return executable

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Entry, list[Any]]:
        """Check the arguments, and plan and compile for their sizes. Other calls go on meanwhile."""
        inputs = self.step.inputs
        arrays = [
            convert(x, value, self._backend.executor)
            for x, value in zip(inputs, in_order(inputs, args, kwargs), strict=True)
        ]
        key = tuple((array.shape, array.dtype) for array in arrays)
        entry = self._plans.by_arguments.get(key)
        if entry is None:
            sizes = bind_sizes(inputs, arrays)
            try:
                entry = self._compiled(self._plans.entry(sizes))
            except MissingCodeError as error:
                if self._backend.warn_of_fallback is None:
                    raise BackendError(str(error)) from None
                self._backend.warn_of_fallback(str(error))
                entry = self._compiled(self._plans.on_numpy.entry(sizes))
            self._plans.by_arguments[key] = entry
        return entry, arrays

    def _compiled(self, entry: Entry) -> Entry:
        if entry.load is None:
            self._compile(entry)
        return entry

    def _compile(self, entry: Entry, settled: bool = False) -> None:
        plan, program, backend = entry.plan, entry.plan.program, entry.backend
        self._check_batch(plan)
        if not backend.executor.has_room(program):
            Claim(writes=[self._backend], alone=self._claim.alone).run(self._make_room, entry)
        if not self._interprets(backend):
            places = {x.name: place for place, x in enumerate(self.step.inputs)}
            used = [places[x.name] for x in program.inputs]
            entry.used = None if used == list(places.values()) else used
        homes = (buffer.home for kernel in program.kernels[: program.setup] for buffer in kernel.buffers())
        entry.watched = [home for home in homes if isinstance(home, Variable)]
        before = backend.compiler.compilations
        entry.load = self._loader(entry, as_planned=False, settled=settled)
        entry.general, entry.executable = backend.compiler.sizes_vary and not settled, None
        self._compilations += backend.compiler.compilations > before
        if backend.compiler.compilations > before and self._compilations == COMPILATIONS_BEFORE_WARNING:
            warn_user(
                f"this function has compiled {COMPILATIONS_BEFORE_WARNING} times for new sizes "
                f"(the latest: {plan.sizes}); pad the inputs to a few fixed sizes to save that time"
            )

    def _make_room(self, entry: Entry) -> None:
        if not entry.backend.executor.has_room(entry.plan.program):
            self._hoisted = None
            self._plans.unload()  # First, so that the old arena is free before the new one is taken.
            entry.backend.executor.reserve(entry.plan.program)

    def _loader(self, entry: Entry, as_planned: bool, settled: bool) -> Loader:
        """Compile a plan. ``as_planned`` asks for its plain kernels, whatever the options of the function."""
        plan, backend = entry.plan, entry.backend
        if self._interprets(backend) and not as_planned:
            graph = expand(specialize(self._plans.pipeline.as_written, plan.sizes))
            return lambda executor: Interpreter(graph, [str(x.name) for x in self.step.inputs])
        if self.options.check_numerics and not as_planned:
            load = compile_stepper(backend.compiler, plan.program, settled)
            return lambda executor: CheckedExecutable(load(executor))
        if has_stepped_loops(plan.program):
            return compile_stepper(backend.compiler, plan.program, settled)
        return backend.compiler.compile(plan.program, settled)

    def _check_batch(self, plan: Plan) -> None:
        if self.step.trains and self._is_empty(plan):
            raise ShapeError(f"a training step got an empty batch ({plan.sizes}), expected at least one sample")

    def _is_empty(self, plan: Plan) -> bool:
        return 0 in plan.sizes.values() or any(x.shape[:1] == (0,) for x in self.step.inputs)

    def _interprets(self, backend: Backend) -> bool:
        return backend.name == "numpy" and not self.options.optimize and not self.options.check_numerics

    def program_for(self, target: Target, sizes: Mapping[str, Any]) -> Program:
        """This function's program for any target, such as the one that exported C is planned for."""
        return self._plans.program(check_sizes(self.step.size_names, sizes), target)

    def plan(self, /, **sizes: int) -> Plan:
        """The kernels and the memory of a call with these named sizes. Nothing is allocated or compiled."""
        return self._plans.entry(sizes).plan

    def source(self, backend: str = "native", /, **sizes: int) -> str:
        """The generated C (``"native"``) or CUDA (``"cupy"``) as one text that compiles. It needs no device."""
        if "backend" in sizes and "backend" not in self.step.size_names:
            backend = str(sizes.pop("backend"))
        module = backend_module(backend)
        target = module.make_target(self.options)
        return module.source(self.program_for(target, sizes), target)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel on these arguments. The state is left as it was."""
        entry, arrays = self._prepare(args, kwargs)
        by_name = {x.name: array for x, array in zip(self.step.inputs, arrays, strict=True)}
        program, load = entry.plan.program, self._loader(entry, as_planned=True, settled=not entry.general)

        def measure() -> list[float]:
            before = {variable: variable.host().copy() for variable in self.step.updates}
            self._make_room(entry)
            entry.backend.executor.acquire(self._variables)
            self._hoisted = None
            try:
                return time_kernels(
                    load(entry.backend.executor), program, [by_name[x.name] for x in program.inputs], repeats=5
                )
            finally:
                self._clock.ticks += 1
                overwrite(before)

        return Profile(entry.plan, self._claim.run(measure))

    def save(self, path: PathLike, *, sizes: Iterable[Mapping[str, int]] | None = None) -> None:
        """Write the graph, the state, the options and the native code to one file, replaced atomically.

        ``sg.load`` reads it. The first save also compiles code that serves other sizes than those run so far.
        ``sizes``, such as ``[{"batch": 1}]``, compiles for exactly those instead.
        """
        step = encode_step(self.step)
        self._coverage.extend(sizes)
        values, code = list(read_variables(self.step.state).values()), list(self._backend.compiler.saved_code())
        checkpoint.write_function(path, {"step": step, "values": values, "options": asdict(self.options), "code": code})

    def save_state(
        self, path: PathLike, metadata: Mapping[str, str] | None = None, *, extra: Mapping[str, Variable] | None = None
    ) -> None:
        """Write all of ``state``, and notes such as the epoch, to one safetensors file, replaced atomically.

        ``extra`` names more variables to keep with them, such as a copy of the best weights so far.
        """
        save_variables(path, self._state_with("save_state", extra), metadata, extra or ())

    def load_state(
        self,
        path: PathLike | checkpoint.Checkpoint,
        *,
        same_order: bool = False,
        extra: Mapping[str, Variable] | None = None,
    ) -> dict[str, str]:
        """Read what ``save_state`` wrote, and return its metadata. A load that fails changes nothing.

        ``same_order`` says that this program lists its parameters and optimizers as the saving one did. A load asks for
        it only where the file cannot tell.
        """
        state = self._state_with("load_state", extra)
        stored = path if isinstance(path, checkpoint.Checkpoint) else checkpoint.read(path)
        if FROZEN_KEY in stored.metadata:
            stored = with_frozen(stored, read_variables(self.step.frozen), stored.path)
        load_variables(state, arrays_for(state, stored, stored.path, same_order), stored.path, exact=True)
        return stored.metadata

    def _state_with(self, where: str, extra: Mapping[str, Variable] | None) -> dict[str, Variable]:
        if not isinstance(extra, Mapping | None):
            raise DTypeError(f"{where}: got {type(extra).__name__} as extra, expected a dict of names to variables")
        state = self.state
        for name, variable in (extra or {}).items():
            if not isinstance(name, str) or not isinstance(variable, Variable):
                got = f"{name!r}: {type(variable).__name__}"
                raise DTypeError(f"{where}: got {got} in extra, expected a name and a variable from sg.state")
            if name in state:
                raise ArgumentError(f"{where}: got {name!r} in extra, but the function's state has that name too")
            state[name] = variable
        return state

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name}: {x.dtype}{x.shape}" for x in self.step.inputs)
        return f"<Function({inputs}) on {self.backend}: {len(self.step.updates)} updates>"


@dataclass(frozen=True)
class Collective(Op):
    """An operator that several processes run together, so that its step needs a function of another kind."""

    kind = Kind.COMPOSITE

    @property
    def why_not_in_a_loop(self) -> str:
        return f"{self.name} talks to other processes"

    def function_type(self) -> type[Function]:
        raise NotImplementedError(self.name)


def compile(
    inputs: Iterable[Tensor],
    outputs: Any,
    *,
    updates: Mapping[Variable, Any] | None = None,
    **options: Any,
) -> Function:
    """Turn a graph into a function of arrays. It is planned and compiled at the first call with each set of sizes.

    Args:
        inputs: Placeholders from ``sg.input``.
        outputs: A tensor, or a list, tuple or dict of them. Results mirror it.
        updates: The next value of parameters and state. Outputs and next values all see the old values.

    Options:
        backend: ``"native"``, ``"numpy"`` or ``"cupy"``. By default ``STATICGRAPH_BACKEND``, else native.
        threads: By default ``STATICGRAPH_THREADS``, else the cores that the process may use.
        memory_limit: Bytes for ``plan.peak_bytes``, met by recomputing activations.
        optimize: False runs the graph as written, with one array for each node.
        check_numerics: Raise ``NumericsError`` at the first NaN or infinity, leaving the state as it was.
        winograd: False computes every convolution directly. By default ``STATICGRAPH_WINOGRAD``, else True.
        tf32: True lets a GPU multiply in TensorFloat-32. By default ``STATICGRAPH_TF32``, else False.
    """
    chosen, step = CompileOptions.checked("compile", **options), make_step(inputs, outputs, updates)
    kind = next((node.op.function_type() for node in step.graph.nodes if isinstance(node.op, Collective)), Function)
    return kind(step, choose_backend(chosen))
