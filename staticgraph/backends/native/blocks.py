"""The generated ends of a heavy kernel: loads that fill a tile, and the epilogue that empties one.

The drivers see every tensor as rows and columns, and know nothing of its layout or of what is fused with it. A driver
hands one of these functions an ``sg_block``: a range of rows and columns, and where the tile lies. The function turns
each row and column into an offset in every array, and runs the fused nodes in a loop along the columns, which
vectorizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from staticgraph.backends.native.contract import Part
from staticgraph.backends.native.cpu import LINE_BYTES, STREAMED_BYTES, STRIP, Machine
from staticgraph.backends.native.loops import RUN_STEPS, as_part, declare_arguments
from staticgraph.backends.native.vector_loops import Printer, loop_for, vector_loop
from staticgraph.codegen.body import Body, operand_strides
from staticgraph.codegen.nest import Numbers, braces, merge_axes, offset, split_index
from staticgraph.codegen.scalar import Accumulator, value_type
from staticgraph.ir.dtypes import FLOAT16
from staticgraph.ir.extents import known, typical
from staticgraph.ir.program import Access, Kernel
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.shaping import Ints

Walks = Sequence[tuple[Ints, str]]  # Sets of axes, each with the text of its row-major index.
ROWS_AHEAD, COLUMNS_AHEAD = 3, 256  # Which results an epilogue prefetches. The processor follows a longer row itself.


@dataclass(frozen=True)
class Tile:
    """``widths`` are the numbers of columns that the driver asks for; code for a constant one has no remainder loop.
    Without any, the code takes every width.

    With ``interleave`` of J, column ``g * J + j`` lies at ``j * plane + g`` of the tile's row. With ``in_lines``,
    the rows of a block's line differ only on the last of ``row_axes``.
    """

    row_axes: Ints
    column_axes: Ints
    widths: Ints
    interleave: int = 1
    plane: int = 0
    in_lines: bool = False

    def placer(self, shape: Ints, strides: Sequence[Ints], number: Numbers) -> Callable[[Ints], str]:
        """Where it can, it divides once for each line."""
        columns = self.column_axes, "(column + i)"
        if not self.in_lines or len(merge_axes(shape, self.row_axes, strides)) < 2:
            return placer(shape, [(self.row_axes, "row"), columns], strides, number)
        start = self.row_axes, "(b.row + line * b.line_step)"
        return placer(shape, [start, (self.row_axes[-1:], f"(row - {start[1]})"), columns], strides, number)


def block_widths(total: int, block: int, scale: int = 1) -> Ints:
    """For literal code, or of a total that does not vary."""
    total, block = known(total), known(block)
    return tuple(width * scale for width in dict.fromkeys((min(block, total), total % block)) if width)


def totals_bytes(kernel: Kernel) -> int:
    """For the running reductions of one task."""
    return sum(8 * node.count for node in kernel.body if node.op.kind is Kind.REDUCE)


def placer(shape: Ints, walks: Walks, strides: Sequence[Ints], number: Numbers) -> Callable[[Ints], str]:
    """From strides to the offset of the current element."""
    indices = []
    for axes, flat in walks:
        loops = merge_axes(shape, axes, strides)
        texts = split_index(flat if len(loops) == 1 else f"(sg_uint){flat}", [loop.extent for loop in loops], number)
        indices += [
            (loop, text if text == flat else f"(sg_int)({text})") for loop, text in zip(loops, texts, strict=True)
        ]
    return lambda strides: offset(((text, loop.stride(strides)) for loop, text in indices), number)


def _loops_if_large(access: Access, tile: Tile) -> tuple[list[tuple[int, int]], list[int]]:
    """The extents and strides of the loops over rows, and the strides of those over columns. There are none for an
    array that stays in the cache."""
    if len(access.shape) != len(tile.row_axes + tile.column_axes) or typical(access.buffer.nbytes) <= STREAMED_BYTES:
        return [], []
    strides = access.strides
    rows, columns = (merge_axes(access.shape, axes, [strides]) for axes in (tile.row_axes, tile.column_axes))
    return [(loop.extent, loop.stride(strides)) for loop in rows], [loop.stride(strides) for loop in columns]


def _streams(args: Sequence[Access], tile: Tile) -> list[int]:
    """The large arrays that lie as evenly spaced rows of adjacent columns, or as a stack of such matrices."""
    streams: list[int] = []
    for place, access in enumerate(args):
        rows, columns = _loops_if_large(access, tile)
        if len(rows) in (1, 2) and rows[-1][1] and columns == [1]:
            item, (height, pitch) = access.dtype.itemsize, rows[-1]
            jump = rows[0][1] - height * pitch if len(rows) == 2 else 0
            streams += [place, pitch * item, item, height, jump * item]
    return [*streams, -1]


def _lies_by_columns(access: Access, tile: Tile) -> bool:
    """As a large image that has its channels first."""
    rows, columns = _loops_if_large(access, tile)
    return (
        bool(rows and columns) and rows[-1][1] == 1 and typical(columns[-1]) * access.dtype.itemsize >= 4 * LINE_BYTES
    )


class _Squares:
    """Where every array that differs among rows has its rows adjacent, vectors run down eight of them at a time."""

    def __init__(self, shape: Ints, tile: Tile, strides: Sequence[Ints], arrays: Iterable[Access], kind: str) -> None:
        self._loops = merge_axes(shape, tile.row_axes, strides)[-1:]
        is_plain = kind == "float" and tile.interleave == 1 and max(tile.widths, default=0) > STRIP
        self._suits = is_plain and any(_lies_by_columns(access, tile) for access in arrays)
        self._suits &= all(loop.stride(own) in (0, 1) for loop in self._loops for own in strides)

    def placer(self, place: Callable[[Ints], str]) -> Callable[[Ints], str]:
        return lambda own: place(own) + (" + down" if self._suits and self._loops[0].stride(own) else "")

    def code(self, body: Body, lines: Sequence[str], into_tile: bool) -> Callable[[object], list[str]]:
        """For a width, what comes before the code of a single row. ``lines`` are those of that row's loop."""
        if not self._suits:
            return lambda width: []
        height = body.number(self._loops[0].extent)
        down = braces(
            "for (sg_int down = 0; down < 8; down++)", [x.replace("tile[i]", "cells[i * 8 + down]") for x in lines]
        )
        square = braces("UNROLLED for (sg_int i = 0; i < 8; i++)", ["SG_VECTORIZE", *down])
        if into_tile:
            square = [*square, "sg_transpose_eight(tile, b.pitch, cells, 8);"]
        else:
            square = ["sg_transpose_eight(cells, 8, tile, b.pitch);", *square]
        head = f"if (b.row_step == 1 && r + 8 <= b.rows && row % {height} + 8 <= {height})"
        whole = braces(head, ["float cells[64];", *square, "r += 7;", "continue;"])
        return lambda width: whole if width == STRIP else []


def _in_strips(width: int, nest: Callable[[int], list[str]]) -> list[str]:
    def strips(first: int, end: int, step: int) -> list[str]:
        head = f"for (sg_int first = {first}; first < {end}; first += {step})"
        return braces(head, ["const sg_int column SG_UNUSED = b.column + first;", *nest(step)])

    whole = width - width % STRIP
    return [*strips(0, whole, STRIP), *(strips(whole, width, width - whole) if whole < width else ())]


def for_each_width(widths: Ints, code: Callable[[Any], list[str]]) -> list[str]:
    cases = [] if widths else code("b.columns")
    for width in widths:
        test = f"if (b.columns == {width})"
        cases += braces(test if not cases else "else" if width == widths[-1] else f"else {test}", code(width))
    return cases


def _function(stem: str, body: Body, kind: str, tile: Tile, nest: Callable[[object, list[str]], list[str]]) -> Part:
    start = [
        "const sg_int row SG_UNUSED = b.row + line * b.line_step + r * b.row_step;",
        f"{kind} *const tile = ({kind} *)b.tile + line * b.line_pitch + r * b.pitch + first;",
    ]
    args = list(body.pointer.names)
    is_transposed = tile.interleave == 1 and any(_lies_by_columns(access, tile) for access in args)

    def code(width: int) -> list[str]:
        if tile.widths and is_transposed and width > STRIP:
            return _in_strips(width, lambda part: nest(part, start))
        return nest(width, start)

    cases = for_each_width(tile.widths, code)
    lines = [*declare_arguments(body, "part"), *body.preamble()]
    lines += [
        "const sg_block b = *block;",
        "const sg_int column SG_UNUSED = b.column, first SG_UNUSED = 0, down SG_UNUSED = 0;",
        *cases,
    ]
    function = braces("SG_EXPORT void @(const sg_part *part, const sg_block *block)", lines)
    return as_part(stem, function, body, _streams(args, tile))


def _every_row(lines: Sequence[str]) -> list[str]:
    return braces("for (sg_int line = 0; line < b.lines; line++) for (sg_int r = 0; r < b.rows; r++)", lines)


def _prefetch_writes(elements: Sequence[str], width: object) -> list[str]:
    """For a later row. Stores that miss the nearest cache wait for each other, which prefetches do not."""
    row = f"const sg_int row SG_UNUSED = b.row + line * b.line_step + (r + {ROWS_AHEAD}) * b.row_step;"
    head = f"for (sg_int i = 0; SG_PREFETCHES && i < SG_MIN({width}, {COLUMNS_AHEAD}); i += 16)"
    return braces(head, [row, *(f"SG_PREFETCH_TO_WRITE(&{element});" for element in elements)]) if elements else []


def _shuffle(tile: Tile, width: object, into_tile: bool) -> list[str]:
    ends = [(f"tile[{j * tile.plane} + i]", f"cells[i * {tile.interleave} + {j}]") for j in range(tile.interleave)]
    return vector_loop(f"{width} / {tile.interleave}", [f"{a} = {b};" if into_tile else f"{b} = {a};" for a, b in ends])


def loaded_nodes(kernel: Kernel, operand: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The nodes that the load of an operand computes, and those that it reads from memory."""
    needed = {operand: None}
    for node in reversed(kernel.loads):
        needed |= dict.fromkeys(node.inputs if node in needed else ())
    computed = [node for node in kernel.loads if node in needed]
    return computed, [x for x in needed if x not in computed]


def _distinct_count(access: Access) -> int:
    return math.prod(typical(size) for size, stride in zip(access.shape, access.strides, strict=True) if stride)


def largest_read(kernel: Kernel, operand: Tensor) -> Access:
    """The operand's own array, or the largest that it is computed from. A load should walk along that one."""
    return max((kernel.reads[x] for x in loaded_nodes(kernel, operand)[1]), key=_distinct_count)


def needs_load(kernel: Kernel, operand: Tensor) -> bool:
    """Whether a driver cannot read it where it lies."""
    return operand in kernel.loads or kernel.reads[operand].dtype != operand.dtype


def load_part(
    kernel: Kernel, operand: Tensor, tile: Tile, kind: str, literal: bool, loop: Printer = vector_loop
) -> Part:
    """Fills a tile of C type ``kind`` with an operand of the anchor, computing it if it is fused."""
    nodes, stored = loaded_nodes(kernel, operand)
    reads = kernel.reads
    strides = operand_strides(nodes, reads, {}) if nodes else [reads[operand].strides]
    number = Numbers(literal)
    squares = _Squares(operand.dims, tile, strides, map(reads.__getitem__, stored), kind)
    body = Body(reads, squares.placer(tile.placer(operand.dims, strides, number)), number)

    def is_row_of_halves(x: Tensor) -> bool:
        loops = merge_axes(operand.dims, tile.column_axes, [reads[x].strides])
        return x.dtype == FLOAT16 and [own.stride(reads[x].strides) for own in loops] == [1]

    # Compilers do not vectorize the processor's own conversion of float16. So a whole row is converted first.
    halves = next(filter(is_row_of_halves, stored), None) if kind == "float" and tile.interleave == 1 else None
    if halves is not None:
        body.define(halves, "tile[i]")
        first_half = body.element(reads[halves], reads[halves].strides)
    for node in nodes:
        body.compute(node)
    value = body.value(operand)
    in_squares = squares.code(body, [*body.lines, f"tile[i] = {value};"], into_tile=True)

    def nest(width: object, start: list[str]) -> list[str]:
        if halves is not None:
            start = [*start, *braces("", ["const sg_int i = 0;", f"sg_from_halves(tile, &{first_half}, {width});"])]
        else:
            start = [*start, *in_squares(width)]
        if tile.interleave == 1:
            return _every_row([*start, *loop(width, [*body.lines, f"tile[i] = {value};"])])
        fill = vector_loop(width, [*body.lines, f"cells[i] = {value};"])
        return _every_row([*start, f"{kind} cells[{width}];", *fill, *_shuffle(tile, width, True)])

    return _function("load", body, kind, tile, nest)


class Epilogue:
    """The function that empties a tile of results, and the one that finishes its reductions."""

    def __init__(self, kernel: Kernel, tile: Tile, machine: Machine, literal: bool) -> None:
        assert kernel.anchor is not None
        self.kernel, self.anchor, self.tile, self.literal = kernel, kernel.anchor, tile, literal
        self.reductions = [Accumulator(node) for node in kernel.body if node.op.kind is Kind.REDUCE]
        self.columns = math.prod(kernel.shape[axis] for axis in tile.column_axes)
        self._loop = loop_for(max(tile.widths, default=self.columns), machine)
        self.reads = {x: read for x, read in kernel.reads.items() if x is not self.anchor}
        self.strides = operand_strides(kernel.body, self.reads, kernel.writes)
        written = () if self.reductions else kernel.writes.values()
        self._squares = _Squares(kernel.shape, tile, self.strides, written, value_type(self.anchor.dtype))

    def _body(self) -> Body:
        number = Numbers(self.literal)
        place = self.tile.placer(self.kernel.shape, self.strides, number)
        return Body(self.reads, self._squares.placer(place), number)

    def _total(self, k: int, memory: str, start: str, columns: str) -> str:
        return f"(({self.reductions[k].total_type} *){memory})[{start} + {k} * {columns} + i]"

    def _in_runs(self, row: list[str], width: object, columns: str) -> list[str]:
        """``row`` for every row. After each ``RUN_STEPS`` of them, the short sums join the totals."""
        numbered = list(enumerate(self.reductions))
        line = [
            "const sg_int stop = SG_MIN(b.rows, r + room);",
            "room -= stop - r;",
            *braces("for (; r < stop; r++)", row),
            *braces("if (r == b.rows)", ["r = 0;", "line++;"]),
        ]
        run = [
            *(f"{r.run_type} run{k}[{width}];" for k, r in numbered),
            *vector_loop(width, [f"run{k}[i] = {r.identity};" for k, r in numbered]),
            *braces(f"for (sg_int room = {RUN_STEPS}; room && line < b.lines;)", line),
            *vector_loop(
                width, [r.fold(self._total(k, "b.totals", "column", columns), f"run{k}[i]", True) for k, r in numbered]
            ),
        ]
        return braces("for (sg_int line = 0, r = 0; line < b.lines;)", run)

    def _streamed_writes(self, body: Body) -> list[str]:
        """The current element of each large result whose columns are adjacent."""
        writes = (access for node, access in self.kernel.writes.items() if node.op.kind is not Kind.REDUCE)
        return [body.target(access) for access in writes if _loops_if_large(access, self.tile)[1] == [1]]

    def store(self) -> Part:
        body, tile, kind = self._body(), self.tile, value_type(self.anchor.dtype)
        body.define(self.anchor, "tile[i]" if tile.interleave == 1 else "cells[i]")
        for node in (self.anchor, *self.kernel.body):
            if node is not self.anchor and node.op.kind is not Kind.REDUCE:
                body.compute(node)
            if self.reductions and (write := self.kernel.writes.get(node)) is not None and write.dtype != node.dtype:
                # Statistics are those of what is stored.
                body.define(node, f"sg_from_bfloat(sg_keep_bfloat({body.value(node)}))")
        body.fold_and_store(self.kernel, run="run{}[i]")
        columns, streamed = body.number(self.columns), self._streamed_writes(body) if self.literal else []
        in_squares = self._squares.code(body, body.statements(), into_tile=False)

        def nest(width: object, start: list[str]) -> list[str]:
            shuffle = [f"{kind} cells[{width}];", *_shuffle(tile, width, False)] if tile.interleave > 1 else []
            row = [
                *_prefetch_writes(streamed, width),
                *start,
                *in_squares(width),
                *shuffle,
                *self._loop(width, body.statements()),
            ]
            return self._in_runs(row, width, columns) if self.reductions else _every_row(row)

        return _function("store", body, kind, tile, nest)

    def totals(self) -> Part | None:
        if not self.reductions:
            return None
        body, clear, folds, stores = self._body(), [], [], []
        columns = body.number(self.columns)
        for k, r in enumerate(self.reductions):
            first = self._total(k, "totals", "0", columns)
            own = self._total(k, "totals", f"slot * {len(self.reductions)} * {columns}", columns)
            clear.append(f"{own} = {r.identity};")
            folds.append(r.fold(first, own, True))
            stores.append(f"{body.target(self.kernel.writes[r.node])} = {r.result(first)};")
        finish = [
            *braces("for (sg_int slot = 1; slot < slots; slot++)", vector_loop(columns, folds)),
            *vector_loop(columns, stores),
        ]
        lines = [
            *declare_arguments(body, "part"),
            "const sg_int column SG_UNUSED = 0;",
            *braces("if (finish)", finish),
            *braces("else for (sg_int slot = 0; slot < slots; slot++)", vector_loop(columns, clear)),
        ]
        return as_part(
            "totals",
            braces("SG_EXPORT void @(const sg_part *part, void *totals, sg_int slots, int finish)", lines),
            body,
        )
