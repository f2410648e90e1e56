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

    def __str__(self) -> str:
        return f"{self!r}\n{super().__repr__()}"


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

    The model is a path, an ``onnx.ModelProto`` or its bytes. External data is read only from files in or below the
    model's folder. The one exception is for download caches: where the model is itself a link, its data may be links to
    files beside its target. A damaged file raises ``FormatError``, and a graph that does not fit together raises
    ``ShapeError`` or ``DTypeError``. Errors, plans and profiles name the ONNX node.

    **Calling the module.** ``module.inputs`` holds a placeholder for each graph input without an initializer. Free
    sizes keep their names; the first nameless first axis is ``batch``, and others are called like ``mask_1``.
    ``module(*tensors)`` takes tensors by position or by name, and returns a tensor, or a tuple for several outputs.
    Sizes may differ from those in the file wherever its operators allow, and an array stands for a constant.

    With ``train=True`` dropout is active, and batch normalization uses the batch's statistics. A dropout whose mode is
    an input, and a batch normalization that was saved in training mode, keep their own mode. ``train`` also controls
    the masks that PyTorch writes for ``Dropout2d`` and its like. In evaluation mode PyTorch's exporters drop dropout
    and may fold batch normalization, so export in training mode to keep them.

    **What is trained.** ONNX does not mark weights, so the importer goes by each array's use, name and values.
    ``module.explain()`` is a table of what each float array became and why, and ``module.decisions()`` has the same as
    a dict, with a ``role`` and a ``reason``. Where an array may as well be a fixed table, the model still runs, but
    ``module.parameters()`` raises ``ArgumentError`` until a pattern matches that array or it is frozen. You can also
    set the ``trainable`` flag of one of ``module.members()``, before you call the model.

    A constant is copied into each graph, so it cannot be assigned to after the first call. Weights that an earlier
    release saved still load: an array that such a file lacks takes its value from the ONNX file. If the file has
    different values for two tied arrays, loading it before the first call unties them.

    **Gradients.** Tied elements of a ``ReduceMax``, ``ReduceMin`` or ``GlobalMaxPool`` share the gradient equally. The
    gradient is zero, and not NaN, where the operand of ``Sqrt``, ``Log``, ``Reciprocal`` or a ``Pow`` below 1 is zero,
    or where a divisor that depends on the inputs is. So silence does not ruin an audio model. No gradient passes a
    ``QuantizeLinear``. A fully masked row of attention has a gradient of zero, but of NaN in float16.

    **Shapes.** Every shape must follow from constants and from the shapes of the inputs. Where a node needs a plain
    number, calling the module raises a ``ShapeError`` that names the way out. Pass an array for an input that is a
    shape or axes. Pass your own ``sg.input`` of fixed size for an antialiased ``Resize``, a loop whose shapes change,
    the length of a sequence, or a ``Squeeze`` without axes when a named size is 1. ``RNN``, ``GRU``, ``LSTM``,
    ``Scan``, ``Loop`` and ``If`` become loops in the graph. A ``Loop`` that states no bound may take 10,000 steps.

    **Limits.** A model's own functions are inlined, and one error lists all its operators that are not supported.

    - There are no optionals, strings or sparse tensors, and the ``Scan`` of opset 8 is refused.
    - A sequence cannot be an input or an output. Its length and the positions in it must be known when the graph is
      built, and a ``Loop`` that carries one is unrolled.
    - Matrix products of integers are exact for sums of up to ``2 ** 25`` terms. Those of int64 cost ten float64
      products. An integer division by zero raises ``BoundsError``.
    - The random operators draw anew in each call, from the streams of ``sg.seed``, and ignore a node's own ``seed``. So
      a seeded ``Dropout`` whose mode is an input is refused outside training.
    - Where an index repeats, a scatter with no reduction keeps the last update.
    - Three cases are refused because runtimes and the standard's examples disagree: ``MaxUnpool`` with an unusual
      ``output_shape``; the last, partial window of an ``AveragePool`` with dilations, ``ceil_mode`` and
      ``count_include_pad``; and an inverse ``DFT`` with a complex result.

    Args:
        parameters: Patterns, like those of ``Module.freeze``, for arrays that are trained in any case. A wildcard
            passes over batch statistics and over arrays that shape the graph.
        state: Patterns for arrays that are not trained. They win where both match.
        tie: By default a copy or transpose of an embedding table, and a nameless transpose of any named weight, is one
            parameter with its original. False trains them apart.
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
