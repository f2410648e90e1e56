"""Opening a picture's file with Pillow, and saying why that failed."""

from __future__ import annotations

import functools
import os
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from PIL import Image, UnidentifiedImageError

from staticgraph.errors import FormatError

MOST_PIXELS = 120_000_000
# Pillow knows more, but those are rarely pictures to learn from, and for EPS it would start another program.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM", "TGA", "HEIF", "JXL")
READ_SUFFIXES = "jpg jpeg jpe jfif mpo png apng webp bmp gif tif tiff avif jp2 j2k ppm pgm pbm pnm tga".split()
PLUGIN_SUFFIXES = "heic heif hif jxl".split()  # Pictures all the same, so they must not be passed over.
# What Pillow raises for a file that it cannot read, whether that is damaged or only of a rare kind.
FAILURES = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error)
# Only these of its messages show damage. A sound JPEG in a rare coding is a "broken data stream" too.
SIGNS_OF_DAMAGE = re.compile("truncated|not enough|checksum|broken PNG|missing dimensions", re.IGNORECASE)
END_MARKS = {"JPEG": b"\xff\xd9", "PNG": b"IEND", "GIF": b"\0;", "JPEG2000": b"\xff\xd9"}
TIFF_ORDERS: dict[bytes, Literal["little", "big"]] = {b"II*\0": "little", b"MM\0*": "big"}
TIFF_TAG_BYTES = 12


@contextmanager
def quiet_pillow() -> Iterator[None]:
    """It warns of odd metadata and of large pictures, without naming the file. Enter this before threads start."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


@contextmanager
def _open(path: str) -> Iterator[Image.Image]:
    """Given a path, Pillow maps a plain TIFF into memory, and scrambles one that lies on its side."""
    with open(path, "rb") as file, Image.open(file, formats=_formats()) as image:
        yield image


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower().strip()


def opens_as_picture(path: str) -> bool:
    try:
        with quiet_pillow(), _open(path):
            return True
    except Image.DecompressionBombError:
        return True
    except FAILURES:
        return False


def is_picture(path: str) -> bool:
    """By its suffix. Without one, as in ``scan`` or ``scan.0042``, by its content."""
    suffix = _suffix(path)
    if suffix in READ_SUFFIXES or suffix in PLUGIN_SUFFIXES:
        return True
    return (not suffix or suffix.isdecimal()) and opens_as_picture(path)


def _format_of(content: bytes) -> str | None:
    for name in _formats():
        accepts = Image.OPEN[name][1]
        if accepts is not None and accepts(content[:16]):
            return name
    return None


def _plugins_complaint(path: str, kind: str) -> Exception | None:
    """``Image.open`` hides why the format's own plugin gave up."""
    try:
        with open(path, "rb") as file:
            Image.OPEN[kind][0](file, "")
    except FAILURES as error:
        return error
    return None


def _lacks_its_end(content: bytes, kind: str | None) -> bool:
    if content.startswith(b"RIFF"):
        return len(content) < 8 + int.from_bytes(content[4:8], "little")
    if order := TIFF_ORDERS.get(content[:4]):  # Its table of tags must be whole.
        start = int.from_bytes(content[4:8], order)
        return len(content) < start + 2 + TIFF_TAG_BYTES * int.from_bytes(content[start : start + 2], order)
    return END_MARKS.get(kind or "", b"") not in content


def _cause(path: str, error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"cannot be read ({error.strerror})"
    try:
        content = Path(path).read_bytes()
    except OSError as refusal:
        return f"cannot be read ({refusal.strerror})"
    if not content:
        return "the file is empty"
    kind = _format_of(content)
    if _lacks_its_end(content, kind):
        return "the picture is cut short"
    if isinstance(error, UnidentifiedImageError):
        if _suffix(path) in PLUGIN_SUFFIXES:
            return "Pillow cannot read this format; convert it to JPEG or PNG"
        if kind is None:
            return "the file is not a picture, or it has a format that is not read"
        error = _plugins_complaint(path, kind) or error
    if SIGNS_OF_DAMAGE.search(str(error)):
        return f"the picture is cut short or damaged ({error})"
    return f"Pillow cannot read this {kind or 'picture'} ({error}); save it again as JPEG or PNG, or remove it"


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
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
    except FAILURES as error:
        raise FormatError(f"{path}: {_cause(path, error)}") from None
