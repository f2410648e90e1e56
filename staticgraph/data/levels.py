"""From the samples that Pillow decodes to opaque levels from 0 to 255.

Pillow's own conversions clip deep grey, drop the low byte of deep colour, and overlook some of what a header says.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import ExifTags, Image

from staticgraph.errors import FormatError
from staticgraph.ir.dtypes import Array

GREY_MODES, DEEP_MODES = ("1", "L", "LA", "La"), ("I", "I;16", "I;16L", "I;16B", "I;16N", "F")
TIFF_WHITE_IS_ZERO, TIFF_SIGNED = 0, 2
# Where the formats keep what Pillow does not hand on.
PNG_BITS_AT, TGA_DESCRIPTOR_AT, TGA_ALPHA_BITS = 24, 17, 0x0F
JPEG2000_SIZE_MARK, JPEG2000_BITS_AFTER_MARK, JPEG2000_HEADER_BYTES = b"\xff\x4f\xff\x51", 42, 1 << 20


def _first_bytes(path: str, count: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(count)


def _tiff_tag(image: Any, tag: int) -> Any:
    """Its first value, or None."""
    value = image.tag_v2.get(tag) if image.format == "TIFF" else None
    return value[0] if isinstance(value, tuple) else value


def _stored_bits(path: str, image: Any) -> int:
    """Of one sample. The other formats have 8 at most, or are converted by their own library."""
    match image.format:
        case "PNG":
            return _first_bytes(path, PNG_BITS_AT + 1)[PNG_BITS_AT]
        case "TIFF":
            return int(_tiff_tag(image, ExifTags.Base.BitsPerSample) or 1)
        case "JPEG2000":
            start = _first_bytes(path, JPEG2000_HEADER_BYTES)
            return 1 + (start[start.index(JPEG2000_SIZE_MARK) + JPEG2000_BITS_AFTER_MARK] & 0x7F)
        case "PPM" if image.mode == "RGB" and image.tile[0][0] != "raw":
            return int(image.tile[0][3][-1]).bit_length()
    return 8


def _over_white(grey: Array, opacity: Array) -> Image.Image:
    """Both are from 0 to 1."""
    return Image.fromarray(np.asarray(255 * (grey * opacity + 1 - opacity), np.float32))


def _deep_grey_with_alpha(image: Any) -> Image.Image:
    """Pillow has no mode for this kind of PNG. Asked for RGBA, it hands over the four bytes of each pixel."""
    image.tile = [tile._replace(args="RGBA") for tile in image.tile]
    samples = np.asarray(image).view(">u2") / 65535
    return _over_white(samples[..., 0], samples[..., 1])


def _deep_grey(path: str, image: Image.Image, bits: int) -> Image.Image:
    values = np.asarray(image, np.float32)
    is_tiff = image.format == "TIFF"
    white = 1 if image.mode == "F" else 2**bits - 1 if is_tiff else 65535
    # Pillow gives a 16-bit PGM the mode of a signed or 32-bit TIFF, which does not say what is white.
    if (image.mode == "I" and is_tiff) or not 0 <= values.min() <= values.max() <= white:
        raise _ambiguous(path, f"values from {values.min():g} to {values.max():g}")
    levels = values / np.float32(white / 255)
    if _tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == TIFF_WHITE_IS_ZERO:
        levels = 255 - levels
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels)


def _ambiguous(path: str, found: str) -> FormatError:
    advice = "save it with 8 or 16 unsigned bits, or with floats from 0 to 1"
    return FormatError(f"{path}: has {found}, so what is white is ambiguous; {advice}")


def _has_alpha(path: str, image: Image.Image) -> bool:
    if image.format == "TGA" and image.mode != "P":
        has_bits = _first_bytes(path, TGA_DESCRIPTOR_AT + 1)[TGA_DESCRIPTOR_AT] & TGA_ALPHA_BITS
        return image.has_transparency_data and bool(has_bits)
    return image.has_transparency_data


def opaque_levels(path: str, image: Any) -> Image.Image:
    """Decode ``image`` to the mode L or RGB, or to F if it is grey with more levels than a byte."""
    bits = _stored_bits(path, image)
    if image.mode in DEEP_MODES:
        return _deep_grey(path, image, bits)
    if image.format == "PNG" and image.tile[0][3] == "LA;16B":
        return _deep_grey_with_alpha(image)
    if bits > 8:
        raise FormatError(
            f"{path}: has several channels of {bits} bits, of which Pillow keeps only 8; "
            "save it with 8 bits a channel, or as grey without alpha"
        )
    if _tiff_tag(image, ExifTags.Base.SampleFormat) == TIFF_SIGNED:
        raise _ambiguous(path, "signed values")
    mode = "L" if image.mode in GREY_MODES else "RGB"
    if image.format == "PNG" and image.mode == "L" and 0 < image.info.get("transparency", 0) < 2**bits:
        image.info["transparency"] *= 255 // (2**bits - 1)  # As Pillow has stretched the samples of 2 or 4 bits.
    if _has_alpha(path, image):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    plain: Image.Image = image.convert(mode)
    return plain
