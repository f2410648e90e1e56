"""Losses and accuracy."""

from __future__ import annotations

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.functions import reduction
from staticgraph.functions.checks import Operand, floats, integers, whole
from staticgraph.functions.products import weight
from staticgraph.ir.dtypes import INT64, DType
from staticgraph.ir.sizes import larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import StopGradient, cast, expect, widen
from staticgraph.ops.elementwise import apply, same_dtype, where
from staticgraph.ops.indexing import CheckIndex, Take
from staticgraph.ops.shaping import reshape, resized
from staticgraph.ops.softmax import CrossEntropy, Softplus

__all__ = ["accuracy", "mean_squared_error", "sigmoid_cross_entropy", "softmax_cross_entropy"]


def _scores_and_labels(name: str, x: Operand, t: Operand) -> tuple[Tensor, Tensor]:
    scores, labels = floats(name, x), integers(name, t, "labels")
    if scores.ndim < 2:
        raise ShapeError(f"{name}: got scores of shape {scores.shape}, expected (n, classes, d...)")
    shape = scores.shape[:1] + scores.shape[2:]
    return scores, expect(labels, shape, f"{name}: for scores of shape {scores.shape}, t")


def _counted(name: str, labels: Tensor, ignore_label: int | None) -> Tensor:
    ignored = None if ignore_label is None else whole(name, "ignore_label", ignore_label)
    return labels <= labels if ignored is None else apply("not_equal", labels, ignored)


def _count(counted: Tensor, dtype: DType) -> Tensor:
    return cast(apply("maximum", reduction.sum(cast(counted, INT64)), 1), dtype)


def _reduced(name: str, losses: Tensor, counted: Tensor, normalize: bool, reduce: str) -> Tensor:
    if reduce not in ("mean", "no"):
        raise ArgumentError(f"{name}: got reduce={reduce!r}, expected 'mean' or 'no'")
    if reduce == "no":
        return losses
    samples = larger(losses.shape[0], 1) if losses.ndim else 1
    return reduction.sum(losses) / (_count(counted, losses.dtype) if normalize else samples)


def softmax_cross_entropy(
    x: Operand,
    t: Operand,
    normalize: bool = True,
    cache_score: bool = True,
    class_weight: Operand | None = None,
    ignore_label: int | None = -1,
    reduce: str = "mean",
) -> Tensor:
    """``-log_softmax(x)[t] * class_weight[t]`` for scores of ``(n, classes, d...)`` and labels of ``(n, d...)``.

    ``reduce="no"`` returns the losses, 0 at ``ignore_label``. ``"mean"`` divides their sum by the number of labels
    not ignored, or by ``n`` if ``normalize`` is false. ``cache_score`` has no effect.

    >>> run(F.softmax_cross_entropy([[0.0, 0.0], [5.0, 1.0]], [1, -1]))
    0.693
    """
    name = "softmax_cross_entropy"
    x, t = _scores_and_labels(name, x, t)
    column = reshape(t, resized(x.shape, 1, 1))
    counted = _counted(name, column, ignore_label)
    labels = CheckIndex(0, x.shape[1], f"{name}: label")(where(counted, column, 0))
    losses = CrossEntropy()(widen(x), labels, counted)
    if class_weight is not None:
        weights = StopGradient()(expect(weight(name, class_weight, x), x.shape[1:2], f"{name}: class_weight"))
        losses = losses * where(counted, Take()(weights, labels), 0)
    return cast(
        _reduced(name, reshape(losses, t.shape) if reduce == "no" else losses, counted, normalize, reduce), x.dtype
    )


def sigmoid_cross_entropy(x: Operand, t: Operand, normalize: bool = True, reduce: str = "mean") -> Tensor:
    """``softplus(x) - t * x`` for integer labels 0, 1 or -1 (ignored) in the shape of ``x``.

    It is reduced to a scalar, or not, as in ``softmax_cross_entropy``.

    >>> run(F.sigmoid_cross_entropy([0.0, 9.0], [1, -1], reduce="no"))
    [0.693, 0.0]
    """
    name = "sigmoid_cross_entropy"
    x = floats(name, x)
    labels = CheckIndex(-1, 2, f"{name}: label")(expect(integers(name, t, "labels"), x.shape, f"{name}: t"))
    wide, counted = widen(x), labels >= 0
    # softplus(x) - x is softplus(-x), which does not cancel.
    losses = where(counted, Softplus()(where(labels > 0, -wide, where(counted, wide, 0))), 0)
    return cast(_reduced(name, losses, counted, normalize, reduce), x.dtype)


def mean_squared_error(x0: Operand, x1: Operand) -> Tensor:
    """The mean of ``(x0 - x1) ** 2`` over all elements of two tensors of one shape, as a scalar.

    >>> run(F.mean_squared_error([1.0, 2.0], [1.0, 5.0]))
    4.5
    """
    x0, x1 = same_dtype("mean_squared_error", (x0, x1))
    error = widen(x0) - widen(expect(x1, x0.shape, "mean_squared_error: x1"))
    return cast(reduction.mean(error * error), x0.dtype)


def accuracy(y: Operand, t: Operand, ignore_label: int | None = None) -> Tensor:
    """The share of labels not ignored that equal ``argmax(y, 1)``, or 0 if there are none.

    ``y`` is ``(n, classes, d...)`` and ``t`` is ``(n, d...)``. The result is a scalar with no gradient.

    >>> run(F.accuracy([[0.0, 1.0], [0.0, 1.0]], [1, 0]))
    0.5
    """
    y, t = _scores_and_labels("accuracy", y, t)
    counted, dtype = _counted("accuracy", t, ignore_label), widen(full((), 0, y.dtype)).dtype
    right = apply("equal", cast(reduction.argmax(y, 1), t.dtype), t) & counted
    return cast(cast(reduction.sum(cast(right, INT64)), dtype) / _count(counted, dtype), y.dtype)
