"""The ``.npz`` files of ``chainer.serializers.save_npz``: one array for each path, such as ``predictor/l1/W``."""

from __future__ import annotations

import math
import zipfile
import zlib

import numpy as np

from staticgraph.checkpoint.files import PathLike, accessing
from staticgraph.errors import FormatError
from staticgraph.ir.dtypes import Array

SNAPSHOT_MODEL = "updater/model:main/"  # Where a trainer's snapshot keeps the model.


def is_npz(path: PathLike) -> bool:
    """By the content, since Chainer's files often have no extension."""
    with accessing(path, "read") as file, file.open("rb") as stream:
        return stream.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds Python objects, as Chainer stores a link that was never called")
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} claims the shape {shape}, which is more than it holds")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def read_npz(path: PathLike, prefix: str = "") -> dict[str, Array]:
    """The arrays under ``prefix``, by their paths with dots for slashes. Of a snapshot, by default only the model."""
    with accessing(path, "read") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
                if not prefix and any(key.startswith(SNAPSHOT_MODEL) for key in members):
                    prefix = SNAPSHOT_MODEL
                start = prefix.replace("/", ".")
                dotted = {key.lstrip("/").replace("/", "."): member for key, member in members.items()}
                return {key: _read_member(archive, member) for key, member in dotted.items() if key.startswith(start)}
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
            raise FormatError(f"cannot read {file} as an .npz file: {error}") from None
