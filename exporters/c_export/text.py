"""Templates, and bytes as C."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources
from string import Template


def fill(template: str, name: str, **values: object) -> str:
    text = (resources.files("staticgraph.exporters.c_export") / "templates" / template).read_text(encoding="utf-8")
    return Template(text).substitute(values, name=name, NAME=name.upper())


def string(data: bytes) -> str:
    """Any bytes as a C literal, in which no text can end the string or form a trigraph."""
    text = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in data]
    return "\n    ".join(f'"{"".join(text[start : start + 64])}"' for start in range(0, max(1, len(text)), 64))


def initializer(items: Sequence[str], per_line: int) -> str:
    lines = (",".join(items[start : start + per_line]) for start in range(0, len(items), per_line))
    return "{\n    " + ",\n    ".join(lines) + "}"
