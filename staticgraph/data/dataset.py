"""From arrays as people save them to images of ``(n, channels, height, width)`` and labels of ``(n,)``."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from staticgraph.data.formats import Stored, read_idx_folder, read_npz, reading
from staticgraph.errors import ArgumentError, FormatError
from staticgraph.ir.dtypes import Array

DIGITS = Path(__file__).with_name("digits.npz")
MOST_CLASSES = 100_000
MOST_USUAL_CHANNELS = 4


class Dataset(NamedTuple):
    """Images are ``(n, channels, height, width)``, with the values that were stored. Labels are int32."""

    x_train: Array
    y_train: Array
    x_test: Array
    y_test: Array

    @property
    def classes(self) -> int:
        return int(max(self.y_train.max(), self.y_test.max())) + 1


def _channels_come_last(source: str, shape: tuple[int, ...]) -> bool:
    """Channels are few, and images are often square. The signs must not disagree."""
    _, front, middle, back = shape

    def looks_like_channels(size: int, other_end: int) -> bool:
        few = size <= MOST_USUAL_CHANNELS < other_end or 2 * size <= min(middle, other_end)
        return few or middle == other_end > 1

    first, last = looks_like_channels(front, back), looks_like_channels(back, front)
    if first == last and not front == back == 1:
        raise FormatError(
            f"{source}: the shape {shape} is ambiguous, since the channels may be first or last; "
            "say which with --channels, or with channels= in Python"
        )
    return last


def _images(stored: Stored, channels: str | None, keep_bytes: bool) -> Array:
    source, x = stored
    if x.ndim not in (2, 3, 4) or not x.size:
        raise FormatError(f"{source}: got shape {x.shape}, expected images: (n, height, width), or that with channels")
    if x.ndim == 2:
        side = math.isqrt(x.shape[1])
        if side * side != x.shape[1]:
            raise FormatError(f"{source}: the shape {x.shape} is ambiguous; reshape the rows to a height and a width")
        x = x.reshape(-1, side, side)
    if x.ndim == 3:
        x = x[:, None]
    elif _channels_come_last(source, x.shape) if channels is None else channels == "last":
        x = x.transpose(0, 3, 1, 2)
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, np.uint8 if keep_bytes and x.dtype == np.uint8 else np.float32)
    if not np.isfinite([x.min(), x.max()]).all():
        row = np.argmin(np.isfinite(x).all(axis=(1, 2, 3)))
        raise FormatError(f"{source}: image {row} holds NaN or a value that is infinite in float32")
    return x


def _labels(stored: Stored, images: Stored) -> Array:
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
    y = y.reshape(-1).astype(np.float64)
    valid = (y >= 0) & (y < MOST_CLASSES) & (y == np.floor(y))
    if not valid.all():
        row = np.argmin(valid)
        raise FormatError(f"{source}: label {row} is {y[row]:g}, expected a whole number from 0 to {MOST_CLASSES - 1}")
    return y.astype(np.int32)


def _check_alike(train: Stored, test: Stored) -> None:
    """A model that is scored on another kind of image gives a figure that means nothing."""
    if train.array.shape[1:] != test.array.shape[1:]:
        raise FormatError(
            f"{test.source}: has images of {test.array.shape[1:]}, but {train.source} has {train.array.shape[1:]}"
        )
    tops = [float(part.array.max()) for part in (train, test)]
    if 0 < min(tops) <= 1 and max(tops) >= 16 * min(tops) and max(tops) in range(16, 2**16):
        raise FormatError(
            f"{test.source}: has values up to {tops[1]:g}, but {train.source} up to {tops[0]:g}; scale both alike"
        )


def load(
    path: str | os.PathLike[str] | None = None, *, channels: str | None = None, keep_bytes: bool = False
) -> Dataset:
    """Read labelled images, or raise a ``FormatError`` that names the file and the cause.

    Args:
        path: A folder of IDX files under MNIST's names, or an ``.npz`` file with ``x_train``, ``y_train``,
            ``x_test`` and ``y_test``. By default the bundled 8x8 digits of E. Alpaydin and C. Kaynak (CC BY 4.0).
        channels: ``"first"`` or ``"last"``, for images of four axes. By default the shape decides.
        keep_bytes: Leave uint8 images as they are, in a quarter of the memory. Otherwise images are float32.
    """
    if channels not in (None, "first", "last"):
        raise ArgumentError(f"load: got channels={channels!r}, expected 'first', 'last' or None")
    if not isinstance(path, str | os.PathLike | None):
        raise ArgumentError(f"load: got {type(path).__name__}, expected the path of a folder or an .npz file")
    location = DIGITS if path is None else Path(os.path.expanduser(path))
    with reading(location):
        is_folder = location.is_dir()
    stored = read_idx_folder(location) if is_folder else read_npz(location)
    train, test = (
        Stored(stored[part].source, _images(stored[part], channels, keep_bytes)) for part in ("x_train", "x_test")
    )
    _check_alike(train, test)
    return Dataset(train.array, _labels(stored["y_train"], train), test.array, _labels(stored["y_test"], test))
