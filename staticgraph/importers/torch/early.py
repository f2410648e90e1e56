"""Values that shapes depend on, which eager PyTorch computes before a call.

A plan needs its shapes beforehand. So a mask may select rows only if it follows from the function's inputs by plain
operators, as a fixed mask of labelled nodes does, and not from weights that are being trained.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from staticgraph.importers.torch.places import DEPENDS_ON_DATA, refusal
from staticgraph.importers.torch.sizes import Sizes, value_of
from staticgraph.importers.torch.tape import Node, Own, Tape, mapped, nodes_behind

_OWN: dict[Own, Any] = {
    Own.CONSTANT: lambda tensor: tensor,
    Own.STOP_GRADIENT: lambda x: x,
    Own.RESULT: lambda several, index: several[index],
    Own.NONZERO: torch.nonzero,
}


class Early:
    def __init__(self, tape: Tape, wanted: Sequence[Node], inputs: Sequence[Any]) -> None:
        self._nodes = nodes_behind(wanted, {})
        for node in wanted:
            if not all(_is_plain(own, inputs) for own in nodes_behind([node], {})):
                raise refusal(node.origin, DEPENDS_ON_DATA)

    def __call__(self, inputs: Sequence[Any], sizes: dict[Any, Any]) -> dict[Node, Any]:
        """It adds the size of each selection to ``sizes``."""
        values: dict[Node, Any] = {}
        for node in self._nodes:
            values[node] = inputs[node.args[0]] if node.op is Own.INPUT else _compute(node, values, sizes)
            if node.op is Own.NONZERO and isinstance(count := node.layout.shape[0], torch.SymInt):
                sizes.setdefault(count.node.expr, len(values[node]))
            if node.op is Own.NONZERO and not len(values[node]):
                raise refusal(node.origin, "the mask selects nothing")
        return values


def _is_plain(node: Node, inputs: Sequence[Any]) -> bool:
    if node.op is Own.INPUT:
        return not getattr(inputs[node.args[0]], "requires_grad", False)
    if isinstance(node.op, Own):
        return node.op in _OWN
    return node.op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in node.op.tags


def _compute(node: Node, values: dict[Node, Any], sizes: Sizes) -> Any:
    args = mapped(lambda x: values[x] if isinstance(x, Node) else value_of(x, sizes), node.args)
    if isinstance(node.op, Own):
        return _OWN[node.op](*args)
    if node.op is torch.ops.aten.view.default:
        return args[0].reshape(args[1])
    schema = node.op._schema.arguments
    named = {argument.name: x for argument, x in zip(schema, args, strict=True) if argument.kwarg_only}
    result = node.op(*args[: len(args) - len(named)], **named)
    return result if isinstance(node.layout, list) else result.to(node.layout.dtype)
