"""The options of ``sg.compile``. A new one is a field here: it is then checked by name, saved and loaded."""

from __future__ import annotations

import functools
import math
import numbers
import os
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from staticgraph.cores import thread_count
from staticgraph.errors import ArgumentError

PRECISIONS = ("float32", "bfloat16", "int8")


def _is_on(variable: str, usually: bool) -> bool:
    setting = os.environ.get(variable, "").strip().lower()
    return setting not in ("0", "false", "no", "off") if usually else setting in ("1", "true", "yes", "on")


@dataclass(frozen=True)
class CompileOptions:
    """The environment's say is taken once, when they are made."""

    backend: str | None = None  # The one that was asked for by name.
    threads: int = field(default_factory=thread_count)  # Plans are made for so many, and so are their results' bits.
    memory_limit: int | None = None
    optimize: bool = True
    check_numerics: bool = False
    winograd: bool = field(default_factory=functools.partial(_is_on, "STATICGRAPH_WINOGRAD", usually=True))
    precision: str = "float32"  # The lowest that products may use.
    tf32: bool = field(default_factory=functools.partial(_is_on, "STATICGRAPH_TF32", usually=False))

    @classmethod
    def checked(cls, where: str, /, **given: Any) -> CompileOptions:
        """From a user's keywords. None leaves an option at its default."""
        types = {own.name: own.type for own in fields(cls)}
        if unknown := given.keys() - types.keys():
            raise ArgumentError(f"{where}: got {', '.join(sorted(unknown))}, expected options among {', '.join(types)}")
        chosen = {name: value for name, value in given.items() if value is not None}
        for name, value in chosen.items():
            if types[name] == "bool":
                if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
                    raise ArgumentError(f"{where}: got {name}={value!r}, expected True, False or None")
                chosen[name] = bool(value)
        if chosen.get("precision", "float32") not in PRECISIONS:
            raise ArgumentError(f"{where}: got precision={chosen['precision']!r}, expected one of {PRECISIONS}")
        if "threads" in chosen:
            chosen["threads"] = thread_count(chosen["threads"])
        if (limit := chosen.get("memory_limit")) is not None:
            if not (isinstance(limit, numbers.Real) and 0 <= float(limit) < math.inf):
                raise ArgumentError(f"{where}: got memory_limit={limit!r}, expected a number of bytes")
            chosen["memory_limit"] = int(float(limit))
        return cls(**chosen)
