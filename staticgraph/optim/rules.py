"""The update rules."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import ArgumentError
from staticgraph.functions.checks import within
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.optim.base import Optimizer, Updates
from staticgraph.runtime.state import Variable


class SGD(Optimizer):
    """``v = momentum * v + g + weight_decay * w``, then ``w -= lr * v``."""

    label = "sgd"

    def __init__(
        self,
        params: Iterable[Variable],
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        nesterov: bool = False,
        sparse: Iterable[Variable] = (),
    ) -> None:
        super().__init__(params, lr, sparse=sparse)
        self.momentum, self.nesterov = within("SGD", "momentum", momentum, 0), nesterov
        self.weight_decay = within("SGD", "weight_decay", weight_decay, 0)
        if nesterov and not momentum:
            raise ArgumentError("SGD: got nesterov=True and momentum=0, expected a momentum above 0")

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.weight_decay:
            g = g + w * self.weight_decay
        if self.momentum:
            velocity = self.slot(parameter, "v")
            updates[velocity] = velocity * self.momentum + g
            g = g + updates[velocity] * self.momentum if self.nesterov else updates[velocity]
        return w - lr * g


class Adam(Optimizer):
    """Adam as in the paper: ``eps`` is added after the bias correction."""

    label = "adam"

    def __init__(
        self,
        params: Iterable[Variable],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        super().__init__(params, lr, sparse=sparse)
        where = type(self).__name__
        self.betas = tuple(within(where, "betas", beta, 0) for beta in (betas if isinstance(betas, Iterable) else ()))
        if len(self.betas) != 2 or max(self.betas) >= 1:
            raise ArgumentError(f"{where}: got betas={betas}, expected two numbers below 1")
        self.eps, self.weight_decay = within(where, "eps", eps, 0), within(where, "weight_decay", weight_decay, 0)
        self._places = {parameter: place for place, parameter in enumerate(dict.fromkeys(self.params))}
        # Each parameter counts its own steps, so one that joins the training late gets its own bias correction.
        self._steps = self.slot(None, "t", INT64, (len(self._places),))

    def _begin(self, moving: Collection[Variable], updates: Updates) -> None:
        updates[self._steps] = self._steps + np.array([parameter in moving for parameter in self._places], INT64)

    def _decayed(self, w: Tensor, g: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        return w, g + w * self.weight_decay

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.weight_decay:
            w, g = self._decayed(w, g, lr)
        m, v, place = self.slot(parameter, "m"), self.slot(parameter, "v"), self._places[parameter]
        # The corrections of all parameters are one vector, which is computed once.
        t = F.maximum(cast(updates[self._steps], w.dtype), 1)
        first, second = self.betas
        updates[m] = m * first + g * (1 - first)
        updates[v] = v * second + g * g * (1 - second)
        denominator = F.sqrt(updates[v]) * F.rsqrt(_correction(second, t))[place] + self.eps
        return w - (lr / _correction(first, t))[place] * updates[m] / denominator


def _correction(beta: float, t: Tensor) -> Tensor:
    """``1 - beta**t``, in a form that does not cancel in float32 while t is small."""
    half = F.tanh(t * (-0.5 * math.log(max(beta, 1e-30))))
    return half * 2 / (half + 1)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    def __init__(
        self,
        params: Iterable[Variable],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, sparse=sparse)

    def _decayed(self, w: Tensor, g: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        return w * (1 - lr * self.weight_decay), g


class RMSprop(Optimizer):
    """Divides the gradient by the root of a moving average of its square."""

    label = "rmsprop"

    def __init__(
        self,
        params: Iterable[Variable],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        super().__init__(params, lr, sparse=sparse)
        self.alpha, self.eps = within("RMSprop", "alpha", alpha, 0, 1), within("RMSprop", "eps", eps, 0)
        self.weight_decay = within("RMSprop", "weight_decay", weight_decay, 0)
        self.momentum, self.centered = within("RMSprop", "momentum", momentum, 0), centered

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.weight_decay:
            g = g + w * self.weight_decay
        square = self.slot(parameter, "ms")
        spread = updates[square] = square * self.alpha + g * g * (1 - self.alpha)
        if self.centered:
            mean = self.slot(parameter, "mg")
            updates[mean] = mean * self.alpha + g * (1 - self.alpha)
            spread = spread - updates[mean] * updates[mean]
        direction = g / (F.sqrt(spread) + self.eps)
        if self.momentum:
            velocity = self.slot(parameter, "v")
            direction = updates[velocity] = velocity * self.momentum + direction
        return w - lr * direction


class Adagrad(Optimizer):
    """Divides the gradient by the root of the sum of all its squares so far."""

    label = "adagrad"

    def __init__(
        self,
        params: Iterable[Variable],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        super().__init__(params, lr, sparse=sparse)
        self.lr_decay, self.eps = within("Adagrad", "lr_decay", lr_decay, 0), within("Adagrad", "eps", eps, 0)
        self.weight_decay = within("Adagrad", "weight_decay", weight_decay, 0)
        self.initial_accumulator_value = within("Adagrad", "initial_accumulator_value", initial_accumulator_value, 0)

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.weight_decay:
            g = g + w * self.weight_decay
        if self.lr_decay:
            steps = self._zeros(parameter, "t", INT64, ())
            updates[steps], lr = steps + 1, lr / (1 + cast(steps, w.dtype) * self.lr_decay)
        squares = self.slot(parameter, "sum")
        updates[squares] = squares + g * g
        return w - lr * g / (F.sqrt(updates[squares] + self.initial_accumulator_value) + self.eps)
