"""cuBLAS through ctypes, since CuPy's wrappers refuse to run during stream capture."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_longlong, c_size_t, c_void_p

from staticgraph.backends.cupy import libraries
from staticgraph.backends.cupy.commands import Gemm
from staticgraph.backends.cupy.views import MOST_INT, column_pitch, transposed
from staticgraph.errors import BackendError
from staticgraph.ir.dtypes import FLOAT32, FLOAT64
from staticgraph.ir.program import Access

WORKSPACE_BYTES = 32 << 20  # What NVIDIA advises for its newest GPUs.
OP_N, OP_T = 0, 1
DEFAULT_MATH, TF32_TENSOR_OP_MATH = 0, 3
REAL_32F, COMPUTE_32F_FAST_16BF, DEFAULT_ALGORITHM = 0, 75, -1
GEMMS = {
    FLOAT32: ("cublasSgemmStridedBatched", ctypes.c_float),
    FLOAT64: ("cublasDgemmStridedBatched", ctypes.c_double),
}


class Blas:
    """A handle of our own, on one stream. With its workspace given, it allocates nothing during capture."""

    def __init__(self, stream: int, workspace: int) -> None:
        self.library, self.handle = libraries.load("cublas"), c_void_p()
        self._call("cublasCreate_v2", ctypes.byref(self.handle))
        self._call("cublasSetStream_v2", self.handle, c_void_p(stream))  # First, since it resets the workspace.
        self._call("cublasSetWorkspace_v2", self.handle, c_void_p(workspace), c_size_t(WORKSPACE_BYTES))

    def _call(self, name: str, *args: object) -> None:
        if status := getattr(self.library, name)(*args):
            raise BackendError(f"{name} failed with cuBLAS status {status}")

    def bind(self, gemm: Gemm, address: Callable[[Access], int], tf32: bool, bfloat16: bool) -> Callable[[], None]:
        """A function that puts this product on the stream."""
        a, b, c, accumulate = gemm
        if column_pitch(c) is None:  # cuBLAS writes by columns, so it gets the transpose of the whole product.
            a, b, c = transposed(b), transposed(a), transposed(c)
        (batch, rows, depth), columns = a.shape, c.shape[2]
        if max(batch, rows, depth, columns) > MOST_INT:
            raise BackendError(f"matmul: got {a.shape} and {b.shape}, and cuBLAS takes sizes up to {MOST_INT}")

        def matrix(stack: Access) -> tuple[object, ...]:
            pitch = column_pitch(stack) or column_pitch(transposed(stack))
            assert pitch is not None, stack
            kind = [c_int(REAL_32F)] * bfloat16
            return c_void_p(address(stack)), *kind, c_int(pitch), c_longlong(stack.strides[0] if batch > 1 else 0)

        name, real = GEMMS[c.dtype]
        alpha, beta = ctypes.pointer(real(1)), ctypes.pointer(real(accumulate))
        sizes = map(c_int, (*(OP_N if column_pitch(x) else OP_T for x in (a, b)), rows, columns, depth))
        args = (self.handle, *sizes, alpha, *matrix(a), *matrix(b), beta, *matrix(c), c_int(batch))
        if bfloat16:  # cuBLAS rounds the operands itself, for the tensor cores.
            name, args = "cublasGemmStridedBatchedEx", (*args, c_int(COMPUTE_32F_FAST_16BF), c_int(DEFAULT_ALGORITHM))

        def multiply() -> None:
            self._call("cublasSetMathMode", self.handle, c_int(TF32_TENSOR_OP_MATH if tf32 else DEFAULT_MATH))
            self._call(name, *args)

        return multiply
