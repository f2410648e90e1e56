"""The ``.npz`` files of ``chainer.serializers.save_npz``: one array for each path, such as ``predictor/l1/W``."""

from __future__ import annotations

import io
import re
import struct
import zipfile
from pathlib import Path

from staticgraph.errors import FormatError
from staticgraph.files.arrays import DAMAGE, read_npy_header, read_values
from staticgraph.files.writing import PathLike, accessing
from staticgraph.ir.dtypes import Array

SNAPSHOT_MODEL = re.compile(r"(updater\.)?model:[^.]+\.")  # Where a snapshot of a trainer or updater keeps a model.
END_RECORD = struct.Struct("<4s6xH10x")  # Of a zip file: its signature, and the number of members.


def is_npz(path: PathLike) -> bool:
    """By the content, since Chainer's files often have no extension."""
    with accessing(path, "read") as file, file.open("rb") as stream:
        return stream.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def _parse(name: str, content: bytes) -> Array:
    stream = io.BytesIO(content)
    header = read_npy_header(stream)
    if header.dtype.hasobject:
        raise ValueError(f"{name} holds Python objects, as Chainer stores a link that was never called")
    return read_values(name, stream, header)


def _check_count(file: Path, archive: zipfile.ZipFile) -> None:
    """A damaged length in the index hides the members after it, and zipfile does not count them."""
    with file.open("rb") as stream:
        stream.seek(-END_RECORD.size - len(archive.comment), io.SEEK_END)
        signature, count = END_RECORD.unpack(stream.read(END_RECORD.size))
    if signature == b"PK\x05\x06" and count != min(len(archive.infolist()), 0xFFFF):
        raise ValueError(f"its index lists {len(archive.infolist())} of {count} members")


def dotted(key: str) -> str:
    return key.replace("/", ".")


def _start(keys: list[str], prefix: str) -> str:
    """In a snapshot, a prefix that is no path of the file is one of its main or only model."""
    if prefix and any(key.startswith(prefix) for key in keys):
        return prefix
    models = {match[0] for key in keys if (match := SNAPSHOT_MODEL.match(key))}
    main = [model for model in models if model.endswith(":main.") or len(models) == 1]
    if models and not main:
        choices = " or ".join(repr(model[:-1].replace(".", "/")) for model in sorted(models))
        raise ValueError(f"it holds several models, so give prefix={choices}")
    return min(main, default="") + prefix


def read_npz(path: PathLike, prefix: str = "") -> dict[str, Array]:
    """The arrays below ``prefix``, a dotted path, by the rest of their keys. Of a snapshot, only the model."""
    with accessing(path, "read") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_count(file, archive)
                keys = [name.removesuffix(".npy").lstrip("/") for name in archive.namelist()]
                start, arrays = _start([dotted(key) for key in keys], prefix), {}
                for key, member in zip(keys, archive.infolist(), strict=True):
                    content = archive.read(member)  # Whole, since zipfile checks the CRC only at the end.
                    if dotted(key).startswith(start):
                        arrays[key[len(start) :]] = _parse(member.filename, content)
                return arrays
        except DAMAGE as error:
            raise FormatError(f"cannot read {file} as an .npz file: {error}") from None
