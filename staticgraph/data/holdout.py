"""Dividing images between the training, validation and test sets."""

from __future__ import annotations

import hashlib

import numpy as np

from staticgraph.data.request import Request
from staticgraph.errors import FormatError
from staticgraph.ir.dtypes import Array

TEST_SHARE = 0.2
PURPOSES = ("test", "validation")


def _by_class(order: Array, labels: Array) -> list[Array]:
    order = order[np.argsort(labels[order], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def _count(share: float, size: int) -> int:
    """A class gives at least one, unless that is its only one, and keeps one."""
    return min(max(1, round(share * size)), size - 1)


def _by_position(labels: Array, share: float, seed: int, purpose: str) -> Array:
    order = np.random.default_rng([seed, PURPOSES.index(purpose), len(PURPOSES)]).permutation(len(labels))
    mask = np.zeros(len(labels), bool)
    for rows in _by_class(order, labels):
        mask[rows[: _count(share, len(rows))]] = True
    return mask


def _in_several_classes(labels: Array, keys: Array) -> Array:
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    return np.isin(places, places[labels != labels[firsts][places]])


def _by_content(labels: Array, keys: Array, disputed: Array, share: float, seed: int, purpose: str) -> Array:
    """An image's lot depends on nothing but itself, so a new one moves a class's boundary by one place at most."""
    salt = f"{seed} {purpose} ".encode()
    lots = np.array([hashlib.sha256(salt + key).digest() for key in keys.tolist()], "S32")
    mask = np.zeros(len(labels), bool)
    for rows in _by_class(np.arange(len(labels)), labels):
        candidates = np.unique(lots[rows[~disputed[rows]]])
        mask[rows] = np.isin(lots[rows], candidates[: _count(share, len(np.unique(lots[rows])))])
    return mask


def held_out(labels: Array, keys: Array, share: float, request: Request, purpose: str, source: object) -> Array:
    """A mask of the rows to set aside. Rows with one key are copies, and stay together."""
    disputed = _in_several_classes(labels, keys)  # Such an image has no right answer to score.
    # Where every image is in several classes, no split can flatter the score.
    if request.split_by_position or disputed.all():
        mask = _by_position(labels, share, request.seed, purpose)
    else:
        mask = _by_content(labels, keys, disputed, share, request.seed, purpose)
    if not mask.any():
        raise FormatError(
            f"{source}: each class has one image to train on, copies aside, so none is left for a {purpose} set"
        )
    return mask


def leaked(labels: Array, keys: Array, rows: Array, scored: Array) -> Array:
    """A mask over ``rows``: those with a copy among the ``scored`` rows, which would flatter their score."""
    return np.asarray(np.isin(keys[rows], keys[scored]) & ~_in_several_classes(labels, keys)[rows])
