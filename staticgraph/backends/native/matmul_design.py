"""Chooses how a matmul runs: its threads, the form in which it reads each operand, and its blocks.

The threads and the forms follow from rules on the sizes and strides. For the blocks, ``_candidates`` lists some dozens
and ``_cycles`` estimates each. All of this looks only at the shape and the processor, and never at a measurement.

Where it costs little, a product gives each thread the same rows as the kernels around it do. Some processors have cores
that share no cache, and there a store to a line that another core has read is slow. Strassen's algorithm is not used:
it pays only for matrices larger than those of most models, and it costs rows of small values their digits.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from staticgraph.backends.native.contract import AForm, AxisGroup, BForm
from staticgraph.backends.native.cpu import (
    LINE_BYTES,
    PANEL_BYTES,
    STREAMED_BYTES,
    Machine,
    ceil_div,
    even_block,
    fitted_block,
    round_up,
)
from staticgraph.ir.extents import minimum, surely_at_most, surely_divides, typical, varies
from staticgraph.ir.tensor import bound_to

MOST_ROWS_IN_PLACE, MOST_PANELS_IN_PLACE = 12, 4  # With no more of either, packing b does not pay.
MOST_SPREAD_ROWS = 112  # The same, where a panel takes a line for each step, and those use every set of the cache.
DIVISORS = (1, 1.5, 2, 3, 4, 6, 8, 12, 16)  # Of the largest block, to give the candidates.
LATE = 0.05  # The fraction of a task by which the last thread finishes after the others.
PACK_CYCLES, FETCH_CYCLES = 0.6, 0.3  # For each element of b, with packing and without.
REREAD_CYCLES = 0.08  # For each element of a block of b that is too large to stay in the core's cache.
COPY_CYCLES, READ_CYCLES = 0.55, 0.2  # For each element of a, with packing and without.
DISTANT_CYCLES, DISTANT_BYTES = 0.2, 20 << 20  # More for each element of an a that is too large for any cache.
NARROW_CYCLES = 0.18  # For each element of a that meets a panel which is not full.
RUN_CYCLES = 22  # To start on a run of memory: adjacent rows of a, or a row of an epilogue's array.
EPILOGUE_CYCLES = 0.2  # For each result, and for each cache that the epilogue's arrays would fill.
K_BLOCK_CYCLES = 300
SPLIT_CYCLES, MEETING_CYCLES = 1.0, 4000  # For each partial sum of split-k that is added, and to wait for them all.
MOST_PACKED_STEPS = 128  # Of a transposed a.
LARGEST_SPLIT = 1 << 16  # Elements of a result for which split-k is tried.
MOST_HELD_BYTES = 2 << 20  # Of packed b. It is read in order, which the cache that cores share does fast enough.
LEAST_PAIRED_SIDE = 20


class Problem(NamedTuple):
    """``a[batch][rows][depth] @ b[batch][depth][columns]``, where b is the operand that vectors run along."""

    batch: AxisGroup
    rows: AxisGroup
    depth: AxisGroup
    columns: AxisGroup
    a_step: int | None  # Along the depth, if the steps of a are evenly spaced. Those of b need not be.
    a_buffer_bytes: int
    loads_a: bool  # It is computed by a generated load. Its strides are then those of the largest array behind it.
    loads_b: bool
    b_is_prepacked: bool
    epilogue_nodes: int
    streams: int  # Large arrays that the epilogue reads or writes.


class Block(NamedTuple):
    rows: int
    depth: int
    columns: int
    holds_b: bool  # A thread packs all k blocks of its columns once, for all its rows.
    splits: int = 1  # Tasks that divide its depth.


class Design(NamedTuple):
    """All that is chosen. ``contract.Matmul`` explains the members."""

    threads: int
    a_form: AForm
    b_form: BForm
    block: Block
    bands: int
    packs_a_ahead: bool
    prefetches_a: bool
    prefetches_b: bool
    prefetches_held: bool


class Product(NamedTuple):
    """All that the choice of a block depends on."""

    machine: Machine
    threads: int
    batch: int
    rows: int
    depth: int
    columns: int
    packs_a: bool
    a_is_transposed: bool
    b_form: BForm
    streams: int


def gains_from_pairs(problem: Problem) -> bool:
    """Whether both operands lie along an axis, and each element that is rounded serves enough products."""
    _, rows, depth, columns = problem[:4]
    is_a_dense = any(group.axes == 1 and group.a_stride[0] == 1 for group in (rows, depth))
    is_b_dense = problem.b_is_prepacked or any(group.axes == 1 and group.b_stride[0] == 1 for group in (depth, columns))
    uses = 1 / (1 / typical(rows.count) + 1 / typical(columns.count))  # Products for each element.
    return is_a_dense and is_b_dense and min(uses, typical(depth.count)) >= LEAST_PAIRED_SIDE


def choose(problem: Problem, machine: Machine) -> Design:
    """For a range of sizes, the design of the typical one, with its blocks as formulas."""
    batch, rows, depth, columns = (group.count for group in problem[:4])
    # At least 2, so that no stride or extent which varies is taken for 1.
    usual = bound_to(problem, lambda extent: 2 if typical(extent) == 1 else typical(extent))
    design = _choose(usual, machine, has_whole_vectors=surely_divides(machine.lanes, columns))
    if not varies(batch, rows, depth, columns):
        return design
    block = design.block
    height = minimum(rows, fitted_block(rows, block.rows, machine.tile_rows))
    width = fitted_block(columns, block.columns, machine.lanes if block.columns % machine.panel else machine.panel)
    steps = fitted_block(depth, block.depth, 4) if block.splits > 1 else even_block(depth, block.depth, 4)
    items = batch * ceil_div(rows, height)
    splits = minimum(block.splits, ceil_div(depth, steps)) if surely_at_most(items, design.threads) else 1
    return design._replace(block=Block(height, steps, width, block.holds_b, splits))


def _choose(problem: Problem, machine: Machine, has_whole_vectors: bool) -> Design:
    batch, rows, depth, columns = (group.count for group in problem[:4])
    epilogue = rows * columns * (1 + problem.epilogue_nodes) / 8
    cycles = machine.product_cycles(rows, columns, depth) + PACK_CYCLES * depth * columns + epilogue
    threads = machine.threads_for(batch * cycles)
    a_form = _a_form(problem, machine)
    b_form = _b_form(problem, machine, has_whole_vectors)
    packs_a = a_form is not AForm.IN_PLACE
    product = Product(
        machine, threads, batch, rows, depth, columns, packs_a, _a_is_transposed(problem), b_form, problem.streams
    )
    block = best_block(product)

    item = machine.itemsize
    has_even_steps = problem.a_step is not None
    a_bytes = min(batch * rows * depth * item, problem.a_buffer_bytes)
    a_is_plain = has_even_steps and problem.rows.axes == 1
    b_is_plain = problem.b_is_prepacked or problem.depth.axes == problem.columns.axes == 1
    return Design(
        threads=threads,
        a_form=a_form,
        b_form=b_form,
        block=block,
        bands=count_bands(product, block),
        packs_a_ahead=a_form is AForm.TILES and has_even_steps and block.columns >= 2 * machine.panel,
        prefetches_a=a_is_plain and a_bytes > STREAMED_BYTES,
        prefetches_b=b_is_plain and columns * depth * item > STREAMED_BYTES,
        prefetches_held=block.holds_b
        and 2 * depth * block.columns * machine.operand.itemsize > machine.cpu.cache_bytes,
    )


def _a_is_transposed(problem: Problem) -> bool:
    """Its rows are adjacent in memory."""
    return problem.rows.axes == problem.rows.a_stride[0] == 1 and problem.depth.a_stride[-1] != 1


def _packs_a(problem: Problem, machine: Machine) -> bool:
    """Strides that meet few sets of the cache, or many pages, make packing pay if several panels read it."""
    if problem.a_step is None or machine.cpu.portable:
        return problem.a_step is None
    item = machine.itemsize
    if _a_is_transposed(problem):
        is_awkward = problem.a_step * item % 256 == 0 or problem.a_step * item > 1024
    else:
        # Rows that share a set evict the panel of b. A wide panel streams from the second level in any case.
        evicts_b = problem.rows.a_stride[-1] * item % 4096 == 0 and machine.cpu.vector_bytes < 64
        is_awkward = problem.a_step != 1 or evicts_b
    is_large = problem.rows.count * problem.depth.count * item > 2 * PANEL_BYTES
    return is_awkward and is_large and problem.columns.count >= 2 * machine.panel


def _a_form(problem: Problem, machine: Machine) -> AForm:
    if problem.loads_a:
        is_transposed = problem.rows.a_stride[-1] == 1 and problem.depth.a_stride[-1] != 1
        return AForm.LOADED_TRANSPOSED if is_transposed else AForm.LOADED
    if not _packs_a(problem, machine):
        return AForm.IN_PLACE
    return AForm.TILES if _a_is_transposed(problem) else AForm.GATHERED


def _b_form(problem: Problem, machine: Machine, has_whole_vectors: bool) -> BForm:
    if problem.b_is_prepacked:
        return BForm.LOADED_PREPACKED if problem.loads_b else BForm.PREPACKED
    if problem.loads_b:
        is_transposed = problem.depth.b_stride[-1] == 1 and problem.columns.b_stride[-1] != 1
        return BForm.LOADED_TRANSPOSED if is_transposed else BForm.LOADED
    if machine.cpu.portable or not problem.columns.axes == problem.columns.b_stride[0] == 1:
        return BForm.GATHERED
    pitch, panel, item = problem.depth.b_stride[0], machine.panel, machine.itemsize
    is_whole = problem.depth.axes == 1 and pitch > 0 and has_whole_vectors
    is_narrow = pitch <= panel or (pitch <= MOST_PANELS_IN_PLACE * panel and pitch % panel == 0)
    is_spread = panel * item <= LINE_BYTES and pitch * item % (2 * LINE_BYTES) > 0
    most_rows = MOST_SPREAD_ROWS if is_spread else MOST_ROWS_IN_PLACE
    return BForm.IN_PLACE if is_whole and (is_narrow or problem.rows.count <= most_rows) else BForm.BY_ROWS


def _block_cycles(product: Product, block: Block, rows: float, depth: int) -> float:
    """Of the products and the epilogue of a block that has so many rows on average."""
    machine = product.machine
    step = machine.step_cycles(block.rows, block.columns) * rows / block.rows
    if product.a_is_transposed:
        step += RUN_CYCLES
    step += rows * (COPY_CYCLES if product.packs_a else READ_CYCLES)
    if product.rows * product.depth * machine.itemsize > DISTANT_BYTES:
        step += rows * DISTANT_CYCLES
    if machine.padded(block.columns) % machine.panel:
        step += rows * NARROW_CYCLES
    results = rows * block.columns
    caches = results * (1 + product.streams) * machine.itemsize / machine.cpu.cache_bytes
    epilogue = results * max(0, caches - 0.25) * EPILOGUE_CYCLES + rows * product.streams * RUN_CYCLES
    return step * depth + ceil_div(depth, block.depth) * K_BLOCK_CYCLES + epilogue


def _b_cycles(product: Product, block: Block, depth: int, rounds: int) -> float:
    """To pack or fetch b, in a thread that computes ``rounds`` blocks."""
    size = depth * block.columns
    row_blocks = ceil_div(product.rows, block.rows)
    distinct: float = ceil_div(rounds, row_blocks)  # Blocks of b that the thread meets.
    if product.threads > 1 and row_blocks > 1:
        distinct += 0.5
    if product.b_form.is_packed_in_scratch:
        cycles = size * PACK_CYCLES * (distinct if block.holds_b else rounds)
    else:
        cycles = size * FETCH_CYCLES * distinct
    if 2 * size * product.machine.operand.itemsize > product.machine.cpu.cache_bytes:
        cycles += size * REREAD_CYCLES * max(0, rounds - distinct)
    return cycles


def _spill_factor(product: Product, block: Block, rows: float, depth: int) -> float:
    """For what the core's cache must hold at once. The next k block's operands are prefetched into it."""
    cached = product.machine.cpu.cache_bytes / product.machine.itemsize
    a_copies = 2 if product.packs_a else 1
    b_copies = 1 if block.holds_b else {BForm.BY_ROWS: 2, BForm.GATHERED: 0}.get(product.b_form, 1)
    held = rows * (block.columns + block.depth * a_copies) + b_copies * block.depth * block.columns
    if block.holds_b:
        held += min(depth * block.columns, cached) / 4
    return 1 + 0.05 * max(0, held / cached - 0.35)


def _cycles(product: Product, block: Block) -> float:
    """Of the thread that finishes last."""
    threads = product.threads
    depth = min(product.depth, ceil_div(product.depth, block.depth * block.splits) * block.depth)
    row_blocks = ceil_div(product.rows, block.rows)
    rows = product.rows / row_blocks
    blocks = product.batch * row_blocks * ceil_div(product.columns, block.columns)
    rounds = ceil_div(blocks * block.splits, threads)
    work = (rounds + LATE if threads > 1 else rounds) * _block_cycles(product, block, rows, depth)
    cycles = (work + _b_cycles(product, block, depth, rounds)) * _spill_factor(product, block, rows, depth)
    if block.splits > 1:
        cycles += MEETING_CYCLES + ceil_div(blocks, threads) * block.splits * rows * block.columns * SPLIT_CYCLES
    return cycles


def _candidates(product: Product) -> Iterator[Block]:
    machine, rows, depth, columns = product.machine, product.rows, product.depth, product.columns
    most = machine.cpu.limits.most_side
    most_depth = machine.most_depth(columns)
    if product.a_is_transposed:  # It takes a line for each step, often in few sets: in place, of the nearest cache.
        most_depth = (
            min(most_depth, MOST_PACKED_STEPS * machine.microkernel.depth_interleave)
            if product.packs_a
            else most_depth // 2
        )
    depth_block = even_block(depth, min(most, most_depth), 4)
    counts = {ceil_div(rows, int(0.75 * most / divisor)) for divisor in DIVISORS}
    counts |= {round_up(count, product.threads) for count in counts}
    heights = {min(rows, round_up(ceil_div(rows, count), machine.tile_rows)) for count in counts}
    packs_b = product.b_form.is_packed_in_scratch
    starts_anywhere = packs_b and product.b_form is not BForm.LOADED_PREPACKED
    units = (machine.panel, machine.lanes) if starts_anywhere else (machine.panel,)  # Finer blocks share out evenly.
    widths = {even_block(columns, int(most / divisor), unit) for divisor in DIVISORS for unit in units}
    room = MOST_HELD_BYTES / machine.operand.itemsize if packs_b and not machine.cpu.portable else 0
    for height, width in itertools.product(sorted(heights), sorted(widths)):
        yield Block(height, depth_block, width, holds_b=height < rows and depth * width <= room)
        blocks = product.batch * ceil_div(rows, height) * ceil_div(columns, width)
        if blocks < product.threads and rows * columns <= LARGEST_SPLIT:
            k_blocks = ceil_div(depth, depth_block)
            for splits in {min(k_blocks, rounds * product.threads // blocks) for rounds in (1, 2)} - {1}:
                yield Block(height, depth_block, width, holds_b=False, splits=splits)


@functools.lru_cache(maxsize=4096)
def best_block(product: Product) -> Block:
    return min(_candidates(product), key=functools.partial(_cycles, product))


def count_bands(product: Product, block: Block) -> int:
    """Into how many ranges the threads divide the rows, before they divide the columns.

    Other kernels give each thread whole rows. Keeping to that saves moving a and the result between caches, which is
    slow where cores share none. But each band reads all of b.
    """
    threads, row_blocks = product.threads, product.batch * ceil_div(product.rows, block.rows)
    if block.splits > 1 or row_blocks < threads:
        return 1
    kept = product.batch * product.rows * (product.depth + product.columns * (1 + product.streams)) / threads
    return threads if product.depth * product.columns <= kept else 1
