"""Resizing images, one axis at a time, and sampling them at given places.

A place counts elements, from the centre of the first.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.forms.resizing import Stretch, interpolate_as_pytorch, nearest_inside, resize_nearest, weight_at
from staticgraph.functions.checks import Operand, PerAxis, check_image, choice, floats, fresh, listed, make_window
from staticgraph.functions.products import biased, weight
from staticgraph.ir.dtypes import FLOAT64, DType
from staticgraph.ir.sizes import Dim, Shape, as_shape, below, is_static, larger, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import Copy, StopGradient, cast, expect, widen
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.indexing import Take
from staticgraph.ops.leaves import positions
from staticgraph.ops.precision import in_full_precision
from staticgraph.ops.shaping import move_axis, reshape
from staticgraph.ops.slicing import Concat

__all__ = [
    "deformable_convolution_2d_sampler",
    "grid_sample",
    "resize",
    "resize_images",
    "spatial_transformer_grid",
    "spatial_transformer_sampler",
]

MODES = ("nearest", "linear", "cubic")


def resize(x: Operand, size: Any, mode: str = "linear", align_corners: bool = False, antialias: bool = False) -> Tensor:
    """``(n, c, d...)`` as ``(n, c, *size)``, like PyTorch's ``interpolate``. ``mode`` is nearest, linear or cubic.

    With ``align_corners`` the centres of the outer elements stay where they are, and without it their edges.

    >>> run(F.resize([[[0.0, 4.0]]], 4))
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    x, mode = floats("resize", x), choice("resize", "mode", mode, MODES)
    check_image("resize", x, None)
    sizes = as_shape(listed(size, x.ndim - 2), "resize")
    if len(sizes) != x.ndim - 2 or any(below(length, 1) for length in (*sizes, *x.shape[2:])):
        raise ShapeError(f"resize: got size={size!r} for shape {x.shape}, expected at least 1 for each spatial axis")
    if antialias and not is_static((*sizes, *x.shape[2:])):
        raise ArgumentError(f"resize: got antialias=True from {x.shape[2:]} to {sizes}, expected fixed sizes")
    y = widen(x)
    transform = "asymmetric" if mode == "nearest" else "align_corners" if align_corners else "half_pixel"
    for axis, new in reversed(list(enumerate(sizes, 2))):
        old = x.shape[axis]
        if new != old:
            stretch = Stretch(axis, old, new, (new, old), transform)
            y = resize_nearest(y, stretch) if mode == "nearest" else interpolate_as_pytorch(y, stretch, mode, antialias)
    return fresh(cast(y, x.dtype), x)


def resize_images(x: Operand, output_shape: Any, *, mode: str = "bilinear", align_corners: bool = True) -> Tensor:
    """``resize`` of ``(n, c, h, w)`` with Chainer's defaults. ``mode`` is bilinear or nearest.

    >>> run(F.resize_images([[[[0.0, 3.0]]]], (1, 4)))
    [[[[0.0, 1.0, 2.0, 3.0]]]]
    """
    x, mode = floats("resize_images", x), choice("resize_images", "mode", mode, ("bilinear", "nearest"))
    check_image("resize_images", x, 2)
    return resize(x, output_shape, mode.removeprefix("bi"), align_corners)


def _reflected(place: Tensor, size: Dim, corners: bool) -> Tensor:
    """Mirrored into the image, whose border lies at the centres of its outer pixels or at their edges."""
    low, span = (0, larger(size - 1, 1)) if corners else (-0.5, size)
    shifted = place - low
    turn = shifted - apply("floor", shifted / (2 * span)) * (2 * span)
    return where(turn > span, 2 * span - turn, turn) + low


def _taps(place: Tensor, size: Dim, mode: str, padding: str, corners: bool) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The index and the weight of each element that is read along one axis, and whether it is a zero of the padding."""
    base = apply("rint" if mode == "nearest" else "floor", place)
    taps, one = [], full(place.shape, 1, place.dtype)
    for offset in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        tap = StopGradient()(base + offset)
        distance = place - tap if offset <= 0 else tap - place  # Not abs, which has no slope on a pixel's centre.
        is_zero = ((tap < 0) | (tap >= size)) & (padding == "zeros")
        distance = where(is_zero, 0, distance)
        w = one if mode == "nearest" else 1 - distance if mode == "linear" else weight_at(distance, -0.75)
        tap = apply("rint", _reflected(tap, size, corners)) if padding == "reflection" else tap
        taps.append((nearest_inside(tap, size), where(is_zero, 0, w), is_zero))
    return taps


def _sample(
    x: Tensor, places: Sequence[Tensor], mode: str = "linear", padding: str = "zeros", corners: bool = True
) -> Tensor:
    """``places`` has a tensor of ``(n, out...)`` for each spatial axis. The result is ``(n, out..., c)``."""
    size = x.shape[2:]
    pixels = reshape(move_axis(x, 1, x.ndim - 1), (x.shape[0] * product(size), x.shape[1]))
    terms: list[Tensor] = []
    for corner in itertools.product(*(_taps(p, d, mode, padding, corners) for p, d in zip(places, size, strict=True))):
        row = positions(places[0].shape, 0)
        for (index, _, _), length in zip(corner, size, strict=True):
            row = row * length + index
        _, weights, are_zero = zip(*corner, strict=True)
        read = where(functools.reduce(operator.or_, are_zero)[..., None], 0, Take()(pixels, row))
        terms.append(read * functools.reduce(Tensor.__mul__, weights)[..., None])
    y = functools.reduce(Tensor.__add__, terms)
    # Each corner's scatter reads the gradient a pixel at a time, so its channels must be adjacent.
    return WithGradient("grid_sample", lambda gy, y, x: Copy()(gy))(y, y)


def grid_sample(
    x: Operand, grid: Operand, mode: str = "linear", padding_mode: str = "zeros", align_corners: bool = False
) -> Tensor:
    """``(n, c, d...)`` at the points of ``grid``, as in PyTorch. The result is ``(n, c, out...)``.

    ``grid`` is ``(n, out..., axes)``, with the last axis of x first, and runs from -1 to 1. ``mode`` is nearest, linear
    or cubic, and ``padding_mode`` is zeros, border or reflection.

    >>> run(F.grid_sample([[[1.0, 3.0]]], [[[0.0]]]))
    [[[2.0]]]
    """
    name = "grid_sample"
    x = floats(name, x)
    check_image(name, x, None)
    points, size = weight(name, grid, x), x.shape[2:]
    if points.ndim != x.ndim:
        raise ShapeError(f"{name}: got a grid of {points.shape} for x of {x.shape}, expected (n, out..., {len(size)})")
    points = expect(points, (x.shape[0], *points.shape[1:-1], len(size)), f"{name}: the grid")
    shifted = [(points[..., -1 - axis] + 1, length) for axis, length in enumerate(size)]
    places = [p * 0.5 * (length - 1) if align_corners else (p * length - 1) * 0.5 for p, length in shifted]
    mode = choice(name, "mode", {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode), MODES)
    padding = choice(name, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    return cast(move_axis(_sample(widen(x), places, mode, padding, bool(align_corners)), x.ndim - 1, 1), x.dtype)


def spatial_transformer_sampler(x: Operand, grid: Operand) -> Tensor:
    """``grid_sample`` with aligned corners, for a grid of ``(n, 2, h, w)`` that holds x before y.

    >>> run(F.spatial_transformer_sampler([[[[1.0, 3.0]]]], [[[[0.5]], [[0.0]]]]))
    [[[[2.5]]]]
    """
    points = floats("spatial_transformer_sampler", grid)
    check_image("spatial_transformer_sampler: the grid", points, 2)
    return grid_sample(x, move_axis(points, 1, 3), align_corners=True)


def _from_minus_one_to_one(shape: Shape, axis: int, dtype: DType) -> Tensor:
    return broadcast(cast(positions(shape, axis, FLOAT64) * 2 / larger(shape[axis] - 1, 1) - 1, dtype), shape)


@in_full_precision
def spatial_transformer_grid(theta: Operand, output_shape: Any) -> Tensor:
    """The grid ``(n, 2, h, w)`` of the affine maps ``(n, 2, 3)``, for ``spatial_transformer_sampler``.

    >>> run(F.spatial_transformer_grid([[[2.0, 0, 0], [0, 1, 0]]], (1, 2)))
    [[[[-2.0, 2.0]], [[-1.0, -1.0]]]]
    """
    name = "spatial_transformer_grid"
    theta, shape = floats(name, theta), (1, *as_shape(listed(output_shape, 2), name))
    if len(shape) != 3:
        raise ShapeError(f"{name}: got output_shape={output_shape!r}, expected (h, w)")
    maps = widen(expect(theta, (*theta.shape[:1], 2, 3), f"{name}: theta"))
    points = Concat(0)(
        *(_from_minus_one_to_one(shape, axis, maps.dtype) for axis in (2, 1)), full(shape, 1, maps.dtype)
    )
    return cast(einsum(maps, "nij", points, "jhw", "nihw"), theta.dtype)


def deformable_convolution_2d_sampler(
    x: Operand, offset: Operand, W: Operand, b: Operand | None = None, stride: PerAxis = 1, pad: PerAxis = 0
) -> Tensor:
    """``convolution_2d`` with each tap moved by ``offset`` of ``(n, 2 * kh * kw, oh, ow)``: all x, and then all y.

    >>> run(F.deformable_convolution_2d_sampler([[[[1.0, 3.0]]]], [[[[0.5, 0]], [[0, 0]]]], [[[[1.0]]]]))
    [[[[2.0, 3.0]]]]
    """
    name = "deformable_convolution_2d_sampler"
    x = floats(name, x)
    w = weight(name, W, x)
    check_image(name, x, 2)
    check_image(f"{name}: W", w, 2)
    x = expect(x, (x.shape[0], w.shape[1], *x.shape[2:]), f"{name}: for W of shape {w.shape}, x")
    window = make_window(name, x.shape[2:], w.shape[2:], stride, pad)
    shape = (x.shape[0], *window.kernel, *window.out)
    moves = expect(weight(name, offset, x), (x.shape[0], 2 * window.taps, *window.out), f"{name}: offset")
    moves = reshape(moves, (shape[0], 2, *shape[1:]))
    places = [
        moves[:, 1 - axis] + cast(positions(shape, 3 + axis) * step + positions(shape, 1 + axis) - before, w.dtype)
        for axis, (step, before) in enumerate(zip(window.stride, window.pad, strict=True))
    ]
    return biased(name, einsum(_sample(widen(x), places), "nijhwc", w, "ocij", "nohw"), b, x, w.shape[:1], 2)
