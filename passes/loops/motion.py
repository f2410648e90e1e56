"""Moving products out of scans, where one large product does the work of a small one in each step.

- A product of the slices alone, such as ``x @ Wx``, is done before the loop.
- A product that only gets stacked, such as the gradient of ``x``, is done after it.
- The gradient of a weight becomes one contraction over all steps, instead of a sum that is carried.

It runs before loops are pruned, so any value of a body can be had stacked.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import networkx as nx

from staticgraph.ir.graph import AnyGraph, moved
from staticgraph.ir.origin import inheriting
from staticgraph.ir.tensor import Result, Tensor
from staticgraph.ops.broadcast import Broadcast, Sum, SumTo, broadcast
from staticgraph.ops.cast import Cast, Expect, Identity
from staticgraph.ops.einsum import Einsum, einsum
from staticgraph.ops.elementwise import Elementwise, is_function, where
from staticgraph.ops.indexing import CheckIndex, ScatterAdd, Take
from staticgraph.ops.loop import Body, Loop, Port, Results, Role, role_of, transplant, with_bodies
from staticgraph.ops.shaping import Reshape, Transpose, reshape
from staticgraph.ops.slicing import Slice
from staticgraph.passes.rewrites.simplify import splat
from staticgraph.passes.transforms.batching import BATCHING, Batch

STEP = "step"  # The label of the new first axis.
# What may lie between a slice and a product that is done for all steps at once.
_MOVABLE = {Einsum, Elementwise, Cast, CheckIndex, Identity, Broadcast, Take, Expect, Reshape, Transpose, Slice}


class _Scan:
    def __init__(self, node: Tensor, op: Loop) -> None:
        self.node, self.op, self.body = node, op, op.body
        self.operands = dict(zip(op.body.ports, node.inputs, strict=True))
        self.varying = op.body.descendants(port for port in op.body.ports if port.op.varies)

    def outside(self, value: Tensor) -> Tensor:
        """A value that is the same in each step."""
        return transplant([value], self.operands.get)[value]

    def can_map(self, value: Tensor) -> bool:
        return type(value.op) in _MOVABLE and not (isinstance(value.op, Take) and value.inputs[0] in self.varying)

    def on_all_steps(self, value: Tensor, stacked: Callable[[Tensor], Tensor]) -> Tensor:
        varying = [x in self.varying for x in value.inputs]
        operands = [stacked(x) if varies else self.outside(x) for x, varies in zip(value.inputs, varying, strict=True)]
        with inheriting(value.origin):
            result = BATCHING[value.op](value, value.op, Batch(self.op.length, operands, varying))
        assert result is not None
        return result


def _hoist(scan: _Scan) -> Tensor:
    """The loop, with a new slice in place of each product that needs no carry."""
    ahead = scan.body.of_role(Role.SLICE, scan.node.inputs)  # Values that are known for all steps beforehand.
    slices: dict[Tensor, Tensor] = {}
    for value in scan.body.nodes:
        varying = [x for x in value.inputs if x in scan.varying]
        if varying and all(x in ahead for x in varying) and scan.can_map(value):
            ahead[value] = scan.on_all_steps(value, ahead.__getitem__)
            if isinstance(value.op, Einsum):
                slices[value] = Port(Role.SLICE, value.shape, value.dtype)()
    if not slices:
        return scan.node
    inside = transplant([*scan.body.next_carries, *scan.body.collected], slices.get)
    next_carries, collected = (
        map(inside.__getitem__, values) for values in (scan.body.next_carries, scan.body.collected)
    )
    body = Body([*scan.body.ports, *slices.values()], next_carries, collected)
    return replace(scan.op, body=body)(*scan.node.inputs, *(ahead[value] for value in slices))


class _Sink(_Scan):
    """Gives the results of a scan, computed after it where that is better."""

    def __init__(self, node: Tensor, op: Loop) -> None:
        super().__init__(node, op)
        self.results = Results(node)
        self.stackable = {*op.body.collected, *op.body.of_role(Role.SLICE, node.inputs)}
        self.sums = {port: term for port in op.body.carries if (term := self._gradient_term(port)) is not None}
        carried = [
            value for port, value in zip(op.body.carries, op.body.next_carries, strict=True) if port not in self.sums
        ]
        self.in_loop = set().union(*nx.bfs_layers(op.body.digraph.reverse(copy=False), carried))
        self.stacked = functools.cache(self._stacked)

    def _gradient_term(self, carry: Tensor) -> Tensor | None:
        """What each step adds to a carry that only gathers a gradient, from zero. A user's own sum keeps its order."""
        total = self.body.next_carries[self.body.carries.index(carry)]
        if not (is_function(total, "add") and total.origin.backward and total.inputs[0] is carry):
            return None
        if splat(self.operands[carry]) != 0:
            return None
        only_added_to = len(self.body.users(carry)) == 1 and not self.body.users(total) and total.inputs[1] is not carry
        return total.inputs[1] if only_added_to and all(map(self._sums_over_steps, _terms(total.inputs[1]))) else None

    def _sums_over_steps(self, term: Tensor) -> bool:
        if _is_gated(term):
            return self._sums_over_steps(term.inputs[1]) and _source(term.inputs[0]) in self.stackable
        if isinstance(term.op, Reshape | Transpose | Expect):
            return all(map(self._sums_over_steps, _terms(term.inputs[0])))
        return isinstance(term.op, Einsum | SumTo | Sum | ScatterAdd) and self.stackable.issuperset(term.inputs)

    def _summed(self, value: Tensor, gates: tuple[Tensor, ...] = ()) -> Tensor:
        """Over the steps in which all ``gates`` are true."""
        sums = []
        for term in _terms(value):
            with inheriting(term.origin):
                op = term.op
                if _is_gated(term):
                    sums.append(self._summed(term.inputs[1], (*gates, self.stacked(_source(term.inputs[0])))))
                    continue
                if isinstance(op, Reshape | Transpose | Expect):
                    sums.append(op(self._summed(term.inputs[0], gates)))
                    continue
                operands = [functools.reduce(_in_steps, gates, self.stacked(x)) for x in term.inputs]
                if isinstance(op, Einsum):
                    sums.append(einsum(operands[0], (STEP, *op.a), operands[1], (STEP, *op.b), op.out))
                else:
                    sums.append(op(*operands) if isinstance(op, ScatterAdd) else SumTo(term.shape)(*operands))
        return functools.reduce(Tensor.__add__, sums)

    def _stacked(self, value: Tensor) -> Tensor:
        if value not in self.varying:
            return broadcast(self.outside(value), (self.op.length, *value.shape))
        follows = isinstance(value.op, Reshape | Transpose | Broadcast) or (
            isinstance(value.op, Einsum) and value not in self.in_loop
        )
        if follows and self.stackable.issuperset(value.inputs):
            return self.on_all_steps(value, self.stacked)
        return self.results.stacked(value)

    def result(self, index: int) -> Tensor:
        carries = self.body.carries
        if index >= len(carries):
            value = self.body.collected[index - len(carries)]
            return (
                self.node.inputs[self.body.ports.index(value)] if role_of(value) is Role.SLICE else self.stacked(value)
            )
        if carries[index] not in self.sums:
            return self.results.last(carries[index])
        return self._summed(self.sums[carries[index]])


def _source(x: Tensor) -> Tensor:
    return x.inputs[0] if isinstance(x.op, Broadcast) else x


def _is_gated(term: Tensor) -> bool:
    """Whether each step takes it whole or not at all."""
    return is_function(term, "where") and not _source(term.inputs[0]).ndim and splat(term.inputs[2]) == 0


def _in_steps(x: Tensor, gate: Tensor) -> Tensor:
    return where(reshape(gate, (*gate.shape, *(1,) * (x.ndim - 1))), x, 0)


def _terms(value: Tensor) -> list[Tensor]:
    terms, pending = [], [value]
    while pending:
        value = pending.pop()
        if is_function(value, "add") and value.origin.backward:
            pending += value.inputs
        else:
            terms.append(value)
    return terms


def move_products(graph: AnyGraph) -> AnyGraph:
    if not any(isinstance(node.op, Loop) for node in graph.nodes):
        return graph
    sinks: dict[Tensor, _Sink] = {}

    def build(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if isinstance(old.op, Result) and inputs[0] in sinks:
            return sinks[inputs[0]].result(old.op.index)
        op = with_bodies(old, move_products)
        if not isinstance(op, Loop):
            return moved(old, inputs)
        node = op(*inputs)
        if not op.limited:  # One that is pays only for the steps that it takes.
            node = _hoist(_Scan(node, op))
            assert isinstance(node.op, Loop)
            sinks[node] = _Sink(node, node.op)
        return node

    return graph.rebuild(build)
