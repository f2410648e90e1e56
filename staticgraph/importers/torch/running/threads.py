"""PyTorch's threads. They spin for a while after each of its operators, so our kernels run on them too."""

from __future__ import annotations

import contextlib
import ctypes
from pathlib import Path

import torch

from staticgraph.runtime.function import Function

FORKED_WITHOUT_EXEC = 0x40  # Among Linux's flags of a process.


def _is_forked() -> bool:
    """OpenMP would wait there for the threads of the parent."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & FORKED_WITHOUT_EXEC)


def on_pytorchs_threads(function: Function) -> Function:
    """Only on Linux, and only if it wants as many, since OpenMP would otherwise end threads and start others."""
    with contextlib.suppress(OSError, AttributeError):
        if function.threads == torch.get_num_threads() and not _is_forked():
            entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel
            function.borrow_threads(ctypes.cast(entry, ctypes.c_void_p).value or 0)
    return function
