"""For each operator, how it runs on operands that have one more axis in front."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from staticgraph.ir.dtypes import INT64
from staticgraph.ir.sizes import Dim, product
from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Op, Tensor
from staticgraph.ops.attention import Attention, AttentionGradient, VisibleSoftmax
from staticgraph.ops.broadcast import Broadcast, Sum, SumTo, broadcast
from staticgraph.ops.cast import Again, Cast, Copy, Expect, Identity, StopGradient, cast
from staticgraph.ops.convolution import Convolution, ConvolutionPass, Deconvolution, FilterGradient
from staticgraph.ops.einsum import Einsum, einsum
from staticgraph.ops.elementwise import Elementwise
from staticgraph.ops.extension import Extend
from staticgraph.ops.formulas import Polynomial, WithGradient
from staticgraph.ops.fourier import Fft, Irfft, Rfft
from staticgraph.ops.indexing import CheckIndex, Put, ScatterAdd, Take
from staticgraph.ops.leaves import positions
from staticgraph.ops.linalg import Cholesky, Lu, LuSolve, TriangularSolve
from staticgraph.ops.normalization import FixedNormalization, Normalization
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.patches import Col2im, Fold, Im2col, Unfold
from staticgraph.ops.pooling import MaxPooling, PoolChoice, PoolPick, SumPooling, Unpool
from staticgraph.ops.recurrence import Accumulate, LayerResult, Recurrence
from staticgraph.ops.reductions import Argmax, BatchMean, Max, Mean, Min, Variance
from staticgraph.ops.shaping import Reshape, Transpose, move_axis, reshape
from staticgraph.ops.slicing import Concat, Pad, Slice
from staticgraph.ops.softmax import CrossEntropy, LogSoftmax, LogSumExp, Softmax, Softplus


class Batch(NamedTuple):
    """The operands of one node. Those that are ``mapped`` have a first axis of ``size``."""

    size: Dim
    operands: Sequence[Tensor]
    mapped: Sequence[bool]

    def all(self) -> list[Tensor]:
        """With that axis on the others too."""
        pairs = zip(self.operands, self.mapped, strict=True)
        return [x if is_mapped else broadcast(x, (self.size, *x.shape)) for x, is_mapped in pairs]


def _merged(x: Tensor) -> Tensor:
    return reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def _as_it_is(node: Tensor, op: Op, batch: Batch) -> Tensor:
    return op(*batch.all())


def _with(**changes: Callable[[Any, Dim], Any]) -> Callable[..., Tensor]:
    """For an operator whose attributes follow from their old values and the size."""

    def rule(node: Tensor, op: Op, batch: Batch) -> Tensor:
        return replace(op, **{key: new(getattr(op, key), batch.size) for key, new in changes.items()})(*batch.all())

    return rule


def _as_more_samples(node: Tensor, op: Op, batch: Batch) -> Tensor:
    return reshape(op(*map(_merged, batch.all())), (batch.size, *node.shape))


def _broadcast(node: Tensor, op: Broadcast, batch: Batch) -> Tensor:
    (x,) = batch.operands
    aligned = reshape(x, (batch.size, *(1,) * (node.ndim + 1 - x.ndim), *x.shape[1:]))
    return broadcast(aligned, (batch.size, *node.shape), op.where)


def _sum_to(node: Tensor, op: SumTo, batch: Batch) -> Tensor:
    (x,) = batch.operands
    return reshape(SumTo((batch.size, *(1,) * (x.ndim - 1 - node.ndim), *op.shape))(x), (batch.size, *node.shape))


def _slice_or_pad(node: Tensor, op: Slice | Pad, batch: Batch) -> Tensor:
    return type(op)((0, *op.starts), (1, *op.steps), (batch.size, *op.shape))(*batch.operands)


def _einsum(node: Tensor, op: Einsum, batch: Batch) -> Tensor:
    (a, b), (first, second) = batch.operands, batch.mapped
    return einsum(a, [*"n" * first, *op.a], b, [*"n" * second, *op.b], ["n", *op.out])


def _solve(node: Tensor, op: Op, batch: Batch) -> Tensor:
    """Examples that share a matrix are more columns of one system."""
    a, b = batch.operands
    if batch.mapped[0]:
        return op(*batch.all())
    columns = move_axis(b, 0, b.ndim - 2)
    solved = op(a, reshape(columns, (*node.shape[:-1], batch.size * node.shape[-1])))
    return move_axis(reshape(solved, columns.shape), b.ndim - 2, 0)


def _in_own_table(index: Tensor, rows: Dim) -> Tensor:
    return cast(index, INT64) + positions(index.shape, 0) * rows


def _take(node: Tensor, op: Take, batch: Batch) -> Tensor:
    x, index = batch.operands
    if not batch.mapped[0]:
        return op(x, index)
    if not batch.mapped[1]:
        return move_axis(op(move_axis(x, 0, 1), index), index.ndim, 0)
    return op(_merged(x), _in_own_table(index, x.shape[1]))


def _scatter_add(node: Tensor, op: ScatterAdd, batch: Batch) -> Tensor:
    x, index = batch.all()
    return reshape(ScatterAdd(batch.size * op.rows)(x, _in_own_table(index, op.rows)), (batch.size, *node.shape))


def _put(node: Tensor, op: Put, batch: Batch) -> Tensor | None:
    x, _, values = batch.all()
    return None if batch.mapped[1] else Put(op.axis + 1)(x, batch.operands[1], values)


def _convolution(node: Tensor, op: ConvolutionPass, batch: Batch) -> Tensor:
    """With weights for each example it is a product with the patches, by example, sample, group, channel and place."""
    window, groups = op.window, op.groups
    if not isinstance(op, FilterGradient) and not batch.mapped[1]:
        return reshape(op(_merged(batch.operands[0]), batch.operands[1]), (batch.size, *node.shape))
    first, second = batch.all()
    taps, places = list(range(window.ndim)), list(range(window.ndim, 2 * window.ndim))
    of_patches, of_maps, of_filters = [*"engi", *taps, *places], [*"engo", *places], [*"egoi", *taps]

    def grouped(x: Tensor, axis: int) -> Tensor:
        return reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))

    if isinstance(op, Deconvolution):
        col = einsum(grouped(first, 2), of_maps, grouped(second, 1), of_filters, of_patches)
        result = Col2im(window)(reshape(col, (product(col.shape[:2]), node.shape[1], *col.shape[4:])))
    else:
        patches = grouped(reshape(Im2col(window)(_merged(first)), (*first.shape[:3], *window.kernel, *window.out)), 2)
        if isinstance(op, Convolution):
            result = einsum(grouped(second, 1), of_filters, patches, of_patches, of_maps)
        else:
            result = einsum(grouped(second, 2), of_maps, patches, of_patches, of_filters)
    return reshape(result, (batch.size, *node.shape))


_ANY_LEADING_AXES = (
    *(Elementwise, Polynomial, Cast, Copy, Identity, Again, StopGradient, CheckIndex, Softplus, WithGradient),
    *(Argsort, VisibleSoftmax, Attention, AttentionGradient),
    *(Cholesky, Lu, Fft, Rfft, Irfft),
)
_OVER_AXES = (
    *(Sum, Max, Min, Argmax, Mean, BatchMean, Variance, LogSumExp),
    *(Softmax, LogSoftmax, Normalization, FixedNormalization),
)
_ON_SAMPLES = (MaxPooling, PoolChoice, PoolPick, Unpool, SumPooling, Im2col, Col2im, CrossEntropy)

# An operator without a row here, or whose row gives None, runs in a scan over the examples.
BATCHING = Table[Callable[[Tensor, Any, Batch], Tensor | None]](
    "vmap",
    {
        **dict.fromkeys(_ANY_LEADING_AXES, _as_it_is),
        **dict.fromkeys(_OVER_AXES, _with(axes=lambda axes, size: tuple(axis + 1 for axis in axes))),
        **dict.fromkeys((Concat, Recurrence, Accumulate), _with(axis=lambda axis, size: axis + 1)),
        **dict.fromkeys((Unfold, Fold), _with(lead=lambda lead, size: lead + 1)),
        **dict.fromkeys(_ON_SAMPLES, _as_more_samples),
        **dict.fromkeys((Convolution, Deconvolution, FilterGradient), _convolution),
        Expect: _with(shape=lambda shape, size: (size, *shape)),
        Reshape: lambda node, op, batch: Reshape((batch.size, *op.shape))(*batch.operands),
        Transpose: lambda node, op, batch: Transpose((0, *(axis + 1 for axis in op.axes)))(*batch.operands),
        LayerResult: lambda node, op, batch: batch.all()[0],
        Broadcast: _broadcast,
        SumTo: _sum_to,
        Slice: _slice_or_pad,
        Pad: _slice_or_pad,
        Extend: _with(before=lambda widths, size: (0, *widths), after=lambda widths, size: (0, *widths)),
        Einsum: _einsum,
        Take: _take,
        ScatterAdd: _scatter_add,
        Put: _put,
        **dict.fromkeys((LuSolve, TriangularSolve), _solve),
    },
)
