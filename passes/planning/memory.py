"""Placing buffers at offsets of one arena.

Each buffer is a block with a size and a lifetime, and blocks that are alive together may not overlap. A few greedy
placements are tried, and the lowest is kept. For a range of sizes that is done for the typical one, and fixes only
which block lies on which. Each offset is then a formula, so the arena is as small as that order allows at every size.

Placement starts with one sweep of an ordinary allocator. If that leaves more than 2% of gaps and there are at most
1,200 buffers, it tries best fit in a few orders. Offsets are multiples of 64 bytes.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from staticgraph.ir.extents import largest, typical, varies
from staticgraph.ir.program import Buffer, Program, aligned

MOST_SEARCHED = 1200  # Best fit is quadratic, so more buffers than this get one sweep through time.
GOOD_ENOUGH = 1.02
RETRIES = 12


class Block(NamedTuple):
    size: int
    first: int
    last: int


def live_profile(blocks: Sequence[Block]) -> list[int]:
    """The bytes alive during each kernel."""
    changes = [0] * (max((block.last for block in blocks), default=0) + 2)
    for block in blocks:
        changes[block.first] += block.size
        changes[block.last + 1] -= block.size
    return list(itertools.accumulate(changes))[:-1]


def _best_fit(blocks: Sequence[Block], order: Sequence[int]) -> list[int]:
    offsets = [0] * len(blocks)
    placed: list[tuple[int, int, int, int]] = []  # Start, end, first and last, by start.
    for index in order:
        size, first, last = blocks[index]
        top, best, smallest = 0, None, None
        for start, end, other_first, other_last in placed:
            if other_first <= last and first <= other_last:
                if start - top >= size and (smallest is None or start - top < smallest):
                    best, smallest = top, start - top
                if end > top:
                    top = end
        offsets[index] = offset = top if best is None else best
        bisect.insort(placed, (offset, offset + size, first, last))
    return offsets


def _sweep(blocks: Sequence[Block]) -> list[int]:
    """An ordinary allocator, which merges neighbouring holes."""
    events: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for index in sorted(range(len(blocks)), key=lambda index: -blocks[index].size):
        if blocks[index].size:
            events[blocks[index].first, False].append(index)
            events[blocks[index].last, True].append(index)
    offsets, top = [0] * len(blocks), 0
    holes: list[tuple[int, int]] = []  # Size and start, by size.
    end_of: dict[int, int] = {}
    start_of: dict[int, int] = {}

    def take(start: int) -> int:
        end = end_of.pop(start)
        del start_of[end], holes[bisect.bisect_left(holes, (end - start, start))]
        return end

    def give(start: int, end: int) -> None:
        end_of[start], start_of[end] = end, start
        bisect.insort(holes, (end - start, start))

    for (_, ends), indices in sorted(events.items()):
        for index in indices:
            size = blocks[index].size
            if ends:
                start, end = offsets[index], offsets[index] + size
                end = take(end) if end in end_of else end
                if start in start_of:
                    take(start := start_of[start])
                if end == top:
                    top = start
                else:
                    give(start, end)
            elif (found := bisect.bisect_left(holes, (size, 0))) < len(holes):
                offsets[index] = start = holes[found][1]
                if (end := take(start)) > start + size:
                    give(start + size, end)
            else:
                offsets[index], top = top, top + size
    return offsets


def _height(blocks: Sequence[Block], offsets: Sequence[int]) -> int:
    return max((offset + block.size for offset, block in zip(offsets, blocks, strict=True)), default=0)


def _search(blocks: Sequence[Block], profile: Sequence[int]) -> list[int]:
    """Try a few orders, and then let whatever sticks out choose its place earlier."""
    best = _sweep(blocks)
    goal = max(profile) * GOOD_ENOUGH
    if len(blocks) > MOST_SEARCHED:
        return best
    keys: tuple[Callable[[Block], tuple[int, ...]], ...] = (
        lambda block: (-block.size, block.first - block.last),
        lambda block: (-max(profile[block.first : block.last + 1]), block.first - block.last, -block.size),
        lambda block: (block.size * (block.first - block.last - 1),),
    )
    orders = [sorted(range(len(blocks)), key=lambda index: key(blocks[index])) for key in keys]
    for attempt in range(RETRIES * len(orders) if len(blocks) < MOST_SEARCHED // 2 else len(orders)):
        if _height(blocks, best) <= goal:
            break
        order = orders[attempt % len(orders)]
        offsets = _best_fit(blocks, order)
        best = min(best, offsets, key=lambda offsets: _height(blocks, offsets))
        rank = {index: place for place, index in enumerate(order)}
        order.sort(key=lambda index: rank[index] / (3 if offsets[index] + blocks[index].size > goal else 1))
    return best


def live_ranges(program: Program) -> dict[Buffer, tuple[int, int]]:
    """The first and the last kernel during which each buffer of the arena must stay as it is."""
    end = max(0, len(program.kernels) - 1)
    inputs = {access.buffer: (0, program.setup) for access in program.inputs.values()}
    ranges = dict(inputs)
    for index, kernel in enumerate(program.kernels):
        for buffer in kernel.buffers():
            first, last = ranges.get(buffer, (index, index))
            hoisted = first < program.setup <= index and buffer not in inputs  # The next call reads it too.
            ranges[buffer] = (first, end if hoisted else max(last, index))
    for _, access in program.outputs:
        ranges[access.buffer] = (ranges.get(access.buffer, (0, 0))[0], end)
    return {buffer: (first, min(last, end)) for buffer, (first, last) in ranges.items() if buffer.home is None}


def _blocks(ranges: Mapping[Buffer, tuple[int, int]]) -> list[Block]:
    return [Block(aligned(typical(buffer.nbytes)), *span) for buffer, span in ranges.items()]


def blocks_of(program: Program) -> list[Block]:
    return _blocks(live_ranges(program))


def live_bytes(program: Program) -> int:
    return max(live_profile(blocks_of(program)))


def _stacked(ranges: Mapping[Buffer, tuple[int, int]], typical_offsets: Sequence[int]) -> dict[Buffer, int]:
    """Each buffer on the highest of those that lie below it while it is alive."""
    tops = [0] * (1 + max(last for _, last in ranges.values()))  # During each kernel.
    offsets = {}
    for _, buffer in sorted(zip(typical_offsets, ranges, strict=True), key=lambda pair: pair[0]):
        first, last = ranges[buffer]
        offsets[buffer] = largest(tops[first : last + 1])
        tops[first : last + 1] = [offsets[buffer] + aligned(buffer.nbytes)] * (last + 1 - first)
    return offsets


def plan_memory(program: Program, reuse: bool) -> Program:
    """Buffers that are alive together never overlap. Without ``reuse``, none do."""
    ranges = {buffer: span for buffer, span in live_ranges(program).items() if buffer not in program.hoisted}
    if not reuse:
        ranges = dict.fromkeys(ranges, (0, 0))
    blocks = _blocks(ranges)
    typical_offsets = _search(blocks, live_profile(blocks))
    if varies(*(buffer.nbytes for buffer in ranges)):
        offsets = _stacked(ranges, typical_offsets)
    else:
        offsets = dict(zip(ranges, typical_offsets, strict=True))
    top = largest(offsets[buffer] + aligned(buffer.nbytes) for buffer in offsets)
    for buffer in program.hoisted:
        offsets[buffer] = top
        top += aligned(buffer.nbytes)
    return replace(program, offsets=offsets, arena_bytes=top)
