"""RNN, GRU and LSTM, each direction as one scan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import staticgraph.functions as F
from staticgraph.errors import FormatError, ShapeError
from staticgraph.functions.recurrent import recur, running_rows
from staticgraph.importers.onnx.call import Call, Converter, counted
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import where
from staticgraph.ops.shaping import move_axis
from staticgraph.ops.slicing import split

Activation = Callable[[Tensor], Tensor]

# Each with the defaults of the alpha and beta that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "elu": (F.elu, (1,)),
    "hardsigmoid": (F.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "relu": (F.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * F.tanh(x * beta), (1, 1)),
    "sigmoid": (F.sigmoid, ()),
    "softplus": (F.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "tanh": (F.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: where(x > alpha, x, 0), (1,)),
}


@dataclass(frozen=True)
class Cell:
    """One direction of a layer. A step takes the input's share of the gates, and the states."""

    call: Call
    weights: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]

    def gate(self, activation: int, x: Tensor) -> Tensor:
        limit = self.call.get("clip")
        return self.activations[activation](x if limit is None else F.clip(x, -limit, limit))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.gate(0, x + F.linear(h, self.weights, self.bias))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        width = h.shape[1]
        weights, biases = (split(value, 0, (2 * width, width)) for value in (self.weights, self.bias))
        gates, candidate = split(x, 1, (2 * width, width))
        update, reset = split(self.gate(0, gates + F.linear(h, weights[0], biases[0])), 1, (width, width))
        if self.call["linear_before_reset"]:
            carried = reset * F.linear(h, weights[1], biases[1])
        else:
            carried = F.linear(reset * h, weights[1], biases[1])
        return [(1 - update) * self.gate(1, candidate + carried) + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        width = h.shape[1]
        *gates, candidate = split(x + F.linear(h, self.weights, self.bias), 1, [width] * 4)
        peeps = None if self.peepholes is None else split(self.peepholes, 0, [width] * 3)

        def opened(place: int, memory: Tensor) -> Tensor:
            return self.gate(0, gates[place] if peeps is None else gates[place] + peeps[place] * memory)

        inflow = opened(0, c)
        c = (1 - inflow if self.call["input_forget"] else opened(2, c)) * c + inflow * self.gate(1, candidate)
        return [opened(1, c) * self.activations[2](c), c]


def _activations(call: Call, defaults: Sequence[str], directions: int) -> list[Activation]:
    count = len(defaults) * directions
    names = counted("activations", (call.get("activations") or list(defaults) * directions)[:count], count)
    settings = iter(call.get("activation_alpha", ())), iter(call.get("activation_beta", ()))

    def bound(name: str) -> Activation:
        if name.lower() not in ACTIVATIONS:
            raise FormatError(f"got the activation {name!r}, expected one of {', '.join(ACTIVATIONS)}")
        function, usual = ACTIVATIONS[name.lower()]
        values = [next(given, default) for given, default in zip(settings, usual, strict=False)]
        return lambda x: function(x, *values)

    return list(map(bound, names))


def _layer(step: Callable[..., list[Tensor]], gates: int, states: int, defaults: Sequence[str]) -> Converter:
    def convert(call: Call, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None) -> list[Tensor]:
        b, lengths, *starts, peepholes = (*optional, None, None, None, None, None)[:5]
        direction = call.choice("direction", ("forward", "reverse", "bidirectional"))
        backwards = (False, True) if direction == "bidirectional" else (direction == "reverse",)
        if x.ndim != 3 or r.ndim != 3 or 0 in x.shape[:2]:
            raise ShapeError(f"got X of {x.shape} and R of {r.shape}, expected three axes on each, and some steps")
        batch_first, count, width = call.get("layout", 0), len(backwards), r.shape[2]
        wide = move_axis(widen(x), int(bool(batch_first)), 0)
        steps, batch = wide.shape[0], wide.shape[1]

        def operand(name: str, value: Tensor | None, *shape: Dim) -> Tensor:
            sizes = (count, *shape)
            return full(sizes, 0, wide.dtype) if value is None else widen(expect(value, sizes, name))

        w, r = operand("W", w, gates * width, wide.shape[2]), operand("R", r, gates * width, width)
        biases = split(operand("B", b, 2 * gates * width), 1, [gates * width] * 2)
        starts = [move_axis(start, 1, 0) if start is not None and batch_first else start for start in starts]
        initial = [operand("an initial state", start, batch, width) for start in starts[:states]]
        running = (
            None
            if lengths is None
            else running_rows(expect(lengths, (batch,), "sequence_lens"), steps, "sequence length")
        )
        wide = wide if running is None else where(running, wide, 0)
        activations, each = _activations(call, defaults, count), len(defaults)
        outputs, finals = [], []
        for side, backward in enumerate(backwards):
            peeps = None if peepholes is None else operand("P", peepholes, 3 * width)[side]
            cell = Cell(call, r[side], biases[1][side], peeps, activations[side * each : (side + 1) * each])
            inflow = F.linear(wide, w[side], biases[0][side], n_batch_axes=2)
            first = tuple(start[side] for start in initial)
            hidden, *carried = recur(functools.partial(step, cell), inflow, first, running, backward)
            outputs.append(hidden)
            finals.append(carried)
        y, lasts = F.stack(outputs, 1), [F.stack(sides, int(bool(batch_first))) for sides in zip(*finals, strict=True)]
        return [cast(result, x.dtype) for result in (move_axis(y, 2, 0) if batch_first else y, *lasts)]

    return convert


CONVERTERS: dict[str, Converter] = {
    "GRU": _layer(Cell.gru, 3, 1, ("Sigmoid", "Tanh")),
    "LSTM": _layer(Cell.lstm, 4, 2, ("Sigmoid", "Tanh", "Tanh")),
    "RNN": _layer(Cell.rnn, 1, 1, ("Tanh",)),
}
