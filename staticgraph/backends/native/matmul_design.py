"""The cost model for the blocks of a matmul. It looks only at the shape and the processor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from staticgraph.backends.native.contract import BForm
from staticgraph.backends.native.cpu import Machine, ceil_div, even_block, round_up

CUTS = (1, 1.5, 2, 3, 4, 6, 8, 12, 16)  # Of the largest block, to give the candidates.
LATE = 0.05  # The share of a task by which the last thread finishes after the others.
PACK_CYCLES, FETCH_CYCLES = 0.6, 0.3  # For each element of b, with a copy and without.
REREAD_CYCLES = 0.08  # For each element of a block of b that is too large to stay in the core's cache.
COPY_CYCLES, READ_CYCLES = 0.55, 0.2  # For each element of a, with a copy and without.
DISTANT_CYCLES, DISTANT_BYTES = 0.2, 20 << 20  # More for each element of an a that is too large for any cache.
NARROW_CYCLES = 0.18  # For each element of a that meets a panel which is not full.
RUN_CYCLES = 22  # To start on a run of memory: adjacent rows of a, or a row of an epilogue's array.
EPILOGUE_CYCLES = 0.2  # For each result, and for each cache that the epilogue's arrays would fill.
PIECE_CYCLES = 300
SHARE_CYCLES, MEETING_CYCLES = 1.0, 4000  # For each partial sum that is added, and to wait for them all.
MOST_COPIED_STEPS = 128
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


def _block_cycles(product: Product, block: Block, rows: float, depth: int) -> float:
    """Of the products and the epilogue of a block that has so many rows on average."""
    machine, results = product.machine, rows * block.columns
    step = machine.step_cycles(block.rows, block.columns) * rows / block.rows + RUN_CYCLES * product.a_by_depth
    step += rows * (COPY_CYCLES if product.pack_a else READ_CYCLES)
    step += rows * DISTANT_CYCLES * (product.rows * product.depth * machine.itemsize > DISTANT_BYTES)
    step += rows * NARROW_CYCLES * (machine.padded(block.columns) % machine.panel > 0)
    caches = results * (1 + product.streams) * machine.itemsize / machine.cpu.cache_bytes
    epilogue = results * max(0, caches - 0.25) * EPILOGUE_CYCLES + rows * product.streams * RUN_CYCLES
    return step * depth + ceil_div(depth, block.depth) * PIECE_CYCLES + epilogue


def _cycles(product: Product, block: Block) -> float:
    machine, threads, pieces = product.machine, product.threads, ceil_div(product.depth, block.depth * block.shares)
    depth, row_blocks = min(product.depth, pieces * block.depth), ceil_div(product.rows, block.rows)
    blocks = product.batch * row_blocks * ceil_div(product.columns, block.columns)
    rounds, rows = ceil_div(blocks * block.shares, threads), product.rows / row_blocks
    b_size, cached = depth * block.columns, machine.cpu.cache_bytes / machine.itemsize
    firsts = ceil_div(rounds, row_blocks) + (threads > 1 and row_blocks > 1) / 2  # Blocks of b that a thread meets.
    if product.b_form in (BForm.BY_DEPTH, BForm.GATHERED):
        b_cycles = b_size * PACK_CYCLES * (firsts if block.holds_b else rounds)
    else:
        b_cycles = b_size * FETCH_CYCLES * firsts
    b_cycles += b_size * REREAD_CYCLES * max(0, rounds - firsts) * (b_size > cached / 2)
    # What the core's cache holds at once. The next piece's operands are prefetched into it.
    b_copies = 1 if block.holds_b else {BForm.BY_DEPTH: 2, BForm.GATHERED: 0}.get(product.b_form, 1)
    held = rows * (block.columns + block.depth * (1 + product.pack_a)) + b_copies * block.depth * block.columns
    held += block.holds_b * min(b_size, cached) / 4
    spilled = 1 + 0.05 * max(0, held / cached - 0.35)
    adding = MEETING_CYCLES + ceil_div(blocks, threads) * block.shares * rows * block.columns * SHARE_CYCLES
    work = (rounds + LATE * (threads > 1)) * _block_cycles(product, block, rows, depth)
    return (work + b_cycles) * spilled + adding * (block.shares > 1)


def _candidates(product: Product) -> Iterator[Block]:
    machine, rows, depth, columns = product.machine, product.rows, product.depth, product.columns
    most, tile_rows = machine.cpu.limits.most_side, machine.tile_rows
    most_depth = machine.most_depth(columns)
    if product.a_by_depth:  # It takes a line for each step, often in few sets: in place, of the nearest cache.
        most_depth = min(most_depth, MOST_COPIED_STEPS) if product.pack_a else most_depth // 2
    piece = even_block(depth, min(most, most_depth), 4)
    counts = {ceil_div(rows, int(0.75 * most / cut)) for cut in CUTS}
    counts |= {round_up(count, product.threads) for count in counts}
    heights = {min(rows, round_up(ceil_div(rows, count), tile_rows)) for count in counts}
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


def count_bands(product: Product, block: Block) -> int:
    """Into how many ranges the threads divide the rows, before they divide the columns.

    Other kernels give each thread whole rows. Keeping to that saves moving a and the result between caches, which is
    slow where cores share none. But each band reads all of b.
    """
    threads, row_blocks = product.threads, product.batch * ceil_div(product.rows, block.rows)
    if block.shares > 1 or row_blocks < threads:
        return 1
    kept = product.batch * product.rows * (product.depth + product.columns * (1 + product.streams)) / threads
    return threads if product.depth * product.columns <= kept else 1
