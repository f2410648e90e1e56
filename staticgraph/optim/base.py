"""What all optimizers share."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.functions.arguments import within
from staticgraph.ir.dtypes import FLOAT32, FLOAT64, DType
from staticgraph.ir.origin import current_origin, inheriting
from staticgraph.ir.tensor import Tensor
from staticgraph.ir.variable import Variable
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.leaves import as_tensor
from staticgraph.passes.autodiff import grad

Updates = dict[Variable, Tensor]


def working_dtype(parameters: Iterable[Tensor]) -> DType:
    """float16 weights are updated in float32, where small moments do not vanish."""
    return FLOAT64 if any(parameter.dtype == FLOAT64 for parameter in parameters) else FLOAT32


class Optimizer:
    """Subclasses write ``step``, which gives one parameter's next value."""

    label: ClassVar[str] = "optimizer"

    def __init__(self, params: Iterable[Variable], lr: float) -> None:
        where = type(self).__name__
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise DTypeError(f"{where}: got {type(params).__name__}, expected a list such as model.parameters()")
        self.params = list(params)
        if not self.params:
            raise ArgumentError(f"{where}: got no parameters, expected at least one")
        for parameter in self.params:
            if not isinstance(parameter, Variable) or parameter.dtype.kind != "f":
                raise DTypeError(f"{where}: got {parameter!r}, expected parameters")
        self._slots: dict[tuple[Variable | None, str], Variable] = {}
        self.rate = self.slot(None, "lr")
        self.lr = lr

    @property
    def lr(self) -> float:
        """The learning rate. It is state, so assigning to it needs no new compilation."""
        return float(str(self.rate.value))  # The shortest decimal, so that 0.1 reads back as 0.1.

    @lr.setter
    def lr(self, value: float) -> None:
        self.rate.value = within(type(self).__name__, "lr", value, 0)

    def slot(self, parameter: Variable | None, role: str, dtype: DType | None = None) -> Variable:
        """State that starts at zero: in a parameter's shape, or with ``None`` a scalar of the optimizer."""
        if (parameter, role) not in self._slots:
            shape, served = ((), self.params) if parameter is None else (parameter.dims, [parameter])
            variable = Variable(np.broadcast_to(np.zeros((), working_dtype(served) if dtype is None else dtype), shape))
            variable.owner, variable.role = parameter, f"{self.label}.{role}"
            self._slots[parameter, role] = variable
        return self._slots[parameter, role]

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        """The next value of ``w``, the parameter in its working dtype. Slots add theirs to ``updates``."""
        raise NotImplementedError

    def minimize(self, loss: Tensor) -> Updates:
        """The updates of one step down the gradient of ``loss``."""
        return self.apply(grad(loss, self.params))

    def apply(self, grads: Iterable[Any] | Mapping[Variable, Any]) -> Updates:
        """The updates of one step, given a gradient for each parameter. ``None`` leaves one as it is."""
        where = f"{type(self).__name__}.apply"
        listed = [grads.get(parameter) for parameter in self.params] if isinstance(grads, Mapping) else list(grads)
        if len(listed) != len(self.params):
            raise ArgumentError(f"{where}: got {len(listed)} gradients, expected {len(self.params)}")
        if all(gradient is None for gradient in listed):
            raise ArgumentError(f"{where}: every gradient is None, so the loss depends on none of these parameters")
        updates: Updates = {}
        for parameter, given in zip(self.params, listed, strict=True):
            if given is None or parameter in updates:
                continue
            gradient = expect(as_tensor(given, where, parameter.dtype), parameter.shape, f"{where}: a gradient")
            with inheriting(current_origin()._replace(layer=gradient.origin.layer)):
                w = widen(parameter)
                stepped = self.step(parameter, w, cast(gradient, w.dtype), cast(self.rate, w.dtype), updates)
                updates[parameter] = cast(stepped, parameter.dtype)
        return updates


def clip_by_global_norm(grads: Iterable[Tensor | None], limit: float) -> list[Tensor | None]:
    """The gradients, scaled together so that their joint L2 norm is at most ``limit``."""
    listed = [None if g is None else as_tensor(g, "clip_by_global_norm") for g in grads]
    present = [g for g in listed if g is not None]
    if within("clip_by_global_norm", "limit", limit, 0) == 0:
        raise ArgumentError("clip_by_global_norm: got limit=0, expected more than 0")
    if not present:
        return listed
    dtype = working_dtype(present)
    squares = (F.sum(wide * wide) for wide in (cast(g, dtype) for g in present))
    scale = limit / F.maximum(F.sqrt(functools.reduce(F.add, squares)), limit)
    return [None if g is None else cast(cast(g, dtype) * scale, g.dtype) for g in listed]
