"""The executors, and the choice between them."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.backends.options import CompileOptions
from staticgraph.backends.protocol import Backend
from staticgraph.errors import ArgumentError, BackendError
from staticgraph.ir.origin import warn_user

CLASSES = {"native": "NativeBackend", "numpy": "NumpyBackend", "cupy": "CupyBackend"}


def make_backend(name: str, options: CompileOptions) -> Backend:
    """A backend that can plan and print source, whether or not it can run here."""
    if not isinstance(name, str) or name not in CLASSES:
        raise ArgumentError(f"got backend={name!r}, expected one of {', '.join(CLASSES)}")
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{name}.backend"), CLASSES[name])(options)
    return backend


def warn_of_numpy(reason: str) -> None:
    warn_user(f"staticgraph runs on the slower numpy backend: {reason}")


_warn_once = functools.cache(warn_of_numpy)


def choose_backend(
    options: CompileOptions,
    *,
    is_only_preferred: bool = False,
    saved_code: Sequence[dict[str, Any]] = (),
    warn: Callable[[str], None] = _warn_once,
) -> Backend:
    """A backend that was asked for works or raises. Only the default, or a saved function's own, gives way."""
    by_environment = os.environ.get("STATICGRAPH_BACKEND") or None
    asked = by_environment if options.backend is None or is_only_preferred else options.backend
    first = (by_environment or "native") if options.backend is None else options.backend

    def checked(candidate: str) -> Backend:
        backend = make_backend(candidate, options)
        backend.saved_code = list(saved_code)
        backend.warn = None if candidate == asked else warn
        backend.check()
        return backend

    try:
        return checked(first)
    except BackendError as error:
        if first == asked:
            raise
        warn(str(error))
        return checked("numpy")
