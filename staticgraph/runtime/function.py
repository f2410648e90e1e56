"""``sg.compile``, and the function that it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from staticgraph import checkpoint, progress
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
from staticgraph.reports.plan import Plan
from staticgraph.reports.profile import Profile
from staticgraph.runtime.admission import Claim, queue
from staticgraph.runtime.ahead import CodeToSave, cover, highest_peak
from staticgraph.runtime.arguments import bind_sizes, check_sizes, convert, in_order, key_of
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
    """A compiled step. Call it with arrays, by position or by input name.

    A call takes NumPy arrays in any memory order, byte order or alignment, DLPack tensors, lists and Python numbers,
    and it never writes to them. It converts floats of another width, and integers of another width whose values fit. A
    Python int also stands for a float. The results belong to the caller, and share no memory with each other, with the
    inputs or with the state. A call refuses these arguments:

    - Floats for an integer input, an integer array for a float input, and a NumPy masked array raise ``DTypeError``.
    - A wrong shape, or two lengths for one named size, raises ``ShapeError``.
    - A label, token or index out of range raises ``BoundsError``.
    - An empty batch raises ``ShapeError`` if the step updates parameters or running statistics. Any other function
      returns empty results for it.

    A call applies all its updates or none. Index checks, custom operators, long loops and the allocation of the results
    all come before the first update, and Ctrl-C then waits for the last one. If the system refuses memory, or the arena
    is larger than the physical memory, the call raises ``MemoryLimitError``.

    Calls from several threads run at the same time unless they conflict, so nobody sees half a step:

    - Different functions overlap if they only read the state that they share.
    - A call that updates state takes turns with all else that reads or writes that state, in the order of arrival.
    - Two calls of one function take turns, since they use one arena.
    - A call on the cupy backend, a call across processes and a ``fork`` run alone. A child's state is its own.
    - Planning and compiling block no other call.
    - A call that finds the thread pool busy does its work on its own thread, and gives the same bits.
    """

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
        self._updates_state, self._arrange = bool(step.updates), step.arrange
        self._latest: Executable | None = None  # Its hoisted values were up to date at the write that was last seen.
        self._watched: list[Variable] = []  # What the setup kernels of any program read.
        self._seen_write: object = None
        self._compilations = 0
        self._code_to_save = CodeToSave(step, backend)
        # If another library owns the state, this runs before each call, with the state that setup kernels read.
        self.lender: Callable[[Sequence[Variable]], None] | None = None

    @property
    def backend(self) -> str:
        """The name of the backend that ran the latest call. Without a compiler, sizes with no code run on NumPy."""
        return self._latest_backend.name

    @property
    def threads(self) -> int:
        """The number of threads. The same inputs and the same number give the same bits."""
        return self.options.threads

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The placeholders, in the order in which a call takes their arrays."""
        return self.step.inputs

    @property
    def state(self) -> dict[str, Variable]:
        """Everything that the function reads and updates, by name.

        Checkpoints and exported models use the same names. Any string is a name.

        - State that you have named keeps that name. Two such names that clash raise an error.
        - State of a module has its path from the outermost module, such as ``0.W`` or ``encoder.norm.avg_var``.
        - An optimizer's state has names such as ``0.W.adam.m``, ``adam.lr`` and ``adam.t``.
        - A random stream is called ``random``, and anything else ``parameter`` or ``state``.

        Derived names that clash get ``_1``, ``_2`` and so on, in the order in which the graph first uses them. No name
        depends on what else the process has built.
        """
        return dict(self.step.state)

    @property
    def updated(self) -> dict[str, Variable]:
        """The part of ``state`` that a call writes."""
        return {name: variable for name, variable in self.step.state.items() if variable in self.step.updates}

    def borrow_threads(self, openmp: int) -> None:
        """Before the first call: run on the threads of an OpenMP library, given the address of its GOMP_parallel."""
        self._backend.executor.openmp = openmp

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = in_order(self.step.inputs, args, kwargs)
        results: list[Any] = []
        # No other thread can come between these tests and a brief call, which therefore needs no claim.
        if (
            queue
            or last_write.mark is not self._seen_write
            or not (self._latest and self._latest.run_briefly(args, results))
        ):
            results = self._call_with_claim(args)
        return self._arrange(results)

    def _call_with_claim(self, args: tuple[Any, ...]) -> list[Any]:
        entry, arrays = self._known(args)
        if entry is None and self._plans.by_range:
            self._borrow()
            if (results := self._claim.run(self._run_in_range, arrays)) is not None:
                return results
        return self._claim.run(self._run, *self._prepared(entry, arrays))

    def _known(self, args: tuple[Any, ...]) -> tuple[Entry | None, tuple[Any, ...]]:
        """The arguments as arrays, and their entry if an earlier call had such arrays."""
        by_arguments, inputs = self._plans.by_arguments, self.step.inputs
        entry = by_arguments.get(tuple([(a.shape, a.dtype) if type(a) is np.ndarray else None for a in args]))
        if entry is not None:
            return entry, args
        args = args if len(args) == len(inputs) else in_order(inputs, args, {})
        arrays = tuple([convert(x, value, self._backend.executor) for x, value in zip(inputs, args, strict=True)])
        return by_arguments.get(key_of(arrays)), arrays

    def _prepared(self, entry: Entry | None, arrays: Sequence[Any]) -> tuple[Entry, Sequence[Any]]:
        entry = entry or self._entry_for(arrays)
        self._borrow()
        return entry, arrays

    def _borrow(self) -> None:
        if self.lender is not None:
            self.lender(self._watched)

    def _run_in_range(self, arrays: tuple[Any, ...]) -> list[Any] | None:
        for entry in self._plans.by_range.values():
            if entry.executable and entry.executable.takes(arrays):
                return self._run(entry, arrays)
        return None

    def _ready(self, entry: Entry) -> Executable:
        executable = entry.executable or self._load(entry)
        if executable is not self._latest or last_write.mark is not self._seen_write:
            self._catch_up(entry, executable)
        return executable

    def _run(self, entry: Entry, arrays: Sequence[Any]) -> list[Any]:
        executable = self._ready(entry)
        mark = object()
        try:
            return executable.run(entry.inputs_among(arrays))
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
        entry.hoisted.refresh(entry.plan.program, executable)
        self._latest = executable
        self._seen_write = mark

    def _load(self, entry: Entry) -> Executable:
        assert entry.load is not None
        self._make_room(entry, entry.room)
        entry.executable = executable = entry.load()
        if not (self.step.trains and self._is_empty(entry.sizes)):  # Python must refuse such a call.
            self._plans.open_gates(entry, may_run_briefly=not self._updates_state and self.lender is None)
        return executable

    def _make_room(self, entry: Entry, room: Room) -> None:
        if not entry.backend.executor.has_room(room):
            self._latest = None
            self._plans.unload()  # First, so that the old arena is free before the new one is taken.
            entry.hoisted.reserve(entry.backend.executor, room)

    def _entry_for(self, arrays: Sequence[Any]) -> Entry:
        """Check the shapes, and plan and compile for their sizes. Other calls go on meanwhile."""
        sizes = bind_sizes(self.step.inputs, arrays)
        self._check_batch(sizes)
        self._anticipate()
        entry = self._plans.entry(tuple(map(sizes.__getitem__, self.step.size_names)))
        if entry.plan.code is None:  # What cannot fit is refused before any time goes into its code.
            self._claim.run(self._make_room, entry, entry.room)
        entry = self._compiled(entry.key)
        entry.arguments = key_of(arrays)
        self._plans.by_arguments[entry.arguments] = entry
        return entry

    def _anticipate(self) -> None:
        if not self._plans.sizes_vary:  # Nothing has been compiled yet.
            self._backend.compiler.anticipate(self.step.graph.nodes)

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
            graph = self._plans.planner.pipeline.for_the_oracle(entry.sizes)
            return lambda: Interpreter(graph, [str(x.name) for x in self.step.inputs])
        if self.options.check_numerics and not as_planned:
            load = compile_stepper(entry.backend.compiler, entry.bound, entry.is_literal)
            executor, state = entry.backend.executor, self.step.state
            return lambda: CheckedExecutable(load(executor, Values()), state)
        return entry.compiled()

    def _check_batch(self, sizes: Mapping[str, int]) -> None:
        if self.step.trains and self._is_empty(sizes):
            raise ShapeError(f"a training step got an empty batch ({sizes}), expected at least one sample")

    def _is_empty(self, sizes: Mapping[str, int]) -> bool:
        return 0 in sizes.values() or any(x.shape[:1] == (0,) for x in self.step.inputs)

    def _interprets(self, backend: Backend) -> bool:
        return backend.name == "numpy" and not self.options.optimize and not self.options.check_numerics

    def plan(self, /, **sizes: int) -> Plan:
        """The kernels and the memory of a call with these named sizes. Nothing is allocated or compiled.

        ``plan.peak_bytes`` is the sum of these entries of the dict ``plan.memory``:

        - ``arena`` (also ``plan.arena_bytes``) holds intermediate values, copies of the inputs, the kernels' workspace
          and packed weights.
        - ``state`` (also ``plan.state_bytes``) holds parameters, optimizer slots, running statistics and counters.
        - ``constants`` are the arrays that are part of the graph.
        - ``inputs`` and ``outputs`` are the arrays that the caller passes and gets back.
        - ``scratch`` holds the blocks that each thread of the native backend works on, so it grows with ``threads``.
        - ``temporaries`` bounds what one kernel allocates outside the arena. It is large on the numpy backend, whose
          convolutions unfold their images.

        The peak leaves out the interpreter, the graph's Python objects, compiled code, thread stacks, the buffers of
        BLAS and whatever a ``CustomOp`` allocates. ``plan.live_bytes`` is the largest sum of arena buffers that are
        alive together, so ``arena_bytes / live_bytes`` shows how much is lost to gaps.

        ``plan.flops`` is the arithmetic of one call, and ``plan.sent_bytes`` is what a call hands to other processes.
        Each of ``plan.kernels`` has these fields:

        - ``name`` gives its first few operators as you wrote them, and ``ops`` every primitive that is fused into it.
        - ``flops`` is its arithmetic, with convolutions counted by the direct algorithm.
        - ``shape`` is the shape that it runs over, and ``precision`` is that of a product's operands.
        - ``layers`` and ``sources`` are the module paths and source lines that it came from. A gradient names those of
          its forward operator.
        - ``body`` holds the kernels of one step of a loop.
        - ``phase`` is ``forward``, ``backward``, ``update``, ``recompute``, or ``setup`` for work that is repeated only
          when weights change.

        ``plan.draw`` makes two pictures, which a notebook also shows. In the first, each box is a buffer of the arena,
        as wide as it lives and as high as it is large. Long, tall boxes under the dashed line set the peak, and a box
        that changes colour is reused in place. The second has a row for each of up to 2,000 kernels, and an arc for
        each value that passes through memory, except for long arcs of very small values.
        """
        return self._plans.entry(check_sizes(self.step.size_names, sizes)).report

    @progress.stage("planning")
    def prepare(self, /, **ranges: int | tuple[int, int]) -> Plan:
        """Plan, compile and reserve the memory for all sizes in these ranges, so that no later call waits for that.

        For example ``prepare(batch=(1, 8), time=(1, 512))``. The ends are included. Returns the plan with the highest
        peak, which also counts the packed weights that only other sizes use.

        A range is split where the graph or a kernel differs within it, as between the even and odd sizes of a U-Net.
        Sizes that the graph refuses are passed over, and more than 2,000 plans raise ``ArgumentError``. Each size has a
        plan of its own under ``optimize=False`` and ``check_numerics``, and for a native loop that holds a
        ``CustomOp``. The numpy and cupy backends share plans too, but prepare their kernels at each size's first call.

        The code for the sizes of the first call, or for a single size given here, has those sizes as literals, which is
        fastest. The code for all others takes them as arguments, and gives the same bits. A function keeps all prepared
        plans and about 256 MB of others, and it warns once, at its 24th compilation.
        """
        wanted = check_ranges(self.step.size_names, ranges, "prepare")
        plans = self._plans
        self._anticipate()
        plans.sizes_vary |= not is_one_size(wanted)
        try:
            covered = cover(plans.planner, self._backend.compiler, wanted, not plans.sizes_vary, "prepare")
        except MissingCodeError:  # Each plan that lacks code says so below.
            covered = covering(plans.planner, wanted, "prepare")
        entries = [self._compiled(sizes) for _, sizes in covered]
        plan, room, loaded = highest_peak([entry for entry in entries if entry.backend is self._backend] or entries)

        def set_up() -> None:
            self._make_room(loaded[0], room)
            for entry in loaded:
                self._catch_up(entry, entry.executable or self._load(entry))

        self._borrow()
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
        """Time each kernel on these arguments. The state is left as it was.

        Each of ``profile.kernels`` has the fields of ``plan.kernels``, the median ``seconds``, and ``gflops`` in
        GFLOP/s. A loop is timed as a whole. Python starts the kernels one at a time, so ``profile.total_seconds`` is
        more than a call takes when they are tiny.
        """
        entry, arrays = self._known(in_order(self.step.inputs, args, kwargs))
        entry = entry or self._entry_for(arrays)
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
        """Write the graph, the state, the options and the native code to one file, which ``sg.load`` reads.

        The file is replaced atomically. It keeps the paths of layers and the names of source files for error messages,
        but not their folders. It holds no CUDA code. A ``CustomOp``, or a step that talks to other processes, raises
        ``ArgumentError``.

        Without ``sizes``, the file has code for the ranges of sizes that have run. The first save also compiles the
        ranges around those, up to 256 or 64 times the first size, which takes seconds or more. A function that has not
        run counts as having run at 16. A graph of thousands of nodes gets only the nearest ranges.

        The code runs on the same operating system and architecture, with the same release of staticgraph, on any
        processor that has the vector instructions of this one. A processor with AVX-512 also saves code for AVX2. A
        function that is loaded elsewhere and saved again holds the code of both machines. To include x86-64 processors
        without AVX2, set ``STATICGRAPH_CFLAGS=-march=x86-64``. With ``-march=native``, or another flag that adds
        instructions, the code is used only on the same model of processor.

        Args:
            sizes: The sizes and ranges to compile for, such as ``{"batch": (1, 8), "time": 64}``, or a list of such
                dicts. With ``[]`` the file holds only the code that has been compiled so far.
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

        A load needs the same names in its ``extra``, and ``Module.load`` skips them. ``metadata`` maps strings to
        strings, and may take up to 100 MB together with the names, since safetensors reads no longer header.

        A save writes a hidden ``.partial`` file in the same folder, which must exist. It syncs that file to the disk
        and renames it over ``path``, keeping links and permissions. So a kill or a full disk leaves the old file whole,
        and a ``.partial`` file that stays behind can be deleted. Saving and loading hold up to two more copies of the
        state in memory.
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

        The file loads on any backend, and in any program whose ``state`` has the same names, shapes and dtypes. A
        damaged file, a newer format or a mismatch raises ``FormatError``, which lists the differences.

        The two programs may list their parameters, groups and optimizers in different orders. Step counts, rates and
        other shared slots follow the names of the parameters that they served, and a group whose parameters were saved
        in several groups is refused. Two optimizers or moving averages of the same parameters are told apart by their
        rates or decays. A file of format version 1 is matched by the lengths and values of its slots.

        Where that leaves a doubt, the load raises ``FormatError`` and names the arrays. Pass ``same_order=True`` to say
        that this program lists its parameters and optimizers as the saving one did.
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
    """Turn a graph into a function of arrays. It is planned and compiled at the first call in each range of sizes.

    The compiler keeps NaN, infinity and signed zero, and does not reassociate elementwise arithmetic. The one exception
    is attention that is written out, where what is masked reaches no result. The error of a long float32 sum is at most
    1e-4 of the sum of the magnitudes.

    The native backend treats denormal numbers as zero in convolutions, matrix products and scatters, and throughout a
    step that updates a parameter. They are very slow on some processors, and optimizer slots decay into them. The
    caller's floating-point mode is restored after each call.

    Args:
        inputs: Placeholders from ``sg.input``.
        outputs: A tensor, or lists, tuples and dicts of them. The results have the same structure.
        updates: The next value of each parameter or state. Outputs and next values all see the old values. Running
            statistics and random counters are added by themselves.

    Keyword Args:
        backend (str): ``"native"``, ``"numpy"`` or ``"cupy"``. A backend that is named works or raises. The default is
            ``STATICGRAPH_BACKEND``, else native, else numpy with one warning.
        threads (int): By default ``STATICGRAPH_THREADS``, else the cores that affinity and the cgroup quota allow,
            divided among the MPI ranks that share them.
        memory_limit (int): The most bytes for ``plan.peak_bytes``, met by recomputing activations. A recomputed dropout
            has the same mask, running statistics are updated once, and a ``CustomOp`` or an all-reduce never runs
            twice.
        optimize (bool): False runs the graph as written, with one array for each node.
        check_numerics (bool): Raise ``NumericsError`` at the first NaN or infinity, leaving the state as it was.
        winograd (bool): False computes every convolution directly, also in exported C. The default is
            ``STATICGRAPH_WINOGRAD``, else True.
        precision (str): The lowest precision that products may use: ``"float32"``, ``"bfloat16"`` or ``"int8"``. With
            ``"bfloat16"`` their operands may be rounded to that, and so may the values that are kept for the backward
            pass. ``"int8"`` also holds the weights that are not updated as int8, and quantizes their activations as
            they come. Weights of fewer than 512 elements, embedding tables of fewer than 16,384, and first layers that
            hold 0.5% of all weights are not quantized. float64 never changes. Nor do functions that need all the digits
            of their products: FFTs, ``det``, ``inv``, ``cholesky``, decorrelated batch normalization, sampling grids
            and pooling over regions.
        tf32 (bool): True lets a GPU multiply in TensorFloat-32. The default is ``STATICGRAPH_TF32``, else False.
    """
    chosen, step = CompileOptions.checked("compile", **options), make_step(inputs, outputs, updates)
    kind = next((node.op.function_type() for node in step.graph.nodes if isinstance(node.op, Collective)), Function)
    return kind(step, choose_backend(chosen))
