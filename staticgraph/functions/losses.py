"""The most used losses and accuracy, and what the others share with them."""

from __future__ import annotations

import math
from collections.abc import Callable

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.functions import reduction
from staticgraph.functions.checks import Operand, choice, floats, integers, whole, widened, within
from staticgraph.functions.products import weight
from staticgraph.ir.dtypes import BOOL, INT64, DType, is_float
from staticgraph.ir.sizes import larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full, sum_over
from staticgraph.ops.cast import StopGradient, cast, expect, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import CheckIndex, Take
from staticgraph.ops.leaves import as_tensor
from staticgraph.ops.shaping import along, reshape, resized
from staticgraph.ops.softmax import CrossEntropy, LogSoftmax, Softplus

__all__ = ["accuracy", "mean_squared_error", "sigmoid_cross_entropy", "softmax_cross_entropy"]


def scores_and_labels(name: str, x: Operand, t: Operand) -> tuple[Tensor, Tensor]:
    scores, labels = floats(name, x), integers(name, t, "labels")
    if scores.ndim < 2:
        raise ShapeError(f"{name}: got scores of shape {scores.shape}, expected (n, classes, d...)")
    shape = scores.shape[:1] + scores.shape[2:]
    return scores, expect(labels, shape, f"{name}: for scores of shape {scores.shape}, t")


def not_ignored(name: str, labels: Tensor, ignore_label: int | None) -> Tensor:
    ignored = None if ignore_label is None else whole(name, "ignore_label", ignore_label)
    return labels <= labels if ignored is None else apply("not_equal", labels, ignored)


def count_of(counted: Tensor, dtype: DType) -> Tensor:
    return cast(apply("maximum", reduction.sum(cast(counted, INT64)), 1), dtype)


def reduced(name: str, losses: Tensor, reduce: str) -> Tensor:
    how = choice(name, "reduce", reduce, ("sum", "mean", "no"))
    return losses if how == "no" else reduction.sum(losses) if how == "sum" else reduction.mean(losses)


def _averaged(name: str, losses: Tensor, counted: Tensor, normalize: bool, reduce: str) -> Tensor:
    if reduce not in ("mean", "no"):
        raise ArgumentError(f"{name}: got reduce={reduce!r}, expected 'mean' or 'no'")
    if reduce == "no":
        return losses
    samples = larger(losses.shape[0], 1) if losses.ndim else 1
    return reduction.sum(losses) / (count_of(counted, losses.dtype) if normalize else samples)


def softmax_cross_entropy(
    x: Operand,
    t: Operand,
    normalize: bool = True,
    cache_score: bool = True,
    class_weight: Operand | None = None,
    ignore_label: int | None = -1,
    reduce: str = "mean",
    enable_double_backprop: bool = False,
    soft_target_loss: str = "cross-entropy",
    *,
    label_smoothing: float = 0.0,
) -> Tensor:
    """``-log_softmax(x)[t] * class_weight[t]`` for scores of ``(n, classes, d...)`` and labels of ``(n, d...)``.

    t may also be probabilities, in the shape of x. Then ``soft_target_loss="kl-divergence"`` takes off their entropy.
    ``label_smoothing`` spreads that share of each target over all classes.

    ``reduce="no"`` returns the losses, 0 at ``ignore_label``. ``"mean"`` divides their sum by the number of labels
    not ignored, or by ``n`` if ``normalize`` is false. ``cache_score`` and ``enable_double_backprop`` have no effect.

    The divisor never depends on ``class_weight``. Once the scores of a linear layer pass 16 MB and four times the size
    of its operands, the layer and this loss run over blocks of rows, unless the scores are an output.

    >>> run(F.softmax_cross_entropy([[0.0, 0.0], [5.0, 1.0]], [1, -1]))
    0.693
    """
    name = "softmax_cross_entropy"
    x, t, smoothing = floats(name, x), as_tensor(t, name), within(name, "label_smoothing", label_smoothing, 0, 1)
    is_divergence = (
        choice(name, "soft_target_loss", soft_target_loss, ("cross-entropy", "kl-divergence")) != "cross-entropy"
    )
    weights = None
    if class_weight is not None:
        weights = StopGradient()(expect(weight(name, class_weight, x), x.shape[1:2], f"{name}: class_weight"))

    def against(targets: Tensor, scores: Tensor) -> Tensor:
        """A class with no probability takes no part, even if its score is -inf."""
        logs = LogSoftmax((1,))(scores)
        logs = where(apply("equal", targets, 0) & apply("equal", logs, -math.inf), 0, logs)
        logs = logs - apply("log", where(targets > 0, targets, 1)) if is_divergence else logs
        return -sum_over(logs * (targets if weights is None else targets * along(weights, 1, x.ndim)), (1,))

    if is_float(t.dtype) and t.ndim == x.ndim >= 2:
        targets = expect(weight(name, t, x), x.shape, f"{name}: for scores of shape {x.shape}, t")
        even = full((), smoothing, targets.dtype) / x.shape[1]
        losses = against(targets * (1 - smoothing) + even if smoothing else targets, widen(x))
        counted = full(losses.shape, True, BOOL)
    else:
        is_divergence, column = False, reshape(scores_and_labels(name, x, t)[1], resized(x.shape, 1, 1))
        counted = not_ignored(name, column, ignore_label)
        labels = CheckIndex(0, x.shape[1], f"{name}: label")(where(counted, column, 0))
        losses = CrossEntropy()(widen(x), labels, counted)
        losses = losses if weights is None else losses * where(counted, Take()(weights, labels), 0)
        if smoothing:
            spread = against(full((), smoothing, losses.dtype) / x.shape[1], where(counted, widen(x), 0))
            losses = losses * (1 - smoothing) + where(counted, spread, 0)
    losses = reshape(losses, x.shape[:1] + x.shape[2:]) if reduce == "no" else losses
    return cast(_averaged(name, losses, counted, normalize, reduce), x.dtype)


def soft_binary_losses(scores: Tensor, targets: Tensor) -> Tensor:
    """``softplus(scores) - targets * scores``, in a form that does not cancel."""
    is_high = scores > 0
    return Softplus()(where(is_high, -scores, scores)) + where(is_high, 1 - targets, -targets) * scores


def sigmoid_cross_entropy(x: Operand, t: Operand, normalize: bool = True, reduce: str = "mean") -> Tensor:
    """``softplus(x) - t * x`` for integer labels 0 or 1, or probabilities, in the shape of ``x``. -1 is ignored.

    It is reduced to a scalar, or not, as in ``softmax_cross_entropy``.

    >>> run(F.sigmoid_cross_entropy([0.0, 9.0], [1, -1], reduce="no"))
    [0.693, 0.0]
    """
    name = "sigmoid_cross_entropy"
    x = floats(name, x)
    wide, t = widen(x), expect(as_tensor(t, name), x.shape, f"{name}: t")
    counted = apply("not_equal", t if is_float(t.dtype) else integers(name, t, "labels"), -1)
    if is_float(t.dtype):
        losses = soft_binary_losses(where(counted, wide, 0), cast(t, wide.dtype))
    else:  # softplus(x) - x is softplus(-x), which does not cancel.
        losses = Softplus()(where(CheckIndex(-1, 2, f"{name}: label")(t) > 0, -wide, where(counted, wide, 0)))
    return cast(_averaged(name, where(counted, losses, 0), counted, normalize, reduce), x.dtype)


def of_difference(name: str, formula: Callable[[Tensor], Tensor], x0: Operand, x1: Operand) -> Tensor:
    """The shapes must be equal, since a broadcast here is nearly always a mistake."""
    return widened(name, lambda a, b: formula(a - expect(b, a.shape, f"{name}: x1")), x0, x1)


def mean_squared_error(x0: Operand, x1: Operand) -> Tensor:
    """The mean of ``(x0 - x1) ** 2`` over all elements of two tensors of one shape, as a scalar.

    >>> run(F.mean_squared_error([1.0, 2.0], [1.0, 5.0]))
    4.5
    """
    return of_difference("mean_squared_error", lambda error: reduction.mean(error * error), x0, x1)


def predicted(name: str, y: Operand, t: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, the labels, and the best class for each. The scores may have further axes of length 1."""
    y, t = floats(name, y), integers(name, t, "labels")
    y, t = scores_and_labels(
        name, reshape(y, y.shape[: t.ndim + 1]) if t.ndim and set(y.shape[t.ndim + 1 :]) == {1} else y, t
    )
    return y, t, cast(reduction.argmax(y, 1), t.dtype)


def share_right(right: Tensor, counted: Tensor, like: Tensor) -> Tensor:
    dtype = widen(like).dtype
    return cast(cast(reduction.sum(cast(right & counted, INT64)), dtype) / count_of(counted, dtype), like.dtype)


def accuracy(y: Operand, t: Operand, ignore_label: int | None = None) -> Tensor:
    """The share of labels not ignored that equal ``argmax(y, 1)``, or 0 if there are none.

    ``y`` is ``(n, classes, d...)`` and ``t`` is ``(n, d...)``. A label outside the classes counts as wrong.

    >>> run(F.accuracy([[0.0, 1.0], [0.0, 1.0]], [1, 0]))
    0.5
    """
    y, t, best = predicted("accuracy", y, t)
    return share_right(apply("equal", best, t), not_ignored("accuracy", t, ignore_label), y)
