"""The native backend's table of heavy operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, cast

from staticgraph.backends.native import attention, fourier, integers, matmul, scatter
from staticgraph.backends.native.as_reductions import product_with_a_vector
from staticgraph.backends.native.convolution import forward
from staticgraph.backends.native.convolution.gradient import GradientKernel
from staticgraph.backends.native.cpu import Machine
from staticgraph.backends.native.image import Builder
from staticgraph.backends.native.linalg import LinalgKernel
from staticgraph.backends.native.loops import LoopKernel
from staticgraph.backends.native.microkernels import BF16, F32, F64
from staticgraph.backends.native.put import FirstEqualKernel, PutKernel
from staticgraph.backends.native.rows import RowKernel
from staticgraph.backends.native.sort import SortKernel
from staticgraph.backends.native.steps import StepsKernel
from staticgraph.backends.native.unit import Unit, driver
from staticgraph.codegen.gathers import Extended
from staticgraph.errors import BackendError
from staticgraph.ir.dtypes import FLOAT32
from staticgraph.ir.program import Kernel
from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Several, Tensor
from staticgraph.ops.attention import Attention, AttentionGradient
from staticgraph.ops.convolution import Convolution, Deconvolution, FilterGradient
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.extension import Extend
from staticgraph.ops.fourier import Fft, Irfft, Rfft
from staticgraph.ops.indexing import FirstEqual, Put, ScatterAdd
from staticgraph.ops.linalg import Cholesky, Lu, LuSolve, TriangularSolve
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.planned_loop import PlannedLoop
from staticgraph.ops.precision import is_product
from staticgraph.ops.row_folds import ScatterExtreme
from staticgraph.ops.shaping import Ints
from staticgraph.ops.widening import is_widened

Rewrite = Callable[[Tensor, Collection[int], Machine], Tensor]


class Lowering(NamedTuple):
    builder: Callable[[Kernel, Tensor, Machine], Builder] | None = None  # None if ``rewrite`` always replaces it.
    # From the node, and which of its operands stand still, to the backend's own operators; or the same node.
    rewrite: Rewrite | None = None
    epilogue_columns: Callable[[Tensor], Ints] | None = None  # None if it takes no epilogue.
    fused_loads: Ints = ()  # The operands that it can compute while it reads them.
    looks_up: bool = False  # It reads each element of those once, and can take it from a table by an index.
    widening_loads: Ints = ()  # As fused ones, but only from a narrow value. It has faster ways to read a plain one.
    # Whether it can read this operand, or write this result, where that is stored as bfloat16.
    takes_narrow: Callable[[Tensor, Tensor], bool] = lambda node, x: False
    driver: str | None = None  # The header that it most likely needs, of those that take long to compile.
    keeps: Callable[[Tensor], bool] = lambda composite: True  # Otherwise a composite is expanded.

    def fuses_load(self, node: Tensor, operand: int) -> bool:
        return operand in self.fused_loads or (operand in self.widening_loads and is_widened(node.inputs[operand]))


def _all_but_the_first(node: Tensor) -> Ints:
    return tuple(range(1, node.ndim))


def _all(node: Tensor, x: Tensor) -> bool:
    return True


def _unless_in_integers(rewrite: Rewrite) -> Rewrite:
    def either(node: Tensor, invariant: Collection[int], machine: Machine) -> Tensor:
        lowered = integers.lower(node, invariant, machine)
        return rewrite(node, invariant, machine) if lowered is node else lowered

    return either


def _plain_product(node: Tensor, invariant: Collection[int], machine: Machine) -> Tensor:
    """The driver keeps the products that it can speed up: by packing weights once, or in a lower precision."""
    if invariant or machine.precision != "float32" or any(map(is_widened, node.inputs)):
        return matmul.pack_invariant_weights(node, invariant, machine)
    return product_with_a_vector(node)


def _in_one_pass(node: Tensor, invariant: Collection[int], machine: Machine) -> Tensor:
    op = cast(Extend, node.op)
    return Extended(op.before, op.after, op.mode)(*node.inputs)


def machine_for(node: Tensor, machine: Machine) -> Machine:
    dtype = node.op.result(0, node).dtype if isinstance(node.op, Several) else node.dtype
    # Whoever asks for float64 wants its accuracy.
    winograd = machine.winograd and dtype == FLOAT32 and not machine.cpu.portable
    return _machine(
        machine.cpu, F64 if dtype.itemsize == 8 else F32, machine.threads, winograd, machine.serves, machine.precision
    )


_machine = functools.cache(Machine)


def precision_of(kernel: Kernel, machine: Machine) -> str | None:
    node = kernel.anchor
    if node is None or not (is_product(node) or isinstance(node.op, attention.BlockedAttention)):
        return None
    if isinstance(node.op, forward.Planned) and node.op.problem.machine.is_integer:
        return "int8"
    is_paired = machine.in_pairs and cast(matmul.MatmulKernel, builder_of(kernel, machine)).machine.operand == BF16
    return "bfloat16" if is_paired else node.inputs[0].dtype.name


def builder_of(kernel: Kernel, machine: Machine) -> Builder:
    node = kernel.anchor
    if node is None:
        return (LoopKernel if kernel.row_axis is None else RowKernel)(kernel, machine_for(kernel.body[-1], machine))
    builder = HEAVY[node.op].builder
    if builder is None:
        raise BackendError(f"the native backend has no kernel for {node.op.name!r} as it stands")
    return builder(kernel, node, machine if isinstance(node.op, PlannedLoop) else machine_for(node, machine))


def likely_drivers(nodes: Iterable[Tensor], machine: Machine) -> list[Unit]:
    """For a graph that has yet to be planned. Under int8, few products stay with the driver of their operator."""
    heavy = (node for node in nodes if node.op in HEAVY and node.inputs[0].dtype == FLOAT32 and node.ndim != 1)
    stems = dict.fromkeys(filter(None, (HEAVY[node.op].driver for node in heavy)))
    operand = {"float32": F32, "bfloat16": (machine.in_pairs or machine).operand}.get(machine.precision)
    return [driver(f"{stem}.h", f"sg_run_{stem}", operand.c_type) for stem in stems if operand]


_SCATTER = Lowering(scatter.ScatterKernel, epilogue_columns=_all_but_the_first, fused_loads=(0,), looks_up=True)
HEAVY: Table[Lowering] = Table(
    "the native backend",
    {
        Einsum: Lowering(
            matmul.MatmulKernel,
            _unless_in_integers(_plain_product),
            matmul.column_axes,
            widening_loads=(0, 1),
            takes_narrow=_all,
            driver="matmul",
        ),
        matmul.PackedEinsum: Lowering(
            matmul.MatmulKernel, epilogue_columns=matmul.column_axes, widening_loads=(0, 1), takes_narrow=_all
        ),
        integers.IntegerEinsum: Lowering(
            forward.ConvolutionKernel,
            epilogue_columns=integers.column_axes,
            fused_loads=(0,),
            takes_narrow=lambda node, x: x not in node.inputs[1:],
        ),
        Convolution: Lowering(rewrite=_unless_in_integers(forward.lower), driver="convolution"),
        Deconvolution: Lowering(rewrite=_unless_in_integers(forward.lower), driver="convolution"),
        forward.PackFilters: Lowering(forward.PackKernel),
        forward.PlannedConvolution: Lowering(
            forward.ConvolutionKernel,
            epilogue_columns=lambda node: (1,),
            fused_loads=(0,),
            takes_narrow=lambda node, x: x not in node.inputs[1:],
        ),
        FilterGradient: Lowering(
            GradientKernel,
            epilogue_columns=_all_but_the_first,
            fused_loads=(0, 1),
            takes_narrow=_all,
            driver="filter_gradient",
        ),
        Attention: Lowering(rewrite=attention.lower, keeps=attention.keeps, driver="attention"),
        AttentionGradient: Lowering(rewrite=attention.lower, keeps=attention.keeps, driver="attention_gradient"),
        attention.BlockedAttention: Lowering(
            attention.AttentionKernel, widening_loads=(2, 3), takes_narrow=attention.takes_narrow
        ),
        attention.BlockedAttentionGradient: Lowering(
            attention.AttentionKernel, widening_loads=(2, 3), takes_narrow=attention.takes_narrow
        ),
        PlannedLoop: Lowering(functools.partial(StepsKernel, builder_of)),
        **dict.fromkeys((Cholesky, Lu, LuSolve, TriangularSolve), Lowering(LinalgKernel)),
        **dict.fromkeys((Fft, Rfft, Irfft), Lowering(rewrite=fourier.lower, keeps=fourier.keeps)),
        fourier.PlannedFourier: Lowering(fourier.FourierKernel),
        Extend: Lowering(rewrite=_in_one_pass, keeps=lambda node: node.inputs[0].count != 0),
        Argsort: Lowering(SortKernel),
        Put: Lowering(PutKernel),
        FirstEqual: Lowering(FirstEqualKernel),
        ScatterAdd: _SCATTER,
        ScatterExtreme: Lowering(rewrite=scatter.lower, keeps=lambda node: node.inputs[0].count != 0 != node.count),
        scatter.SortedExtreme: _SCATTER,
    },
)
