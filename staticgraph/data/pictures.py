"""From a picture's file to an array. Training and prediction both read through here."""

from __future__ import annotations

import functools
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from staticgraph.errors import FormatError
from staticgraph.ir.dtypes import Array

MOST_PIXELS = 120_000_000
# Pillow knows more, but those are rarely pictures to learn from, and for EPS it would start another program.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM", "TGA", "HEIF", "JXL")
READ_SUFFIXES = "jpg jpeg jpe jfif mpo png apng webp bmp gif tif tiff avif jp2 j2k ppm pgm pbm pnm tga".split()
PLUGIN_SUFFIXES = "heic heif hif jxl".split()  # Pictures all the same, so they must not be passed over.
GREY_MODES, DEEP_MODES = ("1", "L", "LA", "La"), ("I", "I;16", "I;16L", "I;16B", "I;16N", "F")
DRAFT_MARGIN = 4  # A large JPEG is decoded at a fraction of its size, but at least so many times the wanted one.
END_MARKS, TAIL_BYTES = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}, 1024
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What Pillow's decoders raise for a damaged file.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error)

Shape = tuple[int, int, int]  # Channels, height and width.


class Header(NamedTuple):
    height: int
    width: int
    is_colour: bool
    is_deep: bool  # It has more levels than a byte.


@contextmanager
def quiet_pillow() -> Iterator[None]:
    """It warns of odd metadata and of large pictures, without naming the file. Enter this before threads start."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@functools.cache
def _load_plugins() -> None:
    Image.init()


@contextmanager
def _open(path: str) -> Iterator[Image.Image]:
    """Given a path, Pillow maps a plain TIFF into memory, and scrambles one that lies on its side."""
    _load_plugins()
    with open(path, "rb") as file, Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
        yield image


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def is_picture(path: str) -> bool:
    """By its suffix. Without one, as in ``scan`` or ``scan.0042``, by its content."""
    suffix = _suffix(path).strip()
    if suffix in READ_SUFFIXES or suffix in PLUGIN_SUFFIXES:
        return True
    if suffix and not suffix.isdecimal():
        return False
    try:
        with quiet_pillow(), _open(path):
            return True
    except Image.DecompressionBombError:
        return True
    except DAMAGE:
        return False


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    """Any failure in the block becomes a ``FormatError`` that names the file."""
    too_large = f"more than the limit of {MOST_PIXELS:,} pixels; shrink it or remove it"
    try:
        with _open(path) as image:
            if image.width * image.height > MOST_PIXELS:
                raise FormatError(f"{path}: the picture has {image.width}x{image.height}, {too_large}")
            yield image
    except FormatError:
        raise
    except Image.DecompressionBombError:
        raise FormatError(f"{path}: the picture has {too_large}") from None
    except UnidentifiedImageError:
        if _suffix(path) in PLUGIN_SUFFIXES:
            raise FormatError(f"{path}: Pillow cannot read this format; convert it to JPEG or PNG") from None
        cause = "not a picture, or it is cut short or damaged" if os.path.getsize(path) else "empty"
        raise FormatError(f"{path}: the file is {cause}") from None
    except DAMAGE as error:
        if isinstance(error, OSError) and error.strerror:
            raise FormatError(f"{path}: cannot be read ({error.strerror})") from None
        raise FormatError(f"{path}: the picture is cut short or damaged ({error})") from None


def _orientation(image: Image.Image) -> int:
    """Viewers ignore damaged EXIF. ``ImageOps.exif_transpose`` fails on it, and on tags that it cannot write back."""
    with suppress(*DAMAGE):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _lacks_its_end(path: str, image: Image.Image) -> bool:
    """Only a suspicion: a phone may put a video behind the end."""
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - TAIL_BYTES))
        return END_MARKS.get(image.format or "", b"") not in file.read()


def read_header(path: str) -> Header:
    """The pixels are decoded only if the file seems cut short. ``getexif`` alone would decode every PNG."""
    with _opened(path) as image:
        on_its_side = "exif" in image.info and _orientation(image) in (5, 6, 7, 8)
        height, width = image.size if on_its_side else image.size[::-1]
        if _lacks_its_end(path, image):
            image.draft(None, (1, 1))
            image.load()
        return Header(height, width, image.mode not in GREY_MODES + DEEP_MODES, image.mode in DEEP_MODES)


def _deep_grey(path: str, image: Image.Image) -> Image.Image:
    """Floats from 0 to 255. Pillow's own conversion would clip them."""
    values = np.asarray(image, np.float32)
    white = 1 if image.mode == "F" else 65535
    # Pillow gives a 16-bit PGM the mode of a 32-bit TIFF, which does not say what is white.
    has_32_bits = image.mode == "I" and image.format == "TIFF"
    if has_32_bits or not 0 <= values.min() <= values.max() <= white:
        raise FormatError(
            f"{path}: has values from {values.min():g} to {values.max():g}, so what is white is ambiguous; "
            "save it with 8 or 16 unsigned bits, or with floats from 0 to 1"
        )
    return Image.fromarray(values / np.float32(white / 255))


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _stretched(image: Image.Image, size: tuple[int, int]) -> Array:
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))


def read_picture(path: str, shape: Shape) -> Array:
    """Upright, over white, grey or RGB, and stretched to ``shape``. From 0 to 255: bytes, or floats if it is deep."""
    with _opened(path) as image:
        image.draft(None, (DRAFT_MARGIN * max(shape[1:]),) * 2)
        image.load()  # A TIFF turns itself here, and drops its tag.
        turn = TURNS.get(_orientation(image))
        if image.mode in DEEP_MODES:
            plain = _deep_grey(path, image)
        else:
            plain = _opaque(image).convert("L" if image.mode in GREY_MODES else "RGB")
            plain = plain.convert("L") if shape[0] == 1 else plain
        pixels = _stretched(plain if turn is None else plain.transpose(turn), shape[1:])
    return np.broadcast_to(np.atleast_3d(pixels).transpose(2, 0, 1), shape)


def resized(images: Array, size: tuple[int, int]) -> Array:
    """Images of ``(n, channels, height, width)``, stretched as pictures are."""
    result = np.empty((*images.shape[:2], *size), images.dtype)
    for place in np.ndindex(images.shape[:2]):
        result[place] = _stretched(Image.fromarray(images[place]), size)
    return result
