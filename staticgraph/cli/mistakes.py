"""The parts of a report that show where the model goes wrong on the test set."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from staticgraph.cli.arrays import Array
from staticgraph.cli.description import value_range
from staticgraph.data import Dataset
from staticgraph.files.markup import escaped, html_table
from staticgraph.files.text import shortened

MOST_CLASSES_LISTED, MOST_MISTAKES_SHOWN = 200, 24
THUMBNAIL_SIDE = 120
STYLE = f"""
.mistakes {{ display: flex; flex-wrap: wrap; gap: 16px 14px }}
figure {{ margin: 0; width: {THUMBNAIL_SIDE + 4}px; font-size: 12px; overflow-wrap: anywhere }}
figure img {{ width: {THUMBNAIL_SIDE}px; height: {THUMBNAIL_SIDE}px; object-fit: contain; image-rendering: pixelated;
  border: 1px solid #e4e7eb; display: block; margin-bottom: 4px }}
figure span {{ display: block }}
"""


class Verdict(NamedTuple):
    """What the model makes of a set of images."""

    loss: float
    accuracy: float
    guesses: Array
    confidences: Array  # The probability that it gives each guess.


def worst_class(data: Dataset, verdict: Verdict) -> tuple[str | int, int, int]:
    """The class with the lowest test accuracy, how many of its images are right, and how many it has."""
    totals = np.bincount(data.y_test)
    right = np.bincount(data.y_test[data.y_test == verdict.guesses], minlength=len(totals))
    label = int(min(np.flatnonzero(totals), key=lambda label: right[label] / totals[label]))
    return label if data.class_names is None else data.class_names[label], int(right[label]), int(totals[label])


def most_confused(labels: Array, guesses: Array, names: Sequence[str]) -> str:
    """A sentence on the two classes that are most often taken for each other, in either direction."""
    wrong = labels != guesses
    if not wrong.any():
        return "No class is taken for another."
    pairs, counts = np.unique(np.sort([labels[wrong], guesses[wrong]], axis=0), axis=1, return_counts=True)
    one, other = pairs[:, counts.argmax()]
    there, back = (np.count_nonzero((labels == a) & (guesses == b)) for a, b in ((one, other), (other, one)))
    if back > there:
        one, other, there, back = other, one, back, there
    first, second = (f"<b><bdi>{escaped(shortened(names[label], 60))}</bdi></b>" for label in (one, other))
    return (
        f"The most confused pair is {first} and {second}: {there:,} of the first taken for the second, "
        f"and {back:,} the other way."
    )


def by_class(labels: Array, guesses: Array, names: Sequence[str]) -> str:
    """Worst first. A class without test images comes last, unless it is only a number that the labels skip."""
    totals = np.bincount(labels, minlength=len(names))
    right = np.bincount(labels[labels == guesses], minlength=len(names))
    listed = [label for label, name in enumerate(names) if totals[label] or name != str(label)]
    listed.sort(key=lambda label: right[label] / totals[label] if totals[label] else 2)
    rows = [("class", "test images", "right", "accuracy", "most often taken for")]
    for label in listed[:MOST_CLASSES_LISTED]:
        wrong = guesses[(labels == label) & (guesses != label)]
        rival = f"{names[int(np.bincount(wrong).argmax())]} ({np.bincount(wrong).max():,})" if len(wrong) else ""
        accuracy = f"{right[label] / totals[label]:.1%}" if totals[label] else "none"
        rows.append((names[label], f"{totals[label]:,}", f"{right[label]:,}", accuracy, rival))
    left_out = len(listed) - MOST_CLASSES_LISTED
    return html_table(rows, (1, 2, 3)) + f"<p>And {left_out:,} more classes.</p>" * (left_out > 0)


def _thumbnail(image: Array, black: float, white: float) -> str:
    """As a data URI. Channels that are not RGB show as their mean."""
    shown = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(axis=0)
    picture = Image.fromarray(
        np.clip(np.rint((shown - float(black)) * (255 / (white - black))), 0, 255).astype(np.uint8)
    )
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def most_confident(data: Dataset, verdict: Verdict, names: Sequence[str]) -> str:
    wrong = np.flatnonzero(verdict.guesses != data.y_test)
    if not len(wrong):
        return "<p>There are none.</p>"
    figures, (black, white) = [], value_range(data)
    # Within the data's folder, since a report is passed on.
    root = "" if data.files is None else os.path.commonpath([*data.files["train"], *data.files["test"]])
    for row in wrong[np.argsort(-verdict.confidences[wrong], kind="stable")[:MOST_MISTAKES_SHOWN]]:
        source = f"test image {row}" if data.files is None else os.path.relpath(data.files["test"][row], root)
        true, guess = (escaped(shortened(names[label], 60)) for label in (data.y_test[row], verdict.guesses[row]))
        figures.append(
            f'<figure><img alt="{escaped(source)}" src="{_thumbnail(data.x_test[row], black, white)}"><figcaption>'
            f"<span>is <b><bdi>{true}</bdi></b></span>"
            f"<span>taken for <b><bdi>{guess}</bdi></b>, {verdict.confidences[row]:.0%}</span>"
            f'<span class="faint">{escaped(source)}</span></figcaption></figure>'
        )
    return '<div class="mistakes">\n' + "\n".join(figures) + "\n</div>"
