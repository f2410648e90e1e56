"""The cost model for the blocks of a matmul. It looks only at the shape and the processor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from staticgraph.backends.native.contract import BForm
from staticgraph.backends.native.cpu import Machine, ceil_div, even_block

CUTS = (1, 1.5, 2, 3, 4, 6, 8, 12, 16)  # Of the largest block, to give the candidates.
LATE = 0.08  # The share of a task by which the last thread finishes after the others.
PACK_CYCLES = 0.7  # For each element of b.
COPY_CYCLES, READ_CYCLES = 0.7, 0.3  # For each element of a, with a copy and without.
REREAD_CYCLES = 0.2  # For each element of a b that is packed already, and of sums that a later piece adds to.
PIECE_CYCLES = 400
SHARE_CYCLES, MEETING_CYCLES = 1.0, 4000  # For each partial sum that is added, and to wait for them all.
LARGEST_SHARED = 1 << 16  # Elements of a result whose depth may be divided.
MOST_HELD_BYTES = 2 << 20  # Of packed b. It is read in order, which the cache that cores share does fast enough.


class Product(NamedTuple):
    machine: Machine
    threads: int
    batch: int
    rows: int
    depth: int
    columns: int
    pack_a: bool
    a_by_depth: bool
    b_form: BForm
    streams: int  # Large arrays that the epilogue reads or writes.


class Block(NamedTuple):
    rows: int
    depth: int
    columns: int
    holds_b: bool
    shares: int = 1  # Tasks that divide its depth.


def _cycles(product: Product, block: Block) -> float:
    machine, threads, pieces = product.machine, product.threads, ceil_div(product.depth, block.depth * block.shares)
    depth, row_blocks = min(product.depth, pieces * block.depth), ceil_div(product.rows, block.rows)
    blocks = product.batch * row_blocks * ceil_div(product.columns, block.columns)
    rounds = ceil_div(blocks * block.shares, threads)
    each = pieces * (machine.product_cycles(block.rows, block.columns, block.depth) + PIECE_CYCLES)
    each += (pieces - 1) * block.rows * block.columns * REREAD_CYCLES
    each += depth * block.rows * (COPY_CYCLES if product.pack_a else READ_CYCLES)
    packings = ceil_div(rounds, row_blocks) + (threads > 1) / 2 if block.holds_b else rounds
    packings *= product.b_form in (BForm.BY_DEPTH, BForm.GATHERED)
    is_far = block.holds_b and depth * block.columns * machine.itemsize > machine.cpu.cache_bytes
    pack_cycles = PACK_CYCLES * (2 if is_far else 1)
    b_cycles = depth * block.columns * (pack_cycles * packings + REREAD_CYCLES * max(0, rounds - packings))
    # What the core's cache holds at once. The next piece's operands and the epilogue's arrays are prefetched into it.
    b_copies = 1 if block.holds_b else {BForm.BY_DEPTH: 2, BForm.GATHERED: 0}.get(product.b_form, 1)
    held = block.rows * (block.columns * (1 + product.streams / pieces) + block.depth * (2 + product.pack_a))
    held += b_copies * block.depth * block.columns
    spilled = 1 + 0.03 * max(0, held * machine.itemsize / machine.cpu.cache_bytes - 0.7)
    adding = MEETING_CYCLES + ceil_div(blocks, threads) * block.shares * block.rows * block.columns * SHARE_CYCLES
    return ((rounds + LATE * (threads > 1)) * each + b_cycles) * spilled + adding * (block.shares > 1)


def _candidates(product: Product) -> Iterator[Block]:
    machine, rows, depth, columns = product.machine, product.rows, product.depth, product.columns
    most = machine.cpu.limits.most_side
    # Read in place down its columns, a takes a line of the nearest cache for each step, as b does.
    most_depth = min(most, machine.most_depth(columns) // (2 if product.a_by_depth and not product.pack_a else 1))
    heights = {min(rows, even_block(rows, int(0.75 * most / cut), machine.cpu.tile_rows)) for cut in CUTS}
    piece = even_block(depth, most_depth, 4)
    is_copied = product.b_form in (BForm.BY_DEPTH, BForm.GATHERED)
    units = (machine.panel, machine.lanes) if is_copied else (machine.panel,)  # Finer cuts share out evenly.
    widths = {even_block(columns, int(most / cut), unit) for cut in CUTS for unit in units}
    room = MOST_HELD_BYTES / machine.itemsize if is_copied and not machine.cpu.portable else 0
    for height, width in itertools.product(sorted(heights), sorted(widths)):
        yield Block(height, piece, width, height < rows and depth * width <= room)
        blocks = product.batch * ceil_div(rows, height) * ceil_div(columns, width)
        if blocks < product.threads and rows * columns <= LARGEST_SHARED:
            for shares in {min(ceil_div(depth, piece), turns * product.threads // blocks) for turns in (1, 2)} - {1}:
                yield Block(height, piece, width, False, shares)


@functools.lru_cache(maxsize=4096)
def best_block(product: Product) -> Block:
    return min(_candidates(product), key=functools.partial(_cycles, product))
