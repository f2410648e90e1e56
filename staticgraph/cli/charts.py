"""The pictures of a report, as inline SVG."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from staticgraph.cli.arrays import Array
from staticgraph.files.text import FAINT, printable, shortened, svg_box, svg_document, svg_text

WIDTH, HEIGHT = 540, 320
LEFT, RIGHT, TOP, BOTTOM = 58, 525, 40, 275
TRAIN_COLOUR, TEST_COLOUR = "#2f6fb3", "#d9730d"
GREY = f"fill:{FAINT}"
MOST_CLASSES_SHOWN, LONGEST_NAME = 26, 28

Points = Sequence[tuple[float, float]]


def _round_step(span: float) -> float:
    """A step of 1, 2 or 5 times a power of ten that cuts ``span`` into at most six parts."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(power * k for k in (1, 2, 5, 10, 20) if span / (power * k) <= 6)


def curves(title: str, train: Points, test: Points, held_out: str, best: int | None, *, percent: bool) -> str:
    """A measure against the epoch. That of the set named ``held_out`` has one point for each."""
    train, test = ([(x, y * 100 if percent else y) for x, y in line if math.isfinite(y)] for line in (train, test))
    epochs, values = max(x for x, _ in train + test), [y for _, y in train + test]
    least = min(*values, 99) if percent else 0
    step = _round_step(max(max(values) - least, 1e-6))
    low = math.floor(least / step)
    high = max(math.ceil(max(values) / step), low + 1)

    def place(x: float, y: float) -> tuple[float, float]:
        return LEFT + (RIGHT - LEFT) * x / epochs, BOTTOM - (BOTTOM - TOP) * (y / step - low) / (high - low)

    def parts() -> Iterator[str]:
        yield svg_text(LEFT, 22, title, 15, style="font-weight:600")
        for tick in range(low, high + 1):
            y = place(0, tick * step)[1]
            yield f'<path d="M{LEFT} {y:.1f}H{RIGHT}" stroke="#e4e7eb"/>'
            yield svg_text(LEFT - 8, y + 4, f"{tick * step:.4g}{'%' * percent}", 11, "end", GREY)
        for epoch in range(0, int(epochs) + 1, max(1, round(_round_step(epochs)))):
            yield svg_text(place(epoch, 0)[0], BOTTOM + 18, str(epoch), 11, "middle", GREY)
        yield svg_text((LEFT + RIGHT) / 2, BOTTOM + 38, "epoch", 12, "middle", GREY)
        if best is not None:
            yield f'<path d="M{place(best, 0)[0]:.1f} {TOP}V{BOTTOM}" stroke="{FAINT}" stroke-dasharray="3 4"/>'
        for name, line, colour, at in (("training", train, TRAIN_COLOUR, 350), (held_out, test, TEST_COLOUR, 440)):
            spots = [place(*point) for point in line]
            path = " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
            yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>'
            if len(spots) <= 30:
                yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.6" fill="{colour}"/>' for x, y in spots)
            yield svg_box(at, 15, 16, 4, colour) + svg_text(at + 21, 21, name)

    return svg_document(WIDTH, HEIGHT, f"{title} against the epoch", list(parts()))


def _width(text: str) -> int:
    """About how many pixels it takes at size 12."""
    return sum(12 if unicodedata.east_asian_width(letter) in "WF" else 8 for letter in printable(text))


def confusion(labels: Array, guesses: Array, names: Sequence[str] | None = None) -> str:
    """Rows are true classes, and columns guesses. Of many classes it shows those that take part in most mistakes."""
    present, totals = np.union1d(labels, guesses), np.bincount(labels, minlength=guesses.max() + 1)
    wrong = labels != guesses
    mistakes = np.bincount(np.concatenate([labels[wrong], guesses[wrong]]), minlength=len(totals))
    shown = np.sort(present[np.argsort(-mistakes[present], kind="stable")[:MOST_CLASSES_SHOWN]])
    full = {label: str(label) if names is None else names[label] for label in shown.tolist()}
    short = {label: shortened(name, LONGEST_NAME) for label, name in full.items()}
    cell, longest = 40, max(map(_width, short.values()))
    slanted = longest > cell - 4
    left, top = 52 + longest, 76 + (round(0.71 * longest) if slanted else 0)
    right, bottom = left + cell * len(shown), top + cell * len(shown)
    turned = svg_text(0, 0, "true class", 12, "middle", GREY)
    parts = [
        svg_text((left + right) / 2, 44, "predicted class", 12, "middle", GREY),
        f'<g transform="translate(16 {(top + bottom) / 2}) rotate(-90)">{turned}</g>',
        svg_text(right + 50, bottom + 14, "right", 12, "end", GREY),
    ]
    if len(shown) < len(present):
        parts.append(svg_text(left, 18, f"The {len(shown)} of {len(present)} classes with most mistakes", 13))
    for row, true in enumerate(shown.tolist()):
        counts, y = np.bincount(guesses[labels == true], minlength=len(totals)), top + row * cell
        heading = svg_text(0, 0, short[true], 12, "start" if slanted else "middle")
        parts.append(
            f'<g transform="translate({left + (row + 0.5) * cell} {top - 8}) rotate({-45 * slanted})">{heading}</g>'
        )
        parts.append(svg_text(left - 8, y + cell / 2 + 4, short[true], 12, "end"))
        if totals[true]:
            parts.append(svg_text(right + 50, y + cell / 2 + 4, f"{counts[true] / totals[true]:.0%}", 12, "end", GREY))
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
        right + max(60, round(0.71 * longest)), bottom + 22, "The confusion matrix of the test set", parts
    )
