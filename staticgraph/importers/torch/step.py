"""The training step that ``sg.compile_torch`` returns."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import staticgraph.functions as F
from staticgraph.errors import ArgumentError, DTypeError, Error, ShapeError
from staticgraph.functions.checks import within
from staticgraph.importers.torch import optimizers
from staticgraph.importers.torch.capture import Nest, Trace, capture
from staticgraph.importers.torch.convert import convert
from staticgraph.importers.torch.module import input_names
from staticgraph.importers.torch.sharing import Shared
from staticgraph.importers.torch.sizes import Sizes, value_of
from staticgraph.importers.torch.tensors import array_of, dtype_of
from staticgraph.importers.torch.watching import Snapshot
from staticgraph.ir.dtypes import FLOAT64, is_float
from staticgraph.ir.origin import warn_user
from staticgraph.ir.sizes import named
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.passes.transforms.autodiff import grad
from staticgraph.runtime import placeholders
from staticgraph.runtime.function import Function, compile
from staticgraph.runtime.state import Variable, mark_written

KEPT = 8  # Of traces, and of the functions of each. Every function has an arena.
TRACES_BEFORE_WARNING = 16
_Shapes = tuple[tuple[int, ...], ...]


@dataclass
class _Compiled:
    function: Function
    shared: Shared
    updates: optimizers.Updates | None
    written_inputs: list[int]

    def is_current(self) -> bool:
        return self.shared.is_current() and (self.updates is None or self.updates.is_current())

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arrays = [array_of(x, "an argument") for x in tensors]
        if self.updates is not None:
            self.updates.before()
        mark_written(self.function.step.state.values())  # PyTorch does not tell of every write.
        results, written = self.function(*arrays)
        if self.updates is not None:
            self.updates.after()
        for variable in self.function.step.updates if self.function.backend == "cupy" else ():
            variable.host()
        for place, array in zip(self.written_inputs, written, strict=True):
            arrays[place][...] = array
        return [torch.from_numpy(result) for result in results]


@dataclass
class _Traced:
    trace: Trace
    snapshot: Snapshot
    arguments: tuple[Nest, list[Any]]
    names: list[str]
    sizes: dict[_Shapes, Sizes | None] = field(default_factory=dict)
    compiled: dict[Hashable, _Compiled] = field(default_factory=dict)
    needs_numbers: bool = False  # Its graph cannot be built with named sizes.

    def bind(self, shapes: _Shapes) -> Sizes | None:
        if shapes not in self.sizes:
            self.sizes[shapes] = self.trace.guards.bind(shapes)
        return self.sizes[shapes]


class TorchStep:
    """Traces when the model's Python has changed, and builds a function when its tensors have moved."""

    def __init__(
        self, model: Any, optimizer: Any, loss_fn: Callable[..., Any], clip_norm: float | None, options: dict[str, Any]
    ) -> None:
        if not isinstance(model, torch.nn.Module) or not callable(loss_fn):
            got = f"{type(model).__name__} and {type(loss_fn).__name__}"
            raise DTypeError(f"compile_torch: got {got}, expected a torch.nn.Module and a function for its loss")
        if unknown := options.keys() - (
            inspect.signature(compile).parameters.keys() - {"inputs", "outputs", "updates"}
        ):
            raise ArgumentError(f"compile_torch: got {sorted(unknown)}, expected options of sg.compile")
        if optimizer is not None:
            optimizers.rule_of(optimizer)
        self._model, self._optimizer, self._loss_fn, self._options = model, optimizer, loss_fn, options
        self._clip_norm = None if clip_norm is None else within("compile_torch", "clip_norm", clip_norm, 0)
        self._traced: list[_Traced] = []  # The latest comes first.
        self._latest: Function | None = None
        self._traces, self._lock = 0, threading.Lock()

    @property
    def function(self) -> Function:
        """That of the latest call, to plan, profile or export."""
        if self._latest is None:
            raise ArgumentError("the step has no function yet; call it once")
        return self._latest

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _with_plain_dicts(args), _with_plain_dicts(kwargs)
        tensors, nest = Nest.split((args, kwargs))
        with self._lock:
            traced = self._trace_for(tensors, nest)
            compiled = self._function_for(traced, tuple(tuple(x.shape) for x in tensors))
            self._latest = compiled.function
            return traced.trace.results.filled(compiled.run(tensors))

    def _trace_for(self, tensors: list[torch.Tensor], nest: Nest) -> _Traced:
        others, shapes = list(nest.others.values()), tuple(tuple(x.shape) for x in tensors)
        key, arguments = (
            Snapshot(self._model, self._loss_fn, others).key,
            (nest.form, [(x.dtype, x.ndim) for x in tensors]),
        )
        alike = [traced for traced in self._traced if traced.snapshot.key == key and traced.arguments == arguments]
        if (found := next((traced for traced in alike if traced.bind(shapes) is not None), None)) is None:
            seen = [shapes, *(earlier for traced in alike for earlier in traced.sizes)]
            free = [_free_axes(x, {own[place] for own in seen}) for place, x in enumerate(tensors)]
            trace = capture(self._model, self._loss_fn, nest, tensors, free)
            args, kwargs = nest.filled(tensors)
            names = input_names(self._loss_fn, args, kwargs, skipped=1)
            found = _Traced(trace, Snapshot(self._model, self._loss_fn, others), arguments, names)
            self._traces += 1
            if self._traces == TRACES_BEFORE_WARNING:
                why = "pass a number that changes as a tensor, and pad to a few sizes"
                warn_user(f"this step has been traced {self._traces} times; {why}")
        self._traced = [found, *(traced for traced in self._traced if traced is not found)][:KEPT]
        return found

    def _function_for(self, traced: _Traced, shapes: _Shapes) -> _Compiled:
        form = self._optimizer and optimizers.form_of(self._optimizer)
        compiled = traced.compiled.pop((form, traced.needs_numbers and shapes), None)
        if compiled is None or not compiled.is_current():
            compiled, numbers, places = None, traced.bind(shapes), traced.trace.guards.places
            assert numbers is not None
            if places and not traced.needs_numbers:
                labels = [
                    f"{name}_{axis}"
                    for name, shape in zip(traced.names, shapes, strict=True)
                    for axis in range(len(shape))
                ]
                with contextlib.suppress(
                    Error, TypeError, KeyError
                ):  # If it is no matter of sizes, it comes again below.
                    compiled = self._build(
                        traced, {s: named(labels[place] if place else "batch") for s, place in places.items()}
                    )
                traced.needs_numbers = compiled is None
            compiled = compiled or self._build(traced, numbers)
        traced.compiled = dict(list(traced.compiled.items())[1 - KEPT :]) | {
            (form, traced.needs_numbers and shapes): compiled
        }
        return compiled

    def _build(self, traced: _Traced, sizes: Sizes) -> _Compiled:
        trace, shared, used = traced.trace, Shared(), dict[torch.Tensor, Variable]()
        inputs = [
            placeholders.input(name, [value_of(size, sizes) for size in fake.shape], dtype_of(fake.dtype, name))
            for name, fake in zip(traced.names, trace.guards.fakes, strict=True)
        ]
        first_names = {x: name.removeprefix("model.") for name, x in reversed(trace.stored.items())}

        def stored(name: str) -> Variable:
            x = trace.stored[name]
            return used.setdefault(x, shared.variable(x, first_names[x], x.requires_grad))

        results, written = convert(trace, inputs, sizes, stored)
        updates = {state: new for state, new in written.items() if isinstance(state, Variable)}
        stepping = None
        if self._optimizer is not None:
            stepping = optimizers.Updates(self._optimizer, self._gradients(results, used), shared)
            updates |= stepping.updates
        shared.check_apart(updates)
        places = [place for place, x in enumerate(inputs) if x in written]
        outputs = results, [written[inputs[place]] for place in places]
        return _Compiled(compile(inputs, outputs, updates=updates, **self._options), shared, stepping, places)

    def _gradients(
        self, results: list[Tensor], used: Mapping[torch.Tensor, Variable]
    ) -> dict[torch.Tensor, tuple[Variable, Tensor]]:
        if not results or results[0].size != 1 or not is_float(results[0].dtype):
            raise ShapeError(f"loss_fn gave {results[:1] or 'no tensor'} first, expected a loss of one float")
        given = [p for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad]
        if len(set(given)) < len(given) or not set(given) <= set(self._model.parameters()):
            raise ArgumentError(
                "the optimizer has a parameter twice, or one that is not the model's; put all that it trains in one "
                "module, such as an nn.ModuleDict"
            )
        weights = [p for p in given if p in used]
        slopes = zip(weights, grad(results[0], [used[p] for p in weights]) if weights else (), strict=True)
        gradients = {p: g for p, g in slopes if g is not None}
        if not gradients:
            raise ArgumentError("the loss depends on no parameter that the optimizer trains")
        if self._clip_norm is not None:
            norm = F.sqrt(F.sum(F.stack([cast(F.sum(F.square(widen(g))), FLOAT64) for g in gradients.values()])))
            factor = F.minimum(self._clip_norm / (norm + 1e-6), 1)
            gradients = {p: widen(g) * cast(factor, widen(g).dtype) for p, g in gradients.items()}
        return {p: (used[p], g) for p, g in gradients.items()}


def _free_axes(x: torch.Tensor, shapes: set[tuple[int, ...]]) -> dict[int, Any]:
    """The batch, the length of a sequence, and whatever has varied. Each free size makes a trace slower."""
    usual = (0, 1) if x.ndim == 3 or not x.is_floating_point() else (0,)
    varied = [axis for axis in range(x.ndim) if axis in usual or len({shape[axis] for shape in shapes}) > 1]
    return {axis: torch.export.Dim.AUTO for axis in varied if x.shape[axis] > 1}


def _with_plain_dicts(value: Any) -> Any:
    """A tokenizer's batch is a mapping that PyTorch's trees do not enter."""
    if isinstance(value, Mapping) and (type(value) is dict or torch.utils._pytree.tree_is_leaf(value)):
        return {key: _with_plain_dicts(item) for key, item in value.items()}
    return type(value)(map(_with_plain_dicts, value)) if type(value) in (list, tuple) else value
