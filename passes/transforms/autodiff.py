"""Reverse-mode differentiation: one walk back through the graph, which adds more graph."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, overload

import numpy as np

from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.graph import Graph, nodes_behind
from staticgraph.ir.origin import inheriting
from staticgraph.ir.tensor import Gate, Kind, Op, Result, Several, Tensor
from staticgraph.ops.broadcast import Broadcast, broadcast, full
from staticgraph.ops.cast import Again, expect
from staticgraph.ops.leaves import as_tensor
from staticgraph.ops.patchwork import is_zero_padding, sum_of_padded
from staticgraph.passes.rewrites.attention import as_attention


@overload
def grad(ys: Tensor | Iterable[Tensor], xs: Tensor, grad_outputs: Any = None) -> Tensor | None: ...
@overload
def grad(ys: Tensor | Iterable[Tensor], xs: Sequence[Tensor], grad_outputs: Any = None) -> list[Tensor | None]: ...
def grad(ys: Any, xs: Any, grad_outputs: Any = None) -> Tensor | list[Tensor | None] | None:
    """The gradients of ``ys`` with respect to ``xs``, as more graph.

    ``grad_outputs`` seeds each of ``ys``: with ones by default, and with nothing where an entry is ``None``.
    An ``x`` that no seeded output depends on gives ``None``.

    >>> x = sg.input("x", ("batch",))
    >>> slope = sg.grad(x**3, x)
    >>> sg.compile([x], [slope, sg.grad(slope, x)], backend="numpy")([1.0, 2.0])
    [array([ 3., 12.], dtype=float32), array([ 6., 12.], dtype=float32)]
    """
    outputs, targets = _tensors(ys, "ys"), _tensors(xs, "xs")
    for x in targets:
        if not is_float(x.dtype):
            raise DTypeError(f"grad: got {x!r} among xs, expected floats; only they have gradients")
    if isinstance(ys, Tensor) and grad_outputs is not None and not _is_list_of_seeds(grad_outputs):
        grad_outputs = [grad_outputs]
    gradients = pull_back(seeded(outputs, grad_outputs), targets)
    firsts: dict[Tensor, int] = {}
    for place, (x, gradient) in enumerate(zip(targets, gradients, strict=True)):
        if gradient is not None and firsts.setdefault(x, place) != place:
            gradients[place] = Again()(gradient)
    return gradients[0] if isinstance(xs, Tensor) else gradients


def pull_back(
    seeds: Sequence[tuple[Tensor, Tensor]], targets: Sequence[Tensor], gate: Gate | None = None
) -> list[Tensor | None]:
    """The gradient of each target, given pairs of an output and its gradient."""
    graph, wanted = Graph(y for y, _ in seeds), set(targets)
    dependent = graph.descendants(targets, through=lambda node: node.op.passes_gradients(node))
    first_view = _first_views(graph, wanted) if gate is None else {}  # Equal views may lie behind different gates.
    arriving: dict[Tensor, list[Tensor]] = defaultdict(list)
    of_results: dict[Tensor, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    found: dict[Tensor, Tensor] = {}
    stands_for: dict[Tensor, Tensor] = {}  # For the nodes of stand-ins, that of the graph.
    for y, seed in seeds:
        arriving[y].append(seed)

    def operand_gradients(node: Tensor) -> Sequence[Tensor | None]:
        needed = [x in dependent for x in node.inputs]
        if isinstance(node.op, Several):
            gys = {index: _total(parts) for index, parts in sorted(of_results.pop(node).items())}
            return node.op.gradients(gys, node, needed, pull_back)
        gy = _total(arriving.pop(node))
        if node in wanted:
            found[node] = gy
        if not any(needed):
            return [None] * len(needed)
        if isinstance(node.op, Result):
            of_results[node.inputs[0]][node.op.index].append(gy)
            return [None]
        return node.op.gradient(gy, node, *node.inputs)

    def walk_instead(node: Tensor, stand_in: Tensor) -> None:
        for new in nodes_behind(stand_in, known=graph.digraph):
            stands_for.setdefault(new, stands_for.get(node, node))
            if new.op.passes_gradients(new) and not dependent.isdisjoint(new.inputs):
                dependent.add(new)
                pending.append(new)
        arriving[stand_in].append(gy := _total(arriving.pop(node)))
        if node in wanted:
            found[node] = gy

    pending = list(graph.nodes)
    while pending:
        node = pending.pop()
        if node not in dependent or (node not in arriving and node not in of_results):
            continue
        with inheriting(node.origin._replace(composite=node.origin.composite or node.op.name)):
            stand_in = _stand_in(node, graph, wanted)
        if stand_in is not None:
            walk_instead(node, stand_in)
            continue
        with inheriting(node.origin._replace(backward=True, composite=node.origin.composite or node.op.name)):
            for x, gx in zip(node.inputs, operand_gradients(node), strict=True):
                if gx is not None and x in dependent:
                    gradient = _fitted(gx, x, f"{node.op.name}: the gradient")
                    if gate is not None and x in graph.digraph:
                        gradient = gate(stands_for.get(node, node), x, gradient)
                    _arrive(arriving[first_view.get(x, x)], gradient)
    return [found.get(x) for x in targets]


def _stand_in(node: Tensor, graph: Graph, wanted: Collection[Tensor]) -> Tensor | None:
    """The same value in a better form to differentiate. Written-out attention would keep its scores."""
    if not node.op.has_own_gradient:
        return node.op.expand(*node.inputs)
    return as_attention(node, graph, wanted) if node in graph.digraph else None


def _first_views(graph: Graph, wanted: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """The first of each set of equal views. A loop that slices ``x.T`` builds one in each step."""
    by_meaning: dict[tuple[Op, Tensor], Tensor] = {}
    first: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if node.op.kind is Kind.VIEW and node not in wanted:
            (x,) = node.inputs
            # The uses of a broadcast stay apart, since its gradient is smallest once it has been summed.
            first[node] = (
                node if isinstance(node.op, Broadcast) else by_meaning.setdefault((node.op, first.get(x, x)), node)
            )
    return first


def _tensors(value: Any, name: str) -> list[Tensor]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, Tensor) else [value]
    for item in items:
        if not isinstance(item, Tensor):
            raise DTypeError(f"grad: got {type(item).__name__} in {name}, expected tensors")
    return items


def _is_list_of_seeds(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 1 and not isinstance(value[0], list)


def seeded(
    outputs: list[Tensor], given: Any, name: str = "grad", what: str = "an entry of grad_outputs"
) -> list[tuple[Tensor, Tensor]]:
    seeds = [full(y.shape, 1, y.dtype) for y in outputs] if given is None else given
    if not isinstance(seeds, list | tuple):
        seeds = [seeds]
    if len(seeds) != len(outputs):
        raise ArgumentError(f"grad: got {len(seeds)} grad_outputs, expected {len(outputs)}, one for each output")
    pairs = []
    for y, seed in zip(outputs, seeds, strict=True):
        if seed is not None and is_float(y.dtype):
            tensor = as_tensor(seed, name, y.dtype)
            tensor = broadcast(tensor, y.shape) if isinstance(seed, int | float | np.generic) else tensor
            pairs.append((y, _fitted(tensor, y, f"{name}: {what}")))
    return pairs


def _fitted(gradient: Tensor, x: Tensor, what: str) -> Tensor:
    if gradient.dtype != x.dtype:
        raise DTypeError(f"{what} has dtype {gradient.dtype}, expected {x.dtype}")
    return expect(gradient, x.shape, what)


def _arrive(parts: list[Tensor], gradient: Tensor) -> None:
    """Add at once, so that a shared weight never has many gradients alive. Those of slices wait to be joined."""
    if is_zero_padding(gradient):
        parts.append(gradient)
    elif parts and not is_zero_padding(parts[0]):
        parts[0] = parts[0] + gradient
    else:
        parts.insert(0, gradient)


def _total(parts: list[Tensor]) -> Tensor:
    padded = [part for part in parts if is_zero_padding(part)]
    whole = [part for part in parts if not is_zero_padding(part)]
    return functools.reduce(Tensor.__add__, [*whole, sum_of_padded(padded)] if padded else whole)
