"""Finding NVIDIA's libraries."""

from __future__ import annotations

import ctypes
import importlib

from staticgraph.errors import BackendError

INSTALL = "pip install 'cupy-cuda12x[ctk]' (or 'cupy-cuda13x[ctk]' for CUDA 13)"


def load(name: str) -> ctypes.CDLL:
    """Through the finder that CuPy uses, so that both get the same copy."""
    try:
        return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise BackendError(f"the cupy backend cannot load {name} ({reason}); run {INSTALL}") from error
