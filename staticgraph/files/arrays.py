"""Arrays behind a header, as in ``.npz`` and IDX files.

``np.load`` would allocate whatever a damaged header claims, and stops reading before a member's CRC is checked.
So NumPy parses only the header, and the values are read here.
"""

from __future__ import annotations

import gzip
import io
import lzma
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from staticgraph.errors import FormatError
from staticgraph.files.writing import PathLike, accessing

CHUNK_BYTES = 1 << 22
ZIP_STARTS, ZIP_INDEX_ENTRY = (b"PK\x03\x04", b"PK\x05\x06"), b"PK\x01\x02"
# What gzip, zipfile and NumPy's header parser raise for a damaged file.
DAMAGE = (
    *(EOFError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(gzip.BadGzipFile, lzma.LZMAError, struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype[Any]


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn any failure to read into a ``FormatError`` that names ``source``."""
    try:
        yield
    except FormatError:
        raise
    except (EOFError, struct.error):
        raise FormatError(f"{source}: the file is truncated") from None
    except DAMAGE as error:
        raise FormatError(f"{source}: the file is damaged ({error})") from None
    except OSError as error:
        raise FormatError(f"{source}: cannot be read ({error.strerror or error})") from None


def read_values(source: str, stream: IO[bytes] | io.BufferedIOBase, header: Header) -> np.ndarray[Any, Any]:
    """Memory grows only with what is really there. Reading to the end also checks the CRC of gzip and zip."""
    claimed, held = math.prod(header.shape) * header.dtype.itemsize, bytearray()
    while len(held) <= claimed and (chunk := stream.read(CHUNK_BYTES)):
        held += chunk
    if len(held) != claimed:
        found = f"is truncated: it holds {len(held)} bytes" if len(held) < claimed else "holds more data"
        raise FormatError(
            f"{source}: the file {found}, but its header claims {claimed} bytes, for shape {header.shape}"
        )
    return np.frombuffer(held, header.dtype).reshape(header.shape, order="F" if header.is_column_major else "C")


def is_zip(path: PathLike) -> bool:
    """By its start, so that a file without an extension or without its end counts too."""
    with accessing(path, "read") as file, file.open("rb") as stream:
        return stream.read(4) in ZIP_STARTS


class Npz:
    """An open ``.npz`` file. Every refusal is a ``FormatError`` that names the file, and the key if there is one."""

    def __init__(self, path: PathLike, archive: zipfile.ZipFile) -> None:
        self.path, self.archive = path, archive
        self.members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        # A damaged length makes an entry of the index swallow the later ones, and zipfile does not count them.
        if any(ZIP_INDEX_ENTRY in member.comment + member.extra for member in archive.infolist()):
            raise FormatError(f"{path}: the file is damaged (its index hides some of its members)")

    def source(self, key: str) -> str:
        """How a message names an array."""
        return f"{self.path} ({key})"

    def check_keys(self) -> None:
        """Opening a member compares its name with that in the index, which has no CRC."""
        for member in self.archive.infolist():
            with reading(self.path):
                self.archive.open(member).close()

    def read(self, key: str, kinds: str, expected: str) -> np.ndarray[Any, Any]:
        """An array whose dtype is of one of NumPy's ``kinds``, which ``expected`` says in words."""
        with reading(self.source(key)), self.archive.open(self.members[key]) as stream:
            if np.lib.format.read_magic(stream) == (1, 0):
                header = Header(*np.lib.format.read_array_header_1_0(stream))
            else:
                header = Header(*np.lib.format.read_array_header_2_0(stream))
            if header.dtype.kind not in kinds:
                raise FormatError(f"{self.source(key)}: got dtype {header.dtype}, expected {expected}")
            return read_values(self.source(key), stream, header)


@contextmanager
def open_npz(path: PathLike) -> Iterator[Npz]:
    with reading(path):
        if not zipfile.is_zipfile(path):
            raise FormatError(f"{path}: the file is truncated or damaged; it has no index at its end")
        archive = zipfile.ZipFile(path)
    with archive:
        yield Npz(path, archive)
