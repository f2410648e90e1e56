"""Integer formulas of the named sizes, and the guards under which a plan holds, as one straight-line program.

Every number has a slot. The first slots are the named sizes, and each later one is a constant, an operation on two
earlier slots, or a guard, which says that two slots are equal. A call with new sizes runs the program once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from staticgraph.ir.dtypes import Array


class Operation(NamedTuple):
    on_ints: Callable[[int, int], int]
    on_arrays: Callable[[Any, Any], Array]
    text: str  # In Python.


OPERATIONS = {
    "+": Operation(operator.add, np.add, "{0} + {1}"),
    "-": Operation(operator.sub, np.subtract, "{0} - {1}"),
    "*": Operation(operator.mul, np.multiply, "{0} * {1}"),
    "//": Operation(operator.floordiv, np.floor_divide, "{0} // {1}"),
    "%": Operation(operator.mod, np.remainder, "{0} % {1}"),
    "<": Operation(operator.lt, lambda a, b: np.less(a, b).astype(np.int64), "1 if {0} < {1} else 0"),
    "==": Operation(operator.eq, lambda a, b: np.equal(a, b).astype(np.int64), "1 if {0} == {1} else 0"),
    "min": Operation(min, np.minimum, "{0} if {0} < {1} else {1}"),
    "max": Operation(max, np.maximum, "{1} if {0} < {1} else {0}"),
}
GUARD = "guard"
INTERPRETED_EVALUATIONS = 8

Row: TypeAlias = int | tuple[str, int, int]


@dataclass(eq=False)
class Formulas:
    """It only grows, and another thread may evaluate it meanwhile."""

    names: tuple[str, ...]
    rows: list[Row]  # For the slots after the names.

    def __post_init__(self) -> None:
        self._evaluations = 0
        self._compiled: tuple[int, Callable[..., list[int] | None]] | None = None  # With its number of rows.

    @property
    def slots(self) -> int:
        return len(self.names) + len(self.rows)

    def add(self, row: Row) -> int:
        self.rows.append(row)
        return self.slots - 1

    def only_for(self, sizes: Sequence[int]) -> Formulas:
        narrower = Formulas(self.names, self.rows.copy())
        for slot, size in enumerate(sizes):
            narrower.add((GUARD, slot, narrower.add(size)))
        return narrower

    def within(self, limits: Iterable[tuple[int, int]]) -> Formulas:
        """For the sizes at which each of these slots is at most its limit."""
        narrower = Formulas(self.names, self.rows.copy())
        for slot, limit in limits:
            narrower.add((GUARD, slot, narrower.add(("min", slot, narrower.add(limit)))))
        return narrower

    def evaluate(self, sizes: Sequence[int]) -> list[int] | None:
        """The value of each slot, or None if a guard fails."""
        self._evaluations += 1
        try:
            if self._compiled is None and self._evaluations <= INTERPRETED_EVALUATIONS:
                return self._interpret(sizes)
            return self.compiled()(*sizes)
        except ZeroDivisionError:
            return None

    def _interpret(self, sizes: Sequence[int]) -> list[int] | None:
        values = list(sizes)
        for row in self.rows:
            if isinstance(row, int):
                values.append(row)
            elif row[0] != GUARD:
                values.append(int(OPERATIONS[row[0]].on_ints(values[row[1]], values[row[2]])))
            elif values[row[1]] == values[row[2]]:
                values.append(0)
            else:
                return None
        return values

    def compiled(self) -> Callable[..., list[int] | None]:
        """As one Python function, which takes milliseconds to make and is several times as fast."""
        if self._compiled is None or self._compiled[0] != len(self.rows):
            texts = [f"v{slot}" for slot in range(len(self.names))]
            lines = [f"def evaluate({', '.join(texts)}):"]
            for row in self.rows:
                if isinstance(row, int):
                    texts.append(str(row))
                elif row[0] == GUARD:
                    lines.append(f" if {texts[row[1]]} != {texts[row[2]]}: return None")
                    texts.append("0")
                else:
                    lines.append(f" v{len(texts)} = {OPERATIONS[row[0]].text.format(texts[row[1]], texts[row[2]])}")
                    texts.append(f"v{len(texts)}")
            namespace: dict[str, Any] = {}
            exec("\n".join([*lines, f" return [{', '.join(texts)}]"]), namespace)
            self._compiled = len(texts) - len(self.names), namespace["evaluate"]
        return self._compiled[1]

    def evaluate_all(self, points: Array) -> tuple[Array, list[Any]]:
        """For each row of sizes, whether all guards hold. Then the values of each slot."""
        holds, values = np.ones(len(points), bool), list[Any](points.T)
        with np.errstate(all="ignore"):
            for row in self.rows:
                if isinstance(row, int):
                    values.append(row)
                elif row[0] == GUARD:
                    holds &= values[row[1]] == values[row[2]]
                    values.append(0)
                else:
                    values.append(OPERATIONS[row[0]].on_arrays(values[row[1]], values[row[2]]))
        return holds, values
