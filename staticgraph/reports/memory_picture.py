"""The arena over time: each buffer is a box, as wide as it lives and as high as it is large."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from staticgraph.files.markup import BOLD, GREY, INK, Heading, svg_box, svg_document, svg_text
from staticgraph.files.text import format_bytes
from staticgraph.reports.buffers import MEANINGS, contents
from staticgraph.reports.facts import PlanFacts
from staticgraph.reports.kernels import PHASE_COLOURS

MARGIN, LEFT = 4, 62  # The second is where the boxes start.
LOWEST, HIGHEST = 300, 460  # The height of the arena, which is half the width between these.
LETTER = 6.4  # The width of one character at 11 pixels, generously.
COLOURS = {**PHASE_COLOURS, "input": "#e8d77a", "scratch": "#b8c2cc"}
PART_COLOURS = ("#3e4c59", "#7b8794", "#9aa5b1", "#b8c2cc", "#cbd2d9", "#e4e7eb")


def _ticks(top: float, most: int) -> range:
    """Round steps from zero."""
    power = 10 ** math.floor(math.log10(max(1, top / most)))
    return range(0, int(top) + 1, next(power * k for k in (1, 2, 5, 10) if top / (power * k) <= most))


class MemoryPicture:
    """The parts of the peak, and the arena over time."""

    def __init__(self, plan: PlanFacts, width: int) -> None:
        self.plan, self.width, self.right = plan, width, width - MARGIN - 8
        self.contents = list(contents(plan))
        self.heading = self._heading()
        self.top = self.heading.bottom + 30
        self.bottom = self.top + min(max(width // 2, LOWEST), HIGHEST)
        self.footing = self._footing()
        self.height = round(self.footing.bottom) + 16
        self.step = (self.right - LEFT) / max(1, len(plan.kernels))
        self.scale = (self.bottom - self.top) / max(1, plan.arena_bytes)

    def _heading(self) -> Heading:
        plan, heading = self.plan, Heading(MARGIN, self.width - MARGIN)
        heading.bottom = 8
        call = "training step" if plan.trains else "call"
        heading.text(f"Peak memory of one {call}: {format_bytes(plan.peak_bytes)}", 17, BOLD)
        colours, x = {}, float(MARGIN)
        for (name, nbytes), colour in zip(plan.memory.items(), itertools.cycle(PART_COLOURS)):
            if nbytes:
                text, width = f"{name} {format_bytes(nbytes)}", (self.right - MARGIN) * nbytes / plan.peak_bytes
                heading.parts.append(svg_box(x, heading.bottom + 6, width, 16, colour, [text]))
                colours[text] = colour
                x += width
        heading.bottom += 24
        heading.legend(colours)
        heading.bottom += 22
        heading.text(
            f"The arena, one block that all intermediate values share: {format_bytes(plan.arena_bytes)}", 17, BOLD
        )
        hint = "Each box is one buffer: as wide as it must stay in memory, as high as it is large."
        heading.text(f"{hint} Point at it for its source.", 13, GREY)
        kinds = {content.kind for content in self.contents}
        heading.legend({text: COLOURS[kind] for kind, text in MEANINGS.items() if kind in kinds})
        return heading

    def _footing(self) -> Heading:
        footing, phases = Heading(LEFT, self.width - MARGIN), {kernel.phase for kernel in self.plan.kernels}
        footing.bottom = self.bottom + 42
        footing.text("time, as the kernels in the order that they run", 12, GREY)
        footing.legend({name: colour for name, colour in PHASE_COLOURS.items() if name in phases})
        return footing

    def _boxes(self) -> Iterator[str]:
        for content in self.contents:
            buffer, kernels = content.buffer, content.kernels
            width, height = len(kernels) * self.step, buffer.nbytes * self.scale
            if width * height < 0.05:  # It would not show, and a large plan has very many.
                continue
            x = LEFT + kernels.start * self.step
            y = self.bottom - self.plan.program.offsets[buffer] * self.scale - height
            label, size = content.label, format_bytes(buffer.nbytes)
            tip = [f"{MEANINGS[content.kind]}: {label}", f"{size}, kernels {kernels[0]} to {kernels[-1]}"]
            yield svg_box(x, y, width, height, COLOURS[content.kind], [*tip, *content.details])
            fitting = [text for text in (f"{label}, {size}", size) if LETTER * len(text) + 6 < width]
            if fitting and height >= 12:
                yield svg_text(x + width / 2, y + height / 2 + 4, fitting[0], 11, "middle", "pointer-events:none")

    def _axes(self) -> Iterator[str]:
        plan, step, bottom = self.plan, self.step, self.bottom
        for nbytes in _ticks(plan.arena_bytes, 6):
            y = bottom - nbytes * self.scale
            yield f'<path d="M{LEFT - 4} {y:.1f}H{self.right}" stroke="#e4e7eb"/>'
            yield svg_text(LEFT - 8, y + 4, format_bytes(nbytes).replace(".0 ", " "), 11, "end", GREY)
        yield svg_text(MARGIN, self.top - 10, "offset", 12, style=GREY)
        start = 0
        for phase, run in itertools.groupby(kernel.phase for kernel in plan.kernels):
            count = len(list(run))
            yield svg_box(LEFT + start * step, bottom + 5, count * step, 14, COLOURS[phase], [phase])
            if count * step > LETTER * len(phase) + 6:
                yield svg_text(LEFT + (start + count / 2) * step, bottom + 16, phase, 11, "middle")
            start += count
        for index in _ticks(len(plan.kernels) - 1, min(12, self.width // 50)):
            yield svg_text(LEFT + (index + 0.5) * step, bottom + 35, str(index), 11, "middle", GREY)

    def _fullest(self) -> Iterator[str]:
        index = self.plan.fullest_kernel
        x = LEFT + (index + 0.5) * self.step
        line = f"M{x:.1f} {self.top - 6:.1f}V{self.bottom:.1f}"
        yield f'<path d="{line}" stroke="{INK}" stroke-dasharray="4 3" pointer-events="none"/>'
        text = f"fullest at kernel {index}: {format_bytes(self.plan.live_bytes)} in use"
        half = LETTER * len(text) / 2 + 6
        yield svg_text(min(max(x, LEFT + half), self.right - half), self.top - 10, text, 12, "middle")

    def parts(self) -> list[str]:
        return [*self.heading.parts, *self._axes(), *self._boxes(), *self._fullest(), *self.footing.parts]

    def svg(self) -> str:
        return svg_document(self.width, self.height, "The memory of one call over time", self.parts())
