"""The innermost loop of generated code, which the compiler vectorizes.

One long chain of operations fills the processor's scheduler with instructions that wait, so few iterations overlap.
So a loop is cut around its calls of exp, tanh and the like, into stages that pass values through small arrays. A GELU
then takes a quarter less time, and gives the same bits.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence

from staticgraph.backends.native.cpu import Machine
from staticgraph.codegen.nest import braces
from staticgraph.ir.extents import typical

STAGED_ELEMENTS = 256
LEAST_STAGED = 64  # A shorter loop would mostly start and end.
LEAST_OPERATIONS = 3  # Of a stage without a call.
MOST_PASSED = 4  # Values, from the stages before a cut to those after it.
BYTE_PIECES = (64, 32, 16, 8)

Printer = Callable[[object, Sequence[str]], list[str]]

_BYTES = re.compile(r"\bsg_[iu]8\b")
_DEFINITION = re.compile(r"const (\w+) (v\d+) = ")
_VALUE = re.compile(r"\bv\d+\b")


def _passed(before: Sequence[str], after: Sequence[str]) -> dict[str, str]:
    """The C type of each value."""
    used = set(_VALUE.findall(" ".join(after)))
    return {found[2]: found[1] for found in map(_DEFINITION.match, before) if found and found[2] in used}


def _is_call(line: str) -> bool:
    return "SG_VECTORIZED" in line


def _is_long(lines: Sequence[str]) -> bool:
    return any(map(_is_call, lines)) or sum(len(_VALUE.findall(line)) > 1 for line in lines) >= LEAST_OPERATIONS


def _cuts(lines: Sequence[str]) -> list[int]:
    cuts = [0]
    for at in range(1, len(lines)):
        is_beside_call = _is_call(lines[at - 1]) or _is_call(lines[at])
        if is_beside_call and _is_long(lines[cuts[-1] : at]) and _is_long(lines[at:]):
            cuts += [at] * (len(_passed(lines[:at], lines[at:])) <= MOST_PASSED)
    return [*cuts, len(lines)]


def vector_loop(count: object, lines: Sequence[str]) -> list[str]:
    is_brief = isinstance(count, int) and count < 4 and len(lines) <= 2  # As a copy of an image's three channels.
    return ["UNROLLED" if is_brief else "SG_VECTORIZE", *braces(f"for (sg_int i = 0; i < {count}; i++)", lines)]


def loop_for(length: int, machine: Machine) -> Printer:
    """What prints the statements of a ``Body`` as a loop over about ``length`` elements."""
    if machine.cpu.portable:
        return vector_loop
    return _in_pieces if typical(length) < LEAST_STAGED else _in_stages


def _in_pieces(count: object, lines: Sequence[str]) -> list[str]:
    """A vector takes up to 64 bytes, and compilers try only half a vector on the rest. So 31 could go one by one."""
    if not isinstance(count, int) or count <= BYTE_PIECES[-1] or not any(map(_BYTES.search, lines)):
        return vector_loop(count, lines)
    ends = dict.fromkeys([0, *(count - count % piece for piece in BYTE_PIECES), count])
    heads = (f"for (sg_int i = {start}; i < {end}; i++)" for start, end in itertools.pairwise(ends))
    return [line for head in heads for line in ["SG_VECTORIZE", *braces(head, lines)]]


def _in_stages(count: object, lines: Sequence[str]) -> list[str]:
    cuts, arrays, loops = _cuts(lines), [], []
    if len(cuts) <= 2:
        return _in_pieces(count, lines)
    for start, end in itertools.pairwise(cuts):
        own = lines[start:end]
        taken, given = _passed(lines[:start], own), _passed(own, lines[end:])
        arrays += [f"_Alignas(64) {kind} all_{name}[{STAGED_ELEMENTS}];" for name, kind in given.items()]
        stage = [
            "const sg_int i SG_UNUSED = done + j;",
            *(f"const {kind} {name} = all_{name}[j];" for name, kind in taken.items()),
            *own,
            *(f"all_{name}[j] = {name};" for name in given),
        ]
        loops += ["SG_VECTORIZE", *braces("for (sg_int j = 0; j < some; j++)", stage)]
    some = f"const sg_int some = SG_MIN({STAGED_ELEMENTS}, {count} - done);"
    return braces(f"for (sg_int done = 0; done < {count}; done += {STAGED_ELEMENTS})", [some, *arrays, *loops])
