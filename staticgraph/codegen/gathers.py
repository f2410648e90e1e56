"""Code for the operators that read their operands at computed places: padding, pooling, folding and indexing.

Each runs before the elementwise part of its kernel, and leaves its value in a temporary. The branches
are on the pinned axes, and the caller's innermost loop goes inside them, where it can be vectorized. If that loop runs
along a pinned axis, its bounds take the place of the branch.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

from staticgraph.codegen.nest import Numbers, braces, offset
from staticgraph.codegen.scalar import apply, loaded, value_type
from staticgraph.ir.dtypes import FLOAT32, UINT8, DType, extremes, is_float
from staticgraph.ir.extents import known, surely_at_most, typical, varies
from staticgraph.ir.program import Access
from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.extension import Extend
from staticgraph.ops.indexing import Take
from staticgraph.ops.patches import Fold
from staticgraph.ops.pooling import MaxPooling, PoolChoice, Pooling, PoolPick, Unpool
from staticgraph.ops.quantized import BYTES
from staticgraph.ops.shaping import Ints, ints
from staticgraph.ops.slicing import Pad
from staticgraph.ops.window import Axis

WIDE_STRIDE = 8  # From here on, a vector is better filled with the taps of one window than with one tap of many.


class Run(Protocol):
    """Neighbours along a pinned axis."""

    @property
    def first(self) -> str:
        """The index of the first."""

    @property
    def count(self) -> str: ...

    def reading(self, name: str, step: int, start: str, size: str, lines: Sequence[str]) -> list[str]:
        """``lines`` for each element whose ``name = index * step + start`` is at least 0 and below ``size``."""

    def written(self, name: str, step: int, start: str, size: str, lines: Sequence[str]) -> list[str]:
        """``lines`` for each element whose index is ``name * step + start``, with ``name`` in [0, size)."""


class Site(Protocol):
    """The element, or the run of elements, that is being computed."""

    number: Numbers

    def index(self, axis: int) -> str:
        """The index on a pinned axis."""

    def run_along(self, axis: int) -> Run | None:
        """The run, if it goes along this pinned axis."""

    def element(self, access: Access, strides: Ints, extra: str = "0") -> str:
        """The place at the kernel's indices times ``strides``, plus ``extra``."""

    def temporary(self, dtype: DType) -> tuple[str, str]:
        """The declaration of a new temporary, and the text for the current element of it."""

    def each(self, lines: Sequence[str]) -> list[str]:
        """``lines`` for each element of the run."""

    def row(self, index: str, strides: Ints) -> tuple[list[str], str]:
        """Reads an index before the run if it is the same all along. Inside, a compiler would gather each element."""

    def look_up(self, table: Access, index: str) -> tuple[list[str], str] | None:
        """As ``Gather.code``, if the site has a faster way to read a table of 256 bytes."""


class Footprint(NamedTuple):
    pinned: Ints  # The axes whose index the code needs.
    strides: tuple[Ints, ...]  # For each operand, its strides along the other axes of the result.


class Gather:
    """The code for one node. Making it prints nothing."""

    def __init__(self, node: Tensor, reads: Mapping[Tensor, Access]) -> None:
        self.node, self.operands = node, [reads[x] for x in node.inputs]

    @functools.cached_property
    def footprint(self) -> Footprint:
        raise NotImplementedError

    def code(self, site: Site) -> tuple[list[str], str]:
        """The statements that compute the node, and the text for its value."""
        raise NotImplementedError

    def read(self, site: Site, which: int, extra: str = "0") -> str:
        operand = self.operands[which]
        return loaded(operand.dtype, site.element(operand, self.footprint.strides[which], extra))


def _pinning(pinned: Iterable[int], *strides: Ints) -> Footprint:
    pinned = tuple(pinned)
    free = (tuple(0 if axis in pinned else stride for axis, stride in enumerate(each)) for each in strides)
    return Footprint(pinned, tuple(free))


class _Take(Gather):
    @functools.cached_property
    def footprint(self) -> Footprint:
        table, index = (operand.strides for operand in self.operands)
        return Footprint((), ((0,) * len(index) + table[1:], index + (0,) * (len(table) - 1)))

    def code(self, site: Site) -> tuple[list[str], str]:
        table, index = self.operands
        is_byte_table = index.dtype == UINT8 and table.dtype in BYTES and not varies(*table.shape, *table.strides)
        is_byte_table = is_byte_table and (table.shape, table.strides) == ((256,), (1,))
        if is_byte_table and (code := site.look_up(table, self.read(site, 1))):
            return code
        lines, row = site.row(f"(sg_i64){self.read(site, 1)}", self.footprint.strides[1])
        return lines, self.read(site, 0, offset([(row, table.strides[0])], site.number))


class _Pad(Gather):
    @functools.cached_property
    def footprint(self) -> Footprint:
        node, x = self.node, self.operands[0]
        steps = cast(Pad, node.op).steps
        changed = (axis for axis in range(node.ndim) if node.shape[axis] != x.shape[axis] or steps[axis] != 1)
        return _pinning(changed, x.strides, (0,) * node.ndim)

    def code(self, site: Site) -> tuple[list[str], str]:
        op, x, tests, places = cast(Pad, self.node.op), self.operands[0], [], []
        each_inside = None
        for axis in self.footprint.pinned:
            start, step, size = site.number(ints(op.starts)[axis]), op.steps[axis], site.number(x.shape[axis])
            if run := site.run_along(axis):
                each_inside = functools.partial(run.written, "at", step, start, size)
                places.append(("at", x.strides[axis]))
                continue
            gap = f"({site.index(axis)} - {start})"
            place = gap if step == 1 else f"{gap} / {step}"
            tests += [f"{place} >= 0", f"{place} < {size}"]
            tests += [] if step == 1 else [f"{gap} % {step} == 0"]
            places.append((place, x.strides[axis]))
        declaration, result = site.temporary(self.node.dtype)
        copy = [f"{result} = {self.read(site, 0, offset(places, site.number))};"]
        inside = braces(f"if ({' && '.join(tests) or 1})", (each_inside or site.each)(copy))
        fill = site.each([f"{result} = {self.read(site, 1)};"])
        return [declaration, *(fill + inside if each_inside else inside + braces("else", fill))], result


@dataclass(frozen=True)
class Extended(Extend):
    """In one pass, where the composite takes one for each axis."""

    kind = Kind.GATHER


class _Extended(Gather):
    @functools.cached_property
    def footprint(self) -> Footprint:
        return _pinning(cast(Extended, self.node.op).axes, self.operands[0].strides)

    def code(self, site: Site) -> tuple[list[str], str]:
        op, x, places = cast(Extended, self.node.op), self.operands[0], list[tuple[str, int]]()
        declaration, result = site.temporary(self.node.dtype)

        def sources(at: str, size: str) -> tuple[str, str]:
            """For an index below 0, and for one from ``size`` on."""
            return {
                "edge": ("0", f"({size} - 1)"),
                "reflect": (f"-{at}", f"(2 * {size} - 2 - {at})"),
                "wrap": (f"({at} + {size})", f"({at} - {size})"),
            }[op.mode]

        def copy(*own: tuple[str, int]) -> list[str]:
            return [f"{result} = {self.read(site, 0, offset([*places, *own], site.number))};"]

        lines, runs = list[str](), {axis: run for axis in op.axes if (run := site.run_along(axis))}
        for axis in (axis for axis in op.axes if axis not in runs):
            at, size = f"({site.index(axis)} - {site.number(ints(op.before)[axis])})", site.number(x.shape[axis])
            low, high = sources(at, size)
            lines.append(f"const sg_int from{axis} = {at} < 0 ? {low} : {at} < {size} ? {at} : {high};")
            places.append((f"from{axis}", x.strides[axis]))
        lines += [] if runs else site.each(copy())
        for axis, run in runs.items():
            before, size, after = map(site.number, (ints(op.before)[axis], x.shape[axis], ints(op.after)[axis]))
            low, high = sources(f"(at - {before})", size)[0], sources(f"(at + {size})", size)[1]
            for start, count, source in ("0", before, low), (before, size, "at"), (f"{before} + {size}", after, high):
                lines += run.written("at", 1, start, count, copy((source, x.strides[axis])))
        return [declaration, *braces("", lines)], result


class _Windows(Gather):
    """It loops over a window. On spatial axis k, ``jk`` is the offset in the window and ``atk`` the operand's index."""

    @functools.cached_property
    def axes(self) -> list[Axis]:
        return cast(Fold | Pooling, self.node.op).window.axes

    @functools.cached_property
    def footprint(self) -> Footprint:
        """A last axis on which no window meets padding is not pinned, so that vectors can run along it."""
        last, (x, *others) = self.axes[-1], (operand.strides for operand in self.operands)
        if isinstance(self, _Unpool) or last.pad or not surely_at_most(last.reach, last.size) or x[-1] not in (1, -1):
            return _pinning(range(2, self.node.ndim), x, *others)
        return _pinning(range(2, self.node.ndim - 1), (*x[:-1], x[-1] * last.stride), *others)

    @property
    def tap(self) -> str:
        """The row-major offset in the window."""
        text = "j0"
        for k, axis in enumerate(self.axes[1:], 1):
            text = f"({text}) * {axis.kernel} + j{k}"
        return f"(sg_i32)({text})"

    def at(self, site: Site, which: int, first: int = 2, names: str = "at") -> str:
        strides = self.operands[which].strides
        return offset(((f"{names}{k}", strides[first + k]) for k in range(len(self.axes))), site.number)

    def load_x(self, site: Site) -> str:
        return f"const {value_type(self.operands[0].dtype)} x = {self.read(site, 0, self.at(site, 0))};"

    def run_of(self, site: Site) -> tuple[int, Run | None]:
        """The pinned spatial axis that the run goes along, or else -1."""
        runs = ((k, site.run_along(axis)) for k, axis in enumerate(self.footprint.pinned))
        return next(((k, run) for k, run in runs if run is not None), (-1, None))

    def over_window(self, site: Site, lines: list[str]) -> list[str]:
        """``lines`` for each element of this position's window that is not padding, in row-major order."""
        along, run = self.run_of(site)
        if run is None:
            lines = site.each(lines)
        else:
            axis = self.axes[along]
            lines = run.reading(f"at{along}", axis.stride, _reach_of_tap(along, axis), site.number(axis.size), lines)
        for k, axis in reversed(list(enumerate(self.axes))):
            head = [] if k == along else self._place_of_tap(site, k, axis)
            lines = _over_taps(k, axis, head + lines)
        return lines

    def _place_of_tap(self, site: Site, k: int, axis: Axis) -> list[str]:
        is_pinned = k < len(self.footprint.pinned)
        index = site.index(self.footprint.pinned[k]) if is_pinned else "0"
        lines = [f"const sg_int at{k} = {index} * {axis.stride} + {_reach_of_tap(k, axis)};"]
        if is_pinned and (axis.pad or not site.number.literal or known(axis.reach) > known(axis.size)):
            lines.append(f"if (at{k} < 0 || at{k} >= {site.number(axis.size)}) continue;")
        return lines

    def over_readers(self, site: Site, lines: list[str]) -> list[str]:
        """``lines`` for each position whose window reads this element, in row-major order of the offset."""
        along, run = self.run_of(site)
        by_taps = run is not None and not _has_wide_windows(self.axes[along])
        if run is None:
            lines = site.each(lines)
        elif by_taps:
            axis = self.axes[along]
            lines = run.written(f"at{along}", axis.stride, _reach_of_tap(along, axis), site.number(axis.out), lines)
        else:
            axis = self.axes[along]
            lines = run.reading(f"j{along}", 1, f"{axis.pad} - at{along} * {axis.stride}", str(axis.kernel), lines)
        for k, axis in reversed(list(enumerate(self.axes))):
            if run is None or k != along:
                index = site.index(self.footprint.pinned[k])
                gap = f"({index} + {axis.pad} - at{k} * {axis.stride})"
                head = [f"const sg_int j{k} = {gap} / {axis.dilate};", f"if (j{k} >= {axis.kernel}) break;"]
                if axis.dilate > 1:
                    head.append(f"if ({gap} % {axis.dilate}) continue;")
                lines = _over_positions(site, k, axis, index, head + lines)
            elif by_taps:
                lines = _over_taps(k, axis, lines)
            else:
                head = [f"if ({run.first} + {axis.pad} - at{k} * {axis.stride} >= {axis.kernel}) break;"]
                lines = _over_positions(site, k, axis, f"{run.first} + {run.count} - 1", head + lines)
        return lines


def _reach_of_tap(k: int, axis: Axis) -> str:
    return f"j{k} * {axis.dilate} - {axis.pad}"


def _has_wide_windows(axis: Axis) -> bool:
    return axis.dilate == 1 and (axis.stride >= WIDE_STRIDE or axis.kernel > typical(axis.out))


def _over_taps(k: int, axis: Axis, lines: list[str]) -> list[str]:
    return braces(f"for (sg_int j{k} = 0; j{k} < {axis.kernel}; j{k}++)", lines)


def _over_positions(site: Site, k: int, axis: Axis, index: str, lines: list[str]) -> list[str]:
    """Backwards, from the last one whose window starts no later than ``index``."""
    last, out = f"({index} + {axis.pad}) / {axis.stride}", site.number(axis.out)
    return braces(f"for (sg_int at{k} = {last} < {out} ? {last} : {out} - 1; at{k} >= 0; at{k}--)", lines)


class _Fold(_Windows):
    @functools.cached_property
    def footprint(self) -> Footprint:
        lead, strides = cast(Fold, self.node.op).lead, self.operands[0].strides
        return _pinning(range(lead, lead + len(self.axes)), strides[:lead] + strides[lead + len(self.axes) :])

    def code(self, site: Site) -> tuple[list[str], str]:
        lead, (declaration, result) = cast(Fold, self.node.op).lead, site.temporary(self.node.dtype)
        place = f"{self.at(site, 0, lead, 'j')} + {self.at(site, 0, lead + len(self.axes))}"
        loops = self.over_readers(site, [f"{result} += {self.read(site, 0, place)};"])
        return [declaration, *site.each([f"{result} = 0;"]), *loops], result


class _Unpool(_Windows):
    def code(self, site: Site) -> tuple[list[str], str]:
        declaration, result = site.temporary(self.node.dtype)
        add = f"{result} += sg_choose({self.read(site, 1, self.at(site, 1))} == {self.tap}, x, 0);"
        return [declaration, *site.each([f"{result} = 0;"]), *self.over_readers(site, [self.load_x(site), add])], result


class _MaxPooling(_Windows):
    def code(self, site: Site) -> tuple[list[str], str]:
        declaration, result = site.temporary(self.node.dtype)
        least, larger = "-SG_INFINITY", apply("maximum", FLOAT32, [result, "x"])
        if not is_float(self.node.dtype):
            least, larger = str(extremes(self.node.dtype)[0]), f"{result} > x ? {result} : x"
        loops = self.over_window(site, [self.load_x(site), f"{result} = {larger};"])
        return [declaration, *site.each([f"{result} = {least};"]), *loops], result


class _PoolChoice(_Windows):
    def code(self, site: Site) -> tuple[list[str], str]:
        (declaration, result), (other, best) = site.temporary(self.node.dtype), site.temporary(self.operands[0].dtype)
        compare = [
            self.load_x(site),
            f"const sg_i32 wins = ({result} < 0) | (!(x <= {best}) & !sg_is_nan({best}));",
            f"{result} = wins ? {self.tap} : {result};",
            f"{best} = wins ? x : {best};",
        ]
        start = site.each([f"{result} = -1;", f"{best} = 0;"])
        return [declaration, other, *start, *self.over_window(site, compare)], result


class _PoolPick(_Windows):
    def code(self, site: Site) -> tuple[list[str], str]:
        declaration, result = site.temporary(self.node.dtype)
        own = offset(
            ((site.index(axis), self.operands[1].strides[axis]) for axis in self.footprint.pinned), site.number
        )
        pick = f"{result} = {self.read(site, 1, own)} == {self.tap} ? x : {result};"
        return [declaration, *site.each([f"{result} = 0;"]), *self.over_window(site, [self.load_x(site), pick])], result


GATHERS = Table[type[Gather]](
    "generated code",
    {
        Take: _Take,
        Pad: _Pad,
        Extended: _Extended,
        Fold: _Fold,
        Unpool: _Unpool,
        MaxPooling: _MaxPooling,
        PoolChoice: _PoolChoice,
        PoolPick: _PoolPick,
    },
)


def footprint(node: Tensor, reads: Mapping[Tensor, Access]) -> Footprint:
    return GATHERS[node.op](node, reads).footprint


def gather(node: Tensor, reads: Mapping[Tensor, Access], site: Site) -> tuple[list[str], str]:
    return GATHERS[node.op](node, reads).code(site)
