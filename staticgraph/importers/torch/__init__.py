"""Models that are written in PyTorch. Nothing else imports torch, and this only when it is called."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from staticgraph.errors import BackendError

if TYPE_CHECKING:
    from staticgraph.importers.torch.module import TorchModel
    from staticgraph.importers.torch.step import TorchStep

__all__ = ["compile_torch", "from_torch"]


def _require_torch(where: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise BackendError(f'{where} needs PyTorch: pip install "staticgraph[torch]"')


def compile_torch(
    model: Any, optimizer: Any, loss_fn: Callable[..., Any], *, clip_norm: float | None = None, **options: Any
) -> TorchStep:
    """One call in place of ``zero_grad``, ``loss_fn(model, ...)``, ``backward`` and ``optimizer.step``.

    It takes the arguments of ``loss_fn`` after the model, and returns its result; of a tuple, the first is the loss.
    The model and the optimizer stay the caller's, and hold the trained values after each call. With ``optimizer=None``
    it only evaluates. ``clip_norm`` is that of ``clip_grad_norm_``, and ``options`` are those of ``sg.compile``.
    """
    _require_torch("compile_torch")
    from staticgraph.importers.torch.step import TorchStep

    return TorchStep(model, optimizer, loss_fn, clip_norm, options)


def from_torch(module: Any, example_inputs: Any, *, dynamic_shapes: Any = None) -> TorchModel:
    """A PyTorch module as an ``nn.Module``, with copies of its weights under their own names.

    ``.inputs`` has a placeholder for each example tensor. ``dynamic_shapes`` frees sizes, as in ``torch.export``.
    """
    _require_torch("from_torch")
    from staticgraph.importers.torch.module import TorchModel

    return TorchModel(module, example_inputs, dynamic_shapes)
