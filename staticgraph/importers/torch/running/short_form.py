"""``compile_torch(model, optimizer, loss_fn)``, as a function for ``compile_torch(function)``."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from staticgraph.errors import DTypeError
from staticgraph.functions.checks import within
from staticgraph.importers.torch.capture.stand_ins import all_weights, backward, refuse


def _loss_in(result: Any) -> Any:
    if isinstance(result, Mapping):
        if "loss" not in result and len(result) != 1:
            refuse("loss_fn gave a dict of several entries, and none is called 'loss'")
        return _loss_in(result["loss"] if "loss" in result else next(iter(result.values())))
    if isinstance(result, list | tuple) and result:
        return _loss_in(result[0])
    if not isinstance(result, torch.Tensor) or result.numel() != 1 or not result.is_floating_point():
        refuse("loss_fn gave no loss of one float")
    return result


def training_step(model: Any, optimizer: Any, loss_fn: Any, clip_norm: float | None) -> Callable[..., Any]:
    if not isinstance(model, torch.nn.Module) or not callable(loss_fn):
        got = f"{type(model).__name__} and {type(loss_fn).__name__}"
        raise DTypeError(f"compile_torch: got {got}, expected a torch.nn.Module and a function for its loss")
    if clip_norm is not None:
        clip_norm = within("compile_torch", "clip_norm", clip_norm, 0)

    def step(*args: Any, **kwargs: Any) -> Any:
        if optimizer is not None:
            optimizer.zero_grad()
        with torch.enable_grad():
            result = loss_fn(model, *args, **kwargs)
        if optimizer is not None:
            weights = [weight for weight in all_weights(optimizer) if weight.requires_grad]
            backward(_loss_in(result), inputs=weights)
            if not any([weight.grad is not None for weight in weights]):  # noqa: C419
                refuse("the loss depends on no parameter that the optimizer trains")
            if clip_norm is not None:
                torch.nn.utils.clip_grad_norm_(weights, clip_norm)
            optimizer.step()
        return tree_map_only(torch.Tensor, torch.Tensor.detach, result)

    step.__signature__ = inspect.signature(functools.partial(loss_fn, model))  # type: ignore[attr-defined]
    return step
