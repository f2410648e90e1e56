"""The Python that a trace has taken for granted, so that a change to it is noticed."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor

from staticgraph.errors import ArgumentError
from staticgraph.ir.origin import warn_user

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype})
_DEEPEST = 4  # Through containers, plain objects and functions. Modules are followed to any depth.
_NOT_READ_BY_FORWARD = frozenset(vars(torch.nn.Module())) - {
    *("training", "_parameters", "_buffers", "_modules"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
}


class Snapshot:
    """Plain values and the identity of all else, as far as some objects reach. It keeps alive what it has seen."""

    def __init__(self, *roots: Any) -> None:
        self.values: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self._seen: dict[int, Any] = {}
        self._add_all(roots, 0)
        self.key = (*self.values, *((id(x), x.requires_grad, x.dtype, x.shape) for x in self.tensors))

    def numbers(self) -> list[float]:
        """With the lengths of containers."""
        return [value for value in self.values if isinstance(value, int | float)]

    def _add_all(self, items: Any, depth: int) -> None:
        for item in items:
            if type(item) in _PLAIN:
                self.values.append(item)
            elif isinstance(item, torch.Tensor):
                self.tensors.append(item)
            elif isinstance(item, dict | list | tuple):
                self.values.append(len(item))
                if item and depth < _DEEPEST:
                    self._add_all(item.values() if isinstance(item, dict) else item, depth + 1)
            elif isinstance(item, np.ndarray | np.generic):
                self.values.append(item.item() if item.size == 1 else hash(item.tobytes()))
            else:
                self.values.append((id(item),))
                if id(item) not in self._seen:
                    self._seen[id(item)] = item
                    self._add_parts(item, depth + 1)

    def _add_parts(self, item: Any, depth: int) -> None:
        if isinstance(item, torch.nn.Module):
            self._add_all([value for name, value in vars(item).items() if name not in _NOT_READ_BY_FORWARD], 0)
        elif depth < _DEEPEST:
            self._add_all(_parts(item), depth)


def _parts(item: Any) -> list[Any]:
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if not isinstance(item, types.FunctionType):
        is_settings = not isinstance(item, type | types.ModuleType | torch.optim.Optimizer)
        return list(getattr(item, "__dict__", {}).values()) if is_settings else []
    if (item.__module__ or "").startswith(("torch.", "staticgraph.")):
        return []
    cells = [cell.cell_contents for cell in item.__closure__ or () if cell != types.CellType()]
    return [*cells, *(item.__globals__[name] for name in item.__code__.co_names if name in item.__globals__)]


def refuse_hooks(model: torch.nn.Module) -> None:
    everywhere = torch.nn.modules.module
    hooked = [name for name, part in model.named_modules() if part._backward_hooks or part._backward_pre_hooks]
    hooked += [name for name, p in model.named_parameters() if p._backward_hooks or p._post_accumulate_grad_hooks]
    hooked += ["every module"] * bool(everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks)
    if hooked:
        raise ArgumentError(
            f"{hooked[0] or 'the model'} has a backward hook, which a compiled step cannot run; remove it"
        )


@contextmanager
def watching_python(model: torch.nn.Module, function: Any) -> Iterator[None]:
    """Python runs only while it is traced, so whatever else it does happens once."""
    hooks = [
        hook for part in model.modules() for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
    ]
    before, held = Snapshot(model, function), [_fakes_held_by(hook) for hook in hooks]
    yield
    for hook, earlier in zip(hooks, held, strict=True):
        if _fakes_held_by(hook) - earlier:
            name = getattr(hook, "__name__", type(hook).__name__)
            raise ArgumentError(f"the hook {name} keeps a tensor, which no step would fill; return it from the loss")
    if Snapshot(model, function).numbers() != before.numbers():
        warn_user("the traced code changes Python values, which a step will not do again")


def _fakes_held_by(hook: Any) -> set[int]:
    return {id(x) for x in Snapshot(hook).tensors if isinstance(x, FakeTensor) or torch._is_functional_tensor(x)}
