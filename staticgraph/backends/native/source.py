"""C functions as text, and joining them with the headers that they need into one file."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from importlib import resources

from staticgraph.backends.native.contract import contract_header
from staticgraph.backends.native.cpu import Cpu
from staticgraph.backends.native.unit import Unit

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_FUNCTION_NAME = r"^(?:SG_INLINE|SG_LOCAL|SG_EXPORT|static|typedef)[\w ]*? \*?(?!__)(\w+)(?:\(| __attribute__)"
_DEFINED = re.compile(rf"{_FUNCTION_NAME}|^(?:}}|typedef \w+) (\w+);", re.MULTILINE)
# GCC ignores the standard pragma, and Clang ignores GCC's.
_CONTRACT = """#if defined(__clang__)
#pragma clang fp contract({0})
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract={0}")
#else
#pragma STDC FP_CONTRACT OFF
#endif
"""


@functools.cache
def header_text(name: str) -> str:
    if name == "contract.h":
        return contract_header()
    return (resources.files("staticgraph.backends.native") / "kernels" / name).read_text(encoding="utf-8")


def with_includes(names: Iterable[str]) -> list[str]:
    """Each header once, after those that it includes."""
    found = (inner for name in names for inner in (*with_includes(_INCLUDE.findall(header_text(name))), name))
    return list(dict.fromkeys(found))


def _pasted(names: Iterable[str]) -> str:
    return "\n".join(_INCLUDE.sub("", header_text(name)) for name in names)


def _vector_section(real: str, units: Sequence[Unit]) -> str:
    """The headers for one element type. Their names get it as a suffix, so that two types can share a file."""
    shared = with_includes(["kernel.h"])
    headers = _pasted(name for name in with_includes(unit.header for unit in units) if name not in shared)
    names = dict.fromkeys(first or second for first, second in _DEFINED.findall(headers))
    renames = {"real": real} | {name: f"{name}_{real}" for name in names}
    lines = [f"#define {old} {new}" for old, new in renames.items()]
    return "\n".join([*lines, headers, *(unit.text for unit in units), *(f"#undef {old}" for old in renames), ""])


def compose(units: Iterable[Unit], cpu: Cpu, pragmas: bool = False) -> str:
    """One file that defines all ``units``. With ``pragmas`` it says itself where multiply-adds may fuse."""
    units = list(dict.fromkeys(units))
    scalar = [unit for unit in units if unit.real is None]
    parts = ["#define SG_PORTABLE" if cpu.portable else "", _CONTRACT.format("off") if pragmas else ""]
    fuses = pragmas and not cpu.portable  # Portable C rounds alike on every processor.
    parts += [_pasted(with_includes(["kernel.h", *(unit.header for unit in scalar)])), *(unit.text for unit in scalar)]
    if reals := sorted({unit.real for unit in units if unit.real is not None}):
        constants = {"VECTOR_BYTES": cpu.vector_bytes, "PANEL_VECTORS": cpu.panel_vectors, "TILE_ROWS": cpu.tile_rows}
        parts += [_CONTRACT.format("fast") if fuses else "", *(f"#define SG_{k} {v}" for k, v in constants.items())]
        parts += [_vector_section(real, [unit for unit in units if unit.real == real]) for real in reals]
        parts.append(_CONTRACT.format("off") if fuses else "")
    return "\n".join(parts)
