"""From data as people save it to images of ``(n, channels, height, width)`` and labels of ``(n,)``."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from staticgraph.data.copies import array_keys
from staticgraph.data.formats import FOR_TABLES, Stored, idx_files, read_idx_files, read_npz
from staticgraph.data.holdout import held_out
from staticgraph.data.labels import class_numbers
from staticgraph.data.request import LARGEST_SIDE, Request
from staticgraph.data.scales import check_scaled_alike
from staticgraph.errors import ArgumentError, FormatError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.origin import warn_user

DIGITS = Path(__file__).with_name("digits.npz")
MOST_USUAL_CHANNELS = 4


@dataclass(eq=False)
class Dataset:
    """Images are ``(n, channels, height, width)``, with the values that were stored. Labels are int32.

    Where the labels were names, label ``i`` stands for ``class_names[i]``.
    """

    x_train: Array
    y_train: Array
    x_test: Array
    y_test: Array
    class_names: tuple[str, ...] | None = None
    x_val: Array | None = None
    y_val: Array | None = None
    # Only from a folder of pictures: the file of each image under "train", "val" and "test", and the other files.
    files: dict[str, tuple[str, ...]] | None = field(default=None, repr=False)
    passed_over: tuple[str, ...] = ()

    @property
    def classes(self) -> int:
        if self.class_names is not None:
            return len(self.class_names)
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
            raise FormatError(
                f"{source}: the shape {x.shape} is ambiguous; reshape the rows to a height and a width, or {FOR_TABLES}"
            )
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


def _from_arrays(location: Path, stored: dict[str, Stored], request: Request) -> Dataset:
    train, test = (
        Stored(stored[part].source, _images(stored[part], request.channels, request.keep_bytes))
        for part in ("x_train", "x_test")
    )
    if train.array.shape[1:] != test.array.shape[1:]:
        raise FormatError(
            f"{test.source}: has images of {test.array.shape[1:]}, but {train.source} has {train.array.shape[1:]}"
        )
    check_scaled_alike(train, test)
    (y_train, y_test), names = class_numbers([stored["y_train"], stored["y_test"]], [train, test])
    x_train, x_test = train.array, test.array
    if request.image_size is not None and request.image_size != x_train.shape[2:]:
        from staticgraph.data.pictures import resized

        x_train, x_test = resized(x_train, request.image_size), resized(x_test, request.image_size)
    if request.validation is None:
        dataset = Dataset(x_train, y_train, x_test, y_test)
    else:
        keys = array_keys(train.array)
        aside = held_out(y_train, keys, request.validation, request, "validation", location)
        dataset = Dataset(x_train[~aside], y_train[~aside], x_test, y_test)
        dataset.x_val, dataset.y_val = x_train[aside], y_train[aside]
    dataset.class_names = names
    return dataset


def _from_pictures(location: Path, request: Request) -> Dataset:
    # Imported here, so that a program which reads no pictures does not load Pillow.
    from staticgraph.data.folders import find_layout
    from staticgraph.data.picture_sets import read_sets

    layout = find_layout(location)
    sets = read_sets(location, layout, request)
    dataset = Dataset(sets["train"].images, sets["train"].labels, sets["test"].images, sets["test"].labels)
    if "val" in sets:
        dataset.x_val, dataset.y_val = sets["val"].images, sets["val"].labels
    dataset.class_names, dataset.passed_over = tuple(layout.class_names), tuple(layout.passed_over)
    dataset.files = {split: pictures.files for split, pictures in sets.items()}
    for remark in layout.remarks:
        warn_user(remark)
    return dataset


def _read(path: str | os.PathLike[str] | None, request: Request) -> Dataset:
    location = DIGITS if path is None else Path(os.path.expanduser(path))
    if not os.path.isdir(location):
        return _from_arrays(location, read_npz(location), request)
    if files := idx_files(location):
        return _from_arrays(location, read_idx_files(location, files), request)
    return _from_pictures(location, request)


def _checked_size(name: str, size: Any, most: float = math.inf) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and 1 <= side <= most for side in sides):
        limits = "of at least 1" if math.isinf(most) else f"from 1 to {most}"
        raise ArgumentError(f"load: got {name}={size!r}, expected one or two ints {limits}")
    return int(sides[0]), int(sides[1])


def load(
    path: str | os.PathLike[str] | None = None,
    *,
    channels: str | None = None,
    keep_bytes: bool = False,
    image_size: int | tuple[int, int] | None = None,
    colour: bool | None = None,
    validation: float | None = None,
    seed: int = 0,
    skip_bad_files: bool = False,
    picture_size: int | tuple[int, int] | None = None,
    longest_side: int = 64,
    split_by_position: bool = False,
) -> Dataset:
    """Read labelled images, or raise a ``FormatError`` that names the file and the cause.

    Args:
        path: A folder with a subfolder of pictures for each class, with or without ``train``, ``val`` and ``test``
            above them; a folder of IDX files under MNIST's names; or an ``.npz`` file with ``x_train``, ``y_train``,
            ``x_test`` and ``y_test``. By default the bundled 8x8 digits of E. Alpaydin and C. Kaynak (CC BY 4.0).
        channels: ``"first"`` or ``"last"``, for arrays of four axes. By default the shape decides.
        keep_bytes: Leave uint8 images as they are, in a quarter of the memory. Otherwise images are float32.
        image_size: A side, or ``(height, width)``, to stretch the images to. By default arrays keep their size, and
            pictures get their median size, shrunk to at most ``longest_side``.
        colour: Whether pictures become RGB or grey. By default grey only if every file is.
        validation: The share of each class's training images that goes to ``x_val`` and ``y_val``.
        seed: Chooses the images that are held out.
        skip_bad_files: Leave out the pictures that cannot be used, each with a warning, instead of refusing them.
        picture_size: Like ``image_size``, which comes first, but arrays keep their size.
        longest_side: The most that pictures get where no size is given.
        split_by_position: Hold out by the order of the images, as release 5e6647c did. Copies may then fall apart.
    """
    if channels not in (None, "first", "last"):
        raise ArgumentError(f"load: got channels={channels!r}, expected 'first', 'last' or None")
    if not isinstance(path, str | os.PathLike | None):
        raise ArgumentError(f"load: got {type(path).__name__}, expected the path of a folder or an .npz file")
    if not isinstance(colour, bool | None):
        raise ArgumentError(f"load: got colour={colour!r}, expected True, False or None")
    if validation is not None and not (isinstance(validation, float | np.floating) and 0 < validation < 1):
        raise ArgumentError(f"load: got validation={validation!r}, expected a share between 0 and 1, such as 0.1")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ArgumentError(f"load: got seed={seed!r}, expected an int of at least 0")
    if not isinstance(longest_side, int | np.integer) or longest_side < 1:
        raise ArgumentError(f"load: got longest_side={longest_side!r}, expected an int of at least 1")
    request = Request(
        channels=channels,
        keep_bytes=keep_bytes,
        image_size=_checked_size("image_size", image_size, LARGEST_SIDE),
        colour=colour,
        validation=validation,
        seed=int(seed),
        skip_bad_files=skip_bad_files,
        split_by_position=split_by_position,
        picture_size=_checked_size("picture_size", picture_size),
        longest_side=int(longest_side),
    )
    return _read(path, request)
