"""The module that ``sg.from_torch`` returns."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as tree

from staticgraph.errors import ArgumentError, DTypeError, Error, ShapeError
from staticgraph.importers.torch.forward import Forward, trace_modes
from staticgraph.importers.torch.places import positional_names
from staticgraph.importers.torch.sizes import NeedsNumbers, value_of
from staticgraph.importers.torch.tensors import array_of, dtype_of
from staticgraph.ir.sizes import Dim, named
from staticgraph.ir.tensor import Tensor
from staticgraph.nn.module import Module
from staticgraph.ops.cast import cast
from staticgraph.ops.leaves import as_tensor
from staticgraph.ops.updates import Replacement
from staticgraph.runtime import placeholders
from staticgraph.runtime.state import Variable


def _input_names(function: Any, args: Any) -> list[str]:
    """For each tensor among the arguments, the name of its parameter and the keys that lead to it."""
    own = positional_names(function)
    by_name = {own[place] if place < len(own) else f"input_{place}": value for place, value in enumerate(args)}
    paths = (path for path, leaf in tree.tree_leaves_with_path(by_name) if isinstance(leaf, torch.Tensor))
    return [".".join(str(*dataclasses.astuple(key)) for key in path) for path in paths]


def _example(x: torch.Tensor) -> torch.Tensor:
    """It requires a gradient, or Dynamo would leave out the backward of an ``autograd.Function``."""
    own = x.detach().clone(memory_format=torch.contiguous_format)
    return own.requires_grad_(x.is_floating_point()).clone()


def _free_axes(dynamic_shapes: Any, function: Any, args: tuple[Any, ...]) -> list[dict[int, Any]]:
    """From any form that ``torch.export`` takes, to a dict for each tensor."""
    if isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = [dynamic_shapes.get(name) for name in inspect.signature(function).parameters][: len(args)]

    def walk(value: Any, given: Any) -> list[dict[int, Any]]:
        if isinstance(value, torch.Tensor):
            pairs = given.items() if isinstance(given, Mapping) else enumerate(given or ())
            fixed = (None, torch.export.Dim.STATIC)
            return [{axis % value.ndim: dim for axis, dim in pairs if dim not in fixed and not isinstance(dim, int)}]
        keys = value if isinstance(value, Mapping) else range(len(value)) if isinstance(value, list | tuple) else ()
        return [axes for key in keys for axes in walk(value[key], given and given[key])]

    try:
        return walk(args, dynamic_shapes)
    except (LookupError, TypeError):
        raise ArgumentError("from_torch: got dynamic_shapes in another form than the example inputs") from None


def _size_of(dim: Any, place: int) -> Dim:
    """A derived one, such as ``2 * Dim("half")``, is a size of its own."""
    name = getattr(dim, "__name__", "")
    return named(name if name.isidentifier() else f"size_{place}")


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
        given = tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,)
        self._members: dict[str, Variable] = {}
        variables: dict[torch.Tensor, Tensor] = {}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if torch.nn.parameter.is_lazy(tensor):
                raise ArgumentError(f"from_torch: {name} has no shape yet; call the module once first")
            if tensor._backward_hooks:
                raise ArgumentError(f"from_torch: {name} has a backward hook; change its gradient after sg.grad")
            is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
            variables[tensor] = self._members[name] = Variable(array_of(tensor, name), trainable=is_weight)
            self._members[name].frozen = is_weight and not tensor.requires_grad
        with torch.inference_mode(False), torch.enable_grad():
            args = tree.tree_map_only(torch.Tensor, _example, given)
            dims = _free_axes(dynamic_shapes, module.forward, args)
            self._modes = trace_modes(module, args, [set(axes) for axes in dims], variables)
        forward, sizes = self._forward(module.training), dict[Any, Dim]()
        for place, (shape, axes) in enumerate(zip(forward.shapes, dims, strict=True)):
            for axis, dim in axes.items():
                if isinstance(shape[axis], torch.SymInt):
                    sizes.setdefault(shape[axis].node.expr, _size_of(dim, sum(map(len, forward.shapes[:place])) + axis))
        examples = [x for x in tree.tree_leaves(args) if isinstance(x, torch.Tensor)]
        self.inputs = [
            placeholders.input(name, [value_of(size, sizes) for size in shape], dtype_of(x.dtype, name))
            for name, shape, x in zip(_input_names(module.forward, args), forward.shapes, examples, strict=True)
        ]
        self._declared = tuple(self.inputs)
        self(*self.inputs, train=module.training)  # So that what cannot be converted is refused now.

    def _forward(self, training: bool) -> Forward:
        if isinstance(forward := self._modes[training], Error):
            raise forward
        return forward

    def members(self) -> Mapping[str, Any]:
        return self._members | {name: x for name, x in vars(self).items() if name != "inputs" and name[0] != "_"}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward, given = self._forward(self.training), tree.tree_leaves(args, lambda x: not isinstance(x, tuple | dict))
        names = [str(x.name) for x in self._declared]
        if len(given) > len(names) or kwargs.keys() != set(names[len(given) :]):
            raise ArgumentError(f"the model got {len(given) + len(kwargs)} inputs, expected {', '.join(names)}")
        inputs = []
        for value, own in zip([*given, *(kwargs[name] for name in names[len(given) :])], self._declared, strict=True):
            x = as_tensor(value, f"input {own.name!r}", own.dtype)
            if x.dtype != own.dtype and not (x.dtype.kind == own.dtype.kind == "i" and x.dtype < own.dtype):
                raise DTypeError(f"input {own.name!r}: got {x.dtype}, expected {own.dtype}; convert with F.cast")
            inputs.append(cast(x, own.dtype))
        if (sizes := forward.bind([x.shape for x in inputs])) is None:
            raise ShapeError(
                f"the model got shapes {[x.shape for x in inputs]}, but was traced for "
                f"{[x.shape for x in self._declared]}; free a size with dynamic_shapes"
            )
        try:
            results, written = forward.build(inputs, sizes)
        except (TypeError, KeyError, NeedsNumbers) as error:
            is_ours = isinstance(error, Error) and not isinstance(error, NeedsNumbers)
            if is_ours or all(isinstance(size, int) for size in sizes.values()):
                raise
            raise ShapeError("the model needs a number for a size that dynamic_shapes has freed") from error
        for state, new in written.items():
            if not state.frozen:
                results = [_BufferUpdate()(y, state, new) if isinstance(y, Tensor) else y for y in results]
        return forward.arranged(results)
