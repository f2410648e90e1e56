"""Matrix products, determinants and Einstein sums."""

from __future__ import annotations

import functools

import staticgraph.functions as F
from staticgraph.errors import ShapeError
from staticgraph.forms.integers import multilinear
from staticgraph.importers.onnx.call import Call, Converter, floating, plain
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import ANY, same_dtype


def _matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return cast(multilinear(F.matmul, *same_dtype("matmul", (a, b), ANY)), a.dtype)


def _gemm(call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.ndim != 2 or (a.ndim != 2 and call.node.version < 29):  # Since then, A may have any number of axes.
        raise ShapeError(f"got {a.shape} and {b.shape}, expected two matrices")
    product = functools.partial(F.matmul, transa=bool(call["transA"]), transb=bool(call["transB"]))
    y, alpha, beta = multilinear(product, a, b), call["alpha"], call["beta"]
    if not is_float(y.dtype) and alpha.is_integer() and beta.is_integer():
        alpha, beta = int(alpha), int(beta)
    else:
        y = floating(y)
    if alpha != 1:
        y = y * alpha
    if c is not None and beta != 0:
        y = y + broadcast(cast(c, y.dtype) if beta == 1 else cast(c, y.dtype) * beta, y.shape)
    return cast(y, a.dtype)


def _einsum(call: Call, *xs: Tensor) -> Tensor:
    product = functools.partial(F.einsum, call["equation"])
    return cast(multilinear(product, *same_dtype("einsum", xs, ANY)), xs[0].dtype)


CONVERTERS: dict[str, Converter] = {"Det": plain(F.det), "Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
