"""Recurrent layers over ``(batch, time, features)``, with PyTorch's weights and order of gates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.functions.checks import Operand, floats, integers
from staticgraph.functions.control import scan
from staticgraph.functions.products import weight
from staticgraph.ir.sizes import Dim, Shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.leaves import Iota
from staticgraph.ops.recurrence import LayerResult
from staticgraph.ops.shaping import reshape, transpose
from staticgraph.ops.slicing import split

__all__ = ["gru_sequence", "lstm_sequence", "rnn_sequence"]

State = tuple[Tensor, ...]


def lstm_sequence(
    x: Operand,
    Wx: Operand,
    Wh: Operand,
    bx: Operand | None = None,
    bh: Operand | None = None,
    *,
    state: Sequence[Operand] | None = None,
    lengths: Operand | None = None,
    reverse: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """An LSTM over x of ``(batch, time, in)``. Returns ``(ys, (h, c))``: ``(batch, time, n)`` and twice ``(batch, n)``.

    ``Wx`` is ``(4n, in)``, ``Wh`` is ``(4n, n)`` and the biases are ``(4n,)``, for the gates input, forget, cell and
    output. ``state`` is ``(h, c)``, zeros by default. With ``lengths``, a row stops at its own length, where
    ``reverse`` starts: its later outputs are zero, and what its padding holds reaches no value or gradient.

    >>> ys, (h, c) = F.lstm_sequence(sg.input("x", ("batch", "time", 3)), np.ones((8, 3)), np.ones((8, 2)))
    >>> ys.shape, c.shape
    (('batch', 'time', 2), ('batch', 2))
    """
    if state is not None and (not isinstance(state, tuple | list) or len(state) != 2):
        raise DTypeError(f"lstm_sequence: got {type(state).__name__} as state, expected the pair (h, c)")
    ys, h, c = _sequence("lstm_sequence", "lstm", x, (Wx, Wh, bx, bh), state or (None, None), lengths, reverse)
    return ys, (h, c)


def gru_sequence(
    x: Operand,
    Wx: Operand,
    Wh: Operand,
    bx: Operand | None = None,
    bh: Operand | None = None,
    *,
    state: Operand | None = None,
    lengths: Operand | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """A GRU, with the arguments and shapes of ``lstm_sequence``. ``state`` is ``h``, and it returns ``(ys, h)``.

    The weights have ``3n`` rows, for the gates reset, update and new. The reset gate scales ``h @ Wh.T + bh``.

    >>> F.gru_sequence(sg.input("x", (5, "time", 3)), np.ones((6, 3)), np.ones((6, 2)))[0].shape
    (5, 'time', 2)
    """
    ys, h = _sequence("gru_sequence", "gru", x, (Wx, Wh, bx, bh), (state,), lengths, reverse)
    return ys, h


def rnn_sequence(
    x: Operand,
    Wx: Operand,
    Wh: Operand,
    bx: Operand | None = None,
    bh: Operand | None = None,
    *,
    state: Operand | None = None,
    lengths: Operand | None = None,
    reverse: bool = False,
    nonlinearity: str = "tanh",
) -> tuple[Tensor, Tensor]:
    """``h = tanh(x @ Wx.T + bx + h @ Wh.T + bh)``, or with ``"relu"``. Arguments and shapes are as in ``gru_sequence``.

    >>> run(F.rnn_sequence([[[1.0], [2.0]]], [[1.0]], [[10.0]], nonlinearity="relu")[0])
    [[[1.0], [12.0]]]
    """
    if nonlinearity not in ("tanh", "relu"):
        raise ArgumentError(f"rnn_sequence: got nonlinearity={nonlinearity!r}, expected 'tanh' or 'relu'")
    ys, h = _sequence("rnn_sequence", nonlinearity, x, (Wx, Wh, bx, bh), (state,), lengths, reverse)
    return ys, h


def _lstm_step(from_x: Tensor, from_h: Tensor, h: Tensor, c: Tensor) -> State:
    inflow, forget, new, output = split(from_h + from_x, 1, [h.shape[1]] * 4)
    c = apply("sigmoid", forget) * c + apply("sigmoid", inflow) * apply("tanh", new)
    return apply("sigmoid", output) * apply("tanh", c), c


def _gru_step(from_x: Tensor, from_h: Tensor, h: Tensor) -> State:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (split(v, 1, [h.shape[1]] * 3) for v in (from_x, from_h))
    new = apply("tanh", x_new + apply("sigmoid", x_reset + h_reset) * h_new)
    return (new + apply("sigmoid", x_update + h_update) * (h - new),)


class _Cell(NamedTuple):
    gates: int
    step: Callable[..., State]  # From the input's and the state's shares of the gates, and the state.
    adds_shares: bool = True  # It uses only their sum, so both biases can be added outside the loop.


_CELLS = {
    "lstm": _Cell(4, _lstm_step),
    "gru": _Cell(3, _gru_step, adds_shares=False),
    "tanh": _Cell(1, lambda from_x, from_h, h: (apply("tanh", from_h + from_x),)),
    "relu": _Cell(1, lambda from_x, from_h, h: (apply("relu", from_h + from_x),)),
}


def running_rows(lengths: Tensor, time: Dim, what: str) -> Tensor:
    """For each step, as ``(time, batch, 1)``, whether a row of that length takes part."""
    checked = CheckIndex(0, time + 1, what)(lengths)
    return Iota((time, 1, 1), lengths.dtype)() < reshape(checked, (1, lengths.shape[0], 1))


def recur(
    step: Callable[..., Sequence[Tensor]], inflow: Tensor, state: State, running: Tensor | None, reverse: bool
) -> State:
    """The first part of the state after each ``step(row of inflow, *state)``, and then the last state."""

    def body(old: State, rows: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
        new, runs = tuple(step(rows[0], *old)), rows[1]
        if runs is None:
            return new, new[0]
        return tuple(where(runs, *pair) for pair in zip(new, old, strict=True)), where(runs, new[0], 0)

    last, ys = scan(body, state, (inflow, running), reverse=reverse)
    return ys, *last


def _sequence(
    name: str, cell: str, given: Operand, weights: Sequence[Any], state: Sequence[Any], lengths: Any, reverse: bool
) -> list[Tensor]:
    x, (gates, step, adds_shares) = floats(name, given), _CELLS[cell]
    hidden = weight(name, weights[1], x)
    if x.ndim != 3 or hidden.ndim != 2:
        raise ShapeError(
            f"{name}: got x of {x.shape} and Wh of {hidden.shape}, expected (batch, time, in) and ({gates}n, n)"
        )
    (batch, time, features), width, steps = x.shape, hidden.shape[1], transpose(widen(x), (1, 0, 2))

    def operand(label: str, value: Any, shape: Shape) -> Tensor:
        what = f"{name}: for x of shape {x.shape} and {width} units, {label}"
        return full(shape, 0, steps.dtype) if value is None else expect(weight(name, value, x), shape, what)

    wx, wh = operand("Wx", weights[0], (gates * width, features)), operand("Wh", hidden, (gates * width, width))
    bx, bh = operand("bx", weights[2], (gates * width,)), operand("bh", weights[3], (gates * width,))
    start = tuple(operand("the state", value, (batch, width)) for value in state)
    running, limits = None, []
    if lengths is not None:
        limits = [expect(integers(name, lengths, "lengths"), (batch,), f"{name}: for x of shape {x.shape}, lengths")]
        running = running_rows(limits[0], time, f"{name}: length")
        steps = where(running, steps, 0)

    def one_step(from_x: Tensor, *old: Tensor) -> State:
        from_h = einsum(old[0], "bn", wh, "gn", "bg")
        return step(from_x, from_h if adds_shares else from_h + bh, *old)

    inflow = einsum(steps, "tbi", wx, "gi", "tbg") + (bx + bh if adds_shares else bx)
    results = recur(one_step, inflow, start, running, bool(reverse))
    layer = (steps, wx, wh, bx, bh, *start, *limits)
    ys, *last = (LayerResult(cell, bool(reverse), place)(value, *layer) for place, value in enumerate(results))
    return [cast(value, x.dtype) for value in (transpose(ys, (1, 0, 2)), *last)]
