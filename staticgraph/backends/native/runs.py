"""The innermost loop of a gather, where memory runs along an axis on which that pads or slides a window.

It covers only the elements that are inside the operand, so it needs no test for each, and vectorizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from staticgraph.codegen.nest import braces


@dataclass(frozen=True)
class Chunk:
    """A ``Run`` of ``n`` elements, which ``i`` counts."""

    first: str
    count = "n"

    def reading(self, name: str, step: int, start: str, size: str, lines: Sequence[str]) -> list[str]:
        return _inside("i", self.count, name, size, step, f"{self.first} * {step} + {start}", lines)

    def written(self, name: str, step: int, start: str, size: str, lines: Sequence[str]) -> list[str]:
        return _inside(name, size, "i", self.count, step, f"{start} - {self.first}", lines)


def _inside(counter: str, count: str, image: str, size: str, step: int, shift: str, lines: Sequence[str]) -> list[str]:
    """``lines`` for each ``counter`` in [0, count) whose ``image = counter * step + shift`` is in [0, size)."""
    gap = abs(step)
    lead = "shift" if step > 0 else f"({size} - 1 - shift)"
    # C rounds a negative quotient the other way, but that bound then gives way to 0 or leaves the loop empty.
    low, high = (f"({edge} - {lead} + {gap - 1}) / {gap}" for edge in ("0", size))
    bounds = [
        f"const sg_int shift = {shift};",
        f"const sg_int low = SG_MAX(0, {low});",
        f"const sg_int high = SG_MIN({count}, {high});",
    ]
    body = [f"const sg_int {image} = {counter} * {step} + shift;", *lines]
    loop = braces(f"for (sg_int {counter} = low; {counter} < high; {counter}++)", body)
    return braces("", [*bounds, "SG_VECTORIZE", *loop])
