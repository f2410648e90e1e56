"""Every call to CuPy. All functions of a process share one GPU and one stream, which is idle between their calls."""

from __future__ import annotations

import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from staticgraph.backends.cupy import cublas, nvrtc
from staticgraph.backends.cupy.commands import BLOCK, Launch
from staticgraph.backends.cupy.libraries import INSTALL
from staticgraph.errors import BackendError, DTypeError, MemoryLimitError
from staticgraph.ir.dtypes import Array, DType
from staticgraph.ops.shaping import Ints
from staticgraph.ranks import place

BYTE = np.dtype(np.uint8)
DLPACK_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged.


def _import_cupy() -> tuple[Any, int]:
    """CuPy, and the number of GPUs."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        reason = " ".join(str(error).split())[:200]
        raise BackendError(f"the cupy backend needs CuPy and an NVIDIA GPU ({reason}); run {INSTALL}") from error
    try:
        count, reason = cupy.cuda.runtime.getDeviceCount(), "no device"
    except RuntimeError as error:
        count, reason = 0, str(error)
    if not count:
        raise BackendError(
            f"the cupy backend finds no NVIDIA GPU ({reason}); install NVIDIA's driver, and check CUDA_VISIBLE_DEVICES"
        )
    return cupy, count


class Device:
    """Its methods are for use inside ``with device.active()``."""

    def __init__(self) -> None:
        self.cupy, count = _import_cupy()
        cuda = self.cupy.cuda
        self.runtime, self.process, self.compiler = cuda.runtime, os.getpid(), nvrtc.Compiler()
        self._lock = threading.RLock()
        self._modules: dict[str, Any] = {}  # Kept for good: unloading one could break a capture that is under way.
        try:
            self.gpu = cuda.Device(place().local_rank % count if place().size > 1 else None)
            self.gpu.use()
            self.stream = cuda.Stream(non_blocking=True)
            self._caller_done = cuda.Event(disable_timing=True)
        except RuntimeError as error:
            raise BackendError(f"the cupy backend cannot use the GPU: {error}") from error
        self.architecture = self.compiler.architecture(int(self.gpu.compute_capability))
        self._blas_workspace = self.empty((cublas.WORKSPACE_BYTES,))
        self.blas = cublas.Blas(self.stream.ptr, self._blas_workspace.data.ptr)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes the GPU current in this thread, and keeps other threads off its stream."""
        if os.getpid() != self.process:
            raise BackendError("CUDA cannot be used in a forked child; start it with multiprocessing's 'spawn' method")
        with self._lock, self.gpu:
            yield

    def empty(self, shape: Ints, dtype: DType = BYTE) -> Any:
        """The caller's stream may still be using this memory, until ``follow_caller``."""
        try:
            return self.cupy.empty(shape, dtype)
        except MemoryError as error:
            nbytes = int(np.prod(shape)) * dtype.itemsize
            message = f"the GPU has no room for {nbytes} more bytes; use smaller sizes, or set memory_limit"
            raise MemoryLimitError(message, nbytes) from error

    def release_unused(self) -> None:
        """CuPy's pool keeps the memory of arrays that are gone, even where it is too small for the next one."""
        self.cupy.get_default_memory_pool().free_all_blocks()

    def pinned(self, shape: Ints, dtype: DType) -> Array:
        count = int(np.prod(shape))
        memory = self.cupy.cuda.alloc_pinned_memory(max(1, count * dtype.itemsize))
        return np.frombuffer(memory, dtype, count).reshape(shape)

    def adopt(self, value: Any) -> Any | None:
        """``value`` as a dense CuPy array on this GPU, if it is on any."""
        try:
            if not isinstance(value, self.cupy.ndarray):
                if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in DLPACK_GPU:
                    value = self.cupy.from_dlpack(value)
                elif not hasattr(value, "__cuda_array_interface__"):
                    return None
            return self.cupy.asarray(value, order="C")
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise DTypeError(f"got a {type(value).__name__} on the GPU that CuPy cannot read: {error}") from error

    def view(self, memory: Any, start: int, shape: Ints, dtype: DType, byte_strides: Ints) -> Any:
        return self.cupy.ndarray(shape, dtype, memory.data + start, byte_strides)

    def follow_caller(self) -> None:
        """What is put on our stream from now on waits for what is on CuPy's current one."""
        self.stream.wait_event(self.cupy.cuda.get_current_stream().record(self._caller_done))

    def upload(self, address: int, host: Array) -> None:
        self._copy(address, host.ctypes.data, host.nbytes, self.runtime.memcpyHostToDevice)

    def download(self, host: Array, address: int) -> None:
        self._copy(host.ctypes.data, address, host.nbytes, self.runtime.memcpyDeviceToHost)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._copy(target, source, nbytes, self.runtime.memcpyDeviceToDevice)

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        if nbytes:
            self.runtime.memcpyAsync(target, source, nbytes, kind, self.stream.ptr)

    def clear(self, address: int, nbytes: int) -> None:
        self.runtime.memsetAsync(address, 0, nbytes, self.stream.ptr)

    def synchronize(self) -> None:
        try:
            self.stream.synchronize()
        except RuntimeError as error:
            raise BackendError(f"the GPU failed: {error}") from error

    def has_all(self, launches: Sequence[Launch]) -> bool:
        return all(launch.text in self._modules for launch in launches)

    def compile(self, launches: Sequence[Launch], threads: int) -> None:
        """Unlike the other methods, it leaves the GPU to other threads meanwhile."""
        missing = list(dict.fromkeys(launch.text for launch in launches if launch.text not in self._modules))
        cubins = nvrtc.cubins(missing, self.compiler, self.architecture, threads)
        loaded: dict[bytes, Any] = {}
        with self.active():
            for text, cubin in cubins.items():
                if cubin not in loaded:
                    loaded[cubin] = self.cupy.cuda.Module()
                    loaded[cubin].load(cubin)
                self._modules.setdefault(text, loaded[cubin])

    def bind(self, launch: Launch, words: Sequence[int]) -> Callable[[], None]:
        """A function that puts a compiled kernel on the stream, with these addresses and numbers."""
        function = self._modules[launch.text].get_function(launch.name)
        return functools.partial(function, (launch.blocks,), (BLOCK,), tuple(map(np.int64, words)), stream=self.stream)

    def capture(self, calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """A function that puts on the stream, as one CUDA graph, all that ``calls`` would."""
        self.stream.begin_capture()
        try:
            for call in calls:
                call()
        finally:
            graph = self.stream.end_capture()
        return functools.partial(graph.launch, self.stream)


@functools.cache
def open_device() -> Device:
    return Device()
