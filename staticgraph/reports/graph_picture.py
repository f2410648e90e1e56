"""The fused graph: one row for each kernel, in the order that they run, and an arc for each value passed on."""

from __future__ import annotations

import math
from collections.abc import Iterator

from staticgraph.files.text import escaped, format_bytes, format_shape, shortened, svg_box, svg_document, svg_text
from staticgraph.ir.program import Program, sources
from staticgraph.ir.tensor import Tensor
from staticgraph.reports.facts import PlanFacts
from staticgraph.reports.kernels import PHASE_COLOURS, KernelInfo
from staticgraph.reports.memory_picture import GREY, LEFT, WIDTH, legend

TOP, ROW = 130, 20
BOX, BOX_WIDTH = 230, 350
COLUMNS = {"shape": 592, "MFLOP": 775, "layer": 790, "source": 960}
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


def _arcs(plan: PlanFacts, rows: int) -> Iterator[str]:
    edges = _edges(plan.program, rows)
    largest = max(edges.values(), default=1)
    for (first, last), nbytes in edges.items():
        if nbytes * SMALLEST_SHARE < largest and last - first > 8:
            continue
        top, bottom = TOP + (first + 0.65) * ROW, TOP + (last + 0.35) * ROW
        reach = 4 + (BOX - 20) * math.sqrt((last - first) / max(rows, 40))
        bend = min(reach, (bottom - top) / 2)
        path = f"M{BOX} {top:.0f}q{-reach:.0f} 0 {-reach:.0f} {bend:.0f}V{bottom - bend:.0f}"
        colour, width = PHASE_COLOURS[plan.kernels[first].phase], 0.6 + 2.4 * math.sqrt(nbytes / largest)
        tip = escaped(f"{format_bytes(nbytes)} from kernel {first} to kernel {last}")
        yield (
            f'<path d="{path}Q{BOX - reach:.0f} {bottom:.0f} {BOX} {bottom:.0f}" fill="none" stroke="{colour}" '
            f'stroke-width="{width:.1f}"><title>{tip}</title></path>'
        )


def _row(index: int, kernel: KernelInfo) -> Iterator[str]:
    y = TOP + index * ROW
    tip = [f"{kernel.phase}: {', '.join(kernel.ops)}", *(f"layer {layer}" for layer in kernel.layers), *kernel.sources]
    tip += [f"each step: {inner.name}" for inner in kernel.body if inner.phase != "setup"]
    yield svg_box(BOX, y + 1, BOX_WIDTH, ROW - 2, PHASE_COLOURS[kernel.phase], tip)
    yield svg_text(BOX + 32, y + 14, str(index), 11, "end", "pointer-events:none")
    yield svg_text(BOX + 40, y + 14, shortened(kernel.name, 50), 11, style="pointer-events:none")
    yield svg_text(COLUMNS["shape"], y + 14, shortened(format_shape(kernel.shape), 20), 11)
    yield svg_text(COLUMNS["MFLOP"], y + 14, f"{kernel.flops / 1e6:.2f}", 11, "end")
    yield svg_text(COLUMNS["layer"], y + 14, shortened(", ".join(kernel.layers), 28), 11)
    yield svg_text(COLUMNS["source"], y + 14, shortened(kernel.sources[0], 22), 11, style=GREY)


def graph_height(plan: PlanFacts) -> int:
    return TOP + ROW * (min(len(plan.kernels), MOST_ROWS) + 2)


def graph_parts(plan: PlanFacts) -> list[str]:
    shown = plan.kernels[:MOST_ROWS]
    operators = sum(len(kernel.ops) for kernel in plan.kernels)
    title = f"The fused graph: {operators} operators in {len(plan.kernels)} kernels"
    hints = (
        "Kernels run from top to bottom. Each is one pass over its data; point at it for all that is fused into it.",
        "An arc is a value that one kernel leaves in memory for a later one. Thicker is larger.",
    )
    phases = {kernel.phase for kernel in shown}
    parts = [svg_text(LEFT, 28, title, 18, style="font-weight:600")]
    parts += [svg_text(LEFT, 49 + 18 * line, hint, 13, style=GREY) for line, hint in enumerate(hints)]
    parts += legend(92, {phase: colour for phase, colour in PHASE_COLOURS.items() if phase in phases})
    for name, x in {"kernel": BOX + 40, **COLUMNS}.items():
        parts.append(svg_text(x, TOP - 6, name, 12, "end" if name == "MFLOP" else "start", "font-weight:600"))
    parts += _arcs(plan, len(shown))
    for index, kernel in enumerate(shown):
        parts += _row(index, kernel)
    if rest := len(plan.kernels) - len(shown):
        parts.append(svg_text(BOX, TOP + ROW * (len(shown) + 1), f"and {rest} more kernels, which str(plan) lists"))
    return parts


def graph_svg(plan: PlanFacts) -> str:
    return svg_document(WIDTH, graph_height(plan), "The kernels of one call", graph_parts(plan))
