"""Chainer's recurrent functions: single steps, and the ``n_step`` family on lists of steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.errors import ShapeError
from staticgraph.functions import shapes
from staticgraph.functions.activation import dropout
from staticgraph.functions.alignment import by_steps, steps_like
from staticgraph.functions.checks import Operand, at_least, floats, share
from staticgraph.functions.recurrent import gru_sequence, lstm_sequence, rnn_sequence
from staticgraph.ir.sizes import below
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import apply, same_dtype
from staticgraph.ops.shaping import move_axis, reshape, resized
from staticgraph.ops.slicing import Concat, split

__all__ = [
    "lstm",
    "n_step_bigru",
    "n_step_bilstm",
    "n_step_birnn",
    "n_step_gru",
    "n_step_lstm",
    "n_step_rnn",
    "slstm",
    "tree_lstm",
]

Weights = Sequence[Sequence[Operand]]
_sigmoid, _tanh = (functools.partial(apply, name) for name in ("sigmoid", "tanh"))


def _gates(name: str, x: Tensor, cell: Tensor, count: int, interleaved: bool = True) -> list[Tensor]:
    if cell.ndim < 2:
        raise ShapeError(f"{name}: got a cell of shape {cell.shape}, expected (batch, units, ...)")
    batch, units, *rest = cell.shape
    x = widen(expect(x, (batch, count * units, *rest), f"{name}: for a cell of shape {cell.shape}, x"))
    return (
        list(move_axis(reshape(x, (batch, units, count, *rest)), 2, 0)) if interleaved else split(x, 1, [units] * count)
    )


def _cell_and_output(c: Tensor, gate: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    return cast(c, like.dtype), cast(_sigmoid(gate) * _tanh(c), like.dtype)


def lstm(c_prev: Operand, x: Operand) -> tuple[Tensor, Tensor]:
    """One step of an LSTM. Returns ``(c, h)``.

    For a cell of ``(batch, units)``, x is ``(batch, 4 * units)``, with each unit's new value and its input, forget and
    output gates side by side. If x has fewer rows, the other cells stay as they are.

    >>> [run(y) for y in F.lstm([[2.0]], [[0.0, 0.0, 0.0, 0.0]])]
    [[[1.0]], [[0.381]]]
    """
    old, x = same_dtype("lstm", (c_prev, x))
    resting = []
    if old.ndim and x.ndim and below(x.shape[0], old.shape[0]):
        old, *resting = split(old, 0, [x.shape[0], old.shape[0] - x.shape[0]])
    new, inflow, forget, output = _gates("lstm", x, old, 4)
    c, h = _cell_and_output(_tanh(new) * _sigmoid(inflow) + _sigmoid(forget) * widen(old), output, x)
    return Concat(0)(c, *resting), h


def slstm(c_prev1: Operand, c_prev2: Operand, x1: Operand, x2: Operand) -> tuple[Tensor, Tensor]:
    """``lstm`` for a node with two children, whose cells and output gates add up. Returns ``(c, h)``.

    >>> run(F.slstm([[2.0]], [[4.0]], [[0.0] * 4], [[0.0] * 4])[0])
    [[3.0]]
    """
    c1, c2, x1, x2 = same_dtype("slstm", (c_prev1, c_prev2, x1, x2))
    cells, outputs = [], []
    for old, x in ((c1, x1), (expect(c2, c1.shape, "slstm: c_prev2"), x2)):
        new, inflow, forget, output = _gates("slstm", x, old, 4)
        cells.append(_tanh(new) * _sigmoid(inflow) + _sigmoid(forget) * widen(old))
        outputs.append(output)
    return _cell_and_output(cells[0] + cells[1], outputs[0] + outputs[1], c1)


def tree_lstm(*inputs: Operand) -> tuple[Tensor, Tensor]:
    """One node of a tree LSTM, from its children's cells and then x. Returns ``(c, h)``.

    x holds, one after another, the new values, the input and output gates, and a forget gate for each child.

    >>> run(F.tree_lstm([[2.0]], [[4.0]], [[0.0] * 5])[0])
    [[3.0]]
    """
    if len(inputs) < 2:
        raise ShapeError(f"tree_lstm: got {len(inputs)} operands, expected at least one cell, and x")
    *cells, x = same_dtype("tree_lstm", inputs)
    new, inflow, output, *forgets = _gates("tree_lstm", x, cells[0], 3 + len(cells), interleaved=False)
    kept = (
        _sigmoid(gate) * widen(expect(c, new.shape, "tree_lstm: a cell"))
        for gate, c in zip(forgets, cells, strict=True)
    )
    return _cell_and_output(sum(kept, _tanh(new) * _sigmoid(inflow)), output, x)


def _n_step(
    name: str,
    layer: Callable[..., Any],
    gates: int,
    n_layers: int,
    ratio: float,
    starts: Sequence[Operand],
    ws: Weights,
    bs: Weights,
    xs: Any,
    train: bool,
) -> tuple[Any, ...]:
    directions = 2 if name.startswith("n_step_bi") else 1
    count, ratio = at_least(name, "n_layers", n_layers, 1) * directions, share(name, "dropout_ratio", ratio)
    if [len(own) for own in (*ws, *bs)] != [2 * gates] * (2 * count) or len(ws) != count:
        raise ShapeError(f"{name}: expected {count} lists of {2 * gates} in both ws and bs")
    steps, lengths = by_steps(name, xs)
    x, lasts = move_axis(steps, 0, 1), []
    firsts = [
        expect(state, resized(state.shape, 0, count), f"{name}: a state") for state in (floats(name, x) for x in starts)
    ]
    for depth in range(0, count, directions):
        sides = []
        for place in range(depth, depth + directions):
            weights = [shapes.concat(part, 0) for own in (ws[place], bs[place]) for part in (own[:gates], own[gates:])]
            state = [first[place] for first in firsts] if len(firsts) > 1 else firsts[0][place]
            inflow = dropout(x, ratio) if depth and train else x
            ys, last = layer(inflow, *weights, state=state, lengths=lengths, reverse=place > depth)
            sides.append(ys)
            lasts.append(last if len(firsts) > 1 else [last])
        x = Concat(2)(*sides)
    return *map(shapes.stack, zip(*lasts, strict=True)), steps_like(move_axis(x, 1, 0), xs)


def n_step_lstm(
    n_layers: int,
    dropout_ratio: float,
    hx: Operand,
    cx: Operand,
    ws: Weights,
    bs: Weights,
    xs: Any,
    *,
    train: bool = True,
) -> tuple[Any, ...]:
    """Stacked ``lstm_sequence`` with Chainer's arguments. Returns ``(hy, cy, ys)``.

    ``xs`` is ``(time, batch, in)``, or a list of steps whose batches may shrink. The states are ``(layers, batch, n)``.
    ``ws`` and ``bs`` hold for each layer the input, forget, cell and output gates' of x, and then those of h.

    >>> state, ws, bs = np.zeros((1, 2, 3)), [[np.ones((3, 3))] * 8], [[np.ones(3)] * 8]
    >>> [y.shape for y in F.n_step_lstm(1, 0, state, state, ws, bs, [np.ones((2, 3)), np.ones((1, 3))])[2]]
    [(2, 3), (1, 3)]
    """
    return _n_step("n_step_lstm", lstm_sequence, 4, n_layers, dropout_ratio, (hx, cx), ws, bs, xs, train)


def n_step_bilstm(
    n_layers: int,
    dropout_ratio: float,
    hx: Operand,
    cx: Operand,
    ws: Weights,
    bs: Weights,
    xs: Any,
    *,
    train: bool = True,
) -> tuple[Any, ...]:
    """``n_step_lstm`` in both directions, which alternate in the states and the weights.

    >>> state, ws, bs = np.zeros((2, 1, 3)), [[np.ones((3, 3))] * 8] * 2, [[np.ones(3)] * 8] * 2
    >>> F.n_step_bilstm(1, 0, state, state, ws, bs, np.ones((5, 1, 3)))[2].shape
    (5, 1, 6)
    """
    return _n_step("n_step_bilstm", lstm_sequence, 4, n_layers, dropout_ratio, (hx, cx), ws, bs, xs, train)


def n_step_gru(
    n_layers: int, dropout_ratio: float, hx: Operand, ws: Weights, bs: Weights, xs: Any, *, train: bool = True
) -> tuple[Any, ...]:
    """Stacked ``gru_sequence``, like ``n_step_lstm`` with the gates reset, update and new. Returns ``(hy, ys)``.

    >>> ws, bs = [[np.ones((3, 3))] * 6], [[np.ones(3)] * 6]
    >>> F.n_step_gru(1, 0, np.zeros((1, 1, 3)), ws, bs, np.ones((5, 1, 3)))[1].shape
    (5, 1, 3)
    """
    return _n_step("n_step_gru", gru_sequence, 3, n_layers, dropout_ratio, (hx,), ws, bs, xs, train)


def n_step_bigru(
    n_layers: int, dropout_ratio: float, hx: Operand, ws: Weights, bs: Weights, xs: Any, *, train: bool = True
) -> tuple[Any, ...]:
    """``n_step_gru`` in both directions.

    >>> ws, bs = [[np.ones((3, 3))] * 6] * 2, [[np.ones(3)] * 6] * 2
    >>> F.n_step_bigru(1, 0, np.zeros((2, 1, 3)), ws, bs, np.ones((5, 1, 3)))[1].shape
    (5, 1, 6)
    """
    return _n_step("n_step_bigru", gru_sequence, 3, n_layers, dropout_ratio, (hx,), ws, bs, xs, train)


def n_step_rnn(
    n_layers: int,
    dropout_ratio: float,
    hx: Operand,
    ws: Weights,
    bs: Weights,
    xs: Any,
    activation: str = "tanh",
    *,
    train: bool = True,
) -> tuple[Any, ...]:
    """Stacked ``rnn_sequence``, like ``n_step_lstm`` with one gate. Returns ``(hy, ys)``.

    >>> run(F.n_step_rnn(1, 0, [[[0.0]]], [[[[1.0]], [[10.0]]]], [[[0.0], [0.0]]], [[[1.0]], [[2.0]]], "relu")[0])
    [[[12.0]]]
    """
    layer = functools.partial(rnn_sequence, nonlinearity=activation)
    return _n_step("n_step_rnn", layer, 1, n_layers, dropout_ratio, (hx,), ws, bs, xs, train)


def n_step_birnn(
    n_layers: int,
    dropout_ratio: float,
    hx: Operand,
    ws: Weights,
    bs: Weights,
    xs: Any,
    activation: str = "tanh",
    *,
    train: bool = True,
) -> tuple[Any, ...]:
    """``n_step_rnn`` in both directions.

    >>> ws, bs = [[np.ones((3, 3))] * 2] * 2, [[np.ones(3)] * 2] * 2
    >>> F.n_step_birnn(1, 0, np.zeros((2, 1, 3)), ws, bs, np.ones((5, 1, 3)))[1].shape
    (5, 1, 6)
    """
    layer = functools.partial(rnn_sequence, nonlinearity=activation)
    return _n_step("n_step_birnn", layer, 1, n_layers, dropout_ratio, (hx,), ws, bs, xs, train)
