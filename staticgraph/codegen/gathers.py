"""Code for the operators that read their operands at computed places: padding, pooling, folding and indexing.

Each runs before the elementwise part of its kernel, and leaves its value in a temporary. The branches
are on the pinned axes, and the caller's innermost loop goes inside them, where it can be vectorized.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from staticgraph.codegen.nest import braces, offset
from staticgraph.codegen.scalar import apply, loaded, value_type
from staticgraph.ir.dtypes import FLOAT32, INT32, DType
from staticgraph.ir.program import Access
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.indexing import Take
from staticgraph.ops.patches import Fold
from staticgraph.ops.pooling import MaxPooling, PoolChoice, Pooling, Unpool
from staticgraph.ops.shaping import Ints, Pad, ints
from staticgraph.ops.window import Axis


class Site(Protocol):
    """The element, or the run of elements, that is being computed."""

    def index(self, axis: int) -> str:
        """The index on a pinned axis."""

    def element(self, access: Access, strides: Ints, extra: str = "0") -> str:
        """The place at the kernel's indices times ``strides``, plus ``extra``."""

    def temporary(self, dtype: DType) -> tuple[str, str]:
        """The declaration of a new temporary, and the text for the current element of it."""

    def each(self, lines: Sequence[str]) -> list[str]:
        """``lines`` for each element of the run."""


class Footprint(NamedTuple):
    pinned: Ints  # The axes whose index the code needs.
    strides: tuple[Ints, ...]  # For each operand, its strides along the other axes of the result.


def footprint(node: Tensor, reads: Mapping[Tensor, Access]) -> Footprint:
    op, strides = node.op, [reads[x].strides for x in node.inputs]
    if isinstance(op, Take):
        table, index = strides
        return Footprint((), ((0,) * len(index) + table[1:], index + (0,) * (len(table) - 1)))
    if isinstance(op, Pad):
        same = zip(node.shape, node.inputs[0].shape, op.steps, strict=True)
        pinned = tuple(axis for axis, (new, old, step) in enumerate(same) if new != old or step != 1)
        strides = [strides[0], (0,) * node.ndim]
    elif isinstance(op, Fold):
        pinned = tuple(range(op.lead, op.lead + op.window.ndim))
        strides = [strides[0][: op.lead] + strides[0][op.lead + op.window.ndim :]]
    else:
        pinned = tuple(range(2, node.ndim))
    free = (tuple(0 if axis in pinned else stride for axis, stride in enumerate(each)) for each in strides)
    return Footprint(pinned, tuple(free))


def _window_loops(axes: Sequence[Axis], indices: Sequence[str], body: list[str]) -> list[str]:
    """``body`` for each offset ``j`` whose element ``at`` is not padding, in row-major order."""
    for k, (axis, index) in reversed(list(enumerate(zip(axes, indices, strict=True)))):
        lines = [f"const sg_i64 at{k} = {index} * {axis.stride} + j{k} * {axis.dilate} - {axis.pad};"]
        if axis.pad or axis.reach > axis.size:
            lines.append(f"if (at{k} < 0 || at{k} >= {axis.size}) continue;")
        body = braces(f"for (sg_i64 j{k} = 0; j{k} < {axis.kernel}; j{k}++)", lines + body)
    return body


def _reader_loops(axes: Sequence[Axis], indices: Sequence[str], body: list[str]) -> list[str]:
    """``body`` for each position ``at`` whose window reads this element, in row-major order of the offset ``j``."""
    for k, (axis, index) in reversed(list(enumerate(zip(axes, indices, strict=True)))):
        last, gap = f"({index} + {axis.pad}) / {axis.stride}", f"({index} + {axis.pad} - at{k} * {axis.stride})"
        lines = [f"const sg_i64 j{k} = {gap} / {axis.dilate};", f"if (j{k} >= {axis.kernel}) break;"]
        if axis.dilate > 1:
            lines.append(f"if ({gap} % {axis.dilate}) continue;")
        start = f"{last} < {axis.out} ? {last} : {axis.out - 1}"
        body = braces(f"for (sg_i64 at{k} = {start}; at{k} >= 0; at{k}--)", lines + body)
    return body


def _pad(op: Pad, x: Access, pinned: Ints, read: Callable[..., str], result: str, site: Site) -> list[str]:
    gaps = {axis: f"({site.index(axis)} - {ints(op.starts)[axis]})" for axis in pinned}
    places = {axis: gap if op.steps[axis] == 1 else f"{gap} / {op.steps[axis]}" for axis, gap in gaps.items()}
    tests = [f"{place} >= 0 && {place} < {x.shape[axis]}" for axis, place in places.items()]
    tests += [f"{gap} % {op.steps[axis]} == 0" for axis, gap in gaps.items() if op.steps[axis] != 1]
    inside = site.each([f"{result} = {read(0, offset((place, x.strides[axis]) for axis, place in places.items()))};"])
    return [*braces(f"if ({' && '.join(tests) or 1})", inside), *braces("else", site.each([f"{result} = {read(1)};"]))]


def gather(node: Tensor, reads: Mapping[Tensor, Access], site: Site) -> tuple[list[str], str]:
    """The statements that compute ``node``, and the text for its value."""
    op, operands = node.op, [reads[x] for x in node.inputs]
    pinned, strides = footprint(node, reads)

    def read(which: int, extra: str = "0") -> str:
        return loaded(operands[which].dtype, site.element(operands[which], strides[which], extra))

    if isinstance(op, Take):
        return [], read(0, offset([(f"(sg_i64){read(1)}", operands[0].strides[0])]))
    declaration, result = site.temporary(node.dtype)
    if isinstance(op, Pad):
        return [declaration, *_pad(op, operands[0], pinned, read, result, site)], result

    assert isinstance(op, Fold | Pooling), op
    axes, indices = op.window.axes, [site.index(axis) for axis in pinned]
    tap = "0"
    for k, axis in enumerate(axes):
        tap = f"({tap}) * {axis.kernel} + j{k}" if k else "j0"

    def at(which: int, first: int = 2, names: str = "at") -> str:
        return offset((f"{names}{k}", operands[which].strides[first + k]) for k in range(len(axes)))

    declarations, start, loops = [declaration], [f"{result} = 0;"], _window_loops
    current = f"const {value_type(operands[0].dtype)} x = {read(0, at(0))};" if isinstance(op, Pooling) else ""
    if isinstance(op, Fold):
        place = f"{at(0, op.lead, 'j')} + {at(0, op.lead + len(axes))}"
        body, loops = [f"{result} += {read(0, place)};"], _reader_loops
    elif isinstance(op, Unpool):
        body, loops = [current, f"{result} += {read(1, at(1))} == (sg_i32)({tap}) ? x : 0;"], _reader_loops
    elif isinstance(op, MaxPooling):
        start = [f"{result} = -SG_INFINITY;"]
        body = [current, f"{result} = {apply('maximum', FLOAT32, [result, 'x'])};"]
    elif isinstance(op, PoolChoice):
        extra, best = site.temporary(operands[0].dtype)
        declarations, start = [declaration, extra], [f"{result} = -1;", f"{best} = 0;"]
        wins = f"const {value_type(INT32)} wins = ({result} < 0) | (!(x <= {best}) & !sg_is_nan({best}));"
        body = [current, wins, f"{result} = wins ? (sg_i32)({tap}) : {result};", f"{best} = wins ? x : {best};"]
    else:
        own = offset((index, operands[1].strides[2 + k]) for k, index in enumerate(indices))
        body = [current, f"{result} = {read(1, own)} == (sg_i32)({tap}) ? x : {result};"]
    return [*declarations, *site.each(start), *loops(axes, indices, site.each(body))], result
