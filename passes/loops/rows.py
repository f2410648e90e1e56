"""Finding the rows of a batch that never meet in a loop, so that each thread can run all steps on its own rows.

Those rows are the thread's *partition*, and it needs no barrier between steps. Dropout in a body rules this out.
"""

from __future__ import annotations

import networkx as nx

from staticgraph.ir.tensor import Tensor
from staticgraph.ops.loop import Body
from staticgraph.passes.links import links_of, with_length


def batch_axes(body: Body) -> dict[Tensor, int]:
    """The axis of each node that goes with the first of the largest carry. Empty unless its rows are independent."""
    largest = max(body.carries, key=lambda carry: carry.count, default=None)
    if largest is None or not largest.ndim:
        return {}
    links = {node: links_of(node) for node in body.nodes}
    same: nx.Graph[tuple[Tensor, int]] = nx.Graph()
    for node, own in links.items():
        for axis, others in own.items():
            pairs = zip(node.inputs, others, strict=True)
            same.add_edges_from(((node, axis), (x, other)) for x, other in pairs if other is not None)
    same.add_edges_from(
        ((port, 0), (value, 0)) for port, value in zip(body.carries, body.next_carries, strict=True) if port.ndim
    )
    batch = nx.node_connected_component(same, (largest, 0))
    axes = dict(batch)
    if len(axes) < len(batch) or any(axes.get(value, 0) for value in (*body.next_carries, *body.collected)):
        return {}  # A node has the batch twice, or a result does not have it first.
    for node, own in links.items():
        expected = own.get(axes[node]) if node in axes else (None,) * len(node.inputs)
        if expected != tuple(map(axes.get, node.inputs)):
            return {}
    return axes


def with_rows(body: Body, axes: dict[Tensor, int], rows: int) -> Body:
    def build(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        op = with_length(node, axes[node], rows) if node in axes else node.op
        return op(*inputs) if inputs or node in axes else node

    return body.rebuild(build)
