"""Normalization layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import ShapeError
from staticgraph.functions.checks import Axes, Operand, at_least, floats, some_axes, within
from staticgraph.ir.sizes import Shape, as_shape, differ
from staticgraph.ir.tensor import Tensor
from staticgraph.nn.module import Module
from staticgraph.nn.weights import make_weight
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, widen
from staticgraph.runtime.state import Variable


class BatchNormalization(Module):
    """Uses the batch's statistics in training, and the running ``avg_mean`` and ``avg_var`` otherwise."""

    avg_mean: Variable
    avg_var: Variable
    _chainer_only = ("N",)  # Its count of fine-tuning batches.

    def __init__(
        self,
        size: int | tuple[int, ...] | None = None,
        decay: float = 0.9,
        eps: float = 2e-5,
        dtype: Any = None,
        use_gamma: bool = True,
        use_beta: bool = True,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        axis: Axes = None,
        initial_avg_mean: Any = None,
        initial_avg_var: Any = None,
    ) -> None:
        self.decay = within("BatchNormalization", "decay", decay, 0, 1)
        self.eps = within("BatchNormalization", "eps", eps, 0)
        self.axis, self.dtype = axis, np.float32 if dtype is None else dtype
        self.use_gamma, self.use_beta = use_gamma, use_beta
        given = (initial_gamma, initial_beta, initial_avg_mean, initial_avg_var)
        self._initial = [usual if value is None else value for value, usual in zip(given, (1, 0, 0, 1), strict=True)]
        if size is not None:
            self._build(as_shape(size, "BatchNormalization"))

    @property
    def built(self) -> bool:
        return "avg_var" in vars(self)

    def _build(self, shape: Shape) -> None:
        gamma, beta, mean, var = (make_weight(self, shape, initial, self.dtype) for initial in self._initial)
        self.gamma, self.beta = gamma if self.use_gamma else None, beta if self.use_beta else None
        mean.trainable = var.trainable = False
        self.avg_mean, self.avg_var = mean, var

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if "avg_var" in shapes:
            self._build(shapes["avg_var"])

    def forward(self, x: Operand) -> Tensor:
        x = floats("BatchNormalization", x)
        if not self.built:
            if self.axis is None and x.ndim < 2:
                raise ShapeError(f"BatchNormalization: got x of shape {x.shape}, expected (n, c, d...)")
            shared = some_axes("BatchNormalization", (0, *range(2, x.ndim)) if self.axis is None else self.axis, x.ndim)
            self._build(tuple(size for axis, size in enumerate(x.shape) if axis not in shared))
        mean, var, wide = self.avg_mean, self.avg_var, widen(x)
        mean.decay = var.decay = self.decay
        gamma = full(mean.shape, 1, wide.dtype) if self.gamma is None else cast(self.gamma, wide.dtype)
        beta = full(mean.shape, 0, wide.dtype) if self.beta is None else cast(self.beta, wide.dtype)
        if self.training and not (mean.frozen or var.frozen):
            y = F.batch_normalization(
                wide, gamma, beta, eps=self.eps, running_mean=mean, running_var=var, decay=self.decay, axis=self.axis
            )
        else:
            statistics = cast(mean, wide.dtype), cast(var, wide.dtype)
            y = F.fixed_batch_normalization(wide, gamma, beta, *statistics, self.eps, self.axis)
        return cast(y, x.dtype)


class _Affine(Module):
    """A norm with the vectors ``gamma`` and ``beta``."""

    def __init__(
        self,
        size: int | None = None,
        eps: float = 1e-6,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.eps, self.dtype = within(type(self).__name__, "eps", eps, 0), dtype
        self._initial = (1 if initial_gamma is None else initial_gamma, 0 if initial_beta is None else initial_beta)
        if size is not None:
            self._build((size,))

    @property
    def built(self) -> bool:
        return "beta" in vars(self)

    def _build(self, shape: Shape) -> None:
        self.gamma, self.beta = (make_weight(self, shape, initial, self.dtype) for initial in self._initial)

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        match shapes.get("beta"):
            case (size,):
                self._build((size,))

    def _ready(self, given: Operand, axis: int) -> Tensor:
        x = floats(type(self).__name__, given)
        if x.ndim < 2:
            raise ShapeError(f"{type(self).__name__}: got x of shape {x.shape}, expected at least two axes")
        if not self.built:
            self._build((x.shape[axis],))
        return x


class LayerNormalization(_Affine):
    """``F.layer_normalization`` over the last axis."""

    def forward(self, x: Operand) -> Tensor:
        x = self._ready(x, -1)
        wide = widen(x)
        y = F.layer_normalization(wide, cast(self.gamma, wide.dtype), cast(self.beta, wide.dtype), self.eps)
        return cast(y, x.dtype)


class RMSNormalization(Module):
    """``F.rms_normalization`` over the last axis."""

    def __init__(
        self, size: int | None = None, eps: float = 1e-6, initial_gamma: Any = None, *, dtype: Any = "float32"
    ) -> None:
        self.eps, self.dtype = within("RMSNormalization", "eps", eps, 0), dtype
        self._initial = 1 if initial_gamma is None else initial_gamma
        if size is not None:
            self._build((size,))

    @property
    def built(self) -> bool:
        return "gamma" in vars(self)

    def _build(self, shape: Shape) -> None:
        self.gamma = make_weight(self, shape, self._initial, self.dtype)

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        match shapes.get("gamma"):
            case (size,):
                self._build((size,))

    def forward(self, x: Operand) -> Tensor:
        x = floats("RMSNormalization", x)
        if x.ndim < 1:
            raise ShapeError("RMSNormalization: got a scalar, expected at least one axis")
        if not self.built:
            self._build(x.shape[-1:])
        wide = widen(x)
        return cast(F.rms_normalization(wide, cast(self.gamma, wide.dtype), self.eps), x.dtype)


class GroupNormalization(_Affine):
    """``F.group_normalization``, for ``size`` channels."""

    def __init__(
        self,
        groups: int,
        size: int | None = None,
        eps: float = 1e-5,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.groups = at_least("GroupNormalization", "groups", groups, 1)
        super().__init__(size, eps, initial_gamma, initial_beta, dtype=dtype)

    def _build(self, shape: Shape) -> None:
        if differ(shape[0] % self.groups, 0):
            raise ShapeError(
                f"GroupNormalization: got {shape[0]} channels, expected a multiple of {self.groups} groups"
            )
        super()._build(shape)

    def forward(self, x: Operand) -> Tensor:
        return F.group_normalization(self._ready(x, 1), self.groups, self.gamma, self.beta, self.eps)


class InstanceNormalization(_Affine):
    """``F.instance_normalization``, for ``size`` channels."""

    def __init__(
        self,
        size: int | None = None,
        eps: float = 1e-5,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(size, eps, initial_gamma, initial_beta, dtype=dtype)

    def forward(self, x: Operand) -> Tensor:
        return F.instance_normalization(self._ready(x, 1), self.gamma, self.beta, self.eps)
