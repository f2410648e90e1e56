"""The module that ``sg.from_torch`` returns."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as tree

from staticgraph.errors import ArgumentError, DTypeError, Error, ShapeError
from staticgraph.importers.torch.capture import Nest, Trace, capture
from staticgraph.importers.torch.convert import convert
from staticgraph.importers.torch.sizes import value_of
from staticgraph.importers.torch.tensors import array_of, dtype_of
from staticgraph.ir.sizes import named
from staticgraph.ir.tensor import Tensor
from staticgraph.nn.module import Module
from staticgraph.ops.cast import cast
from staticgraph.ops.leaves import as_tensor, constant
from staticgraph.ops.updates import Replacement
from staticgraph.runtime import placeholders
from staticgraph.runtime.state import Variable


def input_names(function: Any, args: Any, kwargs: Any, skipped: int = 0) -> list[str]:
    """For each tensor among the arguments, the name of its parameter and the keys that lead to it."""
    parameters = list(inspect.signature(function).parameters.values())[skipped:]
    own = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    by_name = {own[place] if place < len(own) else f"input_{place}": value for place, value in enumerate(args)} | kwargs
    paths = (path for path, leaf in tree.tree_leaves_with_path(by_name) if isinstance(leaf, torch.Tensor))
    return [".".join(str(*dataclasses.astuple(key)) for key in path) for path in paths]


def _free_axes(dynamic_shapes: Any, function: Any, args: tuple[Any, ...]) -> list[dict[int, Any]]:
    """From any form that ``torch.export`` takes, to a dict for each tensor."""
    if isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = [dynamic_shapes.get(name) for name in inspect.signature(function).parameters][: len(args)]

    def walk(value: Any, given: Any) -> list[dict[int, Any]]:
        if isinstance(value, torch.Tensor):
            return [dict(given) if isinstance(given, Mapping) else dict(enumerate(given or ()))]
        keys = value if isinstance(value, Mapping) else range(len(value)) if isinstance(value, list | tuple) else ()
        return [axes for key in keys for axes in walk(value[key], given and given[key])]

    try:
        return walk(args, dynamic_shapes)
    except (LookupError, TypeError):
        raise ArgumentError("from_torch: got dynamic_shapes in another form than the example inputs") from None


@dataclasses.dataclass(frozen=True)
class _BufferUpdate(Replacement):
    @property
    def why_not_in_a_loop(self) -> str:
        return "the PyTorch module changes a buffer"

    def next_value(self, old: Tensor, observed: Tensor) -> Tensor:
        if not isinstance(old, Variable) and old is not observed:
            raise ArgumentError("compile: a PyTorch module that changes its buffers is called twice; join the batches")
        return observed


class TorchModel(Module):
    """Each call builds the traced graph anew on the given tensors, with the same weights."""

    def __init__(self, module: Any, example_inputs: Any, dynamic_shapes: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise DTypeError(f"from_torch: got {type(module).__name__}, expected a torch.nn.Module")
        args = tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,)
        (tensors, nest), free = Nest.split((args, {})), _free_axes(dynamic_shapes, module.forward, args)
        self._traces: dict[bool, Trace | Error] = {}
        modes = {part: part.training for part in module.modules()}
        try:
            for mode in (True, False):
                try:
                    self._traces[mode] = capture(module.train(mode), lambda own, *xs: own(*xs), nest, tensors, free)
                except Error as error:
                    self._traces[mode] = error
        finally:
            for part, mode in modes.items():
                part.training = mode
        self._members: dict[str, Variable] = {}
        by_identity: dict[int, Tensor] = {}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
            by_identity[id(tensor)] = self._members[name] = Variable(array_of(tensor, name), trainable=is_weight)
            self._members[name].frozen = is_weight and not tensor.requires_grad
        self._stored = {
            (mode, name): by_identity[id(x)] if id(x) in by_identity else constant(array_of(x, name))
            for mode, trace in self._traces.items()
            for name, x in (trace.stored.items() if isinstance(trace, Trace) else ())
        }
        trace, dims = (
            self._trace(module.training),
            [axes.get(axis) for axes, x in zip(free, tensors, strict=True) for axis in range(x.ndim)],
        )
        sizes = {
            symbol: named(getattr(dims[place], "__name__", f"size_{place}"))
            for symbol, place in trace.guards.places.items()
        }
        self.inputs = [
            placeholders.input(name, [value_of(size, sizes) for size in fake.shape], dtype_of(fake.dtype, name))
            for name, fake in zip(input_names(module.forward, args, {}), trace.guards.fakes, strict=True)
        ]
        self._declared = tuple(self.inputs)
        self(*self.inputs, train=module.training)  # So that what cannot be converted is refused now.

    def _trace(self, training: bool) -> Trace:
        if isinstance(trace := self._traces[training], Error):
            raise trace
        return trace

    def members(self) -> Mapping[str, Any]:
        return self._members | {name: x for name, x in vars(self).items() if name != "inputs" and name[0] != "_"}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        trace, given = self._trace(self.training), tree.tree_leaves(args, lambda x: not isinstance(x, tuple | dict))
        names = [str(x.name) for x in self._declared]
        if len(given) > len(names) or kwargs.keys() != set(names[len(given) :]):
            raise ArgumentError(f"the model got {len(given) + len(kwargs)} inputs, expected {', '.join(names)}")
        inputs = []
        for value, own in zip([*given, *(kwargs[name] for name in names[len(given) :])], self._declared, strict=True):
            x = as_tensor(value, f"input {own.name!r}", own.dtype)
            if x.dtype != own.dtype and not (x.dtype.kind == own.dtype.kind == "i" and x.dtype < own.dtype):
                raise DTypeError(f"input {own.name!r}: got {x.dtype}, expected {own.dtype}; convert with F.cast")
            inputs.append(cast(x, own.dtype))
        if (sizes := trace.guards.bind([x.shape for x in inputs])) is None:
            raise ShapeError(
                f"the model got shapes {[x.shape for x in inputs]}, but was traced for "
                f"{[x.shape for x in self._declared]}; free a size with dynamic_shapes"
            )
        try:
            results, written = convert(trace, inputs, sizes, lambda name: self._stored[self.training, name])
        except (TypeError, KeyError) as error:
            if isinstance(error, Error) or all(isinstance(size, int) for size in sizes.values()):
                raise
            raise ShapeError("the model needs a number for a size that dynamic_shapes has freed") from error
        for state, new in written.items():
            if isinstance(state, Variable) and not state.frozen:
                results = [_BufferUpdate()(result, state, new) for result in results]
        return _plain(trace.results.filled(results))


def _plain(value: Any) -> Any:
    """Libraries' own kinds of dict become plain ones."""
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value
