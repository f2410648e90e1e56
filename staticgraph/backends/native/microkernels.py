"""The table of microkernels: one row for each instruction set and operand type.

A microkernel computes tiles of a product in registers; kernels/product.h defines the words. A row is all that the rest
of the backend knows about one. The cost models read its tiles and its costs, and ``source.py`` prints from it the
constants and the tile loops that the drivers are compiled with. A processor gets the first row whose needs it meets.

Only the ``igemm`` tile loop is required. Without ``gemm`` it also does plain matrices, without ``packing`` a transposed
block is packed before its products, and without ``lanewise`` each narrow group is a product of its own. Operands may be
narrower than the sums and interleaved along the depth; the drivers then treat each 32-bit lane as one element.

A new microkernel is a row here and a header in kernels/. If it uses an extension that no other code does, add that to
extensions.py, from which come the compiler's flags, the needs of saved code and the check in exported C.
tests/native/test_microkernels.py runs random products on every row. It also reads the assembly, since a compiler that
keeps a tile's sums in memory gives right results several times as slowly.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Element(NamedTuple):
    name: str  # In the names of tile loops.
    c_type: str
    itemsize: int


class Tile(NamedTuple):
    rows: int
    vectors: int


class Loops(NamedTuple):
    """A header, and its inline function for each kind of tile loop. The drivers can do with the igemm alone."""

    header: str
    igemm: str
    gemm: str | None = None
    packing: str | None = None
    lanewise: str | None = None
    single: str | None = None


class Costs(NamedTuple):
    """In cycles. These are of a core that starts two multiply-adds in each."""

    multiply_add: float = 0.5  # Of one vector.
    load: float = 0.6  # Of an element of a, or a vector of b.
    latency: float = 4  # Of a multiply-add, which no step can beat.
    tile: float = 16  # To start and end one,
    store: float = 1  # and for each of its vectors.
    lanewise_step: float = 5  # Of a tile of one vector.


USUAL_COSTS = Costs()
TWO_STEPS = Costs(multiply_add=0.65)  # The products of 16 bits are added by an instruction of their own.


@dataclass(frozen=True)
class Microkernel:
    needs: tuple[str, ...]  # Names from extensions.py, or "portable".
    operand: Element  # Of a and b.
    sum: Element
    vector_bytes: int
    tile: Tile  # The widest. Its columns are a panel.
    loops: Loops
    narrow_rows: int = 8  # Of the tiles with fewer vectors.
    edge_rows: int = 4  # Of the tiles that end a product.
    depth_interleave: int = 1  # The steps that share a word of a and of b, for an instruction that sums them at once.
    unrolled_steps: int = 1  # In an iteration of the widest gemm. Short steps share its counting and prefetching.
    costs: Costs = USUAL_COSTS

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.sum.itemsize

    @property
    def gemm_tiles(self) -> list[Tile]:
        """One for each width."""
        return [*(Tile(self.narrow_rows, vectors) for vectors in range(1, self.tile.vectors)), self.tile]

    @property
    def lanewise_tiles(self) -> list[Tile]:
        if self.loops.lanewise is None:
            return []
        return [Tile(self.narrow_rows, 1)] if self.lanes == 1 else [Tile(self.narrow_rows, 1), Tile(self.tile.rows, 2)]

    def _cover(self, rows: int, vectors: int) -> Iterator[tuple[int, Tile]]:
        """How many of each tile a product takes. It follows ``cover_rows`` of tile.h for an igemm."""
        panels, rest = divmod(vectors, self.tile.vectors)
        columns = [(panels, self.tile), (1, Tile(self.narrow_rows, rest))] if rest else [(panels, self.tile)]
        for count, tile in columns:
            full = max(0, -(-(rows - 2 * self.edge_rows) // tile.rows))
            if self.edge_rows < rows - full * tile.rows <= tile.rows:
                full += 1
            edges = max(0, -(-(rows - full * tile.rows) // self.edge_rows))
            yield count * full, tile
            yield count * edges, Tile(self.edge_rows, tile.vectors)

    def step_cycles(self, rows: int, vectors: int) -> float:
        """An estimate for one step of the depth."""
        costs, total = self.costs, 0.0
        for count, tile in self._cover(rows, vectors):
            multiplying = tile.rows * tile.vectors * costs.multiply_add
            loading = (tile.rows + tile.vectors) * costs.load
            total += count * max(multiplying, loading, costs.latency)
        return total / self.depth_interleave

    def tile_cycles(self, rows: int, vectors: int) -> float:
        """An estimate for all that the tiles do beside their steps."""
        costs = self.costs
        return sum(n * (costs.tile + tile.rows * tile.vectors * costs.store) for n, tile in self._cover(rows, vectors))


F32 = Element("f32", "float", 4)
BF16 = Element("bf16", "sg_pair", 2)
I8 = Element("i8", "sg_packed", 1)
F64 = Element("f64", "double", 8)

BROADCAST = Loops("gemm_broadcast.h", "broadcast_igemm", "broadcast_gemm", "broadcast_packing", "lanewise_igemm")
PAIRED = BROADCAST._replace(header="gemm_avx512.h", gemm="paired_gemm")
BY_LANE = BROADCAST._replace(header="gemm_neon.h", igemm="neon_igemm", gemm="neon_gemm")

PAIRS = BROADCAST._replace(packing=None, lanewise=None)
INTEGERS = Loops("gemm_integer.h", "integer_igemm", single="integer_igemm")
SMALL_INTEGERS = Loops("gemm_small_integer.h", "small_igemm", lanewise="small_lanewise")
FAST_BFLOAT16 = "fast bfloat16"  # The processor has vdpbf16ps, and does more with it than in float32.

MICROKERNELS = [
    Microkernel(
        ("avx512f", FAST_BFLOAT16), BF16, F32, 64, Tile(6, 4), PAIRS, depth_interleave=2, costs=Costs(latency=6)
    ),
    Microkernel(("avx512f",), F32, F32, 64, Tile(6, 4), PAIRED),
    Microkernel(("avx512f",), F64, F64, 64, Tile(6, 4), BROADCAST),
    Microkernel(("avx", "fma"), F32, F32, 32, Tile(6, 2), BROADCAST, unrolled_steps=3),
    Microkernel(("avx", "fma"), F64, F64, 32, Tile(6, 2), BROADCAST, unrolled_steps=3),
    # Four bytes in a word, or two widened ones, which cannot saturate.
    Microkernel(("avx512f", "avx512vnni"), I8, F32, 64, Tile(6, 4), INTEGERS, depth_interleave=4),
    Microkernel(("avx512f", "avx512bw"), I8, F32, 64, Tile(6, 4), INTEGERS, depth_interleave=2, costs=TWO_STEPS),
    Microkernel(("avx2", "fma", "avxvnni"), I8, F32, 32, Tile(6, 2), INTEGERS, depth_interleave=4),
    Microkernel(("avx2", "fma"), I8, F32, 32, Tile(6, 2), INTEGERS, depth_interleave=2, costs=TWO_STEPS),
    Microkernel(("neon", "dotprod"), I8, F32, 16, Tile(6, 4), INTEGERS, depth_interleave=4),
    # Without fused multiply-adds, each product needs a register of its own.
    Microkernel(("avx",), F32, F32, 32, Tile(5, 2), BROADCAST, unrolled_steps=3),
    Microkernel(("avx",), F64, F64, 32, Tile(5, 2), BROADCAST, unrolled_steps=3),
    Microkernel(("neon",), F32, F32, 16, Tile(6, 4), BY_LANE),
    Microkernel(("neon",), F64, F64, 16, Tile(6, 4), BY_LANE),
    # A vector is one number.
    Microkernel(("portable",), F32, F32, 4, Tile(5, 4), BROADCAST),
    Microkernel(("portable",), F64, F64, 8, Tile(5, 4), BROADCAST),
    Microkernel(("portable",), I8, F32, 4, Tile(3, 2), SMALL_INTEGERS, narrow_rows=4, edge_rows=2, depth_interleave=2),
    # SSE2, WebAssembly and any other processor.
    Microkernel((), I8, F32, 16, Tile(5, 2), INTEGERS, depth_interleave=2, costs=TWO_STEPS),
    Microkernel((), F32, F32, 16, Tile(5, 2), BROADCAST, unrolled_steps=3),
    Microkernel((), F64, F64, 16, Tile(5, 2), BROADCAST, unrolled_steps=3),
]


def find_microkernel(features: Collection[str], operand: str) -> Microkernel | None:
    """For operands of this C type."""
    fitting = (row for row in MICROKERNELS if all(need in features for need in row.needs))
    return next((row for row in fitting if row.operand.c_type == operand), None)
