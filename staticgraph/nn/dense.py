"""Linear, embedding, recurrent and dropout layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import staticgraph.functions as F
from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.functions.checks import Operand, floats, listed, share
from staticgraph.functions.products import count_features
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.nn.module import Module
from staticgraph.nn.weights import make_bias, make_weight
from staticgraph.ops.cast import cast
from staticgraph.runtime.state import Variable


class Weighted(Module):
    """A layer whose ``W`` and ``b`` exist once its input size is known."""

    W: Variable
    b: Variable | None

    @property
    def built(self) -> bool:
        return "W" in vars(self)


class Linear(Weighted):
    """``F.linear`` with ``W`` of ``(out_size, in_size)``. ``Linear(n)`` means ``Linear(None, n)``."""

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        if out_size is None:
            in_size, out_size = None, in_size
        if out_size is None:
            raise ShapeError("Linear: got no sizes, expected at least out_size")
        self.out_size, self.nobias, self.dtype = out_size, nobias, dtype
        self._initial = (initialW, initial_bias)
        if in_size is not None:
            self._build(in_size)

    def _build(self, in_size: Dim) -> None:
        self.W = make_weight(self, (self.out_size, in_size), self._initial[0], self.dtype)
        self.b = None if self.nobias else make_bias(self, (self.out_size,), self._initial[1], self.dtype)

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        match shapes.get("W"):
            case (_, in_size):
                self._build(in_size)

    def forward(self, x: Operand, n_batch_axes: int = 1) -> Tensor:
        x = floats("Linear", x)
        if not self.built:
            self._build(count_features("Linear", x, n_batch_axes))
        return F.linear(x, self.W, self.b, n_batch_axes)


class Dense(Linear):
    """``Linear`` on the last axis, for sequences of ``(batch, time, features)``."""

    def forward(self, x: Operand) -> Tensor:  # type: ignore[override]
        x = floats("Dense", x)
        return super().forward(x[None])[0] if x.ndim == 1 else super().forward(x, x.ndim - 1)


class EmbedID(Module):
    """``F.embed_id`` with ``W`` of ``(in_size, out_size)``, drawn from the standard normal distribution."""

    def __init__(
        self,
        in_size: int,
        out_size: int,
        initialW: Any = None,
        ignore_label: int | None = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.W = make_weight(self, (in_size, out_size), initialW, dtype, deviation=1)
        self.ignore_label = ignore_label

    def forward(self, x: Operand) -> Tensor:
        return F.embed_id(x, self.W, self.ignore_label)


class SRU(Weighted):
    """``F.sru`` on ``(batch, size, time)``. It returns ``(h, c, c_last)``."""

    b: Variable

    def __init__(
        self,
        size: int | None = None,
        use_tanh: bool = True,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        if not isinstance(use_tanh, bool):
            raise ArgumentError(f"SRU: got use_tanh={use_tanh!r}, expected a bool; input and output share one size")
        self.use_tanh, self.dtype = use_tanh, dtype
        self._initial = (initialW, initial_bias)
        if size is not None:
            self._build(size)

    def _build(self, size: Dim) -> None:
        self.W = make_weight(self, (3 * size, size), self._initial[0], self.dtype)
        self.b = make_bias(self, (2 * size,), self._initial[1], self.dtype)

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        match shapes.get("W"):
            case (_, size):
                self._build(size)

    def forward(self, x: Operand, c0: Operand | None = None, mask_x: Operand | None = None) -> tuple[Tensor, ...]:
        x = floats("SRU", x)
        if x.ndim != 3:
            raise ShapeError(f"SRU: got x of shape {x.shape}, expected (batch, size, time)")
        if not self.built:
            self._build(x.shape[1])
        return F.sru(x, cast(self.W, x.dtype), cast(self.b, x.dtype), c0, use_tanh=self.use_tanh, mask_x=mask_x)


class Dropout(Module):
    """``F.dropout`` in training, and nothing otherwise."""

    def __init__(self, ratio: float = 0.5) -> None:
        share("Dropout", "ratio", ratio)
        self.ratio = ratio

    def forward(self, x: Operand) -> Tensor:
        return F.dropout(x, self.ratio if self.training else 0)


class PReLU(Module):
    """``F.prelu`` with slopes ``W`` of ``shape``: one for all by default, or ``(channels,)``."""

    def __init__(self, shape: Any = (), init: Any = 0.25, *, dtype: Any = "float32") -> None:
        self.W = make_weight(self, listed(shape), init, dtype)

    def forward(self, x: Operand) -> Tensor:
        x = floats("PReLU", x)
        return F.prelu(x, cast(self.W, x.dtype))
