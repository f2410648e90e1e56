"""Operators that users write in Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.ir.dtypes import Array, as_dtype, refuse_masked
from staticgraph.ir.sizes import as_shape
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.leaves import as_tensor


class CustomOp:
    """A user's operator, which works inside a compiled step on every backend.

    The step returns to Python for it, so nothing fuses with it, and the step cannot be saved or exported. ``function``
    may be left out when its result is unused, or run once for equal operands. An exception in it reaches the caller as
    it is, and changes no state. It may call other compiled functions and read state. If it calls the function that
    holds it, or writes state which that call updates, it gets ``BackendError``.

    The shapes that ``shape`` gets may hold named sizes. A ``gradient`` may use other custom operators, and can be
    differentiated again.

    Args:
        function: Takes NumPy arrays and returns one. It gets copies, and should have no side effects.
        shape: Takes the operands' shapes and returns the result's. By default that of the first operand.
        gradient: Takes ``gy``, the result and the operands as tensors, and returns a tensor or ``None``
            for each operand, written in ``F``.
        dtype: The result's; by default that of the first operand.
        name: For plans and errors; by default the function's.

    >>> cube = CustomOp(lambda x: x**3, gradient=lambda gy, y, x: gy * 3 * x * x, name="cube")
    >>> cube(np.ones((2, 3), "float32")).shape
    (2, 3)
    """

    def __init__(
        self,
        function: Callable[..., Any],
        shape: Callable[..., Any] | None = None,
        gradient: Callable[..., Any] | None = None,
        *,
        dtype: Any = None,
        name: str | None = None,
    ) -> None:
        if not callable(function) or not all(rule is None or callable(rule) for rule in (shape, gradient)):
            raise DTypeError("CustomOp: expected functions for the value, the shape and the gradient")
        self.function, self.shape, self.gradient = function, shape, gradient
        self.name = name or str(getattr(function, "__name__", "custom"))
        self.dtype = None if dtype is None else as_dtype(dtype, self.name)

    def __call__(self, *operands: Any) -> Tensor:
        if not operands:
            raise ArgumentError(f"{self.name}: got no operands, expected at least one")
        return Custom(self)(*(as_tensor(operand, self.name) for operand in operands))


@dataclass(frozen=True)
class Custom(Op):
    kind = Kind.HOST
    user: CustomOp

    @property
    def name(self) -> str:
        return self.user.name

    def infer(self, *xs: Tensor | Array) -> Spec:
        shape = xs[0].shape if self.user.shape is None else self.user.shape(*(x.shape for x in xs))
        return Spec(as_shape(shape, self.name), xs[0].dtype if self.user.dtype is None else self.user.dtype)

    def reference(self, *xs: Array) -> Array:
        shape, dtype = self.infer(*xs)
        returned = self.user.function(*(x.copy() for x in xs))
        refuse_masked(returned, f"{self.name}: the function's result")
        y = np.asarray(returned)
        if y.shape != shape:
            raise ShapeError(f"{self.name}: the function returned shape {y.shape}, expected {shape} by its shape rule")
        if not np.can_cast(y.dtype, dtype, "same_kind"):
            raise DTypeError(f"{self.name}: the function returned {y.dtype}, expected {dtype}")
        return y.astype(dtype)

    def gradient(self, gy: Tensor, y: Tensor, *xs: Tensor) -> Sequence[Tensor | None]:
        if self.user.gradient is None:
            raise ArgumentError(f"{self.name}: this CustomOp has no gradient; give it one, or use F.stop_gradient")
        result = self.user.gradient(gy, y, *xs)
        grads = list(result) if isinstance(result, list | tuple) else [result]
        if len(grads) != len(xs):
            raise ArgumentError(f"{self.name}: got {len(grads)} gradients, expected {len(xs)}, one for each operand")
        return [
            None if grad is None else as_tensor(grad, self.name, x.dtype) for grad, x in zip(grads, xs, strict=True)
        ]
