"""The state of an exported step as a checkpoint, and the tables by which its C reads and writes one."""

from __future__ import annotations

import json
from collections.abc import Collection

import numpy as np

from staticgraph.checkpoint import storage
from staticgraph.checkpoint.frozen import FROZEN_KEY, frozen_note, listed_sums
from staticgraph.exporters.c_export.memory import Statics
from staticgraph.exporters.c_export.text import string
from staticgraph.ir.dtypes import INT64, Array
from staticgraph.runtime.state import read_variables, services
from staticgraph.runtime.step import Step

KEYS = {
    "OWN_PREFIX": storage.OWN,
    "ESCAPE_PREFIX": storage.ESCAPE,
    "VERSION_KEY": storage.VERSION_KEY,
    "AUXILIARY_KEY": storage.AUXILIARY_KEY,
    "CHECKSUM_KEY": storage.CHECKSUM_KEY,
    "SERVES_KEY": storage.SERVES_KEY,
    "FROZEN_KEY": FROZEN_KEY,
}


class SavedState:
    """The values of this moment. Those named in ``frozen`` are not a part of the checkpoint."""

    def __init__(self, step: Step, frozen: Collection[str]) -> None:
        self.values = read_variables({variable: variable for variable in step.state.values()})
        self.variables = {name: variable for name, variable in step.state.items() if name not in frozen}
        left_out = {name: self.values[step.state[name]] for name in frozen}
        self.frozen_json = listed_sums(left_out)
        arrays = {name: self.values[variable] for name, variable in self.variables.items()}
        auxiliary = [name for name, variable in self.variables.items() if variable.role is not None]
        self.serves = services(step.state)
        self.pieces = storage.encode(arrays, auxiliary, self.serves, frozen_note(left_out))
        self.header = storage.split(bytes(self.pieces[0]))[0]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.pieces))

    @property
    def embedded_bytes(self) -> int:
        """Of the first values, as ``table`` embeds them."""
        return sum(x.nbytes for x in self.variables.values() if _has_bits(self.values[x]))

    def table(self, statics: Statics) -> list[str]:
        """The arrays in the order of their names. Row i also tells which of them the file holds in place i."""
        stored = dict(sorted((storage.escaped(name), variable) for name, variable in self.variables.items()))
        offsets = [self.header[name]["data_offsets"] for name in stored]
        rows: list[str] = []
        for variable, written in zip(stored.values(), sorted(range(len(stored)), key=offsets.__getitem__), strict=True):
            value = self.values[variable]
            first = statics.read_only(f"sg_first{len(rows)}", value) if statics.portable and _has_bits(value) else 0
            rows.append(f"    {{{statics.home(variable)}, {first}, {variable.nbytes}, {value.itemsize}, {written}}},")
        blank = storage.header_bytes(self.header)
        # No string holds a comma and then a bare quotation mark.
        before_checksum = f',"{storage.CHECKSUM_KEY}":"'.encode()
        for name, text in ("sg_header", blank), ("sg_frozen", self.frozen_json):
            statics.read_only(name, np.frombuffer(text + b"\0", np.uint8))
        roles = [self.variables[name].role for name in self.serves if name in self.variables]
        counts = [name for name, variable in stored.items() if variable.entry_for_each and variable.dtype == INT64]
        return [
            *(f"#define SG_{name} {string(json.dumps(key).encode())}" for name, key in KEYS.items()),
            f"#define SG_CHECKSUM_AT {blank.index(before_checksum) + len(before_checksum)}",
            f"#define SG_HAS_OPTIMIZER {int(bool(self.serves))}",
            f"#define SG_HAS_RIVALS {int(len(set(roles)) < len(roles))}",
            f"#define SG_STEP_COUNTS {string(json.dumps(counts).encode())}",
            f"#define SG_CHUNK_BYTES {64 if statics.portable else 1 << 14}",
            "typedef struct { char *data; const void *first; size_t bytes, item_bytes, written; } sg_array;",
            "static const sg_array sg_state[] = {",
            *rows,
            "    {0, 0, 0, 0, 0}};",
        ]


def _has_bits(value: Array) -> bool:
    return bool(value.reshape(-1).view(np.uint8).any())
