"""An array with a row for each file, kept on disk and mapped into memory.

An entry holds the rows, and behind them a tag for each: the stamp of its file, and its CRC. A row is used only if both
still match, so a changed file or a damaged entry costs the decoding of those rows and no more.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from staticgraph.errors import FormatError
from staticgraph.files.cache import DiskCache, digest, evict, private_draft
from staticgraph.files.text import format_bytes
from staticgraph.files.writing import remove
from staticgraph.ir.dtypes import Array

VERSION = "2"  # Part of each entry's name. Raise it when the layout or the decoding changes.
TAG = np.dtype([("stamp", "V16"), ("crc", "<u4")])
# A writable map counts against the memory that a process may have, even while nothing is written.
MOST_WRITABLE_BYTES = 1 << 28
# The cache folder may be one that also holds the user's files. Drafts of earlier releases end in .partial.
OWN_NAME = re.compile(r"[0-9a-f]{16,}-\w+\.(rows|partial)")

Reader = Callable[[list[str]], Generator[Any, None, None]]


def stamp(path: str) -> bytes:
    """The time of the last change shows a file that was replaced by one of the same size and date."""
    facts: tuple[object, ...] = (os.path.abspath(path),)
    with contextlib.suppress(OSError):  # Reading the file will name the cause.
        status = os.stat(path)
        facts += (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(ascii(facts).encode()).digest()[: TAG["stamp"].itemsize]


class RowCache:
    """The rows of one shape and dtype for the files of one folder."""

    def __init__(self, source: Path, shape: tuple[int, ...], dtype: Any, evicts: bool = True) -> None:
        """A small entry that precedes a large one does not evict: the large one may be about to be reused."""
        self.shape, self.dtype, self.evicts = shape, np.dtype(dtype), evicts
        self.row_bytes = math.prod(shape) * self.dtype.itemsize
        self.family = digest(VERSION, os.fsencode(source.resolve()), repr(shape), self.dtype.str)

    def _mapped(self, path: Path) -> tuple[Array, Array]:
        with path.open("rb") as file:
            count = os.fstat(file.fileno()).st_size // (self.row_bytes + TAG.itemsize)
            tags = np.fromfile(file, TAG, count, offset=count * self.row_bytes)
            writable = count * self.row_bytes <= MOST_WRITABLE_BYTES  # Writes never reach the file.
            return np.asarray(np.memmap(file, self.dtype, "c" if writable else "r", 0, (count, *self.shape))), tags

    def _write(self, file: IO[bytes], tags: Array, place: int, mark: bytes, row: Any) -> None:
        data = np.ascontiguousarray(row, self.dtype).data
        file.seek(place * self.row_bytes)
        file.write(data)
        tags[place] = mark, zlib.crc32(data)

    def _build(
        self, folder: Path, files: Sequence[str], stamps: list[bytes], known: dict[bytes, Array], read: Reader
    ) -> Path:
        """A new entry. If reading fails or is interrupted, the entry still appears, with the rows so far."""
        needed = len(files) * (self.row_bytes + TAG.itemsize)
        if needed > (free := shutil.disk_usage(folder).free):
            raise FormatError(
                f"{folder}: the decoded pictures need {format_bytes(needed)}, but {format_bytes(free)} are free; "
                "choose a smaller image size, or another folder with STATICGRAPH_CACHE"
            )
        earlier, tags = list(folder.glob(f"{self.family}-*.rows")), np.zeros(len(files), TAG)
        missing = [place for place, mark in enumerate(stamps) if mark not in known]
        with private_draft(folder) as draft:
            try:
                for place, mark in enumerate(stamps):
                    if mark in known:
                        self._write(draft.file, tags, place, mark, known[mark])
                with contextlib.closing(read([files[place] for place in missing])) as rows:
                    for place, row in zip(missing, rows, strict=True):
                        self._write(draft.file, tags, place, stamps[place], row)
            finally:
                entry = folder / f"{self.family}-{digest(tags.tobytes())}.rows"
                draft.file.seek(len(files) * self.row_bytes)
                draft.file.write(tags.tobytes())
                draft.publish(entry)
                for outdated in set(earlier) - {entry}:
                    remove(outdated)
        if self.evicts:
            evict(folder, lambda path: path != entry and bool(OWN_NAME.fullmatch(path.name)))
        return entry

    def _rows_in(self, folder: Path, files: Sequence[str], stamps: list[bytes], read: Reader) -> Array:
        known: dict[bytes, Array] = {}
        for entry in folder.glob(f"{self.family}-*.rows"):
            with contextlib.suppress(OSError, ValueError):
                rows, tags = self._mapped(entry)
                whole = [
                    (mark, row)
                    for (mark, crc), row in zip(tags.tolist(), rows, strict=True)
                    if zlib.crc32(row.data) == crc
                ]
                if [mark for mark, _ in whole] == stamps and len(rows) == len(stamps):
                    os.utime(entry)
                    return rows
                known.update(whole)
        try:
            return self._mapped(self._build(folder, files, stamps, known, read))[0]
        except OSError as error:
            raise FormatError(f"{folder}: cannot write the decoded pictures: {error.strerror or error}") from None

    def rows(self, files: Sequence[str], stamps: list[bytes], read: Reader) -> Array:
        """``read`` gives the rows of those files that the cache lacks."""
        cache = DiskCache().folder
        if cache is not None and os.access(cache, os.W_OK):
            (cache / "pictures").mkdir(mode=0o700, exist_ok=True)
            return self._rows_in(cache / "pictures", files, stamps, read)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # The map outlives the name.
            return self._rows_in(Path(folder), files, stamps, read)
