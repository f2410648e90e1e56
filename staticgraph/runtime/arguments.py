"""Checking the arrays of a call, and binding named sizes from them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.backends.protocol import Executor
from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.ir.dtypes import DType, kind_of, refuse_masked
from staticgraph.ir.sizes import Size, evaluate, plain_name
from staticgraph.ir.tensor import Tensor
from staticgraph.runtime.step import Step


class CallError(ArgumentError, TypeError):
    """Too many, too few or unknown arguments."""


def in_order(inputs: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    names = [str(x.name) for x in inputs]
    if len(args) > len(names):
        raise CallError(f"got {len(args)} arguments, expected {len(names)}: {names}")
    rest = names[len(args) :]
    for name in kwargs:
        if name not in rest:
            raise CallError(f"got the input {name!r} twice" if name in names else f"got {name!r}, expected {names}")
    if missing := [name for name in rest if name not in kwargs]:
        raise CallError(f"got no value for {missing}, expected all of {names}")
    return (*args, *[kwargs[name] for name in rest])


def convert(x: Tensor, value: Any, executor: Executor) -> Any:
    """``value`` as an array of the dtype of ``x``, on the host or on the backend's device."""
    if type(value) is np.ndarray and value.dtype == x.dtype:
        return value
    where = f"input {x.name!r}"
    refuse_masked(value, where)
    array = executor.device_array(value)
    try:
        if array is None:
            foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
            array = np.from_dlpack(value) if foreign else np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise DTypeError(f"{where}: got a {type(value).__name__} that is no array of numbers: {error}") from None
    if array.dtype == x.dtype:
        return array
    kinds = {"f": "f", "i": "iu", "u": "iu", "b": "b"}[kind_of(x.dtype)]
    # Python's own numbers have no dtype, so 2 may stand for 2.0.
    untyped = type(value) in (int, float, list, tuple, range)
    if kind_of(array.dtype) not in kinds and not (
        untyped and (not array.size or (kinds == "f" and array.dtype.kind in "iu"))
    ):
        raise DTypeError(f"{where}: got {array.dtype}, expected {x.dtype}; convert it with .astype")
    if "i" in kinds and array.size:
        limits = np.iinfo(x.dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise DTypeError(f"{where}: got the value {extreme}, which {x.dtype} cannot hold")
    with np.errstate(over="ignore"):
        return array.astype(x.dtype)


def key_of(arrays: Sequence[Any]) -> Hashable:
    return tuple([(array.shape, array.dtype) for array in arrays])


def bind_sizes(inputs: Sequence[Tensor], arrays: Sequence[Any]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x, array in zip(inputs, arrays, strict=True):
        if array.ndim != x.ndim:
            raise ShapeError(f"input {x.name!r}: got shape {array.shape}, expected {x.shape}")
        for size, length in zip(x.shape, array.shape, strict=True):
            if isinstance(size, Size) and size not in sizes and plain_name(size) is not None:
                sizes[str(size)] = length
    for x, array in zip(inputs, arrays, strict=True):
        expected = tuple(
            [sizes.get(size) or evaluate(size, sizes) if isinstance(size, Size) else size for size in x.shape]
        )
        if array.shape != expected:
            bound = "" if expected == x.shape else f", which is {expected} in this call"
            raise ShapeError(f"input {x.name!r}: got shape {array.shape}, expected {x.shape}{bound}")
    return sizes


def types_at(step: Step, sizes: Mapping[str, int]) -> list[tuple[Sequence[int], DType]]:
    return [([evaluate(size, sizes) for size in x.shape], x.dtype) for x in step.inputs]


def general_types(step: Step) -> list[tuple[Sequence[int], DType]] | None:
    """Those of a ``Signature`` with names, unless the shape of an input holds a formula."""
    if any(isinstance(size, Size) and plain_name(size) is None for x in step.inputs for size in x.shape):
        return None
    return types_at(step, {name: ~place for place, name in enumerate(step.size_names)})


def check_sizes(names: Sequence[str], sizes: Mapping[str, Any]) -> tuple[int, ...]:
    if set(sizes) != set(names):
        raise ShapeError(f"got the sizes {sorted(sizes)}, expected a value for each of {list(names)}")
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 0:
            raise ShapeError(f"got {name}={size!r}, expected an int of at least 0")
    return tuple(int(sizes[name]) for name in names)
