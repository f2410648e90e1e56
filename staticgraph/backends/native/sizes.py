"""The tables from which sizes.h fills an image for the sizes of a call."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from staticgraph.backends.native.image import Image
from staticgraph.ir.extents import Extent
from staticgraph.ir.formulas import GUARD, Formulas

OPERATIONS = {"//": "/", "==": "=", "min": "v", "max": "^", GUARD: "g"}  # The others are one character already.
FORMULA = np.dtype([("a", np.int64), ("b", np.int32), ("operation", "S1")], align=True)  # An sg_formula.


def formula_rows(formulas: Formulas) -> list[tuple[int, int, str]]:
    """The members of an ``sg_formula`` for each slot."""
    rows = [(slot, 0, "s") for slot in range(len(formulas.names))]
    return rows + [
        (row, 0, "c") if isinstance(row, int) else (row[1], row[2], OPERATIONS.get(row[0], row[0]))
        for row in formulas.rows
    ]


def patched_slots(image: Image) -> dict[int, int]:
    """By the place of each word that is an extent."""
    return {place: word.slot for place, word in enumerate(image.words) if type(word) is Extent}


def grid_table(image: Image, moved: Callable[[int], int] = int) -> list[int]:
    return [*(word for grid, start in image.grids.items() for word in (moved(start), len(grid.counts))), -1]
