"""One compiled function for a tape, over the memory of the tensors that it was called with."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from staticgraph.errors import Error
from staticgraph.importers.torch.convert import Converter
from staticgraph.importers.torch.running.lending import Lender
from staticgraph.importers.torch.running.optimizers import Updates
from staticgraph.importers.torch.running.overlap import Overlaps
from staticgraph.importers.torch.running.results import Results
from staticgraph.importers.torch.running.sharing import Shared, address_of
from staticgraph.importers.torch.running.threads import on_pytorchs_threads
from staticgraph.importers.torch.sizes import Sizes, truths_of, value_of
from staticgraph.importers.torch.tape import Layout, Node, Tape
from staticgraph.importers.torch.tensors import as_numpy, checked_dtype, dtype_of
from staticgraph.ir.dtypes import INT32, INT64, Array
from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import Identity, StopGradient, expect
from staticgraph.ops.conditions import required
from staticgraph.ops.elementwise import apply
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.random import RandomStream
from staticgraph.runtime import placeholders
from staticgraph.runtime.function import compile
from staticgraph.runtime.state import Variable


@dataclass
class Roles:
    """How the function gets each input that it uses, by its place."""

    state: list[int]  # It works in their memory.
    fed: list[int]  # They are arguments of each call.
    selections: list[Node]  # So are the places that these masks select.


def for_running(graph: StepGraph, seed: Tensor) -> StepGraph:
    """Without what only steered gradients, which would hide patterns from the passes. Draws follow from one seed."""
    streams = itertools.count(1)

    def rebuilt(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if type(node.op) in (Identity, StopGradient, WithGradient):
            return inputs[0]
        return apply("scramble", seed, next(streams)) if isinstance(node.op, RandomStream) else moved(node, inputs)

    return graph.rebuild(rebuilt)


def draws(graph: StepGraph) -> bool:
    return any(isinstance(node.op, RandomStream) for node in graph.nodes)


def _placeholder(name: str, node: Node, sizes: Sizes) -> Tensor:
    if not isinstance(node.layout, Layout):
        return placeholders.input(name, (), INT64)
    shape = [value_of(size, sizes) for size in node.layout.shape]
    return placeholders.input(name, shape, dtype_of(node.layout.dtype, name))


class Built:
    """It ``holds`` for the inputs of a call while PyTorch keeps its state where it was."""

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        names: Sequence[str],
        roles: Roles,
        sizes: Sizes,
        conditions: Sequence[Any],
        options: Mapping[str, Any],
    ) -> None:
        self._roles, self._shared = roles, Shared()
        self._results = Results(tape, {tape.inputs[place] for place in roles.fed})
        self._optimizers: dict[Any, Updates] = {}
        fed_tensors = [place for place in roles.fed if isinstance(inputs[place], torch.Tensor)]
        for place in fed_tensors:
            checked_dtype(inputs[place], names[place])
        fed = {tape.inputs[place]: _placeholder(names[place], tape.inputs[place], sizes) for place in roles.fed}
        fed |= {node: _placeholder(f"selection_{number}", node, sizes) for number, node in enumerate(roles.selections)}
        truths = truths_of(conditions, sizes)
        held = {tape.inputs[p]: self._shared.latest(self._shared.hold(inputs[p], names[p])) for p in roles.state}
        self._values = held | {node: required(x, truths) for node, x in fed.items()}
        graph, count = self._graph(tape, inputs, names, sizes, held)
        self._compile(list(fed.values()), graph, count, options)

        variables, places = self._shared.variables, {inputs[place]: place for place in roles.state}
        self._slots = [tensor for tensor in variables if tensor not in places]
        self._addresses = self._current_addresses(inputs)
        state: dict[int | str, torch.Tensor] = {places.get(x, str(variables[x].name)): x for x in variables}
        updated = [key for key, x in state.items() if variables[x] in graph.updates]
        self._overlaps = Overlaps(tape, names, state, updated, fed_tensors)

    def _graph(
        self, tape: Tape, inputs: Sequence[Any], names: Sequence[str], sizes: Sizes, held: Mapping[Node, Tensor]
    ) -> tuple[StepGraph, int]:
        """Also how many of its results the user's function has returned. The others only serve the call."""
        shared, optimizers = self._shared, self._optimizers

        def step(optimizer: Any, *args: Any) -> list[Tensor]:
            if optimizer not in optimizers:
                label = f"optimizer_{len(optimizers)}" if optimizers else "optimizer"
                optimizers[optimizer] = Updates(optimizer, label, inputs, names, shared)
            return optimizers[optimizer].step(*args)

        convert = Converter(tape, sizes, self._values, step)
        effects, _, written = convert([tape.effects, self._results.needs(), list(tape.written.values())])
        for node, value in zip(tape.written, written, strict=True):
            if node in held:
                shared.assign(inputs[node.args[0]], expect(value, held[node].shape, names[node.args[0]]))
        returned, others = self._results.tensors(convert)
        checks = [effect for effect in effects if isinstance(effect, Tensor)]
        return StepGraph([*returned, *others, *checks], shared.updates()), len(returned)

    def _compile(self, fed: list[Tensor], graph: StepGraph, count: int, options: Mapping[str, Any]) -> None:
        seed = Variable(np.zeros(2, INT32), "random")
        self._seed = torch.from_numpy(seed.host()) if draws(graph) else None
        graph = for_running(graph, seed)
        updates = graph.updates | ({} if self._seed is None else {seed: seed + np.array([0, 1], INT32)})
        outputs = list(graph.results[:count]), list(graph.results[count:])
        self.function = on_pytorchs_threads(compile(fed, outputs, updates=updates, **options))
        self.function.lender = Lender(self.function)
        self._has_device = self.function.backend == "cupy"

    def _current_addresses(self, inputs: Sequence[Any]) -> list[int]:
        return [*[address_of(inputs[place]) for place in self._roles.state], *map(address_of, self._slots)]

    def moved(self, inputs: Sequence[Any]) -> list[int]:
        """The places of the state that PyTorch now has elsewhere."""
        now = zip(self._roles.state, self._current_addresses(inputs), self._addresses, strict=False)
        return [place for place, new, old in now if new != old]

    def holds(self, inputs: Sequence[Any]) -> bool:
        if self._current_addresses(inputs) != self._addresses:
            return False
        return all(optimizer.holds(inputs) for optimizer in self._optimizers.values())

    def run_first(self, inputs: Sequence[Any], selections: Sequence[Any]) -> list[Any]:
        for optimizer in self._optimizers.values():
            optimizer.install()
        try:
            self.holds(inputs)
            return self.run(inputs, selections)
        except Error:
            for optimizer in self._optimizers.values():
                optimizer.uninstall()
            raise

    def arrays(self, inputs: Sequence[Any]) -> list[Array]:
        """The function's arguments."""
        apart = self._overlaps.apart(inputs) if self._overlaps.may_occur else inputs
        return [as_numpy(x) if type(x := apart[place]) is not int else np.array(x) for place in self._roles.fed]

    def run(self, inputs: Sequence[Any], selections: Sequence[Any]) -> list[Any]:
        arrays = self.arrays(inputs)
        if self._seed is not None:
            self._seed.random_()
        returned, others = self.function(*arrays, *selections)
        if self._has_device:
            for variable in self.function.step.updates:
                variable.host()
            returned, others = ([array.get() for array in arrays] for arrays in (returned, others))
        return self._results.deliver(inputs, returned + others)
