"""Reading a model's file, and the arrays in it and beside it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from staticgraph.errors import DTypeError, Error, FormatError
from staticgraph.ir.dtypes import SUPPORTED, Array, DType

ELEMENT_TYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in SUPPORTED}


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Say where an error arose. Any field of a file may hold anything, so Python's own refusals mean damage."""
    try:
        yield
    except Error as error:
        error.args = (f"{where}: {error}",)
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, onnx.checker.ValidationError) as error:
        raise FormatError(f"{where}: damaged or not valid ONNX ({type(error).__name__}: {error})") from error


def element_type(code: int) -> DType:
    if code not in ELEMENT_TYPES:
        known = code in onnx.TensorProto.DataType.values()
        got = onnx.TensorProto.DataType.Name(code).lower() if known else f"number {code}"
        raise DTypeError(f"got the element type {got}, expected one of {', '.join(map(str, SUPPORTED))}")
    return ELEMENT_TYPES[code]


def read_model(source: object) -> tuple[onnx.ModelProto, Path | None]:
    """The model without its external data, and its path if it has one."""
    path = Path(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else None
    if isinstance(source, onnx.ModelProto):
        model = source
    else:
        try:
            data = source if path is None else path.read_bytes()
        except OSError as error:
            raise FormatError(f"cannot read the file: {error.strerror}") from None
        if not isinstance(data, bytes):
            raise DTypeError(f"got {type(source).__name__}, expected a path, an onnx.ModelProto or its bytes")
        try:
            model = onnx.ModelProto.FromString(data)
        except DecodeError:
            raise FormatError("this is not an ONNX model, or it is damaged or cut short") from None
    if not model.graph.output or not model.opset_import:
        raise FormatError("this is not a whole ONNX model: it needs a graph with outputs, and an opset")
    return model, path


def read_array(tensor: onnx.TensorProto, model_path: Path | None) -> Array:
    with blaming(f"tensor {tensor.name!r}"):
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise FormatError(f"got shape {shape}, expected sizes of at least 0")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            array = onnx.numpy_helper.to_array(tensor)
        else:
            array = _read_external(tensor, dtype, math.prod(shape), model_path).reshape(shape)
        # A stored bool may be any byte, and kernels count on 0 and 1.
        return np.asarray(array.view(np.uint8) != 0 if dtype.kind == "b" else array.astype(dtype, copy=False))


def _read_external(tensor: onnx.TensorProto, dtype: DType, count: int, model_path: Path | None) -> Array:
    if model_path is None:
        raise FormatError("its data is in another file; pass the model's path, or load it with its external data")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, nbytes = entries.get("location", ""), int(entries.get("offset", 0)), count * dtype.itemsize
    file = _inside_folder(location, model_path)
    if not os.path.isfile(file):
        raise FormatError(f"its external data {location!r} is not a file in {str(model_path.parent)!r}")
    try:
        size, length = file.stat().st_size, int(entries.get("length", nbytes))
        if length != nbytes or not 0 <= offset <= size - nbytes:
            raise FormatError(
                f"got {length} bytes at offset {offset} of {location!r}, which has {size}; "
                f"expected {nbytes} bytes inside the file"
            )
        return np.fromfile(file, dtype.newbyteorder("<"), count, offset=offset)
    except OSError as error:
        raise FormatError(f"cannot read its external data {location!r}: {error.strerror}") from None


def _inside_folder(location: str, model_path: Path) -> Path:
    written = PureWindowsPath(location)  # It knows both kinds of separator, and drives.
    if not written.anchor and ".." not in written.parts:
        file = Path(os.path.realpath(model_path.parent / location))
        # Download caches make the model and its data links to files that lie side by side elsewhere.
        if file.is_relative_to(model_path.parent.resolve()) or file.parent == model_path.resolve().parent:
            return file
    raise FormatError(f"its external data {location!r} lies outside the model's folder, so it is not read")
