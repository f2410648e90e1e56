"""Single steps of recurrent layers, for the body of an ``sg.scan``; and the CRF. The weights are named as Chainer's."""

from __future__ import annotations

from typing import Any

import staticgraph.functions as F
from staticgraph.functions.checks import Operand, floats
from staticgraph.ir.tensor import Tensor
from staticgraph.nn.dense import Linear
from staticgraph.nn.module import Module
from staticgraph.nn.weights import make_bias, make_weight
from staticgraph.ops.broadcast import full


class StatelessLSTM(Module):
    """``cell(c, h, x)`` returns the next ``(c, h)``, by ``F.lstm``. A state of ``None`` is zeros."""

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        lateral_init: Any = None,
        upward_init: Any = None,
        bias_init: Any = None,
        forget_bias_init: Any = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        in_size, self.state_size = (None, in_size or 0) if out_size is None else (in_size, out_size)
        size = self.state_size

        def each_gate(initial: Any) -> Any:
            def fill(array: Any) -> None:
                for gate in range(4):
                    array[gate::4] = make_weight(self, (size, array.shape[1]), initial, dtype).value

            return fill

        def biases(array: Any) -> None:
            for gate, initial in enumerate(
                (bias_init, bias_init, 1 if forget_bias_init is None else forget_bias_init, bias_init)
            ):
                array[gate::4] = make_bias(self, (size,), initial, dtype).value

        self.upward = Linear(in_size, 4 * size, False, each_gate(upward_init), biases, dtype=dtype)
        self.lateral = Linear(size, 4 * size, True, each_gate(lateral_init), dtype=dtype)

    def forward(self, c: Operand | None, h: Operand | None, x: Operand) -> tuple[Tensor, Tensor]:
        gates = self.upward(x) if h is None else self.upward(x) + self.lateral(h)
        return F.lstm(full((gates.shape[0], self.state_size), 0, gates.dtype) if c is None else c, gates)


class StatelessGRU(Module):
    """``cell(h, x)`` returns the next h. Unlike in ``nn.GRU``, the reset gate scales h before its product."""

    def __init__(
        self,
        in_size: int | None,
        out_size: int,
        init: Any = None,
        inner_init: Any = None,
        bias_init: Any = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.W_r, self.W_z, self.W = (Linear(in_size, out_size, False, init, bias_init, dtype=dtype) for _ in range(3))
        self.U_r, self.U_z, self.U = (
            Linear(out_size, out_size, False, inner_init, bias_init, dtype=dtype) for _ in range(3)
        )

    def forward(self, h: Operand, x: Operand) -> Tensor:
        h = floats("StatelessGRU", h)
        reset, update = F.sigmoid(self.W_r(x) + self.U_r(h)), F.sigmoid(self.W_z(x) + self.U_z(h))
        return F.linear_interpolate(update, F.tanh(self.W(x) + self.U(reset * h)), h)


class StatelessMGU(Module):
    """The minimal gated unit. ``cell(h, x)`` returns the next h."""

    def __init__(self, n_inputs: int, n_units: int, *, dtype: Any = "float32") -> None:
        self.W_f, self.W_h = (Linear(n_inputs + n_units, n_units, dtype=dtype) for _ in range(2))

    def forward(self, h: Operand, x: Operand) -> Tensor:
        h = floats("StatelessMGU", h)
        gate = F.sigmoid(self.W_f(F.concat([h, x])))
        return F.linear_interpolate(gate, F.tanh(self.W_h(F.concat([gate * h, x]))), h)


class CRF1d(Module):
    """``F.crf1d`` with its ``cost``. With ``transpose``, the batch comes first, or is a list with the longest first."""

    def __init__(self, n_label: int, initial_cost: Any = None, *, dtype: Any = "float32") -> None:
        self.cost = make_bias(self, (n_label, n_label), initial_cost, dtype)

    def forward(
        self, xs: Any, ys: Any, reduce: str = "mean", transpose: bool = False, *, lengths: Operand | None = None
    ) -> Tensor:
        xs, ys = map(_turned, (xs, ys)) if transpose else (xs, ys)
        return F.crf1d(self.cost, xs, ys, reduce, lengths=lengths)

    def argmax(self, xs: Any, transpose: bool = False, *, lengths: Operand | None = None) -> tuple[Tensor, Any]:
        """The best path's score and labels, by ``F.argmax_crf1d``."""
        score, path = F.argmax_crf1d(self.cost, _turned(xs) if transpose else xs, lengths=lengths)
        return score, _turned(path) if transpose else path


def _turned(sequences: Any) -> Any:
    return F.transpose_sequence(sequences) if isinstance(sequences, list | tuple) else F.swapaxes(sequences, 0, 1)
