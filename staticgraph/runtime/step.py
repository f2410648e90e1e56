"""What a compiled function computes: its inputs, outputs and updates, with a name for all its state."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph import ranks
from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.ir.dtypes import INT32
from staticgraph.ir.graph import Graph, StepGraph, moved
from staticgraph.ir.origin import inheriting
from staticgraph.ir.sizes import plain_name
from staticgraph.ir.tensor import Tensor
from staticgraph.ir.tree import Path, filled, leaves
from staticgraph.ops.cast import expect
from staticgraph.ops.leaves import Input, as_tensor, constant
from staticgraph.ops.loop import Port
from staticgraph.ops.random import RandomStream
from staticgraph.ops.updates import AttachedUpdate, MovingAverage
from staticgraph.runtime.state import Variable

RANK_STRIDE = 0x9E3779B1  # Odd, so that no two ranks get the same key.


@dataclass(frozen=True)
class Step:
    inputs: tuple[Tensor, ...]
    graph: StepGraph  # Its updates include those that layers attached.
    output_names: tuple[str | None, ...]  # The keys, where outputs came in a dict.
    state: dict[str, Variable]  # All that is read or updated.
    size_names: tuple[str, ...]
    arrange: Callable[[list[Any]], Any]  # Gives results the structure that the outputs came in.
    trains: bool
    statistics: tuple[Variable, ...]  # The running statistics that layers update.

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.graph.results

    @property
    def updates(self) -> dict[Variable, Tensor]:
        return self.graph.updates

    @property
    def frozen(self) -> dict[str, Variable]:
        """The weights that it only reads. An optimizer's rate is not updated either, but is no weight."""
        return {name: x for name, x in self.state.items() if x not in self.updates and x.role is None}


def make_step(inputs: Iterable[Tensor] | Tensor, outputs: Any, updates: Any) -> Step:
    placeholders = dict.fromkeys(_check_inputs(inputs))
    named_outputs = [(_output_name(outputs, path), value) for path, value in leaves(outputs)]
    graph = StepGraph([as_tensor(value, "compile: an output") for _, value in named_outputs], _check_updates(updates))
    graph, statistics = _with_attached_updates(graph)
    trains = bool(statistics) or any(variable.trainable for variable in graph.updates)
    written = Graph([*graph.outputs, *graph.updates])
    for node in written.nodes:
        if isinstance(node.op, Input) and node not in placeholders:
            raise ArgumentError(
                f"compile: the graph needs the input {node.name!r} ({node.origin}), which is not listed"
            )
        if isinstance(node.op, Port):
            raise ArgumentError(
                f"compile: the graph uses a value from inside a loop's body ({node.origin}); "
                "return it from the body, as a carry or a y"
            )
    graph, streams = _with_own_streams(graph)
    state = _name_state([node for node in written.nodes if isinstance(node, Variable)] + streams, written)
    sizes = dict.fromkeys(name for x in placeholders for size in x.shape if (name := plain_name(size)) is not None)
    names = tuple(name for name, _ in named_outputs)
    return Step(tuple(placeholders), graph, names, state, tuple(sizes), arranger(outputs), trains, statistics)


def _check_inputs(inputs: Iterable[Tensor] | Tensor) -> tuple[Tensor, ...]:
    placeholders = tuple(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, Tensor) else (inputs,)
    names: set[str | None] = set()
    for x in placeholders:
        if not isinstance(x, Tensor) or not isinstance(x.op, Input):
            raise ArgumentError(f"compile: got {x!r} among the inputs, expected only tensors from sg.input")
        if x.name in names:
            raise ArgumentError(f"compile: got two inputs named {x.name!r}, expected a different name for each")
        names.add(x.name)
    return placeholders


def _output_name(outputs: Any, path: Path) -> str | None:
    """The path from the outermost dict on."""
    for depth, key in enumerate(path):
        if isinstance(outputs, Mapping):
            return ".".join(map(str, path[depth:]))
        outputs = outputs[key]
    return None


def arranger(outputs: Any) -> Callable[[list[Any]], Any]:
    template = filled(outputs, itertools.repeat(0))  # The caller may change its own list later.
    if type(template) in (list, tuple) and all(leaf == 0 for leaf in template):  # Flat, so it needs no walk.
        return list if type(template) is list else tuple
    return list.pop if template == 0 else lambda results: filled(template, iter(results))


def _check_updates(updates: Any) -> dict[Variable, Tensor]:
    pairs = updates.items() if isinstance(updates, Mapping) else () if updates is None else updates
    checked: dict[Variable, Tensor] = {}
    if not isinstance(pairs, Iterable) or isinstance(pairs, Tensor):
        raise DTypeError(f"compile: got {type(updates).__name__} as updates, expected a dict of state to next value")
    for variable, value in pairs:
        if not isinstance(variable, Variable) or variable in checked:
            raise ArgumentError(
                f"compile: got an update of {variable!r}, expected each parameter or state at most once"
            )
        what = f"compile: the next value of {variable!r}"
        tensor = as_tensor(value, what, variable.dtype)
        if tensor.dtype != variable.dtype:
            raise DTypeError(f"{what} has dtype {tensor.dtype}, expected {variable.dtype}")
        if tensor.ndim != variable.ndim:
            raise ShapeError(f"{what} has shape {tensor.shape}, expected {variable.shape}")
        checked[variable] = expect(tensor, variable.shape, what)
    return checked


def _with_attached_updates(graph: StepGraph) -> tuple[StepGraph, tuple[Variable, ...]]:
    """A layer that is used twice updates its state twice, in order. The user's own update wins."""
    marks = [(node, node.op) for node in graph.nodes if isinstance(node.op, AttachedUpdate)]
    attached: dict[Variable, Tensor] = {}
    for node, op in marks:
        _, variable, observed = node.inputs
        if isinstance(variable, Variable) and variable not in graph.updates:
            with inheriting(node.origin):
                attached[variable] = op.next_value(attached.get(variable, variable), observed)
    if marks:
        graph = StepGraph(graph.results, graph.updates | attached).rebuild(
            lambda node, inputs: inputs[0] if isinstance(node.op, AttachedUpdate) else moved(node, inputs)
        )
    averaged = {node.inputs[1] for node, op in marks if isinstance(op, MovingAverage)}
    return graph, tuple(variable for variable in attached if variable in averaged)


def _with_own_streams(graph: StepGraph) -> tuple[StepGraph, list[Variable]]:
    """Each random stream becomes state of this step, which counts the calls in it."""
    streams: dict[Tensor, Variable] = {}
    counted: dict[Variable, Tensor] = {}
    for node in graph.nodes:
        if isinstance(node.op, RandomStream):
            streams[node] = Variable(np.array([node.op.key, 0], INT32))
            streams[node].role = "random"
    if not streams:
        return graph, []
    graph = graph.rebuild(lambda node, inputs: _own_stream(streams[node]) if node in streams else moved(node, inputs))
    for node, stream in streams.items():
        with inheriting(node.origin):
            counted[stream] = stream + constant(np.array([0, 1], INT32))
    return StepGraph(graph.results, graph.updates | counted), list(counted)


def _own_stream(state: Variable) -> Tensor:
    """Each rank shifts the key as it reads it, so the state is the same on all, and a checkpoint suits any."""
    rank, size = ranks.place()[:2]
    return state if size == 1 else state - constant(np.array([rank * RANK_STRIDE % 2**31, 0], INT32))


def _name_state(variables: Sequence[Variable], graph: Graph) -> dict[str, Variable]:
    """By the user, else by the path in a module or by the owner, else by the place in the graph."""
    roots = {id(root): root for node in graph.nodes if (root := node.origin.layer.root) is not None}
    paths: dict[Variable, str] = {}
    for root in roots.values():
        for path, variable in root.named_variables():
            paths.setdefault(variable, path)
    names: dict[Variable, str] = {}
    taken: set[str] = set()
    for variable in variables:
        if variable.name is not None:
            if variable.name in taken:
                raise ArgumentError(f"compile: two parameters or states are named {variable.name!r}; rename one")
            names[variable] = variable.name
            taken.add(variable.name)
    suffixes: dict[str, int] = {}
    # By first use, not by creation, which another program may do in another order. Owners go before their slots.
    used = dict.fromkeys([*(x for node in graph.nodes for x in node.inputs), *graph.outputs, *variables])
    for variable in sorted((x for x in used if isinstance(x, Variable)), key=lambda x: x.owner is not None):
        if variable in names:
            continue
        stem = paths.get(variable) or variable.role or ("parameter" if variable.trainable else "state")
        if variable.owner in names:
            stem = f"{names[variable.owner]}.{stem}"
        name = stem
        while name in taken:
            suffixes[stem] = suffixes.get(stem, 0) + 1
            name = f"{stem}_{suffixes[stem]}"
        names[variable] = name
        taken.add(name)
    return {names[variable]: variable for variable in variables}
