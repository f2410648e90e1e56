"""A plan: the kernels of one call, and all the memory that it holds."""

from __future__ import annotations

import os

from staticgraph.errors import ArgumentError
from staticgraph.files.text import (
    FONT,
    Rows,
    as_path,
    escaped,
    format_bytes,
    format_shape,
    format_table,
    html_table,
    shortened,
    svg_document,
    write_text,
)
from staticgraph.passes.planning.memory import blocks_of, live_profile
from staticgraph.reports.facts import PlanFacts
from staticgraph.reports.graph_picture import graph_height, graph_parts, graph_svg
from staticgraph.reports.kernels import KernelInfo
from staticgraph.reports.memory_picture import HEIGHT, WIDTH, memory_parts, memory_svg

NUMBER_COLUMNS = (0, 4, 5)


def _kernel_rows(k: KernelInfo, number: str, live: str, depth: int) -> list[tuple[str, ...]]:
    """The kernels of a loop's body follow it."""
    figures = format_shape(k.shape), f"{k.flops / 1e6:.2f}", live
    row = (number, k.phase, "| " * depth + k.name, *figures, shortened(", ".join(k.layers), 40), k.sources[0])
    return [row, *(row for inner in k.body for row in _kernel_rows(inner, "", "", depth + 1))]


class Plan(PlanFacts):
    """Made by ``function.plan(**sizes)``, without allocating its memory or compiling anything."""

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write the memory over time and the fused graph to an ``.svg`` file, or with the table to an ``.html`` one."""
        file = as_path(path, "draw")
        if file.suffix.lower() == ".svg":
            parts = [*memory_parts(self), f'<g transform="translate(0 {HEIGHT})">', *graph_parts(self), "</g>"]
            text = svg_document(WIDTH, HEIGHT + graph_height(self), self._summary, parts)
        elif file.suffix.lower() in (".html", ".htm"):
            head = f'<meta charset="utf-8"><title>Plan: {escaped(self._summary)}</title>'
            text = f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>\n{self.to_html()}\n</body></html>\n'
        else:
            raise ArgumentError(f"draw: got {file.name!r}, expected a name that ends in .svg or .html")
        write_text(file, text, "draw")

    def to_html(self) -> str:
        """The pictures and the table as one ``<div>``, which needs no script, style sheet or other file."""
        return self._html(graph_open=True)

    def memory_svg(self) -> str:
        """The arena over time alone, as one ``<svg>``."""
        return memory_svg(self)

    def _repr_html_(self) -> str:
        return self._html(graph_open=False)

    def _html(self, graph_open: bool) -> str:
        state = ' open=""' if graph_open else ""
        return (
            f'<div style="font:14px {FONT};max-width:{WIDTH}px;margin:auto"><p>{escaped(self._summary)}</p>\n'
            f"{memory_svg(self)}\n"
            f"<details{state}><summary>The fused graph</summary>{graph_svg(self)}</details>\n"
            f"<details><summary>The table</summary>{html_table(self._rows, NUMBER_COLUMNS)}</details></div>"
        )

    @property
    def _rows(self) -> Rows:
        rows: list[tuple[str, ...]] = [("#", "phase", "kernel", "shape", "MFLOP", "live", "layer", "source")]
        live = live_profile(blocks_of(self.program)) + [0] * len(self.kernels)
        for index, k in enumerate(self.kernels):
            rows += _kernel_rows(k, str(index), format_bytes(live[index]), depth=0)
        return rows

    @property
    def _summary(self) -> str:
        sizes = "".join(f", {name}={size}" for name, size in self.sizes.items())
        sent = f", {format_bytes(self.sent_bytes)} sent" if self.sent_bytes else ""
        return f"{len(self.kernels)} kernels on {self.backend}{sizes}, {self.flops / 1e9:.3g} GFLOP{sent}"

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in self.memory.items() if nbytes)
        table = format_table(self._rows, NUMBER_COLUMNS)
        return f"{table}\n{self._summary}\npeak memory {format_bytes(self.peak_bytes)}: {parts}"

    def __repr__(self) -> str:
        return f"<Plan: {self._summary}, peak memory {format_bytes(self.peak_bytes)}>"
