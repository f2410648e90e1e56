"""A part whose results take part in autograd: one program, which pauses between its forward and its backward pass.

The program is made for the results that get a gradient, since a zero for the others would cost time and could turn into
NaN. Only the backward pass tells which those are. If they are not the ones of last time, it starts the call again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import staticgraph.functions as F
from staticgraph.backends import choose_backend
from staticgraph.backends.options import CompileOptions
from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.backend.recycling import gradient_memory
from staticgraph.importers.torch.backend.signature import Signature
from staticgraph.importers.torch.running.building import Built, Roles, draws, for_running
from staticgraph.importers.torch.running.lending import Lender
from staticgraph.importers.torch.running.threads import on_pytorchs_threads
from staticgraph.importers.torch.sizes import Sizes
from staticgraph.importers.torch.tape import Tape
from staticgraph.importers.torch.tensors import as_numpy, as_torch
from staticgraph.ir.dtypes import INT32, Array
from staticgraph.ir.graph import StepGraph
from staticgraph.ir.tensor import Result, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.leaves import State
from staticgraph.ops.pause import Pause
from staticgraph.passes.transforms.autodiff import pull_back
from staticgraph.runtime import placeholders
from staticgraph.runtime.pausing import PausedCall, PausingFunction
from staticgraph.runtime.step import make_step

Used = tuple[int, ...]  # The results that get a gradient.
Order = list[int] | None  # The axes of a tensor as they lie in memory, unless that is in order.


def _order(axes: list[int]) -> Order:
    return None if axes == sorted(axes) else axes


def _tensor(array: Any, order: Order) -> torch.Tensor:
    x = as_torch(array if isinstance(array, np.ndarray) else array.get())
    return x if order is None else x.movedim(sorted(order), order).detach()


def _array(x: torch.Tensor, order: Order) -> Array:
    array = as_numpy(x.to_dense())
    return array if order is None else array.transpose(order)


def _versions(inputs: Sequence[Any]) -> list[int]:
    return [0 if type(x) is int or x.is_inference() else x._version for x in inputs]


class Differentiated(Built):
    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        names: Sequence[str],
        roles: Roles,
        sizes: Sizes,
        signature: Signature,
        again: Callable[[Sequence[Any]], list[Any]],
        options: Mapping[str, Any],
    ) -> None:
        """``again`` runs the part in PyTorch."""
        self.signature, self.again, self._written = signature, again, signature.written
        self.orders = [_order(x.value.layout.memory_order()) for x in tape.outputs] + [None] * len(tape.written)
        self.targets = self._targets(tuple(signature.sources))
        self.target_orders = {place: _order(tape.inputs[place].layout.memory_order()) for place in self.targets}
        self._functions: dict[Used, tuple[PausingFunction, list[int]]] = {}  # Each with its targets.
        super().__init__(tape, inputs, names, roles, sizes, (), options)

    def _targets(self, used: Used) -> list[int]:
        return sorted({place for number in used for place in self.signature.sources[number]})

    def _compile(self, fed: list[Tensor], graph: StepGraph, count: int, options: Mapping[str, Any]) -> None:
        self._forward, self.draws = graph, draws(graph)
        self._options = CompileOptions.checked("torch.compile", **options)
        self._key = placeholders.input("random key", (2,), INT32)
        self._fed = [*fed, self._key] if self.draws else fed
        for x, variable in self._shared.variables.items():
            if x.requires_grad:  # An optimizer will write it, so a packed copy would not last.
                variable.op = State(variable.name, is_fed=True)
        losses = tuple(number for number in self.signature.sources if not graph.results[number].ndim)
        self.expect(losses or tuple(self.signature.sources))

    def expect(self, used: Used) -> None:
        if used not in self._functions:
            self._functions[used] = self._function_for(used), self._targets(used)
        self._expected, self.function = used, self._functions[used][0]

    def forget(self, used: Used) -> None:
        self._functions.pop(used, None)

    def _function_for(self, used: Used) -> PausingFunction:
        signature, results, targets = self.signature, self._forward.results, self._targets(used)
        pause = Pause(used, tuple(signature.names[place] for place in sorted(signature.unchanging)))(*results)
        xs = [self._values[signature.tape.inputs[place]] for place in targets]
        found = pull_back([(results[number], Result(index)(pause)) for index, number in enumerate(used)], xs)
        gradients = [
            F.transpose(full(x.shape, 0, x.dtype) if g is None else g, self.target_orders[place] or [*range(x.ndim)])
            for place, x, g in zip(targets, xs, found, strict=True)
        ]
        graph = for_running(StepGraph([*gradients, Result(len(used))(pause)], {}), self._key)
        function = PausingFunction(make_step(self._fed, list(graph.results), None), choose_backend(self._options))
        function.lender = Lender(on_pytorchs_threads(function))
        return function

    def arrays(self, inputs: Sequence[Any]) -> list[Array]:
        return super().arrays(inputs) + [np.zeros(2, INT32)] * self.draws

    def start(self, arrays: Sequence[Array]) -> tuple[_Started, list[Array]]:
        function, targets = self._functions[self._expected]
        paused, results = function.start(arrays)
        return _Started(self._expected, function, targets, paused), results

    def run(self, inputs: Sequence[Any], selections: Sequence[Any]) -> list[Any]:
        given = list(inputs)
        if self._written:
            self._overlaps.apart(inputs)  # It refuses those that share memory with what is written.
            for place in self._written:
                given[place] = inputs[place].clone()
        arrays = self.arrays(given)
        if self.draws:
            torch.from_numpy(arrays[-1]).random_()
        started, values = self.start(arrays)
        results = list(map(_tensor, values, self.orders))
        call, count = _Call(self, given, arrays, started), len(results) - len(self._written)
        with torch.enable_grad():
            moving = [results[number] for number in self.signature.sources]
            moving = _Pass.apply(call, moving, *[inputs[place] for place in self.targets])
            for number, y in zip(self.signature.sources, moving, strict=True):
                results[number] = y
            call.watch(results)
            for place, value in zip(self._written, results[count:], strict=True):
                (inputs[place] if value.requires_grad else inputs[place].detach()).copy_(value)
        return results[:count]

    def leaf_of(self, place: int) -> Tensor | None:
        """The input or the variable through which the program may read a tensor in place."""
        if place in self._roles.state:
            return next(x for x in self._shared.variables.values() if x.name == self.signature.names[place])
        is_lent = place in self._roles.fed and place in self.signature.unchanging
        return self._fed[self._roles.fed.index(place)] if is_lent else None


class _Started(NamedTuple):
    used: Used
    function: PausingFunction
    targets: list[int]
    paused: PausedCall


class _Call:
    """What one forward pass keeps for its backward pass."""

    def __init__(self, built: Differentiated, inputs: list[Any], arrays: list[Array], started: _Started) -> None:
        self._built, self._inputs, self._arrays, self._versions = built, inputs, arrays, _versions(inputs)
        self._started: _Started | None = started
        self._records_gradients = torch.is_grad_enabled()
        self._watched: dict[int, tuple[weakref.ref[torch.Tensor], Any]] = {}
        self._open = set(built.signature.sources)  # The results that may still get a gradient.

    def watch(self, results: Sequence[torch.Tensor]) -> None:
        """A hook on a result would miss what flows into it from the later results. It may outlive its tensor."""
        for number in self._built.signature.followers:
            y = results[number]
            y.register_hook(id).remove()
            self._watched[number] = weakref.ref(y), y._backward_hooks

    def _check_hooks(self, seeds: Collection[int]) -> None:
        for number, (y, hooks) in self._watched.items():
            is_observed = hooks or getattr(y(), "retains_grad", False)
            if is_observed and not self._built.signature.followers[number].isdisjoint(seeds):
                raise ArgumentError(
                    "a hook or retain_grad is set on a result from which the compiled model computes another; "
                    "set it inside the model, as from a forward hook, so that the graph ends there"
                )

    def gradients(self, seeds: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor | None]:
        if not self._open.issuperset(seeds):
            raise RuntimeError(
                "Trying to backward through the graph a second time; pass retain_graph=True to the first backward pass"
            )
        self._check_hooks(seeds)
        is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
        gradients = self._in_pytorch(seeds) if torch.is_grad_enabled() else self._resume(seeds, is_kept)
        if not is_kept:
            self._open.difference_update(seeds)
            self._started = None
        if not self._open:
            self._inputs, self._arrays = [], []
        return gradients

    def _check_unchanged(self, matters: Callable[[int], bool]) -> None:
        now = _versions(self._inputs)
        for place in range(len(now)) if now != self._versions else ():
            if now[place] != self._versions[place] and matters(place):
                raise RuntimeError(
                    f"{self._built.signature.names[place]} is needed for gradient computation, and has been modified "
                    "by an inplace operation since the forward pass; change it after backward, or pass a clone"
                )

    def _resume(self, seeds: Mapping[int, torch.Tensor], is_kept: bool) -> dict[int, torch.Tensor | None]:
        built, started = self._built, self._started
        if started is None or started.used != tuple(seeds):
            self._check_unchanged(lambda place: True)
            built.expect(tuple(seeds))
            started = self._started = built.start(self._arrays)[0]
        later = started.paused.point.read_later
        self._check_unchanged(lambda place: getattr(built.leaf_of(place), "name", None) in [x.name for x in later])
        answers = [_array(seed, built.orders[number]) for number, seed in seeds.items()]
        memory = [gradient_memory(self._inputs[place]) for place in started.targets]
        arrays = started.function.resume(started.paused, answers, memory, again=is_kept)
        return {
            place: _tensor(x, built.target_orders[place]) for place, x in zip(started.targets, arrays, strict=False)
        }

    def _in_pytorch(self, seeds: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor | None]:
        """For a second derivative, which needs gradients that have a history."""
        built = self._built
        if built.draws or built.signature.has_own_backward:  # Dynamo has traced its backward under no_grad.
            what = "draws random values, as dropout does," if built.draws else "calls an autograd.Function"
            raise ArgumentError(
                f"a second derivative of a compiled part that {what} is not supported; "
                "use sg.compile_torch, or leave this model uncompiled"
            )
        self._check_unchanged(lambda place: True)
        # A view, or a gradient would also count the paths from one input to another.
        xs = {place: x.view_as(x) for place in built.targets if (x := self._inputs[place]).requires_grad}
        inputs = [xs.get(place, x) for place, x in enumerate(self._inputs)]
        for place in built.signature.written:
            inputs[place] = inputs[place].clone()
        with torch.set_grad_enabled(self._records_gradients):
            results = built.again(inputs)
        ys, given = [results[number] for number in seeds], list(seeds.values())
        found = torch.autograd.grad(ys, list(xs.values()), given, create_graph=True, allow_unused=True)
        return dict(zip(xs, found, strict=True))


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, results: list[torch.Tensor], *targets: torch.Tensor) -> Any:
        context.call = call
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor | None) -> Any:
        return None, None, *_backward(context.call, seeds)


def _gradients(call: _Call, seeds: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    built = call._built
    given = {number: seed for number, seed in zip(built.signature.sources, seeds, strict=True) if seed is not None}
    gradients = call.gradients(given) if given else {}
    return [gradients.get(place) for place in built.targets]


_backward = torch.compiler.disable(_gradients)  # A compiled function may call backward.
