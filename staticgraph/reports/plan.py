"""A plan: the kernels of one call, and all the memory that it holds."""

from __future__ import annotations

import os

from staticgraph.errors import ArgumentError
from staticgraph.files.markup import DESKTOP, FONT, PHONE, at_each_width, escaped, html_page, html_table, svg_document
from staticgraph.files.text import Rows, format_bytes, format_shape, format_table, printable, shortened
from staticgraph.files.writing import accessing, replace_file
from staticgraph.reports.facts import PlanFacts
from staticgraph.reports.graph_picture import GraphPicture
from staticgraph.reports.highlights import highlights
from staticgraph.reports.kernels import KernelInfo
from staticgraph.reports.memory_picture import MemoryPicture

NUMBER_COLUMNS = (0, 4, 5)


def _kernel_rows(k: KernelInfo, number: str, live: str, depth: int) -> list[tuple[str, ...]]:
    """The kernels of a loop's body follow it."""
    figures = format_shape(k.shape), f"{k.flops / 1e6:.2f}", live
    row = (number, k.phase, "| " * depth + k.name, *figures, shortened(", ".join(k.layers), 40), k.sources[0])
    return [row, *(row for inner in k.body for row in _kernel_rows(inner, "", "", depth + 1))]


class Plan(PlanFacts):
    """Made by ``function.plan(**sizes)``, without allocating its memory or compiling anything."""

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write the memory over time and the fused graph to an ``.svg`` file, or with the text to an ``.html`` one.

        The file is replaced atomically.
        """
        with accessing(path, "write") as file:
            suffix = file.suffix.lower()
        if suffix == ".svg":
            memory, graph = MemoryPicture(self, DESKTOP), GraphPicture(self, DESKTOP)
            parts = [*memory.parts(), f'<g transform="translate(0 {memory.height})">', *graph.parts(), "</g>"]
            replace_file(file, svg_document(DESKTOP, memory.height + graph.height, self._summary, parts).encode())
        elif suffix in (".html", ".htm"):
            replace_file(file, html_page("Plan of a training step" if self.trains else "Plan", self.to_html()))
        else:
            raise ArgumentError(f"draw: got {file.name!r}, expected a name that ends in .svg or .html")

    def to_html(self) -> str:
        """The pictures and the text as one ``<div>`` that fits its place, and needs no script or other file."""
        return self._html(graph_open=True)

    def memory_svg(self, width: int = DESKTOP) -> str:
        """The arena over time alone, as one ``<svg>`` that is laid out for ``width`` pixels, at least 340."""
        if not isinstance(width, int) or width < PHONE:
            raise ArgumentError(f"memory_svg: got width={width!r}, expected an int of at least {PHONE}")
        return MemoryPicture(self, width).svg()

    def _repr_html_(self) -> str:
        return self._html(graph_open=False)

    def _html(self, graph_open: bool) -> str:
        state = ' open=""' if graph_open else ""
        lists = "".join(
            f'<div style="flex:1 1 {PHONE}px"><b>{escaped(title)}</b><ul style="margin:4px 0 16px;padding-left:24px">'
            + "".join(f"<li>{escaped(line)}</li>" for line in lines)
            + "</ul></div>"
            for title, lines in highlights(self).items()
        )
        graph = at_each_width(lambda width: GraphPicture(self, width).svg())
        return (
            f'<div style="font:14px/1.45 {FONT};max-width:{DESKTOP}px;margin:auto"><p>{escaped(self._summary)}</p>\n'
            f"{at_each_width(self.memory_svg)}\n"
            f'<div style="display:flex;flex-wrap:wrap;gap:0 24px;overflow-wrap:anywhere">{lists}</div>\n'
            f"<details{state}><summary>The fused graph</summary>{graph}</details>\n"
            f"<details><summary>The table</summary>{html_table(self._rows, NUMBER_COLUMNS)}</details></div>"
        )

    @property
    def _rows(self) -> Rows:
        rows: list[tuple[str, ...]] = [("#", "phase", "kernel", "shape", "MFLOP", "live", "layer", "source")]
        for index, k in enumerate(self.kernels):
            rows += _kernel_rows(k, str(index), format_bytes(self.live_profile[index]), depth=0)
        return rows

    @property
    def _summary(self) -> str:
        sizes = "".join(f", {name}={size}" for name, size in self.sizes.items())
        sent = f", {format_bytes(self.sent_bytes)} sent" if self.sent_bytes else ""
        kind = "a training step of " if self.trains else ""
        return f"{kind}{len(self.kernels)} kernels on {self.backend}{sizes}, {self.flops / 1e9:.3g} GFLOP{sent}"

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in self.memory.items() if nbytes)
        sections = [format_table(self._rows, NUMBER_COLUMNS)]
        for title, lines in highlights(self).items():
            sections.append("\n  ".join([title, *map(printable, lines)]))
        sections.append(f"{self._summary}\npeak memory {format_bytes(self.peak_bytes)}: {parts}")
        return "\n\n".join(sections)

    def __repr__(self) -> str:
        return f"<Plan: {self._summary}, peak memory {format_bytes(self.peak_bytes)}>"
