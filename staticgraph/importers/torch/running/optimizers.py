"""The steps of ``torch.optim``, by our formulas and on its own slots."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

import staticgraph.functions as F
from staticgraph.errors import ArgumentError
from staticgraph.importers.torch.operators.table import in_dtype
from staticgraph.importers.torch.optimizer_kinds import flags_of, kind_of, numbers_of
from staticgraph.importers.torch.running.sharing import Shared, fed_state
from staticgraph.ir.dtypes import FLOAT64, DType
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.shaping import reshape
from staticgraph.optim import formulas

_ADD_TERMS = ("weight_decay", "momentum", "dampening", "lr_decay")  # At zero, a formula leaves their term out.
_NO_STATE: dict[str, Any] = {}


class _Counts:
    """Each weight's ``step`` becomes a view of one vector, which a call then advances together with the weights."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.places = {weight: place for place, weight in enumerate(weights)}
        self.vector = torch.zeros(len(weights), dtype=torch.promote_types(torch.get_default_dtype(), torch.float32))
        self.views = self.vector.unbind()


_counts: weakref.WeakKeyDictionary[Any, _Counts] = weakref.WeakKeyDictionary()


class _Slots(formulas.Slots):
    def __init__(self, owner: Updates, weight: int, place: int, dtype: DType, count: Tensor) -> None:
        super().__init__(place, dtype)
        self._owner, self._weight, self._count = owner, weight, count

    def read(self, name: str, scalar: bool = False) -> Tensor:
        return cast(self._owner.shared.latest(self._owner.slot(self._weight, name, scalar)), self.dtype)

    def write(self, name: str, value: Tensor) -> Tensor:
        self._owner.shared.assign(self._owner.slot(self._weight, name), value)
        return value

    def count(self) -> Tensor:
        return self._count


class Updates:
    """What one function does with one optimizer. A weight is known by its place among the function's ``inputs``."""

    def __init__(self, optimizer: Any, label: str, inputs: Sequence[Any], names: Sequence[str], shared: Shared) -> None:
        self.shared, self._optimizer, self._kind = shared, optimizer, kind_of(optimizer)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        held = set(weights)
        self._inputs = {place: x for place, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x in held}
        self._names, self._label = names, label
        self._slots: dict[tuple[int, str], torch.Tensor] = {}
        self._fresh: list[tuple[int, str]] = []  # The optimizer gets these with the first call.
        self._keys = numbers_of(optimizer)
        self._has_betas = "betas" in self._keys
        self._read_numbers = operator.itemgetter(*(key for key in self._keys if key != "betas"))
        self._read_switches = operator.itemgetter(*flags_of(optimizer), *(k for k in self._keys if k in _ADD_TERMS))
        self._form = self._current_form()
        shape = len(optimizer.param_groups), len(self._keys) + self._has_betas
        self._numbers = fed_state(np.zeros(shape), f"{label}.numbers")
        if self._kind.formula is formulas.sgd:  # It keeps no count. Dampening only needs to know the first step.
            self._counts = _Counts(weights)
        else:
            if optimizer not in _counts or list(map(id, _counts[optimizer].places)) != list(map(id, weights)):
                _counts[optimizer] = _Counts(weights)
            self._counts = _counts[optimizer]

    def _current_form(self) -> list[list[bool]]:
        return [[*map(bool, self._read_switches(group))] for group in self._optimizer.param_groups]

    def _settings(self, place: int, assigned: Mapping[str, Any]) -> tuple[formulas.Settings, bool]:
        """Those of a group, and whether it maximizes."""
        group, row = {**self._optimizer.param_groups[place], **assigned}, self._numbers[place]
        flags: dict[str, Any] = {key: bool(group[key]) for key in flags_of(self._optimizer)}
        if flags.pop("differentiable"):
            raise ArgumentError("an optimizer with differentiable=True is not supported")

        def number(value: Any) -> Tensor:
            return reshape(in_dtype(value, FLOAT64), ())

        numbers: dict[str, Any] = {}
        for column, key in enumerate(self._keys):
            if key == "betas":
                numbers[key] = tuple(map(number, assigned[key]) if key in assigned else row[column:])
            elif key not in _ADD_TERMS or isinstance(group[key], Tensor) or group[key]:
                numbers[key] = number(assigned[key]) if key in assigned else row[column]
        maximizes = flags.pop("maximize")
        return formulas.Settings(**numbers, **flags), maximizes

    def step(
        self,
        group: int,
        weights: Sequence[int],
        values: Sequence[Tensor],
        gradients: Sequence[Tensor],
        assigned: Mapping[str, Any],
    ) -> list[Tensor]:
        """The next values of some weights of one group."""
        if len(set(weights)) < len(weights):
            raise ArgumentError("the optimizer has a parameter twice")
        (settings, maximizes), counts = self._settings(group, assigned), self._counts
        places = [counts.places[self._inputs[weight]] for weight in weights]
        for weight, place in zip(weights, places, strict=True):
            self._adopt_count(weight, place)
        before = self.shared.latest(self.shared.hold(counts.vector, f"{self._label}.steps"))
        after = before + np.isin(np.arange(len(counts.vector)), places).astype(before.dtype)
        self.shared.assign(counts.vector, after)
        count, results = F.maximum(cast(after, FLOAT64), 1), []
        for weight, place, value, gradient in zip(weights, places, values, gradients, strict=True):
            w, g = widen(value), widen(gradient)
            slots = _Slots(self, weight, place, w.dtype, count)
            results.append(self._kind.formula(w, -g if maximizes else g, settings, slots))
        return results

    def _adopt_count(self, weight: int, place: int) -> None:
        view, state = self._counts.views[place], self._optimizer.state.get(self._inputs[weight], _NO_STATE)
        if self._kind.formula is formulas.sgd:
            view.fill_(state.get("momentum_buffer") is not None)
        elif (weight, "step") not in self._slots:
            self._slots[weight, "step"] = view
            if "step" in state:
                state["step"] = view.fill_(float(state["step"]))
            else:
                view.zero_()
                self._fresh.append((weight, "step"))

    def slot(self, weight: int, name: str, scalar: bool = False) -> torch.Tensor:
        key, parameter = self._kind.slots[name], self._inputs[weight]
        if (weight, key) not in self._slots:
            tensor = self._optimizer.state.get(parameter, _NO_STATE).get(key)
            if tensor is None:
                first = self._optimizer.defaults["initial_accumulator_value"] if key == "sum" else 0
                tensor = self._counts.vector.new_ones(()) if scalar else torch.full_like(parameter, first)
                self._fresh.append((weight, key))
            self._slots[weight, key] = self.shared.hold(tensor, f"{self._names[weight]}.{key}")
        return self._slots[weight, key]

    def install(self) -> None:
        """Give the optimizer the slots that it would make in its first step."""
        for weight, key in self._fresh:
            self._optimizer.state[self._inputs[weight]][key] = self._slots[weight, key]

    def uninstall(self) -> None:
        """The first call was refused."""
        state = self._optimizer.state
        for weight, key in self._fresh:
            del state[self._inputs[weight]][key]
            if not state[self._inputs[weight]]:
                del state[self._inputs[weight]]

    def holds(self, inputs: Sequence[Any]) -> bool:
        """Whether the optimizer still has these slots and switches. If so, the next call has its numbers."""
        state, numbers = self._optimizer.state, self._numbers.host()
        if self._current_form() != self._form:
            return False
        for (weight, key), slot in self._slots.items():
            if state.get(inputs[weight], _NO_STATE).get(key) is not slot:
                return False
        numbers[...] = [
            [*map(float, self._read_numbers(group)), *map(float, group["betas"] if self._has_betas else ())]
            for group in self._optimizer.param_groups
        ]
        return True
