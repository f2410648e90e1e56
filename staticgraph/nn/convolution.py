"""Convolution layers. With one size argument fewer, as in ``Convolution2D(32, 3)``, the input size is inferred."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import staticgraph.functions as F
from staticgraph.errors import ShapeError
from staticgraph.functions.checks import Operand, PerAxis, check_image, floats, make_window, per_axis, whole
from staticgraph.ir.sizes import Dim, Shape, differ
from staticgraph.ir.tensor import Tensor
from staticgraph.nn.dense import Weighted
from staticgraph.nn.weights import make_bias, make_weight


class _Sliding(Weighted):
    def __init__(
        self,
        ndim: int,
        sizes: tuple[Any, Any, Any],
        stride: PerAxis,
        pad: PerAxis,
        dilate: PerAxis,
        groups: int,
        nobias: bool,
        initial: tuple[Any, Any],
        dtype: Any,
    ) -> None:
        where = type(self).__name__
        in_channels, out_channels, ksize = (None, *sizes[:2]) if sizes[2] is None else sizes
        if whole(where, "ndim", ndim) < 1:
            raise ShapeError(f"{where}: got ndim={ndim}, expected at least 1")
        self.out_channels = whole(where, "out_channels", out_channels)
        self.ndim, self.ksize = ndim, per_axis(where, "ksize", ksize, ndim, 1)
        for name, value, least in (("stride", stride, 1), ("pad", pad, 0), ("dilate", dilate, 1)):
            per_axis(where, name, value, ndim, least)
        self.stride, self.pad, self.dilate, self.groups = stride, pad, dilate, groups
        self.nobias, self.dtype, self._initial = nobias, dtype, initial
        if in_channels is not None:
            self._build(whole(where, "in_channels", in_channels))

    def _channel_axes(self, in_channels: Dim) -> Shape:
        raise NotImplementedError

    def _build(self, in_channels: Dim) -> None:
        where = type(self).__name__
        groups = whole(where, "groups", self.groups)
        if groups < 1 or any(differ(channels % groups, 0) for channels in (in_channels, self.out_channels)):
            raise ShapeError(
                f"{where}: got groups={groups}, expected a divisor of {in_channels} and {self.out_channels}"
            )
        self.W = make_weight(self, self._channel_axes(in_channels) + self.ksize, self._initial[0], self.dtype)
        self.b = None if self.nobias else make_bias(self, (self.out_channels,), self._initial[1], self.dtype)

    def _ready(self, x: Operand) -> Tensor:
        x = floats(type(self).__name__, x)
        if x.ndim != self.ndim + 2:
            raise ShapeError(f"{type(self).__name__}: got x of {x.shape}, expected (n, c) and {self.ndim} spatial axes")
        if not self.built:
            self._build(x.shape[1])
        return x


class ConvolutionND(_Sliding):
    """``F.convolution_nd`` with ``W`` of ``(out_channels, in_channels/groups, ksize...)``."""

    def __init__(
        self,
        ndim: int,
        in_channels: int | None,
        out_channels: PerAxis,
        ksize: PerAxis | None = None,
        stride: PerAxis = 1,
        pad: PerAxis = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        cover_all: bool = False,
        dilate: PerAxis = 1,
        groups: int = 1,
        *,
        dtype: Any = "float32",
    ) -> None:
        sizes, self.cover_all = (in_channels, out_channels, ksize), cover_all
        super().__init__(ndim, sizes, stride, pad, dilate, groups, nobias, (initialW, initial_bias), dtype)

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        match shapes.get("W"):
            case (_, channels, *_):
                self._build(channels * self.groups)

    def _channel_axes(self, in_channels: Dim) -> Shape:
        return self.out_channels, in_channels // self.groups

    def forward(self, x: Operand) -> Tensor:
        x = self._ready(x)
        return F.convolution_nd(x, self.W, self.b, self.stride, self.pad, self.cover_all, self.dilate, self.groups)


class Convolution2D(ConvolutionND):
    """``F.convolution_2d`` with ``W`` of ``(out_channels, in_channels/groups, kh, kw)``."""

    def __init__(
        self,
        in_channels: int | None,
        out_channels: PerAxis,
        ksize: PerAxis | None = None,
        stride: PerAxis = 1,
        pad: PerAxis = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dilate: PerAxis = 1,
        groups: int = 1,
        dtype: Any = "float32",
    ) -> None:
        options = (stride, pad, nobias, initialW, initial_bias, False, dilate, groups)
        super().__init__(2, in_channels, out_channels, ksize, *options, dtype=dtype)


class DeconvolutionND(_Sliding):
    """``F.deconvolution_nd`` with ``W`` of ``(in_channels, out_channels/groups, ksize...)``."""

    def __init__(
        self,
        ndim: int,
        in_channels: int | None,
        out_channels: PerAxis,
        ksize: PerAxis | None = None,
        stride: PerAxis = 1,
        pad: PerAxis = 0,
        nobias: bool = False,
        outsize: Any = None,
        initialW: Any = None,
        initial_bias: Any = None,
        dilate: PerAxis = 1,
        groups: int = 1,
        *,
        dtype: Any = "float32",
    ) -> None:
        sizes, self.outsize = (in_channels, out_channels, ksize), outsize
        super().__init__(ndim, sizes, stride, pad, dilate, groups, nobias, (initialW, initial_bias), dtype)

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        match shapes.get("W"):
            case (channels, *_):
                self._build(channels)

    def _channel_axes(self, in_channels: Dim) -> Shape:
        return in_channels, self.out_channels // self.groups

    def forward(self, x: Operand) -> Tensor:
        x = self._ready(x)
        return F.deconvolution_nd(x, self.W, self.b, self.stride, self.pad, self.outsize, self.dilate, self.groups)


class Deconvolution2D(DeconvolutionND):
    """``F.deconvolution_2d`` with ``W`` of ``(in_channels, out_channels/groups, kh, kw)``."""

    def __init__(
        self,
        in_channels: int | None,
        out_channels: PerAxis,
        ksize: PerAxis | None = None,
        stride: PerAxis = 1,
        pad: PerAxis = 0,
        nobias: bool = False,
        outsize: Any = None,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dilate: PerAxis = 1,
        groups: int = 1,
        dtype: Any = "float32",
    ) -> None:
        options = (stride, pad, nobias, outsize, initialW, initial_bias, dilate, groups)
        super().__init__(2, in_channels, out_channels, ksize, *options, dtype=dtype)


class Convolution1D(ConvolutionND):
    """``ConvolutionND`` with one spatial axis, and its arguments after ``ndim``."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(1, *arguments, **options)


class Convolution3D(ConvolutionND):
    """``ConvolutionND`` with three spatial axes, and its arguments after ``ndim``."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(3, *arguments, **options)


class Deconvolution1D(DeconvolutionND):
    """``DeconvolutionND`` with one spatial axis, and its arguments after ``ndim``."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(1, *arguments, **options)


class Deconvolution3D(DeconvolutionND):
    """``DeconvolutionND`` with three spatial axes, and its arguments after ``ndim``."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(3, *arguments, **options)


class DilatedConvolution2D(Convolution2D):
    """``Convolution2D`` with ``dilate`` by position."""

    def __init__(
        self,
        in_channels: int | None,
        out_channels: PerAxis,
        ksize: PerAxis | None = None,
        stride: PerAxis = 1,
        pad: PerAxis = 0,
        dilate: PerAxis = 1,
        *arguments: Any,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, ksize, stride, pad, *arguments, dilate=dilate, **options)


class DepthwiseConvolution2D(Weighted):
    """``F.depthwise_convolution_2d`` with ``W`` of ``(channel_multiplier, in_channels, kh, kw)``."""

    def __init__(
        self,
        in_channels: int | None,
        channel_multiplier: int,
        ksize: PerAxis,
        stride: PerAxis = 1,
        pad: PerAxis = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.channel_multiplier, self.ksize = (
            channel_multiplier,
            per_axis("DepthwiseConvolution2D", "ksize", ksize, 2, 1),
        )
        self.stride, self.pad, self.nobias, self.dtype = stride, pad, nobias, dtype
        self._initial = (initialW, initial_bias)
        if in_channels is not None:
            self._build(in_channels)

    def _build(self, channels: Dim) -> None:
        shape, deviation = (self.channel_multiplier, channels, *self.ksize), math.prod(self.ksize) ** -0.5
        self.W = make_weight(self, shape, self._initial[0], self.dtype, deviation)
        self.b = None if self.nobias else make_bias(self, (shape[0] * channels,), self._initial[1], self.dtype)

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        match shapes.get("W"):
            case (_, channels, _, _):
                self._build(channels)

    def forward(self, x: Operand) -> Tensor:
        x = floats("DepthwiseConvolution2D", x)
        check_image("DepthwiseConvolution2D", x, 2)
        if not self.built:
            self._build(x.shape[1])
        return F.depthwise_convolution_2d(x, self.W, self.b, self.stride, self.pad)


class LocalConvolution2D(Weighted):
    """``F.local_convolution_2d``. ``in_size`` is the height and width of the input."""

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        in_size: PerAxis | None = None,
        ksize: PerAxis | None = None,
        stride: PerAxis = 1,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        if ksize is None:
            raise ShapeError("LocalConvolution2D: got no ksize, expected an int or a pair")
        self.out_channels, self.ksize, self.stride, self.nobias, self.dtype = out_channels, ksize, stride, nobias, dtype
        self._initial = (initialW, initial_bias)
        if in_channels is not None and in_size is not None:
            self._build(in_channels, per_axis("LocalConvolution2D", "in_size", in_size, 2, 1))

    def _build(self, in_channels: Dim, size: Shape) -> None:
        window = make_window("LocalConvolution2D", size, self.ksize, self.stride, 0)
        positions = (self.out_channels, *window.out)
        fan_in = in_channels * window.taps if isinstance(in_channels, int) else 1
        shape = (*positions, in_channels, *window.kernel)
        self.W = make_weight(self, shape, self._initial[0], self.dtype, deviation=max(1, fan_in) ** -0.5)
        self.b = None if self.nobias else make_bias(self, positions, self._initial[1], self.dtype)

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        match shapes.get("W"):
            case (_, rows, columns, channels, _, _):
                ksize = per_axis("LocalConvolution2D", "ksize", self.ksize, 2, 1)
                stride = per_axis("LocalConvolution2D", "stride", self.stride, 2, 1)
                size = tuple((n - 1) * s + k for n, s, k in zip((rows, columns), stride, ksize, strict=True))
                self._build(channels, size)

    def forward(self, x: Operand) -> Tensor:
        x = floats("LocalConvolution2D", x)
        if x.ndim != 4:
            raise ShapeError(f"LocalConvolution2D: got x of shape {x.shape}, expected (n, c, h, w)")
        if not self.built:
            self._build(x.shape[1], x.shape[2:])
        return F.local_convolution_2d(x, self.W, self.b, self.stride)
