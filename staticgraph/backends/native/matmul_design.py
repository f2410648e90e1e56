"""The cost model for the blocks of a matmul. It looks only at the shape and the processor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from staticgraph.backends.native.cpu import Machine, ceil_div, even_block

CUTS = (1, 1.5, 2, 3, 4, 6, 8, 12, 16)  # Of the largest block, to give the candidates.
LATE = 0.08  # The share of a task by which the last thread finishes after the others.
PACK_CYCLES = 0.7  # For each element of b.
COPY_CYCLES, READ_CYCLES = 0.7, 0.3  # For each element of a, with a copy and without.
REREAD_CYCLES = 0.2  # For each element of a b that is packed already.
PIECE_CYCLES = 400
MOST_HELD = 1.25  # Packed b, as a share of the core's cache.


class Product(NamedTuple):
    machine: Machine
    threads: int
    batch: int
    rows: int
    depth: int
    columns: int
    packed_b: bool
    pack_a: bool
    a_by_depth: bool
    b_by_depth: bool
    streams: int  # Large arrays that the epilogue reads or writes.


class Block(NamedTuple):
    rows: int
    depth: int
    columns: int
    holds_b: bool


def _cycles(product: Product, block: Block) -> float:
    machine, threads, depth = product.machine, product.threads, product.depth
    row_blocks, pieces = ceil_div(product.rows, block.rows), ceil_div(depth, block.depth)
    rounds = ceil_div(product.batch * row_blocks * ceil_div(product.columns, block.columns), threads)
    each = pieces * (machine.product_cycles(block.rows, block.columns, block.depth) + PIECE_CYCLES)
    each += depth * block.rows * (COPY_CYCLES if product.pack_a else READ_CYCLES)
    packings = 0 if product.packed_b else ceil_div(rounds, row_blocks) + (threads > 1) / 2 if block.holds_b else rounds
    b_cycles = depth * block.columns * (PACK_CYCLES * packings + REREAD_CYCLES * max(0, rounds - packings))
    # What the core's cache holds at once. The next piece's operands and the epilogue's arrays are prefetched into it.
    b_copies = 2 if product.b_by_depth and not block.holds_b else 1 if block.holds_b or product.packed_b else 0
    held = block.rows * (block.columns * (1 + product.streams / pieces) + block.depth * (2 + product.pack_a))
    held += b_copies * block.depth * block.columns
    spilled = 1 + 0.03 * max(0, held * machine.itemsize / machine.cpu.cache_bytes - 0.7)
    return ((rounds + LATE * (threads > 1)) * each + b_cycles) * spilled


def _candidates(product: Product) -> Iterator[Block]:
    machine, rows, depth, columns = product.machine, product.rows, product.depth, product.columns
    most = machine.cpu.limits.most_side
    # Read in place down its columns, a takes a line of the nearest cache for each step, as b does.
    most_depth = min(most, machine.most_depth(columns) // (2 if product.a_by_depth and not product.pack_a else 1))
    heights = {min(rows, even_block(rows, int(0.75 * most / cut), machine.cpu.tile_rows)) for cut in CUTS}
    depths = {even_block(depth, most_depth // cut, 4) for cut in (1, 2)}
    units = (machine.panel,) if product.packed_b else (machine.panel, machine.lanes)  # Finer cuts share out evenly.
    widths = {even_block(columns, int(most / cut), unit) for cut in CUTS for unit in units}
    room = 0 if machine.cpu.portable or product.packed_b else MOST_HELD * machine.cpu.cache_bytes / machine.itemsize
    for height, piece, width in itertools.product(sorted(heights), sorted(depths), sorted(widths)):
        yield Block(height, piece, width, height < rows and depth * width <= room)


@functools.lru_cache(maxsize=4096)
def best_block(product: Product) -> Block:
    return min(_candidates(product), key=functools.partial(_cycles, product))
