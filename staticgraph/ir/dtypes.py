"""The element types of tensors."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from staticgraph.errors import DTypeError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT16: DType = np.dtype("float16")
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
BOOL: DType = np.dtype("bool")
INT16: DType = np.dtype("int16")
INT8: DType = np.dtype("int8")
UINT8: DType = np.dtype("uint8")


class Traits(NamedTuple):
    kind: str  # NumPy's letter: "f", "i", "u" or "b".
    accumulator: DType  # What products and short sums work in.
    total: DType  # What long sums work in.
    c_type: str  # Of an element in memory, in generated code.


TRAITS = {
    FLOAT16: Traits("f", FLOAT32, FLOAT64, "sg_u16"),
    BFLOAT16: Traits("f", FLOAT32, FLOAT64, "sg_u16"),
    FLOAT32: Traits("f", FLOAT32, FLOAT64, "float"),
    FLOAT64: Traits("f", FLOAT64, FLOAT64, "double"),
    INT32: Traits("i", INT32, INT64, "sg_i32"),
    INT64: Traits("i", INT64, INT64, "sg_i64"),
    BOOL: Traits("b", BOOL, INT64, "sg_u8"),
    UINT8: Traits("u", UINT8, INT64, "sg_u8"),
    INT8: Traits("i", INT8, INT64, "sg_i8"),
    INT16: Traits("i", INT16, INT64, "sg_i16"),
}
SUPPORTED = tuple(TRAITS)
HALVES = (FLOAT16, BFLOAT16)  # They are computed in float32, and rounded after each operator.


def kind_of(dtype: DType) -> str:
    """NumPy's is wrong for bfloat16. It also takes the dtypes of users' arrays that no tensor has, such as uint16."""
    traits = TRAITS.get(dtype)
    return dtype.kind if traits is None else traits.kind


def is_float(dtype: DType) -> bool:
    return kind_of(dtype) == "f"


def is_below_int32(dtype: DType) -> bool:
    """Bool and the integers of 8 and 16 bits, which few kernels take."""
    return not is_float(dtype) and dtype.itemsize < INT32.itemsize


finfo: Callable[[DType], Any] = ml_dtypes.finfo  # NumPy's does not know bfloat16.


def extremes(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def as_dtype(value: Any, where: str) -> DType:
    try:
        dtype = None if value is None else np.dtype(value).newbyteorder("=")
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in SUPPORTED:
        raise DTypeError(f"{where}: got dtype {value!s}, expected one of {', '.join(map(str, SUPPORTED))}")
    return SUPPORTED[SUPPORTED.index(dtype)]


def _is_masked(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and not isinstance(value[0], int | float) and any(map(_is_masked, value))
    return isinstance(value, np.ma.MaskedArray)


def refuse_masked(value: Any, where: str) -> None:
    """NumPy's conversions drop a mask in silence, also that of an array in a list."""
    if "numpy.ma" in sys.modules and _is_masked(value):  # NumPy imports it only on demand.
        raise DTypeError(f"{where}: got a masked array, expected a plain one; fill it with .filled(value)")


def as_array(value: Any, where: str, dtype: DType | None = None, *, copy: bool = True) -> Array:
    """``value`` as a dense array. Python numbers and lists become ``dtype``, else float32 or int32."""
    refuse_masked(value, where)
    try:
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = (np.array if copy else np.asarray)(np.from_dlpack(value) if foreign else value, order="C")
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise DTypeError(f"{where}: got {type(value).__name__}, expected a tensor, array or number ({error})") from None
    if kind_of(array.dtype) not in "fiub":
        raise DTypeError(f"{where}: got {type(value).__name__} of dtype {array.dtype}, expected real numbers")
    untyped = type(value) in (bool, int, float, list, tuple, range)
    if dtype is None and untyped and array.dtype in (FLOAT64, INT64):
        dtype = FLOAT32 if array.dtype == FLOAT64 else INT32 if (np.abs(array) < 2**31).all() else INT64
    if dtype is None:
        return array.astype(as_dtype(array.dtype, where), copy=False)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    if not is_float(dtype) and not np.array_equal(converted, array):
        raise DTypeError(f"{where}: got {value!r}, which {dtype} cannot hold; convert the tensor with F.cast")
    return converted
