"""Opening a picture's file with Pillow, and saying why that failed."""

from __future__ import annotations

import functools
import io
import os
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageFile, UnidentifiedImageError

from staticgraph.errors import FormatError

MOST_PIXELS = 120_000_000
SIGNATURE_BYTES = 16  # Pillow tells a format by so many.
# Pillow knows more, but those are rarely pictures to learn from, and for EPS it would start another program.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM", "TGA", "HEIF", "JXL")
READ_SUFFIXES = "jpg jpeg jpe jfif mpo png apng webp bmp gif tif tiff avif jp2 j2k ppm pgm pbm pnm tga".split()
PLUGIN_SUFFIXES = "heic heif hif jxl".split()  # Pictures all the same, so they must not be passed over.
# What Pillow raises for a file that it cannot read, whether that is damaged or only of a rare kind.
FAILURES = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error)
# Only these of its messages show damage. A sound JPEG in a rare coding is a "broken data stream" too.
SIGNS_OF_DAMAGE = re.compile(
    "truncated|not enough|checksum|broken PNG|missing dimensions|could not create decoder|BMFF parsing", re.IGNORECASE
)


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
        if accepts is not None and accepts(content[:SIGNATURE_BYTES]):
            return name
    return None


class _WatchedStream(io.BytesIO):
    """Notes whether its reader wanted bytes beyond the end. Only a decoder's whole block may come up short."""

    ran_out = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if len(data) < (size or 0) and (not data or (size or 0) < ImageFile.MAXBLOCK):
            self.ran_out = True
        return data


def _plugins_complaint(stream: _WatchedStream, kind: str) -> Exception | None:
    """``Image.open`` hides why the format's own plugin gave up."""
    try:
        Image.OPEN[kind][0](stream, "").load()
    except FAILURES as error:
        return error
    return None


def _cause(path: str, error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"cannot be read ({error.strerror})"
    try:
        content = Path(path).read_bytes()
    except OSError as refusal:
        return f"cannot be read ({refusal.strerror})"
    if not content:
        return "the file is empty"
    kind, is_unidentified = _format_of(content), isinstance(error, UnidentifiedImageError)
    if kind is not None:
        stream = _WatchedStream(content)
        error = _plugins_complaint(stream, kind) or error
        if stream.ran_out:
            return "the picture is cut short"
    if _suffix(path) in PLUGIN_SUFFIXES and is_unidentified:
        return "Pillow cannot read this format; convert it to JPEG or PNG"
    if kind is None and is_unidentified:
        other_cause = "is cut short" if len(content) < SIGNATURE_BYTES else "has a format that is not read"
        return f"the file is not a picture, or it {other_cause}"
    if SIGNS_OF_DAMAGE.search(str(error)) or (kind == "JPEG2000" and "broken data stream" in str(error)):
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
