"""Models that are written in PyTorch. Nothing else imports torch, and this only when it is called."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from staticgraph.errors import BackendError, DTypeError

if TYPE_CHECKING:
    from staticgraph.importers.torch.backend.report import TorchReport
    from staticgraph.importers.torch.module import TorchModel

__all__ = ["compile_torch", "from_torch", "watch_torch"]


def _require_torch(where: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise BackendError(f'{where} needs PyTorch: pip install "staticgraph[torch]"')


def compile_torch(
    model: Any = None,
    optimizer: Any = None,
    loss_fn: Callable[..., Any] | None = None,
    *,
    clip_norm: float | None = None,
    **options: Any,
) -> Any:
    """A PyTorch training step as one call into C, with eager PyTorch's results.

    ``compile_torch(function)``, also as a decorator, takes a function that calls ``backward`` and its optimizers
    itself. What cannot be one graph is refused before anything changes.

    ``compile_torch(model, optimizer, loss_fn)`` is short for ``zero_grad``, ``loss_fn(model, ...)``, ``backward`` and
    ``optimizer.step``. The step takes the arguments of ``loss_fn`` after the model, and returns its result, detached.
    The loss is the first of a tuple, or the entry ``"loss"`` of a dict. With ``optimizer=None`` it only evaluates.
    ``clip_norm`` is that of ``clip_grad_norm_``. In both forms, ``options`` are those of ``sg.compile``.
    """
    _require_torch("compile_torch")
    from staticgraph.importers.torch.running.short_form import training_step
    from staticgraph.importers.torch.running.step import TorchStep

    if optimizer is not None or loss_fn is not None or clip_norm is not None:
        return TorchStep(training_step(model, optimizer, loss_fn, clip_norm), options)
    if model is None:
        return functools.partial(compile_torch, **options)
    if not callable(model):
        raise DTypeError(f"compile_torch: got {type(model).__name__}, expected a function")
    return TorchStep(model, options)


def watch_torch() -> AbstractContextManager[TorchReport]:
    """A report of what ``torch.compile(backend="staticgraph")`` runs inside the ``with`` block.

    It lists the compiled ``parts``, each with a ``profile()``, what is ``left`` to PyTorch, and Dynamo's ``breaks``.
    """
    _require_torch("watch_torch")
    from staticgraph.importers.torch.backend.report import watch

    return watch()


def from_torch(module: Any, example_inputs: Any, *, dynamic_shapes: Any = None) -> TorchModel:
    """A PyTorch module as an ``nn.Module``, with copies of its weights under their own names.

    ``.inputs`` has a placeholder for each example tensor. ``dynamic_shapes`` frees sizes, as in ``torch.export``.
    """
    _require_torch("from_torch")
    from staticgraph.importers.torch.module import TorchModel

    return TorchModel(module, example_inputs, dynamic_shapes)
