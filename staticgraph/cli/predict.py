"""``staticgraph predict`` prints each picture's file, class and probability, separated by tabs.

A folder stands for all the pictures below it, whatever their suffix. A file that cannot be read is named on standard
error and makes the status 1, and the others still get their lines. A class without a name is given by its number.

``--mean`` and ``--std`` are on the scale that ``--scaling`` gives, and one number serves all channels. With ``--crop``,
a picture is resized until it just covers the image size divided by the share, and its middle is taken. ``--scaling``
can replace any range of values in a model's own metadata but 0 to 255.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import staticgraph as sg
from staticgraph import FormatError, NumericsError, data
from staticgraph.cli.arrays import Array, on_host
from staticgraph.cli.imported import Imported, are_probabilities, naming
from staticgraph.cli.messages import say_on_stderr
from staticgraph.cli.scaling import black_and_white
from staticgraph.files.text import printable

LARGEST_BATCH = 32

Shape = tuple[int, int, int]  # Channels, height and width.


def _class_names(args: argparse.Namespace, model: Imported, count: int) -> Sequence[str | int]:
    if args.classes is None:
        names = (model.description and model.description.class_names) or ()
        return [*names, *range(len(names), count)]
    try:
        lines = [line.strip() for line in args.classes.read_text("utf-8-sig").rstrip().split("\n")]
    except UnicodeDecodeError:
        raise FormatError(f"{args.classes}: expected text in UTF-8, with the name of a class on each line") from None
    if len(lines) != count or not all(lines):
        found = f"has {len(lines):,} lines" if all(lines) else f"line {lines.index('') + 1} is empty"
        raise FormatError(f"{args.classes}: {found}; expected a line for each of the model's {count:,} classes")
    return lines


def _shape(model: Imported, path: Path, image_size: tuple[int, int] | None) -> Shape:
    colour, size = model.wanted_pictures()
    if colour is None:
        raise FormatError(f"{path}: takes {model.onnx.inputs[0].shape}, expected pictures of 1 or 3 channels")
    if (size := image_size or size) is None:
        raise FormatError(f"{path}: takes pictures of any size; choose one with --image-size")
    return 3 if colour else 1, *size


def _probabilities(scores: Array, already: bool) -> Array:
    wide = scores.astype(np.float64)
    return wide if already else np.exp(wide - np.logaddexp.reduce(wide, axis=1, keepdims=True))


class _Predictor:
    """Every batch has one size, so the model is compiled once."""

    def __init__(self, model: Imported, shape: Shape, size: int, ends: tuple[Array, Array], **options: Any) -> None:
        x = sg.input("x", (size, *shape))
        scores = model(x)
        self.classes = scores.dims[1]
        if self.classes < 2:
            raise FormatError("the model returns one score, expected one for each class")
        self.function, self.description = sg.compile([x], scores, **options), model.description
        self.batch = np.zeros((size, *shape), np.float32)
        self.black, self.white = ends

    def __call__(self, pictures: list[Array]) -> Array:
        """The probability of each class, for each picture."""
        for row, picture in zip(self.batch, pictures, strict=False):
            row[...] = self.black + picture * ((self.white - self.black) / 255)
        scores = on_host(self.function(self.batch))[: len(pictures)]
        if not np.isfinite(scores.max(axis=1)).all():
            raise NumericsError("the model returns scores that are not finite")
        known = self.description
        return _probabilities(scores, are_probabilities(scores) if known is None else known.gives_probabilities)


def _line(file: str, label: str | int, probability: float, as_json: bool) -> str:
    if as_json:
        return json.dumps({"file": file, "label": label, "probability": probability})
    return f"{printable(file)}\t{printable(str(label))}\t{probability:.4f}"


def run(args: argparse.Namespace) -> int:
    """A file that cannot be read is named and makes the status 1. The others still get their line."""
    model, files, status = Imported(args.model, args.image_size is not None), data.find_pictures(args.files), 0
    shape, declared = _shape(model, args.model, args.image_size), model.declared_batch or 1
    size = declared if declared > 1 else min(len(files), LARGEST_BATCH)
    ends = black_and_white(args, model.description, shape[0])
    # Another program's model was not trained on JPEG files that were decoded at a fraction of their size.
    resampling = args.resampling or ("bilinear" if model.description is None else None)
    with naming(args.model):
        predict = _Predictor(model, shape, size, ends, backend=args.backend, precision=args.precision)
    names = _class_names(args, model, predict.classes)
    results = data.read_pictures(files, shape, resampling=resampling, crop=args.crop, return_errors=True)
    with contextlib.closing(results):
        pending = zip(files, results, strict=True)
        while batch := list(itertools.islice(pending, size)):
            readable = [(file, result) for file, result in batch if not isinstance(result, FormatError)]
            for _, result in batch:
                if isinstance(result, FormatError):
                    say_on_stderr("error", result)
                    status = 1
            if not readable:
                continue
            with naming(args.model):
                answers = predict([picture for _, picture in readable])
            for (file, _), chances in zip(readable, answers, strict=True):
                for label in np.argsort(-chances, kind="stable")[: args.top]:
                    print(_line(file, names[label], float(chances[label]), args.json))
    return status
