"""A plan: the kernels of one call, and all the memory that it holds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property

from staticgraph.errors import ArgumentError
from staticgraph.ir.program import Program
from staticgraph.ir.sizes import evaluate, product
from staticgraph.ir.target import Target
from staticgraph.ops.leaves import Constant
from staticgraph.passes.memory import blocks_of, live_profile
from staticgraph.step import Step
from staticgraph.views.graph_picture import graph_height, graph_parts, graph_svg
from staticgraph.views.kernels import KernelInfo, describe
from staticgraph.views.memory_picture import HEIGHT, WIDTH, memory_parts, memory_svg
from staticgraph.views.text import (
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

NUMBER_COLUMNS = (0, 4, 5)


def memory_outside(step: Step, sizes: Mapping[str, int], target: Target, program: Program) -> dict[str, int]:
    """The parts of the peak that are not in the arena."""
    homes = {buffer.home for kernel in program.kernels for buffer in kernel.buffers() if buffer.home is not None}
    return {
        "state": sum(variable.nbytes for variable in step.state.values()),
        "constants": sum(home.nbytes for home in homes if isinstance(home.op, Constant)),
        "inputs": sum(evaluate(product(x.shape), sizes) * x.dtype.itemsize for x in step.inputs),
        "outputs": sum(node.nbytes for node, _ in program.outputs),
        "scratch": target.scratch_bytes(program),
        "temporaries": max(map(target.transient_bytes, program.kernels), default=0),
    }


class Plan:
    """Made by ``function.plan(**sizes)``, without allocating its memory or compiling anything."""

    def __init__(self, program: Program, sizes: Mapping[str, int], backend: str, outside: Mapping[str, int]) -> None:
        self.program, self.sizes, self.backend = program, dict(sizes), backend
        self.memory = {"arena": program.arena_bytes, **outside}
        self.peak_bytes = sum(self.memory.values())
        self.state_bytes = outside["state"]
        self.arena_bytes = program.arena_bytes
        self.live_bytes = program.live_bytes

    @cached_property
    def kernels(self) -> list[KernelInfo]:
        return describe(self.program)

    @property
    def flops(self) -> int:
        """Of one call, counting convolutions by the direct algorithm."""
        return sum(kernel.flops for kernel in self.kernels if kernel.phase != "setup")

    @cached_property
    def sent_bytes(self) -> int:
        """What one call hands to other processes."""
        anchors = (kernel.anchor for kernel in self.program.kernels if kernel.anchor is not None)
        return sum(sent(node) for node in anchors if (sent := getattr(node.op, "sent_bytes", None)))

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
        rows = [("#", "phase", "kernel", "shape", "MFLOP", "live", "layer", "source")]
        live = live_profile(blocks_of(self.program)) + [0] * len(self.kernels)
        for index, k in enumerate(self.kernels):
            figures = format_shape(k.shape), f"{k.flops / 1e6:.2f}", format_bytes(live[index])
            rows.append((str(index), k.phase, k.name, *figures, shortened(", ".join(k.layers), 40), k.sources[0]))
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
