"""The file of a saved function: a JSON document, and the runs of bytes that it refers to.

    signature | version, 4 bytes | length of the document, 8 bytes | document | runs | SHA-256 of all before it

Numbers are little-endian, and the document is compressed by zlib. In it, ``{"bytes": [start, end]}`` stands for a run.
Every version keeps the signature, the version and the checksum in these places.

The document holds the graph as tables, the options and a description of each library. The runs hold the state, the
constants and the libraries. The checksum shows accidental damage, and proves nothing about who wrote the file.
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from staticgraph.errors import FormatError
from staticgraph.files.writing import PathLike, accessing, replace_file
from staticgraph.ir.dtypes import Array

VERSION = 1
SIGNATURE = b"\x89staticgraph\r\n\x1a\n"  # As in PNG, a transfer that takes it for text spoils these.
HEADER = struct.Struct(f"<{len(SIGNATURE)}sIQ")
CHECKSUM_BYTES = hashlib.sha256().digest_size


def write_function(path: PathLike, document: Mapping[str, Any]) -> None:
    """``document`` may hold bytes and arrays beside what JSON takes. Both come back as memoryviews."""
    runs: list[bytes | memoryview] = []
    end = 0

    def as_run(value: bytes | memoryview | Array) -> dict[str, list[int]]:
        nonlocal end
        runs.append(value.reshape(-1).view(np.uint8).data if isinstance(value, np.ndarray) else value)
        start, end = end, end + len(runs[-1])
        return {"bytes": [start, end]}

    text = zlib.compress(json.dumps(document, separators=(",", ":"), default=as_run).encode())
    pieces = [HEADER.pack(SIGNATURE, VERSION, len(text)), text, *runs]
    checksum = hashlib.sha256()
    for piece in pieces:
        checksum.update(piece)
    replace_file(path, *pieces, checksum.digest())


def _why_unreadable(data: memoryview) -> str | None:
    if data[: len(SIGNATURE)] != SIGNATURE:
        hint = "; it looks like a checkpoint, which load_state reads" if bytes(data[8:10]) == b'{"' else ""
        return f"is damaged, or is not a file that function.save wrote{hint}"
    if len(data) < HEADER.size + CHECKSUM_BYTES:
        return "is truncated"
    is_whole = hashlib.sha256(data[:-CHECKSUM_BYTES]).digest() == data[-CHECKSUM_BYTES:]
    if not 1 <= (version := HEADER.unpack_from(data)[1]) <= VERSION:
        newer = f"has format version {version}, and this staticgraph reads up to {VERSION}; upgrade it"
        return newer if is_whole else f"is damaged, or {newer}"
    return None if is_whole else "is truncated or damaged: its checksum does not match its content"


def read_function(path: PathLike) -> Any:
    with accessing(path, "read") as file:
        data = memoryview(file.read_bytes())  # Not mapped, so what was checked is what is used.
    if (problem := _why_unreadable(data)) is not None:
        raise FormatError(f"{file} {problem}")
    end = HEADER.size + HEADER.unpack_from(data)[2]
    runs = data[end:-CHECKSUM_BYTES]
    try:
        text = zlib.decompress(data[HEADER.size : end])
        return json.loads(text, object_hook=lambda item: runs[slice(*item["bytes"])] if "bytes" in item else item)
    except (zlib.error, ValueError, TypeError) as error:
        raise FormatError(f"{file} is damaged: {error}") from None
