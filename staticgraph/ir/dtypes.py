"""The element types of tensors."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from staticgraph.errors import DTypeError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
BOOL: DType = np.dtype("bool")
SUPPORTED = (FLOAT16, FLOAT32, FLOAT64, INT32, INT64, BOOL, np.dtype("uint8"), np.dtype("int8"))


def as_dtype(value: Any, where: str) -> DType:
    try:
        dtype = None if value is None else np.dtype(value).newbyteorder("=")
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in SUPPORTED:
        raise DTypeError(f"{where}: got dtype {value!s}, expected one of {', '.join(map(str, SUPPORTED))}")
    return SUPPORTED[SUPPORTED.index(dtype)]


def as_array(value: Any, where: str, dtype: DType | None = None) -> Array:
    """Copy ``value`` to a dense array. Python numbers and lists become ``dtype``, else float32 or int32."""
    try:
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = np.array(np.from_dlpack(value) if foreign else value, order="C")
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise DTypeError(f"{where}: got {type(value).__name__}, expected a tensor, array or number ({error})") from None
    if array.dtype.kind not in "fiub":
        raise DTypeError(f"{where}: got {type(value).__name__} of dtype {array.dtype}, expected real numbers")
    untyped = type(value) in (bool, int, float, list, tuple, range)
    if dtype is None and untyped and array.dtype in (FLOAT64, INT64):
        dtype = FLOAT32 if array.dtype == FLOAT64 else INT32 if (np.abs(array) < 2**31).all() else INT64
    if dtype is None:
        return array.astype(as_dtype(array.dtype, where), copy=False)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise DTypeError(f"{where}: got {value!r}, which {dtype} cannot hold; convert the tensor with F.cast")
    return converted
