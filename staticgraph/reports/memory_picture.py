"""The arena over time: each buffer is a box, as wide as it lives and as high as it is large."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from staticgraph.files.text import FAINT, INK, format_bytes, format_shape, svg_box, svg_document, svg_text
from staticgraph.ir.program import Buffer
from staticgraph.ir.tensor import Tensor
from staticgraph.passes.planning.memory import blocks_of, live_profile, live_ranges
from staticgraph.reports.facts import PlanFacts
from staticgraph.reports.kernels import PHASE_COLOURS, written_as

WIDTH, HEIGHT = 1100, 740
LEFT, RIGHT, TOP, BOTTOM = 90, 1080, 196, 660
LETTER = 6.4  # The width of one character at 11 pixels, generously.
GREY = f"fill:{FAINT}"
COLOURS = {**PHASE_COLOURS, "input": "#e8d77a", "scratch": "#b8c2cc"}
MEANINGS = {
    "input": "input",
    "setup": "kept between calls",
    "forward": "forward value",
    "recompute": "recomputed value",
    "backward": "gradient",
    "update": "next state",
    "scratch": "kernel scratch",
}
PART_COLOURS = ("#3e4c59", "#7b8794", "#9aa5b1", "#b8c2cc", "#cbd2d9", "#e4e7eb")


def legend(y: float, entries: dict[str, str], x: float = LEFT) -> Iterator[str]:
    for text, colour in entries.items():
        yield svg_box(x, y - 10, 12, 12, colour)
        yield svg_text(x + 17, y, text)
        x += 36 + 7 * len(text)


def _heading(plan: PlanFacts) -> Iterator[str]:
    yield svg_text(LEFT, 28, f"Peak memory of one call: {format_bytes(plan.peak_bytes)}", 18, style="font-weight:600")
    parts = {
        f"{name} {format_bytes(nbytes)}": (nbytes, colour)
        for (name, nbytes), colour in zip(plan.memory.items(), itertools.cycle(PART_COLOURS))
        if nbytes
    }
    x = float(LEFT)
    for text, (nbytes, colour) in parts.items():
        width = (RIGHT - LEFT) * nbytes / plan.peak_bytes
        yield svg_box(x, 40, width, 16, colour, [text])
        x += width
    yield from legend(76, {text: colour for text, (_, colour) in parts.items()})
    title = f"The arena, one block that all intermediate values share: {format_bytes(plan.arena_bytes)}"
    yield svg_text(LEFT, 118, title, 18, style="font-weight:600")
    hint = (
        "Each box is one buffer: as wide as it must stay in memory, as high as it is large. Point at it for its source."
    )
    yield svg_text(LEFT, 139, hint, 13, style=GREY)


def _ticks(top: float, most: int) -> range:
    """Round steps from zero."""
    power = 10 ** math.floor(math.log10(max(1, top / most)))
    return range(0, int(top) + 1, next(power * k for k in (1, 2, 5, 10) if top / (power * k) <= most))


def _contents(plan: PlanFacts) -> dict[Buffer, list[tuple[int, str, Tensor | None]]]:
    """For each buffer, from which kernel on it holds what. One that is reused in place holds several values in turn."""
    program = plan.program
    held: dict[Buffer, list[tuple[int, str, Tensor | None]]] = {buffer: [] for buffer in program.offsets}
    for node, access in program.inputs.items():
        held[access.buffer].append((0, "input", node))
    for index, (kernel, info) in enumerate(zip(program.kernels, plan.kernels, strict=True)):
        if kernel.workspace is not None:
            held[kernel.workspace].append((index, "scratch", None))
        for node, access in kernel.writes.items():
            stages = held.get(access.buffer)
            if stages is not None and (not stages or stages[-1][1] != info.phase):
                stages.append((index, info.phase, node))
    return held


def _label(node: Tensor | None) -> str:
    if node is None:
        return "scratch"
    return node.name or " in layer ".join(filter(None, (written_as(node), node.origin.layer.path)))


def _boxes(plan: PlanFacts, step: float, scale: float) -> Iterator[str]:
    program, contents, ranges = plan.program, _contents(plan), live_ranges(plan.program)
    present = {kind for stages in contents.values() for _, kind, _ in stages}
    yield from legend(164, {text: COLOURS[kind] for kind, text in MEANINGS.items() if kind in present})
    for buffer, stages in contents.items():
        height, size = buffer.nbytes * scale, format_bytes(buffer.nbytes)
        y = BOTTOM - program.offsets[buffer] * scale - height
        ends = [*(first for first, _, _ in stages[1:]), ranges[buffer][1] + 1]
        for (first, kind, node), end in zip(stages, ends, strict=False):
            x, width, label = LEFT + first * step, (end - first) * step, _label(node)
            if width * height < 0.05:  # It would not show, and a large plan has very many.
                continue
            tip = [f"{MEANINGS[kind]}: {label}", f"{size}, kernels {first} to {end - 1}"]
            if node is not None:
                tip.append(f"{node.dtype} {format_shape(node.dims)}, {node.origin.source}")
            yield svg_box(x, y, width, height, COLOURS[kind], tip)
            fitting = [text for text in (f"{label}, {size}", size) if LETTER * len(text) + 6 < width]
            if fitting and height >= 12:
                yield svg_text(x + width / 2, y + height / 2 + 4, fitting[0], 11, "middle", "pointer-events:none")


def _axes(plan: PlanFacts, step: float, scale: float) -> Iterator[str]:
    for nbytes in _ticks(plan.arena_bytes, 6):
        y = BOTTOM - nbytes * scale
        yield f'<path d="M{LEFT - 4} {y:.1f}H{RIGHT}" stroke="#e4e7eb"/>'
        yield svg_text(LEFT - 8, y + 4, format_bytes(nbytes).replace(".0 ", " "), 11, "end", GREY)
    turned = svg_text(0, 0, "place in the arena", 12, "middle", GREY)
    yield f'<g transform="translate(20 {(TOP + BOTTOM) / 2}) rotate(-90)">{turned}</g>'
    start = 0
    for phase, run in itertools.groupby(kernel.phase for kernel in plan.kernels):
        count = len(list(run))
        yield svg_box(LEFT + start * step, BOTTOM + 5, count * step, 14, COLOURS[phase], [phase])
        if count * step > LETTER * len(phase) + 6:
            yield svg_text(LEFT + (start + count / 2) * step, BOTTOM + 16, phase, 11, "middle")
        start += count
    for index in _ticks(len(plan.kernels) - 1, 12):
        yield svg_text(LEFT + (index + 0.5) * step, BOTTOM + 35, str(index), 11, "middle", GREY)
    phases = {kernel.phase for kernel in plan.kernels}
    yield svg_text(LEFT, BOTTOM + 60, "time, as the kernels in the order that they run:", 12, style=GREY)
    yield from legend(BOTTOM + 60, {name: c for name, c in PHASE_COLOURS.items() if name in phases}, LEFT + 310)


def _fullest(plan: PlanFacts, step: float) -> Iterator[str]:
    profile = live_profile(blocks_of(plan.program))
    index = profile.index(max(profile))
    x = LEFT + (index + 0.5) * step
    yield f'<path d="M{x:.1f} {TOP - 16}V{BOTTOM}" stroke="{INK}" stroke-dasharray="4 3" pointer-events="none"/>'
    text, left = f"fullest at kernel {index}: {format_bytes(plan.live_bytes)} in use", x > WIDTH / 2
    yield svg_text(x + (-6 if left else 6), TOP - 6, text, 12, "end" if left else "start")


def memory_parts(plan: PlanFacts) -> list[str]:
    step, scale = (RIGHT - LEFT) / max(1, len(plan.kernels)), (BOTTOM - TOP) / max(1, plan.arena_bytes)
    return [*_heading(plan), *_axes(plan, step, scale), *_boxes(plan, step, scale), *_fullest(plan, step)]


def memory_svg(plan: PlanFacts) -> str:
    """The parts of the peak, and the arena over time, as one ``<svg>`` element."""
    return svg_document(WIDTH, HEIGHT, "The memory of one call over time", memory_parts(plan))
