"""A module's forward pass as a tape, for ``sg.from_torch``. No Python of the module runs afterwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as tree

from staticgraph.errors import ArgumentError, Error
from staticgraph.importers.torch.capture.stand_ins import refuse
from staticgraph.importers.torch.capture.tracing import Trace, new_entry
from staticgraph.importers.torch.convert import Converter
from staticgraph.importers.torch.early import Early
from staticgraph.importers.torch.places import DEPENDS_ON_DATA, refusal
from staticgraph.importers.torch.sizes import Sizes, truths_of, value_of
from staticgraph.importers.torch.tape import SYMBOLIC, Node, Output, Own, nodes_behind
from staticgraph.importers.torch.tensors import array_of
from staticgraph.ir.sizes import Shape, differ
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import expect
from staticgraph.ops.conditions import required
from staticgraph.ops.leaves import constant
from staticgraph.runtime.state import Variable


def _call(module: Any, args: tuple[Any, ...]) -> Any:
    """A buffer that ``forward`` assigns is written in place instead, since only tensors go on to the next call."""
    before = [(part._buffers, name, old) for part in module.modules() for name, old in part._buffers.items()]
    result = module(*args)
    for buffers, name, old in before:
        if old is not None and buffers[name] is not old:
            if buffers[name] is None or buffers[name].shape != old.shape or buffers[name].dtype != old.dtype:
                refuse("the module gives a buffer another shape or dtype")
            with torch.no_grad():
                old.copy_(buffers[name])
            buffers[name] = old
    return result


@dataclasses.dataclass(frozen=True)
class _Hole:
    place: int  # Among the tape's outputs, or with ``is_argument`` among the model's inputs.
    is_argument: bool = False


class Forward:
    def __init__(self, trace: Trace, call: Mapping[str, Any], variables: Mapping[torch.Tensor, Tensor]) -> None:
        self._tape = tape = trace.tape
        if trace.carried:
            raise ArgumentError(
                f"from_torch: the module reads {trace.carried[0]} and then changes it, so its next call would differ. "
                "If that only fills a cache, call the module once first. Otherwise keep the value in a buffer."
            )
        examples = [x for x in tree.tree_leaves(call["args"][1]) if isinstance(x, torch.Tensor)]
        places = {x: place for place, x in enumerate(examples)}
        self._arguments: dict[Node, int] = {}
        self._stored: dict[Node, Tensor] = {}
        self.shapes: list[Any] = [tuple(x.shape) for x in examples]  # With symbols for the free sizes.
        for place, (node, x) in enumerate(zip(tape.inputs, trace.examples, strict=True)):
            if isinstance(x, torch.Tensor) and x in places:
                self._arguments[node], self.shapes[places[x]] = places[x], node.layout.shape
            elif isinstance(x, torch.Tensor):
                self._stored[node] = variables[x] if x in variables else constant(array_of(x, trace.input_names[place]))
        self._written = tape.written | {node: output.value for node, output in tape.moved.items()}
        for node in self._written:
            if node in self._stored and not isinstance(self._stored[node], Variable):
                name = trace.input_names[node.args[0]]
                raise ArgumentError(f"from_torch: the module changes {name}, which is no buffer; register it as one")
        self._outputs = [x.value if isinstance(x, Output) else x for x in tape.outputs]
        self._sizes: dict[Any, Any] = {}
        self._select(trace)
        self._conditions = trace.conditions
        self._results = self._run_with_holes(trace, call, places, variables)

    def _select(self, trace: Trace) -> None:
        """By the masks that the module holds, as they are now."""
        needs = [self._outputs, list(self._written.values())]
        selections = [node for node in nodes_behind(needs, self._tape.scalars) if node.op is Own.NONZERO]
        for node in selections:
            if any(own in self._arguments or own in self._written for own in nodes_behind([node], {})):
                raise refusal(node.origin, DEPENDS_ON_DATA)
        values = Early(self._tape, selections, trace.examples)(trace.examples, self._sizes)
        self._stored |= {node: constant(values[node].numpy()) for node in selections}

    def _run_with_holes(
        self, trace: Trace, call: Any, places: Mapping[Any, int], variables: Mapping[Any, Tensor]
    ) -> Any:
        """Dynamo's bytecode arranges the results."""
        run = trace.with_graph(lambda *inputs: [_Hole(place) for place in range(len(self._outputs))])

        def passed_through(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            if x in places:
                return _Hole(places[x], is_argument=True)
            return variables[x] if x in variables else constant(array_of(x, "a result"))

        return _mapped(passed_through, run(**call))

    def bind(self, shapes: Sequence[Shape]) -> Sizes | None:
        """The size of each symbol; None if the trace cannot hold for these shapes."""
        if [len(shape) for shape in shapes] != [len(shape) for shape in self.shapes]:
            return None
        pairs = [pair for own, shape in zip(self.shapes, shapes, strict=True) for pair in zip(own, shape, strict=True)]
        free = {own.node.expr: size for own, size in reversed(pairs) if isinstance(own, SYMBOLIC)}
        sizes = self._sizes | {symbol: size for symbol, size in free.items() if symbol.is_Symbol}
        return None if any(differ(value_of(own, sizes), size) for own, size in pairs) else sizes

    def build(self, inputs: Sequence[Tensor], sizes: Sizes) -> tuple[list[Any], dict[Variable, Tensor]]:
        """The tape's outputs and then the inputs, and the next value of each buffer that changes."""
        truths = truths_of(self._conditions, sizes)
        shapes = [tuple(value_of(size, sizes) for size in shape) for shape in self.shapes]
        checked = [required(expect(x, shape, "an input"), truths) for x, shape in zip(inputs, shapes, strict=True)]
        convert = Converter(self._tape, sizes, self._stored | {node: checked[p] for node, p in self._arguments.items()})
        states = {node: state for node in self._written if isinstance(state := self._stored.get(node), Variable)}
        results, written = convert([self._outputs, [self._written[node] for node in states]])
        return [*results, *checked], dict(zip(states.values(), written, strict=True))

    def arranged(self, results: Sequence[Any]) -> Any:
        """What ``build`` gave, in the form of the module's result."""
        first = len(self._outputs)
        return _mapped(lambda x: results[x.place + first * x.is_argument] if isinstance(x, _Hole) else x, self._results)


def _mapped(function: Any, value: Any) -> Any:
    """Libraries' own kinds of dict, and dataclasses, become plain dicts."""
    if isinstance(value, Mapping):
        return {key: _mapped(function, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, _Hole):
        return {field.name: _mapped(function, getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        items = [_mapped(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value)


def trace_modes(
    module: Any, args: tuple[Any, ...], free: Sequence[set[int]], variables: Mapping[torch.Tensor, Tensor]
) -> dict[bool, Forward | Error]:
    """For training and for evaluation. A mode that cannot be traced is refused only when it is used."""
    call = {"function": _call, "args": (module, args), "kwargs": {}}
    axes = list(zip((x for x in tree.tree_leaves(args) if isinstance(x, torch.Tensor)), free, strict=True))
    before, first = {part: part.training for part in module.modules()}, module.training
    try:
        module.train(first)
        trace = Trace(new_entry(), call, axes, replays=False)
        modes: dict[bool, Forward | Error] = dict.fromkeys((True, False), Forward(trace, call, variables))
        module.train(not first)
        if not trace.guards.holds(call):
            try:
                modes[not first] = Forward(Trace(new_entry(), call, axes, replays=False), call, variables)
            except Error as error:
                modes[not first] = error
    finally:
        for part, training in before.items():
            part.training = training
    return modes
