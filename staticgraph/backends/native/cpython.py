"""What signals.h and call.h need of the interpreter and of NumPy."""

from __future__ import annotations

import ctypes
import enum
import functools
import importlib
import sys
import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from staticgraph.backends.native import call_contract, contract
from staticgraph.ir.dtypes import UINT8, Array

NEW_FROM_DESCR = 94  # The place of PyArray_NewFromDescr in NumPy's table of functions.
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


class Method(enum.IntEnum):
    """The functions of call.h, in its order."""

    RUN = 0
    RESIZE = 1
    TAKES = 2
    RUN_BRIEFLY = 3


def _address(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def _numpy_function(place: int) -> int:
    open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return int(open_capsule(_address("PyCapsule_GetPointer"))(capsule, None)[place])


_PYTHON = contract.Python(
    main_thread=0,
    take_gil=_address("PyGILState_Ensure"),
    release_gil=_address("PyGILState_Release"),
    run_handlers=_address("PyErr_CheckSignals"),
    fetch_error=_address("PyErr_Fetch"),
)
_API = call_contract.Api(
    header_bytes=object.__basicsize__,
    array_type=id(np.ndarray),
    byte_dtype=id(UINT8),
    new_array=_numpy_function(NEW_FROM_DESCR),
    new_function=_address("PyCFunction_NewEx"),
    length=_address("PyTuple_Size"),
    item=_address("PyTuple_GetItem"),
    append=_address("PyList_Append"),
    list_item=_address("PyList_GetItem"),
    compare=_address("PyObject_RichCompareBool"),
    to_int=_address("PyLong_AsSsize_t"),
    from_int=_address("PyLong_FromSsize_t"),
    hold=_address("Py_IncRef"),
    drop=_address("Py_DecRef"),
    clear_error=_address("PyErr_Clear"),
    release_gil=_address("PyEval_SaveThread"),
    take_gil=_address("PyEval_RestoreThread"),
)
_api_words = (ctypes.c_size_t * _API.word_count())(*_API.words())
_restore_error = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(_address("PyErr_Restore"))


def connector(address: int) -> Callable[[Method, Array], Callable[..., int]]:
    """Given ``sg_connect``. It makes a built-in function of a method and the words of its struct, which that keeps."""
    connect = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.py_object)(address)
    return functools.partial(connect, _api_words)


@functools.lru_cache(8)
def _words(main_thread: int, openmp: int, threads: int) -> Array:
    return np.array(replace(_PYTHON, main_thread=main_thread, openmp=openmp, threads=threads).words(), np.uintp)


def python_record(openmp: int, threads: int) -> Array:
    """The words of an ``sg_python``. The identifier of a thread is the system's own."""
    return _words(threading.main_thread().ident or 0, openmp, threads).copy()


def raise_fetched(record: Array) -> None:
    """Raise what a signal handler raised during the call, which the record ends with."""
    _restore_error(*record[-3:].tolist())
