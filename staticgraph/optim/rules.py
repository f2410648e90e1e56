"""The optimizers: their options, and where their formulas keep state."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import ArgumentError
from staticgraph.functions.checks import within
from staticgraph.ir.dtypes import INT64, DType
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast
from staticgraph.optim import formulas
from staticgraph.optim.base import Optimizer, Parameters, Updates
from staticgraph.runtime.state import Variable


def _not_negative(optimizer: Optimizer, options: dict[str, Any], *names: str) -> list[float]:
    return [within(type(optimizer).__name__, name, options[name], 0) for name in names]


class _Slots(formulas.Slots):
    def __init__(self, optimizer: _ByFormula, parameter: Variable, dtype: DType, updates: Updates) -> None:
        super().__init__(optimizer._places[parameter], dtype)
        self._optimizer, self._parameter, self._updates = optimizer, parameter, updates

    def read(self, name: str, scalar: bool = False) -> Tensor:
        return self._optimizer._zeros(self._parameter, name, self.dtype, () if scalar else self._parameter.dims)

    def write(self, name: str, value: Tensor) -> Tensor:
        self._updates[self._optimizer.slot(self._parameter, name)] = value
        return value

    def count(self) -> Tensor:
        return F.maximum(cast(self._optimizer._count(self._parameter, self._updates), self.dtype), 1)


class _ByFormula(Optimizer):
    """Its options are attributes, under the names of ``formulas.Settings``."""

    formula: ClassVar[formulas.Formula]

    def __init__(self, params: Parameters, lr: float, **options: Any) -> None:
        super().__init__(params, lr, **options)
        self._places = {parameter: place for place, parameter in enumerate(self.params)}

    def _count(self, parameter: Variable, updates: Updates) -> Tensor:
        steps = self._zeros(parameter, "t", INT64, ())
        updates[steps] = steps + 1
        return updates[steps]

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        names = [field.name for field in dataclasses.fields(formulas.Settings) if field.name != "lr"]
        settings = formulas.Settings(lr, **{name: getattr(self, name) for name in names if hasattr(self, name)})
        return type(self).formula(w, g, settings, _Slots(self, parameter, w.dtype, updates))


class SGD(_ByFormula):
    """``v = momentum * v + g + weight_decay * w``, then ``w -= lr * v``."""

    label = "sgd"
    formula = formulas.sgd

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


class _WithMoments(_ByFormula):
    """Adam and its kin."""

    def __init__(self, params: Parameters, lr: float, **options: Any) -> None:
        super().__init__(params, lr, **options)
        # Each parameter counts its own steps, so one that joins the training late gets its own bias correction.
        self._steps = self.slot(None, "t", INT64, (len(self._places),))
        self._steps.entry_for_each = True

    def _configure(self, **options: Any) -> None:
        where, betas = type(self).__name__, options["betas"]
        self.betas = tuple(within(where, "betas", beta, 0) for beta in (betas if isinstance(betas, Iterable) else ()))
        if len(self.betas) != 2 or max(self.betas) >= 1:
            raise ArgumentError(f"{where}: got betas={betas}, expected two numbers below 1")
        self.eps, self.weight_decay = _not_negative(self, options, "eps", "weight_decay")

    def _begin(self, moving: Collection[Variable], updates: Updates) -> None:
        updates[self._steps] = self._steps + np.array([parameter in moving for parameter in self._places], INT64)

    def _count(self, parameter: Variable, updates: Updates) -> Tensor:
        return updates[self._steps]


class Adam(_WithMoments):
    """Adam as in the paper: ``eps`` is added after the bias correction."""

    label = "adam"
    formula = formulas.adam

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

    def _configure(self, **options: Any) -> None:
        super()._configure(**options)
        self.amsgrad = bool(options["amsgrad"])


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    decoupled_weight_decay = True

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


class AMSGrad(Adam):
    """Adam that divides by the largest second moment so far."""

    def __init__(self, params: Parameters, *arguments: Any, **options: Any) -> None:
        options.setdefault("amsgrad", True)
        super().__init__(params, *arguments, **options)


class NAdam(_WithMoments):
    """Adam with Nesterov's momentum, which rises with the steps."""

    label = "nadam"
    formula = formulas.nadam

    def __init__(
        self,
        params: Parameters,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        options = {"momentum_decay": momentum_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, lr, sparse=sparse, betas=betas, eps=eps, weight_decay=weight_decay, **options)

    def _configure(self, **options: Any) -> None:
        super()._configure(**options)
        (self.momentum_decay,) = _not_negative(self, options, "momentum_decay")
        self.decoupled_weight_decay = bool(options["decoupled_weight_decay"])


class RAdam(_WithMoments):
    """Adam that takes plain steps with momentum, until it has seen enough gradients to trust their variance."""

    label = "radam"
    formula = formulas.radam

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        options = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, lr, sparse=sparse, betas=betas, eps=eps, **options)

    def _configure(self, **options: Any) -> None:
        super()._configure(**options)
        self.decoupled_weight_decay = bool(options["decoupled_weight_decay"])


class Adamax(_WithMoments):
    """Adam that divides by a decaying maximum of the gradient's magnitude."""

    label = "adamax"
    formula = formulas.adamax

    def __init__(
        self,
        params: Parameters,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        sparse: Iterable[Variable] = (),
    ) -> None:
        super().__init__(params, lr, sparse=sparse, betas=betas, eps=eps, weight_decay=weight_decay)


class RMSprop(_ByFormula):
    """Divides the gradient by the root of a moving average of its square."""

    label = "rmsprop"
    formula = formulas.rmsprop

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


class Adagrad(_ByFormula):
    """Divides the gradient by the root of the sum of all its squares so far."""

    label = "adagrad"
    formula = formulas.adagrad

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


class Adadelta(_ByFormula):
    """Scales the gradient by the ratio of the roots of two moving averages: of the steps' squares, and of its own."""

    label = "adadelta"
    formula = formulas.adadelta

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
