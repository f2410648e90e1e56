"""Replacing a file so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from staticgraph.errors import DTypeError, FormatError

PathLike: TypeAlias = str | os.PathLike[str]
Pieces: TypeAlias = Sequence[bytes | memoryview]  # Of one file, in order.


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


def unused(folder: Path, pattern: str) -> Path:
    """The first free name in ``folder`` that ``pattern`` gives for 1, 2, 3 and so on in place of its last ``#``."""
    start, _, end = pattern.rpartition("#")
    paths = (folder / f"{start}{number}{end}" for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _write_beside(target: Path, partial: Path, pieces: Pieces) -> None:
    with partial.open("xb") as file:
        if target.exists():
            shutil.copymode(target, partial)
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can.
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def replace_files(files: Mapping[str, Pieces]) -> None:
    """Replace files that belong together. The last one is what makes the others usable, as a model does its weights.

    All are written before any is replaced. The last is gone while the others change, so it never meets the wrong ones.
    """
    staged: list[tuple[str, Path, Path]] = []
    is_committed = False
    try:
        for path, pieces in files.items():
            with accessing(path, "write") as given:
                target = Path(os.path.realpath(given))
                if target.exists() and not target.is_file():
                    raise FileError(f"cannot write {given}: it is not a regular file")
                partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
                staged.append((path, partial, target))
                _write_beside(target, partial, pieces)
        if len(staged) > 1:
            with accessing(path, "write"):
                target.unlink(missing_ok=True)
            is_committed = True
        for path, partial, target in staged:
            with accessing(path, "write"):
                os.replace(partial, target)
    except BaseException:
        for _, partial, target in staged:
            with contextlib.suppress(OSError):
                if is_committed:  # The old files are no longer whole, so Ctrl-C must not cost the new ones too.
                    os.replace(partial, target)
                else:
                    partial.unlink()
        raise
    for folder in {target.parent for _, _, target in staged}:
        _sync_folder(folder)


def replace_file(path: PathLike, *pieces: bytes | memoryview) -> None:
    """On return the new file is on the disk. A link at ``path`` stays a link, and permissions stay as they were."""
    with accessing(path, "write"):
        replace_files({os.fspath(path): pieces})
