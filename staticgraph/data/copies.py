"""Finding the images that are copies of each other. Each image gets a key, which its copies share."""

from __future__ import annotations

import hashlib

import networkx as nx
import numpy as np

from staticgraph.ir.dtypes import Array

KEY = np.dtype("S16")
# Resizing and JPEG move a thumbnail by less than this share of its own deviation.
CLOSE = 0.04
# More look-alikes than this are no copies, but pictures that differ in detail, such as parts on a conveyor.
MOST_VERSIONS = 8
BLOCK = 256  # Thumbnails that are compared at a time.


def array_keys(images: Array) -> Array:
    """Of the values as float32, so that bytes which are kept as bytes get the same keys."""
    contents = (image.astype("<f4").tobytes() for image in images)
    return np.array([hashlib.blake2b(content, digest_size=KEY.itemsize).digest() for content in contents], KEY)


def _look_alikes(thumbnails: Array) -> nx.Graph[int]:
    """Close thumbnails have close means, so each is compared only with its neighbours in that order."""
    means = thumbnails.mean(axis=1)
    order = np.argsort(means, kind="stable")
    means = means[order]
    rows = thumbnails[order].astype(np.float32)
    rows -= 128  # Now float32 holds every sum of products exactly, so no machine finds other pairs.
    squares = np.einsum("ij,ij->i", rows, rows).astype(np.float64)
    reach = CLOSE * np.sqrt(np.maximum(squares / rows.shape[1] - (means - 128) ** 2, 0))
    graph: nx.Graph[int] = nx.Graph()
    for start in range(0, len(rows), BLOCK):
        own = slice(start, start + BLOCK)
        near = slice(start, np.searchsorted(means, (means[own] + reach[own]).max(), "right"))
        distances = (squares[own, None] + squares[near] - 2 * (rows[own] @ rows[near].T)) / rows.shape[1]
        is_close = distances < np.minimum(reach[own, None], reach[near]) ** 2
        for row in np.flatnonzero(is_close.sum(axis=1) > 1):
            others = np.flatnonzero(is_close[row])[: MOST_VERSIONS + 1]  # Enough to show that they are too many.
            graph.add_edges_from((int(order[start + row]), int(order[start + other])) for other in others)
    return graph


def picture_keys(digests: Array, thumbnails: Array) -> Array:
    """Copies have the same pixels, or are one picture at another size or compression."""
    keys, firsts, places = np.unique(np.ascontiguousarray(digests).view(KEY), return_index=True, return_inverse=True)
    for versions in nx.connected_components(_look_alikes(thumbnails[firsts])):
        if len(versions) <= MOST_VERSIONS:
            keys[list(versions)] = keys[min(versions)]
    return np.asarray(keys[places])
