"""Putting a new last layer on an imported classifier."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import staticgraph as sg
from staticgraph import Tensor, distributed, nn
from staticgraph.cli.arrays import Array

NEW_NAME = "last_layer"
RIDGE = 0.05  # Beside features of length 1.


class Features(nn.Module):
    """A classifier without its last layer."""

    def __init__(self, classifier: nn.Module, x: Tensor) -> None:
        self.classifier = classifier
        self._dropped = nn.find_last_layer(x, classifier(x)).variables

    def members(self) -> Any:
        return {name: member for name, member in self.classifier.members().items() if member not in self._dropped}

    def forward(self, x: Tensor) -> Tensor:
        return nn.find_last_layer(x, self.classifier(x)).features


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
