"""Reverse-mode differentiation: one walk back through the graph, which adds more graph."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np

from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.ir.graph import Graph
from staticgraph.ir.origin import inheriting
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import StopGradient, expect
from staticgraph.ops.leaves import Constant, as_tensor
from staticgraph.ops.shaping import Concat, Pad, resized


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
        if x.dtype.kind != "f":
            raise DTypeError(f"grad: got {x!r} among xs, expected floats; only they have gradients")
    if isinstance(ys, Tensor) and grad_outputs is not None and not _is_list_of_seeds(grad_outputs):
        grad_outputs = [grad_outputs]
    arriving: dict[Tensor, list[Tensor]] = {}
    for y, seed in _seeds(outputs, grad_outputs):
        arriving.setdefault(y, []).append(seed)

    nodes = Graph(arriving).nodes
    wanted = set(targets)
    dependent = set(wanted)
    for node in nodes:
        if node.dtype.kind == "f" and not isinstance(node.op, StopGradient) and not dependent.isdisjoint(node.inputs):
            dependent.add(node)
    results: dict[Tensor, Tensor] = {}
    for node in reversed(nodes):
        if node not in dependent or node not in arriving:
            continue
        with inheriting(node.origin._replace(backward=True, composite=node.origin.composite or node.op.name)):
            gy = _total(arriving.pop(node))
            if node in wanted:
                results[node] = gy
            if dependent.isdisjoint(node.inputs):
                continue
            for x, gx in zip(node.inputs, node.op.gradient(gy, node, *node.inputs), strict=True):
                if gx is not None and x in dependent:
                    _arrive(arriving.setdefault(x, []), _fitted(gx, x, f"{node.op.name}: the gradient"))
    return results.get(xs) if isinstance(xs, Tensor) else [results.get(x) for x in targets]


def _tensors(value: Any, name: str) -> list[Tensor]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, Tensor) else [value]
    for item in items:
        if not isinstance(item, Tensor):
            raise DTypeError(f"grad: got {type(item).__name__} in {name}, expected tensors")
    return items


def _is_list_of_seeds(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 1 and not isinstance(value[0], list)


def _seeds(outputs: list[Tensor], given: Any) -> list[tuple[Tensor, Tensor]]:
    seeds = [full(y.shape, 1, y.dtype) for y in outputs] if given is None else given
    if not isinstance(seeds, list | tuple):
        seeds = [seeds]
    if len(seeds) != len(outputs):
        raise ArgumentError(f"grad: got {len(seeds)} grad_outputs, expected {len(outputs)}, one for each output")
    pairs = []
    for y, seed in zip(outputs, seeds, strict=True):
        if seed is not None and y.dtype.kind == "f":
            tensor = as_tensor(seed, "grad", y.dtype)
            tensor = broadcast(tensor, y.shape) if isinstance(seed, int | float | np.generic) else tensor
            pairs.append((y, _fitted(tensor, y, "grad: an entry of grad_outputs")))
    return pairs


def _fitted(gradient: Tensor, x: Tensor, what: str) -> Tensor:
    if gradient.dtype != x.dtype:
        raise DTypeError(f"{what} has dtype {gradient.dtype}, expected {x.dtype}")
    return expect(gradient, x.shape, what)


def _arrive(parts: list[Tensor], gradient: Tensor) -> None:
    """Add at once, so that a shared weight never has many gradients alive. Those of slices wait to be joined."""
    if parts and not isinstance(gradient.op, Pad) and not isinstance(parts[-1].op, Pad):
        gradient = parts.pop() + gradient
    parts.append(gradient)


def _total(parts: list[Tensor]) -> Tensor:
    return functools.reduce(Tensor.__add__, _joined(parts))


def _joined(parts: list[Tensor]) -> list[Tensor]:
    """Join the gradients of slices that tile an axis, instead of padding each with zeros and adding them."""
    pieces: dict[tuple[int, Any], Tensor] = {}
    for part in parts:
        if isinstance(part.op, Pad) and set(part.op.steps) == {1} and _is_zero(part.inputs[1]):
            cut = [axis for axis, size in enumerate(part.inputs[0].shape) if size != part.shape[axis]]
            if len(cut) == 1 and part.op.starts == resized((0,) * part.ndim, cut[0], part.op.starts[cut[0]]):
                pieces[cut[0], part.op.starts[cut[0]]] = part
    for axis in range(parts[0].ndim if len(pieces) > 1 else 0):
        run: list[Tensor] = []
        end: Any = 0
        while (axis, end) in pieces:
            run.append(pieces.pop((axis, end)))
            end += run[-1].inputs[0].shape[axis]
        if run and end == parts[0].shape[axis]:
            unused, rest = set(run), []
            for part in parts:
                if part in unused:
                    unused.remove(part)
                else:
                    rest.append(part)
            return [Concat(axis)(*(piece.inputs[0] for piece in run)), *rest]
    return parts


def _is_zero(fill: Tensor) -> bool:
    return isinstance(fill.op, Constant) and not any(fill.op.data)
