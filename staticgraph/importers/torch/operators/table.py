"""A converter takes a ``Call``, and then all arguments of its operator's schema by position."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from staticgraph.errors import ArgumentError
from staticgraph.ir.dtypes import FLOAT32, HALVES, INT32, DType, is_below_int32, is_float
from staticgraph.ir.sizes import Shape, Size
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.leaves import as_tensor

Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}
COMPLEX_CONVERTERS: dict[str, Callable[..., Any]] = {}  # For a call with a complex operand or result.
MAKE_COMPLEX = ("complex", "polar", "view_as_complex", "_fft_r2c")  # From real operands alone.
PRODUCTS = ("linear", "convolution", "mm", "bmm", "addmm", "baddbmm", "matmul")


class Call(NamedTuple):
    """What PyTorch has worked out about one node. Results are cast to its dtypes, and checked against its shapes."""

    shapes: list[Shape]
    dtype: DType
    layouts: Any  # The arguments, with the layout that each tensor has in PyTorch.

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def promoted(self, value: Any) -> Tensor:
        return in_dtype(value, working(self.dtype))


@functools.cache
def name_of(target: Any) -> str:
    return str(target).removeprefix("aten.").removesuffix(".default")


def converts(names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


def add_rows(rows: Mapping[str, Callable[..., Any]], wrap: Callable[..., Any] = lambda row: row) -> None:
    for names, row in rows.items():
        converts(names)(wrap(row))


def working(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else INT32 if is_below_int32(dtype) else dtype


def in_dtype(value: Any, dtype: DType) -> Tensor:
    if isinstance(value, float) and not is_float(dtype):
        value = bool(value) if dtype.kind == "b" else int(value)
    if isinstance(value, complex):
        raise ArgumentError("complex numbers are not supported")
    return (
        cast(value, dtype)
        if isinstance(value, Tensor)
        else as_tensor(value if isinstance(value, Size) or dtype.kind != "b" else bool(value), "a number", dtype)
    )


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ArgumentError(f"{otherwise} is not supported")
