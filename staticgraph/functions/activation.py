"""Activations and dropout."""

from __future__ import annotations

import math

from staticgraph.errors import ArgumentError
from staticgraph.functions import reduction
from staticgraph.functions.checks import (
    Axes,
    Operand,
    at_least,
    choice,
    floats,
    from_axis,
    number,
    one_axis,
    share,
    some_axes,
    widened,
    within,
)
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import Identity, cast, expect, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.random import survivors
from staticgraph.ops.shaping import reshape, resized
from staticgraph.ops.slicing import Concat
from staticgraph.ops.softmax import LogSoftmax, Softmax, Softplus

__all__ = [
    "clipped_relu",
    "crelu",
    "dropout",
    "elu",
    "gelu",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "log_softmax",
    "maxout",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "swish",
    "tanh",
]


def relu(x: Operand) -> Tensor:
    """``max(x, 0)``; NaN stays NaN. Elementwise, in the shape of ``x``. The gradient at 0 is 0.

    >>> run(F.relu([-1.0, 2.0]))
    [0.0, 2.0]
    """
    return apply("relu", x)


def leaky_relu(x: Operand, slope: float = 0.2) -> Tensor:
    """``x`` where ``x > 0``, else ``slope * x``. Elementwise, in the shape of ``x``. The gradient at 0 is ``slope``.

    >>> run(F.leaky_relu([-1.0, 2.0]))
    [-0.2, 2.0]
    """
    x = floats("leaky_relu", x)
    return where(x > 0, x, x * number("leaky_relu", "slope", slope))


def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent. Elementwise, in the shape of ``x``.

    >>> run(F.tanh([0.0, 1000.0]))
    [0.0, 1.0]
    """
    return apply("tanh", x)


def sigmoid(x: Operand) -> Tensor:
    """``1 / (1 + exp(-x))``. Elementwise, in the shape of ``x``.

    >>> run(F.sigmoid([0.0, -1000.0]))
    [0.5, 0.0]
    """
    return apply("sigmoid", x)


def silu(x: Operand) -> Tensor:
    """``x * sigmoid(x)``. Elementwise, in the shape of ``x``.

    >>> run(F.silu([-1.0, 1.0]))
    [-0.269, 0.731]
    """
    rule = WithGradient("silu", lambda gy, y, x: gy * ((gate := sigmoid(x)) + y * (1 - gate)))
    return widened("silu", lambda x: rule(x * sigmoid(x), x), x)


def softplus(x: Operand, beta: float = 1.0) -> Tensor:
    """``log(1 + exp(beta * x)) / beta``, without overflow. Elementwise, in the shape of ``x``.

    >>> run(F.softplus([0.0, 1000.0]))
    [0.693, 1000.0]
    """
    x = floats("softplus", x)
    if number("softplus", "beta", beta) == 0:
        raise ArgumentError("softplus: got beta=0, expected any other number")
    return cast(Softplus()(widen(x)) if beta == 1 else Softplus()(widen(x) * beta) / beta, x.dtype)


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """``x * (1 + erf(x / sqrt(2))) / 2``, or GPT-2's form with ``"tanh"``. Elementwise, in the shape of ``x``.

    >>> run(F.gelu([-1.0, 1.0]))
    [-0.159, 0.841]
    """
    is_exact, scale = choice("gelu", "approximate", approximate, ("none", "tanh")) == "none", math.sqrt(2 / math.pi)

    def step(x: Tensor) -> Tensor:
        return apply("erf", x * math.sqrt(0.5)) if is_exact else tanh(scale * (x + 0.044715 * (x * x * x)))

    def gradient(gy: Tensor, y: Tensor, x: Tensor) -> Tensor:
        """The slope is whole before it meets gy, so that it alone is kept for the backward pass."""
        own = step(x)
        bell = apply("exp", x * x * -0.5) if is_exact else (1 - own * own) * (1 + 3 * 0.044715 * (x * x))
        return gy * ((1 + own) * 0.5 + x * (scale / 2) * bell)

    return widened("gelu", lambda x: WithGradient("gelu", gradient)(x * ((1 + step(x)) * 0.5), x), x)


def clipped_relu(x: Operand, z: float = 20.0) -> Tensor:
    """``min(relu(x), z)``. The gradient on both bounds is 0.

    >>> run(F.clipped_relu([-1.0, 1.0, 9.0], 2))
    [0.0, 1.0, 2.0]
    """
    return apply("minimum", within("clipped_relu", "z", z, 0), relu(x))


def relu6(x: Operand) -> Tensor:
    """``clipped_relu`` at 6.

    >>> run(F.relu6([9.0]))
    [6.0]
    """
    return clipped_relu(x, 6)


def crelu(x: Operand, axis: int = 1) -> Tensor:
    """``relu(x)`` and ``relu(-x)``, joined along ``axis``.

    >>> run(F.crelu([[-1.0, 2.0]]))
    [[0.0, 2.0, 1.0, 0.0]]
    """
    x = floats("crelu", x)
    return Concat(one_axis("crelu", axis, x.ndim))(relu(x), relu(-x))


def elu(x: Operand, alpha: float = 1.0) -> Tensor:
    """x above zero, and ``alpha * (exp(x) - 1)`` elsewhere.

    >>> run(F.elu([-1.0, 2.0]))
    [-0.632, 2.0]
    """
    alpha = number("elu", "alpha", alpha)
    # The branch that is not taken must not overflow, or its gradient is NaN.
    return widened("elu", lambda x: where(x > 0, x, alpha * apply("expm1", apply("minimum", x, 0))), x)


def selu(x: Operand, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Tensor:
    """``scale * elu(x, alpha)``.

    >>> run(F.selu([1.0]))
    [1.051]
    """
    return widened("selu", lambda x: number("selu", "scale", scale) * elu(x, alpha), x)


def hard_sigmoid(x: Operand, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    """``slope * x + offset``, limited to 0 and 1. PyTorch's has a slope of 1/6.

    >>> run(F.hard_sigmoid([-9.0, 1.0]))
    [0.0, 0.7]
    """
    slope, offset = number("hard_sigmoid", "slope", slope), number("hard_sigmoid", "offset", offset)
    return widened("hard_sigmoid", lambda x: clipped_relu(x * slope + offset, 1), x)


def hard_swish(x: Operand) -> Tensor:
    """``x * relu6(x + 3) / 6``.

    >>> run(F.hard_swish([1.0, 4.0]))
    [0.667, 4.0]
    """
    return widened("hard_swish", lambda x: x * (relu6(x + 3) * (1 / 6)), x)


def swish(x: Operand, beta: Operand) -> Tensor:
    """``x * sigmoid(beta * x)``, where ``beta`` is a scalar or has the sizes of x from axis 1 on.

    >>> run(F.swish([[2.0]], [0.0]))
    [[1.0]]
    """
    return widened("swish", lambda x, beta: x * sigmoid(x * from_axis("swish", x, beta)), x, beta)


def prelu(x: Operand, W: Operand) -> Tensor:
    """``leaky_relu`` with learned slopes, which are a scalar or have the sizes of x from axis 1 on.

    >>> run(F.prelu([[-1.0, -1.0]], [0.1, 0.5]))
    [[-0.1, -0.5]]
    """
    return widened("prelu", lambda x, w: where(x >= 0, x, x * from_axis("prelu", x, w)), x, W)


def maxout(x: Operand, pool_size: int, axis: int = 1) -> Tensor:
    """The maximum of each run of ``pool_size`` elements along ``axis``.

    >>> run(F.maxout([[1.0, 2.0, 4.0, 3.0]], 2))
    [[2.0, 4.0]]
    """
    x, size = floats("maxout", x), at_least("maxout", "pool_size", pool_size, 1)
    axis = one_axis("maxout", axis, x.ndim)
    pools = x.shape[axis] // size
    x = expect(x, resized(x.shape, axis, pools * size), f"maxout: for pool_size={size}, x")
    return reduction.max(reshape(x, (*x.shape[:axis], pools, size, *x.shape[axis + 1 :])), axis + 1)


def softmax(x: Operand, axis: Axes = 1) -> Tensor:
    """``exp(x) / sum(exp(x))`` along ``axis``, without overflow, in the shape of ``x``.

    >>> run(F.softmax([[1000.0, 1000.0, -np.inf]]))
    [[0.5, 0.5, 0.0]]
    """
    x = floats("softmax", x)
    return cast(Softmax(some_axes("softmax", axis, x.ndim))(widen(x)), x.dtype)


def log_softmax(x: Operand, axis: Axes = 1) -> Tensor:
    """``x - log(sum(exp(x)))`` along ``axis``, without overflow, in the shape of ``x``.

    >>> run(F.log_softmax([[0.0, 1000.0]]))
    [[-1000.0, 0.0]]
    """
    x = floats("log_softmax", x)
    return cast(LogSoftmax(some_axes("log_softmax", axis, x.ndim))(widen(x)), x.dtype)


def dropout(x: Operand, ratio: float = 0.5) -> Tensor:
    """Zero each element with probability ``ratio``, and divide the rest by ``1 - ratio``, in the shape of ``x``.

    It is always on; ``nn.Dropout`` looks at ``train``. Each call draws a new mask, which the gradient shares.

    >>> sorted(set(run(F.dropout(np.ones(1000), 0.75))))
    [0.0, 4.0]
    """
    x = floats("dropout", x)
    if share("dropout", "ratio", ratio) == 0:
        return Identity()(x)
    return cast(where(survivors(x.shape, ratio), widen(x) * (1 / (1 - float(ratio))), 0), x.dtype)
