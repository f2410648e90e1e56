"""Losses over all paths through a sequence: CTC and the linear-chain CRF.

A sequence is a tensor of ``(time, batch, ...)``, whose length may be a named size, or a list with a tensor for each
step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.functions import reduction, shapes
from staticgraph.functions.arrangement import pad_sequence, shrinking_lengths
from staticgraph.functions.checks import Operand, floats, integers, several, whole
from staticgraph.functions.control import scan
from staticgraph.functions.losses import reduced
from staticgraph.functions.products import weight
from staticgraph.functions.recurrent import running_rows
from staticgraph.ir.dtypes import BOOL, INT32, INT64
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import CheckIndex, Take, take_each
from staticgraph.ops.leaves import as_tensor, constant, positions
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import narrow, pad
from staticgraph.ops.softmax import LogSoftmax

__all__ = ["argmax_crf1d", "connectionist_temporal_classification", "crf1d"]

IMPOSSIBLE = -1e30  # As a logarithm. With -inf the gradients would be NaN.


def by_steps(name: str, given: Any, lengths: Operand | None = None) -> tuple[Tensor, Tensor | None]:
    """As ``(time, batch, ...)``, with the rows' lengths unless all run to the end. A list's batches may shrink."""
    if not isinstance(given, list | tuple):
        x = as_tensor(given, name)
    elif len({step.shape for step in several(name, given)}) == 1:
        x = shapes.stack(given)
    elif lengths is not None:
        raise ArgumentError(f"{name}: got lengths, and steps whose batches shrink; expected one or the other")
    else:
        steps = several(name, given)
        x, lengths = pad_sequence(steps), constant(np.array(shrinking_lengths(name, steps), INT64))
    return x, None if lengths is None else expect(integers(name, lengths, "lengths"), x.shape[1:2], f"{name}: lengths")


def _scores(name: str, given: Any, lengths: Operand | None) -> tuple[Tensor, Tensor]:
    """With zeros for what lies beyond a row's length; and where the rows run, as ``(time, batch, 1)``."""
    x, limits = by_steps(name, given, lengths)
    if floats(name, x).ndim != 3:
        raise ShapeError(f"{name}: got scores of shape {x.shape}, expected (time, batch, classes)")
    if limits is None:
        return x, full((*x.shape[:2], 1), True, BOOL)
    running = running_rows(limits, x.shape[0], f"{name}: length")
    return where(running, x, 0), running


def connectionist_temporal_classification(
    x: Sequence[Operand] | Operand,
    t: Operand,
    blank_symbol: int,
    input_length: Operand | None = None,
    label_length: Operand | None = None,
    reduce: str = "mean",
) -> Tensor:
    """The CTC loss of scores ``(time, batch, classes)``, before any softmax, for labels ``(batch, length)``.

    Labels that do not fit their row's steps give an infinite loss, and no gradient.

    >>> run(F.connectionist_temporal_classification(np.zeros((2, 1, 2)), [[1]], 0))
    0.288
    """
    name = "connectionist_temporal_classification"
    (scores, running), labels = _scores(name, x, input_length), integers(name, t, "labels")
    time, batch, classes = scores.shape
    labels = cast(expect(labels, (batch, *labels.shape[-1:]), f"{name}: t"), INT64)
    longest = labels.shape[1]
    counts = (
        full((batch,), 0, INT64) + longest if label_length is None else integers(name, label_length, "label_length")
    )
    counts = cast(
        CheckIndex(0, longest + 1, f"{name}: label_length")(expect(counts, (batch,), f"{name}: label_length")), INT64
    )
    blank = full(labels.shape, whole(name, "blank_symbol", blank_symbol), INT64)
    labels = where(positions(labels.shape, 1) < counts[:, None], labels, blank)
    shape = (batch, 2 * longest + 1)  # The states: the labels, with blanks around them.
    symbols = pad(reshape(shapes.stack([blank, labels], 2), (batch, 2 * longest)), (0, 0), shape, blank_symbol)
    symbols, states = CheckIndex(0, classes, f"{name}: label")(symbols), positions(shape, 1)

    def earlier(values: Tensor, by: int, fill: float) -> Tensor:
        return narrow(pad(values, (0, by), (batch, shape[1] + by), fill), 1, 0, shape[1])

    may_skip = apply("not_equal", symbols, earlier(symbols, 2, -1)) & apply("not_equal", symbols, blank_symbol)

    def step(alpha: Tensor, rows: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        ways = [alpha, earlier(alpha, 1, IMPOSSIBLE), where(may_skip, earlier(alpha, 2, IMPOSSIBLE), IMPOSSIBLE)]
        return where(
            rows[1], apply("maximum", reduction.logsumexp(shapes.stack(ways), 0) + rows[0], IMPOSSIBLE), alpha
        ), None

    emitted = take_each(LogSoftmax((2,))(widen(scores)), broadcast(symbols, (time, *shape)), 2)
    alpha, _ = scan(step, where(states > 0, IMPOSSIBLE, full(shape, 0, emitted.dtype)), (emitted, running))
    is_end = (states <= 2 * counts[:, None]) & (states >= 2 * counts[:, None] - 1)
    likelihood = reduction.logsumexp(where(is_end, alpha, IMPOSSIBLE), 1)
    return cast(reduced(name, where(likelihood < IMPOSSIBLE / 2, math.inf, -likelihood), reduce), scores.dtype)


def _transitions(name: str, cost: Operand, scores: Tensor) -> Tensor:
    return expect(weight(name, cost, scores), scores.shape[2:] * 2, f"{name}: for scores of shape {scores.shape}, cost")


def crf1d(cost: Operand, xs: Any, ys: Any, reduce: str = "mean", *, lengths: Operand | None = None) -> Tensor:
    """The negative log-likelihood of the labels ``ys`` under a linear-chain CRF.

    A path scores ``xs[t, y[t]] + cost[y[t - 1], y[t]]`` at each step. ``xs`` is ``(time, batch, classes)``.

    >>> run(F.crf1d(np.zeros((2, 2)), np.zeros((3, 1, 2)), np.zeros((3, 1), "int32")))
    2.079
    """
    name = "crf1d"
    given, running = _scores(name, xs, lengths)
    scores, cost, classes = widen(given), _transitions(name, cost, given), given.shape[2]
    labels = expect(integers(name, by_steps(name, ys)[0], "labels"), scores.shape[:2], f"{name}: ys")[..., None]
    labels = cast(CheckIndex(0, classes, f"{name}: label")(where(running, labels, 0)), INT64)

    def step(alpha: Tensor, rows: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        return where(rows[1], reduction.logsumexp(alpha[..., None] + cost, 1) + rows[0], alpha), None

    total = where(running[0, :, 0], reduction.logsumexp(scan(step, scores[0], (scores[1:], running[1:]))[0], 1), 0)
    moves = where(running[1:], Take()(reshape(cost, (cost.size,)), labels[:-1] * classes + labels[1:]), 0)
    own = reduction.sum(take_each(scores, labels, 2), (0, 2)) + reduction.sum(moves, (0, 2))
    return cast(reduced(name, total - own, reduce), given.dtype)


def argmax_crf1d(cost: Operand, xs: Any, *, lengths: Operand | None = None) -> tuple[Tensor, Any]:
    """The score of each row's best path under ``crf1d``, and its int32 labels in the form of ``xs``.

    Beyond a row's length the labels are -1.

    >>> [run(part) for part in F.argmax_crf1d([[0.0, -9], [0, 0]], np.array([[[1.0, 0]], [[0, 3]]]))]
    [[3.0], [[1], [1]]]
    """
    name = "argmax_crf1d"
    given, running = _scores(name, xs, lengths)
    scores, cost = widen(given), _transitions(name, cost, given)

    def forwards(alpha: Tensor, rows: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        ways = alpha[..., None] + cost
        source = where(rows[1], cast(reduction.argmax(ways, 1), INT64), positions(alpha.shape, 1))
        return where(rows[1], take_each(ways, source[:, None], 1)[:, 0] + rows[0], alpha), source

    def backwards(label: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        return take_each(sources, label, 1), label

    alpha, sources = scan(forwards, scores[0], (scores[1:], running[1:]))
    last = cast(reduction.argmax(alpha, 1), INT64)[:, None]
    first, later = scan(backwards, last, sources, reverse=True)
    path = expect(shapes.concat([first[None], later], 0), running.shape, f"{name}: the path")
    path, best = cast(where(running, path, -1)[..., 0], INT32), cast(take_each(alpha, last, 1)[:, 0], given.dtype)
    return best, steps_like(path, xs)


def steps_like(x: Tensor, given: Any) -> Any:
    """The inverse of ``by_steps``."""
    if not isinstance(given, list | tuple):
        return x
    return tuple(narrow(x[place], 0, 0, as_tensor(step, "a step").shape[0]) for place, step in enumerate(given))
