"""Mapping a function over an axis: it is traced for one example, and each node is then given a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import networkx as nx

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.graph import Older, moved, nodes_behind
from staticgraph.ir.origin import inheriting
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Result, Several, Tensor
from staticgraph.ir.tree import filled, leaves, spelled
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import Identity, expect
from staticgraph.ops.leaves import Iota, as_tensor
from staticgraph.ops.loop import Draft, Loop, Port, Role, role_of
from staticgraph.ops.random import in_step
from staticgraph.ops.shaping import move_axis
from staticgraph.passes.transforms.batching import BATCHING, Batch

Picker = Callable[[int], Tensor]  # From the number of a result to that result, with the batch in front.


def vmap(function: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
    """``function`` of tensors or trees, mapped over an axis. Its results get that axis in front.

    ``in_axes`` is the axis, or ``None`` to share an argument, or a tuple with one of those for each argument.
    ``sg.grad`` inside gives a gradient for each example, and each example draws its own random values.

    Most operators take the whole batch at once. A ``CustomOp``, and a ``while_loop`` or ``cond`` that goes its own way
    for each example, run one example after the other. Batch normalization that updates its running statistics is
    refused.

    >>> W = sg.constant([1.0, 2.0])
    >>> run(sg.vmap(lambda x: sg.grad(F.sum(W * x) ** 2, W))(np.float32([[1, 0], [0, 1]])))
    [[2.0, 0.0], [0.0, 4.0]]
    """

    @functools.wraps(function)
    def mapped(*arguments: Any) -> Any:
        older, whole = Older(), dict[Tensor, Tensor]()
        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(arguments)
        if len(axes) != len(arguments):
            raise ArgumentError(f"vmap: got {len(axes)} in_axes, expected one for each of {len(arguments)} arguments")
        examples = [
            _example(f"argument {place}", *pair, whole) for place, pair in enumerate(zip(arguments, axes, strict=True))
        ]
        if not whole:
            raise ArgumentError("vmap: got no argument to map over, expected an axis for at least one")
        size, number = next(iter(whole.values())).shape[0], Port(Role.SLICE, (), INT64)()
        whole[number] = Iota((size,), INT64)()
        with in_step(number):
            returned = function(*examples)
        outputs = [as_tensor(leaf, "vmap") for _, leaf in leaves(returned)]
        values = _Batched(size, whole, nodes_behind(*outputs, known=older))
        # A fresh tensor, since F.as_strided must not see through it.
        return filled(returned, (Identity()(values.with_batch(y)) for y in outputs))

    return mapped


def _example(name: str, tree: Any, axis: Any, whole: dict[Tensor, Tensor]) -> Any:
    """The tree with a placeholder for one example of each tensor. ``whole`` learns what each stands for."""
    if axis is None:
        return tree
    if not isinstance(axis, int):
        raise ArgumentError(f"vmap: got {axis!r} as the axis of {name}, expected an int or None")
    ports = []
    for path, leaf in leaves(tree):
        x, what = as_tensor(leaf, "vmap"), f"vmap: {spelled(name, path)}"
        if not -x.ndim <= axis < x.ndim:
            raise ShapeError(f"{what} has shape {x.shape}, expected one with an axis {axis}")
        x = move_axis(x, axis % x.ndim, 0)
        size = next(iter(whole.values()), x).shape[0]
        ports.append(Port(Role.SLICE, x.shape[1:], x.dtype)())
        whole[ports[-1]] = expect(x, (size, *x.shape[1:]), f"{what}, with its mapped axis first,")
    return filled(tree, iter(ports))


class _Batched:
    """Some nodes again. Those that follow from a ``mapped`` one have the batch in front, and the others do not."""

    def __init__(
        self,
        size: Dim,
        mapped: Mapping[Tensor, Tensor],
        nodes: Iterable[Tensor],
        shared: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self.size, self.mapped, self.shared = size, dict(mapped), dict(shared or {})
        self._pickers: dict[Tensor, Picker] = {}
        for node in nodes:
            with inheriting(node.origin):
                self._add(node)

    def value(self, node: Tensor) -> Tensor:
        return self.mapped[node] if node in self.mapped else self.shared.get(node, node)

    def with_batch(self, node: Tensor) -> Tensor:
        return self.mapped[node] if node in self.mapped else broadcast(self.value(node), (self.size, *node.shape))

    def _add(self, node: Tensor) -> None:
        op = node.op
        if isinstance(op, Result) and node.inputs[0] in self._pickers:
            self.mapped[node] = self._pickers[node.inputs[0]](op.index)
            return
        batch = Batch(self.size, [self.value(x) for x in node.inputs], [x in self.mapped for x in node.inputs])
        if not any(batch.mapped):
            if any(x in self.shared for x in node.inputs):
                self.shared[node] = moved(node, tuple(batch.operands))
        elif op.why_not_in_a_loop is not None:
            raise ArgumentError(f"vmap: {op.why_not_in_a_loop} ({node.origin}), which cannot happen for each example")
        elif isinstance(op, Several):
            self._pickers[node] = (_batched_loop(op, batch) if isinstance(op, Loop) else None) or _one_by_one(
                node, batch
            )
        else:
            result = BATCHING[op](node, op, batch) if op in BATCHING else None
            self.mapped[node] = _one_by_one(node, batch)(0) if result is None else result


def _one_by_one(node: Tensor, batch: Batch) -> Picker:
    """A scan over the examples."""
    draft = Draft(batch.size)
    pairs = zip(batch.operands, batch.mapped, strict=True)
    inside = moved(node, tuple(draft.slice(x) if is_mapped else draft.capture(x) for x, is_mapped in pairs))
    count = node.op.result_count if isinstance(node.op, Several) else None
    values = [inside] if count is None else [Result(index)(inside) for index in range(count)]
    results = draft.finish({value: value for value in values})
    return lambda index: results.stacked(values[index])


def _batched_loop(op: Loop, batch: Batch) -> Picker | None:
    """One loop whose body takes the whole batch; None if the examples may take different numbers of steps."""
    body, draft = op.body, Draft(op.length, op.reverse, op.limited)
    sources = [port for port, is_mapped in zip(body.ports, batch.mapped, strict=True) if is_mapped]
    varying = set().union(*nx.bfs_layers(body.flow(), sources))
    if op.limited and body.carries[0] in varying:
        return None
    ports = {}
    for port, own, whole in zip(body.ports, batch.operands, batch.all(), strict=True):
        operand = whole if port in varying else own
        if role_of(port) is Role.SLICE:
            ports[port] = draft.slice(move_axis(operand, 0, 1) if port in varying else operand)
        else:
            ports[port] = draft.carry(operand) if role_of(port) is Role.CARRY else draft.capture(operand)
    mapped = {port: new for port, new in ports.items() if port in varying}
    step = _Batched(batch.size, mapped, body.nodes, {port: new for port, new in ports.items() if port not in varying})
    for port, value in zip(body.carries, body.next_carries, strict=True):
        draft.next[ports[port]] = step.with_batch(value) if port in varying else step.value(value)
    results = draft.finish({value: step.value(value) for value in body.collected})

    def pick(index: int) -> Tensor:
        value = (body.carries + body.collected)[index]
        y = results.last(ports[value]) if index < len(body.carries) else results.stacked(step.value(value))
        if value not in step.mapped:
            return broadcast(y, (batch.size, *y.shape))
        return y if index < len(body.carries) else move_axis(y, 1, 0)

    return pick
