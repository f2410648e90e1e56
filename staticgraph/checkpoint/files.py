"""Replacing a file so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from staticgraph.errors import DTypeError, FormatError

PathLike: TypeAlias = str | os.PathLike[str]


class FileError(FormatError, OSError):
    """The system refused to read or write."""


class MissingFileError(FileError, FileNotFoundError):
    """No such file or folder."""


@contextlib.contextmanager
def accessing(path: PathLike, action: str) -> Iterator[Path]:
    """Turn the system's refusals into ours."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"cannot {action} a {type(path).__name__}, expected a path")
    try:
        yield Path(path)
    except FileError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot {action} {os.fspath(path)}: {error.strerror or error}") from error


def replace_file(path: PathLike, *pieces: bytes | memoryview) -> None:
    """On return the new file is on the disk. A link at ``path`` stays a link, and permissions stay as they were."""
    with accessing(path, "write") as given:
        target = Path(os.path.realpath(given))
        if target.exists() and not target.is_file():
            raise FileError(f"cannot write {given}: it is not a regular file")
        partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
        try:
            with partial.open("xb") as file:
                if target.exists():
                    partial.chmod(stat.S_IMODE(target.stat().st_mode))
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
