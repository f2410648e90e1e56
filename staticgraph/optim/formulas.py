"""The formula of each optimizer, for ``staticgraph.optim`` and for compiled steps of ``torch.optim``.

A formula gives a weight's next value from its gradient. It keeps no state: the caller's ``Slots`` do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import staticgraph.functions as F
from staticgraph.ir.dtypes import FLOAT64, DType, finfo
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast

Number: TypeAlias = Any  # A float, or a scalar tensor if it may change between calls.


@dataclass(frozen=True)
class Settings:
    """Under the names that ``torch.optim`` has for them. A formula reads only its own."""

    lr: Number
    weight_decay: Number = 0.0
    momentum: Number = 0.0
    dampening: Number = 0.0
    betas: tuple[Number, Number] = (0.0, 0.0)
    eps: Number = 0.0
    alpha: Number = 0.0
    rho: Number = 0.0
    lr_decay: Number = 0.0
    momentum_decay: Number = 0.0
    initial_accumulator_value: Number = 0.0
    nesterov: bool = False
    amsgrad: bool = False
    centered: bool = False
    decoupled_weight_decay: bool = False


class Slots:
    """The optimizer's state for one weight, which is number ``place`` of its weights."""

    def __init__(self, place: int, dtype: DType) -> None:
        self.place, self.dtype = place, dtype

    def read(self, name: str, scalar: bool = False) -> Tensor:
        """A slot starts at zero. It has the weight's shape, unless it is a ``scalar``."""
        raise NotImplementedError

    def write(self, name: str, value: Tensor) -> Tensor:
        """Give a slot that has been read its next value, and return that."""
        raise NotImplementedError

    def count(self) -> Tensor:
        """The number of this step, from 1. It may be a vector for all the weights, so that they share its formulas."""
        raise NotImplementedError

    def own(self, number: Tensor | float) -> Tensor | float:
        """A setting, or a formula of settings and ``count``, as a factor for this weight."""
        if not isinstance(number, Tensor):
            return number
        return cast(number, self.dtype)[self.place] if number.ndim else cast(number, self.dtype)

    def average(self, name: str, value: Tensor, decay: Number) -> Tensor:
        return self.write(name, self.read(name) * self.own(decay) + value * self.own(1 - decay))


Formula: TypeAlias = Callable[[Tensor, Tensor, Settings, Slots], Tensor]


def _is_on(number: Number) -> bool:
    return isinstance(number, Tensor) or number != 0


def _decayed(w: Tensor, g: Tensor, settings: Settings, slots: Slots) -> tuple[Tensor, Tensor]:
    if not _is_on(settings.weight_decay):
        return w, g
    if settings.decoupled_weight_decay:
        return w * slots.own(1 - settings.lr * settings.weight_decay), g
    return w, g + w * slots.own(settings.weight_decay)


def _correction(beta: Number, t: Tensor) -> Tensor:
    """``1 - beta**t``, in a form that does not cancel in float32 while t is small."""
    log = F.log(F.maximum(beta, 1e-30)) if isinstance(beta, Tensor) else math.log(max(beta, 1e-30))
    half = F.tanh(t * (-0.5 * log))
    return half * 2 / (half + 1)


def sgd(w: Tensor, g: Tensor, settings: Settings, slots: Slots) -> Tensor:
    w, g = _decayed(w, g, settings, slots)
    if _is_on(settings.momentum):
        momentum, push = slots.own(settings.momentum), g
        if _is_on(settings.dampening):
            push = g * slots.own(F.where(slots.count() > 1, 1 - settings.dampening, 1))
        velocity = slots.write("v", slots.read("v") * momentum + push)
        g = g + velocity * momentum if settings.nesterov else velocity
    return w - slots.own(settings.lr) * g


def adam(w: Tensor, g: Tensor, settings: Settings, slots: Slots) -> Tensor:
    w, g = _decayed(w, g, settings, slots)
    (first, second), t = settings.betas, slots.count()
    mean = slots.average("m", g, first)
    square = slots.average("v", g * g, second)
    largest = slots.write("v_max", F.maximum(slots.read("v_max"), square)) if settings.amsgrad else square
    denominator = F.sqrt(largest) * slots.own(F.rsqrt(_correction(second, t))) + slots.own(settings.eps)
    return w - slots.own(settings.lr / _correction(first, t)) * mean / denominator


def nadam(w: Tensor, g: Tensor, settings: Settings, slots: Slots) -> Tensor:
    w, g = _decayed(w, g, settings, slots)
    (first, second), t = settings.betas, slots.count()

    def momentum_at(step: Tensor) -> Tensor:
        return F.multiply(1 - 0.5 * F.exp(step * settings.momentum_decay * math.log(0.96)), first)

    now, then = slots.own(momentum_at(t)), slots.own(momentum_at(t + 1))
    product = slots.write("mu_product", F.where(slots.own(t) > 1, slots.read("mu_product", scalar=True), 1) * now)
    mean = slots.average("m", g, first)
    square = slots.average("v", g * g, second)
    denominator = F.sqrt(square) * slots.own(F.rsqrt(_correction(second, t))) + slots.own(settings.eps)
    lr = slots.own(settings.lr)
    direction = g * (lr * (1 - now) / (1 - product)) + mean * (lr * then / (1 - product * then))
    return w - direction / denominator


def radam(w: Tensor, g: Tensor, settings: Settings, slots: Slots) -> Tensor:
    w, g = _decayed(w, g, settings, slots)
    (first, second), t = settings.betas, cast(slots.count(), FLOAT64)  # The length below cancels in float32.
    mean = slots.average("m", g, first)
    square = slots.average("v", g * g, second)
    correction = _correction(second, t)
    longest = 2 / (1 - second) - 1
    length = longest - 2 * t * (1 - correction) / correction
    rectified = F.sqrt((length - 4) * (length - 2) * longest * correction / ((longest - 4) * (longest - 2) * length))
    adaptive = slots.own(F.where(length > 5, rectified, 0)) / (F.sqrt(square) + slots.own(settings.eps))
    rate = slots.own(settings.lr) / slots.own(_correction(first, t))
    return w - rate * mean * F.where(slots.own(length - 5) > 0, adaptive, 1)


def adamax(w: Tensor, g: Tensor, settings: Settings, slots: Slots) -> Tensor:
    w, g = _decayed(w, g, settings, slots)
    first, second = settings.betas
    mean = slots.average("m", g, first)
    largest = slots.write("u", F.maximum(slots.read("u") * slots.own(second), abs(g) + slots.own(settings.eps)))
    return w - slots.own(settings.lr / _correction(first, slots.count())) * mean / largest


def rmsprop(w: Tensor, g: Tensor, settings: Settings, slots: Slots) -> Tensor:
    w, g = _decayed(w, g, settings, slots)
    spread = slots.average("ms", g * g, settings.alpha)
    if settings.centered:
        mean = slots.average("mg", g, settings.alpha)
        # The difference is known only to within the rounding of its terms, and below that may be negative.
        spread = F.maximum(spread - mean * mean, spread * float(finfo(w.dtype).eps))
    direction = g / (F.sqrt(spread) + slots.own(settings.eps))
    if _is_on(settings.momentum):
        direction = slots.write("v", slots.read("v") * slots.own(settings.momentum) + direction)
    return w - slots.own(settings.lr) * direction


def adagrad(w: Tensor, g: Tensor, settings: Settings, slots: Slots) -> Tensor:
    w, g = _decayed(w, g, settings, slots)
    lr = settings.lr / (1 + (slots.count() - 1) * settings.lr_decay) if _is_on(settings.lr_decay) else settings.lr
    squares = slots.write("sum", slots.read("sum") + g * g) + settings.initial_accumulator_value
    return w - slots.own(lr) * g / (F.sqrt(squares) + slots.own(settings.eps))


def adadelta(w: Tensor, g: Tensor, settings: Settings, slots: Slots) -> Tensor:
    w, g = _decayed(w, g, settings, slots)
    eps = slots.own(settings.eps)
    squares = slots.average("ms", g * g, settings.rho)
    delta = F.sqrt((slots.read("ms_step") + eps) / (squares + eps)) * g
    slots.average("ms_step", delta * delta, settings.rho)
    return w - slots.own(settings.lr) * delta
