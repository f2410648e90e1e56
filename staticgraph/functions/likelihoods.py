"""The terms of a variational autoencoder, and losses that sample a few of many classes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from staticgraph.errors import DTypeError, ShapeError
from staticgraph.functions import reduction
from staticgraph.functions.checks import Operand, at_least, floats, integers, widened
from staticgraph.functions.indexing import embed_id
from staticgraph.functions.losses import reduced, soft_binary_losses
from staticgraph.functions.products import weight
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.leaves import positions
from staticgraph.ops.slicing import Concat
from staticgraph.ops.softmax import LogSoftmax, Softplus

__all__ = ["bernoulli_nll", "black_out", "gaussian_kl_divergence", "gaussian_nll", "negative_sampling"]


def gaussian_kl_divergence(mean: Operand, ln_var: Operand, reduce: str = "sum") -> Tensor:
    """The divergence of a normal distribution from the standard one. ``reduce`` is "sum", "mean" or "no".

    >>> run(F.gaussian_kl_divergence([2.0], [0.0]))
    2.0
    """
    name = "gaussian_kl_divergence"
    return widened(name, lambda m, v: reduced(name, (m * m + (apply("expm1", v) - v)) * 0.5, reduce), mean, ln_var)


def gaussian_nll(x: Operand, mean: Operand, ln_var: Operand, reduce: str = "sum") -> Tensor:
    """The negative log-likelihood of x under a normal distribution. ``reduce`` is "sum", "mean" or "no".

    >>> run(F.gaussian_nll([0.0], [0.0], [0.0]))
    0.919
    """

    def formula(x: Tensor, mean: Tensor, ln_var: Tensor) -> Tensor:
        error = x - mean
        return reduced(
            "gaussian_nll", (ln_var + math.log(2 * math.pi) + error * error * apply("exp", -ln_var)) * 0.5, reduce
        )

    return widened("gaussian_nll", formula, x, mean, ln_var)


def bernoulli_nll(x: Operand, y: Operand, reduce: str = "sum") -> Tensor:
    """The negative log-likelihood of x where ``sigmoid(y)`` is the probability of 1. ``reduce`` is as above.

    >>> run(F.bernoulli_nll([1.0], [0.0]))
    0.693
    """
    return widened("bernoulli_nll", lambda x, y: reduced("bernoulli_nll", soft_binary_losses(y, x), reduce), x, y)


def _rows_and_labels(name: str, x: Operand, t: Operand) -> tuple[Tensor, Tensor]:
    x = floats(name, x)
    if x.ndim != 2:
        raise ShapeError(f"{name}: got x of shape {x.shape}, expected (n, features)")
    return x, expect(integers(name, t, "labels"), x.shape[:1], f"{name}: for x of shape {x.shape}, t")


def _scores(name: str, x: Tensor, classes: Tensor, W: Operand) -> Tensor:
    return einsum(embed_id(classes, weight(name, W, x)), "nsf", widen(x), "nf", "ns")


def black_out(x: Operand, t: Operand, W: Operand, samples: Operand, reduce: str = "mean") -> Tensor:
    """``-log p[t] - sum(log(1 - p[samples]))``, where p is the softmax of ``x @ W.T`` over those classes alone.

    x is ``(n, features)``, t is ``(n,)`` and ``samples`` is ``(n, count)``.

    >>> run(F.black_out([[1.0]], [0], [[0.0], [0.0]], [[1]]))
    1.386
    """
    name = "black_out"
    (x, t), others = _rows_and_labels(name, x, t), integers(name, samples, "samples")
    others = expect(others, (x.shape[0], *others.shape[-1:]), f"{name}: samples")
    logs = LogSoftmax((1,))(_scores(name, x, Concat(1)(cast(t, others.dtype)[:, None], others), W))
    losses = -logs[:, 0] - reduction.sum(apply("log", -apply("expm1", logs[:, 1:])), 1)
    return cast(reduced(name, losses, reduce), x.dtype)


def negative_sampling(
    x: Operand,
    t: Operand,
    W: Operand,
    sampler: Callable[[Any], Tensor],
    sample_size: int,
    reduce: str = "sum",
    *,
    return_samples: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The logistic loss of each row of x on its label and on ``sample_size`` other classes. Label -1 is ignored.

    ``sampler`` takes a shape and gives a tensor of classes, as ``lambda shape: sg.random.randint(0, len(W), shape)``.

    >>> run(F.negative_sampling([[1.0]], [0], [[0.0], [0.0]], lambda shape: sg.random.randint(0, 2, shape), 1))
    1.386
    """
    name = "negative_sampling"
    x, t = _rows_and_labels(name, x, t)
    shape = (x.shape[0], at_least(name, "sample_size", sample_size, 0) + 1)
    if not isinstance(drawn := sampler(shape), Tensor):
        raise DTypeError(f"{name}: the sampler gave {type(drawn).__name__}, which never changes; draw with sg.random")
    drawn = cast(expect(integers(name, drawn, "samples"), shape, f"{name}: what the sampler gave"), t.dtype)
    is_label, counted = apply("equal", positions(shape, 1), 0), apply("not_equal", t, -1)[:, None]
    samples = where(is_label, t[:, None], drawn)
    scores = _scores(name, where(counted, x, 0), where(counted, samples, 0), W)
    losses = reduction.sum(where(counted, Softplus()(where(is_label, -scores, scores)), 0), 1)
    loss = cast(reduced(name, losses, reduce), x.dtype)
    return (loss, samples) if return_samples else loss
