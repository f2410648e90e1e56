"""The one operator behind ``sg.scan``, ``sg.while_loop`` and ``sg.cond``."""

from __future__ import annotations

import enum
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import networkx as nx
import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import BOOL, Array, DType
from staticgraph.ir.graph import Graph, evaluate, moved, nodes_behind
from staticgraph.ir.origin import inheriting
from staticgraph.ir.sizes import Dim, Shape, below
from staticgraph.ir.tensor import Kind, Op, PullBack, Result, Several, Spec, Tensor
from staticgraph.ops.broadcast import Broadcast, full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import where
from staticgraph.ops.shaping import Reshape, Transpose, ints

Item = TypeVar("Item")


class Role(enum.Enum):
    CARRY = enum.auto()
    SLICE = enum.auto()  # One row of an operand.
    CAPTURE = enum.auto()  # A whole operand, the same in each step.
    COLLECT = enum.auto()  # One row of a result.


@dataclass(frozen=True)
class Port(Op):
    """Where a body meets the graph around it."""

    kind = Kind.LEAF
    role: Role
    shape: Shape
    dtype: DType

    @property
    def name(self) -> str:
        return self.role.name.lower()

    @property
    def varies(self) -> bool:
        return self.role is not Role.CAPTURE

    def infer(self) -> Spec:
        return Spec(self.shape, self.dtype)


class Body(Graph):
    """One step, from its ports to the next carries and to the values that the loop can stack."""

    def __init__(self, ports: Iterable[Tensor], next_carries: Iterable[Tensor], collected: Iterable[Tensor]) -> None:
        self.ports, self.next_carries, self.collected = tuple(ports), tuple(next_carries), tuple(collected)
        super().__init__([*self.ports, *self.next_carries, *self.collected])

    def with_outputs(self, outputs: Iterable[Tensor]) -> Self:
        tensors, ports, carries = list(outputs), len(self.ports), len(self.next_carries)
        return type(self)(tensors[:ports], tensors[ports : ports + carries], tensors[ports + carries :])

    @property
    def carries(self) -> tuple[Tensor, ...]:
        return self.ports[: len(self.next_carries)]

    def of_role(self, role: Role, items: Sequence[Item]) -> dict[Tensor, Item]:
        """The ports of that role, each with its item, such as its operand."""
        return {port: item for port, item in zip(self.ports, items, strict=True) if role_of(port) is role}

    def flow(self) -> nx.DiGraph[Tensor]:
        """Its networkx view, with an edge from each next carry back to its port."""
        flow = self.digraph.copy()
        flow.add_edges_from(zip(self.next_carries, self.carries, strict=True))
        return flow


def role_of(node: Tensor) -> Role | None:
    return node.op.role if isinstance(node.op, Port) else None


@dataclass(frozen=True)
class Loop(Several):
    """Runs ``body`` once for each of ``length`` rows. It has an operand for each port, the carries first.

    Its results are the last carries, and then each collected value, stacked. While a graph is built, every node of
    the body is collected, so a gradient can ask for any of them. Those that nobody asks for are pruned.

    If it is ``limited``, the first carry is the number of steps to take, which the body may lower. The rows of the
    steps that are not taken hold anything, and only loops with the same limit read them.
    """

    kind = Kind.HEAVY
    body: Body
    length: Dim
    reverse: bool = False
    limited: bool = False

    @property
    def name(self) -> str:
        return "scan" if not self.limited else "cond" if self.length == 1 else "while_loop"

    @property
    def steps(self) -> int:
        """The length, for code that runs after sizes are bound."""
        return ints((self.length,))[0]

    @functools.cached_property
    def is_fixed(self) -> bool:
        return False  # Its body may hold some.

    def infer(self, *operands: Tensor) -> Spec:
        if below(self.length, 0):
            raise ShapeError(f"{self.name}: got {self.length} steps, expected at least 0")
        return super().infer()

    @property
    def result_count(self) -> int:
        return len(self.body.carries) + len(self.body.collected)

    def result(self, index: int, node: Tensor) -> Spec:
        carries = self.body.carries
        if index < len(carries):
            return Spec(carries[index].shape, carries[index].dtype)
        value = self.body.collected[index - len(carries)]
        return Spec((self.length, *value.shape), value.dtype)

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return node

    def reference(self, *operands: Array) -> list[Array]:  # type: ignore[override]
        body, step = self.body, 0
        carries = list(operands[: len(body.carries)])
        stacks = [np.zeros((self.steps, *value.dims), value.dtype) for value in body.collected]
        slices, captured = body.of_role(Role.SLICE, operands), body.of_role(Role.CAPTURE, operands)
        while step < (steps := int(carries[0] if self.limited else self.length)):
            row = steps - 1 - step if self.reverse else step
            ports = dict(zip(body.carries, carries, strict=True)) | {p: x[row, ...] for p, x in slices.items()}
            values = evaluate(body, ports | captured)
            carries = [values[value] for value in body.next_carries]
            for stack, value in zip(stacks, body.collected, strict=True):
                stack[row] = values[value]
            step += 1
        return carries + stacks

    def gradients(
        self, gys: Mapping[int, Tensor], node: Tensor, wanted: Sequence[bool], pull_back: PullBack
    ) -> list[Tensor | None]:
        """The same loop the other way round, over values that this one has stacked."""
        body, forward = self.body, Results(node)
        values = body.carries + body.collected
        active = _between(
            body, [p for p, want in zip(body.ports, wanted, strict=True) if want], [values[i] for i in gys]
        )
        draft = Draft(self.length, not self.reverse, self.limited)
        if self.limited:
            draft.carry(forward.last(body.carries[0]))
        seeds = [(values[index], draft.slice(gy)) for index, gy in gys.items() if index >= len(body.carries)]
        carried: dict[Tensor, Tensor] = {}  # The backward carry for each forward carry or capture.
        for index, (port, value) in enumerate(zip(body.carries, body.next_carries, strict=True)):
            if port in active:
                carried[port] = draft.carry(gys[index] if index in gys else full(port.shape, 0, port.dtype))
                seeds.append((value, carried[port]))

        ports, of_rows = [port for port in body.ports if port in active], {}
        liveness = _Liveness(body, active, gys, draft)
        gate = liveness.gate if any(liveness.may_lack(node) for node in active if node.inputs) else None
        for port, gradient in zip(ports, pull_back(seeds, ports, gate), strict=True):
            if role_of(port) is Role.CARRY:
                draft.next[carried[port]] = full(port.shape, 0, port.dtype) if gradient is None else gradient
            elif gradient is not None and role_of(port) is Role.SLICE:
                of_rows[port] = gradient
            elif gradient is not None:
                carried[port] = total = draft.carry(full(port.shape, 0, widen(gradient).dtype))
                draft.next[total] = total + widen(gradient)

        outputs = [*draft.next.values(), *of_rows.values()]
        inside = transplant(outputs, _Residuals(node, draft, outputs).port_for)
        backward = draft.finish(inside)
        gradients = {port: cast(backward.last(carry), port.dtype) for port, carry in carried.items()}
        gradients |= {port: backward.stacked(inside[gradient]) for port, gradient in of_rows.items()}
        return [gradients.get(port) for port in body.ports]


def _between(body: Body, sources: Sequence[Tensor], sinks: Sequence[Tensor]) -> set[Tensor]:
    """The nodes through which a gradient of ``sinks`` reaches ``sources``, over any number of steps."""
    flow = body.flow()
    flow.remove_nodes_from([node for node in body.nodes if not node.op.passes_gradients(node)])
    after = set().union(*nx.bfs_layers(flow, [node for node in sources if node in flow]))
    return after & set().union(*nx.bfs_layers(flow.reverse(copy=False), [node for node in sinks if node in flow]))


class _Liveness:
    """In which steps the nodes of a body have a gradient at all.

    A last carry that nothing uses has none, and zeros in its place would turn an infinite slope into NaN. So the
    backward loop carries a flag for each carry that may lack one, and drops what comes from such carries alone.
    """

    def __init__(self, body: Body, active: set[Tensor], seeded: Collection[int], draft: Draft) -> None:
        values, count = body.next_carries + body.collected, len(body.carries)
        carries = [index for index in range(count) if body.carries[index] in active]
        stacks = {index for index in seeded if index >= count}
        # For each node, the results whose gradients reach it within one step.
        self.sources: dict[Tensor, frozenset[int]] = defaultdict(frozenset)
        for index in (*carries, *stacks):
            self.sources[values[index]] |= {index}
        for node in reversed(body.nodes):
            for x in node.inputs if node in active else ():
                self.sources[x] |= self.sources[node]
        always = set(seeded)
        while lost := {index for index in always - stacks if always.isdisjoint(self.sources[body.carries[index]])}:
            always -= lost
        self.flags = {index: draft.carry(full((), index in seeded, BOOL)) for index in carries if index not in always}
        for index, flag in self.flags.items():
            is_live = self._is_live(body.carries[index])
            draft.next[flag] = full((), True, BOOL) if is_live is None else is_live

    def may_lack(self, node: Tensor) -> bool:
        return self.flags.keys() >= self.sources[node]

    def _is_live(self, node: Tensor) -> Tensor | None:
        """None if it is in every step."""
        flags = (self.flags[index] for index in sorted(self.sources[node]))
        return functools.reduce(operator.or_, flags, full((), False, BOOL)) if self.may_lack(node) else None

    def gate(self, node: Tensor, x: Tensor, gradient: Tensor) -> Tensor:
        """One selection, where the gradient joins others or leaves the body, serves all the nodes before it."""
        if (x.inputs and self.sources[x] == self.sources[node]) or (is_live := self._is_live(node)) is None:
            return gradient
        return where(is_live, gradient, 0)


class Results:
    """The results of a loop's node, by the nodes of its body."""

    def __init__(self, node: Tensor) -> None:
        assert isinstance(node.op, Loop)
        self.node, self.body = node, node.op.body
        self._places = {value: place for place, value in enumerate(self.body.collected, len(self.body.carries))}

    def last(self, carry: Tensor) -> Tensor:
        return Result(self.body.carries.index(carry))(self.node)

    def stacked(self, value: Tensor) -> Tensor:
        if role_of(value) is Role.SLICE:
            return self.node.inputs[self.body.ports.index(value)]
        return Result(self._places[value])(self.node)


class Draft:
    """A loop that is being built. ``next`` has the next value of each carry, which at first is the carry itself."""

    def __init__(self, length: Dim, reverse: bool = False, limited: bool = False) -> None:
        self.length, self.reverse, self.limited = length, reverse, limited
        self.next: dict[Tensor, Tensor] = {}
        self.operands: dict[Tensor, Tensor] = {}  # By port.
        self._shared: dict[tuple[Role, Tensor], Tensor] = {}

    def carry(self, start: Tensor) -> Tensor:
        port = Port(Role.CARRY, start.shape, start.dtype)()
        self.operands[port], self.next[port] = start, port
        return port

    def slice(self, rows: Tensor) -> Tensor:
        return self._port(Role.SLICE, rows, rows.shape[1:])

    def capture(self, outer: Tensor) -> Tensor:
        return self._port(Role.CAPTURE, outer, outer.shape)

    def _port(self, role: Role, operand: Tensor, shape: Shape) -> Tensor:
        if (role, operand) not in self._shared:
            self._shared[role, operand] = port = Port(role, shape, operand.dtype)()
            self.operands[port] = operand
        return self._shared[role, operand]

    def finish(self, inside: Mapping[Tensor, Tensor]) -> Results:
        """``inside`` has the body's form of each value that is carried or collected, as ``transplant`` gives it."""
        ports = [*self.next, *(port for port in self.operands if port not in self.next)]
        next_carries = [inside.get(value, value) for value in self.next.values()]
        nodes = nodes_behind(*ports, *next_carries, *inside.values())
        body = Body(ports, next_carries, (node for node in nodes if not isinstance(node.op, Several)))
        return Results(Loop(body, self.length, self.reverse, self.limited)(*map(self.operands.__getitem__, ports)))


def transplant(outputs: Sequence[Tensor], replacement: Callable[[Tensor], Tensor | None]) -> dict[Tensor, Tensor]:
    """A copy of each of ``outputs``, and of the nodes behind them as far as those that have a ``replacement``."""
    new: dict[Tensor, Tensor] = {}
    copied: set[Tensor] = set()
    pending = list(reversed(outputs))
    while pending:
        node = pending.pop()
        if node in new or node in copied:
            continue
        if (replaced := replacement(node)) is not None:
            new[node] = replaced
        else:
            copied.add(node)
            pending += reversed(node.inputs)
    for node in sorted(copied, key=lambda node: node.id):
        with inheriting(node.origin):
            new[node] = moved(node, tuple(map(new.__getitem__, node.inputs)))
    return {node: new[node] for node in outputs}


class _Residuals:
    """How a backward body gets the forward values that it reads: stacked, or computed again where that is cheap."""

    def __init__(self, node: Tensor, draft: Draft, outputs: Sequence[Tensor]) -> None:
        self.forward, self.draft = Results(node), draft
        body = self.forward.body
        self.captured, self.nodes = body.of_role(Role.CAPTURE, node.inputs), set(body.nodes)
        needed = {*outputs, *(x for user in nodes_behind(*outputs, known=self.nodes) for x in user.inputs)}
        for value in reversed(body.nodes):  # These save nothing over their operands. An inner loop is run again.
            if value in needed and isinstance(value.op, Broadcast | Reshape | Transpose | Several):
                needed.remove(value)
                needed.update(value.inputs)
        at_hand: set[Tensor] = set()
        self.saved = {port for port in body.ports if port not in self.captured}
        for value in body.nodes:
            if not value.inputs or (
                (value.op.cheap or value.op.kind is Kind.VIEW) and at_hand.issuperset(value.inputs)
            ):
                at_hand.add(value)
            elif value in needed:
                at_hand.add(value)
                self.saved.add(value)

    def port_for(self, value: Tensor) -> Tensor | None:
        if value in self.captured:
            return self.draft.capture(self.captured[value])
        if value in self.saved:
            with inheriting(self.forward.node.origin):
                return self.draft.slice(self.forward.stacked(value))
        return None


def with_bodies(node: Tensor, rewrite: Callable[[Body], Body]) -> Op:
    """The operator of ``node``. If that is a loop, its body is rewritten."""
    return replace(node.op, body=rewrite(node.op.body)) if isinstance(node.op, Loop) else node.op


def all_nodes(graph: Graph) -> list[Tensor]:
    """Those of the bodies of its loops too."""
    inner = (all_nodes(node.op.body) for node in graph.nodes if isinstance(node.op, Loop))
    return [*graph.nodes, *(node for nodes in inner for node in nodes)]
