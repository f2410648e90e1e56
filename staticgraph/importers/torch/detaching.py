"""Decomposing a graph forgets ``detach`` and ``no_grad``, so they first become an operator of their own."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.places import origin_of

_LIBRARY = torch.library.Library("staticgraph", "FRAGMENT")
_LIBRARY.define("stop_gradient(Tensor x) -> Tensor")
_LIBRARY.impl("stop_gradient", torch.clone, "CPU")  # PyTorch folds small constants while it traces.
torch.library.register_fake("staticgraph::stop_gradient", torch.empty_like, lib=_LIBRARY)


def _aliased(node: fx.Node, written: bool) -> Iterator[fx.Node]:
    """The operands that a node writes to, or also those that it gives a view of."""
    if node.target is operator.getitem and not written:
        yield from node.all_input_nodes
    for place, argument in enumerate(node.target._schema.arguments if hasattr(node.target, "_schema") else ()):
        if argument.alias_info is not None and (argument.alias_info.is_write or not written):
            value = node.args[place] if place < len(node.args) else node.kwargs.get(argument.name)
            yield from (x for x in (value if isinstance(value, list) else [value]) if isinstance(x, fx.Node))


def _written(graph: fx.Graph) -> set[fx.Node]:
    """What is changed in place, directly or through a view."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        found.update(_aliased(node, written=node not in found))
    return found


def _body(module: fx.GraphModule, node: fx.Node) -> tuple[fx.GraphModule, dict[fx.Node, object]] | None:
    """That of a ``with`` block, and what its placeholders stand for."""
    for place, argument in enumerate(node.args if isinstance(node.target, torch._ops.HigherOrderOperator) else ()):
        if isinstance(argument, fx.Node) and argument.op == "get_attr":
            body = getattr(module, str(argument.target))
            return body, dict(zip(body.graph.find_nodes(op="placeholder"), node.args[place + 1 :], strict=False))
    return None


def mark_stopped_gradients(module: fx.GraphModule, buffers: set[Any]) -> None:
    graph, stopped, written = module.graph, set[fx.Node](), _written(module.graph)
    for node in list(graph.nodes):
        is_off = node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]
        if (found := _body(module, node)) is not None:
            body, operands = found
            free = {port for port, x in operands.items() if x in stopped or x in buffers}
            mark_stopped_gradients(body, free)
            for port in _written(body.graph).intersection(operands) - free if is_off else ():
                raise ArgumentError(
                    f"{origin_of(next(iter(port.users)))}: a weight or an activation is changed in place under "
                    "no_grad; change weights between steps, and give an activation a new tensor"
                )
        sources = list(_aliased(node, written=False))
        buffers.update([node] * any(x in buffers for x in sources))
        stays = node.target is operator.getitem or node in written or any(_aliased(node, written=True))
        is_detach = node.target in (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)
        if is_off or is_detach or (stays and stopped.intersection(sources)):
            stopped.add(node)
        for x in stopped.intersection(node.all_input_nodes).difference(sources if node in stopped else ()):
            if isinstance(value := x.meta.get("val"), torch.Tensor) and value.is_floating_point():
                with graph.inserting_before(node):
                    stop = graph.call_function(torch.ops.staticgraph.stop_gradient.default, (x,))
                stop.meta = dict(x.meta)
                node.replace_input_with(x, stop)
    module.recompile()
