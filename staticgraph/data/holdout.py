"""Setting a share of each class aside."""

from __future__ import annotations

import numpy as np

from staticgraph.errors import FormatError
from staticgraph.ir.dtypes import Array

TEST_SHARE = 0.2
PURPOSES = ("test", "validation")


def held_out(labels: Array, share: float, seed: int, purpose: str, source: object) -> Array:
    """A mask of the rows to set aside. A class gives at least one, unless that is its only one, and keeps one."""
    order = np.random.default_rng([seed, PURPOSES.index(purpose), len(PURPOSES)]).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    mask = np.zeros(len(labels), bool)
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        mask[rows[: min(max(1, round(share * len(rows))), len(rows) - 1)]] = True
    if not mask.any():
        raise FormatError(f"{source}: each class has one image to train on, so none is left for a {purpose} set")
    return mask
