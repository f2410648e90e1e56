"""A stand-in for libcublas, with the rules that NVIDIA documents for each call."""

import ctypes
import functools
from ctypes import POINTER, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p

import numpy as np
from ml_dtypes import bfloat16

from tests.gpu.shim.machine import Violation

TF32_MODE = 3


def _values(args, types):
    """ctypes passes a plain int as a C int, so each argument must carry the type of cublas_api.h."""
    if len(args) != len(types) or not all(map(isinstance, args, types)):
        raise Violation(f"cuBLAS takes {types}, and got {args}")
    return [arg[0] if hasattr(arg, "contents") else arg.value for arg in args]


def _to_tf32(x):
    return (np.array(x).view(np.uint32) & 0xFFFFE000).view(np.float32)


class Cublas:
    """It serves one handle. Calls give status 0, or raise."""

    def __init__(self, machine):
        self.machine, self.stream, self.workspace, self.mode = machine, machine.null_stream, None, 0
        self.cublasSgemmStridedBatched = functools.partial(self._gemm, c_float)
        self.cublasDgemmStridedBatched = functools.partial(self._gemm, c_double)

    def cublasGemmStridedBatchedEx(self, *args):
        """Only for float32 arrays, whose products may be those of bfloat16."""
        *plain, compute, algorithm = args
        kinds = [plain.pop(place).value for place in (17, 12, 8)]
        if (kinds, compute.value, algorithm.value) != ([0, 0, 0], 75, -1):
            raise Violation("expected CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_16BF and CUBLAS_GEMM_DEFAULT")
        return self._gemm(c_float, *plain, in_bfloat16=True)

    def _arguments(self, args, *types):
        handle, *rest = _values(args, (c_void_p, *types))
        if handle != id(self):
            raise Violation("not a cuBLAS handle")
        return rest

    def cublasCreate_v2(self, handle):
        self.machine.refuse_in_capture("creating a cuBLAS handle")
        ctypes.cast(handle, POINTER(c_void_p))[0] = id(self)
        return 0

    def cublasSetStream_v2(self, *args):
        self.stream, self.workspace = self.machine.streams[self._arguments(args, c_void_p)[0]], None
        return 0

    def cublasSetWorkspace_v2(self, *args):
        self.workspace = self._arguments(args, c_void_p, c_size_t)
        if self.workspace[0] % 256:
            raise Violation("cuBLAS's workspace is not aligned")
        return 0

    def cublasSetMathMode(self, *args):
        (self.mode,) = self._arguments(args, c_int)
        return 0

    def _stack(self, dtype, transposed, batch, rows, columns, address, pitch, step):
        stored = (columns, rows) if transposed else (rows, columns)
        if transposed not in (0, 1) or pitch < max(1, stored[0]) or step < 0 or address % dtype.itemsize:
            raise Violation(f"cuBLAS got matrices of {stored} with a leading dimension of {pitch} and stride {step}")
        strides = np.array([step, 1, pitch]) * dtype.itemsize
        nbytes = int(strides @ (np.array([batch, *stored]) - 1)) + dtype.itemsize
        held = self.machine.on_device(address, nbytes, "a matrix for cuBLAS")
        stack = np.ndarray((batch, *stored), dtype, held.bytes.data, address - held.start, strides)
        return stack.swapaxes(1, 2) if transposed else stack

    def _gemm(self, real, *args, in_bfloat16=False):
        matrix, scalar, dtype = (c_void_p, c_int, c_longlong), POINTER(real), np.dtype(real)
        values = self._arguments(args, *[c_int] * 5, scalar, *matrix, *matrix, scalar, *matrix, c_int)
        (op_a, op_b, m, n, k, alpha), beta, batch = values[:6], values[12], values[16]
        if self.workspace is None:
            self.machine.refuse_in_capture("an allocation by cuBLAS")
        else:
            self.machine.on_device(*self.workspace, "cuBLAS's workspace")
        rounds = self.mode == TF32_MODE and real is c_float
        self.machine.counts["products"] += 1

        def multiply():
            a, b = (
                self._stack(dtype, op_a, batch, m, k, *values[6:9]),
                self._stack(dtype, op_b, batch, k, n, *values[9:12]),
            )
            c = self._stack(dtype, 0, batch, m, n, *values[13:16])
            if np.shares_memory(c, a) or np.shares_memory(c, b) or np.shares_memory(c[:1], c[1:]):
                raise Violation("a result of cuBLAS overlaps another matrix")
            if in_bfloat16:
                a, b = (x.astype(bfloat16).astype(dtype) for x in (a, b))
            with np.errstate(all="ignore"):
                product = alpha * (_to_tf32(a) @ _to_tf32(b) if rounds else a @ b)
                c[...] = product + beta * c if beta else product

        self.stream.put(multiply)
        return 0
