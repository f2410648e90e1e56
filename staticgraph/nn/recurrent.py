"""Stacks of recurrent layers on ``(batch, time, features)``, with PyTorch's weights and their names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import staticgraph.functions as F
from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.functions.checks import Operand, floats, share, whole
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.nn.module import Module
from staticgraph.nn.weights import make_weight
from staticgraph.ops.cast import expect
from staticgraph.ops.leaves import as_tensor
from staticgraph.ops.random import generator

WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Stack(Module):
    gates: ClassVar[int]
    state_parts: ClassVar[int] = 1

    def __init__(
        self,
        in_size: int | None,
        out_size: int,
        n_layers: int = 1,
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
        nobias: bool = False,
        dtype: Any = "float32",
    ) -> None:
        where = type(self).__name__
        if whole(where, "out_size", out_size) < 1 or whole(where, "n_layers", n_layers) < 1:
            raise ShapeError(f"{where}: got out_size={out_size} and n_layers={n_layers}, expected at least 1 of each")
        share(where, "dropout", dropout)
        self.out_size, self.n_layers, self.bidirectional = int(out_size), int(n_layers), bool(bidirectional)
        self.dropout, self.nobias, self.dtype = dropout, nobias, dtype
        if in_size is not None:
            self._build(in_size)

    @property
    def built(self) -> bool:
        return "weight_ih_l0" in vars(self)

    def _suffixes(self, layer: int) -> list[str]:
        """One for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _build(self, in_size: Dim) -> None:
        rows, bound = self.gates * self.out_size, self.out_size**-0.5

        def uniform(array: Any) -> Any:
            return generator().uniform(-bound, bound, array.shape)

        for layer in range(self.n_layers):
            shapes = [(rows, in_size), (rows, self.out_size)] + [(rows,)] * (0 if self.nobias else 2)
            for suffix in self._suffixes(layer):
                for name, shape in zip(WEIGHTS, shapes, strict=False):
                    setattr(self, name + suffix, make_weight(self, shape, uniform, self.dtype))
            in_size = self.out_size * (1 + self.bidirectional)

    def _build_from(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        match shapes.get("weight_ih_l0"):
            case (_, in_size):
                self._build(in_size)

    def _direction(
        self, x: Tensor, weights: list[Any], state: Any, **options: Any
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        raise NotImplementedError

    def _first_states(self, state: Any, x: Tensor) -> list[tuple[Tensor, ...] | None]:
        """One for each layer and direction."""
        where, count = type(self).__name__, self.n_layers * (1 + self.bidirectional)
        if state is None:
            return [None] * count
        if self.state_parts > 1 and (not isinstance(state, tuple | list) or len(state) != self.state_parts):
            raise DTypeError(f"{where}: got {type(state).__name__} as state, expected the pair (h, c)")
        shape = (count, x.shape[0], self.out_size)
        given = state if self.state_parts > 1 else [state]
        parts = [expect(as_tensor(part, where, x.dtype), shape, f"{where}: the state") for part in given]
        return [tuple(part[place] for part in parts) for place in range(count)]

    def forward(self, x: Operand, state: Any = None, lengths: Operand | None = None) -> tuple[Tensor, Any]:
        x = floats(type(self).__name__, x)
        if x.ndim != 3:
            raise ShapeError(f"{type(self).__name__}: got x of shape {x.shape}, expected (batch, time, features)")
        if not self.built:
            self._build(x.shape[2])
        firsts, lasts = iter(self._first_states(state, x)), []
        for layer in range(self.n_layers):
            if layer and self.dropout and self.training:
                x = F.dropout(x, self.dropout)
            sides = []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                weights = [getattr(self, name + suffix, None) for name in WEIGHTS]
                ys, last = self._direction(x, weights, next(firsts), lengths=lengths, reverse=bool(reverse))
                sides.append(ys)
                lasts.append(last)
            x = F.concat(sides, 2) if self.bidirectional else sides[0]
        parts = tuple(F.stack(part) for part in zip(*lasts, strict=True))
        return x, parts if self.state_parts > 1 else parts[0]


class LSTM(_Stack):
    """``F.lstm_sequence``, stacked. ``layer(x, state=None, lengths=None)`` returns ``(ys, (h, c))``.

    ``h`` and ``c`` are ``(layers * directions, batch, out_size)``. Dropout acts between layers, in training.

    ``x`` is ``(batch, time, in_size)``, and ``ys`` is ``(batch, time, directions * out_size)``. The state is zeros by
    default. ``lengths`` is ``(batch,)``, with integers from 0 to ``time``. A row then stops at its own length, where
    the reverse direction starts. Its later outputs are zero, and its padding reaches no value or gradient.

    The weights have PyTorch's names, shapes, order of gates and initial distribution, so ``load_state_dict`` takes
    those of a PyTorch layer.
    """

    gates, state_parts = 4, 2

    def _direction(
        self, x: Tensor, weights: list[Any], state: Any, **options: Any
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        return F.lstm_sequence(x, *weights, state=state, **options)


class GRU(_Stack):
    """``F.gru_sequence``, stacked like ``LSTM``. Its state is ``h`` alone."""

    gates = 3

    def _direction(
        self, x: Tensor, weights: list[Any], state: Any, **options: Any
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        ys, h = F.gru_sequence(x, *weights, state=None if state is None else state[0], **options)
        return ys, (h,)


class RNN(_Stack):
    """``F.rnn_sequence``, stacked like ``GRU``. ``nonlinearity`` is ``"tanh"`` or ``"relu"``."""

    gates = 1

    def __init__(
        self, in_size: int | None, out_size: int, n_layers: int = 1, *, nonlinearity: str = "tanh", **options: Any
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ArgumentError(f"RNN: got nonlinearity={nonlinearity!r}, expected 'tanh' or 'relu'")
        self.nonlinearity = nonlinearity
        super().__init__(in_size, out_size, n_layers, **options)

    def _direction(
        self, x: Tensor, weights: list[Any], state: Any, **options: Any
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        first = None if state is None else state[0]
        ys, h = F.rnn_sequence(x, *weights, state=first, nonlinearity=self.nonlinearity, **options)
        return ys, (h,)
