"""LSTM, GRU and RNN. Tracing would unroll them and fix their length, so an operator of our own stands in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import staticgraph.functions as F
from staticgraph.importers.torch.operators.table import Call, converts
from staticgraph.ir.tensor import Tensor

_CELLS: dict[Any, str] = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
_LAYERS: dict[str, Callable[..., Any]] = {
    "lstm": F.lstm_sequence,
    "gru": F.gru_sequence,
    "tanh": F.rnn_sequence,
    "relu": functools.partial(F.rnn_sequence, nonlinearity="relu"),
}


def _shapes(
    x: torch.Tensor, state: list[torch.Tensor], weights: Any, cell: str, directions: int, dropout: float
) -> Any:
    return [x.new_empty((*x.shape[:2], directions * state[0].shape[2])), *map(torch.empty_like, state)]


_LIBRARY = torch.library.Library("staticgraph", "FRAGMENT")
_LIBRARY.define(
    "recurrent(Tensor x, Tensor[] state, Tensor[] weights, str cell, int directions, float dropout) -> Tensor[]"
)
torch.library.register_fake("staticgraph::recurrent", _shapes, lib=_LIBRARY)


def keep_whole(function: Any, args: Sequence[Any]) -> tuple[torch.Tensor, ...] | None:
    """None for any other function, and for packed sequences and projections."""
    if not any(function is own for own in _CELLS) or len(args) != 9 or not isinstance(args[3], bool):
        return None
    x, state, weights, _, _, dropout, training, bidirectional, batch_first = args
    state = list(state) if function is torch.lstm else [state]
    if state[0].shape[2] != state[-1].shape[2]:
        return None
    options = _CELLS[function], 1 + bidirectional, float(dropout * training)
    ys, *last = torch.ops.staticgraph.recurrent(x if batch_first else x.transpose(0, 1), state, list(weights), *options)
    return ys if batch_first else ys.transpose(0, 1), *last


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
