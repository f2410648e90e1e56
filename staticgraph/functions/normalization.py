"""Normalization over the batch, and of each sample."""

from __future__ import annotations

from typing import Any

from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.functions import reduction
from staticgraph.functions.arithmetic import clip
from staticgraph.functions.checks import Axes, Operand, at_least, floats, number, some_axes, widened, within
from staticgraph.functions.linalg import eye, inverse_root
from staticgraph.functions.products import weight
from staticgraph.ir.dtypes import FLOAT64, is_float
from staticgraph.ir.sizes import Dim, Shape, larger, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full, sum_over
from staticgraph.ops.cast import StopGradient, cast, expect, widen
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import apply, same_dtype
from staticgraph.ops.leaves import State
from staticgraph.ops.normalization import FixedNormalization, Normalization
from staticgraph.ops.precision import in_full_precision
from staticgraph.ops.reductions import BatchMean, Mean, Variance, extent
from staticgraph.ops.shaping import Ints, reshape, resized
from staticgraph.ops.slicing import narrow, pad
from staticgraph.ops.updates import MovingAverage

__all__ = [
    "batch_normalization",
    "batch_renormalization",
    "decorrelated_batch_normalization",
    "fixed_batch_normalization",
    "fixed_batch_renormalization",
    "fixed_decorrelated_batch_normalization",
    "group_normalization",
    "instance_normalization",
    "layer_normalization",
    "local_response_normalization",
    "normalize",
    "rms_normalization",
]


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


def _following(where: str, x: Tensor, decay: float, shape: Shape, name: str, state: Any, observed: Tensor) -> Tensor:
    """x, which makes any function that holds it move ``state`` towards what was observed."""
    decay = within(where, "decay", decay, 0, 1)
    if state is None:
        return x
    if not isinstance(state, Tensor) or not isinstance(state.op, State) or not is_float(state.dtype):
        raise DTypeError(f"{where}: got {type(state).__name__} as {name}, expected an sg.state of floats")
    expect(state, shape, f"{where}: {name}")
    return MovingAverage(decay)(x, state, observed)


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

    The result uses the batch's biased variance. The running pair become ``decay * old + (1 - decay) * new``, with the
    unbiased variance.

    >>> run(F.batch_normalization([[1.0], [3.0]], [2.0], [10.0], eps=0))
    [[8.0], [12.0]]
    """
    where = "batch_normalization"
    x, gamma, beta = same_dtype(where, (x, gamma, beta))
    axes, wide = _shared_axes(where, x, gamma, axis), widen(x)
    affine = _aligned(where, x, axes, gamma=gamma, beta=beta)
    mean, var, count = BatchMean(axes)(wide), Variance(axes)(wide), extent(x, axes)
    unbiased = var * count / larger(count - 1, 1)
    # On the variance, which the result and its gradient both need.
    var = _following(where, var, decay, _own_shape(x, axes), "running_mean", running_mean, mean)
    var = _following(where, var, decay, _own_shape(x, axes), "running_var", running_var, unbiased)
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


def _with_channels(where: str, given: Operand) -> Tensor:
    x = floats(where, given)
    if x.ndim < 2:
        raise ShapeError(f"{where}: got x of shape {x.shape}, expected (n, c, d...)")
    return x


def _in_groups(where: str, x: Tensor, groups: Dim) -> Tensor:
    """As ``(n, groups, channels of each, d...)``."""
    each = x.shape[1] // groups
    x = expect(x, resized(x.shape, 1, groups * each), f"{where}: for {groups} groups, x")
    return reshape(widen(x), (x.shape[0], groups, each, *x.shape[2:]))


def _each_group(where: str, x: Tensor, groups: Dim, gamma: Operand | None, beta: Operand | None, eps: float) -> Tensor:
    """The statistics of a group come from those of its channels.

    So x keeps its shape: vectors run across all channels, and a convolution can normalize while it loads.
    """
    wide, axes, ones = widen(x), tuple(range(2, x.ndim)), (1,) * (x.ndim - 2)
    by_group, by_channel = _in_groups(where, x, groups).shape[:3], (*x.shape[:2], *ones)
    mean, var = (
        reshape(each, by_group)
        for each in ((BatchMean(axes)(wide), Variance(axes)(wide)) if axes else (wide, full(x.shape, 0, wide.dtype)))
    )
    if by_group[2] != 1:
        mean, var = BatchMean((2,))(mean), Mean((2,))(var) + Variance((2,))(mean)
    affine = (
        full(by_channel, usual, wide.dtype)
        if given is None
        else broadcast(
            reshape(expect(weight(where, given, x), x.shape[1:2], f"{where}: {name}"), (x.shape[1], *ones)), by_channel
        )
        for name, given, usual in (("gamma", gamma, 1), ("beta", beta, 0))
    )
    statistics = (reshape(broadcast(each, by_group), by_channel) for each in (mean, var))
    return cast(FixedNormalization(axes, within(where, "eps", eps, 0))(wide, *affine, *statistics), x.dtype)


def group_normalization(
    x: Operand, groups: int, gamma: Operand | None = None, beta: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalize each group of channels of each sample of ``(n, c, d...)``. ``gamma`` and ``beta`` are ``(c,)``.

    >>> run(F.group_normalization([[1.0, 3.0, 0.0, 8.0]], 2, eps=0))
    [[-1.0, 1.0, -1.0, 1.0]]
    """
    where = "group_normalization"
    return _each_group(where, _with_channels(where, x), at_least(where, "groups", groups, 1), gamma, beta, eps)


def instance_normalization(
    x: Operand, gamma: Operand | None = None, beta: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """``group_normalization`` with a group for each channel.

    >>> run(F.instance_normalization([[[1.0, 3.0]]], eps=0))
    [[[-1.0, 1.0]]]
    """
    x = _with_channels("instance_normalization", x)
    return _each_group("instance_normalization", x, x.shape[1], gamma, beta, eps)


def normalize(x: Operand, eps: float = 1e-5, axis: Axes = 1) -> Tensor:
    """x divided by its L2 norm over ``axis`` plus ``eps``.

    >>> run(F.normalize([[3.0, 4.0]]))
    [[0.6, 0.8]]
    """
    return widened(
        "normalize", lambda x: x / (reduction.norm(x, 2, axis, True) + within("normalize", "eps", eps, 0)), x
    )


def over_neighbouring_channels(
    where: str, given: Operand, before: int, after: int, k: float, alpha: float, beta: float
) -> Tensor:
    x = _with_channels(where, given)
    if before + after >= 1024:
        raise ShapeError(f"{where}: got a window of {before + after + 1} channels, expected at most 1024")
    wide, channels = widen(x), x.shape[1]
    squares = pad(wide * wide, resized((0,) * x.ndim, 1, before), resized(x.shape, 1, before + channels + after))
    first, *others = (narrow(squares, 1, tap, channels) for tap in range(before + after + 1))
    divisor = number(where, "k", k) + number(where, "alpha", alpha) * sum(others, first)
    return cast(wide * apply("exp", apply("log", divisor) * -number(where, "beta", beta)), x.dtype)


def local_response_normalization(
    x: Operand, n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75
) -> Tensor:
    """``x / (k + alpha * s) ** beta``, where s sums ``x * x`` over the ``n // 2`` channels to each side, and its own.

    >>> run(F.local_response_normalization([[3.0, 4.0]], 3, 0, 1, 0.5))
    [[0.6, 0.8]]
    """
    reach = at_least("local_response_normalization", "n", n, 1) // 2
    return over_neighbouring_channels("local_response_normalization", x, reach, reach, k, alpha, beta)


def batch_renormalization(
    x: Operand,
    gamma: Operand,
    beta: Operand,
    rmax: float,
    dmax: float,
    eps: float = 2e-5,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    decay: float = 0.9,
    update_statistics: bool = False,
) -> Tensor:
    """``batch_normalization``, corrected towards the running statistics as far as ``rmax`` and ``dmax`` allow.

    >>> mean, var = sg.state(np.float32([0])), sg.state(np.float32([1]))
    >>> run(F.batch_renormalization([[1.0], [3.0]], [1.0], [0.0], 3, 5, 0, mean, var))
    [[1.0], [3.0]]
    """
    where = "batch_renormalization"
    if running_mean is None or running_var is None:
        raise ArgumentError(f"{where}: got no running_mean or no running_var, expected both")
    x, gamma, beta = same_dtype(where, (x, gamma, beta))
    axes, wide = _shared_axes(where, x, gamma, None), widen(x)
    old_mean, old_var = (
        expect(weight(where, state, x), gamma.shape, f"{where}: a running statistic")
        for state in (running_mean, running_var)
    )
    mean, var = (reshape(op(axes)(wide), _own_shape(x, axes)) for op in (BatchMean, Variance))
    deviation, most = apply("sqrt", old_var + eps), within(where, "rmax", rmax, 1)
    factor = StopGradient()(clip(apply("sqrt", var + eps) / deviation, 1 / most, most))
    shift = StopGradient()(clip((mean - old_mean) / deviation, -within(where, "dmax", dmax, 0), dmax))
    running = (running_mean, running_var) if update_statistics else (None, None)
    gamma, beta = widen(gamma) * factor, widen(beta) + widen(gamma) * shift
    y = batch_normalization(wide, gamma, beta, eps=eps, running_mean=running[0], running_var=running[1], decay=decay)
    return cast(y, x.dtype)


def fixed_batch_renormalization(
    x: Operand, gamma: Operand, beta: Operand, mean: Operand, var: Operand, eps: float = 2e-5
) -> Tensor:
    """The same as ``fixed_batch_normalization``.

    >>> run(F.fixed_batch_renormalization([[5.0]], [1.0], [0.0], [1.0], [4.0], eps=0))
    [[2.0]]
    """
    return fixed_batch_normalization(x, gamma, beta, mean, var, eps)


def _samples_of_groups(where: str, x: Tensor, groups: int) -> Tensor:
    """As ``(n, groups, channels of each, positions)``."""
    grouped = _in_groups(where, x, at_least(where, "groups", groups, 1))
    return reshape(grouped, (*grouped.shape[:3], product(x.shape[2:])))


def _projected(x: Tensor, centred: Tensor, projection: Tensor) -> Tensor:
    return cast(reshape(einsum(projection, "gij", centred, "ngjp", "ngip"), x.shape), x.dtype)


@in_full_precision
def decorrelated_batch_normalization(
    x: Operand,
    *,
    groups: int = 16,
    eps: float = 2e-5,
    running_mean: Tensor | None = None,
    running_projection: Tensor | None = None,
    decay: float = 0.9,
) -> Tensor:
    """Whiten each group of m channels of ``(n, c, d...)`` by the batch's covariance (ZCA).

    The running pair are ``sg.state``s of ``(groups, m)`` and ``(groups, m, m)``.

    >>> run(F.decorrelated_batch_normalization([[1.0], [5.0]], groups=1))
    [[-1.0], [1.0]]
    """
    where = "decorrelated_batch_normalization"
    x = _with_channels(where, x)
    samples = _samples_of_groups(where, x, groups)
    mean, count = BatchMean((0, 3))(samples), extent(samples, (0, 3))
    centred, wide = samples - mean, cast(samples - mean, FLOAT64)
    ridge = eye(samples.shape[2], FLOAT64) * within(where, "eps", eps, 0)
    whitening = cast(inverse_root(einsum(wide, "ngip", wide, "ngjp", "gij") / count + ridge), samples.dtype)
    unbiased = whitening * count / larger(count - 1, 1)
    whitening = _following(where, whitening, decay, samples.shape[1:3], "running_mean", running_mean, mean)
    whitening = _following(where, whitening, decay, whitening.shape, "running_projection", running_projection, unbiased)
    return _projected(x, centred, whitening)


def fixed_decorrelated_batch_normalization(x: Operand, mean: Operand, projection: Operand, groups: int = 16) -> Tensor:
    """``projection @ (x - mean)`` in each group, with the statistics of ``decorrelated_batch_normalization``.

    >>> run(F.fixed_decorrelated_batch_normalization([[5.0]], [[1.0]], [[[0.5]]], 1))
    [[2.0]]
    """
    where = "fixed_decorrelated_batch_normalization"
    x = _with_channels(where, x)
    samples = _samples_of_groups(where, x, groups)
    shape = samples.shape[1:3]
    centred = samples - expect(weight(where, mean, x), shape, f"{where}: mean")[..., None]
    return _projected(x, centred, expect(weight(where, projection, x), (*shape, shape[1]), f"{where}: projection"))
