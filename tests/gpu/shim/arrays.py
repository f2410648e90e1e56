"""A stand-in for the part of the ``cupy`` module that staticgraph and its tests use."""

import contextlib
import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from tests.gpu.shim.kernels import Module
from tests.gpu.shim.machine import Allocation, Event, Violation


@dataclass(frozen=True)
class MemoryPointer:
    mem: Allocation
    ptr: int

    def __add__(self, nbytes):
        return MemoryPointer(self.mem, self.ptr + nbytes)


class DeviceArray:
    """Like CuPy's, it works on the current stream and never turns into a host array by itself."""

    def __init__(self, machine, shape, dtype=float, memptr=None, strides=None):
        self.machine, self.shape, self.dtype = machine, tuple(shape), np.dtype(dtype)
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize
        if memptr is None:
            allocation = Allocation(machine, self.nbytes, "device")
            memptr = MemoryPointer(allocation, allocation.start)
        self.data = memptr
        self._values = np.ndarray(shape, dtype, memptr.mem.bytes.data, memptr.ptr - memptr.mem.start, strides)

    def __array__(self, *args, **kwargs):
        raise Violation("a device array is used as a host array")

    @property
    def __cuda_array_interface__(self):
        return self._values.__array_interface__

    def __dlpack__(self, **options):
        return self

    def __dlpack_device__(self):
        return 2, 0

    def __getitem__(self, index):
        part = self._values[(*np.index_exp[index], ...)]
        return type(self)(part.shape, part.dtype, MemoryPointer(self.data.mem, part.ctypes.data), part.strides)

    def __setitem__(self, index, source):
        if not isinstance(source, DeviceArray):
            raise Violation("a host array is assigned to a device array")
        self.machine.current[-1].put(lambda: self._values.__setitem__(index, source._values))

    def __float__(self):
        return float(self.get())

    def fill(self, value):
        self.machine.current[-1].put(lambda: self._values.fill(value))

    def get(self):
        self.machine.current[-1].synchronize()
        return self._values.copy()

    def astype(self, dtype):
        copy = type(self)(self.shape, dtype)
        copy[...] = self
        return copy

    def min(self):
        return self.get().min()

    def max(self):
        return self.get().max()


class Device(contextlib.nullcontext):
    compute_capability = "90"

    def __init__(self, device=None):
        super().__init__(self)
        assert device in (None, 0)

    def use(self):
        return self


class Pinned(np.ndarray):
    """It keeps its allocation alive."""


def make_cupy(machine):
    class ndarray(DeviceArray):
        __init__ = functools.partialmethod(DeviceArray.__init__, machine)

    def asarray(value, order=None):
        if isinstance(value, ndarray):
            return value if order is None or value._values.flags.c_contiguous else value.astype(value.dtype)
        host = np.array(value)
        array = ndarray(host.shape, host.dtype)
        machine.current[-1].put(lambda: np.copyto(array._values, host))
        return array

    def alloc_pinned_memory(nbytes):
        allocation = Allocation(machine, nbytes, "pinned")
        memory = allocation.bytes.view(Pinned)
        memory.allocation = allocation
        return memoryview(memory)

    runtime = SimpleNamespace(getDeviceCount=lambda: 1, memcpyAsync=machine.memcpy, memsetAsync=machine.memset)
    runtime.runtimeGetVersion = lambda: 12090
    runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost, runtime.memcpyDeviceToDevice = 1, 2, 3
    cuda = SimpleNamespace(runtime=runtime, Device=Device, Event=Event, Stream=machine.stream)
    cuda.Module, cuda.alloc_pinned_memory = functools.partial(Module, machine), alloc_pinned_memory
    cuda.get_current_stream = lambda: machine.current[-1]
    return SimpleNamespace(
        machine=machine,
        cuda=cuda,
        ndarray=ndarray,
        empty=ndarray,
        asarray=asarray,
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=machine.pooled.clear),
        from_dlpack=lambda x: x.__dlpack__(),
    )
