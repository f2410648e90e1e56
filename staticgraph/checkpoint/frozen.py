"""Portable C leaves its frozen weights out of a checkpoint. A note ties the checkpoint to them."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace

from staticgraph.checkpoint.storage import Checkpoint, escaped
from staticgraph.errors import FormatError
from staticgraph.ir.dtypes import Array

FROZEN_KEY = "frozen_crc32"


def listed_sums(frozen: Mapping[str, Array]) -> bytes:
    """A JSON object with the CRC-32 of each array."""
    sums = {escaped(name): zlib.crc32(array.tobytes()) for name, array in frozen.items()}
    return json.dumps(sums, sort_keys=True, separators=(",", ":")).encode()


def frozen_note(frozen: Mapping[str, Array]) -> dict[str, str]:
    return {FROZEN_KEY: f"{zlib.crc32(listed_sums(frozen)):08x}"} if frozen else {}


def with_frozen(stored: Checkpoint, frozen: Mapping[str, Array], source: str) -> Checkpoint:
    """The whole state, if these are the weights that the checkpoint left out."""
    if frozen_note(frozen) != {FROZEN_KEY: stored.metadata[FROZEN_KEY]}:
        problem = "leaves out frozen weights, and this function's are not the same, so nothing was loaded"
        raise FormatError(f"{source} {problem}; first load the weights that the step was exported with")
    notes = {key: value for key, value in stored.metadata.items() if key != FROZEN_KEY}
    return replace(stored, arrays=dict(frozen) | stored.arrays, metadata=notes)
