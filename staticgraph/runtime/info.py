"""``sg.info``."""

from __future__ import annotations

import os
import platform
import shlex

import numpy as np

from staticgraph.backends import NAMES, backend_module
from staticgraph.backends.native.toolchain import find_toolchain
from staticgraph.backends.options import CompileOptions
from staticgraph.cores import thread_count
from staticgraph.errors import BackendError
from staticgraph.files.cache import cache_folder
from staticgraph.version import VERSION


def _availability(name: str, threads: int) -> str:
    try:
        backend_module(name).open_backend(CompileOptions(threads=threads))
    except BackendError as error:
        return f"unavailable: {' '.join(str(error).split())}"
    return "available"


def _compiler() -> tuple[str, str]:
    try:
        toolchain = find_toolchain()
    except BackendError:  # The native backend's row gives the reason.
        return "none", "unknown"
    return f"{shlex.join(toolchain.command)} ({toolchain.version})", f"{toolchain.vector_bytes * 8} bits"


def info() -> dict[str, str]:
    """What staticgraph finds on this machine, as text for people: versions, backends, compiler, threads and cache."""
    threads = thread_count()
    backends = {name: _availability(name, threads) for name in NAMES}
    default = "native" if backends["native"] == "available" else "numpy"
    if asked := os.environ.get("STATICGRAPH_BACKEND"):
        default = f"{asked} (from STATICGRAPH_BACKEND{'' if asked in NAMES else '; there is no such backend'})"
    compiler, width = _compiler()
    return {
        "staticgraph": f"{VERSION} (Python {platform.python_version()}, NumPy {np.__version__})",
        "default backend": default,
        **{f"backend {name}": status for name, status in backends.items()},
        "compiler": compiler,
        "vector width": width,
        "threads": str(threads),
        "cache folder": str(cache_folder()),
    }
