"""Activations and dropout."""

from __future__ import annotations

import math

from staticgraph.errors import ArgumentError
from staticgraph.functions.checks import Axes, Operand, floats, number, share, some_axes
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import Identity, cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.random import survivors
from staticgraph.ops.softmax import LogSoftmax, Softmax, Softplus

__all__ = ["dropout", "gelu", "leaky_relu", "log_softmax", "relu", "sigmoid", "silu", "softmax", "softplus", "tanh"]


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
    x = floats("silu", x)
    wide = widen(x)
    return cast(wide * apply("sigmoid", wide), x.dtype)


def softplus(x: Operand, beta: float = 1.0) -> Tensor:
    """``log(1 + exp(beta * x)) / beta``, without overflow. Elementwise, in the shape of ``x``.

    >>> run(F.softplus([0.0, 1000.0]))
    [0.693, 1000.0]
    """
    x = floats("softplus", x)
    if number("softplus", "beta", beta) == 0:
        raise ArgumentError("softplus: got beta=0, expected any other number")
    return cast(Softplus()(widen(x)) if beta == 1 else Softplus()(widen(x) * beta) / beta, x.dtype)


def gelu(x: Operand) -> Tensor:
    """``x * (1 + erf(x / sqrt(2))) / 2``. Elementwise, in the shape of ``x``.

    >>> run(F.gelu([-1.0, 1.0]))
    [-0.159, 0.841]
    """
    x = floats("gelu", x)
    wide = widen(x)
    return cast(wide * ((1 + apply("erf", wide * math.sqrt(0.5))) * 0.5), x.dtype)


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
