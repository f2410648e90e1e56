"""What one kernel needs in order to run: its functions, their arrays, and a table of numbers."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from staticgraph.backends.native.source import Unit, header_text, with_includes
from staticgraph.errors import BackendError
from staticgraph.ir.program import Access
from staticgraph.ops.indexing import CheckIndex

MOST_AXES = 16  # SG_AXES
# The sg_part members of sg_kernel, in order.
PARTS = ("entry", "load[0]", "load[1]", "store", "totals", "transform[0]", "transform[1]", "transform[2]")


@dataclass(frozen=True)
class Part:
    unit: Unit
    args: Sequence[Access] = ()
    streams: Sequence[int] = (-1,)  # See sg_part.


@dataclass(frozen=True)
class Launch:
    parts: Mapping[str, Part]
    params: Sequence[int]
    threads: int
    checks: Sequence[CheckIndex] = field(default=())


class Builder(Protocol):
    """Made cheaply while planning. Only ``launch`` prints code and fills tables."""

    workspace_bytes: int  # In the arena, for all threads together.
    scratch_bytes: int  # For each thread.

    def launch(self) -> Launch: ...


@functools.cache
def _structs(header: str) -> dict[str, list[tuple[str, str, bool]]]:
    """The type and name of each member, and whether it has an entry for each axis."""
    text = re.sub(r"/\*.*?\*/", "", "".join(map(header_text, with_includes([header]))), flags=re.DOTALL)
    return {
        name: [
            (line.split()[0], member.strip().removesuffix("[SG_AXES]"), "[" in member)
            for line in body.split(";")[:-1]
            for member in line.split(maxsplit=1)[1].split(",")
        ]
        for body, name in re.findall(r"typedef struct \{([^{}]*)\} (\w+);", text)
    }


def pack(header: str, struct: str, values: Mapping[str, Any]) -> list[int]:
    """The words of a struct that holds only longs, laid out as the header declares it. What is left out is 0.

    A NumPy array is put after the struct, and its member holds its place.
    """
    words: list[int] = []
    tables: list[tuple[int, list[int]]] = []

    def add(struct: str, values: Mapping[str, Any]) -> None:
        members = _structs(header)[struct]
        assert values.keys() <= {name for _, name, _ in members}, values.keys()
        for kind, name, per_axis in members:
            if kind != "long":
                add(kind, values.get(name, {}))
            elif per_axis:
                entries = list(values.get(name, ()))
                if len(entries) > MOST_AXES:
                    raise BackendError(f"got {len(entries)} axes; the native kernels take at most {MOST_AXES}")
                words.extend(entries + [0] * (MOST_AXES - len(entries)))
            elif isinstance(value := values.get(name, 0), np.ndarray):
                tables.append((len(words), value.ravel().tolist()))
                words.append(0)
            else:
                words.append(int(value))

    add(struct, values)
    for place, table in tables:
        words[place] = len(words)
        words += table
    return words
