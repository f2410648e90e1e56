"""The tables of borders.h."""

from __future__ import annotations

import itertools
from typing import Any

from staticgraph.backends.native.convolution.geometry import Problem, dense_strides, tap_offsets
from staticgraph.ir.extents import typical
from staticgraph.ops.shaping import Ints

SORTING_CYCLES = 10  # For each row.


def bordered_axes(problem: Problem) -> list[int]:
    """Those with padding, if skipping it gains more than sorting the rows costs."""
    machine, sweeps = problem.machine, problem.sweeps
    if not machine.is_integer or machine.cpu.portable or any(len(sweep.phases) > 1 for sweep in sweeps):
        return []
    axes = [axis for axis, sweep in enumerate(sweeps) if sweep.taps > 1 and typical(sweep.start) < 0]
    skipped = sum(2 / typical(sweeps[axis].positions) / sweeps[axis].taps for axis in axes)
    tile = machine.product_cycles(machine.tile_rows, problem.out_channels, problem.taps * problem.in_channels)
    return axes if skipped * tile / machine.tile_rows > SORTING_CYCLES else []


def border_tables(problem: Problem, pixel_strides: Ints, depth: int, merges: bool) -> dict[str, Any]:
    """With ``merges`` the taps along a line are one. In this order, each border of 7 by 7 positions gets six."""
    axes, table, a_taps, b_taps = bordered_axes(problem), list[int](), list[int](), list[int]()
    run_strides = dense_strides([sweep.taps for sweep in problem.sweeps], problem.runs)
    for is_last, axis in itertools.product((0, 1), axes):
        kept = [range(sweep.taps) for sweep in problem.sweeps]
        kept[axis] = kept[axis][:-1] if is_last else kept[axis][1:]
        merged = len(kept[-1]) if merges else 1
        kept[-1] = kept[-1][::merged]
        pixels = [[sweep.phases[0][tap][1] for tap in own] for sweep, own in zip(problem.sweeps, kept, strict=True)]
        taps = tap_offsets([*pixels, range(problem.runs)], [*pixel_strides, depth + 1])
        table += [axis, is_last, len(a_taps), len(taps), depth * merged]
        a_taps += taps
        b_taps += tap_offsets([*kept, range(problem.runs)], [*run_strides, 1])
    return {"borders": 2 * len(axes), "border_table": table, "border_a_taps": a_taps, "border_b_taps": b_taps}
