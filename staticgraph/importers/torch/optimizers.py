"""The updates of ``torch.optim``, on its own slots. Every number of a group is state, since schedulers change them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

import staticgraph.functions as F
from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.sharing import Shared
from staticgraph.ir.dtypes import DType
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.runtime.state import Variable

_NUMBERS = ("lr", "weight_decay", "momentum", "dampening", "eps", "alpha", "lr_decay", "beta1", "beta2")
_SWITCHES = ("weight_decay", "momentum", "nesterov", "maximize", "amsgrad", "centered", "decoupled_weight_decay")
_Columns = Mapping[str, Tensor]


class _Weight:
    """What the rule for one parameter works with."""

    def __init__(self, owner: Updates, place: int, variable: Variable, group: Mapping[str, Any]) -> None:
        self.owner, self.place, self.variable, self.group = owner, place, variable, group

    def __getitem__(self, formula: str) -> Tensor:
        return self.owner.column(formula, widen(self.variable).dtype)[self.place]

    def follow(self, key: str, rule: Callable[[Tensor], Tensor]) -> Tensor:
        """The next value of a slot."""
        slot = self.owner.slot(self.place, key, f"{self.variable.name}.{key}")
        new = rule(widen(slot))
        self.owner.updates[slot] = cast(new, slot.dtype)
        return new


def _sgd(p: _Weight, w: Tensor, g: Tensor) -> Tensor:
    if p.group["momentum"]:
        velocity = p.follow("momentum_buffer", lambda v: v * p["momentum"] + g * p["undamped"])
        g = g + velocity * p["momentum"] if p.group["nesterov"] else velocity
    return w - p["lr"] * g


def _adam(p: _Weight, w: Tensor, g: Tensor) -> Tensor:
    mean = p.follow("exp_avg", lambda m: m * p["beta1"] + g * p["1 - beta1"])
    square = p.follow("exp_avg_sq", lambda v: v * p["beta2"] + g * g * p["1 - beta2"])
    largest = p.follow("max_exp_avg_sq", lambda v: F.maximum(v, square)) if p.group["amsgrad"] else square
    return w - p["corrected lr"] * mean / (F.sqrt(largest) * p["correction"] + p["eps"])


def _rmsprop(p: _Weight, w: Tensor, g: Tensor) -> Tensor:
    spread = p.follow("square_avg", lambda v: v * p["alpha"] + g * g * p["1 - alpha"])
    if p.group["centered"]:
        mean = p.follow("grad_avg", lambda m: m * p["alpha"] + g * p["1 - alpha"])
        spread = F.maximum(spread - mean * mean, spread * float(np.finfo(w.dtype).eps))
    step = g / (F.sqrt(spread) + p["eps"])
    return w - p["lr"] * (
        p.follow("momentum_buffer", lambda v: v * p["momentum"] + step) if p.group["momentum"] else step
    )


def _adagrad(p: _Weight, w: Tensor, g: Tensor) -> Tensor:
    return w - p["decayed lr"] * g / (F.sqrt(p.follow("sum", lambda total: total + g * g)) + p["eps"])


_RULES = {
    torch.optim.SGD.step: _sgd,
    torch.optim.Adam.step: _adam,
    torch.optim.RMSprop.step: _rmsprop,
    torch.optim.Adagrad.step: _adagrad,
}
# In float64, for all parameters at once. "step" counts the steps before this one.
_FORMULAS: dict[str, Callable[[_Columns], Tensor]] = {
    **{f"1 - {name}": lambda c, name=name: 1 - c[name] for name in ("beta1", "beta2", "alpha")},
    "undamped": lambda c: F.where(c["step"] > 0, 1 - c["dampening"], 1),
    "kept": lambda c: 1 - c["lr"] * c["weight_decay"],
    "corrected lr": lambda c: c["lr"] / (1 - c["beta1"] ** (c["step"] + 1)),
    "correction": lambda c: F.rsqrt(1 - c["beta2"] ** (c["step"] + 1)),
    "decayed lr": lambda c: c["lr"] / (1 + c["step"] * c["lr_decay"]),
}


def rule_of(optimizer: Any) -> Callable[[_Weight, Tensor, Tensor], Tensor]:
    kind = type(optimizer)
    rules = {inspect.unwrap(step): rule for step, rule in _RULES.items()}
    if not isinstance(optimizer, torch.optim.Optimizer) or inspect.unwrap(kind.step) not in rules:
        raise ArgumentError(
            f"got the optimizer {kind.__name__}, expected torch.optim's SGD, Adam, AdamW, RMSprop or Adagrad"
        )
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise ArgumentError(f"{kind.__name__} has a step hook, which a compiled step cannot run; call it between steps")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ArgumentError(f"{kind.__name__}: got differentiable=True, expected False")
    return rules[inspect.unwrap(kind.step)]


def form_of(optimizer: torch.optim.Optimizer) -> tuple[Any, ...]:
    """All that the graph of its updates depends on."""
    groups = optimizer.param_groups
    return rule_of(optimizer), *((*(bool(g.get(key)) for key in _SWITCHES), *map(id, g["params"])) for g in groups)


class Updates:
    """One step of an optimizer, given the variable and the gradient of each parameter that has one."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        gradients: Mapping[torch.Tensor, tuple[Variable, Tensor]],
        shared: Shared,
    ) -> None:
        self._optimizer, self._shared, rule = optimizer, shared, rule_of(optimizer)
        self._weights = list(gradients)
        places = {p: place for place, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._groups = [places[p] for p in self._weights]
        self._slots: list[tuple[torch.Tensor, str, torch.Tensor]] = []
        self._fresh: list[
            tuple[torch.Tensor, str, torch.Tensor]
        ] = []  # The optimizer gets them after their first step.
        self._counts = rule is not _sgd
        self.numbers = Variable(np.zeros((len(_NUMBERS), len(gradients))), "optimizer.numbers")
        self.steps = Variable(np.zeros(len(gradients)), "optimizer.steps")
        self._columns = {name: self.numbers[row] for row, name in enumerate(_NUMBERS)} | {"step": self.steps}
        self._formulas: dict[tuple[str, DType], Tensor] = {}
        self.updates: dict[Variable, Tensor] = {self.steps: self.steps + 1}
        for place, (variable, gradient) in enumerate(gradients.values()):
            p = _Weight(self, place, variable, optimizer.param_groups[self._groups[place]])
            w, g = widen(variable), -widen(gradient) if p.group.get("maximize") else widen(gradient)
            if p.group["weight_decay"]:
                w, g = (w * p["kept"], g) if p.group.get("decoupled_weight_decay") else (w, g + w * p["weight_decay"])
            self.updates[variable] = cast(rule(p, w, g), variable.dtype)

    def column(self, name: str, dtype: DType) -> Tensor:
        if (name, dtype) not in self._formulas:
            wide = _FORMULAS[name](self._columns) if name in _FORMULAS else self._columns[name]
            self._formulas[name, dtype] = cast(wide, dtype)
        return self._formulas[name, dtype]

    def slot(self, place: int, key: str, name: str) -> Variable:
        weight, group = self._weights[place], self._optimizer.param_groups[self._groups[place]]
        if (tensor := self._optimizer.state.get(weight, {}).get(key)) is None:
            first = group["initial_accumulator_value"] if key == "sum" else 0
            tensor = torch.full(weight.shape, first, dtype=weight.dtype)
            self._fresh.append((weight, key, tensor))
        else:
            self._slots.append((weight, key, tensor))
        return self._shared.variable(tensor, name)

    def is_current(self) -> bool:
        state = self._optimizer.state
        held = all(state.get(p, {}).get(key) is slot for p, key, slot in self._slots)
        return held and all(state.get(p, {}).get(key) is None for p, key, _ in self._fresh)

    def before(self) -> None:
        rows = []
        for group in self._optimizer.param_groups:
            values = dict(zip(("beta1", "beta2"), group.get("betas", (0, 0)), strict=True)) | group
            rows.append([float(values.get(name, 0)) for name in _NUMBERS])
        self.numbers.host()[...] = np.array(rows)[self._groups].T
        states = [self._optimizer.state.get(p, {}) for p in self._weights]
        self.steps.host()[...] = [float(own.get("step", own.get("momentum_buffer") is not None)) for own in states]

    def after(self) -> None:
        state = self._optimizer.state
        for weight, key, slot in self._fresh:
            state[weight][key] = slot
        self._slots, self._fresh = self._slots + self._fresh, []
        if self._counts:
            for weight in self._weights:
                if "step" not in state[weight]:
                    state[weight]["step"] = torch.zeros((), dtype=torch.float32)
            torch._foreach_add_([state[weight]["step"] for weight in self._weights], 1)
        self._optimizer._opt_called = True  # Or a scheduler warns that it was stepped first.
