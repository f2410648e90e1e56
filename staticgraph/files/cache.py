"""The cache on disk: where it lies, how its files appear and go, and the compiled code in it.

A blob is named by the hash of its bytes, and a key is a small file that names its blob, so many
kernels can share one library and damage is always seen. Files appear by atomic rename, so processes
need no lock. Whatever goes wrong here costs only a compilation.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

from staticgraph.errors import ArgumentError
from staticgraph.files.writing import Draft, remove

DEFAULT_LIMIT = 10**9
FILE_BYTES = 4096  # The least that a file takes on disk.
SECONDS_IN_USE = 3600  # Another process may still be writing a draft as young as this.
DRAFT_LABEL = "staticgraph-cache"
# The folder may also hold the user's files. Drafts of earlier releases end in .tmp.
_OURS = re.compile(r"[0-9a-f]{40}\.(key|bin)|partial-\w+\.tmp")


def digest(*parts: str | bytes) -> str:
    return hashlib.sha256(b"\0".join(p.encode() if isinstance(p, str) else p for p in parts)).hexdigest()[:40]


def cache_folder() -> Path:
    return Path(os.environ.get("STATICGRAPH_CACHE") or platformdirs.user_cache_dir("staticgraph")).absolute()


def size_limit() -> int:
    text = os.environ.get("STATICGRAPH_CACHE_LIMIT") or str(DEFAULT_LIMIT)
    if not text.strip().isdecimal():
        raise ArgumentError(f"got STATICGRAPH_CACHE_LIMIT={text!r}, expected a number of bytes")
    return int(text)


def _private(status: os.stat_result) -> bool:
    """Ours, and nobody else can change it."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _read(path: Path) -> bytes | None:
    try:
        status = path.lstat()
        return path.read_bytes() if stat.S_ISREG(status.st_mode) and _private(status) else None
    except OSError:
        return None


def private_draft(folder: Path) -> Draft:
    return Draft(folder, DRAFT_LABEL, mode=0o600)


def _write(path: Path, data: bytes) -> None:
    with private_draft(path.parent) as draft:
        draft.file.write(data)
        draft.publish(path)


class DiskCache:
    def __init__(self) -> None:
        self.folder: Path | None = None
        with contextlib.suppress(OSError):
            folder = cache_folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _private(folder.stat()):  # In a shared folder, others could swap a file after it was checked.
                folder /= f"user-{os.geteuid()}"
                folder.mkdir(mode=0o700, exist_ok=True)
            if _private(folder.stat()):
                self.folder = folder
        self._whole: dict[str, bool] = {}

    def find(self, key: str) -> Path | None:
        """The blob stored under ``key``, if it is there, whole and ours."""
        if self.folder is None or (name := _read(self.folder / f"{key}.key")) is None:
            return None
        blob = name.decode(errors="replace")
        if not _OURS.fullmatch(f"{blob}.bin"):
            return None
        path = self.folder / f"{blob}.bin"
        if blob not in self._whole:
            self._whole[blob] = (data := _read(path)) is not None and digest(data) == blob
        for used in (path, self.folder / f"{key}.key"):
            with contextlib.suppress(OSError):
                os.utime(used, follow_symlinks=os.utime not in os.supports_follow_symlinks)
        return path if self._whole[blob] else None

    def read(self, key: str) -> bytes | None:
        return None if (path := self.find(key)) is None else _read(path)

    def store(self, keys: Iterable[str], data: bytes) -> Path | None:
        """The blob's file, if it could be written."""
        if self.folder is None:
            return None
        path = self.folder / f"{digest(data)}.bin"
        with contextlib.suppress(OSError):
            if _read(path) == data:  # Windows cannot replace a library that some process has loaded.
                os.utime(path)
            else:
                _write(path, data)
            for key in keys:
                _write(self.folder / f"{key}.key", path.stem.encode())
            return path
        return None

    def trim(self) -> None:
        if self.folder is not None:
            evict(self.folder, lambda path: bool(_OURS.fullmatch(path.name)))


def evict(folder: Path, may_go: Callable[[Path], bool]) -> None:
    """Of the files that ``may_go``, remove those used longest ago until the rest meet the limit.

    The drafts that killed processes have left go too.
    """
    room, files = size_limit(), []
    with contextlib.suppress(OSError):
        for path in folder.glob(f".{DRAFT_LABEL}.*.partial"):
            with contextlib.suppress(OSError):
                if time.time() - path.lstat().st_mtime > SECONDS_IN_USE:
                    path.unlink()
        for path in filter(may_go, folder.iterdir()):
            with contextlib.suppress(OSError):
                status = path.lstat()
                files.append((status.st_mtime, max(status.st_size, FILE_BYTES), path))
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            remove(path)
