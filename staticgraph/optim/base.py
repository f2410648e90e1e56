"""What all optimizers share."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, overload

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import ArgumentError, DTypeError
from staticgraph.functions.checks import floats, within
from staticgraph.ir.dtypes import FLOAT32, FLOAT64, DType, is_float
from staticgraph.ir.origin import current_origin, inheriting
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.leaves import as_tensor
from staticgraph.passes.transforms.autodiff import grad
from staticgraph.runtime.state import Variable

Updates = dict[Variable, Tensor]


def working_dtype(parameters: Iterable[Tensor]) -> DType:
    """float16 weights are updated in float32, where small moments do not vanish."""
    return FLOAT64 if any(parameter.dtype == FLOAT64 for parameter in parameters) else FLOAT32


def _listed(where: str, values: Any, expected: str) -> list[Any]:
    if isinstance(values, Tensor | np.ndarray) or not isinstance(values, Iterable):
        raise DTypeError(f"{where}: got {type(values).__name__}, expected a list {expected}")
    return list(values)


class Optimizer:
    """Subclasses write ``step``, which gives one parameter's next value.

    In the tables listed as ``sparse``, a row whose gradient is all zero keeps its weights and its moments. So a step
    costs only the rows that it has looked up.
    """

    label: ClassVar[str] = "optimizer"

    def __init__(self, params: Iterable[Variable], lr: float, *, sparse: Iterable[Variable] = ()) -> None:
        where = type(self).__name__
        self.params: list[Variable] = _listed(where, params, "such as model.parameters()")
        if not self.params:
            raise ArgumentError(f"{where}: got no parameters, expected at least one")
        for parameter in self.params:
            if not isinstance(parameter, Variable) or not is_float(parameter.dtype):
                raise DTypeError(f"{where}: got {parameter!r}, expected parameters")
        self.sparse = set(_listed(where, sparse, "of tables as sparse, such as [model.embed.W]"))
        if stray := [table for table in self.sparse if table not in self.params or not table.ndim]:
            raise ArgumentError(f"{where}: got {stray[0]!r} as sparse, expected a table among the parameters")
        self._slots: dict[tuple[Variable | None, str], Variable] = {}
        self.rate = self.slot(None, "lr")
        self.lr = lr

    @property
    def lr(self) -> float:
        """The learning rate. It is state, so assigning to it needs no new compilation."""
        return float(str(self.rate.value))  # The shortest decimal, so that 0.1 reads back as 0.1.

    @lr.setter
    def lr(self, value: float) -> None:
        self.rate.value = within(type(self).__name__, "lr", value, 0, float(np.finfo(FLOAT32).max))

    def slot(
        self, parameter: Variable | None, role: str, dtype: DType | None = None, shape: tuple[int, ...] = ()
    ) -> Variable:
        """State that starts at zero: in a parameter's shape, or with ``None`` the optimizer's own, of ``shape``."""
        shape, served = (shape, self.params) if parameter is None else (parameter.dims, [parameter])
        return self._zeros(parameter, role, working_dtype(served) if dtype is None else dtype, shape)

    def _zeros(self, owner: Variable | None, role: str, dtype: DType, shape: tuple[int, ...]) -> Variable:
        if (owner, role) not in self._slots:
            variable = Variable(np.broadcast_to(np.zeros((), dtype), shape))
            variable.owner, variable.role = owner, f"{self.label}.{role}"
            self._slots[owner, role] = variable
        return self._slots[owner, role]

    def _begin(self, moving: Collection[Variable], updates: Updates) -> None:
        """Add the updates that all parameters of one step share."""

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        """The next value of ``w``, the parameter in its working dtype. Slots add theirs to ``updates``."""
        raise NotImplementedError

    def minimize(self, loss: Tensor) -> Updates:
        """The updates of one step down the gradient of ``loss``."""
        return self.apply(grad(loss, self.params))

    def apply(self, grads: Iterable[Any] | Mapping[Variable, Any]) -> Updates:
        """The updates of one step, given a gradient for each parameter. ``None`` leaves one as it is."""
        where = f"{type(self).__name__}.apply"
        if isinstance(grads, Mapping):
            grads = [grads.get(parameter) for parameter in self.params]
        listed = _listed(where, grads, "with a gradient for each parameter")
        if len(listed) != len(self.params):
            raise ArgumentError(f"{where}: got {len(listed)} gradients, expected {len(self.params)}")
        if all(gradient is None for gradient in listed):
            raise ArgumentError(f"{where}: every gradient is None, so the loss depends on none of these parameters")
        updates: Updates = {}
        moving = {parameter: given for parameter, given in zip(self.params, listed, strict=True) if given is not None}
        self._begin(moving, updates)
        for parameter, given in moving.items():
            gradient = floats(where, as_tensor(given, where, parameter.dtype))
            gradient = expect(gradient, parameter.shape, f"{where}: the gradient of {parameter!r}")
            with inheriting(current_origin()._replace(layer=gradient.origin.layer)):
                w = widen(parameter)
                stepped = self.step(parameter, w, cast(gradient, w.dtype), cast(self.rate, w.dtype), updates)
                updates[parameter] = cast(stepped, parameter.dtype)
                if parameter in self.sparse:
                    own = [x for x in updates if parameter in (x, x.owner) and x.shape == parameter.shape]
                    is_used = F.not_equal(F.sum(abs(gradient), tuple(range(1, parameter.ndim)), keepdims=True), 0)
                    updates |= {state: F.where(is_used, updates[state], state) for state in own}
        return updates


@overload
def clip_by_global_norm(  # type: ignore[overload-overlap]
    grads: Mapping[Variable, Tensor | None], limit: float
) -> dict[Variable, Tensor | None]: ...
@overload
def clip_by_global_norm(grads: Iterable[Tensor | None], limit: float) -> list[Tensor | None]: ...
def clip_by_global_norm(grads: Any, limit: float) -> Any:
    """The gradients, a list or a dict, scaled together so that their joint L2 norm is at most ``limit``."""
    if isinstance(grads, Mapping):
        return dict(zip(grads, clip_by_global_norm(grads.values(), limit), strict=True))
    where = "clip_by_global_norm"
    listed = [None if g is None else floats(where, g) for g in _listed(where, grads, "of gradients")]
    present = [g for g in listed if g is not None]
    if within(where, "limit", limit, 0) == 0:
        raise ArgumentError(f"{where}: got limit=0, expected more than 0")
    if not present:
        return listed
    # The squares of an exploding gradient would overflow float32.
    squares = (F.sum(wide * wide) for wide in (cast(g, FLOAT64) for g in present))
    dtype = working_dtype(present)
    scale = cast(1 / F.maximum(F.sqrt(functools.reduce(F.add, squares)) / limit, 1), dtype)
    return [None if g is None else cast(cast(g, dtype) * scale, g.dtype) for g in listed]
