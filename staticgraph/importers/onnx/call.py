"""What the converter of an operator is handed beside its operands, and what many converters share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from staticgraph.errors import FormatError, ShapeError
from staticgraph.functions.checks import one_axis
from staticgraph.importers.onnx.known import FREE_SIZE, Knowledge, NotKnown, Ratio
from staticgraph.importers.onnx.structure import Body, Node
from staticgraph.ir.dtypes import FLOAT64, INT32, Array, is_below_int32, is_float
from staticgraph.ir.sizes import Dim, Size
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.leaves import constant

T = TypeVar("T")
Converter: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Call:
    """One node being converted. ``call[name]`` is an attribute."""

    node: Node
    known: Knowledge
    train: bool
    fed: Collection[str]  # The names of the model's inputs.
    run: Callable[[Body, Sequence[Tensor]], list[Tensor]]  # Traces a body, which sees the names around the node.

    def __getitem__(self, name: str) -> Any:
        return self.node.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def choice(self, name: str, allowed: Collection[str], default: str | None = None) -> str:
        value = self.get(name, default)
        if value not in allowed:
            raise FormatError(f"got {name}={value!r}, expected one of {', '.join(allowed)}")
        return str(value)

    def axis(self, ndim: int, name: str = "axis") -> int:
        return one_axis(name, self[name], ndim)

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output:])

    def operand(self, name: str, given: Tensor | None) -> Tensor | None:
        """An input that older opsets wrote as the attribute ``name``."""
        if name not in self.node.attributes:
            return given
        value = self[name]
        return constant(
            np.array(value, np.float32 if is_float(np.asarray(value).dtype) and np.size(value) else np.int64)
        )

    def ratios(self, name: str, given: Tensor | None) -> list[Ratio]:
        """The elements of an operand that shapes the graph. There are none if it was left out."""
        x = self.operand(name, given)
        return [] if x is None else self._needed(name, self.known.ratios, x)

    def sizes(self, name: str, given: Tensor | None) -> list[Dim]:
        return [ratio.floor() for ratio in self.ratios(name, given)]

    def ints(self, name: str, given: Tensor | None) -> list[int]:
        return [fixed(name, size) for size in self.sizes(name, given)]

    def array(self, name: str, x: Tensor) -> Array:
        return self._needed(name, self.known.array, x)

    def if_known(self, x: Tensor) -> Array | None:
        try:
            return self.known.array(x)
        except NotKnown:
            return None

    @staticmethod
    def _needed(name: str, read: Callable[[Tensor], T], x: Tensor) -> T:
        try:
            return read(x)
        except NotKnown as reason:
            raise NotKnown(f"its {name} must be known when the graph is built, but {reason}") from None


def fixed(name: str, size: Dim) -> int:
    if isinstance(size, Size):
        raise NotKnown(f"its {name} ({size}) must be known when the graph is built, but {FREE_SIZE}")
    return size


def distinct_axes(axes: Sequence[int], ndim: int) -> list[int]:
    """Counted from the front, in the order given."""
    result = [one_axis("axes", axis, ndim) for axis in axes]
    if len(set(result)) != len(result):
        raise ShapeError(f"got axes {list(axes)}, expected each axis at most once")
    return result


def counted(name: str, values: Sequence[T], count: int) -> Sequence[T]:
    if len(values) != count:
        raise ShapeError(f"got {len(values)} values as {name}, expected {count}")
    return values


def numeric(x: Tensor) -> Tensor:
    """In a dtype that arithmetic takes: bool and short integers as int32."""
    return cast(x, INT32) if is_below_int32(x.dtype) else x


def floating(x: Tensor) -> Tensor:
    """In a dtype that products and scans take: integers as float64, float16 as float32."""
    return widen(x) if is_float(x.dtype) else cast(x, FLOAT64)


def plain(function: Callable[..., Tensor]) -> Converter:
    """For an operator that is a function of ``F``, with no attributes."""
    return lambda call, *operands: function(*operands)
