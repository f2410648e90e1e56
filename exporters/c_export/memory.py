"""The static arrays of an exported step, and its images as initializers whose addresses the linker fills in."""

from __future__ import annotations

from collections.abc import Hashable

from staticgraph.backends.native.contract import Memory
from staticgraph.backends.native.image import Symbol
from staticgraph.backends.native.unit import Unit
from staticgraph.exporters.c_export.printed import Needs, Printed
from staticgraph.exporters.c_export.sizes import SizeTables
from staticgraph.exporters.c_export.text import initializer, string
from staticgraph.ir.dtypes import Array
from staticgraph.ir.extents import varies
from staticgraph.ir.program import ALIGNMENT, Buffer
from staticgraph.ir.tensor import Tensor
from staticgraph.runtime.state import Variable

PORTABLE_ALIGNMENT = 8


class Statics:
    """Declares each array when it is first named."""

    def __init__(self, needs: Needs, threads: int, portable: bool) -> None:
        self.portable = portable
        self.alignment = PORTABLE_ALIGNMENT if portable else ALIGNMENT
        self.names: dict[Hashable, str] = {}
        self.lines = ["static sg_i64 sg_fault[3] SG_UNUSED;"]
        self._writable("sg_arena", needs.arena)
        self._writable("sg_scratch", threads * needs.scratch_pitch)
        self._hoisted = {key: f"sg_hoisted{number}" for number, key in enumerate(needs.hoisted)}
        for key, name in self._hoisted.items():
            self._writable(name, needs.hoisted[key])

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
        key = array_key(node)
        if key not in self.names:
            name = f"sg_array{len(self.names)}"
            if isinstance(node, Variable):
                self._writable(name, node.nbytes)
            else:
                name = f"(const char *){self.read_only(name, node.op.reference())}"
            self.names[key] = name
        return self.names[key]

    def _base(self, plan: Printed, symbol: Symbol) -> str:
        if isinstance(symbol, Buffer):
            return self._hoisted[plan.program.hoisted[symbol].key]
        if isinstance(symbol, Memory):
            return f"(const char *)sg_{symbol.name.lower()}"
        assert isinstance(symbol, Tensor)
        return self.home(symbol)

    def tables(self, plan: Printed, number: int) -> tuple[list[str], str]:
        """They come after ``lines``, to which they add. Also gives the plan's ``sg_plan``."""
        image, fixed, moving = plan.image, f"sg_image{number}", f"sg_moving{number}"
        places = {
            name: [place for table in tables for place in table]
            for name, tables in zip((fixed, moving), plan.tables(), strict=True)
        }
        moved = {old: f"{name}+{new}" for name, kept in places.items() for new, old in enumerate(kept)}
        numbers = [0 if varies(word) else word for word in image.words]
        words = [f"{{{word}}}" for word in numbers]
        bases = {}
        for symbol, relocated in image.relocations.items():
            for place in relocated:
                if isinstance(symbol, Unit):
                    words[place] = f"{{.function=(void(*)(void)){symbol.symbol}}}"
                elif symbol is Memory.IMAGE:  # An empty table may lie past the last word.
                    words[place] = f"{{.pointer={moved.get(numbers[place], fixed)}}}"
                else:
                    bases[place] = self._base(plan, symbol)
                    words[place] = f"{{.pointer={bases[place]}+{numbers[place]}}}"
        # Each array ends with a spare word, since C has no empty ones.
        heads = {
            name: f"static {'const ' * (name == fixed)}sg_word {name}[{len(kept) + 1}] SG_UNUSED"
            for name, kept in places.items()
        }
        lines = [f"{head};" for head in heads.values()]
        lines += [f"{heads[name]} = {initializer([*(words[p] for p in places[name]), '{0}'], 10)};" for name in heads]
        program = plan.program
        members = [moved.get(0, fixed), moved.get(plan.arguments_at, fixed), program.setup, len(program.kernels)]
        if plan.formulas is not None:
            in_moving = {old: new for new, old in enumerate(places[moving])}
            lines += SizeTables(plan).arrays(number, in_moving.__getitem__, lambda place: bases.get(place, "0"))
            members += [moving, *(f"sg_{kind}{number}" for kind in ("formulas", "patches", "grids"))]
        else:
            members += [0] * 4
        return lines, f"{{{', '.join(map(str, members))}}}"


def array_key(node: Tensor) -> Hashable:
    """Each plan has nodes of its own for the constants, and they share equal ones."""
    return node if isinstance(node, Variable) else node.op
