"""Readers of IDX folders and ``.npz`` files. Neither trusts a header with an allocation."""

from __future__ import annotations

import gzip
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from staticgraph.errors import FormatError
from staticgraph.files.arrays import Header, is_zip, open_npz, read_values, reading
from staticgraph.ir.dtypes import Array

# Each array of a data set, with its split and its content.
PARTS = {
    "x_train": ("train", "images"),
    "y_train": ("train", "labels"),
    "x_test": ("test", "images"),
    "y_test": ("test", "labels"),
}
KEY_WORDS = {"images": "x|images?|imgs?|data", "labels": "y|labels?|targets?"}
DTYPES = {  # NumPy's kinds of dtype, and how a message names them.
    "images": ("biuf", "numbers"),
    "labels": ("biufSU", "numbers or text; save it after .astype(int) or .astype(str)"),
}
IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
IDX_NAME = re.compile(r"(.*[-_.])?(train|test|t10k)[-_.](image|label)s?(?:[-_.]idx\d?)?(?:[-_.]ubyte)?(?:\.gz)?")
WHAT_IS_READ = "labelled images: a folder with a subfolder of pictures for each class, IDX files, or an .npz file"
FOR_TABLES = "for a table, start from examples/table.py"
TABLE_NAME = re.compile(r".*\.(csv|tsv|tab|xls[xmb]?|ods|numbers|parquet|feather|arrow|arff|jsonl)(\.(gz|bz2|xz|zip))?")


class Stored(NamedTuple):
    source: str  # How a message names it.
    array: Array


def refuse_table(path: str | Path) -> None:
    if TABLE_NAME.fullmatch(os.path.basename(path).lower()):
        raise FormatError(f"{path}: got a table, but this reads {WHAT_IS_READ}; {FOR_TABLES}")


def _read_idx(path: Path) -> Stored:
    with reading(path), path.open("rb") as file:
        # Browsers unpack a download and keep its name, so the content decides.
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        zeros, code, ndim = struct.unpack(">HBB", stream.read(4))
        if zeros or code not in IDX_DTYPES:
            raise FormatError(f"{path}: not an IDX file; it starts with the bytes {zeros:04x}{code:02x}{ndim:02x}")
        shape = struct.unpack(f">{ndim}I", stream.read(4 * ndim))
        return Stored(str(path), read_values(str(path), stream, Header(shape, False, np.dtype(IDX_DTYPES[code]))))


def _find_idx(folder: Path, files: list[Path], split: str, content: str) -> Path:
    found: dict[tuple[Path, str | None], Path] = {}
    for path in files:  # Sorted, so an unpacked file comes before its .gz.
        match = IDX_NAME.fullmatch(path.name.lower())
        if match and (match[2].replace("t10k", "test"), match[3] + "s") == (split, content):
            found.setdefault((path.parent, match[1]), path)
    if not found:
        usual = f"{split.replace('test', 't10k')}-{content}-idx{3 if content == 'images' else 1}-ubyte"
        raise FormatError(f"{folder / usual}: no such file, gzipped or not")
    if len(found) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in found.values())
        raise FormatError(f"{folder}: the {split} {content} are ambiguous ({names}); keep one data set in a folder")
    return next(iter(found.values()))


def idx_files(folder: Path) -> list[Path]:
    """Those in the folder, or else one level down, since archives unpack into subfolders."""
    with reading(folder):
        for pattern in ("[!.]*", "[!.]*/[!.]*"):
            if files := [
                path for path in folder.glob(pattern) if IDX_NAME.fullmatch(path.name.lower()) and path.is_file()
            ]:
                return sorted(files)
    return []


def read_idx_files(folder: Path, files: list[Path]) -> dict[str, Stored]:
    paths = {part: _find_idx(folder, files, *PARTS[part]) for part in PARTS}
    return {part: _read_idx(path) for part, path in paths.items()}


def _find_key(path: Path, keys: list[str], part: str) -> str:
    split, content = PARTS[part]
    for usual in (part, part.capitalize(), f"{split}_{part[0]}", f"{split}_{content}"):
        if usual in keys:
            return usual
    word = KEY_WORDS[content]
    found = [
        key for key in keys if re.fullmatch(f"({word}){split}|{split}({word})", re.sub(r"[-_. ]", "", key.lower()))
    ]
    if not found:
        raise FormatError(f"{path}: has no array {part}; got {keys}, expected {list(PARTS)}")
    if len(found) > 1:
        raise FormatError(f"{path}: the {split} {content} are ambiguous ({', '.join(found)}); name one {part}")
    return found[0]


def read_npz(path: Path) -> dict[str, Stored]:
    if not is_zip(path):
        refuse_table(path)
        raise FormatError(f"{path}: not an .npz file; expected {WHAT_IS_READ}; {FOR_TABLES}")
    with open_npz(path) as npz:
        if not any(name.endswith(".npy") or name in PARTS for name in npz.archive.namelist()):
            refuse_table(path)
            raise FormatError(f"{path}: got an archive without arrays; unpack it, and give the folder")
        stored = {}
        for part, (_, content) in PARTS.items():
            key = _find_key(path, list(npz.members), part)
            stored[part] = Stored(npz.source(key), npz.read(key, *DTYPES[content]))
        return stored
