"""Matrix products, determinants and Einstein sums."""

from __future__ import annotations

import staticgraph.functions as F
from staticgraph.errors import ShapeError
from staticgraph.importers.onnx.call import Call, Converter, floating, plain
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import ANY, same_dtype


def _matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    a, b = same_dtype("matmul", (a, b), ANY)
    return cast(F.matmul(floating(a), floating(b)), a.dtype)


def _gemm(call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.ndim != 2 or (a.ndim != 2 and call.node.version < 29):  # Since then, A may have any number of axes.
        raise ShapeError(f"got {a.shape} and {b.shape}, expected two matrices")
    y = F.matmul(floating(a), floating(b), bool(call["transA"]), bool(call["transB"]))
    if call["alpha"] != 1:
        y = y * call["alpha"]
    if c is not None and call["beta"] != 0:
        y = y + broadcast(floating(c) if call["beta"] == 1 else floating(c) * call["beta"], y.shape)
    return cast(y, a.dtype)


def _einsum(call: Call, *xs: Tensor) -> Tensor:
    return cast(F.einsum(call["equation"], *map(floating, same_dtype("einsum", xs, ANY))), xs[0].dtype)


CONVERTERS: dict[str, Converter] = {"Det": plain(F.det), "Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
