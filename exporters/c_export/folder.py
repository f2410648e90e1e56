"""Writing an export into a folder, without loss of what a person or a program has put there.

Each source file ends in a *seal*: a checksum of its text. The header also holds one of the weights. So a later export
can tell which files are still as an export wrote them.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from staticgraph.files.writing import PathLike, Pieces, accessing, replace_files, unused
from staticgraph.ir.origin import warn_user

MAIN = "main.c"


def _seal(subject: str, pieces: Iterable[bytes | memoryview]) -> bytes:
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return f"/* The CRC-32 of {subject} as it was exported: {checksum:08x} */\n".encode()


def _sealed(text: bytes) -> bytes:
    return text + _seal("this file", [text])


def _is_as_exported(file: Path, header: Path) -> bool:
    content = file.read_bytes()
    if file.suffix == ".safetensors":
        return header.is_file() and _seal(file.name, [content]) in header.read_bytes()
    return content == _sealed(content[: -len(_sealed(b""))])


def write_export(directory: PathLike, name: str, texts: Mapping[str, str], weights: Pieces | None) -> tuple[str, ...]:
    """The names of the files that were written. An edited ``main.c`` stays, and any other such file gets a new name."""
    sources = {filename: text.encode() for filename, text in texts.items()}
    if weights is not None:
        sources[f"{name}.h"] += _seal(f"{name}.safetensors", weights)
    files: dict[str, Pieces] = {filename: [_sealed(source)] for filename, source in sources.items()}
    if weights is not None:
        files[f"{name}.safetensors"] = weights
    with accessing(directory, "write") as folder:
        folder.mkdir(parents=True, exist_ok=True)
        present = [folder / filename for filename in files if (folder / filename).is_file()]
        for file in [file for file in present if not _is_as_exported(file, folder / f"{name}.h")]:
            if file.name == MAIN:
                del files[MAIN]
            else:
                kept = file.rename(unused(folder, f"{file.name}.old#"))
                warn_user(f"{file} was not as an export left it, so it is kept as {kept.name}")
    replace_files({os.fspath(folder / filename): pieces for filename, pieces in files.items()})
    return tuple(files)
