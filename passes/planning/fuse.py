"""Grouping nodes into kernels, in two sweeps that need no path search.

Backwards, each elementwise node joins its earliest consumer, and a cheap one is repeated in all of them.
Forwards, each group joins the producer that it waits for longest, or a sibling that reads the same data.
Where the target allows, that includes a producer whose reductions along a row it needs.

A node is computed early only if storing it takes less memory than storing its inputs, as for GELU's derivative. A group
joins another only if all else that it reads is shallower, or if that is a heavy operator which nothing has read yet.
Either rules out a cycle. A kernel stops growing at 64 nodes, not counting repeated cheap ones. It waits for at most
four results of products or convolutions, so the gradients of a shared weight are added up as they come. Fusion changes
no elementwise arithmetic.

Every backend fuses elementwise chains, producers into a reduction, reductions over the same data, and a weight's whole
optimizer update. The native backend also fuses work into the loads and the epilogue of a product or a convolution, a
norm or softmax with all its reductions, and cross entropy with its gradient.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from typing import NamedTuple

from staticgraph.ir.extents import typical
from staticgraph.ir.graph import Graph
from staticgraph.ir.program import sources
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Op, Several, Tensor
from staticgraph.ops.broadcast import Broadcast, Reduce
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.indexing import Take
from staticgraph.ops.leaves import Iota
from staticgraph.ops.shaping import Ints, resized
from staticgraph.ops.widening import narrows, widens
from staticgraph.passes.planning.groups import Group
from staticgraph.passes.planning.layout import UNCOMPUTED, Places, is_wide

MOST_NODES = 64  # In one kernel. More would spill registers and slow the compiler.
MOST_REPEATED = 12  # Nodes behind one recomputed value.
MOST_AWAITED = 4  # Or the sum of a shared weight's gradients would keep them all in memory at once.
SIBLINGS_TRIED = 4
ROW_LENGTHS = range(16, (1 << 16) + 1)  # From one that fills a vector, to one that still fits a core's cache.
SMALL_COUNT = 4096  # Groups up to this size are also siblings if one kernel feeds both.


class Use(enum.Enum):
    BODY = enum.auto()
    LOAD = enum.auto()
    MEMORY = enum.auto()


def unfused(graph: Graph) -> list[Group]:
    """One group for each computed node, or for all the results of one."""
    groups = []
    for position, node in enumerate(graph.nodes):
        if node.op.kind not in (*UNCOMPUTED, Kind.RESULT):
            group = _group_of(node, position, graph)
            groups.append(group.computing(list(group.body) or [node]))
    return groups


def fuse(graph: Graph, places: Places, target: Target) -> list[Group]:
    """The groups, in an order that puts producers first."""
    cheap = _recomputable(graph, places, target)
    groups, home = _Consumers(graph, cheap, target).sweep()
    levels = _Producers(home, places, target).sweep(groups)
    stored = {value for output in graph.outputs for value in sources(output)}
    finished = []
    for group in sorted(levels, key=lambda group: (-levels[group], -group.position)):
        members = [*([] if group.anchor is None else [group.anchor]), *sorted(group.body, key=lambda node: node.id)]
        if outputs := [node for node in members if node in stored and home.get(node) is group]:
            finished.append(group.computing(outputs))
            stored.update(finished[-1].needs)
    return finished[::-1]


def _group_of(node: Tensor, position: int, graph: Graph) -> Group:
    if isinstance(node.op, Several):
        return Group(position, (), anchor=node, body=dict.fromkeys(graph.users(node)))
    if node.op.kind in (Kind.HEAVY, Kind.HOST):
        return Group(position, node.dims, anchor=node)
    return Group(position, node.inputs[0].dims if node.op.kind is Kind.REDUCE else node.dims, body={node: None})


def _recomputable(graph: Graph, places: Places, target: Target) -> set[Tensor]:
    """Nodes that follow cheaply from at most one large value, which is in memory for another reason anyway.

    Of the two sides of a cast, the narrow one is always the one to store.
    """
    outputs = set(graph.outputs)
    chains: dict[Tensor, tuple[Tensor | None, int]] = {}  # That one value, and the number of nodes since.
    for node in graph.nodes:
        if isinstance(node.op, Iota):
            chains[node] = (None, 1)
        if not node.op.cheap or not target.recomputes or node in outputs or places[node].base is not node:
            continue
        wide = [x for x in dict.fromkeys(node.inputs) if is_wide(x, places)]
        unshared = [x for x in wide if x not in chains and x.op.kind not in UNCOMPUTED and len(graph.users(x)) == 1]
        links = [chains.get(x, (x, 0)) for x in wide]
        roots = [root for root, _ in links if root is not None]
        length = 1 + sum(count for _, count in links)
        keeps_more = narrows(node) and any(typical(root.nbytes) > typical(node.nbytes) for root in roots)
        if widens(node) or not (unshared or keeps_more or len(set(roots)) > 1 or length > MOST_REPEATED):
            chains[node] = (roots[0] if roots else None, length)
    return set(chains)


def _sweep_of(group: Group) -> Ints | Op | None:
    """What a group does across elements: one set of reduced axes, or one scan, or nothing."""
    for node in group.body:
        if isinstance(node.op, Reduce):
            return node.op.axes
        if node.op.kind is Kind.SCAN:
            return node.op
    return None


def _suits_rows(group: Group) -> bool:
    odd = (node for node in group.body if node.op.may_refuse or node.op.kind in (Kind.GATHER, Kind.SCAN))
    return all(isinstance(node.op, Take) for node in odd)


def _repeated(x: Tensor) -> Tensor:
    return x.inputs[0] if isinstance(x.op, Broadcast) else x


class _Reader(NamedTuple):
    group: Group
    use: Use


class _Consumers:
    """The sweep backwards."""

    def __init__(self, graph: Graph, cheap: set[Tensor], target: Target) -> None:
        self.graph, self.cheap, self.target = graph, cheap, target
        self.caller = _Reader(Group(len(graph.nodes), ()), Use.MEMORY)
        self.readers: dict[Tensor, dict[_Reader, None]] = defaultdict(dict)
        for output in graph.outputs:
            self.readers[output][self.caller] = None
        self.groups: list[Group] = []
        self.home: dict[Tensor, Group] = {}  # The group that stores a node, if anything reads it from memory.
        self.epilogues: set[Group] = set()  # They hold the only user of a heavy result, and so can join its kernel.
        self.heavy = {node.id for node in graph.nodes if node.op.kind is Kind.HEAVY}
        self.source: dict[Tensor, int] = {}  # The id of the last node behind each that is not elementwise.
        self.looked_up: set[Tensor] = set()  # Each Take, and the elementwise work on it.
        for node in graph.nodes:
            follows = node.op.kind is Kind.MAP and not node.op.may_refuse and not self.looked_up.isdisjoint(node.inputs)
            if follows or isinstance(node.op, Take):
                self.looked_up.add(node)
            passes_on = node.op.kind in (Kind.MAP, *UNCOMPUTED)
            self.source[node] = max(map(self.source.__getitem__, node.inputs), default=-1) if passes_on else node.id

    def add(self, node: Tensor, group: Group, use: Use) -> None:
        (group.loads if use is Use.LOAD else group.body)[node] = None
        # A matmul loads an operand once for each block of the other, and may read a narrow one where it lies.
        ends_load = (
            use is Use.LOAD and widens(node) and group.anchor is not None and isinstance(group.anchor.op, Einsum)
        )
        for x in node.inputs:
            self.readers[x][_Reader(group, Use.MEMORY if node.op.kind is Kind.GATHER or ends_load else use)] = None

    def repeat(self, node: Tensor, readers: list[_Reader]) -> bool:
        """Compute a cheap node in each reader that can. True if that is all of them."""

        def can_compute(group: Group, use: Use) -> bool:
            if use is Use.MEMORY or len(group.body) >= 2 * MOST_NODES:
                return False
            # A convolution of a value with itself must see it the same way through both operands.
            return use is Use.BODY or (group, Use.MEMORY) not in readers

        able = [reader for reader in readers if can_compute(*reader)]
        for reader in able:
            self.add(node, *reader)
        return len(able) == len(readers)

    def is_message(self, node: Tensor, readers: list[_Reader]) -> bool:
        """Whether it is looked up for a scatter, which can do that itself. Other readers then repeat a lookup."""
        if node not in self.looked_up or any(use is Use.MEMORY for _, use in readers):
            return False
        loaders = [group for group, use in readers if use is Use.LOAD]
        if not all(group.anchor is not None and self.target.looks_up(group.anchor) for group in loaders):
            return False
        has_room = all(len(group.loads) + len(group.body) < MOST_NODES for group, _ in readers)
        return bool(loaders) and has_room and (len(readers) == 1 or isinstance(node.op, Take))

    def why_not_join(self, node: Tensor, reader: _Reader, awaited: int, feeds_epilogue: bool) -> str | None:
        group = reader.group
        if reader.use is not Use.BODY:
            return "its first reader needs it in memory"
        if node.op.kind not in (Kind.MAP, Kind.GATHER, Kind.SCAN):
            return "its elements are not known one by one"
        if len(group.body) >= MOST_NODES:
            return "the kernel is full"
        if group.awaited + awaited > MOST_AWAITED:
            return "the kernel would wait for too many heavy results"
        if feeds_epilogue and group in self.epilogues:
            return "the kernel can be the epilogue of only one heavy operator"
        if node.op.kind is Kind.SCAN and _sweep_of(group) not in (None, node.op):
            return "the kernel runs along other axes"
        return None

    def frees_memory(self, node: Tensor) -> bool:
        """As the derivative of an activation: it is less to keep for its user than the values that it follows from."""
        users, source = self.graph.users, self.source[node]
        if all(self.source[user] == source for user in users(node)):
            return False
        own, pending, freed = set[Tensor](), {node}, 0
        while pending and len(own) < MOST_NODES:
            pending.remove(x := max(pending, key=lambda x: x.id))
            if x.op.kind is Kind.MAP and (x is node or x in self.cheap or own.issuperset(users(x))):
                own.add(x)
                pending.update(x.inputs if self.source[x] == source else ())  # Not down a long sum of other results.
            elif x.op.kind is Kind.MAP and typical(x.nbytes) >= typical(node.nbytes):
                freed += all(self.source[user] == source for user in users(x))
        return freed > 1

    def is_better_early(self, node: Tensor, readers: list[_Reader], first: _Reader) -> bool:
        """Whether it belongs with its operands. It then starts a group, which the other sweep joins to theirs."""
        if narrows(node) and self.source[node] in self.heavy:
            return True  # In the epilogue, so that the wide result is never stored.
        if len(readers) == 1:
            return self.frees_memory(node)
        # As the loss of each row and their count: the gradient needs them too, but need not wait for their sum.
        return node.count == 1 or (1 in node.shape and isinstance(_sweep_of(first.group), tuple))

    def place(self, node: Tensor, position: int, first: _Reader, is_early: bool) -> None:
        awaited = [x for x in node.inputs if x.op.kind is Kind.HEAVY and len(self.graph.users(x)) == 1]
        feeds_epilogue = any(self.target.epilogue_columns(x) is not None for x in awaited)
        group = first.group
        if is_early or self.why_not_join(node, first, len(awaited), feeds_epilogue):
            group = _group_of(node, position, self.graph)
            self.groups.append(group)
        self.home[node] = group
        if group.anchor is node:
            self.home.update(dict.fromkeys(group.body, group))
            for index, x in enumerate(node.inputs):
                self.readers[x][_Reader(group, Use.LOAD if self.target.fuses_load(node, index) else Use.MEMORY)] = None
            return
        self.add(node, group, Use.BODY)
        group.awaited += len(awaited)
        if feeds_epilogue and node.op.kind is Kind.MAP:
            self.epilogues.add(group)

    def sweep(self) -> tuple[list[Group], dict[Tensor, Group]]:
        for position, node in reversed(list(enumerate(self.graph.nodes))):
            readers = list(self.readers.pop(node))
            if node in self.cheap or self.is_message(node, readers):
                if self.repeat(node, readers):
                    continue
                readers = [self.caller]
            first = min(readers, key=lambda reader: (reader.group.position, reader.use is Use.BODY))
            if node.op.kind in (*UNCOMPUTED, Kind.RESULT):
                for x in node.inputs:
                    self.readers[x][_Reader(first.group, Use.MEMORY)] = None
            else:
                self.place(node, position, first, self.is_better_early(node, readers, first))
        return self.groups[::-1], self.home


class _Producers:
    """The sweep forwards."""

    def __init__(self, home: dict[Tensor, Group], places: Places, target: Target) -> None:
        self.home, self.places, self.target = home, places, target
        self.depth: dict[Group, int] = {}
        self.read: set[Group] = set()  # By another group.
        self.readers: dict[Tensor | Group, list[Group]] = defaultdict(list)

    def why_not_merge(self, group: Group, into: Group) -> str | None:
        if group.shape != into.shape:
            return "the shapes differ"
        if into.row_axis is not None:
            return "only work on the same rows can join it"
        if len(group.body.keys() | into.body.keys()) > MOST_NODES:
            return "the kernel is full"
        if group.awaited + into.awaited > MOST_AWAITED:
            return "the kernel would wait for too many heavy results"
        sweep = _sweep_of(group)
        if into.anchor is None:
            return None if sweep is None or _sweep_of(into) in (None, sweep) else "the kernel runs along other axes"
        columns = self.target.epilogue_columns(into.anchor)
        if columns is None:
            return "the operator takes no epilogue"
        if any(node.op.kind in (Kind.GATHER, Kind.SCAN) or node.op.may_refuse for node in group.body):
            return "an epilogue has only arithmetic and reductions"
        rows = tuple(axis for axis, size in enumerate(group.shape) if axis not in columns and size != 1)
        return None if sweep in (None, rows) else "an epilogue reduces only over all its rows"

    def producers(self, group: Group) -> tuple[list[Group], list[Group]]:
        """Those whose values it could take from registers, and those that it needs in memory."""
        direct: dict[Group, None] = {}
        others: list[Group] = []
        for x, pointwise in group.operands():
            if pointwise and x in self.home and x.op.kind is not Kind.REDUCE and x.shape == self.home[x].shape:
                direct[self.home[x]] = None
            else:
                others += (self.home[value] for value in sources(x) if value in self.home)
        return list(direct), others

    def shared_data(self, group: Group) -> list[Tensor | Group]:
        """What makes another group its sibling."""
        count, operands = math.prod(group.shape), [x for x, _ in group.operands()]
        shared: list[Tensor | Group] = [
            x for x in operands if is_wide(x, self.places) and (typical(x.count) > 1 or count == 1)
        ]
        if typical(count) <= SMALL_COUNT:  # As a normalization's many steps on its statistics.
            values = (value for x in operands for value in sources(x))
            shared += [self.home[value] for value in values if value in self.home and value.count == count]
        return shared

    def merge(self, group: Group, into: Group) -> None:
        into.body |= group.body
        into.awaited += group.awaited
        self.home.update({node: into for node in group.body if self.home.get(node) is group})

    def row_axis(self, group: Group) -> int | None:
        """The axis that it reduces, if that could be done a row at a time."""
        if group.row_axis is not None or group.anchor is not None:
            return group.row_axis
        sweep = _sweep_of(group)
        if not isinstance(sweep, tuple) or len(sweep) != 1 or not _suits_rows(group):
            return None
        (axis,), read = sweep, [x for x, pointwise in group.operands() if pointwise]
        largest = [x for x in read if is_wide(x, self.places)] or read
        is_along_memory = all(self.places[x].strides[axis] in (0, 1) for x in largest)
        return axis if typical(group.shape[axis]) in ROW_LENGTHS and is_along_memory else None

    def join_rows(self, group: Group, into: Group) -> bool:
        axis = self.row_axis(into)
        if axis is None or not _suits_rows(group) or len(group.body.keys() | into.body.keys()) > MOST_NODES:
            return False
        one_each = resized(into.shape, axis, 1)
        others = tuple(other for other, size in enumerate(one_each) if size != 1)
        sweeps = {into.shape: (None, (axis,), others), one_each: (None,)}.get(group.shape, ())
        if _sweep_of(group) not in sweeps:
            return False
        broadcasts: dict[Tensor, None] = {}
        for x, pointwise in group.operands():
            value = _repeated(x)
            if pointwise and self.home.get(value) is into and value.shape in (into.shape, one_each):
                broadcasts |= {} if value is x else {x: None}
            elif any(self.depth[self.home[source]] >= self.depth[into] for source in sources(x) if source in self.home):
                return False
        self.merge(group, into)
        into.body |= broadcasts
        into.row_axis = axis
        return True

    def row_partners(self, group: Group, siblings: list[Group]) -> list[Group]:
        """Those that it shares data with, and that it could not join element by element."""
        values = (_repeated(x) for x, pointwise in group.operands() if pointwise)
        homes = ((value, self.home[value]) for value in values if value in self.home)
        producers = [home for value, home in homes if home.row_axis is not None or value.op.kind is Kind.REDUCE]
        return producers + [other for other in siblings if other.row_axis is not None]

    def join(self, group: Group, shared: list[Tensor | Group], direct: list[Group], others: list[Group]) -> Group:
        """The group that it has joined, or itself."""
        siblings = [other for key in shared for other in self.readers[key][-SIBLINGS_TRIED:] if other.anchor is None]
        if self.target.fuses_rows and group.anchor is None:
            for into in dict.fromkeys(self.row_partners(group, siblings)):
                if self.join_rows(group, into):
                    return into

        def depth_beside(into: Group | None) -> int:
            needed = [*others, *(other for other in direct if other is not into)]
            return 1 + max(map(self.depth.__getitem__, needed), default=0)

        if group.anchor is None:
            deep_enough = [into for into in (*direct, *siblings) if depth_beside(into) <= self.depth[into]]
            can_wait = [into for into in direct if into.anchor is not None and into not in self.read]
            for into in dict.fromkeys(deep_enough + [into for into in can_wait if into not in others]):
                if self.why_not_merge(group, into) is None:
                    self.merge(group, into)
                    self.depth[into] = max(self.depth[into], depth_beside(into))
                    return into
        self.depth[group] = depth_beside(None)
        if self.depth[group] == 1 and group.anchor is None and all(map(widens, group.body)):
            self.depth[group] = 0  # A cast of a bias counts as the bias itself, which any epilogue can read.
        return group

    def sweep(self, groups: list[Group]) -> dict[Group, int]:
        """Merge groups in place, and give the depth of each that remains."""
        for group in groups:
            shared = self.shared_data(group)
            direct, others = self.producers(group)
            joined = self.join(group, shared, direct, others)
            self.read.update(other for other in direct + others if other is not joined)
            for key in shared:
                self.readers[key].append(joined)
        return self.depth
