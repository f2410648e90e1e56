"""The native backend's table of heavy operators."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from staticgraph.backends.native import matmul
from staticgraph.backends.native.convolution import forward
from staticgraph.backends.native.convolution.gradient import GradientKernel
from staticgraph.backends.native.cpu import Machine
from staticgraph.backends.native.image import Builder
from staticgraph.backends.native.scatter import ScatterKernel
from staticgraph.ir.program import Kernel
from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.convolution import Convolution, Deconvolution, FilterGradient
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.indexing import ScatterAdd
from staticgraph.ops.shaping import Ints


class Lowering(NamedTuple):
    builder: Callable[[Kernel, Tensor, Machine], Builder] | None = None  # None if ``rewrite`` always replaces it.
    # From the node, and which of its operands stand still, to the backend's own operators; or the same node.
    rewrite: Callable[[Tensor, Collection[int], Machine], Tensor] | None = None
    epilogue_columns: Callable[[Tensor], Ints] | None = None  # None if it takes no epilogue.
    fused_loads: Ints = ()  # The operands that it can compute while it reads them.


def _all_but_the_first(node: Tensor) -> Ints:
    return tuple(range(1, node.ndim))


HEAVY = Table[Lowering](
    "the native backend",
    {
        Einsum: Lowering(matmul.MatmulKernel, matmul.pack_steady_weights, matmul.column_axes),
        matmul.PackedEinsum: Lowering(matmul.MatmulKernel, epilogue_columns=matmul.column_axes),
        Convolution: Lowering(rewrite=forward.lower),
        Deconvolution: Lowering(rewrite=forward.lower),
        forward.PackFilters: Lowering(forward.PackKernel),
        forward.PlannedConvolution: Lowering(
            forward.ConvolutionKernel, epilogue_columns=lambda node: (1,), fused_loads=(0,)
        ),
        FilterGradient: Lowering(GradientKernel, epilogue_columns=_all_but_the_first, fused_loads=(0, 1)),
        ScatterAdd: Lowering(ScatterKernel, epilogue_columns=_all_but_the_first),
    },
)
