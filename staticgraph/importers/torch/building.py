"""One compiled function for a tape, over the memory of the tensors that it was called with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from staticgraph.errors import ArgumentError, Error
from staticgraph.importers.torch.convert import Converter
from staticgraph.importers.torch.lending import Lender
from staticgraph.importers.torch.optimizers import Updates
from staticgraph.importers.torch.overlap import Spans
from staticgraph.importers.torch.results import Results
from staticgraph.importers.torch.sharing import Shared, address_of
from staticgraph.importers.torch.sizes import Sizes, truths_of, value_of
from staticgraph.importers.torch.tape import Layout, Node, Tape
from staticgraph.importers.torch.tensors import checked_dtype, dtype_of
from staticgraph.ir.dtypes import INT32, INT64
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


def _for_running(graph: StepGraph) -> tuple[StepGraph, Variable | None]:
    """Without what only steered gradients, which would hide patterns from the passes. Draws follow from one seed."""
    seed, streams = Variable(np.zeros(2, INT32), "random"), []

    def rebuilt(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if type(node.op) in (Identity, StopGradient, WithGradient):
            return inputs[0]
        if isinstance(node.op, RandomStream):
            streams.append(node)
            return apply("scramble", seed, len(streams))
        return moved(node, inputs)

    graph = graph.rebuild(rebuilt)
    if not streams:
        return graph, None
    return StepGraph(graph.results, graph.updates | {seed: seed + np.array([0, 1], INT32)}), seed


class Built:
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
        self._tape, self._names, self.roles = tape, names, roles
        shared, optimizers = Shared(), dict[Any, Updates]()

        def placeholder(name: str, node: Node) -> Tensor:
            if not isinstance(node.layout, Layout):
                return placeholders.input(name, (), INT64)
            shape = [value_of(size, sizes) for size in node.layout.shape]
            return placeholders.input(name, shape, dtype_of(node.layout.dtype, name))

        def step(optimizer: Any, *args: Any) -> list[Tensor]:
            if optimizer not in optimizers:
                label = f"optimizer_{len(optimizers)}" if optimizers else "optimizer"
                optimizers[optimizer] = Updates(optimizer, label, inputs, names, shared)
            return optimizers[optimizer].step(*args)

        fed = {tape.inputs[place]: placeholder(names[place], tape.inputs[place]) for place in roles.fed}
        fed |= {node: placeholder(f"selection_{number}", node) for number, node in enumerate(roles.selections)}
        values = {tape.inputs[p]: shared.latest(shared.hold(inputs[p], names[p])) for p in roles.state}
        truths = truths_of(conditions, sizes)
        values |= {node: required(x, truths) for node, x in fed.items()}
        convert = Converter(tape, sizes, values, step)
        self._results = Results(tape, {tape.inputs[place] for place in roles.fed})
        effects, _, written = convert([tape.effects, self._results.needs(), list(tape.written.values())])
        for node, value in zip(tape.written, written, strict=True):
            if node not in fed:
                shared.assign(inputs[node.args[0]], expect(value, values[node].shape, names[node.args[0]]))
        returned, others = self._results.tensors(convert)
        checks = [effect for effect in effects if isinstance(effect, Tensor)]
        graph, seed = _for_running(StepGraph([*returned, *others, *checks], shared.updates()))
        outputs = list(graph.results[: len(returned)]), list(graph.results[len(returned) :])
        self.function = compile(list(fed.values()), outputs, updates=graph.updates, **options)

        self.function.lender, self._has_device = Lender(self.function), self.function.backend == "cupy"
        self._seed = None if seed is None else torch.from_numpy(seed.host())
        self._optimizers = list(optimizers.values())
        self._places = {inputs[place]: place for place in roles.state}
        self._slots = [tensor for tensor in shared.variables if tensor not in self._places]
        self._addresses = self._current_addresses(inputs)
        updated = [x for x, variable in shared.variables.items() if variable in graph.updates]
        key_of: dict[Any, int | str] = {x: self._places.get(x, str(shared.variables[x].name)) for x in shared.variables}
        self._updated_spans = Spans((key_of[x], x) for x in updated)
        self._state_spans = Spans((key_of[x], x) for x in shared.variables)
        for x in updated:
            for other in self._state_spans.overlapping(x):
                if other != key_of[x]:
                    raise self._overlap(key_of[x], other)
        self._written_fed = [place for place in roles.fed if tape.inputs[place] in tape.written]
        self._fed_tensors = [place for place in roles.fed if isinstance(inputs[place], torch.Tensor)]
        self._watches_overlap = bool(updated or self._written_fed)
        for place in self._fed_tensors:
            checked_dtype(inputs[place], names[place])
        self._places = {}

    def _current_addresses(self, inputs: Sequence[Any]) -> list[int]:
        return [*[address_of(inputs[place]) for place in self.roles.state], *map(address_of, self._slots)]

    def moved(self, inputs: Sequence[Any]) -> list[int]:
        """The places of the state that PyTorch now has elsewhere."""
        now = zip(self.roles.state, self._current_addresses(inputs), self._addresses, strict=False)
        return [place for place, new, old in now if new != old]

    def holds(self, inputs: Sequence[Any]) -> bool:
        if self._current_addresses(inputs) != self._addresses:
            return False
        for optimizer in self._optimizers:  # noqa: SIM110
            if not optimizer.holds(inputs):
                return False
        return True

    def run_first(self, inputs: Sequence[Any], selections: Sequence[Any]) -> list[Any]:
        for optimizer in self._optimizers:
            optimizer.install()
        try:
            self.holds(inputs)
            return self.run(inputs, selections)
        except Error:
            for optimizer in self._optimizers:
                optimizer.uninstall()
            raise

    def run(self, inputs: Sequence[Any], selections: Sequence[Any]) -> list[Any]:
        apart = self._apart(inputs) if self._watches_overlap else inputs
        arrays = [
            x.numpy(force=True) if type(x := apart[place]) is not int else np.array(x) for place in self.roles.fed
        ]
        if self._seed is not None:
            self._seed.random_()
        returned, others = self.function(*arrays, *selections)
        if self._has_device:
            for variable in self.function.step.updates:
                variable.host()
            returned, others = ([array.get() for array in arrays] for arrays in (returned, others))
        return self._results.deliver(inputs, returned + others)

    def _apart(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """With a copy of each argument that overlaps something which is changed after its last use."""
        pairs = [(p, other) for p in self._fed_tensors for other in self._updated_spans.overlapping(inputs[p])]
        if self._written_fed:
            fed = Spans((place, inputs[place]) for place in self._fed_tensors)
            for place in self._written_fed:
                for spans in (fed, self._state_spans):
                    pairs += [(other, place) for other in spans.overlapping(inputs[place]) if other != place]
        if not pairs:
            return inputs
        tape, copied = self._tape, list(inputs)
        for reader, writer in pairs:
            if isinstance(reader, str) or isinstance(writer, str) or tape.inputs[reader] in tape.written:
                raise self._overlap(reader, writer)
            if tape.last_read[tape.inputs[reader]] >= tape.first_write[tape.inputs[writer]]:
                raise self._overlap(reader, writer)
            copied[reader] = inputs[reader].clone()
        return copied

    def _overlap(self, *keys: int | str) -> ArgumentError:
        first, second = (key if isinstance(key, str) else self._names[key] for key in keys)
        return ArgumentError(
            f"{first} and {second} share memory, and the function changes one of them; "
            "clone one, or tie weights by using one Parameter"
        )
