"""Grouping nodes into kernels, in two sweeps that need no path search.

Backwards, each elementwise node joins its earliest consumer, and a cheap one is repeated in all of them.
Forwards, each group joins the producer that it waits for longest, or a sibling that reads the same data.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict

from staticgraph.ir.graph import Graph
from staticgraph.ir.program import sources
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Op, Tensor
from staticgraph.ops.broadcast import Reduce
from staticgraph.ops.cast import Cast
from staticgraph.ops.elementwise import RULES, Elementwise
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import Iota
from staticgraph.passes.groups import Group
from staticgraph.passes.layout import UNCOMPUTED, Places, is_wide

MOST_NODES = 64  # In one kernel. More would spill registers and slow the compiler.
MOST_REPEATED = 12  # Nodes behind one recomputed value.
MOST_AWAITED = 4  # Or the sum of a shared weight's gradients would keep them all in memory at once.
SIBLINGS_TRIED = 4
SMALL_COUNT = 4096  # Groups up to this size are also siblings if one kernel feeds both.


class Use(enum.Enum):
    BODY = enum.auto()
    LOAD = enum.auto()
    MEMORY = enum.auto()


def unfused(graph: Graph) -> list[Group]:
    """One group for each computed node."""
    groups = [_group_of(node, index) for index, node in enumerate(graph.nodes) if node.op.kind not in UNCOMPUTED]
    return [group.computing(list(group.body) or [graph.nodes[group.position]]) for group in groups]


def fuse(graph: Graph, places: Places, target: Target) -> list[Group]:
    """The groups, in an order that puts producers first."""
    cheap = _recomputable(graph, places, target)
    groups, home = _join_consumers(graph, cheap, target)
    levels = _join_producers(groups, home, places, target)
    stored = {value for output in graph.outputs for value in sources(output)}
    finished = []
    for group in sorted(levels, key=lambda group: (-levels[group], -group.position)):
        members = [*([] if group.anchor is None else [group.anchor]), *sorted(group.body, key=lambda node: node.id)]
        if outputs := [node for node in members if node in stored and home.get(node) is group]:
            finished.append(group.computing(outputs))
            stored.update(finished[-1].needs)
    return finished[::-1]


def _group_of(node: Tensor, position: int) -> Group:
    if node.op.kind in (Kind.HEAVY, Kind.HOST):
        return Group(position, node.dims, anchor=node)
    return Group(position, node.inputs[0].dims if node.op.kind is Kind.REDUCE else node.dims, body={node: None})


def _recomputable(graph: Graph, places: Places, target: Target) -> set[Tensor]:
    """Nodes that follow cheaply from at most one large value, which is in memory for another reason anyway."""
    outputs = set(graph.outputs)
    chains: dict[Tensor, tuple[Tensor | None, int]] = {}  # That one value, and the number of nodes since.
    for node in graph.nodes:
        op = node.op
        cheap = isinstance(op, Cast) or (isinstance(op, Elementwise) and RULES[op.function].cheap)
        if isinstance(op, Iota):
            chains[node] = (None, 1)
        if not cheap or not target.recomputes or node in outputs or places[node].base is not node:
            continue
        wide = [x for x in dict.fromkeys(node.inputs) if is_wide(x, places)]
        if any(x not in chains and x.op.kind not in UNCOMPUTED and len(graph.users(x)) == 1 for x in wide):
            continue
        links = [chains.get(x, (x, 0)) for x in wide]
        roots = [root for root, _ in links if root is not None]
        length = 1 + sum(count for _, count in links)
        if len(set(roots)) <= 1 and length <= MOST_REPEATED:
            chains[node] = (roots[0] if roots else None, length)
    return set(chains)


def _sweep_of(group: Group) -> tuple[object, ...] | Op | None:
    """What a group does across elements: one set of reduced axes, or one scan, or nothing."""
    for node in group.body:
        if isinstance(node.op, Reduce):
            return node.op.axes
        if node.op.kind is Kind.SCAN:
            return node.op
    return None


def _join_consumers(graph: Graph, cheap: set[Tensor], target: Target) -> tuple[list[Group], dict[Tensor, Group]]:
    uses: dict[Tensor, dict[tuple[Group, Use], None]] = defaultdict(dict)
    end = Group(len(graph.nodes), ())
    for output in graph.outputs:
        uses[output][end, Use.MEMORY] = None
    groups: list[Group] = []
    home: dict[Tensor, Group] = {}  # The group that stores a node, if anything reads it from memory.
    fed: set[Group] = set()  # They hold the only user of a heavy result, and so can become its epilogue.

    def admit(node: Tensor, group: Group, use: Use) -> None:
        (group.loads if use is Use.LOAD else group.body)[node] = None
        for x in node.inputs:
            uses[x][group, Use.MEMORY if node.op.kind is Kind.GATHER else use] = None

    for position in reversed(range(len(graph.nodes))):
        node = graph.nodes[position]
        wanted, kind = list(uses.pop(node)), node.op.kind
        if node in cheap:
            inline: list[tuple[Group, Use]]
            inline = [(g, use) for g, use in wanted if use is not Use.MEMORY and len(g.body) < 2 * MOST_NODES]
            # A convolution of a value with itself must see it the same way through both operands.
            inline = [(g, use) for g, use in inline if use is Use.BODY or (g, Use.MEMORY) not in wanted]
            for group, use in inline:
                admit(node, group, use)
            if len(inline) == len(wanted):
                continue
            wanted = [(end, Use.MEMORY)]
        group, use = min(wanted, key=lambda pair: (pair[0].position, pair[1] is Use.BODY))
        if kind in UNCOMPUTED:
            for x in node.inputs:
                uses[x][group, Use.MEMORY] = None
            continue
        awaited = [x for x in node.inputs if x.op.kind is Kind.HEAVY and len(graph.users(x)) == 1]
        feeds = any(target.epilogue_columns(x) is not None for x in awaited)
        joins = use is Use.BODY and kind in (Kind.MAP, Kind.GATHER, Kind.SCAN) and len(group.body) < MOST_NODES
        joins = joins and group.awaited + len(awaited) <= MOST_AWAITED
        if not joins or (feeds and group in fed) or (kind is Kind.SCAN and _sweep_of(group) not in (None, node.op)):
            groups.append(group := _group_of(node, position))
        home[node] = group
        if group.anchor is node:
            for index, x in enumerate(node.inputs):
                uses[x][group, Use.LOAD if target.fuses_load(node, index) else Use.MEMORY] = None
        else:
            admit(node, group, Use.BODY)
            group.awaited += len(awaited)
            if feeds and kind is Kind.MAP:
                fed.add(group)
    return groups[::-1], home


def _fits(group: Group, into: Group, target: Target) -> bool:
    if group.shape != into.shape or len(group.body.keys() | into.body.keys()) > MOST_NODES:
        return False
    if group.awaited + into.awaited > MOST_AWAITED:
        return False
    sweep = _sweep_of(group)
    if into.anchor is None:
        return sweep is None or _sweep_of(into) in (None, sweep)
    columns = target.epilogue_columns(into.anchor)
    if columns is None or any(
        n.op.kind in (Kind.GATHER, Kind.SCAN) or isinstance(n.op, CheckIndex) for n in group.body
    ):
        return False
    return sweep in (None, tuple(axis for axis, size in enumerate(group.shape) if axis not in columns and size != 1))


def _join_producers(groups: list[Group], home: dict[Tensor, Group], places: Places, target: Target) -> dict[Group, int]:
    """Merge groups in place, and give the depth of each that remains.

    A group joins another only if all else that it reads comes from shallower ones, which rules out a cycle.
    """
    levels: dict[Group, int] = {}
    readers: dict[Tensor | Group, list[Group]] = defaultdict(list)
    for group in groups:
        operands = list(group.operands())
        direct: dict[Group, None] = {}  # Producers whose values it could take from registers.
        floor = 0  # The deepest of the others.
        for x, pointwise in operands:
            if pointwise and x in home and x.op.kind is not Kind.REDUCE:
                direct[home[x]] = None
            else:
                floor = max([floor, *(levels[home[value]] for value in sources(x) if value in home)])
        shared: list[Tensor | Group]
        shared = [x for x, _ in operands if is_wide(x, places) and (x.count > 1 or math.prod(group.shape) == 1)]
        if (count := math.prod(group.shape)) <= SMALL_COUNT:  # As a normalization's many steps on its statistics.
            shared += [
                home[value] for x, _ in operands for value in sources(x) if value in home and value.count == count
            ]
        siblings = [other for key in shared for other in readers[key][-SIBLINGS_TRIED:] if other.anchor is None]
        for into in dict.fromkeys([*direct, *siblings] if group.anchor is None else ()):
            deepest = max([floor, *(levels[other] for other in direct if other is not into)])
            if deepest < levels[into] and _fits(group, into, target):
                into.body |= group.body
                into.awaited += group.awaited
                home.update({node: into for node in group.body if home.get(node) is group})
                break
        else:
            into = group
            levels[group] = 1 + max([floor, *(levels[other] for other in direct)])
        for key in shared:
            readers[key].append(into)
    return levels
