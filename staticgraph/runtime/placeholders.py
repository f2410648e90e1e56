"""The tensors that a graph starts from."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from staticgraph.errors import DTypeError, ShapeError
from staticgraph.ir.dtypes import as_array, as_dtype, is_float
from staticgraph.ir.sizes import as_dim, as_shape, below, row_major
from staticgraph.ir.tensor import Cells, Tensor
from staticgraph.ops import leaves
from staticgraph.ops.strided import cell_range
from staticgraph.runtime.state import Variable


def _check_name(where: str, name: object) -> None:
    if not isinstance(name, str):
        raise DTypeError(f"{where}: got {name!r} as the name, expected a string")


def input(
    name: str,
    shape: Iterable[int | str] | int | str,
    dtype: Any = "float32",
    *,
    strides: Iterable[int] | None = None,
    storage_offset: int | None = None,
) -> Tensor:
    """A placeholder. A string in ``shape`` is a named size, bound at each call.

    ``strides`` and ``storage_offset``, in elements, declare the view that ``F.as_strided`` sees.
    """
    _check_name("input", name)
    where = f"input {name!r}"
    sizes, declared = as_shape(shape, where), None
    if any(below(size, 0) for size in sizes):
        raise ShapeError(f"{where}: got shape {sizes}, expected sizes of at least 0; a free size is a name: 'batch'")
    if strides is not None or storage_offset is not None:
        steps = row_major(sizes) if strides is None else as_shape(strides, where)
        if len(steps) != len(sizes):
            raise ShapeError(f"{where}: got strides {steps} for shape {sizes}, expected one for each axis")
        least = 0 if 0 in sizes else -cell_range(Cells(sizes, steps, 0))[0]
        offset = least if storage_offset is None else as_dim(storage_offset, where)
        if below(offset, least):
            raise ShapeError(f"{where}: got storage_offset={offset} for strides {steps}, expected at least {least}")
        declared = Cells(sizes, steps, offset)
    return leaves.Input(name, sizes, as_dtype(dtype, where), declared)()


def parameter(value: Any, name: str | None = None) -> Variable:
    """Trainable state, copied from an array of floats. ``.value`` reads and writes it."""
    _check_name("parameter", "" if name is None else name)
    array = as_array(value, "parameter", copy=False)
    if not is_float(array.dtype):
        raise DTypeError(f"parameter: got {array.dtype}, expected floats; sg.state holds any dtype")
    return Variable(array, name, trainable=True)


def state(value: Any, name: str | None = None) -> Variable:
    """State that is not trained: running statistics, a counter, a carried hidden state."""
    _check_name("state", "" if name is None else name)
    return Variable(as_array(value, "state", copy=False), name)


def constant(value: Any) -> Tensor:
    """A value that is copied into the graph. Python floats become float32, and Python ints int32."""
    return leaves.constant(as_array(value, "constant"))
