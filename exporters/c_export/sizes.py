"""The tables of sizes.h as C."""

from __future__ import annotations

from collections.abc import Callable

from staticgraph.backends.native.sizes import FORMULA, formula_rows, grid_table, patched_slots
from staticgraph.exporters.c_export.printed import Printed
from staticgraph.exporters.c_export.text import initializer


def _integer(value: int) -> str:
    """C has no literal for the least int64."""
    return f"{value + 1}-1" if value == -(2**63) else str(value)


class SizeTables:
    def __init__(self, plan: Printed) -> None:
        assert plan.formulas is not None
        self.image, self.rows, self.slots = plan.image, formula_rows(plan.formulas), patched_slots(plan.image)

    def flash_bytes(self, word_bytes: int) -> int:
        words = 3 * len(self.slots) + len(grid_table(self.image))
        return FORMULA.itemsize * (len(self.rows) + 1) + word_bytes * (words + 8)

    def arrays(self, number: int, moving_place: Callable[[int], int], base_of: Callable[[int], str]) -> list[str]:
        """Each ends with a row that stands for nothing."""
        formulas = [f"{{{_integer(a)},{b},'{operation}'}}" for a, b, operation in self.rows]
        patches = [f"{{{moving_place(at)},{slot},{base_of(at)}}}" for at, slot in self.slots.items()]
        grids = list(map(str, grid_table(self.image, moving_place)))
        return [
            f"static const sg_formula sg_formulas{number}[] = {initializer([*formulas, '{0,0,0}'], 8)};",
            f"static const sg_patch sg_patches{number}[] = {initializer([*patches, '{-1,0,0}'], 8)};",
            f"static const sg_int sg_grids{number}[] = {initializer(grids, 20)};",
        ]
