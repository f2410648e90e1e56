"""The tables from which ``sizes.c.in`` fills an image for the sizes of a call."""

from __future__ import annotations

from collections.abc import Callable

from staticgraph.exporters.c_export.printed import Printed
from staticgraph.exporters.c_export.text import initializer
from staticgraph.ir.extents import Extent
from staticgraph.ir.formulas import GUARD

OPERATORS = {"//": "/", "==": "=", "min": "v", "max": "^", GUARD: "g"}  # The others are one character already.
FORMULA_BYTES = 16


class SizeTables:
    def __init__(self, plan: Printed) -> None:
        assert plan.formulas is not None
        self.plan, formulas = plan, plan.formulas
        self.rows = [("s", slot, 0) for slot in range(len(formulas.names))]
        for row in formulas.rows:
            self.rows.append(("c", row, 0) if isinstance(row, int) else (OPERATORS.get(row[0], row[0]), *row[1:]))
        self.grids = {
            start: [self._slot(number) for axis in zip(grid.counts, grid.strides, strict=True) for number in axis]
            for grid, start in plan.image.grids.items()
        }

    def _slot(self, number: object) -> int:
        if isinstance(number, Extent):
            return number.slot
        assert isinstance(number, int)
        self.rows.append(("c", number, 0))
        return len(self.rows) - 1

    def flash_bytes(self, word_bytes: int) -> int:
        words = 3 * len(self.plan.formula_places()) + sum(2 + len(axes) for axes in self.grids.values())
        return FORMULA_BYTES * (len(self.rows) + 1) + word_bytes * (words + len(self.plan.resizing_setup()) + 8)

    def arrays(self, number: int, moving_place: Callable[[int], int], base_of: Callable[[int], str]) -> list[str]:
        """Each ends with a row that stands for nothing."""
        words = self.plan.image.words
        formulas = [f"{{{a},{b},'{operator}'}}" for operator, a, b in self.rows]
        patches = [f"{{{moving_place(at)},{words[at].slot},{base_of(at)}}}" for at in self.plan.formula_places()]
        grids = [word for start, axes in self.grids.items() for word in (moving_place(start), len(axes) // 2, *axes)]
        resizing = self.plan.resizing_setup()
        return [
            f"static const sg_formula sg_formulas{number}[] = {initializer([*formulas, '{0,0,0}'], 8)};",
            f"static const sg_patch sg_patches{number}[] = {initializer([*patches, '{-1,0,0}'], 8)};",
            f"static const sg_int sg_grids{number}[] = {initializer([*map(str, grids), '-1'], 20)};",
            f"static const sg_int sg_resizing{number}[] = {initializer([*map(str, resizing), '-1'], 20)};",
        ]
