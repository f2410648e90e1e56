"""A GPU emulated on the CPU, under the real executor: it replaces only CuPy, NVRTC and cuBLAS."""

import sys
from contextlib import contextmanager

import pytest

from staticgraph.backends.cupy import device, libraries, nvrtc
from tests.gpu.shim.arrays import make_cupy
from tests.gpu.shim.blas import Cublas
from tests.gpu.shim.kernels import Compiler
from tests.gpu.shim.machine import Machine


@contextmanager
def emulated():
    """Inside, ``backend="cupy"`` runs. Gives the stand-in for the ``cupy`` module."""
    machine = Machine()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", make_cupy(machine))
        patch.setattr(nvrtc, "Compiler", Compiler)
        patch.setattr(libraries, "load", lambda name: {"cublas": Cublas}[name](machine))
        device.open_device.cache_clear()
        try:
            yield sys.modules["cupy"]
        finally:
            device.open_device.cache_clear()
