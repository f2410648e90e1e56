"""LSTM, GRU and RNN. Tracing would unroll them and fix their length, so an operator of our own stands in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

import staticgraph.functions as F
from staticgraph.importers.torch.operators.table import Call, converts
from staticgraph.ir.tensor import Tensor

CELLS: dict[Any, str] = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
_LAYERS: dict[str, Callable[..., Any]] = {
    "lstm": F.lstm_sequence,
    "gru": F.gru_sequence,
    "tanh": F.rnn_sequence,
    "relu": functools.partial(F.rnn_sequence, nonlinearity="relu"),
}


def _in_pytorch(
    x: torch.Tensor, state: list[torch.Tensor], weights: Any, cell: str, directions: int, dropout: float
) -> list[torch.Tensor]:
    """Of fakes it gives only the shapes. They depend on every operand, so that autograd finds the same leaves."""
    if not is_fake(x):
        layer = next(function for function, name in CELLS.items() if name == cell)
        count = len(state[0])
        options = len(weights) > 2 * count, count // directions, dropout, True, directions == 2, True
        return list(layer(x, state if cell == "lstm" else state[0], weights, *options))
    total = sum(operand.sum() for operand in (x, *state, *weights))
    time_first = x.new_empty((x.shape[1], x.shape[0], directions * state[0].shape[2])) + total  # As PyTorch has it.
    return [time_first.transpose(0, 1), *(part + total for part in state)]


_LIBRARY = torch.library.Library("staticgraph", "FRAGMENT")
_LIBRARY.define(
    "recurrent(Tensor x, Tensor[] state, Tensor[] weights, str cell, int directions, float dropout) -> Tensor[]"
)
_LIBRARY.impl("recurrent", _in_pytorch, "CompositeImplicitAutograd")


def whole_layer(
    cell: str,
    x: torch.Tensor,
    first: Any,
    weights: Any,
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    state, options = list(first) if cell == "lstm" else [first], (cell, 1 + bidirectional, float(dropout * training))
    ys, *last = torch.ops.staticgraph.recurrent(x if batch_first else x.transpose(0, 1), state, list(weights), *options)
    return ys if batch_first else ys.transpose(0, 1), *last


def can_stay_whole(args: Sequence[Any]) -> bool:
    """For a call of one of ``CELLS`` with these fakes. Packed sequences and projections cannot."""
    is_packed = len(args) != 9 or not isinstance(args[3], bool)
    return not is_packed and (isinstance(args[1], torch.Tensor) or args[1][0].shape[2] == args[1][1].shape[2])


@converts("staticgraph.recurrent")
def _recurrent(
    call: Call,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    cell: str,
    directions: int,
    dropout: float,
) -> list[Tensor]:
    count, lasts = len(state[0]), []
    each = len(weights) // count
    for first in range(0, count, directions):
        x, outputs = F.dropout(x, dropout) if first and dropout else x, []
        for place in range(first, first + directions):
            start = tuple(part[place] for part in state)
            own = weights[place * each : (place + 1) * each]
            ys, last = _LAYERS[cell](x, *own, state=start if cell == "lstm" else start[0], reverse=place > first)
            outputs.append(ys)
            lasts.append(last if cell == "lstm" else (last,))
        x = F.concat(outputs, 2)
    return [x, *(F.stack(parts) for parts in zip(*lasts, strict=True))]
