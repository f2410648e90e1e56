"""``sg.import_onnx`` and the module that it returns."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import networkx as nx
import onnx
import onnx.inliner

from staticgraph.errors import ArgumentError, DTypeError, FormatError, ShapeError
from staticgraph.importers.onnx.files import blaming, element_type, read_model
from staticgraph.importers.onnx.guards import is_as_exported
from staticgraph.importers.onnx.known import NotKnown
from staticgraph.importers.onnx.members import Decision
from staticgraph.importers.onnx.qlinear import with_standard_operators
from staticgraph.importers.onnx.structure import Reader, all_protos, standard_opset
from staticgraph.importers.onnx.tracing import NEWEST_OPSET, Tracer, check_operators
from staticgraph.importers.onnx.weights import Patterns, Weights
from staticgraph.ir.dtypes import Array
from staticgraph.ir.tensor import Tensor
from staticgraph.nn.module import Module
from staticgraph.ops.cast import cast
from staticgraph.ops.leaves import as_tensor
from staticgraph.runtime import placeholders


class ImportedModel(Module):
    """An ONNX graph. Each call builds it anew on the given tensors, with the same weights."""

    def __init__(self, inputs: list[Tensor], weights: Weights, file: str) -> None:
        self.inputs = inputs
        self._declared, self._body, self._weights, self._file = tuple(inputs), weights.body, weights, file

    def members(self) -> Mapping[str, Any]:
        """Every float array by its ONNX name, and what was added as an attribute."""
        added = {name: value for name, value in vars(self).items() if not name.startswith("_") and name != "inputs"}
        return added | self._weights.members()

    def decisions(self) -> dict[str, Decision]:
        """For each float array, its ``role`` and the ``reason`` for it."""
        return self._weights.decisions()

    def explain(self) -> str:
        """The ``decisions`` as a table."""
        decisions = self.decisions()
        width = max(map(len, decisions), default=0)
        return "\n".join(f"{name:{width}}  {each.role:9}  {each.reason}" for name, each in decisions.items())

    def _making_room(self, prefix: str, arrays: Mapping[str, Array]) -> contextlib.AbstractContextManager[None]:
        return self._weights.making_room(prefix, arrays)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        names = self._body.inputs
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            got = f"{len(args)} inputs" + (f" and {', '.join(kwargs)}" if kwargs else "")
            raise ArgumentError(f"the imported model got {got}, expected {len(names)}: {', '.join(names)}")
        values = [*args, *(kwargs[name] for name in names[len(args) :])]
        operands = [_fitted(value, declared) for value, declared in zip(values, self._declared, strict=True)]
        results = Tracer(self._body, self._file, self.training).run(self._body, operands, self._weights.operands())
        for name, result in zip(self._body.outputs, results, strict=True):
            if not isinstance(result, Tensor):
                raise DTypeError(f"the output {name!r} is a sequence, expected a tensor")
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name}: {x.dtype}{x.shape}" for x in self._declared)
        count = sum(variable.trainable and not variable.frozen for _, variable in self.named_variables())
        return f"<ImportedModel({inputs}) -> {', '.join(self._body.outputs)}: {count} parameters>"


def _fitted(value: Any, declared: Tensor) -> Tensor:
    """Sizes are left to the operators, since a model saved for one image size often works for another."""
    where = f"input {declared.name!r} of the imported model"
    x = as_tensor(value, where, declared.dtype)
    if x.ndim != declared.ndim:
        raise ShapeError(f"{where}: got shape {x.shape}, expected {declared.ndim} axes, as in {declared.shape}")
    widens = x.dtype.kind == declared.dtype.kind == "i" and x.dtype.itemsize < declared.dtype.itemsize
    if x.dtype != declared.dtype and not widens:
        raise DTypeError(f"{where}: got {x.dtype}, expected {declared.dtype}; convert with F.cast")
    return cast(x, declared.dtype)


def import_onnx(
    path_or_proto: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    parameters: Patterns = (),
    state: Patterns = (),
    tie: bool = True,
) -> ImportedModel:
    """Read an ONNX model as an ``nn.Module`` whose float weights are parameters, under their ONNX names.

    ``module.inputs`` holds a placeholder for each graph input. ``module(*tensors)`` returns a tensor, or a tuple for
    several outputs. With ``train=True`` dropout is active, and batch normalization uses the batch's statistics.

    ``module.explain()`` tells which arrays are trained, and why. Those that match the patterns in ``parameters`` are
    trained in any case, and those in ``state`` are not. Where an array may as well be a fixed table,
    ``module.parameters()`` asks for one of the two. ``tie=False`` trains the copies of a table apart.
    """
    named = isinstance(path_or_proto, str | os.PathLike)
    with blaming(f"import_onnx({str(path_or_proto)!r})" if named else "import_onnx"):
        model, path = read_model(path_or_proto)
        opset, newest = standard_opset(model) or NEWEST_OPSET, min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        if standard_opset(model) is not None and not 1 <= opset <= newest:
            hint = "; a later onnx package knows it" if newest < opset <= NEWEST_OPSET else ""
            raise FormatError(f"got opset {opset}, expected at most {newest}{hint}")
        graph = with_standard_operators(_inlined(model).graph, opset)
        check_operators(graph, opset)
        body = Reader(opset, path, drops_guards=is_as_exported(model)).graph(graph)
        weights = Weights(model, body, {"parameter": parameters, "state": state}, tie)
        inputs = _placeholders([x for x in graph.input if x.name in weights.body.inputs])
        module = ImportedModel(inputs, weights, str(path or "<onnx>"))
        # Refuse a bad model now. What only waits for a number may still be called with fixed sizes or a constant.
        with contextlib.suppress(NotKnown):
            module(*module.inputs)
        weights.forget_graphs()
    return module


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions:
        return model
    calls: nx.DiGraph[tuple[str, str, str]] = nx.DiGraph()
    for function in model.functions:
        caller = (function.domain, function.name, function.overload)
        calls.add_edges_from((caller, (node.domain, node.op_type, node.overload)) for node in all_protos(function.node))
    if not nx.is_directed_acyclic_graph(calls):
        raise FormatError("a function of the model calls itself")
    return onnx.inliner.inline_local_functions(model)


def _placeholders(values: Sequence[onnx.ValueInfoProto]) -> list[Tensor]:
    taken = {dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim}

    def size(name: str, axis: int, dim: onnx.TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        if dim.dim_param not in ("", "?", "-1", "None"):  # Exporters' ways to write a size with no name.
            return str(dim.dim_param)
        fresh = "batch" if axis == 0 and "batch" not in taken else f"{name}_{axis}"
        while fresh in taken:
            fresh += "_"
        taken.add(fresh)
        return fresh

    inputs = []
    for value in values:
        with blaming(f"input {value.name!r}"):
            kind, declared = value.type.WhichOneof("value"), value.type.tensor_type
            if kind != "tensor_type":
                raise DTypeError(f"got a value of {kind or 'no type'}, expected a tensor")
            if not declared.HasField("shape"):
                raise ShapeError("it declares no shape, expected at least its number of axes")
            shape = [size(value.name, axis, dim) for axis, dim in enumerate(declared.shape.dim)]
            inputs.append(placeholders.input(value.name, shape, element_type(declared.elem_type)))
    return inputs
