"""Views that keep every element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import Array
from staticgraph.ir.extents import surely_divides
from staticgraph.ir.sizes import Dim, Shape, Size, below, differ, product
from staticgraph.ir.tensor import Cells, Kind, Op, Spec, Tensor

Ints: TypeAlias = tuple[int, ...]


def ints(shape: Shape) -> Ints:
    """For code that runs after sizes are bound."""
    return tuple(int(size) if isinstance(size, Size) else size for size in shape)


@dataclass(frozen=True)
class View(Op):
    kind = Kind.VIEW
    # What ``F.as_strided`` sees of the result, if that keeps the operand's base. The compiler picks its own layout.
    seen_as: Cells | None = field(default=None, compare=False, repr=False, kw_only=True)

    def restride(self, shape: Ints, strides: Ints) -> tuple[Ints, int] | None:
        """The result's strides and added offset, given the operand's; None if it takes a copy."""
        raise NotImplementedError(self.name)

    def flops(self, node: Tensor) -> int:
        return 0


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        if differ(x.size, product(self.shape)) or any(below(size, 0) for size in self.shape):
            raise ShapeError(f"reshape: got {self.shape} for a tensor of shape {x.shape}, expected {x.size} elements")
        return Spec(self.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return x.reshape(ints(self.shape))

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (reshape(gy, x.shape),)

    def restride(self, shape: Ints, strides: Ints) -> tuple[Ints, int] | None:
        if 0 in shape:
            return (0,) * len(self.shape), 0
        runs = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
        result: list[int] = []
        left, step = 1, 0  # What remains of the innermost evenly spaced run, and its spacing.
        for size in reversed(ints(self.shape)):
            while not surely_divides(size, left):
                extent, stride = runs.pop()
                if left == 1:
                    step = stride
                elif stride != left * step:
                    return None
                left *= extent
            result.append(step if size != 1 else 0)
            left, step = left // size, step * size
        return tuple(reversed(result)), 0


@dataclass(frozen=True)
class Transpose(View):
    axes: Ints

    def infer(self, x: Tensor) -> Spec:
        return Spec(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (transpose(gy, [self.axes.index(axis) for axis in range(x.ndim)]),)

    def restride(self, shape: Ints, strides: Ints) -> tuple[Ints, int]:
        return tuple(strides[axis] for axis in self.axes), 0


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x if list(axes) == sorted(axes) else Transpose(tuple(axes))(x)


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return transpose(x, order)


def along(x: Tensor, axis: int, ndim: int) -> Tensor:
    """A vector that lies along one of ``ndim`` axes."""
    return reshape(x, resized((1,) * ndim, axis, x.size))


def placed_back(values: Tensor, part: Tensor, whole: Tensor) -> Tensor:
    """The transpose of picking ``part`` from ``whole``, which is what each step's gradient is."""
    while part is not whole:
        earlier = part.op.gradient(values, part, *part.inputs)[0]
        assert earlier is not None
        values, part = earlier, part.inputs[0]
    return values
