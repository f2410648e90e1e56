"""Putting the weights into a model, or beside it, and writing both."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto, TensorProto

from staticgraph.errors import FormatError
from staticgraph.exporters.onnx_export.builder import element_type
from staticgraph.files.writing import replace_files, unused
from staticgraph.ir.dtypes import Array

PROTOBUF_LIMIT = 2**31 - 2**20  # Less a margin for the framing of the weights.
SMALLEST_EXTERNAL = 1024  # Shape inference has to read the short vectors of sizes and axes.
PAGE = 4096  # Runtimes map external data into memory where it is aligned.


def _file_for_weights(path: Path) -> Path:
    """That of the model which is replaced, or a new one. A model that was renamed still reads its old file."""
    with contextlib.suppress(OSError, DecodeError):
        for weight in ModelProto.FromString(path.read_bytes()).graph.initializer:
            for entry in weight.external_data:
                if entry.key == "location" and re.fullmatch(rf"{re.escape(path.name)}(\.\d+)?\.data", entry.value):
                    return path.with_name(entry.value)
    usual = path.with_name(f"{path.name}.data")
    return unused(path.parent, f"{path.name}.#.data") if os.path.lexists(usual) else usual


def save(model: ModelProto, arrays: Mapping[str, Array], path: str) -> None:
    """Add ``arrays`` to ``model`` as its initializers, and write it."""
    if os.path.isdir(path):
        raise FormatError(f"cannot write {path}: it is a folder")
    tensors = [
        model.graph.initializer.add(name=name, data_type=element_type(array.dtype), dims=array.shape)
        for name, array in arrays.items()
    ]
    is_large = model.ByteSize() + sum(array.nbytes for array in arrays.values()) > PROTOBUF_LIMIT
    external = _file_for_weights(Path(path)) if is_large else None
    pieces: list[bytes | memoryview] = []
    end = 0
    for tensor, array in zip(tensors, arrays.values(), strict=True):
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).view("uint8")
        if not external or array.nbytes < SMALLEST_EXTERNAL:
            tensor.raw_data = data.tobytes()
            continue
        gap = -end % PAGE
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": external.name, "offset": end + gap, "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        pieces += [bytes(gap), data.data]
        end += gap + array.nbytes
    weights = {os.fspath(external): pieces} if external and pieces else {}
    replace_files({**weights, path: [model.SerializeToString()]})
