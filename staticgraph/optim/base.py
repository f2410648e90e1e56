"""What all optimizers share."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ClassVar

import numpy as np

from staticgraph import hints, spellings
from staticgraph.errors import ArgumentError, DTypeError, ShapeError
from staticgraph.functions.checks import floats, whole, within
from staticgraph.ir.dtypes import FLOAT32, HALVES, INT64, DType, is_float
from staticgraph.ir.origin import current_origin, inheriting
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, expect
from staticgraph.ops.leaves import as_tensor
from staticgraph.optim.gradients import listed, working_dtype
from staticgraph.optim.wrappers import (
    Gradients,
    JointRule,
    Rule,
    Updates,
    accumulated,
    clipped,
    on_used_rows,
    with_master,
)
from staticgraph.passes.transforms.autodiff import grad
from staticgraph.runtime.state import Variable, write_variables

Written = MutableMapping[Variable, Tensor]  # The updates of a step so far.
Parameters = Iterable[Variable] | Iterable[Mapping[str, Any]]


def _rate(where: str, value: Any) -> float:
    return within(where, "lr", value, 0, float(np.finfo(FLOAT32).max))


def _shortest(rate: Variable) -> float:
    return float(str(rate.value))  # So that 0.1 reads back as 0.1.


class Group(Mapping[str, Any]):
    """Some parameters and their options, as in ``torch.optim``. Only ``group["lr"]`` can be assigned."""

    def __init__(self, optimizer: Optimizer, options: dict[str, Any], own: dict[str, Any], rate: Variable) -> None:
        self._optimizer = optimizer
        self._options = options
        self.own = own  # Those that it does not take from the optimizer, checked.
        self.rate = rate
        self.ratio: float | None = 1.0  # To the optimizer's own rate; None if that was zero.

    def __getitem__(self, key: str) -> Any:
        return _shortest(self.rate) if key == "lr" else self._options[key]

    def __setitem__(self, key: str, value: float) -> None:
        if key != "lr":
            raise ArgumentError(f"param_groups: got a new {key!r}, but only 'lr' can change once an optimizer exists")
        self.rate.value = _rate("param_groups", value)
        if self.rate is not self._optimizer.rate:
            self.ratio = value / self._optimizer.lr if self._optimizer.lr else None

    def __iter__(self) -> Iterator[str]:
        return iter(["lr", *self._options])

    def __len__(self) -> int:
        return 1 + len(self._options)


@hints.missing_members(spellings.OPTIMIZER_MEMBERS)
class Optimizer:
    """The base of all optimizers. A subclass writes ``step``, which gives one parameter's next value.

    ``params`` may be groups: dicts with ``"params"`` and any options of their own. ``param_groups[i]["lr"]`` sets the
    rate of one group. Only the rates are state; the other settings are fixed once the updates are built. A float16 or
    bfloat16 weight has float32 moments and a float32 master copy, which keeps the steps that are too small for the
    weight's own dtype. Assigning to the weight overrides the copy.

    In the tables listed as ``sparse``, a row whose gradient is all zero keeps its weights and its moments, as in
    PyTorch's ``SparseAdam``. So a step costs only the rows that it has looked up. Plain SGD does that without being
    asked, for tables of 16,384 elements or more with at least four rows for each id. Its result is the same, except
    that an infinite or NaN rate spoils only those rows. A table that is also used densely gains nothing.
    """

    label: ClassVar[str] = "optimizer"

    def __init__(self, params: Parameters, lr: float, *, sparse: Iterable[Variable] = (), **options: Any) -> None:
        where = type(self).__name__
        given = listed(where, params, "such as model.parameters()")
        has_groups = bool(given) and all(isinstance(item, Mapping) for item in given)
        groups = [dict(group) for group in given] if has_groups else [{"params": given}]
        for group in groups:
            own = group.get("params")
            group["params"] = [own] if isinstance(own, Variable) else listed(where, own, "as a group's 'params'")
        self._as_given: list[Variable] = [parameter for group in groups for parameter in group["params"]]
        for parameter in self._as_given:
            if not isinstance(parameter, Variable) or not is_float(parameter.dtype):
                raise DTypeError(f"{where}: got {parameter!r}, expected parameters")
        self.params = list(dict.fromkeys(self._as_given))
        if not self.params:
            raise ArgumentError(f"{where}: got no parameters, expected at least one")
        self.sparse = set(listed(where, sparse, "of tables as sparse, such as [model.embed.W]"))
        if stray := [table for table in self.sparse if table not in set(self.params) or not table.ndim]:
            raise ArgumentError(f"{where}: got {stray[0]!r} as sparse, expected a table among the parameters")
        self._slots: dict[tuple[Variable | None, str], Variable] = {}
        self._defaults = options
        self.rate = self.slot(None, "lr")
        self.rate.value = _rate(where, lr)
        self.param_groups: list[Group] = []
        self._group_of: dict[Variable, Group] = {}
        for place, group in enumerate(groups):
            self._add_group(group, self.slot(None, f"lr.{place}") if has_groups else self.rate, lr)

    def _checked(self, options: dict[str, Any]) -> dict[str, Any]:
        """A whole set of options, in the form that ``step`` reads."""
        return options

    def _add_group(self, given: dict[str, Any], rate: Variable, lr: float) -> None:
        where = type(self).__name__
        own = {key: given[key] for key in given if key not in ("params", "lr", "name")}
        if unknown := own.keys() - self._defaults.keys():
            expected = ["lr", "name", *self._defaults]
            raise ArgumentError(f"{where}: a group has {sorted(unknown)}, expected some of {expected}")
        checked = self._checked(self._defaults | own)
        options = {key: value for key, value in (self._defaults | given).items() if key != "lr"}
        group = Group(self, options, {key: checked[key] for key in own}, rate)
        rate.serves = list(dict.fromkeys(given["params"]))
        group["lr"] = given.get("lr", lr)
        group.ratio = 1.0 if "lr" not in given else given["lr"] / lr if lr else None
        for parameter in rate.serves:
            if parameter in self._group_of:
                raise ArgumentError(f"{where}: got {parameter!r} in two groups, expected each parameter in one")
            self._group_of[parameter] = group
        self.param_groups.append(group)

    @property
    def lr(self) -> float:
        """The learning rate. It is state, so assigning to it needs no new compilation. Groups follow in proportion."""
        return _shortest(self.rate)

    @lr.setter
    def lr(self, value: float) -> None:
        value = _rate(type(self).__name__, value)
        following = {group.rate: value * group.ratio for group in self.param_groups if group.ratio is not None}
        write_variables(following | {self.rate: value})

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
            variable.serves = self.params if owner is None else ()
            self._slots[owner, role] = variable
        return self._slots[owner, role]

    def _begin(self, moving: Collection[Variable], updates: Updates) -> None:
        """Add the updates that all parameters of one step share."""

    def _rests_without_gradient(self, parameter: Variable) -> bool:
        """Whether a gradient of zero leaves a weight and its slots as they are."""
        return False

    def step(self, parameter: Variable, w: Tensor, g: Tensor, lr: Tensor, updates: Written) -> Tensor:
        """The next value of ``w``, the parameter in its working dtype. Slots add theirs to ``updates``."""
        raise NotImplementedError

    def minimize(self, loss: Tensor, *, clip_norm: float | None = None, accumulate: int = 1) -> Updates:
        """The updates of one step down the gradient of ``loss``. The options are those of ``apply``."""
        if isinstance(loss, Tensor) and loss.size != 1:
            raise ShapeError(
                f"{type(self).__name__}.minimize: got a loss of shape {loss.shape}, expected one number; "
                "reduce it with F.mean or F.sum, and check that its operands did not broadcast"
            )
        return self.apply(grad(loss, self.params), clip_norm=clip_norm, accumulate=accumulate)

    def apply(
        self, grads: Iterable[Any] | Mapping[Variable, Any], *, clip_norm: float | None = None, accumulate: int = 1
    ) -> Updates:
        """The updates of one step, given a gradient for each parameter. ``None`` leaves one as it is.

        With ``accumulate``, one call in so many takes a step, by the mean of their gradients. ``clip_norm`` limits the
        joint L2 norm of what a step goes by.

        Adam does not count a step for a parameter whose gradient is ``None``. With ``accumulate``, batch normalization
        still sees each small batch alone.
        """
        where, moving = f"{type(self).__name__}.apply", self._gradients(grads)
        if whole(where, "accumulate", accumulate) < 1:
            raise ArgumentError(f"{where}: got accumulate={accumulate}, expected at least 1")
        rule: JointRule = self._updates
        if clip_norm is not None:
            rule = clipped(rule, clip_norm)
        if accumulate > 1:
            calls = self.slot(None, "calls", INT64)
            sums = {parameter: self.slot(parameter, "pending") for parameter in moving}
            rule = accumulated(rule, accumulate, calls, sums)
        return rule(moving)

    def _gradients(self, grads: Iterable[Any] | Mapping[Variable, Any]) -> Gradients:
        where = f"{type(self).__name__}.apply"
        given = [grads.get(x) for x in self.params] if isinstance(grads, Mapping) else grads
        given = listed(where, given, "with a gradient for each parameter")
        owners = self._as_given if len(given) == len(self._as_given) else self.params
        if len(given) != len(owners):
            raise ArgumentError(f"{where}: got {len(given)} gradients, expected {len(owners)}")
        moving = {}
        for parameter, value in zip(owners, given, strict=True):
            if value is not None and not parameter.frozen:
                gradient = floats(where, as_tensor(value, where, parameter.dtype))
                moving[parameter] = expect(gradient, parameter.shape, f"{where}: the gradient of {parameter!r}")
        if not moving:
            raise ArgumentError(
                f"{where}: every gradient is None, so the loss depends on none of these parameters, or they are frozen"
            )
        return moving

    def _updates(self, gradients: Gradients) -> Updates:
        updates: Updates = {}
        self._begin(gradients, updates)
        for parameter, gradient in gradients.items():
            with inheriting(current_origin()._replace(layer=gradient.origin.layer)):
                updates |= self._rule_of(parameter, updates)(parameter, parameter, gradient)
        return updates

    def _rule_of(self, parameter: Variable, earlier: Updates) -> Rule:
        def by_step(parameter: Variable, w: Tensor, gradient: Tensor) -> Updates:
            slots: Updates = {}
            rate = self._group_of[parameter].rate
            stepped = self.step(parameter, w, cast(gradient, w.dtype), cast(rate, w.dtype), ChainMap(slots, earlier))
            return slots | {parameter: cast(stepped, w.dtype)}

        rule: Rule = by_step
        is_sparse = parameter in self.sparse
        if parameter.dtype in HALVES:
            master = self.slot(parameter, "master")
            master.optional = True
            rule = with_master(rule, master)
            # The passes cannot see through the master copy that unused rows stay as they are.
            is_sparse |= parameter.ndim > 1 and self._rests_without_gradient(parameter)
        return on_used_rows(rule) if is_sparse else rule
