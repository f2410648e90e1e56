"""Python's side of signals.h."""

from __future__ import annotations

import ctypes
import functools
import threading
from dataclasses import replace

import numpy as np

from staticgraph.backends.native import contract
from staticgraph.ir.dtypes import Array


def _address(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


_PYTHON = contract.Python(
    main_thread=0,
    take_gil=_address("PyGILState_Ensure"),
    release_gil=_address("PyGILState_Release"),
    run_handlers=_address("PyErr_CheckSignals"),
    fetch_error=_address("PyErr_Fetch"),
)
_restore_error = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(_address("PyErr_Restore"))


@functools.lru_cache(8)
def _words(main_thread: int, openmp: int, threads: int) -> Array:
    return np.array(replace(_PYTHON, main_thread=main_thread, openmp=openmp, threads=threads).words(), np.uintp)


def python_record(openmp: int, threads: int) -> Array:
    """The words of an ``sg_python``. The identifier of a thread is the system's own."""
    return _words(threading.main_thread().ident or 0, openmp, threads).copy()


def raise_fetched(record: Array) -> None:
    """Raise what a signal handler raised during the call, which the record ends with."""
    _restore_error(*record[-3:].tolist())
