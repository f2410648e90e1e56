"""The sizes that are free from the first trace on. Dynamo would trace once more when each first varies."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

FREE_AXES = "_dynamo_weak_dynamic_indices"


def arguments_in(value: Any) -> Iterator[Any]:
    """The tensors and numbers that a call was given, also inside a batch."""
    if isinstance(value, torch.Tensor | int | float):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from arguments_in(item)
    elif dataclasses.is_dataclass(value):
        yield from arguments_in(getattr(value, "__dict__", ()))


def usual_axes(arguments: Iterable[Any]) -> list[tuple[torch.Tensor, set[int]]]:
    """The batch and the length of a sequence. Others become free once they vary, since each makes a trace slower."""

    def axes(x: torch.Tensor) -> set[int]:
        usual = (0, 1) if x.ndim == 3 or not x.is_floating_point() else (0,)
        return {axis for axis in usual if axis < x.ndim and x.shape[axis] > 1}

    return [(x, axes(x)) for x in arguments if isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter)]


@contextlib.contextmanager
def freeing(axes: Sequence[tuple[torch.Tensor, set[int]]]) -> Iterator[None]:
    """The mark is on the user's tensors only meanwhile, so that later arguments pass the guards without it."""
    unmarked = [x for x, _ in axes if not hasattr(x, FREE_AXES)]
    try:
        for x, own in axes:
            vars(x).setdefault(FREE_AXES, own)
        yield
    finally:
        for x in unmarked:
            vars(x).pop(FREE_AXES, None)
