"""The pictures of a report, as inline SVG."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from staticgraph.cli.arrays import Array
from staticgraph.files.markup import BOLD, FAINT, GREY, PHONE, TABLET, svg_box, svg_document, svg_text
from staticgraph.files.text import printable, shortened

CURVES_WIDTH, HEIGHT = 540, 320
LEFT, TOP, BOTTOM = 50, 40, 275
TRAIN_COLOUR, TEST_COLOUR = "#2f6fb3", "#d9730d"
MOST_CLASSES_SHOWN, LONGEST_NAME = 26, 28

Points = Sequence[tuple[float, float]]


def _round_step(span: float) -> float:
    """A step of 1, 2 or 5 times a power of ten that cuts ``span`` into at most six parts."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(power * k for k in (1, 2, 5, 10, 20) if span / (power * k) <= 6)


def curves(
    title: str, train: Points, test: Points, held_out: str, best: int | None, width: int, *, percent: bool
) -> str:
    """A measure against the epoch. That of the set named ``held_out`` has one point for each."""
    train, test = ([(x, y * 100 if percent else y) for x, y in line if math.isfinite(y)] for line in (train, test))
    epochs, values = max(x for x, _ in train + test), [y for _, y in train + test]
    right = width - 15
    least = min(*values, 99) if percent else 0
    step = _round_step(max(max(values) - least, 1e-6))
    low = math.floor(least / step)
    high = max(math.ceil(max(values) / step), low + 1)

    def place(x: float, y: float) -> tuple[float, float]:
        return LEFT + (right - LEFT) * x / epochs, BOTTOM - (BOTTOM - TOP) * (y / step - low) / (high - low)

    def parts() -> Iterator[str]:
        yield svg_text(4, 22, title, 15, style=BOLD)
        for tick in range(low, high + 1):
            y = place(0, tick * step)[1]
            yield f'<path d="M{LEFT} {y:.1f}H{right}" stroke="#e4e7eb"/>'
            yield svg_text(LEFT - 8, y + 4, f"{tick * step:.4g}{'%' * percent}", 11, "end", GREY)
        for epoch in range(0, int(epochs) + 1, max(1, round(_round_step(epochs)))):
            yield svg_text(place(epoch, 0)[0], BOTTOM + 18, str(epoch), 11, "middle", GREY)
        yield svg_text((LEFT + right) / 2, BOTTOM + 38, "epoch", 12, "middle", GREY)
        if best is not None:
            yield f'<path d="M{place(best, 0)[0]:.1f} {TOP}V{BOTTOM}" stroke="{FAINT}" stroke-dasharray="3 4"/>'
        lines = ("training", train, TRAIN_COLOUR, right - 175), (held_out, test, TEST_COLOUR, right - 85)
        for name, line, colour, at in lines:
            spots = [place(*point) for point in line]
            path = " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
            yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>'
            if len(spots) <= 30:
                yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.6" fill="{colour}"/>' for x, y in spots)
            yield svg_box(at, 15, 16, 4, colour) + svg_text(at + 21, 21, name)

    return svg_document(width, HEIGHT, f"{title} against the epoch", list(parts()))


def _width(text: str) -> int:
    """About how many pixels it takes at size 12."""
    return sum(12 if unicodedata.east_asian_width(letter) in "WF" else 8 for letter in printable(text))


def confusion(labels: Array, guesses: Array, names: Sequence[str] | None = None, width: int = TABLET) -> str:
    """Rows are true classes, and columns guesses. Of many classes it shows those that take part in most mistakes."""
    present, totals = np.union1d(labels, guesses), np.bincount(labels, minlength=guesses.max() + 1)
    wrong = labels != guesses
    mistakes = np.bincount(np.concatenate([labels[wrong], guesses[wrong]]), minlength=len(totals))
    shown = np.sort(present[np.argsort(-mistakes[present], kind="stable")[:MOST_CLASSES_SHOWN]])
    full = {label: str(label) if names is None else names[label] for label in shown.tolist()}
    is_narrow = width < TABLET
    short = {label: shortened(name, LONGEST_NAME // 2 if is_narrow else LONGEST_NAME) for label, name in full.items()}
    longest = max(map(_width, short.values()))
    left, smallest_cell = 32 + longest, max(20, _width(str(totals.max())))
    cell = max(smallest_cell, min(40, (width - left - 50) // len(shown))) if is_narrow else 40
    slanted = longest > cell - 4
    top = 76 + (round(0.71 * longest) if slanted else 0)
    right, bottom = left + cell * len(shown), top + cell * len(shown)
    turned = svg_text(0, 0, "true class", 12, "middle", GREY)
    parts = [
        svg_text((left + right) / 2, 44, "predicted class", 12, "middle", GREY),
        f'<g transform="translate(14 {(top + bottom) / 2}) rotate(-90)">{turned}</g>',
        svg_text(right + 42, bottom + 14, "right", 12, "end", GREY),
    ]
    if len(shown) < len(present):
        parts.append(svg_text(4, 18, f"The {len(shown)} of {len(present)} classes with most mistakes", 13))
    for row, true in enumerate(shown.tolist()):
        counts, y = np.bincount(guesses[labels == true], minlength=len(totals)), top + row * cell
        heading = svg_text(0, 0, short[true], 12, "start" if slanted else "middle")
        parts.append(
            f'<g transform="translate({left + (row + 0.5) * cell} {top - 8}) rotate({-45 * slanted})">{heading}</g>'
        )
        parts.append(svg_text(left - 8, y + cell / 2 + 4, short[true], 12, "end"))
        if totals[true]:
            parts.append(svg_text(right + 42, y + cell / 2 + 4, f"{counts[true] / totals[true]:.0%}", 12, "end", GREY))
        for column, guess in enumerate(shown.tolist()):
            # The root keeps rare mistakes visible beside the diagonal.
            x, strength = left + column * cell, math.sqrt(counts[guess] / max(1, totals[true]))
            colour = f"{TRAIN_COLOUR if true == guess else TEST_COLOUR}{round(255 * strength):02x}"
            tip = [f"true {full[true]}, predicted {full[guess]}: {counts[guess]}"]
            parts.append(svg_box(x, y, cell, cell, colour if counts[guess] else "#f5f7fa", tip))
            if counts[guess]:
                style = "pointer-events:none" + ";fill:#fff" * (strength > 0.7)
                parts.append(svg_text(x + cell / 2, y + cell / 2 + 4, str(counts[guess]), 12, "middle", style))
    return svg_document(
        max(right + max(50, round(0.71 * longest)), PHONE), bottom + 22, "The confusion matrix of the test set", parts
    )
