"""The fused graph: one row for each kernel, in the order that they run, and an arc for each value passed on."""

from __future__ import annotations

import math
from collections.abc import Iterator

from staticgraph.files.markup import BOLD, DESKTOP, GREY, TABLET, Heading, escaped, svg_box, svg_document, svg_text
from staticgraph.files.text import format_bytes, format_shape, shortened
from staticgraph.ir.program import Program, sources
from staticgraph.ir.tensor import Tensor
from staticgraph.reports.facts import PlanFacts
from staticgraph.reports.kernels import PHASE_COLOURS, KernelInfo

ROW, MARGIN, LETTER = 20, 4, 6.2  # The last is the width of a character of a row.
COLUMNS = {"shape": 12, "MFLOP": 195, "layer": 210, "source": 380}  # From the right edge of the boxes.
MOST_ROWS = 2000
SMALLEST_SHARE = 200  # Arcs of values below this share of the largest would only hide the others.


def _edges(program: Program, rows: int) -> dict[tuple[int, int], int]:
    """The bytes that go from one kernel to another."""
    writer: dict[Tensor, int] = {}
    edges: dict[tuple[int, int], int] = {}
    for index, kernel in enumerate(program.kernels[:rows]):
        for value in dict.fromkeys(value for node in kernel.reads for value in sources(node)):
            if value in writer:
                edges[writer[value], index] = edges.get((writer[value], index), 0) + value.nbytes
        writer.update(dict.fromkeys(kernel.writes, index))
    return edges


class GraphPicture:
    """A narrow one leaves out the columns that the table has too."""

    def __init__(self, plan: PlanFacts, width: int) -> None:
        self.plan, self.width = plan, width
        self.shown = plan.kernels[:MOST_ROWS]
        self.left = width // 5  # Of the boxes. The arcs lie before it.
        self.right = min(self.left + 350, width - MARGIN)
        names = list(COLUMNS)[: 4 if width >= DESKTOP else 2 if width >= TABLET else 0]
        self.columns = {name: self.right + COLUMNS[name] for name in names}
        self.heading = self._heading()
        self.top = self.heading.bottom + 28
        self.height = round(self.top + ROW * (len(self.shown) + 2))

    def _heading(self) -> Heading:
        heading, kernels = Heading(MARGIN, self.width - MARGIN), self.plan.kernels
        heading.bottom = 8
        operators = sum(len(kernel.ops) for kernel in kernels)
        heading.text(f"The fused graph: {operators} operators in {len(kernels)} kernels", 17, BOLD)
        for hint in (
            "Kernels run from top to bottom. Each is one pass over its data; point at it to see what is fused.",
            "An arc is a value that one kernel leaves in memory for a later one. Thicker is larger.",
        ):
            heading.text(hint, 13, GREY)
        phases = {kernel.phase for kernel in self.shown}
        heading.legend({phase: colour for phase, colour in PHASE_COLOURS.items() if phase in phases})
        return heading

    def _arcs(self) -> Iterator[str]:
        rows, x = len(self.shown), self.left
        edges = _edges(self.plan.program, rows)
        largest = max(edges.values(), default=1)
        for (first, last), nbytes in edges.items():
            if nbytes * SMALLEST_SHARE < largest and last - first > 8:
                continue
            top, bottom = self.top + (first + 0.65) * ROW, self.top + (last + 0.35) * ROW
            reach = 4 + (x - 10) * math.sqrt((last - first) / max(rows, 40))
            bend = min(reach, (bottom - top) / 2)
            path = f"M{x} {top:.0f}q{-reach:.0f} 0 {-reach:.0f} {bend:.0f}V{bottom - bend:.0f}"
            colour, width = PHASE_COLOURS[self.shown[first].phase], 0.6 + 2.4 * math.sqrt(nbytes / largest)
            tip = escaped(f"{format_bytes(nbytes)} from kernel {first} to kernel {last}")
            yield (
                f'<path d="{path}Q{x - reach:.0f} {bottom:.0f} {x} {bottom:.0f}" fill="none" stroke="{colour}" '
                f'stroke-width="{width:.1f}"><title>{tip}</title></path>'
            )

    def _cell(self, column: str, y: float, text: str, size: int = 11, style: str = "") -> str:
        return svg_text(self.columns[column], y, text, size, "end" if column == "MFLOP" else "start", style)

    def _row(self, index: int, kernel: KernelInfo) -> Iterator[str]:
        y, room = self.top + index * ROW, int((self.right - self.left - 40) / LETTER)
        tip = [f"{kernel.phase}: {', '.join(kernel.ops)}", *(f"layer {layer}" for layer in kernel.layers)]
        tip += [*kernel.sources, *(f"each step: {inner.name}" for inner in kernel.body if inner.phase != "setup")]
        yield svg_box(self.left, y + 1, self.right - self.left, ROW - 2, PHASE_COLOURS[kernel.phase], tip)
        yield svg_text(self.left + 32, y + 14, str(index), 11, "end", "pointer-events:none")
        yield svg_text(self.left + 40, y + 14, shortened(kernel.name, room), 11, style="pointer-events:none")
        cells = {
            "shape": shortened(format_shape(kernel.shape), 20),
            "MFLOP": f"{kernel.flops / 1e6:.2f}",
            "layer": shortened(", ".join(kernel.layers), 28),
            "source": shortened(kernel.sources[0], 22),
        }
        for column in self.columns:
            yield self._cell(column, y + 14, cells[column], style=GREY if column == "source" else "")

    def parts(self) -> list[str]:
        parts = [*self.heading.parts, svg_text(self.left + 40, self.top - 6, "kernel", style=BOLD)]
        parts += [self._cell(column, self.top - 6, column, 12, BOLD) for column in self.columns]
        parts += self._arcs()
        for index, kernel in enumerate(self.shown):
            parts += self._row(index, kernel)
        if rest := len(self.plan.kernels) - len(self.shown):
            parts.append(svg_text(MARGIN, self.height - ROW, f"and {rest} more kernels, which str(plan) lists"))
        return parts

    def svg(self) -> str:
        return svg_document(self.width, self.height, "The kernels of one call", self.parts())
