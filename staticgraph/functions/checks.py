"""Checks that many functions share."""

from __future__ import annotations

import math
import numbers
import operator
import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.forms.windows import sliding
from staticgraph.ir.dtypes import Array
from staticgraph.ir.sizes import Dim, Shape, Size, below, is_many
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import Identity, cast, expect, widen
from staticgraph.ops.elementwise import ANY, same_dtype
from staticgraph.ops.leaves import as_tensor
from staticgraph.ops.shaping import Ints, reshape
from staticgraph.ops.window import Window

Operand: TypeAlias = Tensor | Array | float | list[Any]
Axes: TypeAlias = int | Iterable[int] | None
PerAxis: TypeAlias = Dim | Iterable[Dim]


def floats(where: str, x: Any) -> Tensor:
    return same_dtype(where, [x])[0]


def widened(where: str, formula: Callable[..., Tensor], *operands: Any) -> Tensor:
    """A formula on floats of one dtype. float16 goes through it as float32, and rounds once."""
    tensors = same_dtype(where, operands)
    return cast(formula(*map(widen, tensors)), tensors[0].dtype)


def several(where: str, xs: Iterable[Operand]) -> list[Tensor]:
    """At least one, all of one dtype."""
    if not is_many(xs):
        raise DTypeError(f"{where}: got {type(xs).__name__}, expected a list of tensors")
    values = list(xs)
    if not values:
        raise ShapeError(f"{where}: got no tensors, expected at least one")
    return same_dtype(where, values, ANY)


def from_axis(where: str, x: Tensor, y: Tensor, axis: int = 1) -> Tensor:
    """y, which has the sizes of x from ``axis`` on, ready to broadcast to x."""
    start = whole(where, "axis", axis) + x.ndim * (axis < 0)
    if y.ndim and not 0 <= start <= x.ndim - y.ndim:
        raise ShapeError(f"{where}: got shape {y.shape}, expected that of x, {x.shape}, from axis {axis} on")
    y = expect(y, x.shape[start : start + y.ndim], f"{where}: for x of shape {x.shape}, the second operand")
    return reshape(y, y.shape + (1,) * (x.ndim - start - y.ndim)) if y.ndim else y


def integers(where: str, x: Any, what: str) -> Tensor:
    tensor = as_tensor(x, where)
    if tensor.dtype.kind != "i" or tensor.dtype.itemsize < 4:
        raise DTypeError(f"{where}: got {what} of {tensor.dtype}, expected int32 or int64")
    return tensor


def whole(where: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ShapeError(f"{where}: got {name}={value!r}, expected an int") from None


def at_least(where: str, name: str, value: Any, least: int) -> int:
    if whole(where, name, value) < least:
        raise ShapeError(f"{where}: got {name}={value}, expected at least {least}")
    return int(value)


def choice(where: str, name: str, value: Any, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        listing = ", ".join(map(repr, allowed[:-1]))
        raise ArgumentError(f"{where}: got {name}={value!r}, expected {listing} or {allowed[-1]!r}")
    return value


def number(where: str, name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise DTypeError(f"{where}: got {name}={value!r}, expected a Python number")
    return float(value)


def within(where: str, name: str, value: Any, low: float, high: float = math.inf) -> float:
    if not low <= number(where, name, value) <= high:
        expected = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ArgumentError(f"{where}: got {name}={value!r}, expected {expected}")
    return float(value)


def share(where: str, name: str, value: Any) -> float:
    """What dropout may drop."""
    if not 0 <= number(where, name, value) < 1:
        raise ArgumentError(f"{where}: got {name}={value}, expected at least 0 and below 1")
    return float(value)


def listed(value: Any, repeats: int = 1) -> tuple[Any, ...]:
    """The items of ``value``; a single one is repeated."""
    return tuple(value) if is_many(value) else (value,) * repeats


def one_axis(where: str, axis: Any, ndim: int) -> int:
    if not -ndim <= whole(where, "axis", axis) < ndim:
        raise ShapeError(f"{where}: got axis {axis}, expected one of {ndim} axes, from {-ndim} to {ndim - 1}")
    return int(axis) % ndim


def some_axes(where: str, axis: Axes, ndim: int) -> Ints:
    """Sorted; ``None`` means all."""
    if axis is None:
        return tuple(range(ndim))
    axes = [one_axis(where, item, ndim) for item in listed(axis)]
    if len(set(axes)) != len(axes):
        raise ShapeError(f"{where}: got axis {axis}, expected each axis at most once")
    return tuple(sorted(axes))


def per_axis(where: str, name: str, value: PerAxis, ndim: int, least: int) -> Ints:
    """``ksize`` and ``stride`` may hold named sizes, which the window checks once they are bound."""
    values = listed(value, ndim)
    if len(values) != ndim:
        raise ShapeError(f"{where}: got {name}={value!r}, expected an int or {ndim} of them, one for each spatial axis")
    free = name in ("ksize", "stride")
    sizes = tuple(item if free and isinstance(item, Size) else whole(where, name, item) for item in values)
    if any(below(size, least) for size in sizes):
        raise ShapeError(f"{where}: got {name}={value!r}, expected at least {least}")
    return typing.cast(Ints, sizes)


def check_image(where: str, x: Tensor, spatial: int | None) -> None:
    """``spatial`` is the number of spatial axes, or ``None`` for one or more."""
    if x.ndim < 3 if spatial is None else x.ndim != 2 + spatial:
        expected = {1: "(n, c, d)", 2: "(n, c, h, w)", 3: "(n, c, d, h, w)"}.get(
            spatial or 0, "(n, c, d...) with at least one spatial axis"
        )
        raise ShapeError(f"{where}: got x of shape {x.shape}, expected {expected}")


def make_window(
    where: str,
    size: Shape,
    ksize: PerAxis,
    stride: PerAxis,
    pad: PerAxis,
    dilate: PerAxis = 1,
    cover_all: bool = False,
    out: Shape | None = None,
) -> Window:
    options = (("ksize", ksize, 1), ("stride", stride, 1), ("pad", pad, 0), ("dilate", dilate, 1))
    kernel, strides, pads, dilates = (per_axis(where, name, value, len(size), least) for name, value, least in options)
    window = sliding(size, kernel, strides, pads, pads, dilates, "cover_all" if cover_all else "floor")
    window = window if out is None else replace(window, out=out)
    window.check(where)
    return window


def fresh(y: Tensor, *operands: Tensor) -> Tensor:
    """A result is never its own operand, since it starts a new base for ``as_strided``."""
    return Identity()(y) if any(y is operand for operand in operands) else y
