"""Finding chains of narrow layers over many rows, whose values can stay in a core's cache a block of rows at a time.

A block has up to 192 rows. The weights must fit half that cache, the products must write eight times its size, and no
row may wait for a sum over the rows, as it does in a batch norm.
"""

from __future__ import annotations

import heapq

from staticgraph.ir.graph import Graph
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.elementwise import is_function
from staticgraph.ops.indexing import Take
from staticgraph.ops.shaping import Reshape, Transpose
from staticgraph.passes.loops.regions import Region, SubAxis, ahead, behind, summed


class _Search:
    """Takes in all that works row by row but lookups, whose tables are large. It follows what a product leads to."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.region = graph, Region()
        self.pending: list[tuple[Tensor, SubAxis, bool]] = []
        self.followed: set[Tensor] = set()

    def visit(self, node: Tensor, row: SubAxis, follows: bool) -> None:
        region = self.region
        if node not in region.wide:
            if isinstance(node.op, Take) or (operand_rows := behind(node, row)) is None:
                return
            region.wide.add(node)
            region.rows[node], region.operand_rows[node] = row, operand_rows
            self.pending += [(x, own, False) for x, own in zip(node.inputs, operand_rows, strict=True) if own]
            if isinstance(node.op, Einsum):
                region.products.append(node)
                follows = True
        if follows and node not in self.followed:
            self.followed.add(node)
            outside = [user for user in self.graph.users(node) if not self.passes_on(node, user)]
            if outside or self.graph.is_output(node):
                region.sinks[node] = None

    def passes_on(self, x: Tensor, user: Tensor) -> bool:
        """False if that user needs x whole."""
        region = self.region
        if (row := ahead(user, x, region.rows[x])) is not None:
            if isinstance(user.op, Take) or behind(user, row) is None:
                return False
            self.pending.append((user, row, True))
        elif (operand_rows := summed(user, x, region.rows[x])) is None:
            return False
        elif user not in region.sinks:
            region.sinks[user], region.operand_rows[user] = None, operand_rows
            self.pending += [(other, own, False) for other, own in zip(user.inputs, operand_rows, strict=True) if own]
        return True

    def join_sums(self) -> None:
        """The gradients of a weight that is used many times are added within each block."""
        region, graph = self.region, self.graph
        pending = [(user.id, user) for sink in region.sinks for user in graph.users(sink)]
        heapq.heapify(pending)
        while pending:
            _, node = heapq.heappop(pending)
            is_linear = is_function(node, "add") or isinstance(node.op, Reshape | Transpose)
            own = (x in region.sinks and x not in region.rows and not graph.is_output(x) for x in node.inputs)
            if is_linear and all(own) and all(len(graph.users(x)) == 1 for x in node.inputs):
                for x in set(node.inputs):
                    del region.sinks[x]
                    region.wide.add(x)
                region.sinks[node], region.operand_rows[node] = None, (None,) * len(node.inputs)
                for user in graph.users(node):
                    heapq.heappush(pending, (user.id, user))


def chain_around(graph: Graph, product: Tensor, row: SubAxis) -> Region:
    search = _Search(graph)
    search.pending.append((product, row, True))
    while search.pending:
        search.visit(*search.pending.pop())
    search.join_sums()
    return search.region
