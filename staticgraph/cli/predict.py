"""``staticgraph predict``."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
from pathlib import Path

import numpy as np

import staticgraph as sg
from staticgraph.cli.description import PREPROCESSING_KEY
from staticgraph.cli.imported import Imported, are_probabilities, naming
from staticgraph.cli.messages import say_on_stderr
from staticgraph.cli.models import on_host
from staticgraph.data.decoding import in_threads
from staticgraph.data.folders import scan
from staticgraph.data.pictures import Shape, read_picture
from staticgraph.errors import FormatError, NumericsError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.origin import warn_user
from staticgraph.reports.text import printable

LARGEST_BATCH = 32


def _files(paths: list[str]) -> list[str]:
    """A folder stands for the pictures below it."""
    files = []
    for path in paths:
        if not (found := scan(path).all_pictures() if os.path.isdir(path) else [path]):
            raise FormatError(f"{path}: this folder holds no pictures")
        files += found
    return files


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

    def __init__(self, model: Imported, shape: Shape, size: int, backend: str | None) -> None:
        x = sg.input("x", (size, *shape))
        self.function, self.description = sg.compile([x], model(x), backend=backend), model.description
        self.batch = np.zeros((size, *shape), np.float32)

    def __call__(self, pictures: list[Array]) -> list[tuple[str | int, float]]:
        """The likeliest class of each, by name where it has one, and its probability."""
        known = self.description
        black, white = (0, 255) if known is None else (known.black, known.white)
        for row, picture in zip(self.batch, pictures, strict=False):
            row[...] = black + picture * np.float32((white - black) / 255)
        scores = on_host(self.function(self.batch))[: len(pictures)]
        if not np.isfinite(scores.max(axis=1)).all():
            raise NumericsError("the model returns scores that are not finite")
        if scores.shape[1] < 2:
            raise FormatError("the model returns one score, expected one for each class")
        chances = _probabilities(scores, are_probabilities(scores) if known is None else known.gives_probabilities)
        names = dict(enumerate(known.class_names or ())) if known else {}
        return [
            (names.get(best, best), float(row[best]))
            for best, row in zip(scores.argmax(1).tolist(), chances, strict=True)
        ]


def _line(file: str, label: str | int, probability: float, as_json: bool) -> str:
    if as_json:
        return json.dumps({"file": file, "label": label, "probability": probability})
    return f"{printable(file)}\t{printable(str(label))}\t{probability:.4f}"


def run(args: argparse.Namespace) -> int:
    """A file that cannot be read is named and makes the status 1. The others still get their line."""
    model, files, status = Imported(args.model, args.image_size is not None), _files(args.files), 0
    shape, declared = _shape(model, args.model, args.image_size), model.declared_batch or 1
    size = declared if declared > 1 else min(len(files), LARGEST_BATCH)
    with naming(args.model):
        predict = _Predictor(model, shape, size, args.backend)
    if model.description is None:
        message = (
            f"{args.model}: has no {PREPROCESSING_KEY}, so it gets values from 0 to 255; check that it takes those"
        )
        warn_user(message)

    def read(file: str) -> Array | FormatError:
        try:
            return read_picture(file, shape)
        except FormatError as error:
            return error

    with contextlib.closing(in_threads(read, files)) as results:
        pending = zip(files, results, strict=True)
        while batch := list(itertools.islice(pending, size)):
            readable = [(file, result) for file, result in batch if not isinstance(result, FormatError)]
            for _, result in batch:
                if isinstance(result, FormatError):
                    say_on_stderr("error", result)
                    status = 1
            with naming(args.model):
                answers = predict([picture for _, picture in readable]) if readable else []
            for (file, _), answer in zip(readable, answers, strict=True):
                print(_line(file, *answer, args.json))
    return status
