"""Losses on differences, margins and covariances."""

from __future__ import annotations

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.forms.arithmetic import root
from staticgraph.functions import reduction
from staticgraph.functions.checks import Operand, choice, floats, integers, number, widened, within
from staticgraph.functions.linalg import eye
from staticgraph.functions.losses import of_difference, reduced, scores_and_labels
from staticgraph.functions.products import matmul
from staticgraph.ir.sizes import larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import as_tensor, positions

__all__ = [
    "absolute_error",
    "contrastive",
    "cross_covariance",
    "decov",
    "discriminative_margin_based_clustering_loss",
    "hinge",
    "huber_loss",
    "mean_absolute_error",
    "squared_difference",
    "squared_error",
    "triplet",
]


def _matrix(name: str, x: Tensor) -> Tensor:
    if x.ndim != 2:
        raise ShapeError(f"{name}: got shape {x.shape}, expected (n, features)")
    return x


def squared_error(x0: Operand, x1: Operand) -> Tensor:
    """``(x0 - x1) ** 2`` for two tensors of one shape.

    >>> run(F.squared_error([1.0], [4.0]))
    [9.0]
    """
    return of_difference("squared_error", lambda error: error * error, x0, x1)


def squared_difference(x1: Operand, x2: Operand) -> Tensor:
    """The same as ``squared_error``.

    >>> run(F.squared_difference([1.0], [4.0]))
    [9.0]
    """
    return squared_error(x1, x2)


def absolute_error(x0: Operand, x1: Operand) -> Tensor:
    """``abs(x0 - x1)`` for two tensors of one shape.

    >>> run(F.absolute_error([1.0], [4.0]))
    [3.0]
    """
    return of_difference("absolute_error", abs, x0, x1)


def mean_absolute_error(x0: Operand, x1: Operand) -> Tensor:
    """The mean of ``absolute_error``, as a scalar.

    >>> run(F.mean_absolute_error([1.0, 2.0], [1.0, 5.0]))
    1.5
    """
    return of_difference("mean_absolute_error", lambda error: reduction.mean(abs(error)), x0, x1)


def huber_loss(x: Operand, t: Operand, delta: float, reduce: str = "sum_along_second_axis") -> Tensor:
    """Half the square of ``x - t`` up to ``delta``, and a line from there. ``reduce`` may be "no", "sum" or "mean".

    >>> run(F.huber_loss([0.5, 3.0], [0.0, 0.0], 1, reduce="no"))
    [0.125, 2.5]
    """
    name, edge = "huber_loss", within("huber_loss", "delta", delta, 0)
    choice(name, "reduce", reduce, ("sum_along_second_axis", "no", "sum", "mean"))

    def formula(error: Tensor) -> Tensor:
        near = apply("minimum", apply("maximum", error, -edge), edge)
        losses = near * (error - 0.5 * near)
        return reduction.sum(losses, 1) if reduce == "sum_along_second_axis" else reduced(name, losses, reduce)

    return of_difference(name, formula, x, t)


def hinge(x: Operand, t: Operand, norm: str = "L1", reduce: str = "mean") -> Tensor:
    """``relu(1 - x)`` at the label and ``relu(1 + x)`` elsewhere, squared with ``"L2"``, for x of ``(n, classes)``.

    ``"mean"`` divides the sum by n, and ``"no"`` keeps the shape of x.

    >>> run(F.hinge([[2.0, 0.5]], [0]))
    1.5
    """
    x, t = scores_and_labels("hinge", _matrix("hinge", floats("hinge", x)), t)
    is_label = apply("equal", CheckIndex(0, x.shape[1], "hinge: label")(t)[:, None], positions(x.shape, 1, t.dtype))
    losses = apply("relu", 1 + where(is_label, -widen(x), widen(x)))
    losses = losses * losses if choice("hinge", "norm", norm, ("L1", "L2")) == "L2" else losses
    is_mean = choice("hinge", "reduce", reduce, ("mean", "no")) == "mean"
    return cast(reduction.sum(losses) / x.shape[0] if is_mean else losses, x.dtype)


def contrastive(x0: Operand, x1: Operand, y: Operand, margin: float = 1, reduce: str = "mean") -> Tensor:
    """For pairs of rows at distance d: ``d ** 2 / 2`` where y is 1, and ``relu(margin - d) ** 2 / 2`` where it is 0.

    >>> run(F.contrastive([[0.0], [0.0]], [[2.0], [0.5]], [1, 0], reduce="no"))
    [2.0, 0.125]
    """
    name = "contrastive"

    def formula(gap: Tensor) -> Tensor:
        square = reduction.sum(_matrix(name, gap) * gap, 1)
        alike = cast(expect(as_tensor(y, name), square.shape, f"{name}: y"), gap.dtype)
        short = apply("relu", within(name, "margin", margin, 0) - root(square, 2))
        return reduced(name, 0.5 * (alike * square + (1 - alike) * short * short), reduce)

    return of_difference(name, formula, x0, x1)


def triplet(anchor: Operand, positive: Operand, negative: Operand, margin: float = 0.2, reduce: str = "mean") -> Tensor:
    """``relu(|anchor - positive| ** 2 - |anchor - negative| ** 2 + margin)`` for each row.

    >>> run(F.triplet([[0.0]], [[2.0]], [[1.0]]))
    3.2
    """

    def formula(anchor: Tensor, *others: Tensor) -> Tensor:
        near, far = (squared_error(_matrix("triplet", anchor), other) for other in others)
        return reduced(
            "triplet", apply("relu", reduction.sum(near - far, 1) + within("triplet", "margin", margin, 0)), reduce
        )

    return widened("triplet", formula, anchor, positive, negative)


def _covariance(name: str, y: Tensor, z: Tensor) -> Tensor:
    y, z = (x - reduction.mean(_matrix(name, x), 0) for x in (y, z))
    return matmul(y, z, transa=True) / y.shape[0]


def _half_squared_sum(name: str, x: Tensor, reduce: str) -> Tensor:
    return x if choice(name, "reduce", reduce, ("half_squared_sum", "no")) == "no" else 0.5 * reduction.sum(x * x)


def cross_covariance(y: Operand, z: Operand, reduce: str = "half_squared_sum") -> Tensor:
    """Half the sum of the squared covariances between the columns of y and z, or with ``"no"`` their matrix.

    >>> run(F.cross_covariance([[0.0], [2.0]], [[0.0], [4.0]], "no"))
    [[2.0]]
    """
    name = "cross_covariance"
    return widened(name, lambda y, z: _half_squared_sum(name, _covariance(name, y, z), reduce), y, z)


def decov(h: Operand, reduce: str = "half_squared_sum") -> Tensor:
    """``cross_covariance`` of h with itself, with zeros on the diagonal.

    >>> run(F.decov([[0.0, 0.0], [2.0, 4.0]]))
    4.0
    """

    def formula(h: Tensor) -> Tensor:
        return _half_squared_sum("decov", _covariance("decov", h, h) * (1 - eye(h.shape[1], h.dtype)), reduce)

    return widened("decov", formula, h)


def discriminative_margin_based_clustering_loss(
    embeddings: Operand,
    labels: Operand,
    delta_v: float,
    delta_d: float,
    max_embedding_dim: int,
    norm: int = 1,
    alpha: float = 1.0,
    beta: float = 1.0,
    gamma: float = 0.001,
) -> tuple[Tensor, Tensor, Tensor]:
    """Three scalars, which pull each instance's pixels to its centre, push centres apart, and pull them to zero.

    ``embeddings`` is ``(n, max_embedding_dim, h, w)``. ``labels`` is ``(n, h, w)``, and counts instances from 1.

    >>> [run(y) for y in F.discriminative_margin_based_clustering_loss([[[[0.0, 4.0]]]], [[[1, 1]]], 1, 1, 1)]
    [1.0, 0.0, 0.002]
    """
    name = "discriminative_margin_based_clustering_loss"
    x, t = floats(name, embeddings), integers(name, labels, "labels")
    if t.ndim != 3:
        raise ShapeError(f"{name}: got labels of shape {t.shape}, expected (n, h, w)")
    if norm not in (1, 2):
        raise ArgumentError(f"{name}: got norm={norm!r}, expected 1 or 2")
    count, batch = max_embedding_dim, t.shape[0]
    pixels = widen(expect(x, (batch, count, *t.shape[1:]), f"{name}: embeddings"))
    members = cast(apply("equal", t, positions((count, *t.shape), 0, t.dtype) + 1), pixels.dtype)
    sizes = reduction.sum(members, (2, 3))
    centres = einsum(members, "knhw", pixels, "nchw", "knc") / apply("maximum", sizes, 1)[..., None]
    strays = apply("relu", reduction.norm((centres[..., None, None] - pixels) * members[:, :, None], norm, 2) - delta_v)
    pull = reduction.mean(reduction.sum(strays * strays, (1, 2, 3)) / apply("maximum", reduction.sum(sizes, 1), 1))
    crowding = apply("relu", 2 * delta_d - reduction.norm(centres[:, None] - centres, norm, 3))
    push = reduction.sum(crowding * crowding * (1 - eye(count, pixels.dtype))[..., None]) / larger(
        count * (count - 1) * batch, 1
    )
    size = reduction.mean(reduction.norm(centres, norm, (1, 2))) / batch
    first, second, third = (
        cast(y * number(name, "a weight", w), x.dtype) for y, w in ((pull, alpha), (push, beta), (size, gamma))
    )
    return first, second, third
