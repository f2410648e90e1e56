"""Pictures without labels, read as ``load`` reads those of a data set. Pillow is imported at the first call."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError, FormatError
from staticgraph.files.writing import PathLike
from staticgraph.ir.origin import warn_user


def _listed(where: str, paths: PathLike | Iterable[PathLike]) -> list[str]:
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"{where}: got {type(path).__name__}, expected a path or a list of paths")
    return [os.fspath(path) for path in listed]


def find_pictures(paths: PathLike | Iterable[PathLike]) -> list[str]:
    """The files among ``paths``, and for each folder the pictures below it, whatever their suffix.

    A warning names a folder's other files, and a folder without pictures is refused.
    """
    from staticgraph.data.folders import scan, some
    from staticgraph.data.picture_files import opens_as_picture

    files: list[str] = []
    passed_over: list[str] = []
    for path in _listed("find_pictures", paths):
        if not os.path.isdir(path):
            files.append(path)
            continue
        folder = scan(path)
        found = folder.all_pictures()
        for other in folder.all_others():
            (found if opens_as_picture(other) else passed_over).append(other)
        if not found:
            raise FormatError(f"{path}: this folder holds no pictures")
        files += found
    if passed_over:
        warn_user(f"passed over files that are not pictures: {some(passed_over)}")
    return files


def _checked_shape(shape: Any) -> tuple[int, int, int]:
    match shape:
        case (1 | 3, _, _) if all(isinstance(size, int | np.integer) and size >= 1 for size in shape):
            channels, height, width = map(int, shape)
            return channels, height, width
    raise ArgumentError(f"read_pictures: got shape={shape!r}, expected (channels, height, width) with 1 or 3 channels")


def read_pictures(
    files: PathLike | Iterable[PathLike],
    shape: Sequence[int],
    *,
    resampling: str | None = None,
    crop: float | None = None,
    return_errors: bool = False,
) -> Generator[Any, None, None]:
    """A read-only array for each file in turn, with values from 0 to 255. Several threads decode ahead.

    Args:
        files: The pictures, such as those of ``find_pictures``.
        shape: ``(channels, height, width)``, with 1 channel for grey or 3 for RGB.
        resampling: ``"bilinear"`` or ``"bicubic"``. With this or ``crop``, a JPEG is decoded at its full size, as for
            another program's model. With neither, the values are those of ``load``.
        crop: Keep the proportions, and take this share from the middle. By default the picture is stretched.
        return_errors: Give the ``FormatError`` of a file that cannot be used in its place, instead of raising it.
    """
    from staticgraph.data.decoding import in_threads
    from staticgraph.data.pictures import RESAMPLINGS, Framing, read_picture

    paths, wanted = _listed("read_pictures", files), _checked_shape(shape)
    if resampling not in (None, *RESAMPLINGS):
        raise ArgumentError(f"read_pictures: got resampling={resampling!r}, expected one of {', '.join(RESAMPLINGS)}")
    if crop is not None and not (isinstance(crop, int | float | np.floating) and 0.1 <= crop <= 1):
        raise ArgumentError(f"read_pictures: got crop={crop!r}, expected a share from 0.1 to 1, such as 0.875")
    framing = None if resampling is None and crop is None else Framing(resampling or "bilinear", crop)

    def read(path: str) -> Any:
        try:
            return read_picture(path, wanted, framing)
        except FormatError as error:
            if return_errors:
                return error
            raise

    return in_threads(read, paths)
