"""Finding the last layer of an imported classifier, and putting a new one in its place."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import distributed, nn
from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.graph import Graph, nodes_behind
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.convolution import Convolution
from staticgraph.ops.einsum import Einsum
from staticgraph.runtime.state import Variable

NEW_NAME = "last_layer"
RIDGE = 0.05  # Beside features of length 1.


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
    """The last matrix product or convolution of the images' features with weights. No name or file layout matters."""
    if isinstance(fixed := scores.shape[0], int):
        raise ShapeError(f"its batch size is fixed at {fixed}; export it with a free batch size, or with 1")
    graph = Graph([scores])
    varying = graph.descendants([x])
    for node in reversed(graph.nodes):
        operands = [operand for operand in node.inputs if operand in varying]
        if isinstance(node.op, Einsum | Convolution) and len(operands) == 1:
            if operands[0].shape[:1] != x.shape[:1] or node.shape[:1] != x.shape[:1]:
                break
            own = set(graph.nodes) - set(nodes_behind(operands[0]))
            return LastLayer(_as_rows(node, operands[0], scores.dims[1]), {v for v in own if isinstance(v, Variable)})
    raise ShapeError("its last layer was not found; expected a matrix product or a convolution, with the batch first")


class Features(nn.Module):
    """A classifier without its last layer."""

    def __init__(self, classifier: nn.Module, x: Tensor) -> None:
        self.classifier = classifier
        self._dropped = find_last_layer(x, classifier(x)).variables

    def members(self) -> Any:
        return {name: member for name, member in self.classifier.members().items() if member not in self._dropped}

    def forward(self, x: Tensor) -> Tensor:
        return find_last_layer(x, self.classifier(x)).features


class _Head(nn.Module):
    """A linear layer on centred features. Their common part would otherwise cost it most of a short run."""

    def __init__(self, sample: Array, classes: int) -> None:
        centre = sample.mean(axis=0, dtype=np.float64)
        spread = np.sqrt(np.mean((sample - centre) ** 2)) or 1
        # State, so that a resumed run and every rank have the same, whichever backend measured them.
        self.centre, self.spread = (sg.state(np.asarray(value, np.float32)) for value in (centre, spread))
        distributed.broadcast([self.centre, self.spread])
        self.linear = nn.Linear(len(centre), classes, initialW=0)

    def forward(self, features: Tensor) -> Any:
        return self.linear((features - self.centre) / self.spread)


class WithNewLayer(nn.Module):
    def __init__(self, body: Features, sample: Array, classes: int) -> None:
        """``sample`` holds the features of some training images."""
        self.body, self.head = body, _Head(sample, classes)

    def members(self) -> Any:
        kept, name = self.body.members(), NEW_NAME
        while any(key.startswith(f"{name}.") for key in kept):  # The model was fine-tuned before.
            name += "_"
        return kept | {name: self.head}

    def forward(self, x: Tensor) -> Any:
        return self.head(self.body(x))


def probe_error(features: Array, labels: Array) -> float:
    """How badly a linear layer does on these features: the leave-one-out square error of a ridge regression."""
    if not np.isfinite(features).all():
        return math.inf
    rows = features.astype(np.float64)
    # By their whole length, so that features which barely differ count as poor.
    rows = (rows - rows.mean(axis=0)) / (np.sqrt(np.mean(np.sum(rows**2, axis=1))) or 1)
    targets = (labels[:, None] == np.unique(labels)).astype(np.float64)
    inverse = np.linalg.inv(rows @ rows.T + 1 + RIDGE * np.eye(len(rows)))  # The 1 stands for a bias.
    return float(np.mean(np.sum((inverse @ targets / np.diag(inverse)[:, None]) ** 2, axis=1)))
