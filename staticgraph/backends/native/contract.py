"""All that Python hands to C: the structs and the limits. ``contract.h`` is printed from this file."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, NamedTuple

from staticgraph.backends.native.cpu import LINE_BYTES, PORTABLE_LIMITS, USUAL_LIMITS
from staticgraph.backends.native.record import MOST_AXES, Grid, Longs, PerAxis, Record, declarations
from staticgraph.backends.native.unit import Unit
from staticgraph.cores import MOST_THREADS
from staticgraph.ir.dtypes import Array
from staticgraph.ir.program import Access, Buffer
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.attention import Guard


class AForm(enum.IntEnum):
    """How a matmul gets a k block of a. The driver relies on the order, here and in ``BForm``."""

    IN_PLACE = 0
    GATHERED = 1  # It is packed as [row][step].
    TILES = 2  # Its rows are adjacent, and it is packed as [tile][step][row].
    LOADED = 3  # A generated load packs it as [row][step].
    LOADED_TRANSPOSED = 4  # Its rows are adjacent, and a generated load packs it as [step][row].


class BForm(enum.IntEnum):
    """How a matmul gets the panels of b."""

    PREPACKED = 0  # It is [panel][depth][PANEL] already.
    IN_PLACE = 1  # Its columns are adjacent, and too few rows read it to pay for packing.
    BY_ROWS = 2  # Its columns are adjacent, so all panels are packed at once, row by row.
    GATHERED = 3  # Each panel is packed just before its product.
    LOADED = 4  # The same, by a generated load.
    LOADED_TRANSPOSED = 5  # Its steps are adjacent, so the load stages them as [column][step].
    LOADED_PREPACKED = 6  # The load converts from narrow panels that were packed once.

    @property
    def is_packed_in_scratch(self) -> bool:
        return self >= BForm.BY_ROWS


class LinalgJob(enum.IntEnum):
    CHOLESKY = 0
    LU = 1
    SOLVE_LOWER = 2
    SOLVE_UPPER = 3
    SOLVE_LU = 4
    SOLVE_LU_TRANSPOSED = 5


K_BLOCKS_PER_SUM = 256  # A matmul adds this many blocks of its depth before it starts a new sum.
STAGED_COLUMNS = 16  # Of a transposed b, that a generated load converts at once.
PAIRED_CHANNELS = 16  # Of filters, that are gathered at once and then rounded into pairs.
GRADIENT_STRIP = 16  # Columns of a weight gradient that are transposed into the user's layout at once.
INTERRUPTED = -1  # In place of the number of an index check, which counts from 1.
NO_MEMORY = -2  # The same, if the results of a call could not be allocated.
LIMITS = {
    "NO_MEMORY": NO_MEMORY,
    "INTERRUPTED": INTERRUPTED,
    "AXES": MOST_AXES,
    "MOST_THREADS": MOST_THREADS,
    "LINE_BYTES": LINE_BYTES,
    "K_BLOCKS_PER_SUM": K_BLOCKS_PER_SUM,
    "STAGED_COLUMNS": STAGED_COLUMNS,
    "PAIRED_CHANNELS": PAIRED_CHANNELS,
    "GRADIENT_STRIP": GRADIENT_STRIP,
    "GUARD_NAN_ROWS": int(Guard.NAN_ROWS),
    **{f"A_{form.name}": int(form) for form in AForm},
    **{f"B_{form.name}": int(form) for form in BForm},
    **{f"JOB_{job.name}": int(job) for job in LinalgJob},
}


class Memory(enum.Enum):
    """The blocks that an image points into, beside state, constants and code."""

    IMAGE = enum.auto()
    ARENA = enum.auto()
    SCRATCH = enum.auto()
    FAULT = enum.auto()


class Address(NamedTuple):
    symbol: Memory | Unit | Tensor | Buffer  # A tensor is a variable, a constant or a port; a buffer may be lent.
    offset: int = 0  # In bytes, or within the image in words.

    def plus(self, nbytes: int) -> Address:
        return Address(self.symbol, self.offset + nbytes)


class Part(Record):
    """A function, and what it works on."""

    function: Annotated[Unit, "void (*{})(void)"]
    args: Annotated[Sequence[Access], "void **{}"] = ()
    numbers: Longs = ()  # The extents and strides that are not in its text.
    # For prefetching: an argument, its bytes per row and per column, and after how many rows it skips how many bytes.
    streams: Longs = (-1,)  # And so on, until -1.


class Parts(Record):
    entry: Part  # void (const sg_kernel *, const sg_runner *)
    load: Part | None = None  # sg_block_function: fills a tile from an operand.
    second_load: Part | None = None
    store: Part | None = None  # sg_block_function: the epilogue, from a tile of results.
    totals: Part | None = None  # sg_totals_function, if the epilogue has reductions.
    in_transform: Part | None = None  # Winograd's.
    out_transform: Part | None = None
    filter_transform: Part | None = None


class Kernel(Record):
    parts: Parts
    params: Annotated[Record | None, "const void *{}"]  # The driver's own struct.
    workspace: Annotated[Buffer | Memory, "char *{}"]  # Shared by the threads.
    # Each thread's own. It is at one address for all kernels, so it stays in that core's caches.
    scratch: Annotated[Address, "char *{}"]
    scratch_pitch: int
    fault: Annotated[Memory, "sg_i64 *{}"]  # The number of a failed index check, the index, and an sg_python or 0.
    checks_before: int
    threads: int
    flush: bool  # Whether denormals count as zero.


class Python(Record):
    """What the process offers a call: Python's signal handlers, and OpenMP's threads. Last, what a handler raised."""

    main_thread: int
    take_gil: Annotated[int, "int (*{})(void)"]
    release_gil: Annotated[int, "void (*{})(int)"]
    run_handlers: Annotated[int, "int (*{})(void)"]
    fetch_error: Annotated[int, "void (*{})(void **, void **, void **)"]
    openmp: Annotated[int, "void (*{})(void (*)(void *), void *, unsigned, unsigned)"] = 0  # GOMP_parallel.
    threads: int = 1  # To take from it.
    error_type: Annotated[int, "void *{}"] = 0
    error_value: Annotated[int, "void *{}"] = 0
    error_traceback: Annotated[int, "void *{}"] = 0


class Window(Record):
    """A part of an argument of a loop, at ``offset + row * stride``. A list of them ends with one of 0 bytes."""

    place: Annotated[Address, "void *{}"]  # A carry's slot, or the word of the image that points to a port.
    arg: int
    offset: int
    stride: int
    bytes: int


class Partition(Record):
    kernels: Annotated[Address, "const sg_kernel *{}"]
    setup: int  # That many run only before the first step.
    count: int
    limit: Annotated[Address | None, "const sg_i64 *{}"]  # The carry that holds the number of steps, if there is one.
    starts: Annotated[Sequence[object], "const sg_window *{}"]  # The carries' first values.
    ports: Annotated[Sequence[object], "const sg_window *{}"]
    ends: Annotated[Sequence[object], "const sg_window *{}"]  # Where their last values go.


class Loop(Record):
    length: int
    reverse: bool
    is_long: bool  # A signal may end it.
    partition_count: int
    step_tasks: int  # If the threads divide the steps, into how many runs.
    # Each adds its kernels to the image.
    partitions: Annotated[Sequence[Callable[..., Partition]], "const sg_partition *const *{}"]


class AxisGroup(Record):
    axes: int
    count: int
    extent: PerAxis
    a_stride: PerAxis
    b_stride: PerAxis


class Matmul(Record):
    batch: AxisGroup
    rows: AxisGroup
    depth: AxisGroup
    columns: AxisGroup
    row_block: int
    depth_block: int
    column_block: int
    row_blocks: int
    k_blocks: int  # Blocks of the depth.
    column_blocks: int
    splits: int  # Tasks that divide the k blocks of one block of the result: split-k.
    a_form: int
    b_form: int
    holds_b: bool  # A thread packs all k blocks of its columns once, for all its rows.
    prefetches_a: bool  # It is a plain matrix that is large enough.
    prefetches_b: bool
    prefetches_held: bool  # The packed b is too large to stay in the core's cache.
    a_step: int  # Along the depth, where that is even.
    a_pitch: int  # Between the lines of the packed a.
    tile_pitch: int
    panel_pitch: int  # Of the packed b, like the next. It is 0 if each takes the place of the one before.
    k_block_pitch: int
    staged_pitch: int
    panels_at: int  # Where in the scratch.
    staged_at: int
    a_at: int
    second_a: int  # From there to the next k block of a, if that is packed during the products.
    result_at: int
    earlier_at: int
    partials_at: int  # Where in the workspace the splits leave their sums.
    slots: int  # Sets of running reductions, in the workspace.
    slot_bytes: int
    bands: int  # Ranges of slots, which threads divide before they divide the columns.


class Scatter(Record):
    rows: int
    columns: int
    width: int  # Of a block of columns.
    entries: int
    slots: int
    slot_bytes: int
    is_sorted: int
    is_strided: int  # The columns of an entry are not adjacent.
    samples: int  # The first axis of the indices.
    batches: int  # Of samples.
    lists_at: int  # Where in the workspace.
    index_at: int
    spans_at: int


class Put(Record):
    tasks: int  # That copy the table.
    outer: int  # Tables, one after another.
    rows: int
    entries: int
    row_bytes: int


class FirstEqual(Record):
    entries: int
    bits: int  # Of a place in the hash table.


class Sort(Record):
    rows: int
    length: int
    count: int  # The places that are wanted of each row.
    capacity: int  # Of each half of the scratch.
    descending: bool
    tasks: int


class Stack(Record):
    """The axes that count independent problems."""

    axes: int
    extent: PerAxis
    count: int


class Stacked(Record):
    """An argument with a matrix for each problem, or a single row."""

    arg: int  # -1 if there is none.
    down: int
    across: int
    stride: PerAxis


class Linalg(Record):
    job: int
    stack: Stack
    size: int
    columns: int  # Of the result.
    a: Stacked
    b: Stacked | None
    result: Stacked
    is_lanewise: bool  # Each lane has a matrix of its own.
    block: int  # Rows of a step, in whole panels.
    depth_block: int
    column_block: int  # What a solver takes at once, in whole panels.
    shares_matrices: bool  # The threads factor each matrix together, in the workspace. Else each has its scratch.
    tasks: int
    packed_at: int  # Where in that memory. The strips come first.
    exchanges_at: int


class Fourier(Record):
    """Its first argument is a table of complex numbers, which starts with the roots of ``padded_points``."""

    from_real: bool
    to_real: bool
    divides: bool
    length: int
    points: int  # Of the complex transform.
    padded_points: int  # More, if that is a convolution.
    radices: Longs
    half_roots_at: int  # Where in the table, like the next two.
    chirp_at: int
    response_at: int
    stack: Stack
    real_in: Stacked
    imaginary_in: Stacked
    real_out: Stacked
    imaginary_out: Stacked
    tasks: int
    spare_at: int  # Where in the scratch.


class Heads(Record):
    """A matrix for each head."""

    arg: int  # -1 if there is none.
    down: int
    across: int
    stride: PerAxis
    is_narrow: bool  # It is stored as bfloat16.


class Attention(Record):
    axes: int  # Those that count the heads.
    extent: PerAxis
    heads: int
    queries: int
    keys: int
    width: int
    value_width: int
    causal: bool
    masks_keys_only: bool  # Neither `visible` nor `bias` differs among queries, as for padding.
    guard: int
    blocks: int  # Of queries.
    splits: int  # Tasks of the gradient that divide the blocks of one head.
    tasks: int
    visible: Part | None  # sg_block_function, like the next two: a row is a query, and a column a key.
    bias: Part | None
    factor: Part | None
    q: Heads
    k: Heads
    v: Heads
    y: Heads
    kept: Heads  # For each query, its largest score and the inverse of its sum.
    gy: Heads
    gq: Heads
    gk: Heads
    gv: Heads
    gbias: Heads


class Region(Record):
    """On each axis, pixel i of box b is index ``b * step + start + i * sample`` of a tensor of ``size``."""

    axes: int
    pitch: int  # The distance between the pixels of a box.
    boxes: PerAxis
    size: PerAxis
    extent: PerAxis
    step: PerAxis
    start: PerAxis
    sample: PerAxis


class Tiling(Record):
    """The Winograd tiles of a box, and their transforms, which lie as [point][tile][channel]."""

    pitch: int
    point_pitch: int
    offsets: Longs
    pixel_strides: PerAxis
    point_strides: PerAxis


class FilterLayout(Record):
    planes: int  # A plane is a group, or with lanewise groups an output within each.
    depth: int
    columns: int
    taps: int
    panel: int
    plane_stride: int
    depth_stride: int
    column_stride: int
    tap_offsets: Longs  # Where each tap is read,
    tap_places: Longs  # and its place in the order of use.
    points: int  # Winograd's, like all that follows. There are none without it.
    column_block: int
    axes: int
    kernel: PerAxis
    spans: PerAxis


class Rows(Record):
    """Where the rows of a matrix start. The microkernel is faster without a table."""

    table: Annotated[Sequence[int] | Array | Grid | None, "const sg_int *{}"]
    pitch: int


class DirectConvolution(Record):
    a_rows: Rows
    c_rows: Rows
    a_taps: Longs
    phases: int
    phase_table: Longs  # For each phase: its first tap, its taps, and its offset in the results.
    depth: int
    most_depth: int
    borders: int = 0
    border_table: Longs = ()  # Of the entries that borders.h declares.
    border_a_taps: Longs = ()
    border_b_taps: Longs = ()
    sorted_at: int = 0


class WinogradGuard(Record):
    """Places count the pixels of the input's box, unless they are offsets."""

    pixels: int
    ratio: int  # How many times a tile's largest pixel may exceed the mean of a window.
    has_thin_windows: bool  # Padding leaves some window fewer than two pixels.
    tiles: Longs  # The first pixel of each.
    tile_pixels: Longs  # From there, like the next.
    windows: Longs  # The first pixel of each of its outputs.
    results: Longs  # The offset of each of those from the tile's first result.
    outputs: int
    taps: Longs  # From a window's first pixel.
    tap_offsets: Longs
    most_depth: int  # Of the weights that are packed for direct sums at once.
    magnitudes_at: int
    filters_at: int
    packed_block_at: int


class WinogradConvolution(Record):
    in_tiles: Tiling
    out_tiles: Tiling
    depth: int
    transforms_filters: bool
    in_points_at: int
    out_points_at: int
    filters_at: int
    gains_at: int
    guard: WinogradGuard


class Quantizing(Record):
    run: int  # Channels that share a scale. It is 0 if they come as bytes.
    least_byte: int = 0
    staged_pixels: int = 0
    staged_at: int = 0


class Convolution(Record):
    """Channels count one group. What ends in ``_at`` is a place in the scratch."""

    filters: FilterLayout
    input: Region
    output: Region
    boxes: int
    rows: int  # The positions of a box, or its tiles.
    groups: int
    group_block: int
    group_blocks: int
    in_channels: int
    out_channels: int
    column_block: int
    column_parts: int
    part_columns: int
    lanewise: bool
    direct: DirectConvolution | None
    winograd: Annotated[WinogradConvolution | None, "const sg_winograd_convolution *{}"]
    quantizing: Quantizing | None
    slots: int
    slot_bytes: int
    results_at: int


class DirectGradient(Record):
    a_rows: Rows
    c_rows: Rows
    short_a_rows: Rows  # For the last block of input channels.
    short_c_rows: Rows
    in_steps: PerAxis  # Between the pixels that successive positions use.
    out_steps: PerAxis
    most_depth: int


class WinogradGradient(Record):
    points: int
    points_pitch: int
    in_tiles: Tiling
    out_tiles: Tiling
    point_strides: PerAxis
    tap_strides: PerAxis
    in_points_at: int
    out_points_at: int
    point_sums_at: int


class Gradient(Record):
    input: Region
    output: Region
    boxes: int
    positions: int  # Or tiles, in a box.
    splits: int
    groups: int
    group_block: int
    group_blocks: int
    in_channels: int
    out_channels: int
    taps: int
    in_block: int
    in_blocks: int
    out_block: int
    out_blocks: int
    lanewise: bool
    direct: DirectGradient  # Also for the tasks that Winograd's algorithm fails.
    winograd: WinogradGradient | None
    sums_pitch: int
    sums_bytes: int
    slot_bytes: int
    partials_at: int  # Where in the workspace.
    gradient_at: int
    sums_at: int


def _defines(values: Mapping[str, int]) -> str:
    return "".join(f"#define SG_{name.upper()} {value}\n" for name, value in values.items())


@functools.cache
def contract_header() -> str:
    portable, usual = _defines(PORTABLE_LIMITS._asdict()), _defines(USUAL_LIMITS._asdict())
    limits = f"{_defines(LIMITS)}#ifdef SG_PORTABLE\n{portable}#else\n{usual}#endif\n"
    return "\n".join(
        [
            '/* contract.h: printed from contract.py, which explains each member. */\n#include "types.h"',
            limits,
            declarations(__name__),
        ]
    )
