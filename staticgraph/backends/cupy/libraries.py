"""Finding NVIDIA's libraries."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import re
import sys
from pathlib import Path

from staticgraph.errors import BackendError

INSTALL = "pip install 'cupy-cuda12x[ctk]' (or 'cupy-cuda13x[ctk]' for CUDA 13)"
RELEASE = re.compile(r"(?:\.so\.|64_)(\d\d)")  # As in libnvrtc.so.12 and nvrtc64_120_0.dll.


def _found(name: str) -> str:
    """By the finder that CuPy uses. It loads the newest release that is installed."""
    return str(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path)


def _of_release(name: str, release: int) -> ctypes.CDLL:
    """Another release may need a newer driver than CuPy's, or have dropped this GPU."""
    file = f"lib{name}.so.{release}"
    for folder in sys.path:
        for in_wheel in Path(folder).glob(f"nvidia/*/lib/{file}"):
            # The wheels of NVRTC 13.0 do not tell the loader where this part of it lies.
            for builtins in in_wheel.parent.glob(f"lib{name}-builtins.so.{release}.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(in_wheel))
    path = _found(name)
    if (match := RELEASE.search(os.path.basename(path))) is None or int(match[1]) == release:
        return ctypes.CDLL(path)
    with contextlib.suppress(OSError):
        return ctypes.CDLL(file)
    raise BackendError(
        f"CuPy is built for CUDA {release}, but the only {name} found is {path}; "
        f"run pip install 'cupy-cuda{release}x[ctk]'"
    )


def load(name: str) -> ctypes.CDLL:
    """Of CuPy's release of CUDA, if CuPy is in use."""
    try:
        if (cupy := sys.modules.get("cupy")) is None:
            return ctypes.CDLL(_found(name))
        return _of_release(name, cupy.cuda.runtime.runtimeGetVersion() // 1000)
    except BackendError:
        raise
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise BackendError(f"the cupy backend cannot load {name} ({reason}); run {INSTALL}") from error
