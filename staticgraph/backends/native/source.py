"""C functions as text, and joining them with the headers that they need into one file.

A file starts with the scalar code. Then it has one section for each type of operand. The headers of a section are
templates: they are pasted anew, after the constants of that type's microkernel, and macros give their functions the
type as a suffix. Three headers are printed: ``contract.h`` and ``call_contract.h`` from their modules, and
``microkernel.h`` from a row of microkernels.py.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from staticgraph.backends.native import call_contract
from staticgraph.backends.native.contract import contract_header
from staticgraph.backends.native.cpu import Cpu
from staticgraph.backends.native.microkernels import Microkernel, Tile, find_microkernel
from staticgraph.backends.native.record import declarations
from staticgraph.backends.native.unit import Unit

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_FUNCTION_NAME = (
    r"^(?:SG_INLINE|SG_LOCAL|SG_LINKED|SG_EXPORT|static|typedef)[\w ]*? \*?(?!__)(\w+)(?:\(| __attribute__)"
)
_TYPE_NAME = r"^(?:}|typedef \w+) (\w+)[;\[]"
_DEFINED = re.compile(f"{_FUNCTION_NAME}|{_TYPE_NAME}", re.MULTILINE)
# GCC ignores the standard pragma, and Clang ignores GCC's.
_CONTRACT = """#if defined(__clang__)
#pragma clang fp contract({0})
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract={0}")
#else
#pragma STDC FP_CONTRACT OFF
#endif
"""
_TILE_LOOP = """ {{
    check_{kind}(p, first, end, {tile.rows});
    {function}(p, first, end, {tile.rows}, {tile.vectors});
}}"""
TILE_KINDS = ("gemm", "packing", "igemm", "single", "lanewise")


def _constants(row: Microkernel) -> dict[str, object]:
    return {
        "SG_OPERAND": row.operand.c_type,
        "SG_OPERAND_BYTES": row.operand.itemsize,
        "SG_VECTOR_BYTES": row.vector_bytes,
        "SG_PANEL_VECTORS": row.tile.vectors,
        "SG_TILE_ROWS": row.tile.rows,
        "SG_EDGE_ROWS": row.edge_rows,
        "SG_MOST_TILE_ROWS": max(row.tile.rows, row.narrow_rows, row.edge_rows),
        "SG_LANEWISE_VECTORS": len(row.lanewise_tiles),
        "SG_DEPTH_INTERLEAVE": row.depth_interleave,
        "SG_UNROLLED_STEPS": row.unrolled_steps,
    }


def _members(row: Microkernel, tile: Tile, indirect: str) -> dict[str, tuple[str, Tile]]:
    """The kind and the tile of each member of a ``tile_loops``. ``indirect`` is "igemm" or "lanewise"."""
    members = {"indirect": (indirect, tile), "indirect_edge": (indirect, tile._replace(rows=row.edge_rows))}
    if indirect == "igemm":
        members["single"] = ("single", tile._replace(rows=1))
        members["direct"] = ("gemm", tile)
    if indirect == "igemm" and tile == row.tile:
        members["packing"] = ("packing", tile)
        if row.lanes > 1:  # Portable C has no room for the code.
            members["direct_shorter"] = ("gemm", tile._replace(rows=tile.rows - 1))
    return members


@functools.cache
def _microkernel_header(row: Microkernel, kinds: tuple[str, ...]) -> str:
    """Each tile loop is a function of its own, since together they leave GCC short of registers.

    Only those of ``kinds`` are defined. Unless that is all of them, several files are linked.
    """
    storage = "SG_LOCAL" if kinds == TILE_KINDS else "SG_LINKED"
    types = row.operand.name if row.operand == row.sum else f"{row.operand.name}_{row.sum.name}"
    loops: dict[str, str] = {}
    lookups = []
    for lookup, indirect, tiles in ("gemm", "igemm", row.gemm_tiles), ("lanewise", "lanewise", row.lanewise_tiles):
        lookups.append(f"SG_INLINE tile_loops {lookup}_loops(const int vectors) {{")
        for widest in tiles:
            members = [f".height = {widest.rows}"]
            for member, (kind, tile) in _members(row, widest, indirect).items():
                if function := getattr(row.loops, kind):
                    name = f"{kind}_{types}_{tile.rows}x{tile.vectors}"
                    body = _TILE_LOOP.format(kind=kind, function=function, tile=tile) if kind in kinds else ";"
                    loops[name] = f"{storage} void {name}(const product *p, sg_int first, sg_int end){body}"
                    members.append(f".{member} = {name}")
            lookups.append(f"    if (vectors == {widest.vectors}) return (tile_loops){{{', '.join(members)}}};")
        lookups.append("    return (tile_loops){0};\n}")
    opening = f'/* microkernel.h: printed from a row of microkernels.py. */\n#include "{row.loops.header}"'
    return "\n".join([opening, *loops.values(), *lookups, ""])


@functools.cache
def header_text(name: str) -> str:
    if name == "contract.h":
        return contract_header()
    if name == "call_contract.h":
        return '#include "types.h"\n' + declarations(call_contract.__name__)
    return (resources.files("staticgraph.backends.native") / "kernels" / name).read_text(encoding="utf-8")


def with_includes(
    names: Iterable[str], row: Microkernel | None = None, kinds: tuple[str, ...] = TILE_KINDS
) -> dict[str, str]:
    """The text of each header, once, after those that it includes."""
    texts: dict[str, str] = {}
    for name in dict.fromkeys(names):
        text = _microkernel_header(row, kinds) if row and name == "microkernel.h" else header_text(name)
        texts |= with_includes(_INCLUDE.findall(text), row, kinds)
        texts[name] = text
    return texts


def _pasted(texts: Iterable[str]) -> str:
    return "\n".join(_INCLUDE.sub("", text) for text in texts)


def _with_macros(macros: Mapping[str, object], parts: Iterable[str]) -> str:
    definitions = (f"#define {name} {value}" for name, value in macros.items())
    return "\n".join([*definitions, *parts, *(f"#undef {name}" for name in macros), ""])


def _section(operand: str, units: Sequence[Unit], cpu: Cpu, kinds: tuple[str, ...]) -> str:
    row = find_microkernel(cpu.features, operand)  # Integers have none: they are only sorted and scattered.
    shared = with_includes(["kernel.h"])
    headers = with_includes((unit.header for unit in units), row, kinds)
    own = _pasted(text for name, text in headers.items() if name not in shared)
    macros = {"real": row.sum.c_type, **_constants(row)} if row else {"real": operand}
    names = (function or type_name for function, type_name in _DEFINED.findall(own))
    return _with_macros(macros | {name: f"{name}_{operand}" for name in names}, [own, *(unit.text for unit in units)])


def compose(units: Iterable[Unit], cpu: Cpu, pragmas: bool = False, kinds: tuple[str, ...] = TILE_KINDS) -> str:
    """One file that defines all ``units``. With ``pragmas`` it says itself where multiply-adds may fuse.

    It defines the tile loops of these ``kinds``, and declares the others.
    """
    units = list(dict.fromkeys(units))
    scalar = [unit for unit in units if unit.operand is None]
    operands = sorted({unit.operand for unit in units if unit.operand is not None})
    sections = [
        _section(operand, [unit for unit in units if unit.operand == operand], cpu, kinds) for operand in operands
    ]
    if sections and pragmas and not cpu.portable:  # Portable C rounds alike on every processor.
        sections = [_CONTRACT.format("fast"), *sections, _CONTRACT.format("off")]
    return "\n".join(
        [
            "#define SG_PORTABLE" if cpu.portable else "",
            _CONTRACT.format("off") if pragmas else "",
            _pasted(with_includes(["kernel.h", *(unit.header for unit in scalar)]).values()),
            *(unit.text for unit in scalar),
            *sections,
        ]
    )


def tile_sources(unit: Unit, cpu: Cpu) -> list[str]:
    """The files with the tile loops that a driver calls. They are half of its code, and all drivers share them."""
    header, operand = unit.header, unit.operand
    row = None if unit.text else find_microkernel(cpu.features, operand or "")
    if row is None:
        return []
    headers = with_includes([header], row)
    if headers.pop("tile.h", None) is None:
        return []
    is_lanewise = any(
        "lanewise" in text for name, text in headers.items() if name not in with_includes(["tile.h"], row)
    )
    parts = [("gemm", "packing"), ("igemm", "single"), *([("lanewise",)] if is_lanewise else [])]
    needed = [kinds for kinds in parts if getattr(row.loops, kinds[0])]
    return [compose([Unit("", "microkernel.h", operand=operand)], cpu, kinds=kinds) for kinds in needed]
