"""Random flips and shifts, as part of the training step's graph."""

from __future__ import annotations

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import Tensor

MOST_SHIFT = 0.08  # Of a side.


def augmented(x: Tensor, kind: str) -> Tensor:
    """Each image of ``(batch, channels, height, width)`` draws its own. A shift repeats the pixels at the edge."""
    each = (x.shape[0], 1, 1, 1)
    if kind != "shifts":
        x = F.where(sg.random.bernoulli(0.5, each), F.flip(x, 3), x)
    if kind != "flips":
        for axis, side in enumerate(x.dims[2:], 2):
            reach = max(1, round(MOST_SHIFT * side))
            places = np.arange(side, dtype=np.int32).reshape([side if i == axis else 1 for i in range(4)])
            moved = sg.random.randint(-reach, reach + 1, each) + places
            x = F.take_along_axis(x, F.minimum(F.maximum(moved, 0), side - 1), axis)
    return x
