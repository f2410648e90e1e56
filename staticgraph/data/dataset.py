"""From arrays as people save them to images of ``(n, channels, height, width)`` and labels of ``(n,)``."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from staticgraph.data.formats import Stored, read_idx_folder, read_npz, reading
from staticgraph.data.labels import class_numbers
from staticgraph.data.scales import check_scaled_alike
from staticgraph.errors import ArgumentError, FormatError
from staticgraph.ir.dtypes import Array

DIGITS = Path(__file__).with_name("digits.npz")
MOST_USUAL_CHANNELS = 4


class _Arrays(NamedTuple):
    x_train: Array
    y_train: Array
    x_test: Array
    y_test: Array


class Dataset(_Arrays):
    """Images are ``(n, channels, height, width)``, with the values that were stored. Labels are int32.

    It unpacks into those four arrays. Where the labels were names, label ``i`` stands for ``class_names[i]``.
    """

    class_names: tuple[str, ...] | None = None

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
    if train.array.shape[1:] != test.array.shape[1:]:
        raise FormatError(
            f"{test.source}: has images of {test.array.shape[1:]}, but {train.source} has {train.array.shape[1:]}"
        )
    check_scaled_alike(train, test)
    (y_train, y_test), names = class_numbers([stored["y_train"], stored["y_test"]], [train, test])
    dataset = Dataset(train.array, y_train, test.array, y_test)
    dataset.class_names = names
    return dataset
