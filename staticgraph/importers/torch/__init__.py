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

    **Results.** A result has no backward pass, so call ``backward`` inside the function. A gradient that the function
    zeroes before it uses it is left as ``None``. ``print`` and logging happen when the step has finished. A bad value
    in ``torch.distributions``, ``torch.normal``, ``torch.bernoulli`` or ``torch.multinomial`` raises ``BoundsError``.
    ``nn.TransformerEncoderLayer`` always adds a float mask, as PyTorch documents, where its fused evaluation takes any
    value but 0 for minus infinity. A mask in ``x[mask]`` must select something, and must not depend on trained weights
    or random values.

    Where PyTorch leaves a choice open, it may fall otherwise. That covers the order of equal values in ``sort`` and
    ``topk``, and the subgradient exactly at a kink of a margin loss, of ``clamp`` with tensor bounds or of 3-D
    ``grid_sample``. A norm with ``p < 1`` has no finite gradient at a zero.

    **Changes between calls.** Whatever the function reads is checked in each call, so every change takes effect:

    - New values in a weight, buffer or slot, and a new rate or momentum, cost nothing. A frozen weight is packed again.
    - A float in an argument, an attribute or a global costs one more trace, and is an input from then on.
    - A new batch size or length costs a plan for each range of sizes. A size of 1, another axis that varies for the
      first time, and a size that Python branches on are traced again.
    - A tensor that gets other memory, as by ``optimizer.load_state_dict``, costs a new function from the same trace.
    - ``train()``, ``eval()``, ``requires_grad``, a layer, a hook and any other Python value cost a new trace. The
      latest eight traces are kept, and the third warns and names what changed.

    A frozen weight in memory that PyTorch does not own alone, such as a mapped file's, is summed in each call to see
    whether it has changed. ``p.data = p.data.clone()`` spares that.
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

    Print the report, or read its attributes:

    - ``parts`` ran in staticgraph's kernels. Each has its ``origin``, its ``calls`` and a ``profile()``, which shows
      the forward and the backward pass on the latest arguments.
    - ``left`` holds the operators that PyTorch ran, each with its ``name``, its ``origin``, ``why`` it was left, and
      its calls.
    - ``breaks`` are the places where Dynamo ended a graph and Python went on, as at a branch on a tensor's value.
    """
    _require_torch("watch_torch")
    from staticgraph.importers.torch.backend.report import watch

    return watch()


def from_torch(module: Any, example_inputs: Any, *, dynamic_shapes: Any = None) -> TorchModel:
    """A PyTorch module as an ``nn.Module``, with copies of its weights under their own names.

    ``.inputs`` has a placeholder for each example tensor. ``dynamic_shapes`` frees sizes, as in ``torch.export``.

    Tied weights stay tied, and ``train=True`` acts as ``module.train()``. Sizes for which the trace does not hold are
    refused. The result is a graph without the module's Python, so its random values come from ``sg.seed``, and it
    leaves its inputs as they are. A module that updates buffers can be called once in a step. One that reads a Python
    value and then changes it is refused.
    """
    _require_torch("from_torch")
    from staticgraph.importers.torch.module import TorchModel

    return TorchModel(module, example_inputs, dynamic_shapes)
