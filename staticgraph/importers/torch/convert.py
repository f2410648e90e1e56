"""Building the graph of a trace, node by node."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from staticgraph.errors import ArgumentError, Error, ShapeError
from staticgraph.importers.torch.capture import Trace
from staticgraph.importers.torch.operators import CONVERTERS, name_of
from staticgraph.importers.torch.operators.table import Call
from staticgraph.importers.torch.places import origin_of
from staticgraph.importers.torch.sizes import SYMBOLIC, Sizes, value_of
from staticgraph.importers.torch.tensors import dtype_of
from staticgraph.ir.origin import inheriting
from staticgraph.ir.sizes import differ
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, expect


class Converted(NamedTuple):
    results: list[Tensor]
    written: dict[Tensor, Tensor]  # The new value of each buffer and input that is changed in place.


def convert(trace: Trace, inputs: Sequence[Tensor], sizes: Sizes, stored: Callable[[str], Tensor]) -> Converted:
    """``stored`` gives the tensor for a name in ``trace.stored``."""
    graph, signature, given = trace.program.graph, trace.program.graph_signature, iter(inputs)
    values: dict[fx.Node, Any] = {}
    by_name: dict[str | None, Tensor] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            values[node] = by_name[node.name] = next(given)
        elif node.users:
            values[node] = stored(str(spec.target))

    def value(node: fx.Node) -> Any:
        if node not in values:
            return value_of(node.meta.get("val"), sizes)
        if values[node] is None:
            raise ArgumentError(f"this result of {name_of(node.all_input_nodes[0].target)} is not supported")
        return values[node]

    for node in graph.nodes:
        if node.op != "call_function" or isinstance(node.meta.get("val"), (*SYMBOLIC, int, float, type(None))):
            continue  # Sizes are worked out where they are used.
        with inheriting(origin := origin_of(node)):
            try:
                values[node] = _convert_node(node, value, sizes)
            except Error as error:
                error.args = (f"{origin}: {name_of(node.target)}: {error}",)
                raise
    converted = Converted([], {})
    for node, output in zip(graph.output_node().args[0], signature.output_specs, strict=True):
        if output.kind is OutputKind.USER_OUTPUT:
            converted.results.append(value(node))
        elif output.kind in (OutputKind.BUFFER_MUTATION, OutputKind.USER_INPUT_MUTATION):
            old = by_name[output.target] if output.target in by_name else stored(str(output.target))
            converted.written[old] = expect(cast(value(node), old.dtype), old.shape, f"the new {output.target}")
        else:
            raise ArgumentError(
                f"{origin_of(node)}: {output.target} is changed in the forward pass; do that between steps"
            )
    return converted


def _convert_node(node: fx.Node, value: Callable[[fx.Node], Any], sizes: Sizes) -> Any:
    if node.target is operator.getitem:
        return value(node.all_input_nodes[0])[node.args[1]]
    if name_of(node.target) not in CONVERTERS:
        raise ArgumentError("this operator is not supported; write it with others, or do it outside the step")
    fakes = node.meta["val"] if (is_several := isinstance(node.meta["val"], list | tuple)) else [node.meta["val"]]
    arguments = [
        node.args[place] if place < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(node.target._schema.arguments)
    ]
    shapes = [tuple(value_of(size, sizes) for size in getattr(fake, "shape", ())) for fake in fakes]
    call = Call(shapes, dtype_of(fakes[0].dtype), fx.node.map_arg(arguments, lambda x: x.meta["val"]))
    made = CONVERTERS[name_of(node.target)](call, *fx.node.map_arg(arguments, value))
    results = [*(made if isinstance(made, list | tuple) else [made]), *[None] * len(fakes)]
    for result, shape in zip(results, shapes, strict=False):
        if result is not None and (result.ndim != len(shape) or any(map(differ, result.shape, shape))):
            raise ShapeError(f"these arguments are not supported: they give {result.shape}, and in PyTorch {shape}")
    typed = [y if y is None else cast(y, dtype_of(fake.dtype)) for y, fake in zip(results, fakes, strict=False)]
    return typed if is_several else typed[0]
