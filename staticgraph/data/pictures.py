"""From a picture's file to an array. Training and prediction both read through here."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from staticgraph.data.levels import opaque_levels
from staticgraph.data.picture_files import FAILURES, opened
from staticgraph.ir.dtypes import Array

DRAFT_MARGIN = 4  # A large JPEG is decoded at a fraction of its size, but at least so many times the wanted one.
THUMBNAIL_SIDE, DIGEST_BYTES = 16, 16
RESAMPLINGS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What is known of a picture before the image size is chosen. All is zero for a file that cannot be used.
SUMMARY = np.dtype(
    [
        ("height", "<i4"),
        ("width", "<i4"),
        ("is_colour", "?"),
        ("is_deep", "?"),  # It has more levels than a byte.
        ("digest", f"V{DIGEST_BYTES}"),  # Of its pixels, so the format and the metadata do not count.
        ("thumbnail", "u1", THUMBNAIL_SIDE**2),  # In grey.
    ]
)

Shape = tuple[int, int, int]  # Channels, height and width.


class Framing(NamedTuple):
    """How a picture gets its size. By default it is stretched, as in training."""

    resampling: str = "bilinear"
    crop: float | None = None  # The share that is kept, from the middle, of the side that just covers the image.


def _orientation(image: Image.Image) -> int:
    """Viewers ignore damaged EXIF. ``ImageOps.exif_transpose`` fails on it, and on tags that it cannot write back."""
    with suppress(*FAILURES):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _upright(path: str, image: Image.Image) -> Image.Image:
    plain = opaque_levels(path, image)  # A TIFF turns itself here, and drops its tag.
    turn = TURNS.get(_orientation(image))
    return plain if turn is None else plain.transpose(turn)


def _stretched(image: Image.Image, size: tuple[int, int], resampling: str = "bilinear") -> Array:
    return np.asarray(image.resize(size[::-1], RESAMPLINGS[resampling]))


def _cropped(image: Image.Image, size: tuple[int, int], share: float, resampling: str) -> Array:
    """It rounds as torchvision does, with which most published models were scored."""
    height, width = (int(side / share) for side in size)
    if image.height * width < image.width * height:
        width = height * image.width // image.height
    else:
        height = width * image.height // image.width
    top = round((height - size[0]) / 2)
    left = round((width - size[1]) / 2)
    return _stretched(image, (height, width), resampling)[top : top + size[0], left : left + size[1]]


def read_summary(path: str) -> Array:
    """One element of ``SUMMARY``. The picture is decoded, so whatever is wrong with it shows here."""
    with opened(path) as image:
        on_its_side = "exif" in image.info and _orientation(image) in (5, 6, 7, 8)
        height, width = image.size if on_its_side else image.size[::-1]
        image.draft(None, (DRAFT_MARGIN * THUMBNAIL_SIDE,) * 2)
        plain = _upright(path, image)
        digest = hashlib.blake2b(repr(plain.size).encode(), digest_size=DIGEST_BYTES)
        digest.update(plain.convert("RGB").tobytes() if plain.mode == "L" else plain.tobytes())
        thumbnail = np.rint(_stretched(plain.convert("F"), (THUMBNAIL_SIDE, THUMBNAIL_SIDE))).ravel()
    return np.array([(height, width, plain.mode == "RGB", plain.mode == "F", digest.digest(), thumbnail)], SUMMARY)


def read_picture(path: str, shape: Shape, framing: Framing | None = None) -> Array:
    """Upright, over white, grey or RGB, and of ``shape``. From 0 to 255: bytes, or floats if it is deep."""
    resampling, crop = framing or Framing()
    with opened(path) as image:
        if framing is None:
            image.draft(None, (DRAFT_MARGIN * max(shape[1:]),) * 2)
        plain = _upright(path, image)
        if shape[0] == 1 and plain.mode == "RGB":
            plain = plain.convert("L")
        size = shape[1:]
        pixels = _stretched(plain, size, resampling) if crop is None else _cropped(plain, size, crop, resampling)
    return np.broadcast_to(np.atleast_3d(pixels).transpose(2, 0, 1), shape)


def resized(images: Array, size: tuple[int, int]) -> Array:
    """Images of ``(n, channels, height, width)``, stretched as pictures are."""
    result = np.empty((*images.shape[:2], *size), images.dtype)
    for place in np.ndindex(images.shape[:2]):
        result[place] = _stretched(Image.fromarray(images[place]), size)
    return result
