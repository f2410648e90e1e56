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
    """Labelled images: ``x_train``, ``y_train``, ``x_test`` and ``y_test``, and ``x_val`` and ``y_val`` or ``None``.

    Images are ``(n, channels, height, width)``, with the values that were stored. Labels are int32. ``classes`` is
    their number, and where the labels were names, label ``i`` stands for ``class_names[i]``. From a folder of pictures,
    ``files`` holds each image's file under ``"train"``, ``"val"`` and ``"test"``, and ``passed_over`` holds the files
    that are not pictures.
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

    **Folders.** A set is called ``train`` or ``training``; ``val``, ``valid``, ``validation`` or ``dev``; or ``test``,
    ``testing``, ``eval`` or ``evaluation``. The name may be in any case, and have additions as in ``train_dir`` or
    ``val2017``. A name such as ``train_station`` is a class, unless a folder beside it shows it to be a set. A folder
    that holds only one other is stepped into. Classes are numbered in the sorted order of their names, by value if all
    are numbers. Deeper folders belong to their class, and links are followed.

    Hidden files, what systems leave behind (``__MACOSX``, ``Thumbs.db``, ``@eaDir``) and files that are not pictures
    are passed over. A warning names pictures that lie in no class, a class that one set lacks, and classes that all
    have the same subfolders. An empty class, a single class and a layout that can be read in two ways are refused.

    **What is held out.** Without a test folder, a fifth of each class is held out. Each picture draws a lot from its
    pixels and the seed, and a class gives up the pictures with the lowest lots; it gives at least one and keeps one. So
    names do not change the split, and a new picture moves at most one other. Copies count as one picture. They are
    files with the same pixels, and up to eight versions at other sizes or compressions whose 16x16 thumbnails differ by
    less than 4% of their deviation. A crop or a mirror image is a picture of its own. Copies in two of the folders
    ``train``, ``val`` and ``test`` stay only in the last of those, with a warning. Copies in several classes are never
    held out. A validation share of arrays is drawn in the same way.

    **Pictures.** Pillow decodes JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF, JPEG 2000, PNM and TGA. Values run from 0 to
    255, and grey of 12 or 16 bits, or of floats from 0 to 1, keeps its precision. A TIFF in which zero is white is
    inverted, and colour profiles are ignored. A large JPEG is decoded at a fraction of its size, but at four times the
    image's longer side at least. These files are refused by name: HEIC, JPEG XL, damaged files, those of more than 120
    million pixels, colour of more than 8 bits, and signed, 32-bit or other float samples.

    **The cache.** Decoded pictures go to ``pictures/`` in the cache folder and are mapped from there, so they may be
    larger than the memory. The first run decodes each file twice, and a later run only those that have changed. If the
    disk lacks the room, the load is refused before it decodes. Arrays of more than 256 MiB are read-only.

    **Arrays.** IDX files have names such as ``train-images-idx3-ubyte`` and ``t10k-labels-idx1-ubyte``.
    They may be gzipped, have a prefix such as ``emnist-digits-``, and lie one level down. Their names
    may be in any case, with ``-``, ``.`` or ``_``, and with ``test`` for ``t10k``. The names in an ``.npz`` file may
    have their words in either order, with ``images``, ``img`` or ``data`` for ``x``, and ``labels`` or ``targets`` for
    ``y``. Arrays are held in memory.

    - Images are ``(n, h, w)``, ``(n, c, h, w)``, ``(n, h, w, c)``, or ``(n, s * s)`` for flattened squares, with finite
      values of any number type.
    - Labels are ``(n,)``, ``(n, 1)`` or one-hot, with whole numbers from 0 to 99,999. Labels as text keep their values
      if they are numbers, and are otherwise numbered in sorted order. Python objects are refused.
    - The training and the test images must be scaled alike. The load is refused if the values of one set are ten times
      those of the other, or if only one set is centred or standardized. Other ranges that lie well apart get a warning.
      A set of fewer than eight images does not show its range.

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
