"""Kinds of picture that Pillow reads in part or not at all. The files are put together from their specifications."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import staticgraph as sg
from staticgraph import data

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.filterwarnings("error")]


def words(*values):
    return struct.pack(f">{len(values)}H", *values)


def png(bits, kind, row, **chunks):
    """One row of two pixels. The kinds are 0 for grey, 2 for RGB, and 4 and 6 for the same with alpha."""
    parts = {"IHDR": struct.pack(">2I5B", 2, 1, bits, kind, 0, 0, 0), **chunks}
    parts |= {"IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    named = [name.encode() + body for name, body in parts.items()]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in named)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(bits, row, photometric=1, sample_format=1, samples=1, compression=1):
    """One row of two pixels. In photometric interpretation 0, zero is white."""
    tags = {256: 2, 257: 1, 258: bits, 259: compression, 262: photometric, 273: 8, 277: samples, 278: 1}
    tags |= {279: len(row), 339: sample_format}
    table = b"".join(struct.pack("<2H2I", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(row)) + row + struct.pack("<H", len(tags)) + table + bytes(4)


def tga(bits, alpha_bits, row):
    return struct.pack("<3B2HB4H2B", 0, 0, 2, 0, 0, 0, 0, 0, 2, 1, bits, alpha_bits) + row + bytes(26)


def written(picture, kind):
    picture.save(file := io.BytesIO(), kind)
    return file.getvalue()


def jpeg_of_12_bits():
    content = written(Image.new("L", (2, 1)), "JPEG")
    return content.replace(b"\xff\xc0\x00\x0b\x08", b"\xff\xc1\x00\x0b\x0c")


def deep_colour_jpeg_2000():
    content = written(Image.new("RGB", (2, 1)), "JPEG2000")
    return content.replace(b"\x07\x01\x01" * 3, b"\x0f\x01\x01" * 3)


def loaded(root, name, content):
    for place in ("a/1", "a/2", "b/1", "b/2"):
        (root / place).mkdir(parents=True)
        (root / place / name).write_bytes(content)
    return data.load(root).x_train[0, :, 0]


RIGHT = {
    "12-bits.tif": (tiff(12, b"\xff\xf1\x11"), [[255, 17]]),
    "white-is-zero.tif": (tiff(8, b"\x00\xcc", 0), [[255, 51]]),
    "deep-white-is-zero.tif": (tiff(16, struct.pack("<2H", 0, 200), 0), [[255, 255 - 200 / 257]]),
    "packed-white-is-zero.tif": (tiff(16, zlib.compress(struct.pack("<2H", 0, 65535)), 0, compression=8), [[255, 0]]),
    "float-white-is-zero.tif": (tiff(32, struct.pack("<2f", 0, 0.8), 0, 3), [[255, 51]]),
    "deep-hole.png": (png(16, 0, words(0, 200), tRNS=words(0)), [[255, 200 / 257]]),
    "4-bit-hole.png": (png(4, 0, b"\x35", tRNS=words(3)), [[255, 85]]),
    "2-bit-hole.png": (png(2, 0, b"\x60", tRNS=words(1)), [[255, 170]]),
    "deep-alpha.png": (png(16, 4, words(200, 65535, 0, 13107)), [[200 / 257, 204]]),
    "10-bits.pgm": (b"P5 2 1 1023\n" + words(1023, 341), [[255, 85]]),
    "deep.jp2": (written(Image.fromarray(np.uint16([[65535, 200]])), "JPEG2000"), [[255, 200 / 257]]),
    "no-alpha.tga": (tga(32, 0, bytes([30, 20, 10, 0] * 2)), [[10, 10], [20, 20], [30, 30]]),
    "16-bits-no-alpha.tga": (tga(16, 0, struct.pack("<2H", 0x001F, 0x801F)), [[0, 0], [0, 0], [255, 255]]),
    "alpha.tga": (tga(32, 8, bytes([30, 20, 10, 0, 30, 20, 10, 255])), [[255, 10], [255, 20], [255, 30]]),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_rare_picture_reads_as_its_format_says(tmp_path, name):
    content, expected = RIGHT[name]
    np.testing.assert_allclose(loaded(tmp_path, name, content), expected, atol=1e-3)


REFUSED = {
    "deep-colour.png": (png(16, 2, words(*[200] * 6)), "16 bits, of which Pillow keeps only 8"),
    "deep-colour-alpha.png": (png(16, 6, words(*[200] * 8)), "16 bits"),
    "deep-colour.tif": (tiff(16, bytes(12), 2, samples=3), "16 bits"),
    "deep-colour.ppm": (b"P6 2 1 4095\n" + bytes(12), "12 bits"),
    "deep-colour.jp2": (deep_colour_jpeg_2000(), "16 bits"),
    "signed.tif": (tiff(8, b"\x80\x7f", sample_format=2), "signed values"),
    "doubles.tif": (tiff(64, bytes(16), sample_format=3), "Pillow cannot read this TIFF .unknown pixel mode"),
    "rare-compression.tif": (tiff(8, bytes(2), compression=34887), "Pillow cannot read this TIFF"),
    "12-bits.jpg": (jpeg_of_12_bits(), "Pillow cannot read this JPEG .*12-bit"),
    "long-comment.png": (png(8, 0, bytes(2), zTXt=b"Comment\0\0" + zlib.compress(bytes(2_000_000))), "too large"),
    "icon.png": (written(Image.new("RGB", (16, 16)), "ICO"), "a format that is not read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_sound_picture_that_cannot_be_used_is_refused_with_the_true_cause(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(sg.FormatError, match=f"{name}: .*{cause}") as caught:
        loaded(tmp_path, name, content)
    assert "damaged" not in str(caught.value) and "cut short" not in str(caught.value)


def test_a_wrong_checksum_is_damage(tmp_path):
    with pytest.raises(sg.FormatError, match="damaged .*checksum"):
        loaded(tmp_path, "p.png", png(8, 0, bytes(2), gAMA=b"\0\0\1\1").replace(b"\0\0\1\1", b"\0\0\1\2"))
