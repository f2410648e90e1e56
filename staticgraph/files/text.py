"""Text for people to read: figures and tables."""

from __future__ import annotations

from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def format_bytes(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def printable(text: str) -> str:
    """Names may hold anything, but neither XML nor a row of a table can hold control characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def format_table(rows: Rows, right: Sequence[int]) -> str:
    """Columns whose index is in ``right`` are aligned to the right."""
    rows = [[printable(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def cell(index: int, text: str) -> str:
        return text.rjust(widths[index]) if index in right else text.ljust(widths[index])

    return "\n".join("  ".join(cell(index, text) for index, text in enumerate(row)).rstrip() for row in rows)
