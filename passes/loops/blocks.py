"""Running the work around a large softmax, or a chain of narrow layers, as scans over blocks of rows.

One scan does all that can be done in one visit to a block, as a linear layer, its cross entropy and their gradients.
What has to wait for other work, as the gradient of attention does, gets a later scan that computes the block again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple, cast

from staticgraph.ir.graph import StepGraph, moved, nodes_behind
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
from staticgraph.passes.loops.regions import Digit, Region, ahead, behind, regions_around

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

    def block_shape(self, x: Tensor, digit: Digit) -> Ints:
        return cast(Ints, resized(x.shape, digit.axis, x.dims[digit.axis] // digit.extent * self.rows))

    def cut(self, x: Tensor, digit: Digit) -> Tensor:
        outer = digit.outer(x)
        inner = x.count // (outer * digit.extent)
        own = narrow(reshape(x, (outer, digit.extent, inner)), 1, self.start, self.steps * self.rows)
        blocks = transpose(reshape(own, (outer, self.steps, self.rows, inner)), (1, 0, 2, 3))
        return reshape(blocks, (self.steps, *self.block_shape(x, digit)))

    def joined(self, blocks: Tensor, outer: int) -> Tensor:
        """As ``(outer, rows, inner)``."""
        inner = blocks.count // (self.steps * outer * self.rows)
        steps_inside = transpose(reshape(blocks, (self.steps, outer, self.rows, inner)), (1, 0, 2, 3))
        return reshape(steps_inside, (outer, self.steps * self.rows, inner))


def _cut(extent: int, most: int) -> list[_Stretch]:
    rows = next((even for even in range(most, most * 3 // 4, -1) if extent % even == 0), most)
    steps, rest = divmod(extent, rows)
    return [_Stretch(0, steps, rows), *([_Stretch(steps * rows, 1, rest)] if rest else [])]


def _stretches(region: Region) -> list[_Stretch]:
    """Empty if blocks would save little."""
    product = region.products[0]
    op, digit = cast(Einsum, product.op), region.rows[product]
    sizes = dict(zip(op.out, product.dims, strict=True))
    side = next((labels for labels in (op.roles.rows, op.roles.columns) if op.out[digit.axis] in labels), None)
    least = 1 if side is None else math.ceil(LEAST_ROWS * digit.extent / math.prod(map(sizes.__getitem__, side)))
    cut = _cut(digit.extent, max(least, BLOCK_BYTES * digit.extent // product.nbytes))
    saves = cut[0].steps >= LEAST_BLOCKS and product.nbytes >= LEAST_GROWTH * sum(x.nbytes for x in product.inputs)
    return cut if saves else []


class _Rewrite:
    """Unless it ``carries`` its sums, each block gives its own, so that no block waits for another."""

    def __init__(self, graph: StepGraph, region: Region, stretches: list[_Stretch], carries: bool = True) -> None:
        self.graph, self.region, self.stretches, self.carries = graph, region, stretches, carries
        self.ready: dict[Tensor, int] = {}  # After how many scans a node is known outside them.
        self.stage: dict[Tensor, int] = {}  # The first scan that can compute it inside.
        self.sinks: dict[int, list[Tensor]] = defaultdict(list)
        self.new: dict[Tensor, Tensor] = {}
        for node in graph.nodes:
            self._find_stage(node)

    def _find_stage(self, node: Tensor) -> None:
        region = self.region
        self.ready[node] = max(map(self.ready.__getitem__, node.inputs), default=0)
        if node not in region.operand_rows and node.op.kind in (Kind.MAP, Kind.VIEW):  # As the logarithm of a sum.
            x = next((x for x in node.inputs if x in region.rows and x not in region.wide), None)
            if x is not None and (digit := ahead(node, x, region.rows[x])) and (own := behind(node, digit)):
                region.rows[node], region.operand_rows[node] = digit, own
        if node in region.operand_rows:
            operands = zip(node.inputs, region.operand_rows[node], strict=True)
            inside = {x for x, own in operands if x in region.wide or (own and region.rows.get(x) == own)}
            self.stage[node] = max(((self.stage if x in inside else self.ready)[x] for x in node.inputs), default=0)
        if node in region.sinks:
            self.sinks[self.stage[node]].append(node)
            self.ready[node] = self.stage[node] + 1

    def outside(self, node: Tensor) -> Tensor:
        for missing in nodes_behind(node, known=self.new):
            with inheriting(missing.origin):
                self.new[missing] = moved(missing, tuple(map(self.new.__getitem__, missing.inputs)))
        return self.new[node]

    def _inside(self, stage: int) -> list[Tensor]:
        found, pending = set(self.sinks[stage]), list(self.sinks[stage])
        while pending:
            for x in pending.pop().inputs:
                if x not in found and (x in self.region.wide or self.ready[x] > stage):
                    found.add(x)
                    pending.append(x)
        return sorted(found, key=lambda node: node.id)

    def _one_block(self, nodes: list[Tensor], stretch: _Stretch, draft: Draft) -> dict[Tensor, Tensor]:
        blocks: dict[Tensor, Tensor] = {}
        ports: dict[tuple[Tensor, Digit], Tensor] = {}

        def operand(x: Tensor, digit: Digit | None) -> Tensor:
            if x in blocks:
                return blocks[x]
            if digit is None:
                return x if isinstance(x.op, Constant) and x.count == 1 else draft.capture(self.outside(x))
            if (x, digit) not in ports:
                ports[x, digit] = draft.slice(stretch.cut(self.outside(x), digit))
            return ports[x, digit]

        for node in nodes:
            with inheriting(node.origin):
                digit, op = self.region.rows.get(node), node.op
                if digit is not None and isinstance(op, Iota):
                    blocks[node] = _counting(node, digit, stretch, draft)
                    continue
                if digit is not None:
                    op = with_length(node, digit.axis, stretch.block_shape(node, digit)[digit.axis])
                blocks[node] = op(*map(operand, node.inputs, self.region.operand_rows[node]))
        return blocks

    def _scan(self, stage: int) -> None:
        rows, sinks, nodes = self.region.rows, self.sinks[stage], self._inside(stage)
        totals = {sink: full(sink.shape, 0, sink.dtype) for sink in sinks if sink not in rows}
        parts: dict[Tensor, list[Tensor]] = {sink: [] for sink in sinks if sink in rows}
        for stretch in self.stretches:
            draft = Draft(stretch.steps)
            carries = {sink: draft.carry(total) for sink, total in totals.items() if self.carries}
            blocks = self._one_block(nodes, stretch, draft)
            draft.next.update((carry, carry + blocks[sink]) for sink, carry in carries.items())
            results = draft.finish({blocks[sink]: blocks[sink] for sink in sinks if sink not in carries})
            for sink in totals:
                if self.carries:
                    totals[sink] = results.last(carries[sink])
                else:
                    totals[sink] += reshape(Sum((0,))(results.stacked(blocks[sink])), sink.shape)
            for sink, own in parts.items():
                own.append(stretch.joined(results.stacked(blocks[sink]), rows[sink].outer(sink)))
        self.new |= totals | {sink: reshape(Concat(1)(*own), sink.shape) for sink, own in parts.items()}

    def run(self) -> StepGraph:
        """Nodes keep their order, but for those that a scan needs earlier."""
        done = 0
        for node in self.graph.nodes:
            while done < self.ready[node]:
                with inheriting(self.sinks[done][0].origin):
                    self._scan(done)
                done += 1
            self.outside(node)
        return self.graph.with_outputs(map(self.new.__getitem__, self.graph.outputs))


def _counting(node: Tensor, digit: Digit, stretch: _Stretch, draft: Draft) -> Tensor:
    """A block of an Iota, from the first number of each of its rows."""
    outer = digit.outer(node)
    inner = node.count // (outer * digit.extent)
    firsts = Iota((outer, digit.extent, 1), node.dtype)() * inner
    own = draft.slice(stretch.cut(firsts, Digit(1, 1, digit.extent)))
    return reshape(own + Iota((inner,), node.dtype)(), stretch.block_shape(node, digit))


def run_in_blocks(graph: StepGraph) -> StepGraph:
    """The same graph if it has no softmax that is worth it."""
    given, passed_over = graph, 0
    while True:
        maxima = [node for node in graph.nodes if isinstance(node.op, Max) and node.inputs[0].nbytes >= LEAST_BYTES]
        if passed_over >= len(maxima):
            return graph if graph is given else prune(graph)
        (scores,), axes = maxima[passed_over].inputs, cast(Max, maxima[passed_over].op).axes
        ways = [(region, cut) for region in regions_around(graph, scores, axes[-1]) if (cut := _stretches(region))]
        ways = [(region, cut) for region, cut in ways if maxima[passed_over] in region.sinks]
        if ways:
            graph = _Rewrite(graph, *max(ways, key=lambda way: way[1][0].steps)).run()
        else:
            passed_over += 1


def _chain_rewrite(graph: StepGraph, region: Region, target: Target) -> _Rewrite | None:
    """None unless one visit to each block does it all, its weights fit the cache, and few of its values are kept."""
    written, first = sum(node.nbytes for node in region.products), region.products[0]
    weights = {x for x, digit in region.uses if digit is None and x not in region.wide}
    kept = sum(sink.nbytes for sink in region.sinks if sink in region.rows)
    is_narrow = 2 * sum(x.nbytes for x in weights) <= target.cache_bytes
    if not is_narrow or written < max(LEAST_CHAIN_CACHES * target.cache_bytes, 4 * kept) or not region.is_consistent:
        return None
    extent, rows = region.rows[first].extent, first.count // first.dims[-1]
    wanted = min(max(rows // (4 * target.threads), CHAIN_ROWS[0]), CHAIN_ROWS[-1])
    cut = _cut(extent, max(1, wanted * extent // rows))
    rewrite = _Rewrite(graph, region, cut, carries=False)
    return rewrite if cut[0].steps >= LEAST_CHAIN_BLOCKS and set(rewrite.sinks) == {0} else None


def run_chains_in_blocks(graph: StepGraph, target: Target) -> StepGraph:
    """The same graph if it has no chain that is worth it."""
    seen: set[Tensor] = set()
    for node in graph.nodes if target.cache_bytes else ():
        is_tall = isinstance(node.op, Einsum) and node.ndim > 1 and node.dims[0] >= LEAST_CHAIN_BLOCKS
        if is_tall and node not in seen and node.count // node.dims[-1] >= LEAST_CHAIN_BLOCKS * CHAIN_ROWS[-1]:
            region = chain_around(graph, node, Digit(0, 1, node.dims[0]))
            seen.update(region.products)
            if (rewrite := _chain_rewrite(graph, region, target)) is not None:
                return run_chains_in_blocks(prune(rewrite.run()), target)
    return graph
