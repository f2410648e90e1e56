"""Templates, and bytes as C."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template

from staticgraph.errors import ArgumentError


def fill(template: str, name: str, **values: object) -> str:
    text = (resources.files("staticgraph.exporters.c_export") / "templates" / template).read_text(encoding="utf-8")
    return Template(text).substitute(values, name=name, NAME=name.upper())


def string(data: bytes) -> str:
    """Any bytes as a C literal, in which no text can end the string or form a trigraph."""
    text = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in data]
    return "\n    ".join(f'"{"".join(text[start : start + 64])}"' for start in range(0, max(1, len(text)), 64))


def definitions(name: str, macros: Mapping[str, object]) -> str:
    """The user's own. They share the infix INFO, so that none can be one of the export's."""

    def literal(key: str, value: object) -> str:
        if isinstance(value, str):
            return string(value.encode(errors="replace")).replace("\n", " \\\n")
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return f"({int(value) if isinstance(value, numbers.Integral) else float(value)!r})"
        if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
            return "{" + ", \\\n    ".join(literal(key, item) for item in value) + "}"
        raise ArgumentError(
            f"export_c: got {value!r} for the macro {key!r}, expected a text, a number or a list of texts"
        )

    if not isinstance(macros, Mapping) or not all(re.fullmatch(r"[a-z0-9_]+", str(key)) for key in macros):
        raise ArgumentError(f"export_c: got macros={macros!r}, expected a dict whose keys are names in lower case")
    lines = [f"#define {name.upper()}_INFO_{str(key).upper()} {literal(key, value)}\n" for key, value in macros.items()]
    return "".join([*lines, "\n"]) if lines else ""


def initializer(items: Sequence[str], per_line: int) -> str:
    lines = (",".join(items[start : start + per_line]) for start in range(0, len(items), per_line))
    return "{\n    " + ",\n    ".join(lines) + "}"
