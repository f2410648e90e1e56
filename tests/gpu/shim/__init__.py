"""A GPU emulated on the CPU, under the real executor: it replaces only CuPy, NVRTC and cuBLAS.

The generated CUDA is compiled as C++ (with ``CXX``, GCC 12 or later), and a block's threads run in turn from barrier to
barrier, forwards or backwards. New memory holds NaN. A test fails if it

- mixes host and device memory, uses freed memory, or writes next to an allocation;
- allocates, synchronizes or copies pageable memory during capture;
- lets the threads of a block reach different barriers;
- gives cuBLAS a wrong argument type, a short leading dimension or a result that overlaps an operand.

The shim cannot show that the real driver, CuPy and cuBLAS accept the calls in device.py and cublas.py, which follow
CuPy 14.3 and cuBLAS 12's header. Nor does it run CUDA's math library, the two PTX instructions that convert float16, or
NCCL.
"""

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
