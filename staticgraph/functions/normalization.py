"""Normalization over the batch, and of each sample."""

from __future__ import annotations

from staticgraph.errors import DTypeError, ShapeError
from staticgraph.functions.checks import Axes, Operand, some_axes, within
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.sizes import Shape, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import sum_over
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import apply, same_dtype
from staticgraph.ops.leaves import State
from staticgraph.ops.normalization import FixedNormalization, Normalization
from staticgraph.ops.reductions import BatchMean, Variance, extent
from staticgraph.ops.shaping import Ints, reshape
from staticgraph.ops.updates import MovingAverage

__all__ = ["batch_normalization", "fixed_batch_normalization", "layer_normalization", "rms_normalization"]


def _shared_axes(where: str, x: Tensor, gamma: Tensor, axis: Axes) -> Ints:
    if axis is not None:
        return some_axes(where, axis, x.ndim)
    if gamma.ndim >= x.ndim:
        raise ShapeError(f"{where}: got x of shape {x.shape} and gamma of {gamma.shape}, expected more axes on x")
    return (0, *range(gamma.ndim + 1, x.ndim))


def _own_shape(x: Tensor, shared: Ints) -> Shape:
    return tuple(size for axis, size in enumerate(x.shape) if axis not in shared)


def _aligned(where: str, x: Tensor, shared: Ints, **operands: Tensor) -> list[Tensor]:
    shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
    what = f"{where}: for x of shape {x.shape},"
    return [reshape(widen(expect(v, _own_shape(x, shared), f"{what} {name}")), shape) for name, v in operands.items()]


def batch_normalization(
    x: Operand,
    gamma: Operand,
    beta: Operand,
    *,
    eps: float = 2e-5,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    decay: float = 0.9,
    axis: Axes = None,
) -> Tensor:
    """Normalize by the batch's statistics over ``axis``: by default axis 0 and those after ``gamma``'s.

    ``gamma``, ``beta`` and the running pair have the other axes of x, and the result has x's shape.
    The running pair are ``sg.state``s, which every function that holds the result updates.

    >>> run(F.batch_normalization([[1.0], [3.0]], [2.0], [10.0], eps=0))
    [[8.0], [12.0]]
    """
    where = "batch_normalization"
    x, gamma, beta = same_dtype(where, (x, gamma, beta))
    axes, wide = _shared_axes(where, x, gamma, axis), widen(x)
    affine = _aligned(where, x, axes, gamma=gamma, beta=beta)
    mean, var, count = BatchMean(axes)(wide), Variance(axes)(wide), extent(x, axes)
    decay = within(where, "decay", decay, 0, 1)
    unbiased = var * count / larger(count - 1, 1)
    for name, state, new in (("running_mean", running_mean, mean), ("running_var", running_var, unbiased)):
        if state is None:
            continue
        if not isinstance(state, Tensor) or not isinstance(state.op, State) or not is_float(state.dtype):
            raise DTypeError(f"{where}: got {type(state).__name__} as {name}, expected an sg.state of floats")
        expect(state, _own_shape(x, axes), f"{where}: {name}")
        # On the variance, which the result and its gradient both need.
        var = MovingAverage(decay)(var, state, new)
    return cast(Normalization(axes, within(where, "eps", eps, 0))(wide, *affine, mean, var), x.dtype)


def fixed_batch_normalization(
    x: Operand, gamma: Operand, beta: Operand, mean: Operand, var: Operand, eps: float = 2e-5, axis: Axes = None
) -> Tensor:
    """``gamma * (x - mean) / sqrt(var + eps) + beta`` in the shape of x, with statistics in ``gamma``'s shape.

    >>> run(F.fixed_batch_normalization([[1.0], [5.0]], [1.0], [0.0], [1.0], [4.0], eps=0))
    [[0.0], [2.0]]
    """
    where = "fixed_batch_normalization"
    x, gamma, beta, mean, var = same_dtype(where, (x, gamma, beta, mean, var))
    axes = _shared_axes(where, x, gamma, axis)
    operands = _aligned(where, x, axes, gamma=gamma, beta=beta, mean=mean, var=var)
    return cast(FixedNormalization(axes, within(where, "eps", eps, 0))(widen(x), *operands), x.dtype)


def layer_normalization(x: Operand, gamma: Operand, beta: Operand, eps: float = 1e-5) -> Tensor:
    """Normalize x of ``(n, ..., size)`` over its last axis. ``gamma`` and ``beta`` are ``(size,)``.

    >>> run(F.layer_normalization([[1.0, 3.0]], [1.0, 2.0], [0.0, 0.0], eps=0))
    [[-1.0, 2.0]]
    """
    where = "layer_normalization"
    x, gamma, beta = same_dtype(where, (x, gamma, beta))
    if x.ndim < 2:
        raise ShapeError(f"{where}: got x of shape {x.shape}, expected at least two axes")
    axes, wide = (x.ndim - 1,), widen(x)
    affine = _aligned(where, x, tuple(range(x.ndim - 1)), gamma=gamma, beta=beta)
    normalize = Normalization(axes, within(where, "eps", eps, 0))
    return cast(normalize(wide, *affine, BatchMean(axes)(wide), Variance(axes)(wide)), x.dtype)


def rms_normalization(x: Operand, gamma: Operand, eps: float = 1e-6) -> Tensor:
    """``gamma * x / sqrt(mean(x * x) + eps)`` over the last axis, in the shape of x. ``gamma`` is ``(size,)``.

    >>> run(F.rms_normalization([[3.0, -3.0]], [1.0, 2.0], eps=0))
    [[1.0, -2.0]]
    """
    where = "rms_normalization"
    x, gamma = same_dtype(where, (x, gamma))
    if x.ndim < 1:
        raise ShapeError(f"{where}: got a scalar, expected at least one axis")
    wide, (gain,) = widen(x), _aligned(where, x, tuple(range(x.ndim - 1)), gamma=gamma)
    square = sum_over(wide * wide, (x.ndim - 1,)) / larger(x.shape[-1], 1)
    return cast(wide * (1 / apply("sqrt", square + within(where, "eps", eps, 0))) * gain, x.dtype)
