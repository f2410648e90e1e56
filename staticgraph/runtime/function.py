"""``sg.compile``, and the function that it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from staticgraph import checkpoint
from staticgraph.backends import backend_module, choose_backend
from staticgraph.backends.numpy.interpreter import Interpreter
from staticgraph.backends.options import CompileOptions
from staticgraph.backends.protocol import Backend, Executable, MissingCodeError, Room
from staticgraph.backends.stepper import compile_stepper
from staticgraph.backends.storage import Clock
from staticgraph.checkpoint.frozen import FROZEN_KEY, with_frozen
from staticgraph.errors import ArgumentError, BackendError, DTypeError, ShapeError
from staticgraph.files.writing import PathLike
from staticgraph.ir.extents import OutsideRange, Values
from staticgraph.ir.origin import warn_user
from staticgraph.ir.tensor import Kind, Op, Tensor
from staticgraph.ops.precision import round_operands
from staticgraph.passes.rewrites.int8_weights import dequantize_in_bodies, quantize_weights
from staticgraph.passes.rewrites.specialize import expand, specialize
from staticgraph.reports.plan import Plan
from staticgraph.reports.profile import Profile
from staticgraph.runtime.admission import Claim
from staticgraph.runtime.ahead import CodeToSave, cover, highest_peak
from staticgraph.runtime.arguments import bind_sizes, check_sizes, convert, in_order
from staticgraph.runtime.coverage import covering
from staticgraph.runtime.diagnosis import CheckedExecutable, time_kernels
from staticgraph.runtime.int8_step import with_int8_state
from staticgraph.runtime.planner import Planner, Sizes
from staticgraph.runtime.plans import Entry, Plans
from staticgraph.runtime.ranges import check_ranges, is_one_size
from staticgraph.runtime.saved.encoding import encode_step
from staticgraph.runtime.shared_slots import arrays_for
from staticgraph.runtime.state import Variable, last_write, load_variables, overwrite, read_variables, save_variables
from staticgraph.runtime.step import Step, make_step

COMPILATIONS_BEFORE_WARNING = 24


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
        self._latest: Executable | None = None  # Its hoisted values were up to date at the write that was last seen.
        self._watched: list[Variable] = []  # What the setup kernels of any program read.
        self._seen_write: object = None
        self._compilations = 0
        self._code_to_save = CodeToSave(step, backend)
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

    def borrow_threads(self, openmp: int) -> None:
        """Before the first call: run on the threads of an OpenMP library, given the address of its GOMP_parallel."""
        self._backend.executor.openmp = openmp

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.step.arrange(self._claim.run(self._run, *self._prepared(args, kwargs)))

    def _prepared(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Entry, Sequence[Any]]:
        # Arrays like those of an earlier call need no checks.
        entry = self._plans.by_arguments.get(
            tuple([(a.shape, a.dtype) if type(a) is np.ndarray else None for a in args])
        )
        if entry is None or kwargs:
            entry, args = self._entry_for(args, kwargs)
        if self.lender is not None:
            self.lender(self._watched)
        return entry, args if entry.used is None else [args[place] for place in entry.used]

    def _ready(self, entry: Entry) -> Executable:
        executable = entry.executable or self._load(entry)
        if executable is not self._latest or last_write.mark is not self._seen_write:
            self._catch_up(entry, executable)
        return executable

    def _run(self, entry: Entry, arrays: Sequence[Any]) -> list[Any]:
        executable = self._ready(entry)
        mark = object()
        try:
            return executable.run(arrays)
        finally:  # Nothing is called here, so Ctrl-C cannot come between the updates and their record.
            if self._updates_state:
                self._clock.ticks += 1
                self._seen_write = mark if last_write.mark is self._seen_write else None
                last_write.mark = mark

    def _catch_up(self, entry: Entry, executable: Executable) -> None:
        """See what others wrote, and compute the hoisted values that are missing or out of date."""
        executor, mark = entry.backend.executor, last_write.mark
        if executable is not self._latest and not executor.keeps_hoisted:
            entry.hoisted.forget()
        self._latest = None
        if mark is not self._seen_write or entry.backend is not self._latest_backend:
            self._latest_backend = entry.backend
            self._seen_write = None
            executor.acquire(self._variables)
            entry.hoisted.suspect()
        entry.hoisted.refresh(entry.plan.program, entry.key, executable)
        self._latest = executable
        self._seen_write = mark

    def _load(self, entry: Entry) -> Executable:
        assert entry.load is not None
        self._make_room(entry, entry.room)
        entry.executable = executable = entry.load()
        return executable

    def _make_room(self, entry: Entry, room: Room) -> None:
        if not entry.backend.executor.has_room(room):
            self._latest = None
            self._plans.unload()  # First, so that the old arena is free before the new one is taken.
            entry.hoisted.reserve(entry.backend.executor, room)

    def _entry_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Entry, list[Any]]:
        """Check the arguments, and plan and compile for their sizes. Other calls go on meanwhile."""
        inputs, executor = self.step.inputs, self._backend.executor
        arrays = [convert(x, value, executor) for x, value in zip(inputs, in_order(inputs, args, kwargs), strict=True)]
        key = tuple([(array.shape, array.dtype) for array in arrays])
        entry = self._plans.by_arguments.get(key)
        if entry is None:
            sizes = bind_sizes(inputs, arrays)
            self._check_batch(sizes)
            entry = self._plans.entry(tuple(map(sizes.__getitem__, self.step.size_names)))
            if entry.plan.code is None:  # What cannot fit is refused before any time goes into its code.
                self._claim.run(self._make_room, entry, entry.room)
            entry = self._compiled(entry.key)
            entry.arguments = key
            self._plans.by_arguments[key] = entry
        return entry, arrays

    def _compiled(self, sizes: Sizes, plans: Plans | None = None) -> Entry:
        plans = plans or self._plans
        entry = plans.entry(sizes)
        try:
            if entry.load is None:
                self._compile(entry)
        except OutsideRange:  # The code that was printed for other sizes of its range has narrowed the plan.
            plans.drop(entry)
            return self._compiled(sizes, plans)
        except MissingCodeError as error:
            if self._backend.warn_of_fallback is None:
                raise BackendError(str(error)) from None
            self._backend.warn_of_fallback(str(error))
            return self._compiled(sizes, self._plans.on_numpy)
        return entry

    def _compile(self, entry: Entry) -> None:
        compiler = entry.backend.compiler
        if not self._interprets(entry.backend):
            entry.used = entry.plan.used_inputs
        if new := entry.plan.hoisted_from.difference(self._watched):
            self._watched = [*self._watched, *(variable for variable in self._variables if variable in new)]
        before = compiler.compilations
        entry.is_literal = not self._plans.sizes_vary
        entry.load = self._loader(entry, as_planned=False)
        self._plans.sizes_vary = True
        self._compilations += compiler.compilations > before
        if compiler.compilations > before and self._compilations == COMPILATIONS_BEFORE_WARNING:
            warn_user(
                f"this function has compiled {COMPILATIONS_BEFORE_WARNING} times for new sizes "
                f"(the latest: {entry.sizes}); call its prepare method with their ranges to do that work ahead"
            )

    def _loader(self, entry: Entry, as_planned: bool) -> Callable[[], Executable]:
        """Compile a plan. ``as_planned`` asks for its plain kernels, whatever the options of the function."""
        if self._interprets(entry.backend) and not as_planned:
            graph = expand(specialize(self._plans.planner.pipeline.as_written, entry.sizes))
            precision = self.options.precision
            graph = dequantize_in_bodies(quantize_weights(graph)) if precision == "int8" else graph
            graph = graph if precision == "float32" else round_operands(graph, precision)
            return lambda: Interpreter(graph, [str(x.name) for x in self.step.inputs])
        if self.options.check_numerics and not as_planned:
            load = compile_stepper(entry.backend.compiler, entry.bound, entry.is_literal)
            executor = entry.backend.executor
            return lambda: CheckedExecutable(load(executor, Values()))
        return entry.compiled()

    def _check_batch(self, sizes: Mapping[str, int]) -> None:
        if self.step.trains and self._is_empty(sizes):
            raise ShapeError(f"a training step got an empty batch ({sizes}), expected at least one sample")

    def _is_empty(self, sizes: Mapping[str, int]) -> bool:
        return 0 in sizes.values() or any(x.shape[:1] == (0,) for x in self.step.inputs)

    def _interprets(self, backend: Backend) -> bool:
        return backend.name == "numpy" and not self.options.optimize and not self.options.check_numerics

    def plan(self, /, **sizes: int) -> Plan:
        """The kernels and the memory of a call with these named sizes. Nothing is allocated or compiled."""
        return self._plans.entry(check_sizes(self.step.size_names, sizes)).report

    def prepare(self, /, **ranges: int | tuple[int, int]) -> Plan:
        """Plan, compile and reserve the memory for all sizes in these ranges, so that no later call waits for that.

        For example ``prepare(batch=(1, 8), time=(1, 512))``. The ends are included. Returns the plan with the highest
        peak, which also counts the packed weights that only other sizes use.
        """
        wanted = check_ranges(self.step.size_names, ranges, "prepare")
        plans = self._plans
        plans.sizes_vary |= not is_one_size(wanted)
        try:
            covered = cover(plans.planner, self._backend.compiler, wanted, not plans.sizes_vary, "prepare")
        except MissingCodeError:  # Each plan that lacks code says so below.
            covered = covering(plans.planner, wanted, "prepare")
        entries = [self._compiled(sizes) for _, sizes in covered]
        for entry in entries:
            entry.plan.formulas.compiled()
        plan, room, loaded = highest_peak([entry for entry in entries if entry.backend is self._backend] or entries)

        def set_up() -> None:
            self._make_room(loaded[0], room)
            for entry in loaded:
                self._catch_up(entry, entry.executable or self._load(entry))

        if self.lender is not None:
            self.lender(self._watched)
        self._claim.run(set_up)
        return plan

    def quantized(self) -> Function:
        """The same function under ``precision="int8"``, with only the int8 form of its frozen weights.

        Save it for a file of a quarter of the size. Later changes to the float weights do not reach it.
        """
        return type(self)(with_int8_state(self.step), choose_backend(replace(self.options, precision="int8")))

    def source(self, backend: str = "native", /, **sizes: int) -> str:
        """The generated C (``"native"``) or CUDA (``"cupy"``) as one text that compiles. It needs no device."""
        if "backend" in sizes and "backend" not in self.step.size_names:
            backend = str(sizes.pop("backend"))
        module = backend_module(backend)
        target = module.make_target(self.options)
        planner = Planner(self.step, target, self.options)
        return module.source(planner.exact(check_sizes(self.step.size_names, sizes)).program, target)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel on these arguments. The state is left as it was."""
        entry, arrays = self._entry_for(args, kwargs)
        by_name = {x.name: array for x, array in zip(self.step.inputs, arrays, strict=True)}
        program, load = entry.plan.program, self._loader(entry, as_planned=True)

        def measure() -> list[float]:
            before = {variable: variable.host().copy() for variable in self.step.updates}
            self._make_room(entry, entry.room)
            entry.backend.executor.acquire(self._variables)
            entry.hoisted.forget()
            self._latest = None
            try:
                return time_kernels(load(), program, [by_name[x.name] for x in program.inputs], repeats=5)
            finally:
                self._clock.ticks += 1
                overwrite(before)

        return Profile(entry.report, self._claim.run(measure))

    def save(self, path: PathLike, *, sizes: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None) -> None:
        """Write the graph, the state, the options and the native code to one file, replaced atomically.

        ``sg.load`` reads it. The first save also compiles code that serves other sizes than those run so far.
        ``sizes``, such as ``[{"batch": 1}]`` or ``{"batch": (1, 8)}``, compiles for exactly those instead.
        """
        step = encode_step(self.step)
        if sizes is None:
            entries = self._plans.by_sizes.copy().values()
            self._code_to_save.compile_for_likely([entry for entry in entries if entry.load is not None])
        else:
            self._code_to_save.compile_for(sizes)
        values, code = list(read_variables(self.step.state).values()), self._code_to_save.rows()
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
        precision: The lowest that products may use. With ``"bfloat16"`` their operands may be rounded to that, and
            so may the values that are kept for the backward pass. ``"int8"`` also holds the weights that are not
            updated as int8, and quantizes their activations as they come.
        tf32: True lets a GPU multiply in TensorFloat-32. By default ``STATICGRAPH_TF32``, else False.
    """
    chosen, step = CompileOptions.checked("compile", **options), make_step(inputs, outputs, updates)
    kind = next((node.op.function_type() for node in step.graph.nodes if isinstance(node.op, Collective)), Function)
    return kind(step, choose_backend(chosen))
