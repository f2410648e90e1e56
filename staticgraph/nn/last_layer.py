"""Finding the last layer of a classifier in its graph, so that another can take its place."""

from __future__ import annotations

import math
from typing import NamedTuple

import staticgraph.functions as F
from staticgraph.errors import DTypeError, ShapeError
from staticgraph.ir.graph import Graph, nodes_behind
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.convolution import Convolution
from staticgraph.ops.einsum import Einsum
from staticgraph.runtime.state import Variable


class LastLayer(NamedTuple):
    features: Tensor  # What it reads, as (batch, features).
    variables: set[Variable]  # Its own, and those of whatever follows it.


def _as_rows(product: Tensor, operand: Tensor, classes: int) -> Tensor:
    """A layer that scores each pixel or token is followed by pooling. The mean can as well come first."""
    if math.prod(product.dims[1:]) != classes:
        positions = range(2, operand.ndim) if isinstance(product.op, Convolution) else range(1, operand.ndim - 1)
        operand = F.mean(operand, tuple(positions)) if positions else operand
    return F.cast(F.reshape(operand, (operand.shape[0], math.prod(operand.dims[1:]))), "float32")


def find_last_layer(x: Tensor, scores: Tensor) -> LastLayer:
    """The last matrix product or convolution with weights on the way from ``x`` to ``scores`` of ``(batch, classes)``.

    No name or file layout matters. Returns the ``features`` that it reads, and its ``variables``.

    The features are ``(batch, features)``, and the batch size must be named. Where the layer scores each pixel or
    token, the features are their mean. The variables include those of all that follows the layer.
    """
    if not isinstance(x, Tensor) or not isinstance(scores, Tensor):
        raise DTypeError(f"find_last_layer: got {type(x).__name__} and {type(scores).__name__}, expected two tensors")
    if scores.ndim != 2:
        raise ShapeError(f"find_last_layer: got scores of shape {scores.shape}, expected (batch, classes)")
    if isinstance(fixed := scores.shape[0], int):
        raise ShapeError(f"the model's batch size is fixed at {fixed}; export it with a free batch size, or with 1")
    graph = Graph([scores])
    varying = graph.descendants([x])
    for node in reversed(graph.nodes):
        operands = [operand for operand in node.inputs if operand in varying]
        if isinstance(node.op, Einsum | Convolution) and len(operands) == 1:
            if operands[0].shape[:1] != x.shape[:1] or node.shape[:1] != x.shape[:1]:
                break
            own = set(graph.nodes) - set(nodes_behind(operands[0]))
            return LastLayer(_as_rows(node, operands[0], scores.dims[1]), {v for v in own if isinstance(v, Variable)})
    raise ShapeError(
        "the model's last layer was not found; expected a matrix product or a convolution, with the batch first"
    )
