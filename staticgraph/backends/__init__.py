"""The backends, and the choice between them."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, cast

from staticgraph.backends.options import CompileOptions
from staticgraph.backends.protocol import Backend, SavedCode
from staticgraph.errors import ArgumentError, BackendError
from staticgraph.ir.origin import warn_user
from staticgraph.ir.program import Program
from staticgraph.ir.target import Target

NAMES = ("native", "numpy", "cupy")


class BackendModule(Protocol):
    """The functions of each backend's ``backend.py``."""

    def make_target(self, options: CompileOptions) -> Target:
        """It needs no device and no C compiler."""

    def source(self, program: Program, target: Any) -> str:
        """The generated code of a program that was planned for ``make_target``'s target."""

    def open_backend(self, options: CompileOptions, saved_code: SavedCode = (), workers: int | None = None) -> Backend:
        """Raise ``BackendError`` if it cannot run here. ``workers`` may be fewer threads than plans are made for."""


def backend_module(name: str) -> BackendModule:
    if not isinstance(name, str) or name not in NAMES:
        raise ArgumentError(f"got backend={name!r}, expected one of {', '.join(NAMES)}")
    return cast(BackendModule, importlib.import_module(f"{__name__}.{name}.backend"))


def warn_of_numpy(reason: str) -> None:
    warn_user(f"staticgraph runs on the slower numpy backend: {reason}")


_warn_once = functools.cache(warn_of_numpy)


def choose_backend(
    options: CompileOptions,
    *,
    is_only_preferred: bool = False,
    saved_code: SavedCode = (),
    workers: int | None = None,
    warn: Callable[[str], None] = _warn_once,
) -> Backend:
    """A backend that was asked for works or raises. Only the default, or a saved function's own, gives way."""
    by_environment = os.environ.get("STATICGRAPH_BACKEND") or None
    asked = by_environment if options.backend is None or is_only_preferred else options.backend
    first = (by_environment or "native") if options.backend is None else options.backend

    def opened(name: str) -> Backend:
        backend = backend_module(name).open_backend(options, saved_code, workers)
        return backend if name == asked else replace(backend, warn_of_fallback=warn)

    try:
        return opened(first)
    except BackendError as error:
        if first == asked:
            raise
        warn(str(error))
        return opened("numpy")
