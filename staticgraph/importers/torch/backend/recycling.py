"""Memory for the gradients of large parameters.

Each step frees them, and the allocator gives the pages back to the system. Clearing new ones takes 4 to 6% of a
transformer's step. So a parameter keeps the memory, which raises no peak: the backward pass needs it beside the arena.
"""

from __future__ import annotations

import weakref

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from staticgraph.backends.storage import aligned_empty
from staticgraph.ir.dtypes import UINT8, Array

LEAST_BYTES = 128 << 10
MOST_BLOCKS = 2  # One holds the gradient so far, and the other what is added to it.

_blocks = WeakIdKeyDictionary()


def gradient_memory(x: object) -> Array | None:
    """Bytes that nobody else refers to, unless ``x`` is no large parameter."""
    if not isinstance(x, torch.nn.Parameter) or x.nbytes < LEAST_BYTES:
        return None
    # It is taken out meanwhile, so that no other thread finds the same block free.
    kept: list[tuple[Array, weakref.ref[Array]]] = _blocks.pop(x, [])
    free = next((own for own, user in kept if user() is None and own.nbytes == x.nbytes), None)
    block = aligned_empty((x.nbytes,), UINT8, "a gradient") if free is None else free
    array = np.frombuffer(block.data, UINT8)  # Every view of it refers to this array, and not to the block.
    _blocks[x] = [*(pair for pair in kept if pair[0] is not block), (block, weakref.ref(array))][-MOST_BLOCKS:]
    return array
