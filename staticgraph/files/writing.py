"""Replacing a file so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeAlias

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


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


class Draft:
    """A new file under a hidden name. It appears whole by ``publish``, or is removed when its ``with`` block ends."""

    def __init__(self, folder: Path, label: str, mode: int = 0o666) -> None:
        self.path = folder / f".{label[:40]}.{secrets.token_hex(4)}.partial"
        self.file = open(self.path, "xb", opener=lambda path, flags: os.open(path, flags, mode))  # noqa: SIM115

    def publish(self, target: Path) -> None:
        self.file.close()
        os.replace(self.path, target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(OSError):  # On a full disk it would hide the first error.
            self.file.close()
        remove(self.path)


def _keep_permissions(old: Path, new: Path) -> None:
    if old.exists():
        shutil.copymode(old, new)


def move_over(file: Path, target: Path) -> None:
    """Rename a finished file. It gets the permissions of the one that it replaces."""
    _keep_permissions(target, file)
    os.replace(file, target)


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can.
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _publish_the_rest(staged: list[tuple[str, Draft, Path]]) -> None:
    for _, draft, target in staged:
        with contextlib.suppress(OSError):
            draft.publish(target)


def replace_files(files: Mapping[str, Pieces]) -> None:
    """Replace files that belong together. The last one is what makes the others usable, as a model does its weights.

    All are written before any is replaced. The last is gone while the others change, so it never meets the wrong ones.
    """
    staged: list[tuple[str, Draft, Path]] = []
    with contextlib.ExitStack() as cleanup:
        for path, pieces in files.items():
            with accessing(path, "write") as given:
                target = Path(os.path.realpath(given))
                if target.exists() and not target.is_file():
                    raise FileError(f"cannot write {given}: it is not a regular file")
                draft = cleanup.enter_context(Draft(target.parent, target.name))
                _keep_permissions(target, draft.path)
                draft.file.writelines(pieces)
                draft.file.flush()
                os.fsync(draft.file.fileno())
                staged.append((path, draft, target))
        if len(staged) > 1:
            with accessing(path, "write"):
                target.unlink(missing_ok=True)
            # The old files are no longer whole, so Ctrl-C must not cost the new ones too.
            cleanup.pop_all()
            cleanup.callback(_publish_the_rest, staged)
        for path, draft, target in staged:
            with accessing(path, "write"):
                draft.publish(target)
    for folder in {target.parent for _, _, target in staged}:
        _sync_folder(folder)


def replace_file(path: PathLike, *pieces: bytes | memoryview) -> None:
    """On return the new file is on the disk. A link at ``path`` stays a link, and permissions stay as they were."""
    with accessing(path, "write"):
        replace_files({os.fspath(path): pieces})
