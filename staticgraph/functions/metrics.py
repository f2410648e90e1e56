"""More scores of predictions. They have no gradient."""

from __future__ import annotations

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.functions import reduction
from staticgraph.functions.checks import Operand, at_least, choice, floats, integers, number, widened
from staticgraph.functions.losses import not_ignored, predicted, share_right
from staticgraph.ir.dtypes import FLOAT64, INT64
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import StopGradient, cast, expect
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.leaves import positions

__all__ = ["binary_accuracy", "classification_summary", "f1_score", "precision", "r2_score", "recall"]


def binary_accuracy(y: Operand, t: Operand) -> Tensor:
    """The share of labels, 0 or 1, that equal ``y >= 0``. They have the shape of y, and -1 is ignored.

    >>> run(F.binary_accuracy([2.0, -1.0, 3.0], [1, 1, -1]))
    0.5
    """
    y = floats("binary_accuracy", y)
    t = expect(integers("binary_accuracy", t, "labels"), y.shape, "binary_accuracy: t")
    return share_right(apply("equal", cast(y >= 0, t.dtype), t), not_ignored("binary_accuracy", t, -1), y)


def classification_summary(
    y: Operand, t: Operand, label_num: int | None = None, beta: float = 1.0, ignore_label: int | None = -1
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Precision, recall and F-beta score in float64, and support, for each class. Where a count is zero they are NaN.

    The operands are those of ``accuracy``. ``label_num`` defaults to the number of scores.

    >>> [run(part) for part in F.classification_summary([[1.0, 0], [0, 1], [0, 1]], [0, 0, 1])]
    [[1.0, 0.5], [0.5, 1.0], [0.667, 0.667], [2, 1]]
    """
    name = "classification_summary"
    y, t, best = predicted(name, y, t)
    classes = positions((y.shape[1] if label_num is None else at_least(name, "label_num", label_num, 1),), 0, t.dtype)
    counted = not_ignored(name, t, ignore_label)[..., None]
    is_true, is_predicted = (apply("equal", x[..., None], classes) & counted for x in (t, best))
    support, chosen, hits = (
        reduction.sum(cast(x, INT64), range(t.ndim)) for x in (is_true, is_predicted, is_true & is_predicted)
    )
    exact, found = (cast(hits, FLOAT64) / cast(total, FLOAT64) for total in (chosen, support))
    weight = number(name, "beta", beta) ** 2
    return exact, found, (1 + weight) * exact * found / (weight * exact + found), support


def precision(y: Operand, t: Operand, label_num: int | None = None, ignore_label: int = -1) -> tuple[Tensor, ...]:
    """The precision and the support of ``classification_summary``.

    >>> run(F.precision([[1.0, 0], [0, 1], [0, 1]], [0, 0, 1])[0])
    [1.0, 0.5]
    """
    return classification_summary(y, t, label_num, 1, ignore_label)[::3]


def recall(y: Operand, t: Operand, label_num: int | None = None, ignore_label: int = -1) -> tuple[Tensor, ...]:
    """The recall and the support of ``classification_summary``.

    >>> run(F.recall([[1.0, 0], [0, 1], [0, 1]], [0, 0, 1])[0])
    [0.5, 1.0]
    """
    return classification_summary(y, t, label_num, 1, ignore_label)[1::2]


def f1_score(y: Operand, t: Operand, label_num: int | None = None, ignore_label: int = -1) -> tuple[Tensor, ...]:
    """The F1 score and the support of ``classification_summary``.

    >>> run(F.f1_score([[1.0, 0], [0, 1], [0, 1]], [0, 0, 1])[0])
    [0.667, 0.667]
    """
    return classification_summary(y, t, label_num, 1, ignore_label)[2:]


def r2_score(pred: Operand, true: Operand, sample_weight: None = None, multioutput: str = "uniform_average") -> Tensor:
    """The coefficient of determination over axis 0: the mean of all columns', or with ``"raw_values"`` each one's.

    >>> run(F.r2_score([1.0, 2.0, 4.0], [1.0, 2.0, 3.0]))
    0.5
    """
    if sample_weight is not None:
        raise ArgumentError("r2_score: got a sample_weight, expected None")

    def formula(pred: Tensor, true: Tensor) -> Tensor:
        if not pred.ndim:
            raise ShapeError("r2_score: got scalars, expected (n, ...)")
        error, spread = pred - expect(true, pred.shape, "r2_score: true"), true - reduction.mean(true, 0)
        total = reduction.sum(spread * spread, 0)
        is_flat = apply("equal", total, 0)
        scores = StopGradient()(where(is_flat, 0, 1 - reduction.sum(error * error, 0) / where(is_flat, 1, total)))
        is_raw = choice("r2_score", "multioutput", multioutput, ("uniform_average", "raw_values")) == "raw_values"
        return scores if is_raw else reduction.mean(scores)

    return widened("r2_score", formula, pred, true)
