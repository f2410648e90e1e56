"""What ``torch.compile(backend="staticgraph")`` loads, by the package's entry point."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import innermost_backend

from staticgraph.backends.options import CompileOptions
from staticgraph.cores import MOST_THREADS
from staticgraph.importers.torch.backend import report
from staticgraph.importers.torch.backend.splitting import split
from staticgraph.importers.torch.capture.axes import arguments_in, freeing, usual_axes
from staticgraph.importers.torch.capture.hooks import keeping_layers_whole


class _Backend:
    __name__ = "staticgraph"
    reset = staticmethod(report.forget_warnings)  # Called by ``torch.compiler.reset``.

    def __call__(
        self,
        module: torch.fx.GraphModule,
        examples: Sequence[Any],
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        """A ``mode`` speaks to PyTorch's own compiler. Dynamo traces again when the number of threads changes."""
        chosen = dict(options or {})
        if chosen.get("threads") is None and not os.environ.get("STATICGRAPH_THREADS"):
            chosen["threads"] = min(torch.get_num_threads(), MOST_THREADS)
        CompileOptions.checked("torch.compile", **chosen)
        return split(module, examples, chosen)


backend = _Backend()


def _is_ours(compiler: Any) -> bool:
    cutter = getattr(innermost_backend(compiler), "__self__", None)  # DistributedDataParallel puts one in between.
    inner = innermost_backend(getattr(cutter, "backend_compile_fn", compiler))
    return getattr(inner, "compiler_fn", inner) is backend


@contextlib.contextmanager
def _with_free_sizes(variables: Mapping[str, Any]) -> Iterator[None]:
    """An int among a frame's arguments is often a size too, such as the number of graphs in a batch."""
    if not torch._dynamo.config.automatic_dynamic_shapes:
        yield
        return
    counts = [re.escape(f"L[{name!r}]") + "$" for name, value in variables.items() if type(value) is int and value > 1]
    sources = ",".join([torch.compiler.config.dynamic_sources, *counts])
    with freeing(usual_axes(arguments_in(variables))), torch.compiler.config.patch(dynamic_sources=sources):
        yield


def _tracing_our_way(compile_frame: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo asks a backend nothing until it has a graph. The frames of any other backend pass through as they are."""

    @functools.wraps(compile_frame)
    def trace(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(compile_frame).bind(*args, **kwargs).arguments
        if not _is_ours(given["compiler_fn"]):
            return compile_frame(*args, **kwargs)
        with keeping_layers_whole(), torch._dynamo.config.patch(allow_rnn=True), _with_free_sizes(given["locals"]):
            return compile_frame(*args, **kwargs)

    return trace


convert_frame.compile_frame = _tracing_our_way(convert_frame.compile_frame)
