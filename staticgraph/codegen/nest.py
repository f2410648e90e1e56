"""The loops of a kernel: its axes in memory order, merged wherever every operand allows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from staticgraph.ir.extents import known, typical, varies
from staticgraph.ir.program import Access
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.shaping import Ints


@dataclass(frozen=True)
class Loop:
    """A run of the kernel's axes, outermost first. Each operand steps by its stride on the last of them."""

    axes: Ints
    extent: int

    def stride(self, strides: Ints) -> int:
        return strides[self.axes[-1]] if self.axes else 0


def merge_axes(
    shape: Ints,
    order: Iterable[int],
    operands: Collection[Ints],
    swept: Collection[int] = (),
    pinned: Collection[int] = (),
) -> list[Loop]:
    """``swept`` axes merge only with each other, and ``pinned`` ones with none. Axes of length 1 get no loop."""
    loops: list[Loop] = []
    for axis in order:
        if shape[axis] == 1:
            continue
        outer = loops[-1].axes[-1] if loops else None
        if (
            outer is not None
            and outer not in pinned
            and axis not in pinned
            and (outer in swept) == (axis in swept)
            and all(strides[outer] == strides[axis] * shape[axis] for strides in operands)
        ):
            loops[-1] = Loop((*loops[-1].axes, axis), loops[-1].extent * shape[axis])
        else:
            loops.append(Loop((axis,), shape[axis]))
    return loops


def memory_order(shape: Ints, operands: Iterable[Ints]) -> list[int]:
    """The axes, outermost first, as they lie in the first operand that is not repeated along any."""
    for strides in operands:
        if all(stride or size == 1 for size, stride in zip(shape, strides, strict=True)):
            return sorted(range(len(shape)), key=lambda axis: -abs(typical(strides[axis])))
    return list(range(len(shape)))


def counting_strides(node: Tensor) -> Ints:
    """The strides whose offset is the value of an Iota."""
    return tuple(math.prod(node.dims[axis + 1 :]) for axis in range(node.ndim))


class Numbers:
    """The extents and strides in a kernel's code. Literal ones make the fastest code, and arguments serve any size."""

    def __init__(self, literal: bool) -> None:
        self.literal = literal
        self.arguments: dict[str, int] = {}

    def __call__(self, value: int) -> str:
        """Equal values get a name each, since the text must not depend on which of them happen to be equal."""
        if self.literal:
            return str(known(value))
        self.arguments[name := f"n{len(self.arguments)}"] = value
        return name


def split_index(flat: str, extents: Sequence[int], number: Numbers) -> list[str]:
    """The index in each loop. The outermost extent does not appear, so one kernel serves any batch size."""
    indices = []
    for place, extent in enumerate(extents):
        inner = extents[place + 1 :]
        index = f"{flat} / {number(math.prod(inner))}" if inner else flat
        indices.append(f"{index} % {number(extent)}" if place else index)
    return indices


def offset(terms: Iterable[tuple[str, int]], number: Numbers) -> str:
    """A sum of indices times strides."""
    products = (
        index if stride == 1 else f"{index} * {number(stride)}" for index, stride in terms if varies(stride) or stride
    )
    return " + ".join(products) or "0"


class Arguments:
    """The pointers that a kernel takes, ``p0``, ``p1`` and so on, in the order in which its code names them."""

    def __init__(self) -> None:
        self.names: dict[Access, str] = {}

    def __call__(self, access: Access) -> str:
        return self.names.setdefault(access, f"p{len(self.names)}")


def indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def braces(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *indent(lines), "}"]
