"""The executors, and the choice between them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from staticgraph.backends.cores import performance_cores
from staticgraph.backends.protocol import Backend
from staticgraph.errors import ArgumentError, BackendError
from staticgraph.ir.origin import warn_user
from staticgraph.ranks import place

CLASSES = {"native": "NativeBackend", "numpy": "NumpyBackend", "cupy": "CupyBackend"}
MOST_THREADS = 256


def _cgroup_cores(root: Path = Path("/")) -> float:
    """The least CPU quota of this process's cgroup and those above it, under cgroup v2 or v1."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return math.inf
    quotas = [math.inf]
    for _, controllers, group in memberships:
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, names = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / path for path in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # No quota reads "max" in v2, and -1 in v1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas.append(quota / period if quota > 0 and period > 0 else math.inf)
    return min(quotas)


def usable_cores() -> int:
    """Ranks that may run on the same cores divide them."""
    return min(max(1, math.ceil(min(performance_cores(), _cgroup_cores())) // place().sharing), MOST_THREADS)


def thread_count(threads: int | None = None) -> int:
    given = os.environ.get("STATICGRAPH_THREADS") or None if threads is None else threads
    if given is None:
        return usable_cores()
    if not str(given).strip().isdecimal() or not 1 <= int(given) <= MOST_THREADS:
        name = "STATICGRAPH_THREADS" if threads is None else "threads"
        raise ArgumentError(f"got {name}={given!r}, expected a whole number from 1 to {MOST_THREADS}")
    return int(given)


def make_backend(name: str, threads: int) -> Backend:
    """A backend that can plan and print source, whether or not it can run here."""
    if not isinstance(name, str) or name not in CLASSES:
        raise ArgumentError(f"got backend={name!r}, expected one of {', '.join(CLASSES)}")
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{name}.backend"), CLASSES[name])(threads)
    return backend


def warn_of_numpy(reason: str) -> None:
    warn_user(f"staticgraph runs on the slower numpy backend: {reason}")


_warn_once = functools.cache(warn_of_numpy)


def choose_backend(
    name: str | None,
    threads: int,
    *,
    preferred: str | None = None,
    saved_code: Sequence[dict[str, Any]] = (),
    warn: Callable[[str], None] = _warn_once,
) -> Backend:
    """A backend that was asked for works or raises. Only the default, or a ``preferred`` one, gives way."""
    asked = os.environ.get("STATICGRAPH_BACKEND") or None if name is None else name
    first = name if name is not None else preferred or asked or "native"

    def checked(candidate: str) -> Backend:
        backend = make_backend(candidate, threads)
        backend.requested, backend.saved_code = name or preferred, list(saved_code)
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
