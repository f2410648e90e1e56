"""The static arrays of an exported step, and its image as initializers whose addresses the linker fills in."""

from __future__ import annotations

import bisect

from staticgraph.backends.native.contract import Memory
from staticgraph.backends.native.image import Image
from staticgraph.backends.native.unit import Unit
from staticgraph.exporters.c_export.text import initializer, string
from staticgraph.ir.dtypes import Array
from staticgraph.ir.program import ALIGNMENT, Access, Buffer, Program
from staticgraph.ir.tensor import Tensor
from staticgraph.runtime.state import Variable

PORTABLE_ALIGNMENT = 8
FIXED, MOVING = "sg_image", "sg_moving"


def _tables(image: Image) -> dict[str, list[range]]:
    """The tables that loops rewrite as they run, and the others, which can be read-only."""
    tables = [range(start, end) for start, end in zip(image.starts, [*image.starts[1:], len(image.words)], strict=True)]
    rewritten = {bisect.bisect_right(image.starts, place) - 1 for place in image.rewritten}
    return {
        FIXED: [table for number, table in enumerate(tables) if number not in rewritten],
        MOVING: [table for number, table in enumerate(tables) if number in rewritten],
    }


def word_counts(image: Image) -> dict[str, int]:
    """Each array ends with a spare word, since C has no empty ones."""
    return {name: sum(map(len, tables)) + 1 for name, tables in _tables(image).items()}


class Statics:
    """Declares each array when it is first named."""

    def __init__(self, program: Program, image: Image, portable: bool) -> None:
        self.program, self.image, self.portable = program, image, portable
        self.alignment = PORTABLE_ALIGNMENT if portable else ALIGNMENT
        self.names: dict[Tensor, str] = {}
        self.lines = ["static sg_i64 sg_fault[3] SG_UNUSED;"]
        self._writable("sg_arena", program.arena_bytes)
        self._writable("sg_scratch", image.threads * image.scratch_pitch)

    def _writable(self, name: str, nbytes: int) -> None:
        self.lines.append(f"static _Alignas({self.alignment}) char {name}[{max(1, nbytes)}] SG_UNUSED;")

    def read_only(self, name: str, array: Array) -> str:
        """Strings compile much faster. Numbers suit either byte order, and C sets no limit on how many there are."""
        if self.portable:
            numbers = [*map(hex, array.reshape(-1).view(f"u{array.itemsize}").tolist())] or ["0"]
            kind, value = f"sg_u{8 * array.itemsize}", initializer(numbers, 10)
        else:
            kind, value = "sg_u8", string(array.tobytes())
        self.lines.append(f"static const _Alignas({self.alignment}) {kind} {name}[] = {value};")
        return name

    def home(self, node: Tensor) -> str:
        if node not in self.names:
            name = f"sg_array{len(self.names)}"
            if isinstance(node, Variable):
                self._writable(name, node.nbytes)
            else:
                name = f"(const char *){self.read_only(name, node.op.reference())}"
            self.names[node] = name
        return self.names[node]

    def address(self, access: Access) -> str:
        buffer, offset = access.buffer, access.offset * access.dtype.itemsize
        if buffer.home is None:
            return f"sg_arena + {self.program.offsets[buffer] + offset}"
        return f"{self.home(buffer.home)} + {offset}"

    def tables(self) -> list[str]:
        """They come after ``lines``, to which they add."""
        image = self.image
        places = {name: [place for table in tables for place in table] for name, tables in _tables(image).items()}
        moved = {old: f"{name}+{new}" for name, kept in places.items() for new, old in enumerate(kept)}
        words = [f"{{{word}}}" for word in image.words]
        for symbol, relocated in image.relocations.items():
            assert not isinstance(symbol, Buffer), "an exported step borrows no array"
            for place in relocated:
                if isinstance(symbol, Unit):
                    words[place] = f"{{.function=(void(*)(void)){symbol.symbol}}}"
                elif symbol is Memory.IMAGE:  # An empty table may lie past the last word.
                    words[place] = f"{{.pointer={moved.get(image.words[place], FIXED)}}}"
                else:
                    base = f"sg_{symbol.name.lower()}" if isinstance(symbol, Memory) else self.home(symbol)
                    words[place] = f"{{.pointer={base}+{image.words[place]}}}"
        heads = {
            name: f"static {'const ' * (name == FIXED)}sg_word {name}[{count}] SG_UNUSED"
            for name, count in word_counts(image).items()
        }
        return [
            "typedef union { sg_int number; const void *pointer; void (*function)(void); } sg_word;",
            "_Static_assert(sizeof(sg_word) == sizeof(sg_int) && sizeof(void (*)(void)) == sizeof(sg_int)",
            '               && sizeof(sg_int) >= 4 && sizeof(double) == 8, "expected a 32-bit or 64-bit processor");',
            *(f"{head};" for head in heads.values()),
            *(
                f"{heads[name]} = {initializer([*(words[p] for p in kept), '{0}'], 10)};"
                for name, kept in places.items()
            ),
        ]
