"""Putting the weights into a model, or beside it, and writing both."""

from __future__ import annotations

import os
from collections.abc import Mapping

from onnx import ModelProto, TensorProto

from staticgraph.checkpoint import replace_file
from staticgraph.errors import FormatError
from staticgraph.exporters.onnx_export.builder import element_type
from staticgraph.ir.dtypes import Array

PROTOBUF_LIMIT = 2**31 - 2**20  # Less a margin for the framing of the weights.
SMALLEST_EXTERNAL = 1024  # Shape inference has to read the short vectors of sizes and axes.
PAGE = 4096  # Runtimes map external data into memory where it is aligned.


def save(model: ModelProto, arrays: Mapping[str, Array], path: str) -> None:
    """Add ``arrays`` to ``model`` as its initializers, and write it."""
    if os.path.isdir(path):
        raise FormatError(f"cannot write {path}: it is a folder")
    tensors = [
        model.graph.initializer.add(name=name, data_type=element_type(array.dtype), dims=array.shape)
        for name, array in arrays.items()
    ]
    external = model.ByteSize() + sum(array.nbytes for array in arrays.values()) > PROTOBUF_LIMIT
    pieces: list[bytes | memoryview] = []
    end = 0
    for tensor, array in zip(tensors, arrays.values(), strict=True):
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).view("uint8")
        if not external or array.nbytes < SMALLEST_EXTERNAL:
            tensor.raw_data = data.tobytes()
            continue
        gap = -end % PAGE
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": f"{os.path.basename(path)}.data", "offset": end + gap, "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        pieces += [bytes(gap), data.data]
        end += gap + array.nbytes
    serialized = model.SerializeToString()
    if pieces:  # First, so that a model never appears without its weights.
        replace_file(f"{path}.data", *pieces)
    replace_file(path, serialized)
