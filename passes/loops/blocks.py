"""Running the work around a large softmax, or a chain of narrow layers, as scans over blocks of rows.

One scan does all that can be done in one visit to a block, as a linear layer, its cross entropy and their gradients.
What has to wait for other work, as the gradient of attention does, gets a later scan that computes the block again.

All regions are found first and rewritten together, so that their number does not multiply the walks over the graph.

A region that overlaps another, or that would wait for a scan which waits for it, is left for another round. The pass
reorders the sums over the rows.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter, or_
from typing import NamedTuple, TypeAlias, cast

import networkx as nx

from staticgraph.ir.extents import typical, typical_shape
from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.origin import inheriting
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.broadcast import Sum, full
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.leaves import Constant, Iota
from staticgraph.ops.loop import Draft
from staticgraph.ops.reductions import Max
from staticgraph.ops.shaping import Ints, reshape, resized, transpose
from staticgraph.ops.slicing import Concat, narrow
from staticgraph.passes.links import with_length
from staticgraph.passes.loops.chains import chain_around
from staticgraph.passes.loops.prune import prune
from staticgraph.passes.loops.regions import Region, SubAxis, ahead, behind, regions_around

LEAST_BYTES = 16 << 20  # Of the scores.
BLOCK_BYTES = 4 << 20
LEAST_ROWS = 128  # Each block reads all the weights, so a product with fewer rows waits for memory.
LEAST_BLOCKS = 3
CHAIN_ROWS = range(48, 193)  # Enough to spread the cost of each kernel's start, and few enough for the cache.
LEAST_CHAIN_BLOCKS = 8
LEAST_CHAIN_CACHES = 8  # What its products write, in caches of one core. Less than that is quick as it is.
LEAST_GROWTH = 4  # From the operands to the scores. A scan holds some of the operands again, and of their gradients.


class _Stretch(NamedTuple):
    """``steps`` blocks of ``rows`` each."""

    start: int
    steps: int
    rows: int

    def block_shape(self, x: Tensor, sub_axis: SubAxis) -> Ints:
        return cast(Ints, resized(x.shape, sub_axis.axis, x.dims[sub_axis.axis] // sub_axis.extent * self.rows))

    def blocks_of(self, x: Tensor, sub_axis: SubAxis) -> Tensor:
        outer = sub_axis.outer(x)
        inner = x.count // (outer * sub_axis.extent)
        own = narrow(reshape(x, (outer, sub_axis.extent, inner)), 1, self.start, self.steps * self.rows)
        blocks = transpose(reshape(own, (outer, self.steps, self.rows, inner)), (1, 0, 2, 3))
        return reshape(blocks, (self.steps, *self.block_shape(x, sub_axis)))

    def joined(self, blocks: Tensor, outer: int) -> Tensor:
        """As ``(outer, rows, inner)``."""
        inner = blocks.count // (self.steps * outer * self.rows)
        steps_inside = transpose(reshape(blocks, (self.steps, outer, self.rows, inner)), (1, 0, 2, 3))
        return reshape(steps_inside, (outer, self.steps * self.rows, inner))


def _bytes(nodes: Iterable[Tensor]) -> int:
    return sum(typical(node.nbytes) for node in nodes)


def _block_rows(extent: int, most: int) -> int:
    return next((even for even in range(most, most * 3 // 4, -1) if extent % even == 0), most)


def _in_blocks(extent: int, rows: int) -> list[_Stretch]:
    steps, rest = divmod(extent, rows)
    return [_Stretch(0, steps, rows), *([_Stretch(steps * rows, 1, rest)] if rest else [])]


def _stretches(region: Region) -> list[_Stretch]:
    """Empty if blocks would save little."""
    product = region.products[0]
    op, sub_axis = cast(Einsum, product.op), region.rows[product]
    sizes = dict(zip(op.out, typical_shape(product.dims), strict=True))
    extent, nbytes = typical(sub_axis.extent), typical(product.nbytes)
    side = next((labels for labels in (op.roles.rows, op.roles.columns) if op.out[sub_axis.axis] in labels), None)
    least = 1 if side is None else math.ceil(LEAST_ROWS * extent / math.prod(map(sizes.__getitem__, side)))
    rows = _block_rows(extent, max(least, BLOCK_BYTES * extent // nbytes))
    saves = extent // rows >= LEAST_BLOCKS and nbytes >= LEAST_GROWTH * _bytes(product.inputs)
    return _in_blocks(sub_axis.extent, rows) if saves else []


class _Scans:
    """The scans of one region. Unless it ``carries`` its sums, each block gives its own, and waits for no other."""

    def __init__(self, region: Region, stretches: list[_Stretch], carries: bool = True) -> None:
        self.region, self.stretches, self.carries = region, stretches, carries
        self.stage: dict[Tensor, int] = {}  # The first scan that can compute a node inside.
        self.sinks: dict[int, list[Tensor]] = defaultdict(list)
        self.bits = 0  # One for each of its scans.
        self.inside: dict[int, list[Tensor]] = {}  # The nodes of each scan.

    def extend(self, node: Tensor) -> None:
        """To work on the rows of a sink, as the logarithm of a sum."""
        region = self.region
        if node not in region.operand_rows and node.op.kind in (Kind.MAP, Kind.VIEW):
            x = next(x for x in node.inputs if x in region.rows and x not in region.wide)
            if (sub_axis := ahead(node, x, region.rows[x])) and (own := behind(node, sub_axis)):
                region.rows[node], region.operand_rows[node] = sub_axis, own

    def ready(self, awaited: int) -> int:
        """After how many of its scans a node is known outside them, given the bits of all scans before the node."""
        return (awaited & self.bits).bit_count()

    def find_stage(self, node: Tensor, awaited: Mapping[Tensor, int]) -> None:
        region = self.region
        operands = zip(node.inputs, region.operand_rows[node], strict=True)
        inside = {x for x, own in operands if x in region.wide or (own and region.rows.get(x) == own)}
        stages = (self.stage[x] if x in inside else self.ready(awaited[x]) for x in node.inputs)
        self.stage[node] = max(stages, default=0)

    def find_inside(self, awaited: Mapping[Tensor, int]) -> None:
        for stage, sinks in self.sinks.items():
            found, pending = set(sinks), list(sinks)
            while pending:
                for x in pending.pop().inputs:
                    if x not in found and (x in self.region.wide or self.ready(awaited[x]) > stage):
                        found.add(x)
                        pending.append(x)
            self.inside[stage] = sorted(found, key=attrgetter("id"))

    def _one_block(
        self, nodes: list[Tensor], stretch: _Stretch, draft: Draft, outside: Mapping[Tensor, Tensor]
    ) -> dict[Tensor, Tensor]:
        blocks: dict[Tensor, Tensor] = {}
        ports: dict[tuple[Tensor, SubAxis], Tensor] = {}

        def operand(x: Tensor, sub_axis: SubAxis | None) -> Tensor:
            if x in blocks:
                return blocks[x]
            if sub_axis is None:
                return x if isinstance(x.op, Constant) and x.count == 1 else draft.capture(outside[x])
            if (x, sub_axis) not in ports:
                ports[x, sub_axis] = draft.slice(stretch.blocks_of(outside[x], sub_axis))
            return ports[x, sub_axis]

        for node in nodes:
            with inheriting(node.origin):
                sub_axis, op = self.region.rows.get(node), node.op
                if sub_axis is not None and isinstance(op, Iota):
                    blocks[node] = _counting(node, sub_axis, stretch, draft)
                    continue
                if sub_axis is not None:
                    op = with_length(node, sub_axis.axis, stretch.block_shape(node, sub_axis)[sub_axis.axis])
                blocks[node] = op(*map(operand, node.inputs, self.region.operand_rows[node]))
        return blocks

    def scan(self, stage: int, outside: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """The new form of that stage's sinks, from those of its operands."""
        rows, sinks, nodes = self.region.rows, self.sinks[stage], self.inside[stage]
        totals = {sink: full(sink.shape, 0, sink.dtype) for sink in sinks if sink not in rows}
        parts: dict[Tensor, list[Tensor]] = {sink: [] for sink in sinks if sink in rows}
        for stretch in self.stretches:
            draft = Draft(stretch.steps)
            carries = {sink: draft.carry(total) for sink, total in totals.items() if self.carries}
            blocks = self._one_block(nodes, stretch, draft, outside)
            draft.next.update((carry, carry + blocks[sink]) for sink, carry in carries.items())
            results = draft.finish({blocks[sink]: blocks[sink] for sink in sinks if sink not in carries})
            for sink in totals:
                if self.carries:
                    totals[sink] = results.last(carries[sink])
                else:
                    totals[sink] += reshape(Sum((0,))(results.stacked(blocks[sink])), sink.shape)
            for sink, own in parts.items():
                own.append(stretch.joined(results.stacked(blocks[sink]), rows[sink].outer(sink)))
        return totals | {sink: reshape(Concat(1)(*own), sink.shape) for sink, own in parts.items()}


class _Scan(NamedTuple):
    scans: _Scans
    stage: int


_Task: TypeAlias = Tensor | _Scan


def _counting(node: Tensor, sub_axis: SubAxis, stretch: _Stretch, draft: Draft) -> Tensor:
    """A block of an Iota, from the first number of each of its rows."""
    outer = sub_axis.outer(node)
    inner = node.count // (outer * sub_axis.extent)
    firsts = Iota((outer, sub_axis.extent, 1), node.dtype)() * inner
    own = draft.slice(stretch.blocks_of(firsts, SubAxis(1, 1, sub_axis.extent)))
    return reshape(own + Iota((inner,), node.dtype)(), stretch.block_shape(node, sub_axis))


def _apart(found: Iterable[_Scans]) -> list[_Scans]:
    """Those whose sinks no earlier one computes, and that compute no earlier one's."""
    chosen = []
    sinks: set[Tensor] = set()
    computed: set[Tensor] = set()
    for scans in found:
        region = scans.region
        if computed.isdisjoint(region.sinks) and sinks.isdisjoint(region.wide):
            chosen.append(scans)
            sinks.update(region.sinks)
            computed.update(region.sinks, region.wide)
    return chosen


def _staged(graph: StepGraph, found: list[_Scans]) -> list[_Scans]:
    """The same regions, once one walk has divided the nodes of each among its scans."""
    if not found:
        return found
    members: dict[Tensor, list[_Scans]] = defaultdict(list)
    narrow_rows: dict[Tensor, list[_Scans]] = defaultdict(list)
    for scans in found:
        for node in scans.region.operand_rows:
            members[node].append(scans)
    bits: dict[_Scan, int] = {}
    awaited: dict[Tensor, int] = {}  # The bits of the scans before each node.
    for node in graph.nodes:
        awaited[node] = functools.reduce(or_, map(awaited.__getitem__, node.inputs), 0)
        near = dict.fromkeys(scans for x in node.inputs for scans in narrow_rows.get(x, ()))
        for scans in near:
            scans.extend(node)
        for scans in dict.fromkeys([*members.get(node, ()), *near]):
            region = scans.region
            if node in region.operand_rows:
                scans.find_stage(node, awaited)
            if node in region.rows and node not in region.wide:
                narrow_rows[node].append(scans)
            if node in region.sinks:
                bit = bits.setdefault(_Scan(scans, scans.stage[node]), 1 << len(bits))
                scans.sinks[scans.stage[node]].append(node)
                scans.bits |= bit
                awaited[node] |= bit
    for scans in found:
        scans.find_inside(awaited)
    return found


def _needs(graph: StepGraph, chosen: Sequence[_Scans]) -> nx.DiGraph[_Task]:
    """An edge from each node or scan to what must be built before it."""
    needs: nx.DiGraph[_Task] = nx.DiGraph()
    scan_of = {sink: _Scan(scans, stage) for scans in chosen for stage, own in scans.sinks.items() for sink in own}
    needs.add_nodes_from(graph.nodes)
    needs.add_edges_from((node, x) for node in graph.nodes if node not in scan_of for x in node.inputs)
    needs.add_edges_from(scan_of.items())
    for scan in dict.fromkeys(scan_of.values()):
        inside = dict.fromkeys(scan.scans.inside[scan.stage])
        needs.add_edges_from((scan, x) for node in inside for x in node.inputs if x not in inside)
    return needs


def _without_cycles(graph: StepGraph, chosen: Sequence[_Scans]) -> nx.DiGraph[_Task]:
    """A scan waits for the operands of all its sinks, so two may wait for each other. Only the first is then kept."""
    needs, places = _needs(graph, chosen), {scans: place for place, scans in enumerate(chosen)}
    later: set[_Scans] = set()
    for cycle in nx.strongly_connected_components(needs):
        later.update(sorted({task.scans for task in cycle if isinstance(task, _Scan)}, key=places.__getitem__)[1:])
    return _needs(graph, [scans for scans in chosen if scans not in later]) if later else needs


def _rewritten(graph: StepGraph, chosen: Sequence[_Scans]) -> StepGraph:
    """Nodes keep their order, but for those that a scan needs earlier."""
    new: dict[Tensor, Tensor] = {}
    for task in nx.dfs_postorder_nodes(_without_cycles(graph, chosen)):
        if isinstance(task, _Scan):
            with inheriting(task.scans.sinks[task.stage][0].origin):
                new |= task.scans.scan(task.stage, new)
        elif task not in new:
            with inheriting(task.origin):
                new[task] = moved(task, tuple(map(new.__getitem__, task.inputs)))
    return prune(graph.with_outputs(map(new.__getitem__, graph.outputs)))


def _in_rounds(graph: StepGraph, choose: Callable[[StepGraph], Sequence[_Scans]]) -> StepGraph:
    """A region that was in the way of another is looked at again in the next round."""
    while chosen := choose(graph):
        graph = _rewritten(graph, chosen)
    return graph


def _softmaxes(graph: StepGraph) -> Iterator[_Scans]:
    for node in graph.nodes:
        if isinstance(node.op, Max) and typical(node.inputs[0].nbytes) >= LEAST_BYTES:
            regions = regions_around(graph, node.inputs[0], node.op.axes[-1])
            ways = [_Scans(region, cut) for region in regions if node in region.sinks and (cut := _stretches(region))]
            if ways:
                yield max(ways, key=lambda way: typical(way.stretches[0].steps))


def run_in_blocks(graph: StepGraph) -> StepGraph:
    """The same graph if it has no softmax that is worth it."""

    def choose(graph: StepGraph) -> list[_Scans]:
        return _staged(graph, _apart(_softmaxes(graph)))

    return _in_rounds(graph, choose)


def _chain_scans(region: Region, target: Target) -> _Scans | None:
    """None unless its weights fit the cache, and few of its values are kept."""
    written, first = _bytes(region.products), region.products[0]
    weights = {x for x, sub_axis in region.uses if sub_axis is None and x not in region.wide}
    kept = _bytes(sink for sink in region.sinks if sink in region.rows)
    is_narrow = 2 * _bytes(weights) <= target.cache_bytes
    if not is_narrow or written < max(LEAST_CHAIN_CACHES * target.cache_bytes, 4 * kept) or not region.is_consistent:
        return None
    extent, rows = region.rows[first].extent, typical(first.count // first.dims[-1])
    wanted = min(max(rows // (4 * target.threads), CHAIN_ROWS[0]), CHAIN_ROWS[-1])
    block_rows = _block_rows(typical(extent), max(1, wanted * typical(extent) // rows))
    if typical(extent) // block_rows < LEAST_CHAIN_BLOCKS:
        return None
    return _Scans(region, _in_blocks(extent, block_rows), carries=False)


def _chains(graph: StepGraph, target: Target) -> Iterator[_Scans]:
    seen: set[Tensor] = set()
    for node in graph.nodes if target.cache_bytes else ():
        is_tall = isinstance(node.op, Einsum) and node.ndim > 1 and typical(node.dims[0]) >= LEAST_CHAIN_BLOCKS
        if is_tall and node not in seen and typical(node.count // node.dims[-1]) >= LEAST_CHAIN_BLOCKS * CHAIN_ROWS[-1]:
            region = chain_around(graph, node, SubAxis(0, 1, node.dims[0]))
            seen.update(region.products)
            if (scans := _chain_scans(region, target)) is not None:
                yield scans


def run_chains_in_blocks(graph: StepGraph, target: Target) -> StepGraph:
    """The same graph if it has no chain that is worth it. One visit to each block must do all of a chain's work."""

    def choose(graph: StepGraph) -> list[_Scans]:
        return _apart(scans for scans in _staged(graph, list(_chains(graph, target))) if set(scans.sinks) == {0})

    return _in_rounds(graph, choose)
