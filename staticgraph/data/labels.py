"""From labels as people save them to class numbers."""

from __future__ import annotations

import re

import numpy as np

from staticgraph.data.formats import Stored
from staticgraph.errors import FormatError
from staticgraph.ir.dtypes import Array

MOST_CLASSES = 100_000
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan", re.IGNORECASE)


def _parsed(stored: Stored) -> Stored:
    """Numbers, or names without the blanks around them."""
    source, y = stored
    if y.dtype.kind not in "SU":
        return stored
    distinct, places = np.unique(y, return_inverse=True)
    texts = [t.decode(errors="backslashreplace") if isinstance(t, bytes) else t for t in distinct.tolist()]
    y = np.array([text.strip() for text in texts], str)[places].reshape(y.shape)
    if (y == "").any():
        raise FormatError(f"{source}: label {np.argmax(y == '')} is empty, expected a number or the name of a class")
    return Stored(source, y)


def _as_numbers(stored: Stored) -> Stored | None:
    """None if there is a name among them."""
    source, y = stored
    if y.dtype.kind != "U":
        return stored
    return Stored(source, y.astype(np.float64)) if all(map(NUMBER.fullmatch, np.unique(y).tolist())) else None


def _one_for_each_image(stored: Stored, images: Stored) -> Array:
    source, y = stored
    if y.shape == (1, len(images.array)):  # A row, as MATLAB saves a vector.
        y = y.T
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise FormatError(f"{source}: got shape {y.shape}, expected labels: (n,), (n, 1) or one-hot (n, classes)")
    if len(y) != len(images.array):
        raise FormatError(f"{source}: has {len(y)} labels, but {images.source} has {len(images.array)} images")
    if y.ndim == 2 and y.shape[1] > 1:
        one_hot = ((y == 1).sum(axis=1) == 1) & ((y != 0).sum(axis=1) == 1)
        if not one_hot.all():
            raise FormatError(
                f"{source}: row {np.argmin(one_hot)} of {y.shape} is not one-hot, so its class is ambiguous"
            )
        y = y.argmax(axis=1)
    return y.reshape(-1)


def _whole_numbers(stored: Stored, images: Stored) -> Array:
    y = _one_for_each_image(stored, images).astype(np.float64)
    valid = (y >= 0) & (y < MOST_CLASSES) & (y == np.floor(y))
    if not valid.all():
        row = np.argmin(valid)
        raise FormatError(
            f"{stored.source}: label {row} is {y[row]:g}, expected a whole number from 0 to {MOST_CLASSES - 1}"
        )
    return y.astype(np.int32)


def _class_names(train: Stored, test: Stored) -> list[str]:
    """Sorted. A class that the two spell differently would count as two, and spoil the score."""
    learnt, scored = (set(part.array.ravel().tolist()) for part in (train, test))
    folded = {str(name).casefold() for name in learnt}
    strangers = sorted(scored - learnt)
    respelt = [name for name in strangers if str(name).casefold() in folded]
    if respelt or learnt.isdisjoint(scored):
        raise FormatError(
            f"{test.source}: has the label {(respelt or strangers)[0]!r}, but {train.source} has labels "
            f"such as {sorted(learnt)[:5]}; write the classes alike in both"
        )
    return sorted(learnt | scored)


def class_numbers(labels: list[Stored], images: list[Stored]) -> tuple[list[Array], tuple[str, ...] | None]:
    """The int32 labels of the training and the test set, and the name of each class if they were names."""
    labels = list(map(_parsed, labels))
    numbers = [part for part in map(_as_numbers, labels) if part is not None]
    if len(numbers) == len(labels):
        return list(map(_whole_numbers, numbers, images)), None
    columns = list(map(_one_for_each_image, labels, images))
    names = _class_names(*labels)
    return [np.searchsorted(names, column).astype(np.int32) for column in columns], tuple(names)
