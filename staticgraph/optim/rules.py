"""The optimizers: their options, and where their formulas keep state."""

from __future__ import annotations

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
from staticgraph.optim.base import Optimizer, Parameters, Written
from staticgraph.optim.wrappers import Updates
from staticgraph.runtime.state import Variable

_SWITCHES = ("nesterov", "amsgrad", "centered", "decoupled_weight_decay")
_SHARES = ("alpha", "rho")


def _checked_option(where: str, name: str, value: Any) -> Any:
    """A name means the same in every optimizer."""
    if name in _SWITCHES:
        return bool(value)
    if name in _SHARES:
        return within(where, name, value, 0, 1)
    if name != "betas":
        return within(where, name, value, 0)
    betas = tuple(within(where, name, beta, 0) for beta in (value if isinstance(value, Iterable) else ()))
    if len(betas) != 2 or max(betas) >= 1:
        raise ArgumentError(f"{where}: got betas={value}, expected two numbers below 1")
    return betas


class _Slots(formulas.Slots):
    def __init__(self, optimizer: _ByFormula, parameter: Variable, dtype: DType, updates: Written) -> None:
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
    decoupled_weight_decay = False

    def __init__(self, params: Parameters, lr: float, **options: Any) -> None:
        super().__init__(params, lr, **options)
        vars(self).update(self._checked(self._defaults))
        self._places = {parameter: place for place, parameter in enumerate(self.params)}

    def _checked(self, options: dict[str, Any]) -> dict[str, Any]:
        where = type(self).__name__
        checked = {name: _checked_option(where, name, value) for name, value in options.items()}
        if checked.get("nesterov") and not checked["momentum"]:
            raise ArgumentError(f"{where}: got nesterov=True and momentum=0, expected a momentum above 0")
        return checked

    def _options_of(self, parameter: Variable) -> dict[str, Any]:
        names = (*self._defaults, "decoupled_weight_decay")
        return {name: getattr(self, name) for name in names} | self._group_of[parameter].own

    def _count(self, parameter: Variable, updates: Written) -> Tensor:
        steps = self._zeros(parameter, "t", INT64, ())
        updates[steps] = steps + 1
        return updates[steps]

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Written) -> Tensor:
        settings = formulas.Settings(lr, **self._options_of(parameter))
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

    def _rests_without_gradient(self, parameter: Variable) -> bool:
        options = self._options_of(parameter)
        return type(self) is SGD and not options["momentum"] and not options["weight_decay"]


class _WithMoments(_ByFormula):
    """Adam and its kin."""

    def __init__(self, params: Parameters, lr: float, **options: Any) -> None:
        super().__init__(params, lr, **options)
        # Each parameter counts its own steps, so one that joins the training late gets its own bias correction.
        self._steps = self.slot(None, "t", INT64, (len(self._places),))
        self._steps.entry_for_each = True

    def _begin(self, moving: Collection[Variable], updates: Updates) -> None:
        updates[self._steps] = self._steps + np.array([parameter in moving for parameter in self._places], INT64)

    def _count(self, parameter: Variable, updates: Written) -> Tensor:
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
