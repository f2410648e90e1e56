"""The update rules."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import ArgumentError
from staticgraph.functions.checks import within
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.optim.base import Optimizer, Parameters, Updates
from staticgraph.runtime.state import Variable


def _not_negative(optimizer: Optimizer, options: dict[str, Any], *names: str) -> list[float]:
    return [within(type(optimizer).__name__, name, options[name], 0) for name in names]


class SGD(Optimizer):
    """``v = momentum * v + g + weight_decay * w``, then ``w -= lr * v``."""

    label = "sgd"

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        nesterov: bool = False,
        sparse: Iterable[Variable] = (),
    ) -> None:
        super().__init__(params, lr, sparse=sparse, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)

    def _configure(self, **options: Any) -> None:
        self.momentum, self.weight_decay = _not_negative(self, options, "momentum", "weight_decay")
        self.nesterov = options["nesterov"]
        if self.nesterov and not self.momentum:
            raise ArgumentError("SGD: got nesterov=True and momentum=0, expected a momentum above 0")

    @property
    def _rests_without_gradient(self) -> bool:
        return type(self) is SGD and not self.momentum and not self.weight_decay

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
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        super().__init__(params, lr, sparse=sparse, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        self._places = {parameter: place for place, parameter in enumerate(self.params)}
        # Each parameter counts its own steps, so one that joins the training late gets its own bias correction.
        self._steps = self.slot(None, "t", INT64, (len(self._places),))
        self._steps.entry_for_each = True

    def _configure(self, **options: Any) -> None:
        where, betas = type(self).__name__, options["betas"]
        self.betas = tuple(within(where, "betas", beta, 0) for beta in (betas if isinstance(betas, Iterable) else ()))
        if len(self.betas) != 2 or max(self.betas) >= 1:
            raise ArgumentError(f"{where}: got betas={betas}, expected two numbers below 1")
        self.eps, self.weight_decay = _not_negative(self, options, "eps", "weight_decay")
        self.amsgrad = bool(options["amsgrad"])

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
        square = updates[v] = v * second + g * g * (1 - second)
        if self.amsgrad:
            largest = self.slot(parameter, "v_max")
            square = updates[largest] = F.maximum(largest, square)
        denominator = F.sqrt(square) * F.rsqrt(_correction(second, t))[place] + self.eps
        return w - (lr / _correction(first, t))[place] * updates[m] / denominator


def _correction(beta: float, t: Tensor) -> Tensor:
    """``1 - beta**t``, in a form that does not cancel in float32 while t is small."""
    half = F.tanh(t * (-0.5 * math.log(max(beta, 1e-30))))
    return half * 2 / (half + 1)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, sparse=sparse)

    def _decayed(self, w: Tensor, g: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        return w * (1 - lr * self.weight_decay), g


class AMSGrad(Adam):
    """Adam that divides by the largest second moment so far."""

    def __init__(self, params: Parameters, *arguments: Any, **options: Any) -> None:
        options.setdefault("amsgrad", True)
        super().__init__(params, *arguments, **options)


class RMSprop(Optimizer):
    """Divides the gradient by the root of a moving average of its square."""

    label = "rmsprop"

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        options = {"alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum, "centered": centered}
        super().__init__(params, lr, sparse=sparse, **options)

    def _configure(self, **options: Any) -> None:
        self.alpha, self.centered = within("RMSprop", "alpha", options["alpha"], 0, 1), options["centered"]
        self.eps, self.weight_decay, self.momentum = _not_negative(self, options, "eps", "weight_decay", "momentum")

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.weight_decay:
            g = g + w * self.weight_decay
        square = self.slot(parameter, "ms")
        spread = updates[square] = square * self.alpha + g * g * (1 - self.alpha)
        if self.centered:
            mean = self.slot(parameter, "mg")
            updates[mean] = mean * self.alpha + g * (1 - self.alpha)
            # The difference is known only to within the rounding of its terms, and below that may be negative.
            spread = F.maximum(spread - updates[mean] * updates[mean], spread * float(np.finfo(w.dtype).eps))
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
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        options = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, lr, sparse=sparse, weight_decay=weight_decay, eps=eps, **options)

    def _configure(self, **options: Any) -> None:
        self.lr_decay, self.weight_decay, self.eps = _not_negative(self, options, "lr_decay", "weight_decay", "eps")
        (self.initial_accumulator_value,) = _not_negative(self, options, "initial_accumulator_value")

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.weight_decay:
            g = g + w * self.weight_decay
        if self.lr_decay:
            steps = self._zeros(parameter, "t", INT64, ())
            updates[steps], lr = steps + 1, lr / (1 + cast(steps, w.dtype) * self.lr_decay)
        squares = self.slot(parameter, "sum")
        updates[squares] = squares + g * g
        return w - lr * g / (F.sqrt(updates[squares] + self.initial_accumulator_value) + self.eps)


class Adadelta(Optimizer):
    """Scales the gradient by the ratio of the roots of two moving averages: of the steps' squares, and of its own."""

    label = "adadelta"

    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        super().__init__(params, lr, sparse=sparse, rho=rho, eps=eps, weight_decay=weight_decay)

    def _configure(self, **options: Any) -> None:
        self.rho = within("Adadelta", "rho", options["rho"], 0, 1)
        self.eps, self.weight_decay = _not_negative(self, options, "eps", "weight_decay")

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.weight_decay:
            g = g + w * self.weight_decay
        squares, steps = self.slot(parameter, "ms"), self.slot(parameter, "ms_step")
        updates[squares] = squares * self.rho + g * g * (1 - self.rho)
        delta = F.sqrt((steps + self.eps) / (updates[squares] + self.eps)) * g
        updates[steps] = steps * self.rho + delta * delta * (1 - self.rho)
        return w - lr * delta
