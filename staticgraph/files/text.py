"""Text for people to read: figures, tables, and the markup of HTML and SVG files."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from pathlib import Path

from staticgraph.errors import ArgumentError, FormatError

Rows = Sequence[Sequence[str]]
FONT = "system-ui, 'DejaVu Sans', sans-serif"
INK, FAINT = "#1f2933", "#616e7c"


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


def escaped(text: str) -> str:
    return html.escape(printable(text))


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def format_table(rows: Rows, right: Sequence[int]) -> str:
    """Columns whose index is in ``right`` are aligned to the right."""
    rows = [[printable(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def cell(index: int, text: str) -> str:
        return text.rjust(widths[index]) if index in right else text.ljust(widths[index])

    return "\n".join("  ".join(cell(index, text) for index, text in enumerate(row)).rstrip() for row in rows)


def html_table(rows: Rows, right: Sequence[int]) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        cells = (
            f'<{tag} style="padding:1px 8px;text-align:{"right" if index in right else "left"}">{escaped(text)}</{tag}>'
            for index, text in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "\n".join([line(rows[0], "th"), *(line(row, "td") for row in rows[1:])])
    return f'<table style="border-collapse:collapse;font:13px {FONT}">\n{body}\n</table>'


def svg_text(x: float, y: float, text: str, size: int = 12, anchor: str = "start", style: str = "") -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" text-anchor="{anchor}" style="{style}">'
        f"{escaped(text)}</text>"
    )


def svg_box(x: float, y: float, width: float, height: float, fill: str, tip: Sequence[str] = ()) -> str:
    """``tip`` has the lines that show under the pointer."""
    title = "<title>" + "\n".join(map(escaped, tip)) + "</title>" if tip else ""
    edge = ' stroke="#fff" stroke-width="0.6"' if min(width, height) > 2 else ""
    return f'<rect x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}" fill="{fill}"{edge}>{title}</rect>'


def svg_document(width: int, height: int, label: str, parts: Sequence[str]) -> str:
    """It carries its own background, so that it also reads on a dark page."""
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
            f'height="{height}" role="img" '
            f'aria-label="{escaped(label)}" font-family="{FONT}" fill="{INK}" style="max-width:100%;height:auto">',
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            *parts,
            "</svg>",
        ]
    )


def as_path(path: str | os.PathLike[str], where: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{where}: got {type(path).__name__}, expected a path")
    return Path(path)


def write_text(path: Path, text: str, where: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except (OSError, ValueError) as error:
        raise FormatError(f"{where}: cannot write {str(path)!r}: {error}") from None
