"""The markup of HTML pages and SVG pictures. A picture is never scaled down, since its text would shrink with it."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Callable, Mapping, Sequence

from staticgraph.files.text import Rows, printable

FONT = "system-ui, 'DejaVu Sans', sans-serif"
INK, FAINT = "#1f2933", "#616e7c"
GREY, BOLD = f"fill:{FAINT}", "font-weight:600"
PHONE, TABLET, DESKTOP = 340, 700, 1100  # The widths in pixels that pictures are laid out for.
LETTER = 0.6  # The width of a character as a share of its size, generously.
PAGE_STYLE = f"""
body {{ font: 15px/1.45 {FONT}; color: {INK}; background: #fff; max-width: {DESKTOP}px; margin: 28px auto;
  padding: 0 16px }}
h1 {{ font-size: 24px; overflow-wrap: anywhere }}
tr:nth-child(even) {{ background: #f5f7fa }}"""


def escaped(text: str) -> str:
    return html.escape(printable(text))


def html_page(title: str, body: str, style: str = "") -> bytes:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escaped(title)}</title><style>{PAGE_STYLE}{style}</style></head>\n"
        f"<body><h1>{escaped(title)}</h1>\n{body}\n</body></html>\n"
    ).encode()


def at_each_width(draw: Callable[[int], str], widths: Sequence[int] = (PHONE, TABLET, DESKTOP)) -> str:
    """A picture in several layouts, of which the widest that fits shows. Without styles that is the last one."""
    rules, layouts = [], []
    for width, start, end in zip(widths, [0, *widths[1:]], [*widths[1:], None], strict=True):
        name = f"staticgraph-from-{start}" + (f"-to-{end}" if end else "")
        fits = f"(min-width:{start}px)" + (f" and (not (min-width:{end}px))" if end else "")
        rules.append(f"@container {fits}{{.{name}{{display:block!important}}}}")
        rules.append(f"@container not ({fits}){{.{name}{{display:none!important}}}}")
        display = "none" if end else "block"
        layouts.append(f'<div class="{name}" style="display:{display};overflow-x:auto">{draw(width)}</div>')
    return f'<div style="container-type:inline-size"><style>{"".join(rules)}</style>\n' + "\n".join(layouts) + "</div>"


def html_table(rows: Rows, right: Sequence[int]) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        cells = (
            f'<{tag} style="padding:1px 8px;text-align:{"right" if index in right else "left"}">{escaped(text)}</{tag}>'
            for index, text in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "\n".join([line(rows[0], "th"), *(line(row, "td") for row in rows[1:])])
    table = f'<table style="border-collapse:collapse;font:13px {FONT}">\n{body}\n</table>'
    return f'<div style="overflow-x:auto">{table}</div>'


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
            f'aria-label="{escaped(label)}" font-family="{FONT}" fill="{INK}" style="max-width:none">',
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            *parts,
            "</svg>",
        ]
    )


class Heading:
    """The lines of text and the legends above a picture, which wrap to its width. ``bottom`` is where they end."""

    def __init__(self, left: float, right: float) -> None:
        self.left, self.right = left, right
        self.bottom = 0.0
        self.parts: list[str] = []

    def text(self, text: str, size: int, style: str) -> None:
        letter = LETTER * size * (1.15 if style == BOLD else 1)
        for line in textwrap.wrap(text, int((self.right - self.left) / letter)):
            self.bottom += 1.4 * size
            self.parts.append(svg_text(self.left, self.bottom - 4, line, size, style=style))

    def legend(self, colours: Mapping[str, str]) -> None:
        x = self.right
        for text, colour in colours.items():
            width = 17 + LETTER * 12 * len(text)
            if x + width > self.right:
                x = self.left
                self.bottom += 19
            self.parts += [svg_box(x, self.bottom - 12, 12, 12, colour), svg_text(x + 17, self.bottom - 2, text)]
            x += width + 12
