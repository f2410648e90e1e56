"""Arrays behind a header, as in ``.npy`` and IDX files. ``np.load`` would allocate whatever a damaged header claims."""

from __future__ import annotations

import gzip
import io
import lzma
import math
import struct
import tokenize
import zipfile
import zlib
from typing import IO, Any, NamedTuple

import numpy as np

from staticgraph.errors import FormatError

CHUNK_BYTES = 1 << 22
# What gzip, zipfile and NumPy's header parser raise for a damaged file.
DAMAGE = (
    *(EOFError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(gzip.BadGzipFile, lzma.LZMAError, struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype[Any]


def read_npy_header(stream: IO[bytes]) -> Header:
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    return Header(*read(stream))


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
