"""How a checkpoint says where its data and its model lie. People pass checkpoints on, so it holds no absolute path."""

from __future__ import annotations

import os
from pathlib import Path, PurePath

HOME = "~"


def stored_location(path: str, base: Path) -> str:
    """From ``base``, or from the home folder if the way there would spell out the user's name."""
    file, home = Path(os.path.abspath(path)), Path(os.path.expanduser(HOME))
    if home.name and file.is_relative_to(home) and not base.is_relative_to(home):
        return f"{HOME}/{file.relative_to(home).as_posix()}"
    if file.anchor != base.anchor:  # On Windows no way leads to another drive.
        return f"./{file.name}"
    way = PurePath(os.path.relpath(file, base)).as_posix()
    return way if way.startswith("../") else f"./{way}"


def found_location(stored: str, base: Path) -> str:
    """An absolute path. If the run was moved away from its files, they may still lie below the current folder."""
    expected = os.path.normpath(base / os.path.expanduser(stored))
    nearby = os.path.abspath(PurePath(*(part for part in PurePath(stored).parts if part != os.pardir)))
    return nearby if os.path.exists(nearby) and not os.path.exists(expected) else expected
